"""CSR over any three vectors. They are not trusted, so each band is checked as it is read."""

from collections.abc import Iterable, Iterator
from typing import Any, Self

import numpy as np

from tilerank.buffers import Array, Shape, allocate
from tilerank.errors import FormatError
from tilerank.storage.core.grid import as_slice, cut
from tilerank.storage.core.node import Node
from tilerank.storage.core.source import ReadProfile
from tilerank.storage.core.view import View, Window, load, read_into
from tilerank.storage.fs.paths import Place
from tilerank.storage.sparse import band
from tilerank.storage.sparse.band import Band
from tilerank.storage.sparse.source import SCIPY_BYTES, Sparse, band_memory
from tilerank.units import format_shape, round_up


def compressed(
    shape: Any, vectors: list[Window], name: str, paths: tuple[Place, ...], by_columns: bool = False
) -> Window:
    """Return the CSR matrix, or the CSC one, whose `vectors` are indptr, indices and data."""
    rows, cols = stated_shape(shape, name)
    source = Compressed((cols, rows) if by_columns else (rows, cols), vectors, name, paths)
    return View.of(source).T if by_columns else View.of(source)


def stated_shape(shape: Any, name: str) -> Shape:
    """Check the shape that a file states. A vector becomes one row, as SciPy stores it."""
    lengths = np.ravel(np.array(shape, object)).tolist()
    if len(lengths) not in (1, 2) or not all(
        isinstance(n, int | np.integer) and 0 <= n < 2**63 for n in lengths
    ):
        raise invalid(name, f"its shape is {str(lengths)[:60]}, and not two whole numbers")
    return int(lengths[0]) if lengths[1:] else 1, int(lengths[-1])


def invalid(name: str, problem: str) -> FormatError:
    return FormatError(f"{name} is not a valid sparse matrix: {problem}. Copy or write it again.")


def check_indices(indices: Array, length: int, name: str) -> None:
    if len(indices) and not (indices.min() >= 0 and indices.max() < length):
        wrong = indices[(indices < 0) | (indices >= length)][0]
        raise invalid(name, f"the index {wrong} is out of range for an axis of {length:,}")


