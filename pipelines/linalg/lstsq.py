"""Least squares: one pass for the triangle of a QR decomposition, and then a small problem."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
import scipy.linalg

from tilerank.buffers import Array, DType
from tilerank.cluster import lapack
from tilerank.pipelines.engine.casting import cast, does_not_fit
from tilerank.pipelines.engine.expression import Expression
from tilerank.pipelines.engine.operation import Operation, names
from tilerank.pipelines.engine.options import Options, SaveOptions
from tilerank.pipelines.engine.planner import Planner
from tilerank.pipelines.engine.signatures import saves
from tilerank.pipelines.linalg.checks import (
    matrix_operand,
    real_number,
    right_hand_side,
    working_dtype,
)
from tilerank.pipelines.linalg.tsqr import Triangle
from tilerank.pipelines.matrix import Matrix
from tilerank.storage.core.grid import as_slice
from tilerank.storage.core.node import View
from tilerank.storage.core.source import Source
from tilerank.storage.core.view import Window, load
from tilerank.storage.fs.paths import Location
from tilerank.units import MiB


@saves
def lstsq(
    A: Any,
    b: Any,
    *,
    ridge: float = 0.0,
    dest: Location | None = None,
    overwrite: bool = False,
    **options: Unpack[SaveOptions],
) -> Any:
    """The x that minimises ‖A x − b‖² + ridge × ‖x‖², from one pass over A.

    If A's rank is deficient, it is the solution of least norm, and a warning is logged.

    Parameters
    ----------
    A
        Anything that `open` takes. A few squares of its width must fit the memory limit.
    b
        A vector, or a matrix with a column for each problem.
    ridge
        The weight of the penalty, as scikit-learn's `alpha`.
    dest, overwrite
        As for `Matrix.save`. The job then resumes if it is interrupted.
    **options
        `chunks`, `codec`, `memory` and the other options of `Matrix.save`.

    Returns
    -------
    x
        An ndarray, or with `dest` the stored matrix, which has labels.

    Examples
    --------
    >>> tr.linalg.lstsq([[1.0, 0.0], [1.0, 1.0], [1.0, 2.0]], [1.0, 3.0, 5.0]).round(6)
    array([1., 2.])
    """
    matrix = matrix_operand(A, parsed := Options.for_saving(dest is not None, **options))
    right, ridge = right_hand_side(b, len(matrix), parsed), real_number(ridge, "ridge", 0, np.inf)
    x = Matrix(View.of(LeastSquares(matrix._expression, right._expression, ridge)), right.ndim)
    return x._delivered(dest, overwrite, options)


class LeastSquares(Operation):
    is_heavy, name = True, "a least squares solution"

    def __init__(self, a: Expression, b: Expression, ridge: float) -> None:
        super().__init__((a.shape[1], b.shape[1]), working_dtype(a.dtype, b.dtype), (a, b), ridge)
        self.ridge, self.named = ridge, (names(a, 1), names(b, 1))

    def matched(self) -> Iterable[tuple[Expression | None, Expression | None]]:
        return [(names(self.children[0], 0), names(self.children[1], 0))]

    def read(self, view: Expression, planner: Planner) -> Window:
        a, b = self.children
        rounding = np.finfo(float).eps * (8 + a.shape[1] + a.shape[0] ** 0.5)
        cutoff = max(rounding, np.finfo(working_dtype(a.dtype)).eps * (not self.ridge))
        triangle = planner.readable(View.of(Triangle(a, b)))
        return view.over(_Solution(triangle, self.dtype, self.ridge, float(cutoff)))


class _Solution(Source):
    """A source that solves the small problem from [R, Qᴴ B].

    Singular values below `cutoff` times the largest count as zero.
    """

    remarks: set[str]

    def __init__(self, triangle: Window, dtype: DType, ridge: float, cutoff: float) -> None:
        (n, width), own = triangle.shape, triangle.base.profile
        self.children, self.shape, self.dtype = (triangle,), (n, width - n), dtype
        self.name, self.key, self.ridge, self.cutoff = "the solution", object(), ridge, cutoff
        held = (3 * width + 256) * n * triangle.dtype.itemsize + own.memory + 8 * MiB
        whole, self.remarks = (n, max(1, width - n)), set()
        self.profile = replace(
            own, grain=whole, request=whole, workspace=0, overhead=held, request_seconds=n**3 * 1e-9
        )

    def identity(self) -> str:
        return ascii(("least squares", self.dtype, self.ridge, self.cutoff))

    def read_into(self, rows: range, cols: range, out: Array, workspace: Array) -> None:
        top, n = np.asfortranarray(load(self.children[0])), self.shape[0]
        if self.ridge:
            np.fill_diagonal(penalty := np.zeros_like(top), self.ridge**0.5)
            lapack.tpqrt(top, penalty)
            del penalty
        if not np.isfinite(top).all():
            raise does_not_fit("A column's norm", top.dtype)
        r, c = top[:, :n], top[:, n:][:, as_slice(cols)]
        # Scale the columns first, so that their units do not affect the test of rank.
        sizes = abs(r).max(axis=0)
        values = scipy.linalg.svdvals(r / np.where(sizes, sizes, 1), True, False)
        if values[-1] > self.cutoff * values[0]:
            x = scipy.linalg.solve_triangular(r, c, check_finite=False)
        else:
            x, _, rank, _ = scipy.linalg.lstsq(r, c, self.cutoff, check_finite=False)
            self.remarks.add(
                f"The matrix has rank {rank:,}, of {n:,} columns, when singular values below "
                f"{self.cutoff:.2g} of the largest count as zero, so this is the solution of least "
                "norm. If the columns are in very different units, scale them first."
            )
        if not np.isfinite(x).all():
            raise does_not_fit("A value of the solution", x.dtype)
        out[...] = cast(np.ascontiguousarray(x[as_slice(rows)]), self.dtype)
