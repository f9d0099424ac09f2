"""What the finished block columns of a Cholesky factor take from the blocks of the next.

The factor is held as R = Lᵀ, so that a block column of L is consecutive records. Block (j, i) loses
R[k, j]ᴴ R[k, i] for each k before j. That stays a list of terms, one for each term of R[k, i].
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise, starmap
from typing import NamedTuple

import numpy as np

from tilerank.buffers import Array, DType, allocate, carve
from tilerank.storage.commit.parts import Corner, Parts
from tilerank.storage.core.grid import as_slice
from tilerank.storage.stores.bllr import records
from tilerank.storage.stores.bllr.grid import BlockGrid
from tilerank.storage.stores.bllr.records import DENSE, Terms


class TermSum(NamedTuple):
    """The block leftᵀ right, which has one term for each row of the two arrays."""

    left: Array
    right: Array


@dataclass(frozen=True)
class FinishedBlocks:
    """The blocks in scratch that a step needs: those from column `first` of R on."""

    grid: BlockGrid
    dtype: DType
    offers: Array
    first: int
    parts: Mapping[Corner, Parts]

    def counts(self, rows: range, cols: range) -> Array:
        """The number of terms in each of those blocks."""
        return records.term_counts(self._offers(rows, cols)["entry"], self.grid.block[0])

    def terms(self, rows: range, cols: range, buffers: Sequence[Array]) -> Terms:
        """Read and decode the terms of blocks of one shape, column by column.

        The first buffer takes the records, and the other two the left and the right vectors.
        """
        offers, count = self._offers(rows, cols), int(self.counts(rows, cols).sum())
        shape = self.grid.block_shape(0, cols.start)
        u, v = (carve(b, (count, n), self.dtype) for b, n in zip(buffers[1:], shape, strict=True))
        starts = offers["size"].cumsum().reshape(offers.shape) - offers["size"]
        data, terms = self._read(offers.ravel(), buffers[0]), Terms(u, np.empty(count), v)
        records.decode_many(data, offers.T.ravel()["entry"], starts.T.ravel(), terms)
        return terms

    def diagonal(self, k: int) -> Array:
        """Read diagonal block k of L, which is lower triangular."""
        offers, shape = self.offers[k, k - self.first :][:1], self.grid.block_shape(k, k)
        data = self._read(offers, allocate(offers["size"].item()))
        width = offers["entry"].item(DENSE)
        return records.decode_dense(data, width, True, shape, self.dtype, self.dtype).T

    def _offers(self, rows: range, cols: range) -> Array:
        return self.offers[as_slice(rows), cols.start - self.first : cols.stop - self.first]

    def _read(self, offers: Array, data: Array) -> Array:
        done = 0
        fields = (offers[name].tolist() for name in ("part", "start", "checksum", "size"))
        for corner, run in groupby(zip(*fields, strict=True), lambda each: tuple(each[0])):
            _, starts, checksums, sizes = zip(*run, strict=True)
            if size := sum(sizes):
                place, done = data[done : done + size], done + size
                self.parts[corner].read_into(corner, starts[0], place, checksums, sizes)
        return data[:done]


class Updates:
    """Computes the updates to row `j` of R from its first `depth` rows.

    It works in batches of up to `capacity` terms.
    """

    def __init__(self, finished: FinishedBlocks, j: int, depth: int, capacity: int) -> None:
        self.finished, self.capacity = finished, capacity
        self.rows, self.own = range(depth), range(j, j + 1)
        self.own_counts = finished.counts(self.rows, self.own)[:, 0]
        self.held: tuple[range, Terms] | None = None
        size = capacity * (finished.grid.block[0] * finished.dtype.itemsize + 8)
        self.data, *self.buffers = allocate(2 * size), *(allocate(size) for _ in range(4))

    def groups(self, cols: range) -> Iterator[range]:
        """Split the columns into runs of one shape that fit a batch, or else single blocks."""
        counts, grid = self.finished.counts(self.rows, cols).sum(axis=0), self.finished.grid
        counts = counts + grid.block[0] // 8  # Leave room for what is computed from each block.
        if self.own_counts.sum() > self.capacity:
            counts[:] = self.capacity + 1
        if grid.block_shape(0, cols[-1]) != grid.block:
            counts[-1] = self.capacity + 1
        return (cols[run] for run in _runs(counts, self.capacity))

    def batches(self, group: range) -> list[range]:
        """Split the finished rows of R into the batches in which they update that group."""
        counts = np.maximum(self.finished.counts(self.rows, group).sum(axis=1), self.own_counts)
        runs = _runs(counts, self.capacity) if len(group) == 1 else [slice(None)]
        return [self.rows[run] for run in runs] or [self.rows]

    def of(self, group: range, rows: range) -> list[TermSum]:
        """Return what those rows add to each block of the group. The next call overwrites it."""
        if not self.held or self.held[0] != rows:
            self.held = rows, self.finished.terms(rows, self.own, [self.data, *self.buffers[:2]])
        own, counts = self.held[1], self.finished.counts(rows, group)
        u, s, v = self.finished.terms(rows, group, [self.data, *self.buffers[2:]])
        lefts = u[:, : own.v.shape[1]]  # Each takes the place of the vector that it is made from.
        by_row = np.argsort(np.tile(rows, len(group)).repeat(counts.T.ravel()), kind="stable")
        places = np.split(by_row, counts.sum(axis=1).cumsum())
        spans = starmap(slice, pairwise([0, *self.own_counts[rows].cumsum().tolist()]))
        for theirs, ours in zip(places, spans, strict=False):
            core = u[theirs].dot(own.u[ours].conj().T) * -s[theirs, None] * own.s[ours]
            lefts[theirs] = core.dot(own.v[ours].conj())
        cuts = counts.sum(axis=0).cumsum()[:-1]
        return [*map(TermSum, np.split(lefts, cuts), np.split(v, cuts))]


def _runs(counts: Array, capacity: int) -> Iterator[slice]:
    """Cut the counts into runs whose sums fit the capacity. A run has at least one count."""
    start = 0
    while start < len(counts):
        length = max(1, int(counts[start:].cumsum().searchsorted(capacity, "right")))
        yield slice(start, start := start + length)
