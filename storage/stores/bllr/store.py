"""Opening a store of factors, and reading its blocks verified."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from tilerank.buffers import Array, DType, allocate, mirrored
from tilerank.caching import cached_property
from tilerank.errors import DamagedError
from tilerank.storage.core.source import changed
from tilerank.storage.core.view import View, load
from tilerank.storage.fs.folder import Folder
from tilerank.storage.stores.bllr import records
from tilerank.storage.stores.bllr.header import FACTORS, INDEX, ORDERS, Header
from tilerank.storage.stores.bllr.records import COLUMNS, DENSE, WIDTHS, Terms
from tilerank.storage.stores.group import member
from tilerank.storage.stores.manifest import damaged
from tilerank.storage.stores.native import NativeSource
from tilerank.units import round_up


class Block(NamedTuple):
    i: int
    j: int
    values: Terms | Array
    exponent: int
    """The block is its values times 2 to this power."""


class FactorStore:
    def __init__(self, folder: Folder, layer: str | None = None) -> None:
        self.folder, self.layer, self.header = folder, layer, Header.read(folder, layer)
        self.grid, self.symmetric = self.header.grid, self.header.symmetric
        self.has_triangles = self.symmetric or self.header.cholesky is not None
        """Whether a dense block on the diagonal is stored as its upper triangle."""
        self.members = {n: member(folder, n, self.header.members) for n in self.header.members}
        entries = View.of(self.members[INDEX])[self.header.place[0] :, :][: self.grid.blocks, :]
        self.index = load(entries).reshape(*self.grid.counts, COLUMNS)
        self.orders = tuple(
            load(View.of(self.members[name]))[:, 0] if name in self.members else None
            for name in ORDERS
        )
        """For rows and for columns: the user's index of each stored one, if they differ."""

    def check_unchanged(self) -> None:
        if Header.read(self.folder, self.layer).digest != self.header.digest:
            raise changed(self.folder)

    @property
    def dtype(self) -> DType:
        """The dtype of the approximation, which is float64 for an integer or boolean original."""
        original = self.header.dtype
        return original if original.kind in "fc" else np.dtype("f8")

    @property
    def nbytes(self) -> int:
        return int(self.sizes.sum())

    @cached_property
    def terms(self) -> Array:
        counts: Array = self.index[..., :DENSE].sum(axis=-1)
        return counts

    @property
    def dense(self) -> Array:
        flags: Array = self.index[..., DENSE] > 0
        return flags

    @property
    def all_dense(self) -> Array:
        """Whether each block is dense, including those that only mirror a stored one."""
        return self.dense | self.dense.T if self.symmetric else self.dense

    @property
    def block_summary(self) -> str:
        """A phrase that counts the zero, dense and low-rank blocks."""
        zero, dense = int((self.ranks == 0).sum()), int(self.all_dense.sum())
        kinds = [f"{zero:,} zero", f"{dense:,} dense"]
        if others := self.grid.blocks - zero - dense:
            kinds.append(f"{others:,} of rank up to {self.terms.max():,}")
        return ", ".join(kinds)

    @property
    def ranks(self) -> Array:
        """The rank of every block, stored or mirrored. A dense one counts as of full rank."""
        ranks: Array = np.where(self.dense, np.minimum(*self.grid.sides), self.terms)
        return np.maximum(ranks, ranks.T) if self.symmetric else ranks

    @property
    def numbers(self) -> Array:
        """Entries of u and v, or of the dense square, in each stored block."""
        rows, cols = self.grid.sides
        numbers: Array = np.where(self.dense, rows * cols, self.terms * (rows + cols))
        return numbers

    @cached_property
    def sizes(self) -> Array:
        """Bytes in each block's record."""
        (rows, cols), dtype = self.grid.sides, self.header.dtype
        triangle = np.eye(*self.grid.counts, dtype=bool) & self.has_triangles
        numbers = records.dense_numbers(rows, cols, triangle)
        sizes: Array = records.dense_bytes(numbers, dtype, self.index[..., DENSE])
        for column, width in enumerate(WIDTHS):
            sizes += self.index[..., column] * records.term_bytes(rows, cols, dtype, width)
        return sizes

    @cached_property
    def starts(self) -> Array:
        starts: Array = self.sizes.cumsum().reshape(self.sizes.shape) - self.sizes
        return starts + self.header.place[1]

    @property
    def reader_memory(self) -> int:
        """The bytes that `blocks` holds, with two blocks decoded to double precision."""
        decoded = int(self.numbers.max()) * 8 * records.parts(self.dtype)
        return self._buffer_bytes + 3 * decoded + 64 * self.grid.blocks

    @property
    def _buffer_bytes(self) -> int:
        return int(self.sizes.max()) + 3 * self.members[FACTORS].chunks[0]

    def needed(self, wanted: Array) -> Array:
        """The positions of the records behind the wanted blocks, in the order of the store."""
        return np.argwhere(((wanted | wanted.T) if self.symmetric else wanted) & (self.sizes > 0))

    def blocks(self, positions: Iterable[Array], dtype: DType) -> Iterator[Block]:
        """Decode the blocks at these positions. In the store's order, no chunk is read twice."""
        reader = _RecordReader(self.members[FACTORS], self._buffer_bytes)
        for i, j in positions:
            try:
                record = reader.read(self.starts.item(i, j), self.sizes.item(i, j))
            except DamagedError:
                self.check_unchanged()  # A store that was replaced is not a damaged one.
                raise
            *counts, dense, exponent = self.index[i, j].tolist()
            shape, triangle = self.grid.block_shape(i, j), self.has_triangles and i == j
            values: Terms | Array
            if dense:
                values = records.decode_dense(
                    record, dense, triangle, shape, self.header.dtype, dtype
                )
                values = mirrored(values) if triangle and self.symmetric else values
            else:
                values = records.decode_terms(record, tuple(counts), shape, dtype)
            yield Block(int(i), int(j), values, exponent)


class _RecordReader:
    """Reads ranges of the vector of bytes, and keeps the chunks of the last range."""

    def __init__(self, source: NativeSource, size: int) -> None:
        self.source, self.chunk = source, source.chunks[0]
        self.buffer, self.held = allocate(size), range(0)

    def read(self, start: int, size: int) -> Array:
        held, chunk = self.held, self.chunk
        if not held.start <= start <= start + size <= held.stop:
            wanted = range(start // chunk * chunk, round_up(start + size, chunk))
            kept = held.stop - wanted.start if wanted.start in held else 0
            self.buffer[:kept] = self.buffer[len(held) - kept : len(held)]
            self.held = range(0)
            for first in wanted[kept::chunk]:
                place = self.buffer[first - wanted.start :][:chunk]
                if problem := self.source.problem(first // chunk, 0, place):
                    raise damaged(self.source.name, problem)
            self.held = wanted
        return self.buffer[start - self.held.start :][:size]
