"""A window of a matrix, possibly transposed. Making one reads nothing."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic, Protocol, TypeAlias, TypeVar

from tilerank.buffers import Array, DType, Shape, allocate, carve
from tilerank.storage.source import Source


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


def read(window: Window, dtype: DType, buffer: Array, workspace: Array) -> Array:
    """The window as an array over `buffer`, in the source's own order: nothing is transposed."""
    rows, cols = window.rows, window.cols
    array = out = carve(buffer, (len(rows), len(cols)), dtype)
    if rows.step < 0:
        rows, out = rows[::-1], out[::-1]
    if cols.step < 0:
        cols, out = cols[::-1], out[:, ::-1]
    if out.size:
        window.base.read_into(rows, cols, out, workspace)
    return array.T if window.transposed else array


def load(window: Window, dtype: DType | None = None) -> Array:
    """The window as a new array."""
    dtype = window.dtype if dtype is None else dtype
    buffer = allocate(window.size * dtype.itemsize)
    return read(window, dtype, buffer, allocate(window.base.profile.workspace))
