"""What both readers share: the grids, the identity, and errors that name the chunk."""

import json
import socket
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tilerank.errors import DamagedError, FormatError, StorageError, TilerankError
from tilerank.storage.chunked import ChunkedSource
from tilerank.storage.foreign.encoding import sharding
from tilerank.storage.paths import Place, folder_at
from tilerank.storage.source import matrix_shape, numeric_dtype
from tilerank.storage.stamp import stamp
from tilerank.units import format_shape


class ForeignSource(ChunkedSource):
    """`chunks` is the shape of a stored object, and `grain` of what is decoded at once.
    They differ when the objects are shards."""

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

    def check_present(self) -> None:
        """An absent chunk is the fill value only in a store that is there."""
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


def read_metadata(path: Place) -> dict[str, Any]:
    folder = folder_at(path)
    try:
        metadata = dict(json.loads(folder.get("zarr.json") or folder.get(".zarray") or b""))
    except (ValueError, TypeError, RecursionError) as error:
        raise FormatError(f"The Zarr metadata of {path} is invalid: {error}. Restore it.") from None
    metadata.pop("attributes", None)
    return metadata
