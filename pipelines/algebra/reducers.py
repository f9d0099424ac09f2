"""Reductions as states that merge: of one strip, of a tile, and at last of the whole matrix."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilerank.buffers import Array, DType
from tilerank.cluster.device import Device, Resident
from tilerank.errors import ArgumentError
from tilerank.pipelines.product.integers import unwrapped

State = Sequence[Any]
"""Arrays with an entry for each column, or scalars for a whole matrix."""

Position = Callable[[Any], Array]
"""A function that turns positions in a strip into positions in the matrix."""


_METHODS: dict[np.ufunc, str] = {np.add: "sum", np.minimum: "min", np.maximum: "max"}


class Reducer(ABC):
    @abstractmethod
    def of(self, values: Array, axis: int | None, position: Position) -> State:
        """Return the state of each column of a strip, or of the whole strip if `axis` is None."""

    @abstractmethod
    def merged(self, a: State, b: State) -> State: ...

    def add(
        self, state: list[Array], values: Array, axis: int | None, position: Position, done: int
    ) -> None:
        """Merge a further strip into a state that already covers `done` rows, in place."""
        merged = self.merged(state, self.of(values, axis, position))
        for part, new in zip(state, merged, strict=True):
            part[...] = new

    def on_gpu(self, values: Resident, axis: int | None, device: Device) -> State | None:
        """Do what `of` does for real floats on a GPU, or return None.

        The caller falls back to the host unless the state is finite.
        """
        return None

    def repeated(self, zero: State, times: Array) -> State:
        """Return the state of `times` zeros, given the state of one."""
        return zero

    def result(self, state: State) -> Any:
        return state[0]

    def serves(self, other: "Reducer") -> bool:
        """Whether the other's result can be had from this one's state."""
        return self == other


def _wide(values: Array) -> DType:
    return np.result_type(values.dtype, np.float64)


@dataclass(frozen=True)
class Fold(Reducer):
    """A reduction by a ufunc whose result has the same dtype at every step."""

    function: np.ufunc
    dtype: DType | None = None

    def of(self, values: Array, axis: int | None, position: Position) -> State:
        return [self.function.reduce(values, axis, self.dtype)]

    def on_gpu(self, values: Resident, axis: int | None, device: Device) -> State | None:
        if not (name := _METHODS.get(self.function)):
            return None
        wide = values.astype(self.dtype or values.dtype, copy=False)
        return [device.download(getattr(wide, name)(axis=axis))]

    def merged(self, a: State, b: State) -> State:
        return [self.function(a[0], b[0])]


@dataclass(frozen=True)
class IntegerSum(Reducer):
    """The sum modulo 2⁶⁴, and an estimate that shows whether it has wrapped."""

    dtype: DType

    def of(self, values: Array, axis: int | None, position: Position) -> State:
        is_flags = values.dtype.kind == "b"
        total = np.int64(_count(values, axis)) if is_flags else values.sum(axis, self.dtype)
        return total, total.astype(float) if values.itemsize < 8 else values.sum(axis, float)

    def merged(self, a: State, b: State) -> State:
        return a[0] + b[0], a[1] + b[1]

    def result(self, state: State) -> Any:
        return unwrapped(state[0][:, None], state[1][:, None], self.dtype)[:, 0]


@dataclass(frozen=True)
class Moments(Reducer):
    """The count, a shift, and the sums of the differences from it and of their squares.

    The shift is one of the values at first, and moves to the mean whenever states merge, so a large
    offset cancels before anything is rounded.
    """

    skipna: bool
    ddof: float | None
    """The variance's `ddof`. With None the result is the mean, which needs no shift or squares."""
    is_narrow: bool = False
    """Whether the variance will be rounded to single precision."""

    def serves(self, other: Reducer) -> bool:
        if not isinstance(other, Moments) or self.ddof is None:
            return False
        is_exact_enough = other.ddof is None or other.is_narrow >= self.is_narrow
        return other.skipna == self.skipna and is_exact_enough

    def of(self, values: Array, axis: int | None, position: Position) -> State:
        first = values[0, 0] if axis is None else values[0]
        if not np.isfinite(first).all():
            first = np.fmax.reduce(values, axis)
        is_usable = np.isfinite(first) & (self.ddof is not None)
        shift = np.where(is_usable, first, 0).astype(_wide(values))
        count, total, squares = self._sums(values, axis, shift)
        return count + np.zeros(shift.shape), shift, total, squares + np.zeros(shift.shape)

    def add(
        self, state: list[Array], values: Array, axis: int | None, position: Position, done: int
    ) -> None:
        """Add to the sums, and do a full merge, which is slower, only when the count doubles."""
        has_doubled = (done + len(values)).bit_length() > done.bit_length()
        if axis is None or has_doubled or (self.skipna and not state[0].all()):
            super().add(state, values, axis, position, done)
        else:
            count, shift, *sums = state
            for old, new in zip([count, *sums], self._sums(values, 0, shift), strict=True):
                old += new

    def on_gpu(self, values: Resident, axis: int | None, device: Device) -> State | None:
        xp, wide = device.xp, values.astype(np.float64)
        is_counted = ~xp.isnan(wide) | (not self.skipna)
        count = is_counted.sum(axis=axis, dtype=np.float64)
        shift = total = squares = count * 0.0
        if self.ddof is not None:
            shift = xp.where(is_counted, wide, 0.0).sum(axis=axis) / xp.maximum(count, 1.0)
        wide = xp.where(is_counted, wide - shift, 0.0)
        total = wide.sum(axis=axis)
        if self.ddof is not None:
            squares = (wide * wide).sum(axis=axis)
        return tuple(device.download(xp.stack([count, shift, total, squares])))

    def repeated(self, zero: State, times: Array) -> State:
        return times, *zero[1:]

    def _sums(self, values: Array, axis: int | None, shift: Array) -> State:
        wide, count = values.astype(_wide(values)), values.size // shift.size
        if shift.any():
            wide -= shift
        if self.skipna and (missing := np.isnan(values)).any():
            np.copyto(wide, 0, where=missing)
            count = count - _count(missing, axis)
        total = _sum(wide, axis)
        if self.ddof is None:
            return count, total, 0
        sizes = np.abs(wide) if wide.dtype.kind == "c" else wide
        return count, total, _sum(np.square(sizes, out=sizes), axis)

    def merged(self, a: State, b: State) -> State:
        count: Any = a[0] + b[0]
        shift: Any = np.where(a[0] > 0, a[1], b[1])
        if self.ddof is None:
            return count, shift, a[2] + b[2], a[3]
        offset = (a[2] + b[2] + b[0] * (b[1] - shift)) / np.maximum(count, 1)
        shift = shift + np.where(np.isfinite(offset), offset, 0)
        (_, _, *ours), (_, _, *theirs) = _shifted(a, shift), _shifted(b, shift)
        state = count, shift, ours[0] + theirs[0], ours[1] + theirs[1]
        # Without a shift, a pass is a quarter faster. It then loses at most 20 bits of 53.
        is_spread = self.is_narrow and np.all(count * np.abs(shift) ** 2 <= 2.0**20 * state[3])
        return _shifted(state, 0 * shift) if is_spread else state

    def result(self, state: State) -> Any:
        count, shift, total, squares = state
        if self.ddof is None:
            return (total + count * shift) / count
        squares = np.maximum(squares - np.abs(total) * np.abs(total / count), 0)
        freedom = np.maximum(count - self.ddof, 0)
        return np.where(self.skipna & (freedom == 0), np.nan, squares / freedom)


