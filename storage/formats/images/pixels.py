"""What every readable image offers, and those that are arrays."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from tilerank.buffers import Array, DType, Shape, kept_by_malloc
from tilerank.errors import DamagedError, TilerankError
from tilerank.storage.core.source import changed, numeric_dtype
from tilerank.storage.core.view import Window, load
from tilerank.storage.fs.paths import Place
from tilerank.storage.fs.stamp import stamp
from tilerank.units import MiB, format_shape


class Pixels(ABC):
    """An image that is read in windows. Attributes that `Source` has too mean the same here."""

    name: str
    shape: Shape
    channels: int
    dtype: DType
    grain: Shape = (1, 1)
    memory: int = 0
    """The bytes that a read holds, besides twice its result."""
    resident: int = 0
    """The bytes that are kept from one read to the next."""
    unit: str = ""
    paths: tuple[Place, ...] = ()
    in_memory: bool = False
    sequential: bool = False
    is_picture: bool = False
    """Whether its file has said what the channels are. Alpha is then not among them."""

    @abstractmethod
    def read(self, rows: slice, cols: slice) -> Array:
        """Return rows × columns × channels. Both slices must have bounds, and no step."""

    def __init__(self, name: str, path: Place | None) -> None:
        self.name, self.paths = name, (path,) if path else ()
        self._stamp = stamp(path) if path else None

    def identity(self) -> str | None:
        if self.paths and stamp(self.paths[0]) != self._stamp:
            raise changed(self.name)
        return self._stamp


class MatrixPixels(Pixels):
    """An image in matrices of H rows, each of which interleaves `each` of the channels."""

    def __init__(self, name: str, windows: Sequence[Window], each: int) -> None:
        super().__init__(name, None)
        self.windows, self.each = windows, each
        source, (height, width) = windows[0].base, windows[0].shape
        self.shape, self.channels = (height, width // each), each * len(windows)
        self.dtype, self.paths, self.in_memory = source.dtype, source.paths, source.in_memory
        down, across = windows[0].orient(source.profile.grain)
        self.grain, self.sequential = (down, max(1, across // each)), source.sequential
        self.memory, self.unit = source.profile.memory, source.profile.unit

    def read(self, rows: slice, cols: slice) -> Array:
        values = slice(cols.start * self.each, cols.stop * self.each)
        shape = rows.stop - rows.start, -1, self.each
        return np.dstack([load(window[rows, values]).reshape(shape) for window in self.windows])

    def identity(self) -> str | None:
        found = [(w.base.identity(), w.rows, w.cols, w.transposed) for w in self.windows]
        return None if found[0][0] is None else ascii((found, self.each))


class LibraryPixels(Pixels):
    """An image in a Zarr, HDF5 or dask array, which is read by slicing it."""

    def __init__(self, name: str, array: Any, path: Place | None) -> None:
        super().__init__(name, path)
        self.array = array
        self.shape, self.channels, self.in_memory = array.shape[:2], array.shape[2], not path
        self.dtype = numeric_dtype(array.dtype, f"The dtype of {name}")
        chunks = getattr(array, "chunksize", None) or getattr(array, "chunks", None) or (1, 1, 1)
        self.grain = max(1, chunks[0]), max(1, chunks[1])
        self.bands = max(1, chunks[2]) if prod(chunks) > 1 else self.channels
        size = max(prod(self.grain) * self.bands * self.dtype.itemsize, 2 * MiB)
        self.memory = 3 * size + 2 * kept_by_malloc(size) + 4 * MiB
        self.unit = f"a {format_shape(chunks)} chunk of {name}"

    def read(self, rows: slice, cols: slice) -> Array:
        try:
            if self.bands >= self.channels:
                return np.asarray(self.array[rows, cols])
            starts = range(0, self.channels, self.bands)  # Or their chunks are all decoded at once.
            return np.dstack(
                [np.asarray(self.array[rows, cols, c : c + self.bands]) for c in starts]
            )
        except Exception as error:  # Zarr and its codecs raise every kind.
            if self.in_memory or isinstance(error, TilerankError | MemoryError):
                raise
            raise DamagedError(
                f"{self.name} cannot be decoded ({error}). Restore it, or write it again."
            ) from error
