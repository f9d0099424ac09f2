"""Chunks of the stores that tilerank writes: encoding them, and reading them verified."""

from collections.abc import Iterable, Iterator
from typing import Any

import google_crc32c
import numpy as np
import xxhash

from tilerank.buffers import Array, allocate, as_bytes, carve, copy_into
from tilerank.storage.core.chunked import ChunkedSource
from tilerank.storage.core.grid import as_slice, overlaps
from tilerank.storage.core.source import ReadProfile
from tilerank.storage.fs.folder import Content, Folder
from tilerank.storage.fs.paths import Place
from tilerank.storage.fs.remote.url import Url
from tilerank.storage.stores import codecs
from tilerank.storage.stores.labels import AXES, read_labels
from tilerank.storage.stores.manifest import CRC_BYTES, Layout, Manifest, damaged, tagged
from tilerank.units import MiB

Block = tuple[int, int, Array]
"""The first row, the first column and the values of a part of a matrix."""

Receipt = list[tuple[int, int, int]]
"""The grid position and checksum of each chunk that was written."""


def write_chunks(folder: Folder, layout: Layout, blocks: Iterable[Block]) -> Receipt:
    """Durably store blocks that consist of whole chunks."""
    receipt: Receipt = []
    buffer = allocate(layout.chunk_bytes)
    chunk = carve(buffer, layout.chunks, layout.stored_dtype)

    def encoded() -> Iterator[tuple[str, Content]]:
        for top, left, block in blocks:
            height, width = block.shape
            for i, rows, down in overlaps(range(top, top + height), layout.chunks[0]):
                for j, cols, across in overlaps(range(left, left + width), layout.chunks[1]):
                    assert rows.start == cols.start == 0, "a tile must begin at a chunk's corner"
                    if (len(rows), len(cols)) != layout.chunks:
                        chunk.fill(0)
                    copy_into(chunk[as_slice(rows), as_slice(cols)], block[down, across])
                    data: Any = codecs.encoded(layout.codec, chunk) if layout.codec else buffer
                    crc = google_crc32c.value(data).to_bytes(CRC_BYTES, "little")
                    receipt.append((i, j, checksum := _checksum(view := memoryview(data), crc)))
                    yield tagged(layout.key(i, j), checksum), [view, crc]

    folder.put(encoded())
    return receipt


def read_chunk(
    folder: Folder, layout: Layout, i: int, j: int, buffer: Array, tag: int | None = None
) -> int | str:
    """Read a chunk's values into a byte buffer. Returns its checksum, or why it has none.

    `tag` is the checksum of one that may not have been published yet.
    """
    key, crc = layout.key(i, j), np.empty(CRC_BYTES, np.uint8)
    if layout.codec:
        data = None if tag is None else folder.get(tagged(key, tag))
        return _unpacked(layout.codec, data or folder.get(key), buffer)
    size = None if tag is None else folder.get_into(tagged(key, tag), [buffer, crc])
    if size is None:
        size = folder.get_into(key, [buffer, crc])
    if size is None:
        return "is missing"
    if size != layout.chunk_bytes + CRC_BYTES:
        return f"has {size:,} bytes instead of {layout.chunk_bytes + CRC_BYTES:,}"
    return _checksum(buffer.data, crc.data)


def _unpacked(codec: str, data: bytes | None, buffer: Array) -> int | str:
    if data is None:
        return "is missing"
    packed, crc = np.frombuffer(data, np.uint8)[:-CRC_BYTES], data[-CRC_BYTES:]
    if not len(packed) or google_crc32c.value(packed) != int.from_bytes(crc, "little"):
        return "does not match its checksum"
    try:
        codecs.decode(codec, packed, buffer)
    except (ValueError, RuntimeError, OSError):
        return "cannot be decoded"
    return _checksum(packed.data, crc)


def _checksum(values: memoryview, crc: bytes | memoryview) -> int:
    # XXH3 is three times as fast as the CRC, which is there for other Zarr readers.
    hasher = xxhash.xxh3_64()
    hasher.update(values)
    hasher.update(crc)
    return hasher.intdigest()


def native_profile(layout: Layout, name: str) -> ReadProfile:
    chunks, unit = layout.chunks, f"a chunk of {name}"
    if layout.codec:  # Its bytes, and what the codec copies.
        held = 2 * layout.chunk_bytes + MiB
        return ReadProfile(chunks, chunks, layout.chunk_bytes, held, held, 40e-6, 2e-9, unit=unit)
    return ReadProfile(
        chunks, chunks, layout.chunk_bytes, byte_seconds=0.17e-9, copy_seconds=0.08e-9, unit=unit
    )


class NativeSource(ChunkedSource):
    def __init__(
        self,
        folder: Folder,
        manifest: Manifest,
        paths: tuple[Place, ...] = (),
        published: bool = True,
    ) -> None:
        self.folder, self.manifest, self.paths = folder, manifest, paths
        self.published = published
        layout = manifest.layout
        self.shape, self.dtype, self.chunks = layout.shape, layout.dtype, layout.chunks
        self.name, self.key = str(folder), (str(folder), manifest.digest)
        self.profile = native_profile(layout, self.name)

    def identity(self) -> str:
        current = Manifest.read(self.folder)
        if current is None or current.digest != self.manifest.digest:
            raise self.changed()
        return current.digest

    def lacking(self) -> list[str]:
        """List the chunks that are absent or of the wrong size, without reading any."""
        layout = self.manifest.layout
        keys = (layout.key(i, j) for i, j in np.ndindex(layout.grid))

        def is_whole(size: int | None) -> bool:
            return bool(size) if layout.codec else size == layout.chunk_bytes + CRC_BYTES

        if isinstance(self.folder, Url) and (listed := self.folder.entries()):
            return [key for key in keys if key not in listed or not is_whole(listed[key].size)]
        return [key for key in keys if not is_whole(self.folder.get_into(key, []))]

    def labels(self, axis: int) -> Iterator[str] | None:
        pages = self.manifest.labels
        return read_labels(self.folder, pages, AXES[axis]) if AXES[axis] in pages else None

    def problem(self, i: int, j: int, buffer: Array) -> str | None:
        """Read a chunk into a byte buffer, and say what is wrong with it."""
        layout, wanted = self.manifest.layout, int(self.manifest.checksums[i, j])
        found = read_chunk(self.folder, layout, i, j, buffer, None if self.published else wanted)
        if found == wanted:
            return None
        reason = found if isinstance(found, str) else "does not match its checksum"
        return f"chunk {layout.key(i, j)} {reason}"

    def _chunk(self, i: int, j: int, workspace: Array) -> Array:
        chunk = carve(workspace, self.chunks, self.manifest.layout.stored_dtype)
        if problem := self.problem(i, j, as_bytes(chunk)):
            if self.paths:
                self.identity()  # A store that was replaced is not a damaged one.
            raise damaged(self.name, problem)
        return chunk

    def fill(self, i: int, j: int, rows: range, cols: range, out: Array, workspace: Array) -> None:
        whole = out.shape == self.chunks and out.flags.c_contiguous
        if whole and out.dtype == self.manifest.layout.stored_dtype:
            self._chunk(i, j, as_bytes(out))  # Straight from the file into the panel.
        else:
            copy_into(out, self._chunk(i, j, workspace)[as_slice(rows), as_slice(cols)])
