"""Parts that hold an array of records, any stretch of which can be read back and checked."""

from dataclasses import dataclass

import numpy as np
import xxhash

from tilerank.buffers import Array, DType, Shape, as_bytes
from tilerank.storage.commit.parts import Corner, Part, Parts
from tilerank.units import ceil_div

STRETCH = 2**14
"""Records under one checksum."""


def record_dtype(indices: list[str], shape: Shape, score: DType) -> DType:
    index = np.dtype("<u4" if max(shape) < 2**32 else "<i8")
    return np.dtype([*((name, index) for name in indices), ("score", score)])


def part_of(records: Array) -> Part:
    """Its summary is the number of records, and their checksums."""
    stretches = (records[start : start + STRETCH] for start in range(0, len(records), STRETCH))
    checksums = (xxhash.xxh3_64_intdigest(as_bytes(stretch).data) for stretch in stretches)
    return Part(np.array([len(records), *checksums], "<u8").tobytes(), [as_bytes(records).data])


def unstored(count: int) -> Part:
    """In place of about that many records, which are too many."""
    return Part(np.array([count], "<u8").tobytes())


@dataclass(frozen=True)
class Stored:
    """One part's records."""

    parts: Parts
    corner: Corner
    summary: bytes
    dtype: DType

    @staticmethod
    def by_corner(parts: Parts, dtype: DType) -> dict[Corner, "Stored"]:
        found = zip(parts.checksums, parts, strict=True)
        return {corner: Stored(parts, corner, summary, dtype) for corner, summary in found}

    def __len__(self) -> int:
        return int.from_bytes(self.summary[:8], "little")

    def read(self, start: int, stop: int) -> Array:
        first, last = start // STRETCH, ceil_div(stop, STRETCH)
        records = np.empty(min(len(self), last * STRETCH) - first * STRETCH, self.dtype)
        checksums = np.frombuffer(self.summary, "<u8")[1:][first:last].tolist()
        size = STRETCH * self.dtype.itemsize
        if checksums:
            self.parts.read_into(self.corner, first * size, as_bytes(records), checksums, size)
        return records[start - first * STRETCH : stop - first * STRETCH]
