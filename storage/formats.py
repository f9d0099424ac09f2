"""Recognise what is at a path, by content, and open it."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from tilerank.errors import (
    ArgumentError,
    DamagedError,
    FormatError,
    IncompleteError,
    NotFoundError,
    storage_errors,
)
from tilerank.storage import npy
from tilerank.storage.bllr.header import holds_factors
from tilerank.storage.bllr.network import NetworkStore, holds_network
from tilerank.storage.bllr.source import FactorSource
from tilerank.storage.bllr.store import FactorStore
from tilerank.storage.manifest import CHECKSUMS, METADATA, Manifest
from tilerank.storage.native import NativeSource
from tilerank.storage.paths import Place, folder_at, locate
from tilerank.storage.source import Source
from tilerank.storage.text.source import TextSource
from tilerank.storage.view import View, Window
from tilerank.storage.workspace import Workspace

Found = TypeVar("Found")

_OBJECT_STORES = ("s3", "gs", "gcs", "abfs", "az")
_UNSUPPORTED = {
    (b"\xff\xfe", b"\xfe\xff"): "is UTF-16 or UTF-32 text. Save it as UTF-8",
    (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"): "is compressed. Decompress it first",
    (b"PK\x03\x04",): "is a zip archive, such as .npz or .xlsx. Extract the matrix as .npy or text",
}


@dataclass(frozen=True)
class Opened:
    window: Window
    ndim: int
    format: str
    chunks: tuple[int, ...] | None = None


def open_path(path: Place, key: str | None = None) -> Opened:
    return _finished(path, lambda: _open(path, key))


def open_network(path: Place) -> NetworkStore:
    return _finished(path, lambda: NetworkStore(path))


def _finished(path: Place, opening: Callable[[], Found]) -> Found:
    try:
        return opening()
    except (DamagedError, FormatError, NotFoundError):
        record = Workspace(path).record
        # In an object store, a result that is being published has chunks and no metadata.
        described = (path / name for name in ("", METADATA, ".zarray", ".zgroup"))
        if record is None or any(place.is_file() for place in described):
            raise
    raise IncompleteError(
        f"{path} is incomplete: the job that writes it has not finished. Wait for it, or run the "
        "same command again to resume."
    )


def _open(path: Place, key: str | None) -> Opened:
    with storage_errors(f"read {path}"):
        if holds_factors(folder_at(path)) and (key is None or holds_network(path)):
            source = FactorSource(FactorStore(folder_at(path), key), (path,))
            return Opened(View.of(source), 2, "block low-rank factors, by tilerank")
        if _is_group(path):
            return _open_array(_member(path, key))
        if key is not None and path.exists():
            raise ArgumentError(f"{path} is not a Zarr group, so it has no key {key!r}. Omit it.")
        if _is_array(path):
            return _open_array(path)
        if path.is_file():
            return _open_file(path)
        if path.exists():
            raise FormatError(
                f"{path} is neither a regular file nor a Zarr array (it has no zarr.json or "
                ".zarray). Give the path of the array's own folder, a .npy file or a text file."
            )
    raise NotFoundError(f"{path} does not exist. Check the path.")


def open_zarr(array: Any) -> Opened:
    """An open `zarr.Array`. One with a path or URL is opened by it, for its checksums."""
    from tilerank.storage.foreign.opening import wrap_foreign

    if (path := zarr_path(array)) is not None:
        return open_path(path)
    return Opened(View.of(wrap_foreign(array)), array.ndim, "Zarr", array.chunks)


def checksummed(source: Source) -> list[NativeSource]:
    """The arrays behind a source that tilerank wrote."""
    if isinstance(source, FactorSource):
        return list(source.store.members.values())
    return [source] if isinstance(source, NativeSource) else []


def zarr_path(array: Any) -> Place | None:
    """Where an open array lies, if other processes could read it there."""
    store = array.store
    protocols = getattr(getattr(store, "fs", None), "protocol", ())
    protocols = (protocols,) if isinstance(protocols, str) else protocols
    if "file" in protocols:
        return locate(Path(store.path, array.path))
    if protocols and protocols[0] in _OBJECT_STORES:
        options = {k: v for k, v in store.fs.storage_options.items() if k != "asynchronous"}
        return locate(f"{protocols[0]}://{store.path}/{array.path}", options)
    root = getattr(store, "root", None)
    return locate(root / array.path) if isinstance(root, Path) else None


def _open_file(path: Place) -> Opened:
    with path.open("rb") as file:
        start = file.read(4096)
    if start.startswith(npy.MAGIC):
        source = npy.NpySource(path)
        return Opened(_oriented(source, source.column_major), source.ndim, "NumPy .npy")
    for signatures, advice in _UNSUPPORTED.items():
        if start.startswith(signatures):
            raise FormatError(f"{path} {advice}.")
    if b"\0" in start:
        raise FormatError(f"{path} is in an unknown binary format. Save it as Zarr, .npy or text.")
    return Opened(View.of(TextSource(path)), 2, "text")


def _open_array(path: Place) -> Opened:
    folder = folder_at(path)
    if manifest := Manifest.read(folder):
        layout, window = manifest.layout, View.of(NativeSource(folder, manifest, (path,)))
        return Opened(window, layout.ndim, "Zarr v3, by tilerank", layout.chunks[: layout.ndim])
    from tilerank.storage.foreign.opening import open_foreign  # Codecs import slowly.

    source = open_foreign(path)
    version = f"Zarr v{source.metadata['zarr_format']}"
    return Opened(_oriented(source, source.column_major), source.ndim, version, source.zarr_chunks)


def _oriented(source: Source, column_major: bool) -> Window:
    return View.of(source).T if column_major else View.of(source)


def _is_group(path: Place) -> bool:
    try:
        return bool(json.loads(folder_at(path).get(METADATA) or b"")["node_type"] == "group")
    except (ValueError, KeyError, TypeError, RecursionError):
        return (path / ".zgroup").is_file()


def _is_array(path: Place) -> bool:
    return any((path / name).is_file() for name in (METADATA, ".zarray", CHECKSUMS))


def _member(group: Place, key: str | None) -> Place:
    keys = sorted(_arrays(group))
    if key is None and len(keys) == 1:
        key = keys[0]
    if key is None or key.strip("/") not in keys:
        listed = ", ".join(keys[:20]) + (", ..." if len(keys) > 20 else "") or "none"
        raise FormatError(
            f"{group} is a Zarr group{f' without the array {key!r}' if key else ''}. Its arrays: "
            f"{listed}. Add one of these names to the path, or give it as key= (--key)."
        )
    member = group / key.strip("/")
    return locate(member) if isinstance(member, Path) else member


def _arrays(group: Place) -> Iterator[str]:
    for name in folder_at(group).names():
        if _is_group(group / name):
            yield from (f"{name}/{inner}" for inner in _arrays(group / name))
        elif _is_array(group / name):
            yield name