class Compressed(Sparse):
    """A CSR matrix. Unsorted indices are sorted, and repeated ones add up, as in SciPy."""

    is_opened = True
    """False if a job has stored the vectors, so that only its driver knows their identity."""

    def __init__(
        self, shape: Shape, vectors: list[Window], name: str, paths: tuple[Place, ...] = ()
    ) -> None:
        indptr, indices, data = self.children = tuple(v.T if v.shape[1] > 1 else v for v in vectors)
        self.shape, self.dtype, self.name, self.paths = shape, data.dtype, name, paths
        self.key, self.in_memory = (shape, self.children), data.base.in_memory
        if indptr.shape != (shape[0] + 1, 1):
            problem = f"it has {indptr.size:,} offsets where its shape calls for {shape[0] + 1:,}"
            raise invalid(name, problem)
        if indices.size != data.size or min(indices.shape[1], data.shape[1]) > 1:
            raise invalid(name, f"it has {indices.size:,} indices and {data.size:,} values")
        if any(each.size and each.dtype.kind not in "iu" for each in (indptr, indices)):
            raise invalid(name, "its offsets and indices are not all integers")
        if shape[1] >= 2**44:
            raise FormatError(f"{name} is {format_shape(shape)}. The limit is 2**44 either way.")
        self._describe()

    def with_children(self, children: Iterable[View[Node]]) -> Self:
        """Also price the reads again, since copies of the vectors may be far cheaper to read."""
        (twin := super().with_children(children))._describe()
        return twin

    def _describe(self) -> None:
        (_, indices, data), shape = self.children, self.shape
        profiles, chunks = [v.base.profile for v in self.children], [*map(_chunk, (indices, data))]
        held = sum(2 * (_chunk(v) + _read_ahead(v)) * v.dtype.itemsize for v in (indices, data))
        held += band_memory(data.size, 48 + 4 * data.dtype.itemsize) + band_memory(shape[0], 32)
        costliest = max(profiles, key=lambda profile: profile.memory)
        profile = ReadProfile(
            grain=(min(shape[0], max(chunks) * shape[0] // max(1, data.size)) or 1, 1),
            request=(1, 1),
            overhead=costliest.memory,
            retained=costliest.retained,
            unit=costliest.unit,
            library=SCIPY_BYTES,
        )
        seconds = sum(v.dtype.itemsize * v.base.profile.byte_seconds for v in (indices, data))
        self.describe(data.size, seconds + 0.5e-9, held, profile)

    def identity(self) -> str | None:
        parts = [child.base.identity() for child in self.children if self.is_opened]
        return ascii(("compressed", self.shape, parts)) if all(parts) else None

    def absent(self) -> str:
        return ". ".join(filter(None, (child.base.absent() for child in self.children)))

    def bands(self, rows: range, cols: range) -> Iterator[Band]:
        indices, data = map(_VectorReader, self.children[1:])
        for span in cut(range(rows[0], rows[-1] + 1), band.SIZE):
            offsets = self._offsets(span)
            for first, last in band.row_groups(offsets, band.SIZE):
                stored, top = range(offsets[first], offsets[last]), span.start + first
                if len(stored) > band.SIZE:
                    found = self._long_row(top, stored, indices, data)
                else:
                    indptr = offsets[first : last + 1] - stored.start
                    raw = Band(top, indptr, self._checked(indices(stored)), data(stored))
                    found = self._canonical(raw)
                for each in found:
                    yield from band.cropped(each, rows, cols, self.shape[1])

    def _offsets(self, rows: range) -> Array:
        offsets = load(self.children[0][rows.start : rows.stop + 1, :])[:, 0].astype(np.int64)
        if (falls := offsets[1:] < offsets[:-1]).any():
            raise invalid(self.name, f"its offsets fall at position {rows[falls.argmax()] + 1:,}")
        if offsets[0] < 0 or (offsets[0] and not rows.start):
            raise invalid(self.name, "its offsets do not begin with 0")
        if offsets[-1] > (stored := self.children[1].size):
            raise invalid(self.name, f"its offsets call for {offsets[-1]:,} entries of {stored:,}")
        return offsets

    def _checked(self, indices: Array) -> Array:
        check_indices(indices, self.shape[1], self.name)
        return indices.astype(np.int32 if self.shape[1] < 2**31 else np.int64, copy=False)

    def _canonical(self, raw: Band) -> Iterator[Band]:
        falls = np.zeros(len(raw.indices) + 1, bool)
        np.less_equal(raw.indices[1:], raw.indices[:-1], out=falls[1:-1])
        falls[raw.indptr] = False
        if not falls.any():
            return iter([raw])
        keys = (raw.rows - raw.top) * self.shape[1] + raw.indices
        keys, data = band.summed(keys, raw.data, self.name)
        rows, cols = np.divmod(keys, self.shape[1])
        return band.from_sorted(rows + raw.top, cols, data)

    def _long_row(
        self, row: int, stored: range, indices: "_VectorReader", data: "_VectorReader"
    ) -> Iterator[Band]:
        """Yield a row that has more entries than a band holds, as several bands.

        If it is out of order, each pass over it gathers the lowest columns that are left.
        """
        parts, low = cut(stored, band.SIZE), 0
        overlapping = (range(max(stored.start, part.start - 1), part.stop) for part in parts)
        if all((np.diff(self._checked(indices(part))) > 0).all() for part in overlapping):
            for part in parts:
                yield Band(row, np.array([0, len(part)]), self._checked(indices(part)), data(part))
            return
        while low < (high := self.shape[1]):
            keys, sums = np.empty(0, np.int64), np.empty(0, self.dtype)
            for part in parts:
                wanted = band.within(cols := self._checked(indices(part)), range(low, high))
                more = np.append(keys, cols[wanted]), np.append(sums, data(part)[wanted])
                keys, sums = band.summed(*more, self.name)
                if len(keys) > band.SIZE:
                    high, keys, sums = int(keys[band.SIZE]), keys[: band.SIZE], sums[: band.SIZE]
            yield Band(row, np.array([0, len(keys)]), keys, sums)
            low = high


def _chunk(vector: Window) -> int:
    return min(vector.size, vector.orient(vector.base.profile.grain)[0]) or 1


def _read_ahead(vector: Window) -> int:
    """The most entries that are read before they are needed, where each read calls a library."""
    return min(vector.size, 3 * band.SIZE) * bool(vector.base.profile.overhead)


class _VectorReader:
    """Reads ranges of a vector. It reads on to the end of a chunk, and keeps that for later."""

    def __init__(self, vector: Window) -> None:
        self.vector, self.start, self.held = vector, 0, np.empty(0, vector.dtype)
        self.workspace = allocate(vector.base.profile.workspace)

    def __call__(self, span: range) -> Array:
        vector, skipped = self.vector, span.start - self.start
        if skipped < 0 or skipped + len(span) > len(self.held):
            part = vector[as_slice(span), :]
            if (values := vector.base.borrow(part.rows, part.cols)) is not None:
                return np.ascontiguousarray(values).ravel()
            kept = self.held[skipped:] if skipped >= 0 else self.held[:0]
            ahead = min(_read_ahead(vector), 2 * len(self.held) * (skipped >= 0))
            stop = min(vector.size, round_up(span.stop + ahead, _chunk(vector)))
            self.held, self.start = np.empty(stop - span.start, vector.dtype), span.start
            self.held[: len(kept)], skipped = kept, 0
            rest = vector[span.start + len(kept) : stop, :]
            read_into(rest, self.held[len(kept) :, None], self.workspace)
        return self.held[skipped : skipped + len(span)]
