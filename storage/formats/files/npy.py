"""NumPy's .npy files, read in place and written by offset."""

import io
from tokenize import TokenError
from typing import BinaryIO

import numpy as np
from numpy.lib import format as npy

from tilerank.buffers import Array, DType, pieces
from tilerank.errors import FormatError
from tilerank.storage.core.raw import RawLayout
from tilerank.storage.core.source import flattened, matrix_shape, numeric_dtype
from tilerank.storage.formats.files.source import RawSource
from tilerank.storage.formats.files.stream import Stream
from tilerank.storage.formats.opened import Opened, oriented
from tilerank.storage.fs.stamp import stamp

MAGIC = b"\x93NUMPY"
_LARGEST_HEADER = 10_000
"""The limit on a header's bytes, which is NumPy's own."""


def open_npy(stream: Stream, flatten: bool) -> Opened:
    raw, shape, column_major = found = layout(stream, flatten)
    source = _InPlace(stream, found) if stream.is_plain else RawSource(stream, raw)
    return Opened(oriented(source, column_major, shape), min(2, len(shape)), "NumPy .npy")


class _InPlace(RawSource):
    """An uncompressed .npy file, which stays valid if it is rewritten with the same header."""

    def __init__(self, stream: Stream, found: tuple[RawLayout, tuple[int, ...], bool]) -> None:
        super().__init__(stream, found[0])
        self._last, self._stamp, self._layout = self._stamp, None, found

    def identity(self) -> str | None:
        if not self.paths[0].is_file():
            raise self.changed()
        found = stamp(self.paths[0])
        if (found is None or found != self._last) and layout(self.stream, True) != self._layout:
            raise self.changed()
        return found


def layout(stream: Stream, flatten: bool) -> tuple[RawLayout, tuple[int, ...], bool]:
    """Return the layout, the array's own shape, and whether the layout is of the transpose."""
    shape, fortran_order, dtype, offset = read_header(stream)
    numeric_dtype(dtype, f"The dtype of {stream}")
    column_major, flat = fortran_order and len(shape) > 1, flattened(shape, flatten)
    matrix_shape(flat, str(stream))
    return RawLayout.of(stream.path, flat, dtype, offset, column_major), shape, column_major


def read_header(stream: Stream) -> tuple[tuple[int, ...], bool, DType, int]:
    file = io.BytesIO(stream.head(_LARGEST_HEADER + 12))
    try:
        version = npy.read_magic(file)
        if version not in ((1, 0), (2, 0), (3, 0)):
            raise ValueError(f"unknown version {version}")
        # Version 3 differs from 2 only in allowing UTF-8 field names.
        read = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
        shape, fortran_order, dtype = read(file)
        if not all(0 <= length < 2**63 for length in shape):
            raise ValueError(f"shape {shape}")
    except (ValueError, TypeError, SyntaxError, TokenError, RecursionError, MemoryError) as error:
        raise FormatError(
            f"{stream} has an invalid .npy header, or one past the limit of {_LARGEST_HEADER:,} "
            f"bytes ({str(error)[:200]}). Write it again with np.save."
        ) from None
    return shape, fortran_order, dtype, file.tell()


class NpyWriter:
    """Writes a .npy file from blocks that come in any order."""

    def __init__(self, file: BinaryIO, shape: tuple[int, ...], dtype: DType) -> None:
        header = {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
        npy.write_array_header_1_0(file, header)
        self.file, self.raw = file, RawLayout(matrix_shape(shape, "shape"), dtype, file.tell())

    def write(self, top: int, left: int, block: Array) -> None:
        whole_rows = block.shape[1] == self.raw.shape[1]
        for down, across in pieces(block.shape):
            piece = np.ascontiguousarray(block[down, across])
            for row, run in enumerate([piece] if whole_rows else piece, top + down.start):
                skipped = row * self.raw.shape[1] + left + across.start
                self.file.seek(self.raw.offset + skipped * block.itemsize)
                self.file.write(run.data)
