"""Any reducer over the rows or the columns of a sparse window, at the cost of its entries.

A line with c entries gives one block of 2ᵇ of them for each bit b of c. The blocks of one size are
a small dense matrix, which the reducer takes as it is. Each line's zeros are merged in at the end.
"""

from collections.abc import Callable

import numpy as np

from tilerank.buffers import Array
from tilerank.pipelines.algebra.reducers import Reducer, State
from tilerank.storage.sparse.band import Band

Grouped = tuple[Array, Array, Array, Array]
"""Some lines, the offsets of their entries, and each entry's position in its line and value."""


def grouped(each: Band, width: int, kept: int | None) -> Grouped:
    """Group a band's entries by row if `kept` is 0, by column if it is 1, and otherwise as one
    line."""
    if kept is None:
        return (
            np.zeros(1, int),
            np.array([0, len(each.data)]),
            each.rows * width + each.indices,
            each.data,
        )
    if kept == 0:
        return np.arange(each.top, each.stop), each.indptr, each.indices, each.data
    order = Band(0, each.indptr, each.indices, np.arange(len(each.data), dtype=np.int32))
    columns = order.matrix(width).tocsc()
    return (
        np.arange(width),
        columns.indptr,
        columns.indices + np.int64(each.top),
        each.data[columns.data],
    )


class States:
    """One reducer's state for each row or column.

    `position` turns positions within such a line into positions in the matrix.
    """

    def __init__(
        self, reducer: Reducer, state: list[Array], position: Callable[[Array], Array]
    ) -> None:
        self.reducer, self.state, self.position = reducer, state, position
        self.counts, self.gaps = np.zeros((2, len(state[0])), np.int64)

    def add(self, lines: Array, offsets: Array, places: Array, values: Array) -> None:
        """Merge in further entries, which follow the earlier ones of each line."""
        starts, counts = offsets[:-1].astype(np.int64), np.diff(offsets)
        self._find_gaps(lines, starts, counts, places)
        for bit in range(int(counts.max()).bit_length()):
            if len(some := np.flatnonzero(counts & (1 << bit))):
                first = starts[some]
                block = values[first[:, None] + np.arange(1 << bit)].T
                found = self.reducer.of(block, 0, lambda k, at=first: self.position(places[at + k]))  # type: ignore[misc]
                self._merge(lines[some], found, 1 << bit)
                starts[some] += 1 << bit

    def finish(self, length: int, zero: Array) -> None:
        if len(lines := np.flatnonzero(self.counts < length)):
            zeros, absent = np.broadcast_to(zero, (1, len(lines))), length - self.counts[lines]
            found = self.reducer.of(zeros, 0, lambda _: self.position(self.gaps[lines]))
            self._merge(lines, self.reducer.repeated(found, absent), absent)

    def _find_gaps(self, lines: Array, starts: Array, counts: Array, places: Array) -> None:
        """Find each line's first zero, by bisecting for the first entry whose position exceeds its
        rank."""
        going = np.flatnonzero((self.gaps[lines] == self.counts[lines]) & (counts > 0))
        low, high, before = np.zeros(len(going), np.int64), counts[going], self.counts[lines[going]]
        while (is_open := low < high).any():
            middle = np.minimum((low + high) // 2, counts[going] - 1)
            is_filled = places[starts[going] + middle] == before + middle
            low = np.where(is_open & is_filled, middle + 1, low)
            high = np.where(is_open & ~is_filled, middle, high)
        self.gaps[lines[going]] += low

    def _merge(self, lines: Array, found: State, count: Array | int) -> None:
        is_first = self.counts[lines] == 0
        merged = self.reducer.merged([part[lines] for part in self.state], found)
        for part, alone, both in zip(self.state, found, merged, strict=True):
            part[lines] = np.where(is_first, alone, both)
        self.counts[lines] += count
