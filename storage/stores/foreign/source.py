"""What both readers share: the grids, the identity, and errors that name the chunk."""

import os
import re
import socket
import struct
from abc import abstractmethod
from base64 import b64decode
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any

from tilerank.errors import DamagedError, FormatError, StorageError, TilerankError
from tilerank.storage.core.chunked import ChunkedSource
from tilerank.storage.core.grid import grid_shape
from tilerank.storage.core.source import absent_chunks, matrix_shape, numeric_dtype
from tilerank.storage.fs.paths import Place, folder_at
from tilerank.storage.fs.remote.url import Url
from tilerank.storage.fs.stamp import stamp
from tilerank.storage.stores.foreign.encoding import sharding
from tilerank.storage.stores.metadata import check_no_dangling_link, read_attributes, read_document
from tilerank.units import format_shape


class ForeignSource(ChunkedSource):
    """A Zarr array that another program wrote.

    `chunks` is the shape of a stored object, and `grain` of what is decoded at once. They differ
    when the objects are shards.
    """

    column_major = False

    def __init__(self, metadata: dict[str, Any], dtype: Any, path: Place | None) -> None:
        self.name = str(path) if path else "the Zarr array"
        self.key, self.paths, self.in_memory = path, (path,) if path else (), path is None
        self.metadata, self.ndim = metadata, len(metadata["shape"])
        self.shape = matrix_shape(tuple(metadata["shape"]), self.name)
        self.dtype = numeric_dtype(dtype, f"The dtype of {self.name}")
        outer = metadata.get("chunks") or metadata["chunk_grid"]["configuration"]["chunk_shape"]
        self.zarr_chunks = inner = tuple(sharding(metadata).get("chunk_shape", outer))
        nested = all(b > 0 and a > 0 and a % b == 0 for a, b in zip(outer, inner, strict=True))
        if len(outer) != self.ndim or min(self.shape) < 0 or (all(self.shape) and not nested):
            raise ValueError(f"chunks {outer} do not suit shape {metadata['shape']}")
        self.chunks, self.grain = (
            matrix_shape(tuple(max(1, side) for side in grid), self.name) for grid in (outer, inner)
        )
        self.unit = f"a {format_shape(inner)} chunk of {self.name}"

    def identity(self) -> str | None:
        if not self.paths:
            return None
        path = self.paths[0]
        # NaN fill values differ from themselves, but not as text.
        if not self._is_present() or str(read_metadata(path)) != str(self.metadata):
            raise self.changed()
        return stamp(path)

    def _is_present(self) -> bool:
        name = "zarr.json" if self.metadata["zarr_format"] == 3 else ".zarray"
        return (self.paths[0] / name).is_file()

    def absent(self) -> str:
        grid, root = grid_shape(self.shape, self.chunks), next(iter(self.paths), None)
        present = listed = 0
        for key in root.entries() if isinstance(root, Url) else _keys(root) if root else ():
            place, listed = [*map(int, re.findall(r"\d+", key)), 0, 0][:2], listed + 1
            i, j = place[::-1] if self.column_major else place
            present += i < grid[0] and j < grid[1] and key == self.chunk_key(i, j)
        fill = self.metadata["fill_value"]
        noun = "chunks" if self.chunks == self.grain else "shards"
        total = prod(grid) if listed else 0  # A web server lists nothing.
        return absent_chunks(self.name, present, total, 0 if fill is None else fill, noun)

    def check_absence(self, i: int, j: int) -> None:
        """Raise if a chunk is absent only because the store is gone or a link dangles."""
        check_no_dangling_link(self.paths[0], self.chunk_key(i, j))
        if not self._is_present():
            raise StorageError(
                f"{self.name} is gone, or is not mounted on {socket.gethostname()}. Make it "
                "visible at that path to every worker, and run the job again."
            )

    @abstractmethod
    def chunk_key(self, i: int, j: int) -> str: ...

    @contextmanager
    def decoding(self, i: int, j: int) -> Iterator[None]:
        try:
            yield
        except (TilerankError, MemoryError):
            raise
        except Exception as error:
            raise DamagedError(
                f"{self.name} is damaged: chunk {self.chunk_key(i, j)} cannot be decoded "
                f"({error}). Restore it from a copy, or write it again."
            ) from error


def _keys(root: Path) -> Iterator[str]:
    for directory, _, names in os.walk(root, followlinks=True):
        prefix = f"{os.path.relpath(directory, root)}/".removeprefix("./")
        for name in names:
            if not os.path.exists(f"{directory}/{name}"):
                check_no_dangling_link(root, prefix + name)
            yield prefix + name


def read_metadata(path: Place) -> dict[str, Any]:
    """An array's metadata, without its attributes."""
    with _metadata_errors(path):
        name = "zarr.json" if (path / "zarr.json").is_file() else ".zarray"
        metadata = read_document(folder_at(path), name)
    metadata.pop("attributes", None)
    return metadata


def cf_attributes(metadata: dict[str, Any], attributes: dict[str, Any] | Place) -> dict[str, Any]:
    """An array's attributes, or those at its path, with `_FillValue` as xarray takes it."""
    if not isinstance(attributes, dict):
        with _metadata_errors(attributes):
            attributes = read_attributes(folder_at(attributes))
    fill = attributes.get("_FillValue")
    is_mask = metadata["zarr_format"] == 2 and "_ARRAY_DIMENSIONS" in attributes
    if is_mask and metadata["fill_value"] is not None:
        fill = metadata["fill_value"]
    parts = list(map(_unpacked, fill if isinstance(fill, list | tuple) else [fill]))
    is_complex = "c" in str(metadata.get("dtype") or metadata["data_type"]) and len(parts) == 2
    found = [complex(*map(float, parts))] if is_complex else parts
    return attributes if fill is None else attributes | {"_FillValue": found}


def _unpacked(value: Any) -> Any:
    """Decode a float that xarray wrote as base64 in Zarr v3. Other values are left as they are."""
    is_packed = isinstance(value, str) and re.fullmatch(r"[A-Za-z0-9+/]{11}=", value)
    return struct.unpack("<d", b64decode(value))[0] if is_packed else value


@contextmanager
def _metadata_errors(path: Place) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise FormatError(f"The Zarr metadata of {path} is invalid: {error}. Restore it.") from None
