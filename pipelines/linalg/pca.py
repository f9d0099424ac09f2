"""Principal components: the SVD of a matrix that is centred as it is read."""

from typing import Any, Unpack

import numpy as np

from tilerank.buffers import Array
from tilerank.errors import DoesNotFitError, ShapeError
from tilerank.pipelines.algebra import centring, statistics
from tilerank.pipelines.engine.casting import does_not_fit
from tilerank.pipelines.engine.options import Options, SaveOptions
from tilerank.pipelines.engine.planner import Planner
from tilerank.pipelines.engine.signatures import saves
from tilerank.pipelines.linalg.checks import matrix_operand, refuse_if_not_finite
from tilerank.pipelines.linalg.iteration import AxisLabels, ResultArrays
from tilerank.pipelines.linalg.results import PCA, standardised
from tilerank.pipelines.linalg.svd import SvdJob
from tilerank.pipelines.matrix import Matrix
from tilerank.storage.fs.paths import Location
from tilerank.storage.sparse.source import Sparse


@saves
def pca(
    A: Any,
    k: int,
    *,
    scale: bool = False,
    tol: float | None = None,
    max_passes: int = 300,
    seed: int = 0,
    dest: Location | None = None,
    overwrite: bool = False,
    **options: Unpack[SaveOptions],
) -> PCA:
    """The k principal components of A's rows, by scikit-learn's conventions.

    Parameters
    ----------
    A
        Anything that `open` takes, with a row for each sample. A sparse matrix stays sparse.
    k
        How many, up to the shorter side of A.
    scale
        Whether each column is divided by its standard deviation, as by `StandardScaler`.
    tol, max_passes, seed, dest, overwrite
        As for `svd`. `open(dest)` gives the result again.
    **options
        `chunks`, `codec`, `memory` and the other options of `Matrix.save`.

    Returns
    -------
    PCA
        With `components` and `scores`, which are labelled matrices; `explained_variance`,
        `explained_variance_ratio`, `mean` and `scale`; `transform(B)`; and `report`.

    Examples
    --------
    >>> p = tr.linalg.pca([[0.0, 0.0], [3.0, 4.0], [6.0, 8.0]], k=1)
    >>> p.components.compute().round(6), p.explained_variance.round(6)
    (array([[0.6, 0.8]]), array([25.]))
    """
    matrix = matrix_operand(A, parsed := Options.for_saving(dest is not None, **options))
    if len(matrix) < 2:
        raise ShapeError("One row has no variance. Give a row for each sample, or transpose it.")
    about = {"kind": "pca", "k": k, "tol": tol, "seed": seed, "scale": bool(scale)}
    found: PCA = _PcaJob(matrix, max_passes, dest, parsed, **about).result(overwrite)
    return found


class _PcaJob(SvdJob):
    _vector_bytes = 64

    def rehearse(self, matrix: Matrix, block: Array, planner: Planner) -> None:
        """Plan stand-ins for the costliest case, in which every column is scaled and some sparse
        columns are filled."""
        mean = np.full(matrix.shape[1], 0.1, np.result_type(self.dtype, np.float64))
        spread = np.where(np.arange(len(mean)), 1.0, 0.0)
        self.planned(planner, self._moments(matrix))
        centred = self._centred(matrix, mean, spread + 1, spread)._expression
        super().rehearse(Matrix(planner.readable(centred), 2), block, planner)

    def find(self, matrix: Matrix) -> ResultArrays:
        (mean, variance), rows = self.compute(*self._moments(matrix)), len(matrix)
        if not np.isfinite(variance).all():
            refuse_if_not_finite(matrix, "A", self.compute)
            raise does_not_fit("A column's variance", variance.dtype)
        if variance.max() < 1e-280 and 0 < self.compute(abs(matrix).max())[0] < 1e-120:
            raise DoesNotFitError("The variances are too small for float64. Scale the matrix up.")
        spread = np.sqrt(variance)
        is_scaled = self.about["scale"] & (spread > 10 * np.finfo(float).eps * abs(mean))
        scale = np.where(is_scaled, spread, 1)
        u, s, vt = self.triplets(self.prepared(self._centred(matrix, mean, scale, spread)))
        ratio = s**2 / rows / ((variance / scale**2).sum() or 1)
        self.facts["values"], names = ratio.tolist(), [f"PC{n + 1}" for n in range(self.k)]
        return {
            "components": (vt, names, 1),
            "scores": (u * self.rounded(s), 0, names),
            "explained_variance": (self.rounded(s**2 / (rows - 1)), names, None),
            "explained_variance_ratio": (self.rounded(ratio), names, None),
            "mean": (mean, 1, None),
            "scale": (scale, 1, None),
        }

    def in_memory(self, part: Array | Matrix, *axes: AxisLabels) -> Any:
        if (values := super().in_memory(part)).ndim == 1:
            return values
        return Matrix._in_memory(values, *(list(self.labels(axis) or ()) for axis in axes))

    def _moments(self, matrix: Matrix) -> list[Matrix]:
        wide = np.result_type(self.dtype, np.float64)
        variance = statistics.variance(matrix, 0, wide, 0, False, False, False, self.dtype != wide)
        return [matrix.mean(axis=0, dtype=wide), Matrix._of(variance)]

    def _centred(self, matrix: Matrix, mean: Array, scale: Array, spread: Array) -> Matrix:
        """Centre and scale the matrix lazily.

        A sparse column whose mean exceeds its deviation has few zeros, so all of its entries are
        stored.
        """
        window = matrix._expression
        if not isinstance(base := window.base, Sparse):
            return standardised(matrix, mean, scale, spread)
        own, axis = window.over(base), int(window.transposed)
        mean, scale, exact = (np.expand_dims(v, axis) for v in (mean, scale, abs(mean) > spread))
        found = centring.standardised(own.T if axis else own, mean, scale, exact, self.dtype)
        return Matrix(found.T if axis else found, 2)
