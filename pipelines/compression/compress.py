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
from tilerank.pipelines.matrix import Matrix
from tilerank.pipelines.opening import open, operand
from tilerank.storage.commit.destination import Destination
from tilerank.storage.commit.workspace import Record
from tilerank.storage.fs.paths import Location
from tilerank.units import format_shape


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
    """Store anything that `open` takes as block low-rank factors, whole or not at all.

    Give one goal: `tol` bounds ‖W − W′‖ / ‖W‖ in the Frobenius norm, `rank` is that of every
    block, and `ratio` is how many times smaller the store must be.

    `block` is the side of a block and `blocks` their number along a side; without either, a sample
    decides. `dtype` fixes the factors' type. `points`, one for each row of a square matrix, puts
    nearby ones in the same block. With `symmetry`, a symmetric matrix stores one triangle.

    With `proxy` and `tol`, the far blocks of a built-in kernel in up to three dimensions come from
    proxy points. That is much faster, but the error is then estimated rather than measured.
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
