"""Which format a file is in, by its content. Each format's library loads when it is needed."""

import re
from dataclasses import replace

from tilerank.decoding import wide_encoding
from tilerank.errors import ArgumentError, FormatError
from tilerank.storage.core.view import View
from tilerank.storage.formats.files import matlab, npy, npz, plink, safetensors, vecs, word2vec
from tilerank.storage.formats.files.binary import open_binary
from tilerank.storage.formats.files.stream import Stream
from tilerank.storage.formats.files.unsupported import refuse_known_format, unknown_binary
from tilerank.storage.formats.members import UNKNOWN_SHAPE, chosen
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
    if head.startswith(npy.MAGIC) and reading.key is None:  # There may be thousands of these.
        return npy.open_npy(stream, reading.flatten)
    if head.startswith(npz.MAGIC):
        members = npz.members(path)
        if any(name.endswith(".npy") for name in members):
            return npz.open_npz(path, members, reading)
        name = chosen(path, "a zip archive", dict.fromkeys(members, UNKNOWN_SHAPE), reading.key)
        return _open_stream(npz.member_stream(path, name), replace(reading, key=None))
    if _is_hdf5(head):
        from tilerank.storage.formats.files.hdf5 import open_hdf5

        return open_hdf5(path, reading)
    if _is_parquet(head):
        from tilerank.storage.formats.files import column_sources, parquet

        return column_sources.open_columns(parquet.Parquet(path), reading)
    if _is_arrow(head):
        from tilerank.storage.formats.files import arrow, column_sources

        return column_sources.open_columns(arrow.arrow_file(path), reading)
    if safetensors.is_safetensors(head):
        return safetensors.open_safetensors(path, reading)
    if safetensors.is_index(head):
        return safetensors.open_index(path, reading)
    if matlab.is_matlab(head):
        return matlab.open_matlab(stream, reading)
    if head.startswith(plink.MAGIC):
        return plink.open_bed(path)
    return _open_stream(stream, reading)


def _open_stream(stream: Stream, reading: Reading) -> Opened:
    """Open a file in one of the formats that can be read from front to back."""
    stream = stream.decompressed()
    if reading.key is not None:
        raise ArgumentError(
            f"{stream} holds one matrix, so it has no key {reading.key!r}. Omit it."
        )
    if (head := stream.head()).startswith(npy.MAGIC):
        return npy.open_npy(stream, reading.flatten)
    in_place = _is_hdf5, _is_parquet, _is_arrow, safetensors.is_safetensors, matlab.is_matlab
    if any(test(head) for test in in_place) or head.startswith(plink.MAGIC):
        raise FormatError(
            f"{stream} is read by offset, which compression forbids. Unpack it first."
        )
    if b"\0" in head[:4] and re.search(r"\.[fib]vecs(\.\w+)?$", str(stream), re.I):
        return vecs.open_vecs(stream)
    if word2vec.is_word2vec(head):
        return Opened(View.of(word2vec.Word2Vec(stream, reading)), 2, "word2vec, binary")
    refuse_known_format(stream, head)
    if encoding := reading.encoding or wide_encoding(head):
        stream = replace(stream, encoding=encoding)
        head = stream.head()
    if is_binary(head):
        if vecs.seems_vecs(stream):
            return vecs.open_vecs(stream)
        raise unknown_binary(stream, head)
    from tilerank.storage.formats.text.recognition import open_text

    return open_text(stream, head, reading)


def _is_arrow(head: bytes) -> bool:
    return bool(re.match(rb"(?s)ARROW1\0|FEA1\0|\xff{4}...\0[\x04\x08\x0c\x10\x14]\0\0\0", head))


def _is_hdf5(head: bytes) -> bool:
    return any(head.startswith(_HDF5, start) for start in (0, 512, 1024, 2048))


def _is_parquet(head: bytes) -> bool:
    """Whether the file is Parquet, and not a text table whose first column is called PAR1."""
    return head.startswith(b"PAR1") and bool(re.search(rb"[\0-\x08\x15]", head))
