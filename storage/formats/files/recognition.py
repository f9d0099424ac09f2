"""Which format a file is in, by its content. Each format's library loads when it is needed."""

import re
from dataclasses import replace

from tilerank.decoding import wide_encoding
from tilerank.errors import ArgumentError, FormatError
from tilerank.storage.core.view import View
from tilerank.storage.formats.files import npy, npz, safetensors, vecs
from tilerank.storage.formats.files.binary import open_binary
from tilerank.storage.formats.files.stream import Stream
from tilerank.storage.formats.files.unsupported import refuse_known_format, unknown_binary
from tilerank.storage.formats.members import chosen
from tilerank.storage.formats.opened import Opened
from tilerank.storage.formats.reading import Reading
from tilerank.storage.formats.text.lines import is_binary
from tilerank.storage.fs.paths import Place

_HDF5 = b"\x89HDF\r\n\x1a\n"


def open_file(path: Place, reading: Reading) -> Opened:
    if reading.shape is not None:
        return open_binary(path, reading)
    stream = Stream(path)
    head = stream.head()
    if head.startswith(npz.MAGIC):
        members = npz.members(path)
        if any(name.endswith(".npy") for name in members):
            return npz.open_npz(path, members, reading.key)
        name = chosen(path, "a zip archive", dict.fromkeys(members, (2, 2)), reading.key)
        return _open_stream(npz.member_stream(path, name), replace(reading, key=None))
    if _is_hdf5(head):
        from tilerank.storage.formats.files.hdf5 import open_hdf5

        return open_hdf5(path, reading)
    if _is_parquet(head):
        from tilerank.storage.formats.files.parquet import open_parquet

        return open_parquet(path, reading)
    if safetensors.is_safetensors(head):
        return safetensors.open_safetensors(path, reading.key)
    if safetensors.is_index(head):
        return safetensors.open_index(path, reading.key)
    return _open_stream(stream, reading)


def _open_stream(stream: Stream, reading: Reading) -> Opened:
    """Open a file in one of the formats that can be read from front to back."""
    stream = stream.decompressed()
    if reading.key is not None:
        raise ArgumentError(
            f"{stream} holds one matrix, so it has no key {reading.key!r}. Omit it."
        )
    if (head := stream.head()).startswith(npy.MAGIC):
        return npy.open_npy(stream)
    if _is_hdf5(head) or _is_parquet(head) or safetensors.is_safetensors(head):
        raise FormatError(
            f"{stream} is read by offset, which compression forbids. Unpack it first."
        )
    if b"\0" in head[:4] and re.search(r"\.[fib]vecs(\.\w+)?$", str(stream), re.I):
        return vecs.open_vecs(stream)
    refuse_known_format(stream, head)
    if encoding := reading.encoding or wide_encoding(head):
        stream = Stream(stream.path, stream.member, stream.compression, encoding, stream.memory)
        head = stream.head()
    if is_binary(head):
        if vecs.seems_vecs(stream):
            return vecs.open_vecs(stream)
        raise unknown_binary(stream, head)
    if re.match(rb"(\xef\xbb\xbf)?\s*%%?MatrixMarket", head, re.I):
        from tilerank.storage.formats.files.market import open_market

        return open_market(stream, reading)
    from tilerank.storage.formats.text.source import TextSource

    return Opened(View.of(TextSource(stream, reading)), 2, "text")


def _is_hdf5(head: bytes) -> bool:
    return any(head.startswith(_HDF5, start) for start in (0, 512, 1024, 2048))


def _is_parquet(head: bytes) -> bool:
    """Whether the file is Parquet, and not a text table whose first column is called PAR1."""
    return head.startswith(b"PAR1") and bool(re.search(rb"[\0-\x08\x15]", head))
