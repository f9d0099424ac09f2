"""A window of a matrix, possibly transposed. Making one reads nothing."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from typing import Generic, Protocol, TypeAlias, TypeVar

from tilerank.buffers import Array, DType, Shape, allocate, carve
from tilerank.storage.core.source import Source


class Shaped(Protocol):
    @property
    def shape(self) -> Shape: ...
    @property
    def dtype(self) -> DType: ...


Base = TypeVar("Base", bound=Shaped, covariant=True)
Other = TypeVar("Other", bound=Shaped)


@dataclass(frozen=True)
class View(Generic[Base]):
    """`base[rows, cols]`, then transposed if `transposed`."""

    base: Base
    rows: range
    cols: range
    transposed: bool = False

    @staticmethod
    def of(base: Other) -> View[Other]:
        return View(base, range(base.shape[0]), range(base.shape[1]))

    @property
    def spans(self) -> tuple[range, range]:
        """The base's indices along this view's first and second axis."""
        return (self.cols, self.rows) if self.transposed else (self.rows, self.cols)

    @property
    def shape(self) -> Shape:
        return self.orient((len(self.rows), len(self.cols)))

    @property
    def dtype(self) -> DType:
        return self.base.dtype

    @property
    def size(self) -> int:
        return len(self.rows) * len(self.cols)

    @property
    def T(self) -> View[Base]:
        return View(self.base, self.rows, self.cols, not self.transposed)

    def orient(self, pair: Shape) -> Shape:
        """Turn a pair along the base's axes into one along this view's, or back."""
        return (pair[1], pair[0]) if self.transposed else pair

    def over(self, base: Other) -> View[Other]:
        """The same window of another base of the same shape."""
        return View(base, self.rows, self.cols, self.transposed)

    def __getitem__(self, window: tuple[slice, slice]) -> View[Base]:
        rows, cols = window[::-1] if self.transposed else window
        return View(self.base, self.rows[rows], self.cols[cols], self.transposed)


Window: TypeAlias = View[Source]


def is_symmetric(window: Window) -> bool:
    return window.base.symmetric and window.rows == window.cols


def resolved(window: Window, stored: Mapping[Source, Source]) -> Window:
    return window.over(window.base.resolved(stored))


def read_into(window: Window, out: Array, workspace: Array) -> None:
    """Fill `out` with a window that is not transposed."""
    rows, cols = window.rows, window.cols
    if rows.step < 0:
        rows, out = rows[::-1], out[::-1]
    if cols.step < 0:
        cols, out = cols[::-1], out[:, ::-1]
    if out.size:
        window.base.read_into(rows, cols, out, workspace)


def read(window: Window, dtype: DType, buffer: Array, workspace: Array) -> Array:
    """The window as an array over `buffer`, in the source's own order: nothing is transposed."""
    array = carve(buffer, (len(window.rows), len(window.cols)), dtype)
    read_into(window, array, workspace)
    return array.T if window.transposed else array


def cover(window: Window, size: int) -> list[tuple[slice, slice]]:
    """Pieces of at most `size` entries that divide as few of the source's cells as they can."""
    if window.transposed:
        return [(rows, cols) for cols, rows in cover(window.T, size)]
    if window.size <= size:
        return [(slice(None), slice(None))] if window.size else []
    down, across = (
        max(1, side // abs(span.step))
        for side, span in zip(window.base.profile.grain, window.spans, strict=True)
    )
    height, width = window.shape
    # A large cell is a piece of its own, since that is read straight into place.
    room = size if 4 * down * across < size else min(size, down * across)
    cols = _fitted(room // min(down, height), across, width) or min(across, width, size)
    rows = _fitted(room // cols, down, height) or max(1, room // cols)
    return list(product(_cuts(window.rows, rows, down), _cuts(window.cols, cols, across)))


def _fitted(most: int, cell: int, length: int) -> int:
    return length if length <= most else most // cell * cell


def _cuts(span: range, size: int, cell: int) -> list[slice]:
    first = -(span.start % cell) if span.step == 1 and cell <= size < len(span) else 0
    return [slice(max(0, start), start + size) for start in range(first, len(span), size)]


def load(window: Window, dtype: DType | None = None) -> Array:
    """The window as a new array."""
    dtype = window.dtype if dtype is None else dtype
    buffer = allocate(window.size * dtype.itemsize)
    return read(window, dtype, buffer, allocate(window.base.profile.workspace))
