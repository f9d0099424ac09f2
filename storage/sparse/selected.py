"""Sparse matrices made of others' rows or columns: selections, and stacks."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np
import xxhash

from tilerank.buffers import Array, DType
from tilerank.storage.core.grid import as_slice
from tilerank.storage.core.stacked import spread
from tilerank.storage.core.view import View, Window
from tilerank.storage.sparse import band
from tilerank.storage.sparse.band import Band
from tilerank.storage.sparse.source import Sparse, band_memory, bands, most_entries, sparse

_TABLE = 2**20
"""Up to this many columns, each is looked up in a table rather than searched for."""


def ascend(indices: Array) -> bool:
    return bool((indices[1:] > indices[:-1]).all())


def selected(window: Window, indices: Array) -> Window:
    """Return the rows with these indices, which must ascend unless the window is transposed."""
    down, across = (slice(None, None, 1 if span.step > 0 else -1) for span in window.spans)
    if down.step < 0:
        indices = window.shape[0] - 1 - indices[::-1]
    window = window[down, across]
    found = _Columns(window.T, indices) if window.transposed else _Rows(window, indices)
    return (View.of(found).T if window.transposed else View.of(found))[down, across]


class _Selection(Sparse):
    def __init__(self, window: Window, indices: Array, axis: int, repeats: int, more: int) -> None:
        self.children, self.indices, self.dtype = (window,), indices, window.dtype
        self.shape = (window.shape[0], len(indices)) if axis else (len(indices), window.shape[1])
        self.name, self.key, entries = window.base.name, object(), most_entries(window)
        memory = band_memory(entries * repeats, 32 + 2 * self.dtype.itemsize) + more
        self.describe_over([window], entries * repeats, memory)

    def identity(self) -> str:
        indices = np.ascontiguousarray(self.indices)
        return f"{type(self).__name__} {xxhash.xxh3_128_hexdigest(indices.data)}"


class _Rows(_Selection):
    def __init__(self, window: Window, indices: Array) -> None:
        super().__init__(window, indices, 0, 1, 9 * len(indices))
        base = sparse(window)
        # A gap is passed over only if reading it would take longer than a new request.
        self.gap = max(base.profile.grain[0], 2**16 * base.shape[0] // max(1, base.entries))

    def bands(self, rows: range, cols: range) -> Iterator[Band]:
        wanted = self.indices[as_slice(rows)]
        breaks = 1 + np.flatnonzero(np.diff(wanted) > self.gap)
        for start, stop in pairwise([0, *breaks.tolist(), len(wanted)]):
            low, high = int(wanted[start]), int(wanted[stop - 1])
            for each in bands(self.children[0][low : high + 1, as_slice(cols)]):
                first, last = wanted.searchsorted([low + each.top, low + each.stop]).tolist()
                chosen, lengths = wanted[first:last] - low - each.top, np.diff(each.indptr)
                is_chosen = np.zeros(len(lengths), bool)
                is_chosen[chosen] = True
                if len(kept := np.flatnonzero(np.repeat(is_chosen, lengths))):
                    indptr = np.append(0, lengths[chosen].cumsum())
                    yield Band(first, indptr, each.indices[kept], each.data[kept])


class _Columns(_Selection):
    def __init__(self, window: Window, indices: Array) -> None:
        self.repeats = int(np.unique_counts(indices).counts.max(initial=1))
        more = 80 * len(indices) + 4 * min(_TABLE, window.shape[1])
        super().__init__(window, indices, 1, self.repeats, more)

    def bands(self, rows: range, cols: range) -> Iterator[Band]:
        wanted = self.indices[as_slice(cols)]
        distinct, inverse = np.unique(wanted, return_inverse=True)
        found = self._among(distinct, self.children[0][as_slice(rows), :])
        if ascend(wanted):
            yield from found
            return
        for each in band.whole_rows(found):
            for first, last in band.row_groups(each.indptr, max(1, band.SIZE // self.repeats)):
                part = each.part(first, last)
                places = replace(part, data=np.arange(len(part.data))).matrix(len(distinct))
                (places := places[:, inverse]).sort_indices()
                yield Band(part.top, places.indptr, places.indices, part.data[places.data])

    def _among(self, distinct: Array, window: Window) -> Iterator[Band]:
        table = None
        if window.shape[1] <= _TABLE:
            table = np.zeros(window.shape[1], np.int32)
            table[distinct] = np.arange(len(distinct))
        for each in bands(window):
            places = (
                distinct[:-1].searchsorted(each.indices) if table is None else table[each.indices]
            )
            each = replace(each, indices=places).where(distinct[places] == each.indices)
            if len(each.data):
                yield each


class SparseStack(Sparse):
    """Sparse windows one below the other. Each must be stored by rows."""

    def __init__(self, windows: Sequence[Window], dtype: DType) -> None:
        self.edges = [0, *accumulate(window.shape[0] for window in windows)]
        self.children, self.shape = tuple(windows), (self.edges[-1], windows[0].shape[1])
        self.dtype, self.name, self.key = dtype, "the concatenation", object()
        entries = sum(map(most_entries, windows))
        self.describe_over(windows, entries, band_memory(entries, dtype.itemsize))
        self.entry_seconds = max(sparse(window).entry_seconds for window in windows)

    def bands(self, rows: range, cols: range) -> Iterator[Band]:
        for number, inside, place in spread(rows, self.edges):
            for each in bands(self.children[number][inside, as_slice(cols)]):
                data = each.data.astype(self.dtype, copy=False)
                yield Band(each.top + place.start, each.indptr, each.indices, data)

    def identity(self) -> str:
        return f"sparse stack {self.dtype}"
