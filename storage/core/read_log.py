"""What tasks have read of local files, so that a job resumes only if that is still there.

A file's times do not show every change: a write to a mapped page that is dirty already sets none.
So each task leaves a hash of every window that it has read, and a rerun reads those windows again.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable
from math import prod

import numpy as np
import xxhash

from tilerank.buffers import Array, as_bytes, pieces
from tilerank.storage.core.source import Source
from tilerank.storage.core.view import View, Window, cover, load
from tilerank.storage.fs.folder import Folder

READS = "reads"
ENTRY = np.dtype(
    [("source", "<u8"), *((f"span{k}", "<i8") for k in range(6)), ("dtype", "S4"), ("hash", "<u8")]
)
"""The source's number, the start, stop and step of the rows and columns, and what they held."""
_PIECE = 2**18


class LoggedSource(Source):
    """A source that logs a hash of every window that one task reads, under `number`."""

    def __init__(self, source: Source, number: int, log: list[bytes]) -> None:
        self.source, self.number, self.log = source, number, log
        self.shape, self.dtype, self.profile = source.shape, source.dtype, source.profile
        self.name, self.key, self.paths = source.name, source, source.paths

    def read_into(self, rows: range, cols: range, out: Array, workspace: Array) -> None:
        self.source.read_into(rows, cols, out, workspace)
        self.record(rows, cols, out)

    def record(self, rows: range, cols: range, values: Array) -> None:
        found = _hash(values[piece] for piece in _pieces(View(self.source, rows, cols)))
        spans = [number for span in (rows, cols) for number in (span.start, span.stop, span.step)]
        self.log.append(np.array((self.number, *spans, values.dtype.str, found), ENTRY).tobytes())

    def identity(self) -> str | None:
        return self.source.identity()


def source_number(identity: str) -> int:
    return xxhash.xxh3_64_intdigest(ascii(identity).encode())


def write_log(folder: Folder, log: list[bytes]) -> None:
    data = zlib.compress(b"".join(log), 1)  # Its checksum shows damage.
    folder.put([(f"{READS}/{xxhash.xxh3_128_hexdigest(data)}", [data])])


def logged_reads(folders: Iterable[Folder]) -> Array | None:
    """Each distinct read once, in the order of the rows, or None if a log is damaged."""
    found = [np.empty(0, ENTRY)]
    for logs in (folder / READS for folder in folders):
        for name in logs.names():
            try:
                found.append(np.frombuffer(zlib.decompress(logs.get(name) or b""), ENTRY))
            except (zlib.error, ValueError):
                return None
            if len(found) > 64:
                found = [np.unique(np.concatenate(found))]
    return np.unique(np.concatenate(found))


def is_unchanged(source: Source, entries: Array, tick: Callable[[float], None]) -> bool:
    """Read the logged windows again, and tell whether all of them still have their hashes."""
    for _, *spans, dtype, wanted in entries.tolist():
        window = View(source, range(*spans[:3]), range(*spans[3:]))
        blocks = (load(window[piece], np.dtype(dtype.decode())) for piece in _pieces(window))
        if _hash(blocks) != wanted:
            return False
        tick(1 / len(entries))
    return True


def checking_memory(source: Source) -> int:
    return source.profile.memory + 8 * max(_PIECE, prod(source.profile.grain))


def _pieces(window: Window) -> list[tuple[slice, slice]]:
    """Cut a window into the pieces that are hashed, so that checking it takes little memory."""
    return cover(window, max(_PIECE, prod(window.base.profile.grain)))


def _hash(blocks: Iterable[Array]) -> int:
    hasher = xxhash.xxh3_64()
    for block in blocks:
        for part in [(slice(None),)] if block.flags.c_contiguous else pieces(block.shape):
            hasher.update(as_bytes(np.ascontiguousarray(block[part])).data)
    return hasher.intdigest()
