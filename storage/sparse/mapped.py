"""An elementwise function of sparse matrices, which is computed only where one has an entry."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from tilerank.buffers import Array, DType, Shape
from tilerank.storage.core.grid import as_slice, cut
from tilerank.storage.core.source import Source
from tilerank.storage.core.view import Window, load, read_into
from tilerank.storage.sparse import band
from tilerank.storage.sparse.band import Band
from tilerank.storage.sparse.source import Sparse, band_memory, bands, most_entries

Function = Callable[[Sequence[Array]], Array]
"""A function that takes a row of values for each operand. The rows broadcast."""


class SparseMap(Sparse):
    """An elementwise function of sparse matrices, scalars, and vectors along one axis.

    Where the function of zero is not zero, as in 0 / 0, it yields the whole row or column. Its
    values are therefore always those of the dense function.

    Where those make the function of zero other than zero, as in 0 / 0, it yields the whole row or
    column. Its values are therefore always those of the dense function.
    """

    def __init__(
        self, shape: Shape, operands: Sequence[Window], function: Function, dtype: DType
    ) -> None:
        self.shape, self.children, self.function = shape, tuple(operands), function
        self.dtype, self.name, self.key = dtype, "the elementwise steps", object()
        self.remarks = getattr(function, "remarks", ())
        self.is_full = [each.shape == shape for each in operands]
        parts = [each for each in operands if each.shape == shape]
        vectors = [each for each in operands if each.shape != shape]
        self.by_row = any(each.shape[0] > 1 for each in vectors)
        entries = sum(map(most_entries, parts))
        entries = 2 * entries + 4 * band.SIZE if vectors else entries  # With room for filled rows.
        memory = band_memory(entries, 32 + 16 * len(operands) + 48 * (len(parts) - 1))
        for vector in vectors:
            length = band_memory(shape[0], 1) if self.by_row else vector.size
            memory += 3 * length * vector.dtype.itemsize + vector.base.profile.memory
        sizes = sorted(each.base.profile.memory for each in parts)
        self.describe_over(parts, entries, memory + sum(sizes[:-1]))

    def identity(self) -> str:
        return ascii((self.shape, self.dtype, self.function))

    def bands(self, rows: range, cols: range) -> Iterator[Band]:
        for span in cut(range(len(rows)), band.SIZE):
            for each in self._bands(as_slice(rows[as_slice(span)]), as_slice(cols)):
                yield replace(each, top=each.top + span.start)

    def _bands(self, rows: slice, cols: slice) -> Iterator[Band]:
        parts, held = dict[int, Window](), []
        for number, child in enumerate(self.children):
            if self.is_full[number]:
                parts[number] = child[rows, cols]
            else:
                place = (rows, slice(None)) if self.by_row else (slice(None), cols)
                child = child if child.size == 1 else child[place]
            held.append(np.zeros(1, child.dtype) if number in parts else load(child).ravel())
        shape, streams = next(iter(parts.values())).shape, [*map(bands, parts.values())]
        background = self.function([each[None] for each in held])[0]
        if background.any():
            lines = np.flatnonzero(np.broadcast_to(background, shape[not self.by_row]))
            streams.append(_filled(lines, shape, self.by_row))
        for pattern, found in _aligned(streams, shape[1]):
            along = pattern.rows if self.by_row else pattern.indices
            given = dict(zip(parts, found, strict=False))
            values = [
                given[k] if k in given else each[along] if len(each) > 1 else each
                for k, each in enumerate(held)
            ]
            data = np.broadcast_to(self.function([each[None] for each in values])[0], along.shape)
            yield replace(pattern, data=data).where(data != 0)


def _filled(lines: Array, shape: Shape, are_rows: bool) -> Iterator[Band]:
    """Yield explicit zeros at every position of the rows, or the columns, in `lines`."""
    width = shape[1] if are_rows else len(lines)
    for span in cut(range(len(lines) * shape[are_rows]), band.SIZE):
        i, j = np.divmod(np.arange(span.start, span.stop), width)
        i, j = (lines[i], j) if are_rows else (i, lines[j])
        yield from band.from_sorted(i, j, np.zeros(len(i), bool))


def _aligned(streams: list[Iterator[Band]], width: int) -> Iterator[tuple[Band, list[Array]]]:
    """Yield the union of the streams' positions, with each stream's values there."""
    if len(streams) == 1:
        yield from ((each, [each.data]) for each in streams[0] if len(each.data))
        return
    keyed = [((b.rows * width + b.indices, b.data) for b in s if len(b.data)) for s in streams]
    nothing = np.empty(0, np.int64), np.empty(0, bool)
    heads = [nothing] * len(streams)
    while True:
        heads = [h if len(h[0]) else next(s, h) for h, s in zip(heads, keyed, strict=True)]
        if not (lasts := [keys[-1] for keys, _ in heads if len(keys)]):
            return
        ends = [keys.searchsorted(min(lasts), "right") for keys, _ in heads]
        taken = [(keys[:n], data[:n]) for (keys, data), n in zip(heads, ends, strict=True)]
        heads = [(keys[n:], data[n:]) for (keys, data), n in zip(heads, ends, strict=True)]
        union = reduce(_merged, (keys for keys, _ in taken))
        values = [np.zeros(len(union), data.dtype) for _, data in taken]
        for spread, (keys, data) in zip(values, taken, strict=True):
            spread[union.searchsorted(keys)] = data
        for each in band.from_sorted(*np.divmod(union, width), np.arange(len(union))):
            yield each, [spread[each.data] for spread in values]


def _merged(a: Array, b: Array) -> Array:
    both = np.sort(np.append(a, b), kind="stable")
    return both[np.append(True, both[1:] != both[:-1])] if len(both) else both


class Offset(Source):
    """A sparse matrix plus one vector in every row, or in every column, such as S − mean.

    A product takes the two apart. All else reads the `dense` window, which has the same values.
    """

    def __init__(self, dense: Window, entries: Window, vector: Window) -> None:
        self.children, self.shape, self.dtype = (dense, entries, vector), dense.shape, dense.dtype
        self.name, self.key, self.profile = dense.base.name, object(), dense.base.profile
        overhead = entries.base.profile.memory + vector.base.profile.memory
        self.profile = replace(self.profile, overhead=max(self.profile.overhead, overhead))

    def read_into(self, rows: range, cols: range, out: Array, workspace: Array) -> None:
        read_into(self.children[0][as_slice(rows), as_slice(cols)], out, workspace)

    def identity(self) -> str:
        return "offset"


def sparse_part(window: Window) -> Window | None:
    """Return the window if it is sparse, its sparse term if it is an `Offset`, or else None."""
    if isinstance(base := window.base, Offset):
        part = base.children[1][as_slice(window.rows), as_slice(window.cols)]
        return part.T if window.transposed else part
    return window if isinstance(base, Sparse) else None
