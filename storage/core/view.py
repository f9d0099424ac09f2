"""Reading a window of a source."""

from itertools import product
from typing import TypeAlias

from tilerank.buffers import Array, DType, allocate, carve
from tilerank.storage.core.node import View as View
from tilerank.storage.core.source import LabelReader, Source

Window: TypeAlias = View[Source]


def read_into(window: Window, out: Array, workspace: Array) -> None:
    """Fill `out`, which is fastest if it is laid out as the source is."""
    rows, cols, out = window.rows, window.cols, out.T if window.transposed else out
    if rows.step < 0:
        rows, out = rows[::-1], out[::-1]
    if cols.step < 0:
        cols, out = cols[::-1], out[:, ::-1]
    if out.size:
        window.base.read_into(rows, cols, out, workspace)


def read(window: Window, dtype: DType, buffer: Array, workspace: Array) -> Array:
    """Read the window into `buffer`, and return it as an array in the source's own memory order."""
    array = carve(buffer, (len(window.rows), len(window.cols)), dtype)
    array = array.T if window.transposed else array
    read_into(window, array, workspace)
    return array


def cover(window: Window, size: int) -> list[tuple[slice, slice]]:
    """Cut a window into pieces of at most `size` entries, dividing few of the source's cells."""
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
    return list(product(cuts(window.rows, rows, down), cuts(window.cols, cols, across)))


def _fitted(most: int, cell: int, length: int) -> int:
    return length if length <= most else most // cell * cell


def cuts(span: range, size: int, cell: int) -> list[slice]:
    """Cut a span into parts of at most `size`, ending where the source's cells do if possible."""
    first = -(span.start % cell) if span.step == 1 and cell <= size < len(span) else 0
    return [slice(max(0, start), start + size) for start in range(first, len(span), size)]


def is_in_memory(window: Window) -> bool:
    """Tell whether the window can be borrowed, so that no copy would be faster to read."""
    return window.base.borrow(window.rows, window.cols) is not None


def load(window: Window, dtype: DType | None = None) -> Array:
    """Read the window into a new array."""
    dtype = window.dtype if dtype is None else dtype
    buffer = allocate(window.size * dtype.itemsize)
    return read(window, dtype, buffer, allocate(window.base.profile.workspace))


def labelled(window: Window, rows: LabelReader | None, cols: LabelReader | None) -> Window:
    """Give labels to a window of all of a source that has just been opened."""
    window.base.label_readers = (cols, rows) if window.transposed else (rows, cols)
    return window
