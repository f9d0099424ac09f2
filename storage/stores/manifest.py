"""The stored format: a plain Zarr v3 array plus one checksum per chunk (docs/format.md)."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np

from tilerank.buffers import Array, DType, Shape
from tilerank.caching import cached_property
from tilerank.errors import DamagedError, FormatError
from tilerank.storage.core.grid import grid_shape
from tilerank.storage.core.source import matrix_shape, numeric_dtype
from tilerank.storage.fs.folder import Folder
from tilerank.storage.stores.codecs import CODECS, described
from tilerank.storage.stores.metadata import read_document

FORMAT_VERSION = 1
METADATA = "zarr.json"
CHECKSUMS = "tilerank.checksums"
CRC_BYTES = 4


@dataclass(frozen=True)
class Layout:
    """How a matrix is cut into chunk files."""

    shape: Shape
    dtype: DType
    chunks: Shape
    ndim: int = 2
    """1 if the single column is stored as a Zarr vector."""
    codec: str | None = None

    @property
    def grid(self) -> Shape:
        return grid_shape(self.shape, self.chunks)

    @property
    def chunk_bytes(self) -> int:
        return prod(self.chunks) * self.dtype.itemsize

    @property
    def stored_bytes(self) -> int:
        return prod(self.grid) * (self.chunk_bytes + CRC_BYTES)

    @property
    def stored_dtype(self) -> DType:
        return self.dtype.newbyteorder("<")

    def key(self, i: int, j: int) -> str:
        return f"c/{i}/{j}" if self.ndim == 2 else f"c/{i}"

    def metadata(self) -> dict[str, Any]:
        endian = {"configuration": {"endian": "little"}} if self.dtype.itemsize > 1 else {}
        packing = [described(self.codec, self.dtype.itemsize)] if self.codec else []
        return {
            "zarr_format": 3,
            "node_type": "array",
            "shape": list(self.shape[: self.ndim]),
            "data_type": self.dtype.name,
            "chunk_grid": {
                "name": "regular",
                "configuration": {"chunk_shape": list(self.chunks[: self.ndim])},
            },
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
            "fill_value": {"b": False, "c": [0.0, 0.0], "f": 0.0}.get(self.dtype.kind, 0),
            "codecs": [{"name": "bytes", **endian}, *packing, {"name": "crc32c"}],
        }


@dataclass(frozen=True, eq=False)
class Manifest:
    layout: Layout
    checksums: Array
    """XXH3-64 of each chunk's file, on the chunk grid."""
    labels: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The digests of the pages of labels, by axis."""

    @cached_property
    def digest(self) -> str:
        """The matrix's identity. It binds every checksum to its position and to the layout."""
        layout = self.layout
        sizes = (*layout.shape[: layout.ndim], *layout.chunks[: layout.ndim])
        pages = (f"{axis}:{page}" for axis in sorted(self.labels) for page in self.labels[axis])
        words = layout.dtype.name, *map(str, sizes), *filter(None, [layout.codec]), *pages
        header = " ".join(words) + "\n"
        return hashlib.sha256(header.encode() + self._table()).hexdigest()

    def _table(self) -> bytes:
        return self.checksums.astype("<u8").tobytes()

    def write(self, folder: Folder) -> None:
        """Turn a folder of finished chunks into an array. Zarr sees none until the last put."""
        mark = {"format": FORMAT_VERSION, "kind": "matrix", "digest": self.digest}
        mark |= {"labels": self.labels} if self.labels else {}
        metadata = {**self.layout.metadata(), "attributes": {"tilerank": mark}}
        folder.put([(CHECKSUMS, [self._table()])])
        folder.put([(METADATA, [json.dumps(metadata, indent=2).encode()])])

    @staticmethod
    def read(folder: Folder) -> Manifest | None:
        """The manifest of a store that tilerank wrote, or None for any other folder."""
        table = folder.get(CHECKSUMS)
        try:
            metadata = read_document(folder, METADATA)
            mark = metadata["attributes"]["tilerank"]
            version, kind = mark["format"], mark.get("kind")
        except (ValueError, KeyError, TypeError):
            if table is None:
                return None
            raise damaged(folder, f"{METADATA} is missing or has lost its tilerank entry") from None
        if (version, kind) != (FORMAT_VERSION, "matrix"):
            raise FormatError(
                f"{folder} is a tilerank {kind!r} store of format version {version!r}; this "
                f"release reads matrices of version {FORMAT_VERSION}. Upgrade tilerank."
            )
        if table is None:
            raise damaged(
                folder,
                f"{CHECKSUMS} is missing (if the attributes were copied from another array, "
                "delete the one named tilerank)",
            )
        try:
            layout = _layout(metadata)
            checksums = np.frombuffer(table, "<u8").reshape(layout.grid)
            manifest = Manifest(layout, checksums, dict(mark.get("labels", {})))
            if manifest.digest == mark["digest"]:
                return manifest
        except (ValueError, KeyError, TypeError, ZeroDivisionError):
            pass
        raise damaged(folder, f"{METADATA} and {CHECKSUMS} do not agree")


def tagged(key: str, checksum: int) -> str:
    """Return the name that an object has until it is published.

    A task that runs twice may round differently, and under this name its late writes replace
    nothing.
    """
    return f"{key}-{checksum:016x}"


def _layout(metadata: dict[str, Any]) -> Layout:
    chunks = metadata["chunk_grid"]["configuration"]["chunk_shape"]
    layout = Layout(
        matrix_shape(metadata["shape"], "shape"),
        numeric_dtype(metadata["data_type"]),
        matrix_shape(chunks, "chunks"),
        len(chunks),
        next((codec["name"] for codec in metadata["codecs"] if codec["name"] in CODECS), None),
    )
    if any(metadata[name] != value for name, value in layout.metadata().items()):
        raise ValueError("not the metadata that tilerank writes")
    return layout


def damaged(folder: object, problem: str) -> DamagedError:
    return DamagedError(
        f"{folder} is damaged: {problem}. Restore it from a copy, or make it again with "
        "overwrite=True (--overwrite)."
    )
