"""Arithmetic on ranges of rows or columns, and the choice of chunk shapes."""

from collections.abc import Iterator

from tilerank.buffers import Shape
from tilerank.units import MiB, ceil_div, round_up

CHUNK_BYTES = 4 * MiB
"""Large enough that a file's cost is its bytes, small enough to hold several under any limit."""


def cut(span: range, size: int) -> list[range]:
    """Consecutive parts of `span`, all but the last of length `size`."""
    return [span[start : start + size] for start in range(0, len(span), size)]


def as_slice(span: range) -> slice:
    if not span:
        return slice(0, 0)
    return slice(span.start, span.stop if span.stop >= 0 else None, span.step)


def overlaps(span: range, cell: int) -> Iterator[tuple[int, range, slice]]:
    """Split an ascending span at the edges of cells of length `cell`.

    Yields each cell's index, the wanted part of the cell, and that part's position in the span.
    """
    position = 0
    while position < len(span):
        index, offset = divmod(span[position], cell)
        inside = range(offset, cell, span.step)[: len(span) - position]
        yield index, inside, slice(position, position + len(inside))
        position += len(inside)


def grid_shape(shape: Shape, cell: Shape) -> Shape:
    return ceil_div(shape[0], cell[0]), ceil_div(shape[1], cell[1])


def chunk_edge(length: int, itemsize: int) -> int:
    """The side of a square chunk along an axis.

    It depends on that axis alone, so the chunks of two operands line up along their inner
    dimension. Zarr stores edge chunks at full size, so the axis is divided evenly.
    """
    side = 1024 if itemsize <= 4 else 512
    if length <= side:
        return max(length, 1)
    return round_up(ceil_div(length, ceil_div(length, side)), 8)


def preferred_chunks(shape: Shape, itemsize: int) -> Shape:
    """Choose square chunks, which suit the transpose too, or longer ones for a narrow matrix."""
    rows, cols = (chunk_edge(length, itemsize) for length in shape)
    room = CHUNK_BYTES // 2 // (rows * cols * itemsize)
    if room >= 2 and cols >= shape[1]:
        rows = _lengthened(rows, shape[0], room)
    elif room >= 2 and rows >= shape[0]:
        cols = _lengthened(cols, shape[1], room)
    return rows, cols


def _lengthened(edge: int, length: int, most: int) -> int:
    edges = max(1, ceil_div(length, edge))
    return max(1, min(length, edge * ceil_div(edges, ceil_div(edges, most))))