def _shifted(moments: State, shift: Array) -> State:
    count, own, total, squares = moments
    step = np.where(count > 0, own - shift, 0)
    moved = total + count * step
    return count, shift, moved, squares + (step.conj() * (total + moved)).real


def _count(flags: Array, axis: int | None) -> Any:
    """Count true flags in the narrowest integers that suffice, which is several times as fast."""
    if axis is None:
        return np.count_nonzero(flags)
    return flags.view(np.uint8).sum(axis, np.min_scalar_type(len(flags))).astype(np.int64)


def _sum(wide: Array, axis: int | None) -> Any:
    """Sum along an axis. Real columns go through BLAS, which is twice as fast as NumPy."""
    return np.ones(len(wide)) @ wide if axis == 0 and wide.dtype.kind == "f" else wide.sum(axis)


def _squares(values: Array, axis: int | None) -> Any:
    parts = [values.real, values.imag] if values.dtype.kind == "c" else [values]
    return sum(np.einsum("ij,ij->" + "j" * (axis == 0), part, part) for part in parts)


@dataclass(frozen=True)
class Norm(Reducer):
    """The Euclidean norm, which is right even where the squares would overflow or underflow."""

    def of(self, values: Array, axis: int | None, position: Position) -> State:
        squares = _squares(wide := values.astype(_wide(values), copy=False), axis)
        is_risky = wide is values and np.any((squares < 1e-280) | (squares == np.inf))
        if is_risky:
            largest = np.abs(wide).max(axis)
            scale = np.where((largest > 0) & (largest < np.inf), largest, 1)
            return [scale * np.sqrt(_squares(np.abs(wide) / scale, axis))]
        return [np.sqrt(squares)]

    def on_gpu(self, values: Resident, axis: int | None, device: Device) -> State | None:
        squares = device.download(device.xp.square(values.astype(np.float64)).sum(axis=axis))
        return None if values.itemsize == 8 and np.any(squares < 1e-280) else [np.sqrt(squares)]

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
