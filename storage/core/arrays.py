"""NumPy arrays and memmaps as sources. They are read a window at a time, never copied whole."""

import mmap
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.lib.array_utils import byte_bounds

from tilerank.buffers import Array, as_bytes, copy_into, is_column_major, pieces
from tilerank.errors import DTypeError
from tilerank.storage.core.grid import as_slice
from tilerank.storage.core.source import ReadProfile, Source, matrix_shape, numeric_dtype
from tilerank.storage.core.view import View, Window
from tilerank.units import MiB

_MAPPED = 2 * MiB
"""The bytes of a memmap that are touched between two releases. One fault maps no more."""


def array_window(array: Array, name: str = "the array") -> Window:
    if isinstance(array, np.ma.MaskedArray):
        raise _masked(name)
    shape = matrix_shape(array.shape, name)
    plain = np.asarray(array).reshape(shape)
    if is_column_major(plain) or shape[0] == 1 < shape[1]:
        return View.of(ArraySource(plain.T, name)).T
    return View.of(ArraySource(plain, name))


def unmasked(values: Any, name: str) -> Any:
    """Return the array or nested list unchanged, or raise if converting it would lose a mask."""
    if isinstance(values, list | tuple):
        if any(issubclass(kind, list | tuple | np.ndarray) for kind in set(map(type, values))):
            for item in values:
                unmasked(item, name)
    elif isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        raise _masked(name)
    return values


def _masked(name: str) -> DTypeError:
    return DTypeError(
        f"The mask of {name} would be lost. Fill in the masked values first, as with "
        "np.ma.array(values).filled(value)."
    )


class ArraySource(Source):
    in_memory = True

    def __init__(self, array: Array, name: str) -> None:
        self.array, self.name = array, name
        self.shape = matrix_shape(array.shape, name)
        self.dtype = numeric_dtype(array.dtype, f"The dtype of {name}")
        strides = tuple(step * (n > 1) for step, n in zip(array.strides, self.shape, strict=True))
        self.key = (array.ctypes.data, array.shape, strides, array.dtype.str)
        self.mapping: mmap.mmap | None = None
        owner: Any = array
        while owner is not None:
            if isinstance(owner, np.memmap) and isinstance(owner.base, mmap.mmap):
                self.paths = (Path(owner.filename).resolve(),) if owner.filename else ()
                # Pages of a copy-on-write map hold the only copy of their changes.
                self.mapping = owner.base if owner.mode != "c" else None
            owner = getattr(owner, "base", None)
        mapped = self.mapping is not None
        self.profile = ReadProfile(
            grain=(1, 1),
            request=(1, max(1, self.shape[1])),
            overhead=3 * _MAPPED if mapped else 0,
            request_seconds=min(2e-6 if mapped else 20e-9, self.shape[1] * 0.1e-9),
            byte_seconds=0.15e-9,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return ArraySource, (self.array, self.name)

    def read_into(self, rows: range, cols: range, out: Array, workspace: Array) -> None:
        window = self.array[as_slice(rows), as_slice(cols)]
        if self.mapping is None:
            copy_into(out, window)
            return
        for piece in self._visit(window):
            copy_into(out[piece], window[piece])

    def borrow(self, rows: range, cols: range) -> Array | None:
        is_plain = self.mapping is None and self.array.dtype == self.dtype
        return self.array[as_slice(rows), as_slice(cols)] if is_plain else None

    def identity(self) -> str:
        hasher = xxhash.xxh3_128()
        for piece in self._visit(self.array):
            hasher.update(as_bytes(np.ascontiguousarray(self.array[piece])).data)
        return f"{self.array.dtype.str}{self.shape}:{hasher.hexdigest()}"

    def _visit(self, window: Array) -> Iterator[tuple[slice, slice]]:
        """Yield pieces that each span few pages, and unmap a memmap's pages after each piece."""
        row_step, col_step = (max(abs(stride), window.itemsize) for stride in window.strides)
        width = max(1, min(window.shape[1], _MAPPED // col_step))
        height = max(1, _MAPPED // max(row_step, width * window.itemsize))
        for piece in pieces(window.shape, width * height if width == window.shape[1] else width):
            yield piece
            if self.mapping is not None:
                _release(self.mapping, window[piece])


def _release(mapping: mmap.mmap, piece: Array) -> None:
    """Drop pages of a shared map from this process. The page cache keeps them, changes too."""
    origin = np.frombuffer(mapping, np.uint8).ctypes.data
    low, high = (address - origin for address in byte_bounds(piece))
    start = max(0, low - _MAPPED) // mmap.PAGESIZE * mmap.PAGESIZE
    with suppress(OSError):  # Locked pages cannot be dropped, and were resident before.
        mapping.madvise(mmap.MADV_DONTNEED, start, high + _MAPPED - start)
