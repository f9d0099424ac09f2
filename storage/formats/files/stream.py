"""A file's bytes, through any archive, compression and text encoding."""

from __future__ import annotations

import codecs
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from tilerank.buffers import Array
from tilerank.caching import cached_property
from tilerank.errors import DamagedError, FormatError, TilerankError
from tilerank.storage.formats.files.cursor import Cursor
from tilerank.storage.formats.spool import shown
from tilerank.storage.fs.failures import storage_errors
from tilerank.storage.fs.handles import file_size, read_at
from tilerank.storage.fs.paths import Place
from tilerank.storage.fs.remote.url import Url
from tilerank.units import KiB, MiB

PIECE = 512 * KiB
_REQUEST = 4 * MiB
_SIGNATURES = {
    "gzip": (b"\x1f\x8b",),
    "bz2": tuple(b"BZh%d%s" % (n, mark) for n in range(1, 10) for mark in (b"1AY", b"\x17rE")),
    "xz": (b"\xfd7zXZ\0",),
    "zstd": (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18"),
}


@dataclass(frozen=True)
class Stream:
    path: Place
    member: str | None = None
    """The name of the file within a zip archive."""
    compression: str | None = None
    encoding: str | None = None
    """The text encoding, if the bytes must be converted to UTF-8."""
    memory: int = 0
    """The bytes of memory that unpacking the stream needs."""
    start: int = field(default=0, repr=False)
    """Where the compressed bytes begin in the file."""

    def __str__(self) -> str:
        return shown(self.path) + (f"/{self.member}" if self.member else "")

    @property
    def is_plain(self) -> bool:
        return not (self.member or self.compression or self.encoding)

    @property
    def overhead(self) -> int:
        """The bytes of memory that a read holds for the decompressor and its pieces."""
        return 0 if self.is_plain else self.memory + 6 * PIECE

    def decompressed(self) -> Stream:
        """Return a stream that undoes the compression, if the first bytes show one."""
        head = self.head()
        for name, signatures in _SIGNATURES.items():
            if head.startswith(signatures):
                memory = self.memory + _window_size(name, head) + 2 * _REQUEST
                return Stream(self.path, self.member, name, None, memory)
        return self

    def head(self, size: int = 4096) -> bytes:
        found = b""
        for piece in self.pieces(size=size):
            if len(found := found + piece) >= size:
                break
        return found[:size]

    def stored_size(self) -> int:
        with storage_errors(f"read {self}"), self.path.open("rb") as file:
            return file_size(file)

    def pieces(
        self, advance: Callable[[float], None] | None = None, size: int | None = None
    ) -> Iterator[bytes]:
        """Yield the content from the start, and tell `advance` how many stored bytes were read."""
        is_head, size = size is not None, size or PIECE
        with self.damage(), buffered(self.path, size if is_head else _REQUEST) as stored:
            stored.seek(self.start)
            file: Any = zipfile.ZipFile(stored).open(self.member) if self.member else stored  # noqa: SIM115
            pieces, done = _decompressed(file, self.compression, size), 0
            for piece in self._transcoded(pieces) if self.encoding else pieces:
                if advance:
                    advance(-done + (done := stored.tell()))
                yield piece

    def read_into(self, buffer: Array, offset: int) -> int:
        """Fill a byte buffer from an offset. Returns fewer bytes only at the end of the stream."""
        if self.is_plain:
            with storage_errors(f"read {self}"), self.path.open("rb", buffering=0) as file:
                return read_at(file, buffer, offset)

        def take(position: int, piece: bytes) -> None:
            buffer[position - offset :][: len(piece)] = np.frombuffer(piece, np.uint8)

        return max(0, self._cursor.visit(offset, offset + len(buffer), take) - offset)

    def read(self, offset: int, size: int) -> bytes:
        """Return `size` bytes from an offset, or fewer at the end of the stream."""
        data = np.empty(size, np.uint8)
        return data[: self.read_into(data, offset)].tobytes()

    @cached_property
    def _cursor(self) -> Cursor:
        return Cursor(partial(_from_the_start, Stream(**vars(self))))

    @contextmanager
    def damage(self) -> Iterator[None]:
        with storage_errors(f"read {self}"):
            try:
                yield
            except (OSError, EOFError, zlib.error, lzma.LZMAError, *_ZIP_ERRORS) as error:
                if isinstance(error, TilerankError) or getattr(error, "errno", None):
                    raise
                raise DamagedError(
                    f"{self} is cut short or damaged: {str(error).rstrip('.') or 'it ends early'}. "
                    "Copy or write it again."
                ) from None

    def _transcoded(self, pieces: Iterator[bytes]) -> Iterator[bytes]:
        try:
            for text in codecs.iterdecode(pieces, self.encoding or ""):
                yield text.encode()
        except UnicodeError as error:
            raise FormatError(
                f"{self} is not {self.encoding} throughout ({getattr(error, 'reason', error)}). "
                "Name its encoding with encoding= (--encoding), or save it as UTF-8."
            ) from None


_ZIP_ERRORS = zipfile.BadZipFile, NotImplementedError, RuntimeError, ValueError, OverflowError


def buffered(path: Place, request: int = 64 * KiB) -> Any:
    """Open a file with a buffer, for libraries that read in small steps."""
    file: Any = path.open("rb")
    return io.BufferedReader(file, request) if isinstance(path, Url) else file


def _from_the_start(stream: Stream, mark: int) -> Iterator[bytes]:
    """Yield each piece one step late, so that the checksum is tested before the last is used."""
    held = b""
    for piece in stream.pieces():
        yield held
        held = piece
    yield held


def _decompressed(file: Any, compression: str | None, size: int) -> Iterator[bytes]:
    """Yield unpacked pieces. `bz2.open` and `lzma.open` would ignore a damaged second stream."""
    if compression == "xz":
        return _xz(file, size)
    if compression == "zlib":
        return _zlib(file, size)
    if compression == "gzip":
        file = gzip.GzipFile(fileobj=file)
    elif compression:
        import pyarrow

        file = pyarrow.CompressedInputStream(_KeptOpen(file), compression)
    return iter(partial(file.read, size), b"")


class _KeptOpen(io.RawIOBase):
    """A wrapper that keeps a file open, since Arrow closes what it is given."""

    def __init__(self, file: Any) -> None:
        self.read = file.read  # type: ignore[method-assign]

    def readable(self) -> bool:
        return True


def _zlib(file: Any, size: int) -> Iterator[bytes]:
    decompressor = zlib.decompressobj()
    while not decompressor.eof:
        data = decompressor.unconsumed_tail or file.read(64 * KiB)
        if not ((piece := decompressor.decompress(data, size)) or data):
            raise EOFError
        yield piece


def _xz(file: Any, size: int) -> Iterator[bytes]:
    data = b""
    while data or (data := file.read(64 * KiB)):
        if not (data := data.lstrip(b"\0")):  # Streams may be padded.
            continue
        decompressor = lzma.LZMADecompressor()
        while not decompressor.eof:
            if decompressor.needs_input and not (data := data or file.read(64 * KiB)):
                raise EOFError
            yield decompressor.decompress(data, size)
            data = b""
        data = decompressor.unused_data


def _window_size(compression: str, head: bytes) -> int:
    """How much of its output a decompressor keeps, by the first header."""
    if compression == "xz" and 0 <= (at := head.find(b"\x21\x01", 14, 48)) < len(head) - 2:
        return (2 + head[at + 2] % 2) << min(head[at + 2] // 2 + 11, 30)
    if compression == "zstd" and head[0] == 0x28 and len(head) > 13:
        if not head[4] & 0x20:
            return (8 + head[5] % 8) << min(head[5] // 8 + 7, 24)
        length = int.from_bytes(head[5 : 5 + 2 ** (head[4] >> 6)], "little")  # It is one window.
        return min(length, 128 * MiB)
    return {"gzip": 0, "bz2": 4 * MiB}.get(compression, 64 * MiB)
