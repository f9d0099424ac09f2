"""What the finished block columns of a Cholesky factor take from the blocks of the next.

The factor is held as R = Lᵀ, so that a block column of L is consecutive records. Block (j, i) loses
R[k, j]ᴴ R[k, i] for each k before j. That stays a list of terms, one for each term of R[k, i].
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np

from tilerank.buffers import Array, DType, empty
from tilerank.storage.commit.parts import Corner, Parts
from tilerank.storage.stores.bllr import records
from tilerank.storage.stores.bllr.grid import BlockGrid
from tilerank.storage.stores.bllr.records import DENSE, Terms


class Sum(NamedTuple):
    """The block leftᵀ right."""

    left: Array
    right: Array


@dataclass(frozen=True)
class Finished:
    """The blocks in scratch that a step needs: those from column `first` of R on."""

    grid: BlockGrid
    dtype: DType
    offers: Array
    first: int
    parts: Mapping[Corner, Parts]

    def counts(self, rows: int, cols: range) -> Array:
        """The terms of each block, in so many rows."""
        entries = self.offers["entry"][:rows, cols.start - self.first : cols.stop - self.first]
        return records.term_counts(entries, self.grid.block[0])

    def terms(self, k: int, cols: range) -> Terms:
        offers = self.offers[k, cols.start - self.first : cols.stop - self.first]
        lengths = np.diff(self.grid.col_edges[cols.start : cols.stop + 1])
        where = offers["entry"], offers["size"], self.grid.block[0], lengths
        return records.decode_row(self._read(offers), *where, self.dtype)

    def diagonal(self, k: int) -> Array:
        """The lower triangular block of L."""
        offers, shape = self.offers[k, k - self.first :][:1], self.grid.block_shape(k, k)
        data, width = self._read(offers), offers["entry"].item(DENSE)
        return records.decode_dense(data, width, True, shape, self.dtype, self.dtype).T

    def _read(self, offers: Array) -> Array:
        data, done = np.empty(offers["size"].sum(), np.uint8), 0
        fields = (offers[name].tolist() for name in ("part", "start", "checksum", "size"))
        for corner, run in groupby(zip(*fields, strict=True), lambda each: tuple(each[0])):
            _, starts, checksums, sizes = zip(*run, strict=True)
            if size := sum(sizes):
                place, done = data[done : done + size], done + size
                self.parts[corner].read_into(corner, starts[0], place, checksums, sizes)
        return data


class Updates:
    """Those of row `j` of R, from its first `depth` rows. At most `capacity` terms are held."""

    def __init__(self, finished: Finished, j: int, depth: int, capacity: int) -> None:
        self.finished, self.j, self.depth, self.capacity = finished, j, depth, capacity
        self.own_counts = finished.counts(depth, range(j, j + 1))[:, 0]
        self.cache: dict[int, Terms] = {}
        self.lefts, self.rights = (
            empty((capacity, side), finished.dtype)
            for side in (finished.grid.block_shape(j, j)[0], finished.grid.block[1])
        )

    def groups(self, cols: range) -> Iterator[range]:
        """Runs of blocks whose terms fit together, or else single blocks."""
        counts, start = self._counts(cols), 0
        while start < len(cols):
            sums = counts[:, start:].cumsum(axis=1)
            fits = (sums.sum(axis=0) <= self.capacity) & (sums <= self.rights.shape[1]).all(axis=0)
            yield cols[start : (start := start + max(1, int(fits.sum())))]

    def fit(self, group: range) -> bool:
        """Whether `of` yields only once."""
        return bool(self._counts(group).sum() <= self.capacity)

    def of(self, group: range, negligible: float, dropped: Array) -> Iterator[list[Sum]]:
        """For each block, what is to be added to it. That is valid until the next batch.

        Terms whose norm is `negligible` are left out, and their squares are added to `dropped`.
        """
        counts, lengths = self._counts(group), np.diff(self.finished.grid.col_edges)[group]
        starts = counts.sum(axis=0).cumsum() - counts.sum(axis=0)
        ends, blocks = starts.copy(), np.arange(len(group))

        def batch() -> list[Sum]:
            spans = zip(starts.tolist(), ends.tolist(), lengths.tolist(), strict=True)
            return [Sum(self.lefts[a:b], self.rights[a:b, :n]) for a, b, n in spans]

        for k in np.flatnonzero(counts.any(axis=1)).tolist():
            if ends[-1] + counts[k, -1] > self.capacity:
                yield batch()
                ends = starts.copy()
            own, owners = self._own(k), blocks.repeat(counts[k])
            u, s, v = own if group.start == self.j else self.finished.terms(k, group)
            core = u.dot(own.u.conj().T) * -s[:, None] * own.s
            if negligible:
                squares = np.vecdot(core, core).real
                kept = squares > negligible**2
                dropped += np.bincount(owners, squares * ~kept, len(group))
                core, v, owners = core[kept], v[kept], owners[kept]
            places = ends[owners] + np.arange(len(owners)) - owners.searchsorted(owners)
            self.lefts[places], self.rights[places, : v.shape[1]] = core.dot(own.v.conj()), v
            ends += np.bincount(owners, minlength=len(group))
        yield batch()

    def _counts(self, cols: range) -> Array:
        counts: Array = self.finished.counts(self.depth, cols) * (self.own_counts > 0)[:, None]
        return counts

    def _own(self, k: int) -> Terms:
        terms = self.cache.get(k) or self.finished.terms(k, range(self.j, self.j + 1))
        if self.own_counts[: k + 1].sum() <= self.capacity:
            self.cache[k] = terms
        return terms
