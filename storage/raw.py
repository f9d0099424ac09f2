"""Uncompressed row-major values in a file, read by offset: mapped pages would count as memory."""

import os
from dataclasses import dataclass
from pathlib import Path

from tilerank.buffers import Array, DType, Shape, as_bytes, carve, copy_into, pieces
from tilerank.errors import DamagedError, storage_errors
from tilerank.storage.grid import as_slice
from tilerank.storage.posix import read_at
from tilerank.storage.source import ReadProfile
from tilerank.units import KiB, MiB

_WORKSPACE = MiB
_SHORT_ROW = 16 * KiB
"""Reading this much takes about as long as asking for it, so shorter rows are read whole."""


@dataclass(frozen=True)
class RawLayout:
    shape: Shape
    dtype: DType
    offset: int = 0

    @property
    def row_bytes(self) -> int:
        return self.shape[1] * self.dtype.itemsize

    @property
    def end(self) -> int:
        return self.offset + self.shape[0] * self.row_bytes

    @property
    def profile(self) -> ReadProfile:
        width = max(1, self.shape[1])
        if self.row_bytes <= _SHORT_ROW:
            request = (_WORKSPACE // max(1, self.row_bytes), width)
            return ReadProfile((1, width), request, _WORKSPACE)
        return ReadProfile((1, 1), (1, width), _WORKSPACE, request_seconds=4e-6)

    def read_into(self, path: Path, rows: range, cols: range, out: Array, workspace: Array) -> None:
        with storage_errors(f"read {path}"), path.open("rb", buffering=0) as file:

            def fetch(row: int, col: int, into: Array) -> Array:
                start = self.offset + row * self.row_bytes + col * self.dtype.itemsize
                if read_at(file.fileno(), as_bytes(into), start) < into.nbytes:
                    raise self.truncated(path, os.fstat(file.fileno()).st_size)
                return into

            direct = out.dtype == self.dtype and cols.step == 1 and out[0].flags.c_contiguous
            width = self.shape[1]
            if direct and rows.step == 1 and len(cols) == width and out.flags.c_contiguous:
                fetch(rows.start, 0, out)
            elif self.row_bytes * rows.step <= _SHORT_ROW:
                height = _WORKSPACE // (self.row_bytes * rows.step)
                for top in range(0, len(rows), height):
                    part = rows[top : top + height]
                    buffer = carve(workspace, (part[-1] - part[0] + 1, width), self.dtype)
                    values = fetch(part[0], 0, buffer)[:: rows.step, as_slice(cols)]
                    copy_into(out[top : top + height], values)
            elif direct:
                for row, line in zip(rows, out, strict=True):
                    fetch(row, cols.start, line)
            else:
                most = max(1, _WORKSPACE // (self.dtype.itemsize * cols.step))
                for row, line in zip(rows, out, strict=True):
                    for _, across in pieces((1, len(cols)), most):
                        part = cols[across]
                        buffer = carve(workspace, (part[-1] - part[0] + 1,), self.dtype)
                        line[across] = fetch(row, part[0], buffer)[:: cols.step]

    def truncated(self, path: Path, size: int) -> DamagedError:
        return DamagedError(
            f"{path} is damaged: it has {size:,} bytes instead of {self.end:,}. "
            "Copy or write it again."
        )
