"""The leading singular triplets: Lanczos on the shorter side, and one product for the other."""

from contextlib import suppress
from typing import Any, Unpack

import numpy as np
import scipy.linalg

from tilerank.buffers import Array
from tilerank.errors import DoesNotFitError
from tilerank.pipelines.algebra.joining import concatenated
from tilerank.pipelines.engine.options import Options, SaveOptions
from tilerank.pipelines.engine.planner import Planner
from tilerank.pipelines.engine.signatures import saves
from tilerank.pipelines.linalg.checks import matrix_operand, refuse_if_not_finite
from tilerank.pipelines.linalg.gram import Gram
from tilerank.pipelines.linalg.iteration import Iteration, ResultArrays, largest_entries, phases
from tilerank.pipelines.linalg.krylov import Krylov
from tilerank.pipelines.linalg.results import SVD
from tilerank.pipelines.linalg.tsqr import Triangle
from tilerank.pipelines.matrix import Matrix
from tilerank.pipelines.operands import lazy
from tilerank.storage.core.arrays import array_window
from tilerank.storage.core.node import View
from tilerank.storage.fs.paths import Location


@saves
def svd(
    A: Any,
    k: int,
    *,
    tol: float | None = None,
    max_passes: int = 300,
    seed: int = 0,
    dest: Location | None = None,
    overwrite: bool = False,
    **options: Unpack[SaveOptions],
) -> SVD:
    """The k largest singular values, with their vectors.

    Parameters
    ----------
    A
        Anything that `open` takes: dense, sparse, lazy or compressed.
    k
        How many, up to the shorter side of A.
    tol
        Both ‖Av − σu‖ and ‖Aᴴu − σv‖ are at most tol × σ, or as little as rounding allows. The
        error of σ is about its square. The default is 1e-8 in double precision. In single it is
        from 5e-4 to 1e-2: what it takes, on this spectrum, to be more accurate than scikit-learn.
    max_passes
        The most passes over A before `ConvergenceError` is raised.
    seed
        Of the random start.
    dest, overwrite
        A Zarr group for the three parts. The job then resumes if it is interrupted.
    **options
        `chunks`, `codec`, `memory` and the other options of `Matrix.save`.

    Returns
    -------
    U, s, Vt
        A tuple with a `.report`: ndarrays, or with `dest` stored matrices. The largest value comes
        first, and the largest entry of each row of Vt is positive.

    Examples
    --------
    >>> U, s, Vt = tr.linalg.svd(np.diag([1.0, 3.0, 2.0]), k=2)
    >>> s.round(6)
    array([3., 2.])
    """
    matrix = matrix_operand(A, parsed := Options.for_saving(dest is not None, **options))
    job = SvdJob(matrix, max_passes, dest, parsed, kind="svd", k=k, tol=tol, seed=seed)
    found: SVD = job.result(overwrite)
    return found


