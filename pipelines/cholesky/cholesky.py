"""`tilerank.linalg.cholesky`."""

from typing import Any, Unpack

from numpy.typing import ArrayLike

from tilerank.errors import ArgumentError
from tilerank.pipelines.cholesky.dense import DenseCholeskyJob
from tilerank.pipelines.cholesky.job import BlockCholeskyJob
from tilerank.pipelines.cholesky.report import cholesky_report
from tilerank.pipelines.compression.request import opened_points
from tilerank.pipelines.engine.expression import paths
from tilerank.pipelines.engine.options import Options, RunOptions
from tilerank.pipelines.engine.signatures import runs
from tilerank.pipelines.kernel_matrix import as_nugget
from tilerank.pipelines.linalg.checks import matrix_operand, real_number
from tilerank.pipelines.linalg.factor import BlockCholesky, Cholesky
from tilerank.pipelines.matrix import Matrix
from tilerank.pipelines.opening import open
from tilerank.storage.fs.paths import Location
from tilerank.units import whole_number


@runs
def cholesky(
    K: Any,
    dest: Location,
    *,
    tol: float | None = None,
    nugget: float | ArrayLike = 0.0,
    points: Any = None,
    block: int | None = None,
    overwrite: bool = False,
    **options: Unpack[RunOptions],
) -> Cholesky:
    """Store a Cholesky factor L with K = L Lᴴ, whole or not at all.

    Parameters
    ----------
    K
        Anything that `open` takes, if it is symmetric or Hermitian, and positive definite.
    dest, overwrite
        A path such as K.chol. If the job is interrupted, the same call resumes it.
    tol
        If given, L is block low-rank, with ‖K − L Lᴴ‖ ≤ tol ‖K‖ in the Frobenius norm. It is
        tightened where K's smallest eigenvalue calls for that.
    nugget
        With `tol`: what to add to K's diagonal, as one number or one for each row.
    points, block
        With `tol`: as for `compress`. A kernel matrix brings its own points.
    **options
        `memory` and the other options of `Matrix.compute`.

    Returns
    -------
    Cholesky
        A `Matrix` with `solve`, `logdet`, `sample` and `report`. `open(dest)` gives it again.

    Raises
    ------
    NotSymmetricError, NotPositiveDefiniteError, NotFiniteError
        With the entry or the pivot at fault, and with `tol` the nugget that would do.

    Examples
    --------
    >>> L = tr.linalg.cholesky([[4.0, 2.0], [2.0, 10.0]], "K.chol")
    >>> L.solve([6.0, 12.0])
    array([1., 1.])
    """
    matrix = matrix_operand(K, parsed := Options.parse(**options), square=True)
    added, dest = as_nugget(nugget, len(matrix)), "" if dest is None else dest
    job: DenseCholeskyJob | BlockCholeskyJob
    if tol is None:
        if added.any() or points is not None or block is not None:
            raise ArgumentError(
                "nugget, points and block are for a block low-rank factor. Give tol= (--tol) too."
            )
        job = DenseCholeskyJob(matrix, {"kind": "cholesky"}, dest, parsed)
        report = job.conduct(job.attempt, job.produce, overwrite)
    else:
        tol = real_number(tol, "tol", 1e-15, 1, ", such as 1e-6")
        block = None if block is None else whole_number(block, "block")
        points = opened_points(points, parsed)
        job = BlockCholeskyJob(matrix, tol, added, block, points, dest, parsed)
        if job.destination and isinstance(points, Matrix):
            job.destination.check_apart_from(paths(points._expression), parsed.scratch)
        report = job.conduct(job.attempt, job.produce, overwrite)
    assert job.destination
    factor = open(job.destination.path)
    assert isinstance(factor, Cholesky)
    factor._matrix = matrix
    factor.report = cholesky_report(report, factor) if isinstance(factor, BlockCholesky) else report
    return factor
