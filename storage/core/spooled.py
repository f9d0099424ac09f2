"""A matrix that this process writes to a file of its own, a few rows at a time."""

import os
from typing import BinaryIO

import numpy as np
import xxhash

from tilerank.buffers import Array, DType, Shape
from tilerank.storage.core.source import ReadProfile, Source


class SpooledRows(Source):
    """Rows that are appended to a file, which may have no name for other processes to open."""

    in_memory = True

    def __init__(self, file: BinaryIO, shape: Shape, dtype: DType) -> None:
        self.file, self.shape, self.dtype, self.hasher = file, shape, dtype, xxhash.xxh3_128()
        self.name, self.key = "a scratch file", object()
        self.profile = ReadProfile(
            (1, 1), (1, max(1, shape[1])), overhead=2 * shape[1] * dtype.itemsize
        )

    def append(self, rows: Array) -> None:
        for row in rows:
            self.file.write(data := row.tobytes())
            self.hasher.update(data)
        self.file.flush()

    def identity(self) -> str:
        return self.hasher.hexdigest()

    def read_into(self, rows: range, cols: range, out: Array, workspace: Array) -> None:
        size, length = self.dtype.itemsize, cols[-1] + 1 - cols.start
        for row, place in zip(rows, out, strict=True):
            data = os.pread(
                self.file.fileno(), length * size, (row * self.shape[1] + cols.start) * size
            )
            place[...] = np.frombuffer(data, self.dtype)[:: cols.step]
