"""Reductions as NumPy defines them: their axes, their dtypes, and their results when empty."""

import operator
from collections.abc import Sequence
from math import prod
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tilerank.errors import ArgumentError, AxisError, ShapeError
from tilerank.pipelines.algebra.broadcasting import astype, elementwise, where
from tilerank.pipelines.algebra.reducers import (
    FirstExtreme,
    Fold,
    IntegerSum,
    Moments,
    Norm,
    Reducer,
)
from tilerank.pipelines.algebra.reduction import Reduction
from tilerank.pipelines.engine.expression import Expression
from tilerank.pipelines.operands import Lazy, lazy
from tilerank.storage.core.node import View
from tilerank.storage.core.source import numeric_dtype

Axis = int | Sequence[int] | None


def checked_axis(axis: Any, ndim: int) -> int:
    try:
        return range(ndim)[operator.index(axis)]
    except (IndexError, TypeError):
        known = " or ".join(map(str, range(ndim))) or "None"
        raise AxisError(f"There is no axis {axis!r} in {ndim} dimensions. Use {known}.") from None


def _axes(matrix: Lazy, axis: Axis) -> tuple[int, ...]:
    given = range(matrix.ndim) if axis is None else axis if isinstance(axis, Sequence) else [axis]
    axes = tuple(checked_axis(each, matrix.ndim) for each in given)
    if len(set(axes)) < len(axes) or (matrix.ndim and not axes):
        raise ArgumentError(f"axis={axis!r} cannot be used. Name one axis or both, each once.")
    return axes


def _count(matrix: Lazy, axis: Axis) -> int:
    return prod(matrix.shape[each] for each in _axes(matrix, axis))


def _reduced(reducer: Reducer, matrix: Lazy, axis: Axis, keepdims: bool, empty: Any = None) -> Lazy:
    """Apply a reducer along an axis. `empty` is its result for no entries, if it has one."""
    axes, view = _axes(matrix, axis), matrix._expression
    is_whole = len(axes) == matrix.ndim
    operand = view.T if axes == (1,) else view
    result: Expression = View.of(Reduction(reducer, operand, None if is_whole else 0))
    if not _count(matrix, axis) and empty is None:
        raise ShapeError(f"A matrix of shape {matrix.shape} has no extreme there. Give it entries.")
    if not view.size:
        result = lazy(np.broadcast_to(np.array(empty or 0, result.dtype), result.shape))._expression
    if not keepdims:
        return Lazy(result, matrix.ndim - len(axes))
    return Lazy(result.T if axes == (0,) else result, matrix.ndim)


def _skipping(matrix: Lazy, skipna: bool, neutral: bool) -> Lazy:
    is_needed = skipna and matrix.dtype.kind in "fc"
    return where(elementwise(np.isnan, matrix), neutral, matrix) if is_needed else matrix


def _inexact(matrix: Lazy, dtype: DTypeLike | None) -> np.dtype[Any]:
    return numeric_dtype(np.result_type(matrix.dtype, 1.0) if dtype is None else dtype)


def total(matrix: Lazy, axis: Axis, dtype: DTypeLike | None, keepdims: bool, skipna: bool) -> Lazy:
    dtype = numeric_dtype(np.empty(0, matrix.dtype).sum().dtype if dtype is None else dtype)
    if dtype.kind in "fc":
        wide = Fold(np.add, np.result_type(matrix.dtype, np.float64))
        return astype(_reduced(wide, _skipping(matrix, skipna, False), axis, keepdims, 0), dtype)
    if matrix.dtype.kind in "fc" or dtype.kind == "b":
        matrix = astype(_skipping(matrix, skipna, False), dtype)
    reducer = IntegerSum(np.dtype("u8" if matrix.dtype.kind == "u" else "i8"))
    return astype(_reduced(reducer, matrix, axis, keepdims, 0), dtype)


def mean(matrix: Lazy, axis: Axis, dtype: DTypeLike | None, keepdims: bool, skipna: bool) -> Lazy:
    reducer = Moments(bool(skipna) and matrix.dtype.kind in "fc", None)
    return astype(_reduced(reducer, matrix, axis, keepdims, np.nan), _inexact(matrix, dtype))


def variance(
    matrix: Lazy,
    axis: Axis,
    dtype: DTypeLike | None,
    ddof: float,
    keepdims: bool,
    skipna: bool,
    root: bool = False,
    is_narrow: bool = False,
) -> Lazy:
    """Return the variance, or with `root` the standard deviation.

    With `is_narrow`, it need only be accurate to single precision, whatever its dtype.
    """
    if not isinstance(ddof, Real):
        raise ArgumentError(f"ddof={ddof!r} cannot be used. Give a number, such as 0 or 1.")
    result = np.empty(0, _inexact(matrix, dtype)).real.dtype
    is_narrow |= result.itemsize < 8
    reducer = Moments(bool(skipna) and matrix.dtype.kind in "fc", float(ddof), is_narrow)
    found = _reduced(reducer, matrix, axis, keepdims, np.nan)
    return astype(elementwise(np.sqrt, found) if root else found, result)


def extreme(
    matrix: Lazy, axis: Axis, keepdims: bool, skipna: bool, largest: bool, position: bool = False
) -> Lazy:
    function = ((np.minimum, np.maximum), (np.fmin, np.fmax))[bool(skipna)][largest]
    return _reduced((FirstExtreme if position else Fold)(function), matrix, axis, keepdims)


def logical(matrix: Lazy, axis: Axis, keepdims: bool, skipna: bool, every: bool) -> Lazy:
    reducer = Fold(np.logical_and if every else np.logical_or, np.dtype(bool))
    return _reduced(reducer, _skipping(matrix, skipna, every), axis, keepdims, every)


def norm(matrix: Lazy, ord: Any = None, axis: Axis = None, keepdims: bool = False) -> Lazy:
    axes, dtype = _axes(matrix, axis), np.finfo(_inexact(matrix, None)).dtype
    if ord is None or ord == ("fro" if len(axes) == 2 else 2):
        return astype(_reduced(Norm(), matrix, axis, keepdims, 0), dtype)
    if not isinstance(ord, Real) or (len(axes) == 2 and abs(ord) not in (1, np.inf)):
        raise ArgumentError(
            f"ord={ord!r} is not supported. Use None, 1, -1, inf or -inf; or for a matrix 'fro', "
            "and for a vector any number."
        )
    order = float(ord)
    sizes = elementwise(np.absolute, astype(matrix, np.result_type(matrix.dtype, np.float64)))
    if len(axes) == 2:
        sizes = total(sizes, axes[abs(order) != 1], None, True, False)
    if len(axes) == 2 or abs(order) == np.inf:
        found = extreme(sizes, axis, keepdims, False, largest=order > 0)
    elif order in (0, 1):
        found = total(sizes if order else astype(sizes, bool), axis, None, keepdims, False)
    else:
        powers = total(elementwise(np.power, sizes, order), axis, None, keepdims, False)
        found = elementwise(np.power, powers, 1 / order)
    return astype(found, dtype)
