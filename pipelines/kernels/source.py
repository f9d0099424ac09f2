"""A kernel at pairs of points, evaluated only where it is read."""

from __future__ import annotations

import copy

import numpy as np
import xxhash

from tilerank.buffers import Array, DType, pieces
from tilerank.cluster.device import Device, Resident
from tilerank.errors import DTypeError
from tilerank.pipelines.engine.casting import cast
from tilerank.pipelines.engine.copying import Generated
from tilerank.pipelines.engine.expression import Expression
from tilerank.pipelines.kernels.functions import Kernel
from tilerank.storage.core.grid import as_slice
from tilerank.storage.core.source import ReadProfile
from tilerank.units import KiB, MiB

CELL = 2**16
"""Entries that are evaluated at a time, which stay in the cache."""


class KernelSource(Generated):
    def __init__(self, points: Array, kernel: Kernel, nugget: Array, dtype: DType) -> None:
        """A point's nugget is added where it meets itself, but not where it meets a duplicate."""
        self.points, self.kernel, self.nugget = points, kernel, nugget
        self.shape, self.dtype = (len(points), len(points)), dtype
        self.rows = self.cols = np.arange(len(points))
        """The point behind each row, and behind each column."""
        self.name, self.key = f"a kernel at {len(points):,} points", object()
        self.symmetric = not kernel.takes_points
        # SciPy's distances are imported at the first read.
        overhead = 24 * MiB + 2 * 256 * points[:1].nbytes
        self.profile = ReadProfile((1, 1), (256, 256), overhead=overhead, byte_seconds=0.6e-9)
        # The host refuses values that overflow, and calls a user's function.
        is_plain = kernel.has_closed_form and dtype.char in "fd" and points.shape[1]
        is_plain = is_plain and abs(kernel.variance) + abs(nugget).max(initial=0) < 1e38
        strip = min(self.STRIP, len(points) ** 2) * self.ENTRY_BYTES
        self.on_card = strip + 2 * (points.nbytes + 32 * len(points)) + 8 * KiB if is_plain else 0

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (self.points, self.nugget, self.rows, self.cols))

    def selected(self, rows: Array, cols: Array) -> KernelSource:
        """The matrix whose rows and columns stand for these points."""
        other = copy.copy(self)
        other.rows, other.cols, other.key = rows, cols, object()
        other.shape = len(rows), len(cols)
        other.symmetric = not self.kernel.takes_points and np.array_equal(rows, cols)
        return other

    def indices(self, view: Expression) -> tuple[Array, Array]:
        """The points behind the rows and the columns of a view of this source."""
        rows, cols = self.rows[as_slice(view.rows)], self.cols[as_slice(view.cols)]
        return (cols, rows) if view.transposed else (rows, cols)

    def identity(self) -> str | None:
        if self.kernel.function is not None:
            return None
        arrays = self.points, self.nugget, self.rows, self.cols
        hashes = [xxhash.xxh3_128_hexdigest(array.tobytes()) for array in arrays]
        return f"kernel:{hashes}:{self.kernel}:{self.dtype.name}"

    def generate(self, rows: range, cols: range, device: Device) -> Resident:
        i, j, upload = self.rows[as_slice(rows)], self.cols[as_slice(cols)], device.upload
        values = self.kernel.correlation_on_gpu(upload(self.points[i]), upload(self.points[j]))
        values *= self.kernel.variance
        noisy, down, across = np.intersect1d(i, j, assume_unique=True, return_indices=True)
        if self.nugget[noisy].any():
            values[upload(down), upload(across)] += upload(self.nugget[noisy])
        return values.astype(self.dtype, copy=False)

    def read_into(self, rows: range, cols: range, out: Array, workspace: Array) -> None:
        down, across = self.rows[as_slice(rows)], self.cols[as_slice(cols)]
        noisy = np.intersect1d(down[self.nugget[down] != 0], across, assume_unique=True)
        width = len(across) if len(across) <= 2048 else max(256, CELL // len(down))
        for left in range(0, len(across), width):
            j = across[left : left + width]
            y, has_diagonal = self.points[j], np.zeros(len(down), bool)
            if len(noisy):
                has_diagonal = np.isin(down, noisy[np.isin(noisy, j)])
            for strip, _ in pieces((len(down), len(j)), max(CELL, len(j))):
                i = down[strip]
                place = out[strip, left : left + width]
                direct = place.flags.c_contiguous and place.dtype == self.dtype == np.float64
                values = self.kernel(self.points[i], y, place if direct else None)
                if values.dtype.kind == "c" != self.dtype.kind:
                    raise DTypeError("The kernel returned complex values. Give dtype='complex128'.")
                if has_diagonal[strip].any():
                    values = values + self.nugget[j] * (i[:, None] == j)
                if values.dtype != self.dtype:
                    values = cast(
                        np.array(values, np.result_type(values, float), order="C"), self.dtype
                    )
                if values is not place:
                    place[...] = values


def built_in(view: Expression) -> KernelSource | None:
    """Return the source behind a view if it is a built-in kernel in float64, or else None."""
    base = view.base
    if isinstance(base, KernelSource) and base.kernel.nu and base.dtype == np.float64:
        return base
    return None
