"""The Zarr group's metadata, which binds its arrays together."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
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
LOOSE_FILE = re.compile(r"(?!zarr\.json)\w[\w.-]*\.(json|txt|model|jinja|codes|spm|tiktoken)")
"""A network's configuration or vocabulary."""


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
    place: Sequence[int] = (0, 0)
    """Its first entry in the index and its first byte. The layers of a network share the arrays."""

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
        return _digest(self.fields() | ({"place": self.place} if any(self.place) else {}))

    @staticmethod
    def read(folder: Folder, layer: str | None = None) -> Header:
        """Of a matrix, or of one layer of a network."""
        fields = read_fields(folder)
        if fields["kind"] == "model":
            fields = {**_layer(folder, fields, layer), "members": fields["members"]}
        try:
            grid = BlockGrid(tuple(fields["row_edges"]), tuple(fields["column_edges"]))
            facts = [fields[n] for n in ("symmetric", "error", "magnitude", "goal", "members")]
            facts.append(fields.get("place", (0, 0)))
            return Header(grid, numeric_dtype(fields["dtype"]), *facts)
        except (KeyError, TypeError):
            raise damaged(folder, f"{METADATA} lacks a field") from None


def encoded(fields: Mapping[str, Any]) -> bytes:
    attributes = {"tilerank": {**fields, "digest": _digest(fields)}}
    metadata = {"zarr_format": 3, "node_type": "group", "attributes": attributes}
    return json.dumps(metadata, separators=(",", ":")).encode()


def read_fields(folder: Folder) -> dict[str, Any]:
    """Of a store of either kind, once they match their digest."""
    mark = _mark(folder)
    if mark is None:
        raise damaged(folder, f"{METADATA} is missing or has lost its tilerank entry")
    if mark.get("format") != FORMAT_VERSION or mark.get("kind") not in ("bllr", "model"):
        raise FormatError(
            f"{folder} is a tilerank {mark.get('kind')!r} store of format version "
            f"{mark.get('format')!r}; this release reads BLLR stores of version "
            f"{FORMAT_VERSION}. Upgrade tilerank."
        )
    if mark.pop("digest", None) != _digest(mark):
        raise damaged(folder, f"{METADATA} does not match its digest")
    if not all(map(LOOSE_FILE.fullmatch, mark.get("files", ()))):
        raise damaged(folder, f"{METADATA} lists a file that tilerank would not have written")
    return mark


def loose_files(folder: Folder) -> list[str]:
    """Those that a network's store has beside its arrays, even if it is damaged."""
    files = (_mark(folder) or {}).get("files")
    return [n for n in files if LOOSE_FILE.fullmatch(n)] if isinstance(files, dict) else []


def _layer(folder: Folder, fields: Mapping[str, Any], name: str | None) -> dict[str, Any]:
    layers = {n: one["matrix"] for one in fields["layers"] if one["matrix"] for n in one["modules"]}
    if name not in layers:
        listed = ", ".join(list(layers)[:5]) + ", ..." * (len(layers) > 5) or "none"
        raise FormatError(
            f"{folder} is a compressed model: load it with tr.load_model. To open the factors of "
            f"one layer, give its name as key= (--key). Its floating-point factors: {listed}."
        )
    return {**layers[name], "symmetric": False, "goal": fields["goal"]}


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
