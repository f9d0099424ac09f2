"""NumPy's functions of a lazy matrix. They return NumPy values, and hold little beside those."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from inspect import signature
from typing import Any

import numpy as np

from tilerank.errors import ArgumentError, DoesNotFitError, DTypeError, IndexingError
from tilerank.pipelines.algebra import broadcasting, statistics
from tilerank.pipelines.algebra.broadcasting import elementwise
from tilerank.pipelines.algebra.indexing import diagonal_of, indexed
from tilerank.pipelines.algebra.joining import concatenated
from tilerank.pipelines.operands import Lazy, lazy, multiplied

_BY_SHAPE_AND_DTYPE = {
    *(np.shape, np.ndim, np.size, np.result_type, np.can_cast, np.common_type, np.iscomplexobj),
    *(np.isrealobj, np.empty_like, np.zeros_like, np.ones_like),
}


def called(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Evaluate a NumPy function out of core, or on loaded arrays if the call has no lazy form."""
    if (found := _lazily(function, args, kwargs)) is not None:
        try:
            values = found._values()[()]
            return bool(values) if function in (np.allclose, np.array_equal) else values
        except DoesNotFitError:
            if found.dtype.kind not in "fc":  # NumPy's floats overflow to infinity instead.
                raise
    plain = partial(_replaced, _stand_in if function in _BY_SHAPE_AND_DTYPE else np.asarray)
    implementation = getattr(function, "__wrapped__", function)
    return implementation(*plain(args), **{name: plain(x) for name, x in kwargs.items()})


def _stand_in(matrix: Lazy) -> Any:
    return np.broadcast_to(np.zeros((), matrix.dtype), matrix.shape)


def _replaced(array: Callable[[Lazy], Any], value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_replaced(array, item) for item in value)
    return array(value) if isinstance(value, Lazy) else value


