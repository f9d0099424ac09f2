"""A file whose rows have no fixed size. After one scan, each segment of them is parsed alone."""

from abc import abstractmethod
from array import array
from collections.abc import Callable, Iterator

import xxhash

from tilerank.buffers import Array
from tilerank.storage.core.grid import as_slice
from tilerank.storage.core.source import ReadProfile
from tilerank.storage.core.stacked import spread
from tilerank.storage.formats.files.source import FileSource
from tilerank.storage.formats.files.stream import Stream
from tilerank.storage.formats.reading import Reading

Advance = Callable[[float], None]


class Scanned(FileSource):
    """A file that has been scanned for its segments.

    Segment k is `sizes[k]` bytes at `offsets[k]`, and has the rows from `tops[k]` on.
    """

    read_once = is_hashed = True

    def __init__(self, stream: Stream, reading: Reading) -> None:
        super().__init__(stream.path, str(stream))
        self.stream, self.sequential, hasher = stream, not stream.is_plain, xxhash.xxh3_128()
        self.offsets, self.sizes, self.tops = array("q"), array("q"), array("q", [0])
        with reading.meter(f"scan {stream.path.name}", stream.stored_size(), 0, "B") as advance:
            for offset, data, rows in self.scan(advance):
                hasher.update(data)
                self.offsets.append(offset)
                self.sizes.append(len(data))
                self.tops.append(self.tops[-1] + rows)
        self.details = type(self).__name__, stream, hasher.hexdigest()

    @abstractmethod
    def scan(self, advance: Advance) -> Iterator[tuple[int, bytes, int]]:
        """Yield each segment's offset, bytes and number of rows."""

    def reading_memory(self, copies: int) -> int:
        """Return the memory of a read whose parser holds `copies` times a segment's size."""
        return copies * max(self.sizes, default=0) + self.stream.overhead

    def segment(self, number: int) -> bytes:
        self.identity()
        data = self.stream.read(self.offsets[number], self.sizes[number])
        if len(data) < self.sizes[number]:
            raise self.changed()
        return data


class ScannedRows(Scanned):
    def describe(self, copies: int, byte_seconds: float) -> None:
        held = self.reading_memory(copies)
        grain = max(1, self.shape[0] // max(1, len(self.sizes))), max(1, self.shape[1])
        self.profile = ReadProfile(grain, grain, 0, held, held // 2, byte_seconds=byte_seconds)

    @abstractmethod
    def fill(self, number: int, rows: slice, cols: slice, out: Array) -> None:
        """Fill `out` with those rows of a segment."""

    def read_into(self, rows: range, cols: range, out: Array, workspace: Array) -> None:
        for number, inside, place in spread(rows, self.tops):
            self.fill(number, inside, as_slice(cols), out[place])