class SvdJob(Iteration):
    single_tol = 5e-4, 1e-2

    def rehearse(self, matrix: Matrix, block: Array, planner: Planner) -> None:
        tall = _tall(matrix)
        for _ in range(2):  # The second pass also counts the memory that the first retains.
            self.planned(planner, [_gram(tall, block)])
        image = Matrix(planner.evaluate((tall @ block[:, : self.k])._expression), 2)
        self.planned(planner, [_triangle(image), image @ block[: self.k, : self.k]])

    def find(self, matrix: Matrix) -> ResultArrays:
        u, s, vt = self.triplets(matrix)
        self.facts["values"] = s.tolist()
        return {"U": (u, 0, None), "s": (self.rounded(s), None, None), "Vt": (vt, None, 1)}

    def triplets(self, matrix: Matrix) -> tuple[Any, Array, Any]:
        """Return U, s and Vᴴ.

        The longer vectors are lazy, and the values are in double precision.
        """
        tall, krylov, unit = self._short_side(matrix)
        values, short = krylov.values, krylov.vectors
        while True:  # Until no further value turns out to be zero.
            long, values = self._long_side(tall, short, rank := np.count_nonzero(values))
            if np.count_nonzero(values := values * (values > krylov.zero)) == rank:
                break
        self.record_residuals(krylov, values, unit)
        if tall.shape != matrix.shape:
            rows = self.compute(abs(long).argmax(axis=0))[0]
            turn = phases(self.compute(long[rows])[0].diagonal())
            return (short * turn).conj(), values * unit, (long * turn).T
        turn = phases(largest_entries(short))
        return long * turn, values * unit, (short * turn).conj().T

    def _short_side(self, matrix: Matrix) -> tuple[Matrix, Krylov, float]:
        """Run Lanczos for the shorter singular vectors.

        Return the tall form of the matrix divided by a unit that keeps its squares in range, the
        finished iteration, and that unit.
        """
        tall, unit, limits = _tall(matrix), 0.0, np.finfo(self.dtype)

        def product(block: Array) -> Array:
            nonlocal tall, unit
            if not unit:
                unit = 1.0
                with suppress(DoesNotFitError):
                    (image,) = self.compute(_gram(tall, block))
                    if limits.tiny**0.5 < abs(image).max() < limits.max**0.5:
                        return image.conj()
                refuse_if_not_finite(matrix, "A", self.compute)
                exponent = np.frexp(self.compute(abs(tall.astype(self.dtype)).max())[0])[1]
                unit = 2.0 ** int(np.clip(exponent, limits.minexp, limits.maxexp - 1))
                tall = self.prepared(tall / unit)
            return self.compute(_gram(tall, block))[0].conj()

        krylov = self.iterated(product, "largest", squared=True)
        return tall, krylov, unit

    def _long_side(self, tall: Matrix, v: Array, rank: Any) -> tuple[Matrix, Array]:
        """Return the longer singular vectors and the values, from A V = Q R and the SVD of R.

        This finds the values without squaring them. V is rotated in place.
        """
        k, rows = self.k, len(tall)
        image = tall @ v[:, :rank]
        if rank < k:  # Any other directions will do for the zeros.
            head = np.random.default_rng(self.seed).standard_normal((min(rows, 2 * k), k - rank))
            zeros = np.broadcast_to(np.zeros(1, self.dtype), (rows - len(head), k - rank))
            others = concatenated([lazy(head.astype(self.dtype)), lazy(zeros)], 0)
            image = Matrix._of(concatenated([image, others], 1))
        image = self.prepared(image, stored=True)
        r = self._triangle(image)
        rotation, values = np.eye(k, dtype=r.dtype), np.zeros(k)
        if rank:
            rotation[:rank, :rank], values[:rank], turn = np.linalg.svd(r[:rank, :rank])
            v[:, :rank] = v[:, :rank] @ turn.conj().T.astype(self.dtype)
        if not r.diagonal().all():
            return image, values * (np.arange(k) < rank - 1)
        long = image @ scipy.linalg.solve_triangular(r, rotation).astype(self.dtype)
        if np.linalg.cond(r / abs(r).max(axis=0)) > 4:  # Some columns lay close to the others.
            long = self.prepared(long, stored=True)
            long = long @ np.linalg.inv(self._triangle(long)).astype(self.dtype)
        return long, values

    def _triangle(self, tall: Matrix) -> Array:
        """Return the R of a QR decomposition, with a real diagonal that has no negative entry."""
        (r,) = self.compute(_triangle(tall))
        return np.where(r.diagonal().real[:, None] < 0, -r, r)


def _tall(matrix: Matrix) -> Matrix:
    return matrix if matrix.shape[0] >= matrix.shape[1] else matrix.T


def _gram(tall: Matrix, block: Array) -> Matrix:
    return Matrix(View.of(Gram(tall._expression, array_window(block))), 2)


def _triangle(tall: Matrix) -> Matrix:
    return Matrix(View.of(Triangle(tall._expression, tall._expression[:, :0])), 2)
