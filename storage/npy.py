"""NumPy's .npy files, read in place and written by offset."""

from tokenize import TokenError
from typing import BinaryIO

import numpy as np
from numpy.lib import format as npy

from tilerank.buffers import Array, DType, pieces
from tilerank.errors import FormatError
from tilerank.storage.paths import Place, file_size
from tilerank.storage.raw import RawLayout
from tilerank.storage.remote.url import Url
from tilerank.storage.source import Source, matrix_shape, numeric_dtype
from tilerank.storage.stamp import stamp

MAGIC = b"\x93NUMPY"


class NpySource(Source):
    def __init__(self, path: Place) -> None:
        self.name, self.key, self.paths = str(path), path, (path,)
        self.raw, self.ndim, self.column_major = self._header = _read_header(path)
        self.shape, self.profile = self.raw.shape, self.raw.profile
        self.dtype = numeric_dtype(self.raw.dtype)

    def read_into(self, rows: range, cols: range, out: Array, workspace: Array) -> None:
        self.raw.read_into(self.paths[0], rows, cols, out, workspace)

    def identity(self) -> str | None:
        if not self.paths[0].is_file() or _read_header(self.paths[0]) != self._header:
            raise self.changed()
        return stamp(self.paths[0])


def _read_header(path: Place) -> tuple[RawLayout, int, bool]:
    with path.open("rb") as file:
        try:
            version = npy.read_magic(file)
            if version not in ((1, 0), (2, 0), (3, 0)):
                raise ValueError(f"unknown version {version}")
            # Version 3 differs from 2 only in allowing UTF-8 field names.
            read = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
            shape, fortran_order, dtype = read(file)
            if min(shape, default=0) < 0:
                raise ValueError(f"shape {shape}")
        except (ValueError, TypeError, SyntaxError, TokenError) as error:
            raise FormatError(
                f"{path} has an invalid .npy header ({error}). Write it again with np.save."
            ) from None
        offset, size = file.tell(), file_size(file)
    numeric_dtype(dtype, f"The dtype of {path}")
    rows, cols = matrix_shape(shape, str(path))
    column_major = fortran_order and len(shape) == 2
    raw = RawLayout(
        (cols, rows) if column_major else (rows, cols), dtype, offset, isinstance(path, Url)
    )
    if size < raw.end:
        raise raw.truncated(path, size)
    return raw, len(shape), column_major


class NpyWriter:
    """Takes blocks in any order."""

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
