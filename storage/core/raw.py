"""Uncompressed row-major values in a file, read by offset: mapped pages would count as memory."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tilerank.buffers import Array, DType, Shape, as_bytes, carve, copy_into, pieces
from tilerank.errors import DamagedError
from tilerank.storage.core.grid import as_slice
from tilerank.storage.core.source import ReadProfile, matrix_shape
from tilerank.storage.fs.failures import storage_errors
from tilerank.storage.fs.handles import file_size, read_at
from tilerank.storage.fs.paths import Place
from tilerank.storage.fs.remote.url import Url
from tilerank.units import KiB, MiB

_WORKSPACE = MiB
_SHORT_ROW = 16 * KiB
"""Reading this much takes about as long as asking for it, so shorter rows are read whole."""
_REMOTE_REQUEST = 4 * MiB


@dataclass(frozen=True)
class RawLayout:
    shape: Shape
    dtype: DType
    offset: int = 0
    remote: bool = False

    @staticmethod
    def of(
        path: Place, shape: tuple[int, ...], dtype: DType, offset: int, transposed: bool = False
    ) -> RawLayout:
        rows, cols = matrix_shape(shape, str(path))
        sides = (cols, rows) if transposed else (rows, cols)
        return RawLayout(sides, dtype, offset, isinstance(path, Url))

    @property
    def workspace(self) -> int:
        return _REMOTE_REQUEST if self.remote else _WORKSPACE

    @property
    def short_row(self) -> int:
        return _REMOTE_REQUEST if self.remote else _SHORT_ROW

    @property
    def row_bytes(self) -> int:
        return self.shape[1] * self.dtype.itemsize

    @property
    def end(self) -> int:
        return self.offset + self.shape[0] * self.row_bytes

    @property
    def profile(self) -> ReadProfile:
        width, size = max(1, self.shape[1]), self.workspace
        if self.row_bytes <= self.short_row:
            request = (size // max(1, self.row_bytes), width)
            return ReadProfile((1, width), request, size)
        seconds = 20e-3 if self.remote else 4e-6
        return ReadProfile((1, 1), (1, width), size, request_seconds=seconds)

    def read_into(
        self, path: Place, rows: range, cols: range, out: Array, workspace: Array
    ) -> None:
        with storage_errors(f"read {path}"), path.open("rb", buffering=0) as file:

            def fill(buffer: Array, start: int) -> None:
                if read_at(file, buffer, start) < len(buffer):
                    raise self.truncated(path, file_size(file))

            self.gather(fill, rows, cols, out, workspace)

    def gather(
        self,
        fill: Callable[[Array, int], None],
        rows: range,
        cols: range,
        out: Array,
        workspace: Array,
    ) -> None:
        """Read a window through `fill(buffer, offset)`, which is called with ascending offsets."""

        def fetch(row: int, col: int, into: Array) -> Array:
            fill(as_bytes(into), self.offset + row * self.row_bytes + col * self.dtype.itemsize)
            return into

        direct = out.dtype == self.dtype and cols.step == 1 and out[0].flags.c_contiguous
        width = self.shape[1]
        if direct and rows.step == 1 and len(cols) == width and out.flags.c_contiguous:
            fetch(rows.start, 0, out)
        elif self.row_bytes * rows.step <= self.short_row:
            height = self.workspace // (self.row_bytes * rows.step)
            for top in range(0, len(rows), height):
                part = rows[top : top + height]
                buffer = carve(workspace, (part[-1] - part[0] + 1, width), self.dtype)
                values = fetch(part[0], 0, buffer)[:: rows.step, as_slice(cols)]
                copy_into(out[top : top + height], values)
        elif direct:
            for row, line in zip(rows, out, strict=True):
                fetch(row, cols.start, line)
        else:
            most = max(1, self.workspace // (self.dtype.itemsize * cols.step))
            for row, line in zip(rows, out, strict=True):
                for _, across in pieces((1, len(cols)), most):
                    part = cols[across]
                    buffer = carve(workspace, (part[-1] - part[0] + 1,), self.dtype)
                    line[across] = fetch(row, part[0], buffer)[:: cols.step]

    def truncated(self, path: object, size: int) -> DamagedError:
        return DamagedError(
            f"{path} is damaged: it has {size:,} bytes instead of {self.end:,}. "
            "Copy or write it again."
        )