def _lazily(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Lazy | None:
    if any(isinstance(each, np.ndarray) and each.ndim > 2 for each in args):
        return None
    kwargs = {name: value for name, value in kwargs.items() if name != "out" or value is not None}
    try:
        signature(form := _LAZY[function]).bind(*args, **kwargs)
    except (KeyError, TypeError):
        return None
    try:
        return form(*args, **kwargs)
    except (ArgumentError, DTypeError, IndexingError):  # NumPy may allow more.
        return None


def _sum(form: Callable[..., Lazy], skipna: bool) -> Callable[..., Lazy]:
    return lambda a, axis=None, dtype=None, *, keepdims=False: form(
        a, axis, dtype, keepdims, skipna
    )


def _variance(skipna: bool, root: bool) -> Callable[..., Lazy]:
    return lambda a, axis=None, dtype=None, *, ddof=0, keepdims=False: statistics.variance(
        a, axis, dtype, ddof, keepdims, skipna, root
    )


def _fold(form: Callable[..., Lazy], *how: bool) -> Callable[..., Lazy]:
    return lambda a, axis=None, *, keepdims=False: form(a, axis, keepdims, *how)


def _range(a: Lazy, axis: statistics.Axis, keepdims: bool) -> Lazy:
    ends = (statistics.extreme(a, axis, keepdims, False, largest) for largest in (True, False))
    return elementwise(np.subtract, *ends)


def _count_nonzero(a: Lazy, axis: statistics.Axis, keepdims: bool) -> Lazy:
    return statistics.total(broadcasting.astype(a, bool), axis, None, keepdims, False)


def _dot(a: Any, b: Any) -> Lazy:
    if np.ndim(a) and np.ndim(b):
        return multiplied(a, b)
    return elementwise(np.multiply, *(x if isinstance(x, Lazy) else np.asarray(x) for x in (a, b)))


def _inner(a: Any, b: Any) -> Lazy:
    return _dot(a, Lazy(lazy(b)._expression.T, 2) if np.ndim(a) and np.ndim(b) == 2 else b)


def _vdot(a: Any, b: Any) -> Lazy | None:
    if (a := lazy(a)).shape != (b := lazy(b)).shape:
        return None
    products = elementwise(np.multiply, broadcasting.conj(a), b)
    return statistics.total(products, None, products.dtype, False, False)


def _all(flags: Lazy) -> Lazy:
    return statistics.logical(flags, None, False, False, every=True)


def _trace(a: Lazy, offset: int = 0) -> Lazy:
    return statistics.total(diagonal_of(a, offset), None, None, False, False)


def _take(a: Any, indices: Any, axis: int | None) -> Lazy | None:
    if axis is None:
        return None
    before = [slice(None)] * statistics.checked_axis(axis, (a := lazy(a)).ndim)
    return indexed(a, (*before, indices)) if np.asarray(indices).dtype.kind in "iu" else None


_EXTREMES: dict[tuple[bool, bool], list[Any]] = {
    (False, False): [np.min, np.max],
    (True, False): [np.nanmin, np.nanmax],
    (False, True): [np.argmin, np.argmax],
    (True, True): [np.nanargmin, np.nanargmax],
}
_LAZY: dict[Any, Callable[..., Lazy | None]] = {
    **{f: _sum(statistics.total, f is np.nansum) for f in (np.sum, np.nansum)},
    **{f: _sum(statistics.mean, f is np.nanmean) for f in (np.mean, np.nanmean)},
    **{f: _variance(f is np.nanvar, False) for f in (np.var, np.nanvar)},
    **{f: _variance(f is np.nanstd, True) for f in (np.std, np.nanstd)},
    **{
        function: _fold(statistics.extreme, skipna, bool(largest), position)
        for (skipna, position), pair in _EXTREMES.items()
        for largest, function in enumerate(pair)
    },
    **{f: _fold(statistics.extreme, False, f is np.amax) for f in (np.amin, np.amax)},
    **{f: _fold(statistics.logical, False, f is np.all) for f in (np.any, np.all)},
    np.average: lambda a, axis=None, *, keepdims=False: statistics.mean(
        a, axis, None, keepdims, False
    ),
    np.ptp: _fold(_range),
    np.count_nonzero: _fold(_count_nonzero),
    np.linalg.norm: lambda x, ord=None, axis=None, keepdims=False: statistics.norm(
        x, ord, axis, keepdims
    ),
    np.linalg.vector_norm: lambda x, *, axis=None, keepdims=False: statistics.norm(
        x, None, axis, keepdims
    ),
    np.linalg.matrix_norm: lambda x, *, keepdims=False, ord="fro": statistics.norm(
        x, ord, (0, 1), keepdims
    ),
    np.dot: _dot,
    np.inner: _inner,
    np.vdot: _vdot,
    np.linalg.matmul: lambda x1, x2: multiplied(x1, x2),
    np.diag: lambda v, k=0: diagonal_of(v, k) if v.ndim == 2 else None,
    **dict.fromkeys([np.diagonal, np.linalg.diagonal], lambda a, offset=0: diagonal_of(a, offset)),
    **dict.fromkeys([np.trace, np.linalg.trace], _trace),
    np.take: _take,
    np.concatenate: lambda arrays, axis=0: (
        None if axis is None else concatenated([*map(lazy, arrays)], axis, by_name=False)
    ),
    np.real: lambda val: broadcasting.real(val),
    np.imag: lambda val: elementwise(np.imag, val),
    np.clip: lambda a, a_min, a_max: broadcasting.clip(lazy(a), a_min, a_max),
    np.where: lambda condition, x, y: (
        None if {type(x), type(y)} & {str, bytes} else broadcasting.where(condition, x, y)
    ),
    np.allclose: lambda a, b, rtol=1e-5, atol=1e-8, equal_nan=False: _all(
        elementwise(np.isclose, a, b, rtol, atol, equal_nan)
    ),
    np.array_equal: lambda a1, a2: (
        _all(elementwise(np.equal, a1, a2)) if np.shape(a1) == np.shape(a2) else _all(lazy([False]))
    ),
}
