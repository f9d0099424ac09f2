"""Elementwise functions of lazy matrices, arrays and numbers, by NumPy's rules."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tilerank.errors import DoesNotFitError, DTypeError, ShapeError
from tilerank.pipelines.algebra.elementwise import Elementwise
from tilerank.pipelines.algebra.steps import Cast, Step
from tilerank.pipelines.operands import Lazy, lazy
from tilerank.storage.core.node import View
from tilerank.storage.core.source import numeric_dtype

_NUMBERS = int | float | complex | np.number | np.bool_


def elementwise(function: Callable[..., Any], *given: Any, output: int | None = None) -> Lazy:
    """Apply a function lazily, with broadcasting. Python's numbers do not widen the result."""
    arguments = [*map(_argument, given)]
    if not any(isinstance(each, Lazy) for each in arguments):
        arguments[0] = Lazy(lazy([arguments[0]])._expression, 0)
    operands = [each for each in arguments if isinstance(each, Lazy)]
    try:
        ndim = len(np.broadcast_shapes(*(each.shape for each in operands)))
    except ValueError:
        raise ShapeError(
            f"The shapes {' and '.join(str(each.shape) for each in operands)} do not broadcast. "
            "A vector counts as a row: make it a column with v[:, None], or keepdims=True."
        ) from None
    views = [o._expression.T if o.ndim == 1 < ndim else o._expression for o in operands]
    step = Step.of(function, [x.dtype if isinstance(x, Lazy) else x for x in arguments], output)
    return Lazy(View.of(Elementwise(step, views)), ndim)


def applied(ufunc: np.ufunc, inputs: Sequence[Any], dtype: DTypeLike | None) -> list[Lazy]:
    """Return each output of a ufunc as a lazy matrix.

    With a `dtype`, the inputs are cast as NumPy would cast them.
    """
    if dtype is not None:
        inputs = [*map(_argument, inputs)]
        given = [
            getattr(x, "dtype", np.dtype(bool) if type(x) is bool else type(x)) for x in inputs
        ]
        signature = (*[None] * ufunc.nin, *[np.dtype(dtype)] * ufunc.nout)
        loop = ufunc.resolve_dtypes((*given, *[None] * ufunc.nout), signature=signature)
        pairs = zip(inputs, loop, strict=False)
        inputs = [astype(x, to) if isinstance(x, Lazy) else to.type(x) for x, to in pairs]
    outputs = range(ufunc.nout) if ufunc.nout > 1 else [None]
    return [elementwise(ufunc, *inputs, output=output) for output in outputs]


def _argument(given: Any) -> Any:
    """Return a scalar as a number, and anything else as a lazy matrix."""
    given = given[()] if type(given) is np.ndarray and not given.ndim else given
    return given if isinstance(given, _NUMBERS) else lazy(given)


def astype(matrix: Lazy, dtype: DTypeLike) -> Lazy:
    if (dtype := numeric_dtype(dtype)) == matrix.dtype:
        return matrix
    if matrix.dtype.kind == "c" and dtype.kind not in "cb":
        raise DTypeError(f"{dtype} would lose the imaginary parts. Take .real or abs() first.")
    return elementwise(Cast(dtype), matrix)


def where(condition: Any, x: Any, y: Any) -> Lazy:
    found = elementwise(np.where, condition, x, y)
    if found.dtype.kind in "iu":  # NumPy would wrap such a number without a word.
        limits = np.iinfo(found.dtype)
        for number in (x, y):
            if isinstance(number, int) and not limits.min <= number <= limits.max:
                raise DoesNotFitError(
                    f"{number} does not fit {found.dtype}. Widen the matrix first, with .astype()."
                )
    return found


def clip(matrix: Lazy, low: Any = None, high: Any = None) -> Lazy:
    if matrix.dtype.kind in "iu":  # A bound beyond the dtype's range has no effect.
        limits = np.iinfo(matrix.dtype)
        low = None if type(low) is int and low <= limits.min else low
        high = None if type(high) is int and high >= limits.max else high
    bounds = [getattr(x := _argument(each), "dtype", x) for each in (low, high) if each is not None]
    matrix = astype(matrix, np.result_type(matrix.dtype, *bounds))
    matrix = matrix if low is None else elementwise(np.maximum, matrix, low)
    return matrix if high is None else elementwise(np.minimum, matrix, high)


def real(matrix: Lazy) -> Lazy:
    return elementwise(np.real, matrix) if matrix.dtype.kind == "c" else matrix


def conj(matrix: Lazy) -> Lazy:
    return elementwise(np.conjugate, matrix) if matrix.dtype.kind == "c" else matrix
