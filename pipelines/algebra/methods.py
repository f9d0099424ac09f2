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
from tilerank.pipelines.engine.signatures import lazy_call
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
    return lambda self: self._of(elementwise(ufunc, self))


class Algebra(Lazy, ABC, Generic[M]):
    """Everything here is lazy. With `skipna`, a reduction leaves out NaN."""

    @staticmethod
    @abstractmethod
    def _of(lazy: Lazy) -> M:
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
        return self._of(multiplied(self, other))

    def __rmatmul__(self, other: Any) -> M:
        return self._of(multiplied(other, self))

    def __getitem__(self, index: Any) -> M:
        """As in NumPy, or by labels. A lazy index is computed now; nothing else is."""
        return self._of(indexed(self, index))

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
        given = outs or tuple(map(self._of, results))
        return given if len(given) > 1 else given[0]

    def __array_function__(
        self, function: Any, types: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        return numpy_functions.called(function, args, kwargs)

    @lazy_call
    def astype(self, dtype: DTypeLike, *, copy: bool = True) -> M:
        """Give the values another dtype.

        Parameters
        ----------
        dtype
            The new type. A value that an integer type cannot hold is an error, and never wraps.
        copy
            It has no effect, since a matrix never changes.

        Returns
        -------
        Matrix
            A lazy matrix of that dtype.

        Examples
        --------
        >>> tr.open([1, 2]).astype("float32").compute()
        array([1., 2.], dtype=float32)
        """
        return self._of(broadcasting.astype(self, dtype))

    @lazy_call
    def clip(self, min: Any = None, max: Any = None) -> M:
        """Limit the values to a range.

        Parameters
        ----------
        min, max
            The ends of the range: numbers, rows, columns or matrices. None leaves an end open.

        Returns
        -------
        Matrix
            The lazy result.

        Examples
        --------
        >>> tr.open([1, 5, 9]).clip(2, 8).compute()
        array([2, 5, 8])
        """
        return self._of(broadcasting.clip(self, min, max))

    @lazy_call
    def conj(self) -> M:
        """Take the complex conjugate.

        Returns
        -------
        Matrix
            The lazy result.

        Examples
        --------
        >>> tr.open([1 + 2j]).conj().compute()
        array([1.-2.j])
        """
        return self._of(broadcasting.conj(self))

    conjugate = conj

    @property
    def real(self) -> M:
        """The lazy real part."""
        return self._of(broadcasting.real(self))

    @property
    def imag(self) -> M:
        """The lazy imaginary part."""
        return self._of(elementwise(np.imag, self))

    @lazy_call
    def diagonal(self, offset: int = 0) -> M:
        """Take a diagonal.

        Parameters
        ----------
        offset
            How many columns it lies to the right of the main diagonal.

        Returns
        -------
        Matrix
            A lazy vector.

        Examples
        --------
        >>> tr.open([[1, 2], [3, 4]]).diagonal().compute()
        array([1, 4])
        """
        return self._of(diagonal_of(self, offset))

    @lazy_call
    def trace(self, offset: int = 0) -> M:
        """Sum a diagonal.

        Parameters
        ----------
        offset
            How many columns it lies to the right of the main diagonal.

        Returns
        -------
        Matrix
            A lazy scalar.

        Examples
        --------
        >>> int(tr.open([[1, 2], [3, 4]]).trace())
        5
        """
        return self._of(statistics.total(diagonal_of(self, offset), None, None, False, False))

    @lazy_call
    def sum(
        self,
        axis: Axis = None,
        dtype: DTypeLike | None = None,
        *,
        keepdims: bool = False,
        skipna: bool = False,
    ) -> M:
        """Sum the values, in double precision, or exactly for integers.

        Parameters
        ----------
        axis
            0 for each column, 1 for each row, or None for the whole matrix.
        dtype
            The type of the result. By default it is the one that NumPy gives.
        keepdims, skipna
            Whether the axis stays, with length 1, and whether NaN is left out.

        Returns
        -------
        Matrix
            The lazy result.

        Examples
        --------
        >>> tr.open([[1, 2], [3, 6]]).sum(axis=0).compute()
        array([4, 8])
        """
        return self._of(statistics.total(self, axis, dtype, keepdims, skipna))

    @lazy_call
    def mean(
        self,
        axis: Axis = None,
        dtype: DTypeLike | None = None,
        *,
        keepdims: bool = False,
        skipna: bool = False,
    ) -> M:
        """Take the arithmetic mean.

        Parameters
        ----------
        axis
            0 for each column, 1 for each row, or None for the whole matrix.
        dtype
            The type of the result. By default it is the one that NumPy gives.
        keepdims, skipna
            Whether the axis stays, with length 1, and whether NaN is left out.

        Returns
        -------
        Matrix
            The lazy result.

        Examples
        --------
        >>> tr.open([[1, 2], [3, 6]]).mean(axis=0).compute()
        array([2., 4.])
        """
        return self._of(statistics.mean(self, axis, dtype, keepdims, skipna))

    @lazy_call
    def var(
        self,
        axis: Axis = None,
        dtype: DTypeLike | None = None,
        *,
        ddof: float = 0,
        keepdims: bool = False,
        skipna: bool = False,
    ) -> M:
        """Take the variance, which is the mean squared deviation from the mean.

        Parameters
        ----------
        axis
            0 for each column, 1 for each row, or None for the whole matrix.
        dtype
            The type of the result. By default it is the one that NumPy gives.
        ddof
            What is subtracted from the count before dividing by it.
        keepdims, skipna
            Whether the axis stays, with length 1, and whether NaN is left out.

        Returns
        -------
        Matrix
            The lazy result.

        Examples
        --------
        >>> tr.open([[1, 2], [3, 6]]).var(axis=0).compute()
        array([1., 4.])
        """
        return self._of(statistics.variance(self, axis, dtype, ddof, keepdims, skipna))

    @lazy_call
    def std(
        self,
        axis: Axis = None,
        dtype: DTypeLike | None = None,
        *,
        ddof: float = 0,
        keepdims: bool = False,
        skipna: bool = False,
    ) -> M:
        """Take the standard deviation, which is the square root of `var`.

        Parameters
        ----------
        axis
            0 for each column, 1 for each row, or None for the whole matrix.
        dtype
            The type of the result. By default it is the one that NumPy gives.
        ddof
            What is subtracted from the count before dividing by it.
        keepdims, skipna
            Whether the axis stays, with length 1, and whether NaN is left out.

        Returns
        -------
        Matrix
            The lazy result.

        Examples
        --------
        >>> tr.open([[1, 2], [3, 6]]).std(axis=0).compute()
        array([1., 2.])
        """
        return self._of(statistics.variance(self, axis, dtype, ddof, keepdims, skipna, root=True))

    @lazy_call
    def min(self, axis: Axis = None, *, keepdims: bool = False, skipna: bool = False) -> M:
        """Find the least value.

        Parameters
        ----------
        axis
            0 for each column, 1 for each row, or None for the whole matrix.
        keepdims, skipna
            Whether the axis stays, with length 1, and whether NaN is left out.

        Returns
        -------
        Matrix
            The lazy result.

        Examples
        --------
        >>> tr.open([[1, 2], [3, 6]]).min(axis=1).compute()
        array([1, 3])
        """
        return self._of(statistics.extreme(self, axis, keepdims, skipna, False))

    @lazy_call
    def max(self, axis: Axis = None, *, keepdims: bool = False, skipna: bool = False) -> M:
        """Find the greatest value.

        Parameters
        ----------
        axis
            0 for each column, 1 for each row, or None for the whole matrix.
        keepdims, skipna
            Whether the axis stays, with length 1, and whether NaN is left out.

        Returns
        -------
        Matrix
            The lazy result.

        Examples
        --------
        >>> tr.open([[1, 2], [3, 6]]).max(axis=1).compute()
        array([2, 6])
        """
        return self._of(statistics.extreme(self, axis, keepdims, skipna, True))

    @lazy_call
    def argmin(self, axis: Axis = None, *, keepdims: bool = False, skipna: bool = False) -> M:
        """Find the first position of the least value.

        Without an axis, it is counted row by row.

        Parameters
        ----------
        axis
            0 for each column, 1 for each row, or None for the whole matrix.
        keepdims, skipna
            Whether the axis stays, with length 1, and whether NaN is left out.

        Returns
        -------
        Matrix
            The lazy result.

        Examples
        --------
        >>> tr.open([[1, 2], [3, 6]]).argmin(axis=1).compute()
        array([0, 0])
        """
        return self._of(statistics.extreme(self, axis, keepdims, skipna, False, position=True))

    @lazy_call
    def argmax(self, axis: Axis = None, *, keepdims: bool = False, skipna: bool = False) -> M:
        """Find the first position of the greatest value.

        Without an axis, it is counted row by row.

        Parameters
        ----------
        axis
            0 for each column, 1 for each row, or None for the whole matrix.
        keepdims, skipna
            Whether the axis stays, with length 1, and whether NaN is left out.

        Returns
        -------
        Matrix
            The lazy result.

        Examples
        --------
        >>> tr.open([[1, 2], [3, 6]]).argmax(axis=1).compute()
        array([1, 1])
        """
        return self._of(statistics.extreme(self, axis, keepdims, skipna, True, position=True))

    @lazy_call
    def any(self, axis: Axis = None, *, keepdims: bool = False, skipna: bool = False) -> M:
        """Test whether any value is other than zero.

        Parameters
        ----------
        axis
            0 for each column, 1 for each row, or None for the whole matrix.
        keepdims, skipna
            Whether the axis stays, with length 1, and whether NaN is left out.

        Returns
        -------
        Matrix
            The lazy result.

        Examples
        --------
        >>> (tr.open([[1, 2], [3, 6]]) > 2).any(axis=1).compute()
        array([False,  True])
        """
        return self._of(statistics.logical(self, axis, keepdims, skipna, every=False))

    @lazy_call
    def all(self, axis: Axis = None, *, keepdims: bool = False, skipna: bool = False) -> M:
        """Test whether every value is other than zero.

        Parameters
        ----------
        axis
            0 for each column, 1 for each row, or None for the whole matrix.
        keepdims, skipna
            Whether the axis stays, with length 1, and whether NaN is left out.

        Returns
        -------
        Matrix
            The lazy result.

        Examples
        --------
        >>> (tr.open([[1, 2], [3, 6]]) > 2).all(axis=1).compute()
        array([False,  True])
        """
        return self._of(statistics.logical(self, axis, keepdims, skipna, every=True))
