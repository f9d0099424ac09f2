"""Scratch objects of any size, one for each task: a payload, and a small summary of it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import repeat

import numpy as np
import xxhash

from tilerank.buffers import Array, allocate
from tilerank.errors import DamagedError
from tilerank.storage.commit.journal import CHUNKS, leave_receipt
from tilerank.storage.fs.folder import Content, Folder
from tilerank.storage.stores.manifest import tagged
from tilerank.storage.stores.native import Receipt
from tilerank.units import MiB

Corner = tuple[int, int]
"""The corner of a task's tile, which names its part."""
Sizes = int | Sequence[int]
"""One size in bytes for all checksummed ranges, or one for each."""

_HEAD = 24
"""The sizes of the payload and the summary, and the payload's checksum. The payload follows."""


@dataclass(frozen=True)
class Part:
    summary: bytes
    payload: Content = ()


@dataclass(frozen=True)
class PartJournal:
    folder: Folder

    def write(self, corner: Corner, part: Part) -> Receipt:
        """Store a part, and write its receipt once it is durable."""
        hasher = xxhash.xxh3_64()
        for piece in part.payload:
            hasher.update(piece)
        sizes = sum(map(len, part.payload)), len(part.summary)
        head = np.array([*sizes, hasher.intdigest()], "<u8").tobytes()
        checksum = xxhash.xxh3_64_intdigest(head + part.summary)
        (self.folder / CHUNKS).put([(_key(corner, checksum), [head, *part.payload, part.summary])])
        return leave_receipt(self.folder, [(*corner, checksum)])

    def intact(self, recorded: Receipt) -> Receipt:
        """Return those of an earlier run's recorded parts that still match their checksums."""
        buffer, found = allocate(MiB), []
        for i, j, checksum in recorded:
            key, hasher = _key((i, j), checksum), xxhash.xxh3_64()
            try:
                size, wanted, _ = self.summary(key, checksum)
            except DamagedError:
                continue
            for start in range(0, size, len(buffer)):
                hasher.update(self._read(key, _HEAD + start, buffer[: size - start]).data)
            if hasher.intdigest() == wanted:
                found.append((i, j, checksum))
        return found

    def read_into(
        self, key: str, start: int, buffer: Array, checksums: Sequence[int], sizes: Sizes
    ) -> None:
        rest = self._read(key, _HEAD + start, buffer).data
        for checksum, size in zip(
            checksums, repeat(sizes) if isinstance(sizes, int) else sizes, strict=False
        ):
            if xxhash.xxh3_64_intdigest(rest[:size]) != checksum:
                raise self._damaged(key)
            rest = rest[size:]

    def summary(self, key: str, checksum: int) -> tuple[int, int, bytes]:
        """The payload's size and checksum, and the summary."""
        head = np.zeros(_HEAD, np.uint8)
        total = (self.folder / CHUNKS).get_into(key, [head])
        size, length, payload_checksum = head.view("<u8").tolist()
        if total == _HEAD + size + length:
            summary = self._read(key, _HEAD + size, np.empty(length, np.uint8)).tobytes()
            if xxhash.xxh3_64_intdigest(head.tobytes() + summary) == checksum:
                return size, payload_checksum, summary
        raise self._damaged(key)

    def _read(self, key: str, start: int, buffer: Array) -> Array:
        total = (self.folder / CHUNKS).get_into(key, [buffer], start)
        if (total or 0) < start + len(buffer):
            raise self._damaged(key)
        return buffer

    def _damaged(self, key: str) -> DamagedError:
        return DamagedError(
            f"The scratch file {self.folder / CHUNKS}/{key} is missing or is not what was written. "
            "Run the same command again: it resumes, and makes that file anew."
        )


@dataclass(frozen=True)
class Parts:
    """All the parts of a finished stage."""

    journal: PartJournal
    checksums: Mapping[Corner, int]

    def __iter__(self) -> Iterator[bytes]:
        parts = self.checksums.items()
        return (self.journal.summary(_key(*part), part[1])[2] for part in parts)

    def read_into(
        self, corner: Corner, start: int, buffer: Array, checksums: Sequence[int], sizes: Sizes
    ) -> None:
        """Read consecutive ranges of a payload, and check each against its checksum."""
        key = _key(corner, self.checksums[corner])
        self.journal.read_into(key, start, buffer, checksums, sizes)


def _key(corner: Corner, checksum: int) -> str:
    return tagged(f"{corner[0]}-{corner[1]}", checksum)
