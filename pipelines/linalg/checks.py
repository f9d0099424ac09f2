"""What the decompositions refuse: wrong shapes, values that are not finite, and asymmetry."""

from collections.abc import Callable
from contextlib import suppress
from numbers import Real
from typing import Any

import numpy as np

from tilerank.buffers import Array, DType
from tilerank.errors import (
    ArgumentError,
    DoesNotFitError,
    NotFiniteError,
    NotSymmetricError,
    ShapeError,
)
from tilerank.pipelines.algebra.broadcasting import elementwise
from tilerank.pipelines.engine.options import Options
from tilerank.pipelines.matrix import Matrix
from tilerank.pipelines.operands import lazy
from tilerank.storage.stores.bllr.source import FactorSource

Compute = Callable[..., list[Array]]
"""A function that computes lazy matrices within the job."""


def matrix_operand(source: Any, options: Options, square: bool = False) -> Matrix:
    matrix = Matrix._of(lazy(source, options))
    if matrix.ndim != 2 or not matrix.size:
        raise ShapeError(
            f"Shape {matrix.shape} is not that of a matrix with entries. Give one. "
            "v[:, None] makes a vector a column."
        )
    if square and matrix.shape[0] != matrix.shape[1]:
        raise ShapeError(
            f"Shape {matrix.shape} is not square. Give a symmetric matrix, or use svd."
        )
    return matrix


def right_hand_side(source: Any, rows: int, options: Options) -> Matrix:
    found = Matrix._of(lazy(source, options))
    if found.shape[:1] != (rows,):
        raise ShapeError(
            f"The right-hand side has shape {found.shape}, and the matrix has {rows:,} rows. Give "
            "a vector of that length, or a matrix with a column for each."
        )
    return found


def working_dtype(*dtypes: DType) -> DType:
    return np.result_type(*(np.result_type(dtype, 1.0) for dtype in dtypes), np.float32)


def real_number(value: Any, name: str, least: float, below: float, advice: str = "") -> float:
    if not isinstance(value, Real) or not least <= float(value) < below:
        wanted = f"from {least:.2g} " + (f"to below {below:g}" if below < np.inf else "up")
        raise ArgumentError(f"{name}={value!r} cannot be used. Give a number {wanted}{advice}.")
    return float(value)


def check_finite(values: Array, name: str, top: int = 0, left: int = 0) -> None:
    """Raise if a block holds NaN or infinity. `top` and `left` place the block in its matrix."""
    if not (is_finite := np.isfinite(values)).all():
        row, col = np.unravel_index(is_finite.argmin(), values.shape)
        raise _not_finite(name, values[row, col], top + int(row), left + int(col))


def _not_finite(name: str, value: Any, row: int, col: int) -> NotFiniteError:
    line = f"{name} = tr.where(np.isfinite({name}), {name}, 0) puts zeros there"
    if np.isnan(value) and name != "K":
        mean = f"{name}.mean(axis=0, skipna=True)"
        line = (
            f"{name} = tr.where(np.isnan({name}), {mean}, {name}) puts the means there, and {line}"
        )
    return NotFiniteError(
        f"{name} holds {value} at row {row:,}, column {col:,}, counting from 0. Impute such values "
        f"first, in the matrix that tr.open gives: {line}."
    )


def refuse_if_not_finite(matrix: Matrix, name: str, compute: Compute) -> None:
    """Raise if the matrix holds NaN or infinity.

    This takes a pass, so it is called only after a result has turned out not to be finite.
    """
    row, col = _largest_at(~Matrix._of(elementwise(np.isfinite, matrix)), compute)
    check_finite(compute(matrix[row : row + 1, col : col + 1])[0], name, row, col)


def _largest_at(matrix: Matrix, compute: Compute) -> tuple[int, int]:
    return divmod(int(compute(matrix.argmax())[0]), matrix.shape[1])


def probes(matrix: Matrix, x: Array) -> list[Matrix]:
    """Return K X and Kᵀ conj(X), or only the first if K is real and known to be symmetric."""
    is_known = matrix._expression.is_symmetric and matrix.dtype.kind != "c"
    return [matrix @ x, matrix.T @ x.conj()][: 2 - is_known]


def probe_vectors(matrix: Matrix) -> Array:
    largest = len(matrix) ** -0.5
    return np.random.default_rng(0).uniform(-largest, largest, (len(matrix), 4))


def check_hermitian(matrix: Matrix, compute: Compute) -> None:
    """Raise unless the matrix is Hermitian to within rounding.

    Products with random vectors are compared first, and the entries only if those differ. An entry
    is measured against its own row and column. A compressed matrix is allowed its error in every
    entry.
    """
    allowed = float(np.finfo(np.result_type(matrix.dtype, 1.0)).eps) ** 0.75
    base = matrix._expression.base
    error = 8 * base.store.header.error if isinstance(base, FactorSource) else 0
    with suppress(DoesNotFitError):
        found = compute(*probes(matrix, probe_vectors(matrix)))
        if all(np.isfinite(each).all() for each in found):
            sizes = abs(found[0]).max(axis=1, keepdims=True)
            if (abs(found[0] - found[-1].conj()) <= allowed * sizes + error * sizes.max()).all():
                return
    refuse_if_not_finite(matrix, "K", compute)
    values = matrix.astype(np.result_type(matrix.dtype, float))
    sizes = np.maximum(*compute(abs(values).max(axis=0), abs(values).max(axis=1)))
    roots = np.sqrt(np.where(sizes, sizes + error / allowed * sizes.max(), 1))
    excess = abs(values / 2 - values.conj().T / 2) / roots / roots[:, None]
    row, col = sorted(_largest_at(excess, compute))
    one, other = compute(matrix[row, col], matrix[col, row])
    if abs(one / 2 - other.conj() / 2) / roots[row] / roots[col] > allowed / 2:
        kind, turn = ("Hermitian", "conj().T") if matrix.dtype.kind == "c" else ("symmetric", "T")
        raise NotSymmetricError(
            f"K is not {kind}: K[{row}, {col}] is {one[()]!s}, and K[{col}, {row}] is "
            f"{other[()]!s}. If only rounding sets them apart, give (K + K.{turn}) / 2."
        )
