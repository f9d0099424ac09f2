"""What a search has found, read back from its parts in the order of the result."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np

from tilerank.buffers import Array, DType, Shape
from tilerank.pipelines.similarity.scan import by_row
from tilerank.storage.commit.records import STRETCH, Stored
from tilerank.storage.core.grid import as_slice, overlaps
from tilerank.storage.core.source import ReadProfile, Source

_BAND = 4 * STRETCH
_INDEX = np.dtype("i8")


def record_dtype(indices: list[str], shape: Shape, score: DType) -> DType:
    index = np.dtype("<u4" if max(shape) < 2**32 else "<i8")
    return np.dtype([*((name, index) for name in indices), ("score", score)])


class Matches(ABC):
    """A table of records. Without parts, it serves only for planning."""

    shape: Shape
    record: DType
    arrays: dict[str, str]
    """The field behind each array of the result."""
    ndim: int

    @property
    def memory(self) -> int:
        """The bytes that reading a band needs."""
        return 128 * max(_BAND, self.shape[1] + STRETCH)

    @property
    def band(self) -> int:
        return max(1, _BAND // self.shape[1])

    def dtype(self, array: str) -> DType:
        return self.record["score"] if array == "scores" else _INDEX

    @abstractmethod
    def read(self, rows: range) -> Array:
        """Return the records of consecutive rows, of which there may be at most a band."""

    @abstractmethod
    def columns(self, rows: range, records: Array) -> dict[str, Array]:
        """Return those rows as the columns of a table that has a line for each record."""

    def bands(self, rows: range) -> Iterator[range]:
        """Yield bands of consecutive rows that together cover these rows."""
        for _, _, some in overlaps(rows, self.band):
            yield range(rows[some][0], rows[some][-1] + 1)


@dataclass(frozen=True)
class InMemoryRecords:
    """Records that a task has returned, with the interface of `Stored`."""

    records: Array

    def __len__(self) -> int:
        return len(self.records)

    def read(self, start: int, stop: int) -> Array:
        return self.records[start:stop]


@dataclass
class Neighbours(Matches):
    """Each row's best, merged from those that each tile of its rows has kept."""

    shape: Shape
    record: DType
    sign: int
    kept: int
    """The candidates kept for each row: k, or k + 1 if the row itself is to be left out."""
    candidates: int
    tile: Shape
    triangle: bool
    parts: Mapping[tuple[int, int], Stored | InMemoryRecords] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.arrays, self.ndim = {"indices": "index", "scores": "score"}, 2

    def read(self, rows: range) -> Array:
        best = np.concatenate([self._merged(*cell[:2]) for cell in overlaps(rows, self.tile[0])])
        if self.kept == self.shape[1]:
            return best
        others = best["index"] != np.arange(rows.start, rows.stop)[:, None]
        others[others.all(axis=1), -1] = False
        found: Array = best[others].reshape(len(rows), -1)
        return found

    def columns(self, rows: range, records: Array) -> dict[str, Array]:
        down, rank = np.indices(records.shape).reshape(2, -1)
        match, score = records["index"].ravel(), records["score"].ravel()
        return {"row": down + rows.start, "rank": rank + 1, "match": match, "score": score}

    def _merged(self, stripe: int, rows: range) -> Array:
        """Merge the tiles' candidates from left to right, so that ties go to the lower index."""
        (height, width), best = self.tile, np.empty((len(rows), 0), self.record)
        top = stripe * height
        for left in range(0, self.candidates, width):
            k = min(self.kept, width, self.candidates - left)
            is_mirror = self.triangle and left < top
            part = self.parts[(left, top) if is_mirror else (top, left)]
            start = len(part) - k * min(height, self.shape[0] - top) if is_mirror else 0
            more = part.read(start + rows.start * k, start + rows.stop * k).reshape(-1, k)
            best = np.concatenate([best, more], axis=1)
            if left:
                order = np.argsort(self.sign * best["score"], axis=1, kind="stable")
                best = np.take_along_axis(best, order[:, : self.kept], 1)
        return best


class Pairs(Matches):
    """The pairs found, in row-major order.

    Each strip lists the parts of some rows, from the left.
    """

    def __init__(
        self, shape: Shape, record: DType, sorting: int, strips: Sequence[Sequence[Stored]] = ()
    ) -> None:
        self.record, self.strips, self.sorting = record, strips, sorting
        self.starts = np.array([*accumulate((sum(map(len, s)) for s in strips), initial=0)])
        self.shape, self.ndim = shape, 1
        self.arrays = {"rows": "row", "columns": "column", "scores": "score"}
        self.last: tuple[int, Array] | None = None

    @property
    def memory(self) -> int:
        return super().memory + self.sorting

    def read(self, rows: range) -> Array:
        first, last = self.starts.searchsorted([rows[0], rows[-1]], "right") - 1
        found = []
        for number, start in enumerate(self.starts[first : last + 1].tolist(), first):
            strip = self.strips[number]
            wanted = max(0, rows.start - start), min(rows.stop - start, sum(map(len, strip)))
            if len(strip) == 1:
                found.append(strip[0].read(*wanted))
            else:
                found.append(self._sorted(number)[slice(*wanted)].copy())
        return np.concatenate(found)[:, None]

    def columns(self, rows: range, records: Array) -> dict[str, Array]:
        row, match, score = (records[name].ravel() for name in self.arrays.values())
        return {"row": row, "match": match, "score": score}

    def _sorted(self, number: int) -> Array:
        if not (last := self.last) or last[0] != number:
            last = self.last = None
            parts = self.strips[number]
            last = self.last = number, by_row(np.concatenate([p.read(0, len(p)) for p in parts]))
        return last[1]


class Field(Source):
    """One array of the result, which an ordinary copy can store."""

    def __init__(self, matches: Matches, array: str, origin: str) -> None:
        self.matches, self.field, self.origin = matches, matches.arrays[array], origin
        self.shape, self.dtype = matches.shape, matches.dtype(array)
        self.name, self.key = f"the {array}", (id(matches), array)
        width = self.shape[1]
        self.profile = ReadProfile(
            (1, width), (matches.band, width), overhead=matches.memory, byte_seconds=10e-9
        )

    def read_into(self, rows: range, cols: range, out: Array, workspace: Array) -> None:
        for band in self.matches.bands(rows):
            values = self.matches.read(band)[self.field][:: rows.step, as_slice(cols)]
            out[rows.index(band.start) :][: len(values)] = values

    def identity(self) -> str:
        return f"{self.origin}:{self.field}"
