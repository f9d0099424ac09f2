"""A Zarr group that tilerank wrote: its metadata binds its arrays together (docs/format.md)."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

from tilerank.errors import FormatError
from tilerank.storage.fs.folder import Folder, LocalFolder
from tilerank.storage.fs.paths import Place, folder_at
from tilerank.storage.fs.remote.url import Url
from tilerank.storage.stores.manifest import CHECKSUMS, METADATA, Manifest, damaged
from tilerank.storage.stores.metadata import read_document
from tilerank.storage.stores.native import NativeSource

FORMAT_VERSION = 1
QUANTIZED_VERSION = 2
"""The version of a network with quantized residuals. Others keep one that old releases read."""
MEMBERS = {
    "bllr": ("index", "factors", "row_order", "column_order"),
    "bllr-cholesky": ("index", "factors", "row_order", "column_order", "points", "nugget"),
    "model": ("index", "factors"),
    "neighbours": ("indices", "scores"),
    "pairs": ("rows", "columns", "scores"),
    "sparse": ("indptr", "indices", "data"),
    "svd": ("U", "s", "Vt"),
    "eigh": ("w", "V"),
    "pca": (
        *("components", "scores", "explained_variance", "explained_variance_ratio"),
        *("mean", "scale"),
    ),
    "cholesky": ("diagonal-0",),
}
"""The arrays that a group of each kind may have. It always has the first two.

A dense Cholesky factor has as many more as it needs.
"""
MATCHES = ("neighbours", "pairs")
DECOMPOSITIONS = ("svd", "pca", "eigh")
SPARSE = ("pairs", "sparse")
LOOSE_FILE = re.compile(r"(?!zarr\.json)\w[\w.-]*\.(json|txt|model|jinja|codes|spm|tiktoken)")
"""Matches the names of a network's configuration and vocabulary files."""


class Group:
    def __init__(self, place: Place) -> None:
        self.place, self.folder = place, folder_at(place)
        self.fields = read_fields(self.folder)
        digests = self.fields["members"]
        self.members = {name: member(self.folder, name, digests) for name in digests}


def is_no_matrix(place: Place) -> bool:
    """Tell whether `place` holds a network, search results or a decomposition."""
    return kind_of(folder_at(place)) in ("model", *MATCHES, *DECOMPOSITIONS)


def write_group(
    folder: LocalFolder | Url,
    fields: Mapping[str, Any],
    manifests: Mapping[str, Manifest],
    attributes: Mapping[str, Any] | None = None,
) -> None:
    """Write the metadata of a group whose chunks are written. Zarr sees none until the last put.

    The `attributes` are for other programs.
    """
    for name, manifest in manifests.items():
        manifest.write(folder / name)
        (folder / name).create()  # Sweeps up after tasks whose worker died.
    folder.create()
    members = {name: manifest.digest for name, manifest in manifests.items()}
    folder.put([(METADATA, [_encoded({**fields, "members": members}, attributes or {})])])


def member(folder: Folder, name: str, digests: Mapping[str, str]) -> NativeSource:
    manifest = Manifest.read(folder / name)
    if manifest is None or manifest.digest != digests[name]:
        raise damaged(folder, f"its array {name} is missing or belongs to another store")
    return NativeSource(folder / name, manifest)


def _encoded(fields: Mapping[str, Any], others: Mapping[str, Any]) -> bytes:
    attributes = {**others, "tilerank": {**fields, "digest": digest_of(fields)}}
    metadata = {"zarr_format": 3, "node_type": "group", "attributes": attributes}
    return json.dumps(metadata, separators=(",", ":")).encode()


def read_fields(folder: Folder) -> dict[str, Any]:
    """Return the tilerank attributes of a group of any kind, after checking their digest."""
    mark = _tilerank_attribute(folder)
    if mark is None:
        raise damaged(folder, f"{METADATA} is missing or has lost its tilerank entry")
    newest = QUANTIZED_VERSION if mark.get("kind") == "model" else FORMAT_VERSION
    if mark.get("format") not in (FORMAT_VERSION, newest) or mark.get("kind") not in MEMBERS:
        raise FormatError(
            f"{folder} is a tilerank {mark.get('kind')!r} store of format version "
            f"{mark.get('format')!r}; this release reads such groups up to version "
            f"{newest}. Upgrade tilerank."
        )
    if mark.pop("digest", None) != digest_of(mark):
        raise damaged(folder, f"{METADATA} does not match its digest")
    if not all(map(LOOSE_FILE.fullmatch, mark.get("files", ()))):
        raise damaged(folder, f"{METADATA} lists a file that tilerank would not have written")
    return mark


def loose_files(folder: Folder) -> list[str]:
    """List the files that a network's store has beside its arrays, even if it is damaged."""
    files = (_tilerank_attribute(folder) or {}).get("files")
    return [n for n in files if LOOSE_FILE.fullmatch(n)] if isinstance(files, dict) else []


def kind_of(folder: Folder) -> str | None:
    """Return the kind of a group that tilerank wrote, even if its metadata is lost, or None."""
    if (mark := _tilerank_attribute(folder)) is not None:
        return str(mark.get("kind"))
    for kind, names in MEMBERS.items():
        if all(folder.get(f"{name}/{CHECKSUMS}") is not None for name in names[:2]):
            return kind
    return None


def _tilerank_attribute(folder: Folder) -> dict[str, Any] | None:
    try:
        metadata = read_document(folder, METADATA)
        return (
            dict(metadata["attributes"]["tilerank"]) if metadata["node_type"] == "group" else None
        )
    except (ValueError, KeyError, TypeError):
        return None


def digest_of(fields: Mapping[str, Any]) -> str:
    text = json.dumps(fields, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()
