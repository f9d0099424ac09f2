"""Reductions as states that merge: of one strip, of a tile, and at last of the whole matrix."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilerank.buffers import Array, DType
from tilerank.errors import ArgumentError
from tilerank.pipelines.product.integers import unwrapped

State = Sequence[Any]
"""Arrays with an entry for each column, or scalars for a whole matrix."""

Position = Callable[[Any], Array]
"""From positions in a strip to those in the matrix."""


class Reducer(ABC):
    @abstractmethod
    def of(self, values: Array, axis: int | None, position: Position) -> State:
        """Down the columns, or with an axis of None, over everything."""

    @abstractmethod
    def merged(self, a: State, b: State) -> State: ...

    def result(self, state: State) -> Any:
        return state[0]


def _wide(values: Array) -> DType:
    return np.result_type(values.dtype, np.float64)


@dataclass(frozen=True)
class Fold(Reducer):
    """By a ufunc whose result has the same dtype at every step."""

    function: np.ufunc
    dtype: DType | None = None

    def of(self, values: Array, axis: int | None, position: Position) -> State:
        return [self.function.reduce(values, axis, self.dtype)]

    def merged(self, a: State, b: State) -> State:
        return [self.function(a[0], b[0])]


@dataclass(frozen=True)
class IntegerSum(Reducer):
    """The sum modulo 2⁶⁴, and an estimate that shows whether it has wrapped."""

    dtype: DType

    def of(self, values: Array, axis: int | None, position: Position) -> State:
        if values.dtype.kind == "b" and (values.size if axis is None else len(values)) < 2**16:
            values = values.view(np.uint8).sum(
                axis, np.uint16, keepdims=True
            )  # Four times as fast.
        total = values.sum(axis, self.dtype)
        return total, total.astype(float) if values.itemsize < 8 else values.sum(axis, float)

    def merged(self, a: State, b: State) -> State:
        return a[0] + b[0], a[1] + b[1]

    def result(self, state: State) -> Any:
        return unwrapped(state[0][:, None], state[1][:, None], self.dtype)[:, 0]


@dataclass(frozen=True)
class Variance(Reducer):
    """The count, a shift, the mean's offset from it, and the sum of squared deviations.

    The shift is one of the values, so a large offset cancels before anything is rounded. States
    merge as by Chan, Golub and LeVeque.
    """

    ddof: float
    skipna: bool

    def of(self, values: Array, axis: int | None, position: Position) -> State:
        shift = values[0, 0] if axis is None else values[0]
        if self.skipna and np.isnan(shift).any():
            shift = np.fmax.reduce(values, axis)
        deviations = values.astype(_wide(values))
        deviations -= (shift := shift.astype(deviations.dtype))
        count = np.full(shift.shape, values.size / shift.size)
        if self.skipna and (missing := np.isnan(values)).any():
            np.putmask(deviations, missing, 0)
            count -= IntegerSum(np.dtype(np.int64)).of(missing, axis, position)[0]
            shift = np.where(count > 0, shift, 0)
        offset = deviations.sum(axis) / np.maximum(count, 1)
        squares = _squares(deviations, axis) - count * np.abs(offset) ** 2
        return count, shift, offset, np.maximum(squares, 0)

    def merged(self, a: State, b: State) -> State:
        count, shift = a[0] + b[0], np.where(a[0] > 0, a[1], b[1])
        step, share = (b[1] - shift) + (b[2] - a[2]), b[0] / np.maximum(count, 1)
        squares = a[3] + b[3] + np.abs(step * np.sqrt(a[0] * share)) ** 2
        return count, shift, a[2] + step * share, squares

    def result(self, state: State) -> Any:
        freedom = np.maximum(state[0] - self.ddof, 0)
        return np.where(self.skipna & (freedom == 0), np.nan, state[3] / freedom)


def _squares(values: Array, axis: int | None) -> Any:
    parts = [values.real, values.imag] if values.dtype.kind == "c" else [values]
    return sum(np.einsum("ij,ij->" + "j" * (axis == 0), part, part) for part in parts)


@dataclass(frozen=True)
class Norm(Reducer):
    """Euclidean. It is right even where the squares would overflow or underflow."""

    def of(self, values: Array, axis: int | None, position: Position) -> State:
        squares = _squares(wide := values.astype(_wide(values), copy=False), axis)
        is_risky = wide is values and np.any((squares < 1e-280) | (squares == np.inf))
        if is_risky:
            largest = np.abs(wide).max(axis)
            scale = np.where((largest > 0) & (largest < np.inf), largest, 1)
            return [scale * np.sqrt(_squares(np.abs(wide) / scale, axis))]
        return [np.sqrt(squares)]

    def merged(self, a: State, b: State) -> State:
        return [np.where(np.isnan(a[0] + b[0]), np.nan, np.hypot(a[0], b[0]))]


@dataclass(frozen=True)
class FirstExtreme(Reducer):
    """The value that a `Fold` by the function gives, and the first position at which it stands."""

    function: np.ufunc

    def of(self, values: Array, axis: int | None, position: Position) -> State:
        best = self.function.reduce(values, axis)
        return best, position(_is_same(values, best).argmax(axis))

    def merged(self, a: State, b: State) -> State:
        best = self.function(a[0], b[0])
        keeps = _is_same(a[0], best) & ~(_is_same(b[0], best) & (b[1] < a[1]))
        return best, np.where(keeps, a[1], b[1])

    def result(self, state: State) -> Any:
        if self.function in (np.fmin, np.fmax) and np.isnan(state[0]).any():
            raise ArgumentError(
                "A row or column is all NaN, so it has no extreme. Leave it out, or fill it with "
                "tr.where."
            )
        return state[1]


def _is_same(values: Array, best: Array) -> Array:
    same: Array = values == best
    return same | (np.isnan(values) & np.isnan(best)) if np.isnan(best).any() else same
