"""`tilerank.compress`."""

from collections.abc import Sequence
from functools import cache
from typing import Any, Unpack

from numpy.typing import DTypeLike

from tilerank.errors import ArgumentError
from tilerank.pipelines.bllr import BLLR
from tilerank.pipelines.compression.goal import Goal
from tilerank.pipelines.compression.job import Compression
from tilerank.pipelines.compression.plan import CompressionPlan
from tilerank.pipelines.compression.report import compression_report
from tilerank.pipelines.compression.request import CompressionRequest, opened_points
from tilerank.pipelines.engine.expression import paths
from tilerank.pipelines.engine.job import JobContext
from tilerank.pipelines.engine.options import Options, RunOptions
from tilerank.pipelines.engine.resuming import commit
from tilerank.pipelines.engine.signatures import runs
from tilerank.pipelines.matrix import Matrix
from tilerank.pipelines.opening import open, operand
from tilerank.storage.commit.destination import Destination
from tilerank.storage.commit.workspace import Record
from tilerank.storage.fs.paths import Location
from tilerank.units import format_shape


@runs
def compress(
    source: Any,
    dest: Location,
    *,
    tol: float | None = None,
    rank: int | None = None,
    ratio: float | None = None,
    block: int | Sequence[int] | None = None,
    blocks: int | Sequence[int] | None = None,
    dtype: DTypeLike | None = None,
    points: Any = None,
    symmetry: bool = True,
    proxy: bool = False,
    seed: int = 0,
    overwrite: bool = False,
    **options: Unpack[RunOptions],
) -> BLLR:
    """Store a matrix as block low-rank factors, whole or not at all.

    Give one goal: `tol`, `rank` or `ratio`. If the job is interrupted, the same call resumes it.

    Parameters
    ----------
    source
        Anything that `open` takes.
    dest, overwrite
        A path such as W.bllr, and whether to replace what is there.
    tol
        The largest error ‖W − W′‖ / ‖W‖, in the Frobenius norm.
    rank
        The rank of every block.
    ratio
        How many times smaller than the matrix the store must be.
    block, blocks
        The side of a block, or the number of blocks along a side; either may be a pair. Without
        them, a sample decides.
    dtype
        One type for all factors. By default each takes the narrowest that serves.
    points
        Coordinates, one row for each row of a square matrix. Nearby points share a block.
    symmetry
        Whether a symmetric matrix stores only one triangle.
    proxy
        With `tol`, whether to skip evaluating the far blocks of a built-in kernel in up to three
        dimensions. That is much faster, but their error is then estimated and not measured.
    seed
        The seed of the sample and of the random sketches.
    **options
        `memory` and the other options of `Matrix.compute`.

    Returns
    -------
    BLLR
        The stored factors, with their measured `error` and the job's `report`.

    Examples
    --------
    >>> K = tr.kernel_matrix(np.linspace(0, 1, 1000), "gaussian", length_scale=0.1)
    >>> F = tr.compress(K, "K.bllr", tol=1e-6)
    >>> F.error <= 1e-6, F.nbytes < K.nbytes / 20
    (True, True)
    """
    goal = Goal.parse(tol, rank, ratio)
    if goal is None:
        raise ArgumentError("Give a goal: tol, rank or ratio (--tol, --rank, --ratio).")
    parsed = Options.parse(**options)
    destination = Destination.of_factors(dest, parsed.storage_options)
    matrix, points = operand(source, parsed), opened_points(points, parsed)
    job = JobContext(parsed, matrix._expression)
    request = CompressionRequest.parse(
        matrix, goal, block, blocks, dtype, points, symmetry, seed, proxy
    )
    inputs = paths(request.matrix) + (
        paths(points._expression) if isinstance(points, Matrix) else []
    )
    destination.check_apart_from(inputs, parsed.scratch)
    plan = cache(lambda: CompressionPlan.plan(request, job, destination.path))
    asked = Record(request.fingerprint, list(matrix.shape), matrix.dtype.name)
    ran = commit(job, destination, overwrite, asked, lambda: Compression(plan(), goal).produce)
    factors = open(destination.path)
    assert isinstance(factors, BLLR)
    stages = job.planner.plan(
        f"the factors of a {format_shape(matrix.shape)} {matrix.dtype} matrix"
    )
    factors.report = compression_report(
        job.report(destination.path, stages, ran), factors._store, destination.path
    )
    return factors
