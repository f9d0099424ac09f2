"""Sparse matrices whose entries come in any order. A job sorts them once, before it uses them."""

from abc import abstractmethod
from collections.abc import Iterator

import numpy as np

from tilerank.buffers import Array, Shape
from tilerank.caching import cached_property
from tilerank.storage.core.grid import as_slice
from tilerank.storage.core.source import ReadProfile, Source
from tilerank.storage.core.view import Window, load
from tilerank.storage.fs.paths import Place
from tilerank.storage.sparse import band
from tilerank.storage.sparse.compressed import check_indices, invalid
from tilerank.storage.sparse.source import band_memory
from tilerank.units import ceil_div

Triplets = tuple[Array, Array, Array]
"""The rows, the columns and the values of some entries."""


class Listed(Source):
    """A sparse matrix that is read as batches of unordered entries. Repeated entries add up."""

    is_sparse = read_once = True
    batches: int
    batch_size: int
    """The most entries in a batch."""

    @abstractmethod
    def batch(self, number: int) -> Triplets:
        """Return the entries of one batch, with indices that are checked and of 64 bits."""

    def describe(self, batches: int, size: int, reading: int, library: int = 0) -> None:
        """Set the profile.

        `reading` is the memory that reading a batch takes, besides its entries.
        """
        self.batches, self.batch_size, held = batches, size, reading + 100 * size
        whole, seconds = (max(1, self.shape[0]), max(1, self.shape[1])), 20e-9 * batches * size
        self.profile = ReadProfile((1, 1), whole, 0, held, held // 2, seconds, library=library)

    def checked(self, indices: Array, axis: int) -> Array:
        if indices.dtype.kind not in "iu" and (indices != np.rint(indices)).any():
            raise invalid(self.name, "its indices are not all whole numbers")
        check_indices(indices, self.shape[axis], self.name)
        return indices.astype(np.int64, copy=False)

    @cached_property
    def _boxes(self) -> dict[int, tuple[int, ...]]:
        """The least and the greatest row and column of each batch that has been read."""
        return {}

    def read_into(self, rows: range, cols: range, out: Array, workspace: Array) -> None:
        """Scan every batch that may reach the window.

        This is slow, and used if nothing is staged.
        """
        out[...] = 0
        for i, j, values in self._near(rows, cols):
            inside = np.flatnonzero(band.within(i, rows) & band.within(j, cols))
            i, j = (i[inside] - rows.start) // rows.step, (j[inside] - cols.start) // cols.step
            places, values = band.summed(i * len(cols) + j, values[inside], self.name)
            both = np.append(out.flat[places].astype(self.dtype), values)
            out.flat[places] = band.summed(np.tile(places, 2), both, self.name)[1]

    def _near(self, rows: range, cols: range) -> Iterator[Triplets]:
        for number in range(self.batches):
            top, bottom, left, right = self._boxes.get(number, (0, 2**63, 0, 2**63))
            if top <= rows[-1] and bottom >= rows[0] and left <= cols[-1] and right >= cols[0]:
                i, j, values = self.batch(number)
                ends = (i.min(), i.max(), j.min(), j.max()) if len(i) else (0, -1, 0, -1)
                self._boxes[number] = tuple(map(int, ends))
                yield i, j, values


class Coordinates(Listed):
    """A COO matrix over vectors of rows, columns and values. Indices count from `origin`."""

    def __init__(
        self,
        shape: Shape,
        vectors: list[Window],
        name: str,
        paths: tuple[Place, ...] = (),
        origin: int = 0,
    ) -> None:
        self.children = tuple(v.T if v.shape[1] > 1 else v for v in vectors)
        self.shape, self.name, self.paths, self.origin = shape, name, paths, origin
        self.dtype, self.key = self.children[-1].dtype, (shape, self.children)
        self.in_memory = self.children[-1].base.in_memory
        self.lay_out()

    def lay_out(self) -> None:
        if len({vector.shape for vector in self.children}) > 1:
            raise invalid(self.name, "its rows, columns and values differ in number")
        self.spread(self.children[-1].size)

    def spread(self, entries: int) -> None:
        reading = max(child.base.profile.memory for child in self.children)
        self.describe(ceil_div(entries, band.SIZE), band_memory(entries, 1), reading)

    def identity(self) -> str | None:
        parts = [child.base.identity() for child in self.children]
        return ascii((type(self).__name__, self.shape, parts)) if all(parts) else None

    def stretch(self, number: int) -> range:
        """Return the positions of a batch among the values."""
        return range(self.children[-1].size)[number * self.batch_size :][: self.batch_size]

    def batch(self, number: int) -> Triplets:
        i, j, values = (load(v[as_slice(self.stretch(number)), :])[:, 0] for v in self.children)
        return self.checked(i - self.origin, 0), self.checked(j - self.origin, 1), values
