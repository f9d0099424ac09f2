"""The operators and methods that a lazy matrix shares with an ndarray."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from tilerank.errors import DTypeError
from tilerank.pipelines.algebra import broadcasting, numpy_functions, statistics
from tilerank.pipelines.algebra.broadcasting import elementwise
from tilerank.pipelines.algebra.indexing import diagonal_of, indexed
from tilerank.pipelines.algebra.statistics import Axis
from tilerank.pipelines.operands import Lazy, multiplied

M = TypeVar("M", bound=Lazy)


def _operators(ufunc: np.ufunc) -> tuple[Callable[[Algebra[M], Any], M], ...]:
    """For the matrix on the left, and on the right."""

    def forward(self: Algebra[M], other: Any) -> M:
        return self.__array_ufunc__(ufunc, "__call__", self, other)  # type: ignore[no-any-return]

    def reflected(self: Algebra[M], other: Any) -> M:
        return self.__array_ufunc__(ufunc, "__call__", other, self)  # type: ignore[no-any-return]

    return forward, reflected


def _unary(ufunc: np.ufunc) -> Callable[[Algebra[M]], M]:
    return lambda self: self.of(elementwise(ufunc, self))


class Algebra(Lazy, ABC, Generic[M]):
    """Everything here is lazy. With `skipna`, a reduction leaves out NaN."""

    @staticmethod
    @abstractmethod
    def of(lazy: Lazy) -> M:
        """The matrix that users are given for it."""

    @abstractmethod
    def _compared(self, ufunc: np.ufunc, a: Any, b: Any) -> Any:
        """What `==` or `!=` gives."""

    __add__, __radd__ = _operators(np.add)
    __sub__, __rsub__ = _operators(np.subtract)
    __mul__, __rmul__ = _operators(np.multiply)
    __truediv__, __rtruediv__ = _operators(np.divide)
    __floordiv__, __rfloordiv__ = _operators(np.floor_divide)
    __mod__, __rmod__ = _operators(np.remainder)
    __divmod__, __rdivmod__ = _operators(np.divmod)
    __pow__, __rpow__ = _operators(np.power)
    __lshift__, __rlshift__ = _operators(np.left_shift)
    __rshift__, __rrshift__ = _operators(np.right_shift)
    __and__, __rand__ = _operators(np.bitwise_and)
    __or__, __ror__ = _operators(np.bitwise_or)
    __xor__, __rxor__ = _operators(np.bitwise_xor)
    __lt__, __le__ = _operators(np.less)[0], _operators(np.less_equal)[0]
    __gt__, __ge__ = _operators(np.greater)[0], _operators(np.greater_equal)[0]
    __neg__, __pos__ = _unary(np.negative), _unary(np.positive)
    __abs__, __invert__ = _unary(np.absolute), _unary(np.invert)
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> Any:
        return self._compared(np.equal, self, other)

    def __ne__(self, other: object) -> Any:
        return self._compared(np.not_equal, self, other)

    def __matmul__(self, other: Any) -> M:
        return self.of(multiplied(self, other))

    def __rmatmul__(self, other: Any) -> M:
        return self.of(multiplied(other, self))

    def __getitem__(self, index: Any) -> M:
        """As in NumPy, or by labels. A lazy index is computed now; nothing else is."""
        return self.of(indexed(self, index))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        dtype, outs = keywords.pop("dtype", None), keywords.pop("out", ())
        is_plain = method == "__call__" and (ufunc is np.matmul or not ufunc.signature)
        if not is_plain or keywords or not all(isinstance(out, np.ndarray) for out in outs):
            raise DTypeError(
                f"That form of {ufunc.__name__} has no lazy counterpart. Call it on entries, with "
                "at most dtype= and ndarrays as out=, or on the result of .compute()."
            )
        if ufunc in (np.equal, np.not_equal) and not outs:
            found = self._compared(ufunc, *inputs)
            return ufunc is np.not_equal if found is NotImplemented else found
        if ufunc is np.matmul:
            results = [multiplied(inputs[0], inputs[1], dtype)]
        else:
            results = broadcasting.applied(ufunc, inputs, dtype)
        for out, each in zip(outs, results, strict=False):
            if np.can_cast(each.dtype, out.dtype, "same_kind"):  # NumPy would let integers wrap.
                each = broadcasting.astype(each, out.dtype)
            np.copyto(out, each._values(), "same_kind")
        given = outs or tuple(map(self.of, results))
        return given if len(given) > 1 else given[0]

    def __array_function__(
        self, function: Any, types: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        return numpy_functions.called(function, args, kwargs)

    def astype(self, dtype: DTypeLike, *, copy: bool = True) -> M:
        """The values in another dtype. One that an integer type cannot hold is an error.

        `copy` has no effect, since a matrix never changes.
        """
        return self.of(broadcasting.astype(self, dtype))

    def clip(self, min: Any = None, max: Any = None) -> M:
        """The values, raised to at least `min` and lowered to at most `max`."""
        return self.of(broadcasting.clip(self, min, max))

    def conj(self) -> M:
        """The complex conjugate."""
        return self.of(broadcasting.conj(self))

    conjugate = conj

    @property
    def real(self) -> M:
        return self.of(broadcasting.real(self))

    @property
    def imag(self) -> M:
        return self.of(elementwise(np.imag, self))

    def diagonal(self, offset: int = 0) -> M:
        """The diagonal, or the one that is `offset` columns to its right."""
        return self.of(diagonal_of(self, offset))

    def trace(self, offset: int = 0) -> M:
        """The sum of that diagonal."""
        return self.of(statistics.total(diagonal_of(self, offset), None, None, False, False))

    def sum(
        self,
        axis: Axis = None,
        dtype: DTypeLike | None = None,
        *,
        keepdims: bool = False,
        skipna: bool = False,
    ) -> M:
        """The sum, which is accumulated in double precision, or exactly for integers."""
        return self.of(statistics.total(self, axis, dtype, keepdims, skipna))

    def mean(
        self,
        axis: Axis = None,
        dtype: DTypeLike | None = None,
        *,
        keepdims: bool = False,
        skipna: bool = False,
    ) -> M:
        """The arithmetic mean."""
        return self.of(statistics.mean(self, axis, dtype, keepdims, skipna))

    def var(
        self,
        axis: Axis = None,
        dtype: DTypeLike | None = None,
        *,
        ddof: float = 0,
        keepdims: bool = False,
        skipna: bool = False,
    ) -> M:
        """The sum of squared deviations from the mean, divided by their count less `ddof`."""
        return self.of(statistics.variance(self, axis, dtype, ddof, keepdims, skipna))

    def std(
        self,
        axis: Axis = None,
        dtype: DTypeLike | None = None,
        *,
        ddof: float = 0,
        keepdims: bool = False,
        skipna: bool = False,
    ) -> M:
        """The square root of `var`."""
        return self.of(statistics.variance(self, axis, dtype, ddof, keepdims, skipna, root=True))

    def min(self, axis: Axis = None, *, keepdims: bool = False, skipna: bool = False) -> M:
        """The least value."""
        return self.of(statistics.extreme(self, axis, keepdims, skipna, False))

    def max(self, axis: Axis = None, *, keepdims: bool = False, skipna: bool = False) -> M:
        """The greatest value."""
        return self.of(statistics.extreme(self, axis, keepdims, skipna, True))

    def argmin(self, axis: Axis = None, *, keepdims: bool = False, skipna: bool = False) -> M:
        """The first position of the least value. Without an axis, it is counted row by row."""
        return self.of(statistics.extreme(self, axis, keepdims, skipna, False, position=True))

    def argmax(self, axis: Axis = None, *, keepdims: bool = False, skipna: bool = False) -> M:
        """The first position of the greatest value. Without an axis, it is counted row by row."""
        return self.of(statistics.extreme(self, axis, keepdims, skipna, True, position=True))

    def any(self, axis: Axis = None, *, keepdims: bool = False, skipna: bool = False) -> M:
        """Whether any value is other than zero."""
        return self.of(statistics.logical(self, axis, keepdims, skipna, every=False))

    def all(self, axis: Axis = None, *, keepdims: bool = False, skipna: bool = False) -> M:
        """Whether every value is other than zero."""
        return self.of(statistics.logical(self, axis, keepdims, skipna, every=True))
