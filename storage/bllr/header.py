"""The Zarr group's metadata, which binds its arrays together."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tilerank.buffers import DType
from tilerank.errors import FormatError
from tilerank.storage.bllr.grid import BlockGrid
from tilerank.storage.folder import Folder
from tilerank.storage.manifest import CHECKSUMS, METADATA, damaged
from tilerank.storage.source import numeric_dtype

FORMAT_VERSION = 1
FACTORS, INDEX, ORDERS = "factors", "index", ("row_order", "column_order")


@dataclass(frozen=True)
class Header:
    grid: BlockGrid
    dtype: DType
    """Of the matrix that was compressed."""
    symmetric: bool
    error: float
    """Relative, in the Frobenius norm."""
    magnitude: int
    """About the base-2 logarithm of the matrix's norm."""
    goal: Mapping[str, float]
    members: Mapping[str, str]
    """The digest of each array."""

    def fields(self) -> dict[str, Any]:
        return {
            "format": FORMAT_VERSION,
            "kind": "bllr",
            "dtype": self.dtype.name,
            "row_edges": self.grid.row_edges,
            "column_edges": self.grid.col_edges,
            "symmetric": self.symmetric,
            "error": self.error,
            "magnitude": self.magnitude,
            "goal": dict(self.goal),
            "members": dict(self.members),
        }

    @property
    def digest(self) -> str:
        return _digest(self.fields())

    def encode(self) -> bytes:
        attributes = {"tilerank": {**self.fields(), "digest": self.digest}}
        metadata = {"zarr_format": 3, "node_type": "group", "attributes": attributes}
        return json.dumps(metadata, separators=(",", ":")).encode()

    @staticmethod
    def read(folder: Folder) -> Header:
        mark = _mark(folder)
        if mark is None:
            raise damaged(folder, f"{METADATA} is missing or has lost its tilerank entry")
        if (mark.get("format"), mark.get("kind")) != (FORMAT_VERSION, "bllr"):
            raise FormatError(
                f"{folder} is a tilerank {mark.get('kind')!r} store of format version "
                f"{mark.get('format')!r}; this release reads BLLR stores of version "
                f"{FORMAT_VERSION}. Upgrade tilerank."
            )
        try:
            if mark.pop("digest") == _digest(mark):
                grid = BlockGrid(tuple(mark["row_edges"]), tuple(mark["column_edges"]))
                facts = (mark[n] for n in ("symmetric", "error", "magnitude", "goal", "members"))
                return Header(grid, numeric_dtype(mark["dtype"]), *facts)
        except (KeyError, TypeError):
            pass
        raise damaged(folder, f"{METADATA} does not match its digest")


def holds_factors(folder: Folder) -> bool:
    """Whether this is a group that tilerank wrote, even if its metadata has been lost."""
    if _mark(folder) is not None:
        return True
    return all(folder.get(f"{name}/{CHECKSUMS}") is not None for name in (INDEX, FACTORS))


def _mark(folder: Folder) -> dict[str, Any] | None:
    try:
        metadata = json.loads(folder.get(METADATA) or b"")
        return (
            dict(metadata["attributes"]["tilerank"]) if metadata["node_type"] == "group" else None
        )
    except (ValueError, KeyError, TypeError, RecursionError):
        return None


def _digest(fields: Mapping[str, Any]) -> str:
    text = json.dumps(fields, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()
