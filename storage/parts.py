"""Scratch objects of any size, one for each task: a payload, and a small summary of it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import xxhash

from tilerank.buffers import Array, allocate
from tilerank.errors import DamagedError
from tilerank.storage.folder import Content, Folder
from tilerank.storage.journal import CHUNKS, leave_receipt, recorded_chunks
from tilerank.units import MiB

Corner = tuple[int, int]
"""Of a task's tile. It names the part."""

_HEAD = 24
"""The sizes of the payload and the summary, and the payload's checksum. The payload follows."""


@dataclass(frozen=True)
class Part:
    summary: bytes
    payload: Content = ()


@dataclass(frozen=True)
class PartJournal:
    folder: Folder

    def write(self, corner: Corner, part: Part) -> int:
        """Store a part, and only once it is durable, its receipt. Returns its checksum."""
        hasher = xxhash.xxh3_64()
        for piece in part.payload:
            hasher.update(piece)
        sizes = sum(map(len, part.payload)), len(part.summary)
        head = np.array([*sizes, hasher.intdigest()], "<u8").tobytes()
        (self.folder / CHUNKS).put([(_key(corner), [head, *part.payload, part.summary])])
        checksum = xxhash.xxh3_64_intdigest(head + part.summary)
        leave_receipt(self.folder, [(*corner, checksum)])
        return checksum

    def recover(self) -> dict[Corner, int]:
        """The parts that an earlier run finished. Each is read back: a receipt is no proof."""
        buffer, found = allocate(MiB), {}
        for corner, (checksum, *_) in recorded_chunks(self.folder).items():
            try:
                size, wanted, _ = self._summary(corner, checksum)
            except DamagedError:
                continue
            hasher = xxhash.xxh3_64()
            for start in range(0, size, len(buffer)):
                hasher.update(self._read(corner, _HEAD + start, buffer[: size - start]).data)
            if hasher.intdigest() == wanted:
                found[corner] = checksum
        return found

    def summary(self, corner: Corner, checksum: int) -> bytes:
        return self._summary(corner, checksum)[2]

    def read_into(self, corner: Corner, start: int, buffer: Array, checksum: int) -> None:
        """A stretch of the payload, whose checksum the caller took from the summary."""
        if xxhash.xxh3_64_intdigest(self._read(corner, _HEAD + start, buffer).data) != checksum:
            raise self._damaged(corner)

    def _summary(self, corner: Corner, checksum: int) -> tuple[int, int, bytes]:
        head = np.zeros(_HEAD, np.uint8)
        total = (self.folder / CHUNKS).get_into(_key(corner), [head])
        size, length, payload_checksum = head.view("<u8").tolist()
        if total == _HEAD + size + length:
            summary = self._read(corner, _HEAD + size, np.empty(length, np.uint8)).tobytes()
            if xxhash.xxh3_64_intdigest(head.tobytes() + summary) == checksum:
                return size, payload_checksum, summary
        raise self._damaged(corner)

    def _read(self, corner: Corner, start: int, buffer: Array) -> Array:
        total = (self.folder / CHUNKS).get_into(_key(corner), [buffer], start)
        if (total or 0) < start + len(buffer):
            raise self._damaged(corner)
        return buffer

    def _damaged(self, corner: Corner) -> DamagedError:
        return DamagedError(
            f"The scratch file {self.folder / CHUNKS}/{_key(corner)} is missing or is not what "
            "was written. Run the same command again: it resumes, and makes that file anew."
        )


@dataclass(frozen=True)
class Parts:
    """All the parts of a finished stage."""

    journal: PartJournal
    checksums: Mapping[Corner, int]

    def __iter__(self) -> Iterator[bytes]:
        return (self.journal.summary(*part) for part in self.checksums.items())


def _key(corner: Corner) -> str:
    return f"{corner[0]}-{corner[1]}"
