"""Parts that hold an array of records, any range of which can be read back and checked."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import xxhash

from tilerank.buffers import Array, DType, as_bytes
from tilerank.storage.commit.parts import Corner, Part, Parts
from tilerank.storage.core.grid import as_slice, cut
from tilerank.units import ceil_div

STRETCH = 2**14
"""The default number of records under one checksum."""


def part_of(records: Array, stretch: int = 0, keys: Sequence[int] = ()) -> Part:
    """Return a part of records, whose summary has their count, their checksums and `keys`."""
    stretches = (records[as_slice(span)] for span in cut(range(len(records)), stretch or STRETCH))
    checksums = (xxhash.xxh3_64_intdigest(as_bytes(each).data) for each in stretches)
    summary = np.array([len(records), *checksums, *keys], "<u8")
    return Part(summary.tobytes(), [as_bytes(records).data])


def unstored(count: int) -> Part:
    """Return a part that holds only a count, in place of records that are too many to store."""
    return Part(np.array([count], "<u8").tobytes())


@dataclass(frozen=True)
class Stored:
    """One part's records."""

    parts: Parts
    corner: Corner
    summary: bytes
    dtype: DType
    stretch: int = 0

    @staticmethod
    def by_corner(parts: Parts, dtype: DType) -> dict[Corner, "Stored"]:
        found = zip(parts.checksums, parts, strict=True)
        return {corner: Stored(parts, corner, summary, dtype) for corner, summary in found}

    def __len__(self) -> int:
        return int.from_bytes(self.summary[:8], "little")

    def read(self, start: int, stop: int) -> Array:
        stretch = self.stretch or STRETCH
        first, last = start // stretch, ceil_div(stop, stretch)
        records = np.empty(min(len(self), last * stretch) - first * stretch, self.dtype)
        checksums = np.frombuffer(self.summary, "<u8")[1:][first:last].tolist()
        size = stretch * self.dtype.itemsize
        if checksums:
            self.parts.read_into(self.corner, first * size, as_bytes(records), checksums, size)
        return records[start - first * stretch : stop - first * stretch]
