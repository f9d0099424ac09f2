"""Recognise what is at a path, by content, and open it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from tilerank.errors import ArgumentError, DamagedError, FormatError, IncompleteError, NotFoundError
from tilerank.storage.commit.workspace import Workspace
from tilerank.storage.core import cf
from tilerank.storage.core.source import Source
from tilerank.storage.core.view import View
from tilerank.storage.formats.files.recognition import open_file
from tilerank.storage.formats.files.safetensors import checkpoint_in
from tilerank.storage.formats.members import chosen
from tilerank.storage.formats.opened import Opened, oriented
from tilerank.storage.formats.reading import Reading
from tilerank.storage.formats.spool import spooled
from tilerank.storage.fs.failures import storage_errors
from tilerank.storage.fs.paths import (
    Location,
    Place,
    StorageOptions,
    folder_at,
    is_described,
    is_pipe,
    locate,
)
from tilerank.storage.stores.bllr.network import NetworkStore, holds_network
from tilerank.storage.stores.bllr.source import FactorSource
from tilerank.storage.stores.bllr.store import FactorStore
from tilerank.storage.stores.group import MATCHES, kind_of
from tilerank.storage.stores.manifest import CHECKSUMS, METADATA, Manifest
from tilerank.storage.stores.metadata import check_no_dangling_link, read_attributes, read_document
from tilerank.storage.stores.native import NativeSource

Found = TypeVar("Found")

_OBJECT_STORES = ("s3", "gs", "gcs", "abfs", "az")


def open_location(
    location: Location, reading: Reading, options: StorageOptions, scratch: Place | None = None
) -> Opened:
    """Open what a user has named: a path, a URL or a pipe."""
    if is_pipe(location):
        return spooled(str(location), scratch, lambda copy: open_path(copy, reading))
    return open_path(locate(location, options), reading)


def open_path(path: Place, reading: Reading | None = None) -> Opened:
    reading = reading or Reading()
    opened = _finished(path, lambda: _open(path, reading))
    if reading.columns is not None and opened.format not in ("text", "Parquet"):
        raise ArgumentError(
            f"{path} is not text or Parquet, so columns= (--columns) does not apply. Slice it "
            "instead, as in tr.open(path)[:, 2:5]."
        )
    return opened


def open_network(path: Place) -> NetworkStore:
    return _finished(path, lambda: NetworkStore(path))


def _finished(path: Place, opening: Callable[[], Found]) -> Found:
    try:
        return opening()
    except (DamagedError, FormatError, NotFoundError):
        record = Workspace(path).record
        # In an object store, a result that is being published has chunks and no metadata.
        if record is None or path.is_file() or is_described(path) or _is_group(path):
            raise
    raise IncompleteError(
        f"{path} is incomplete: the job that writes it has not finished. Wait for it, or run the "
        "same command again to resume."
    )


def _open(path: Place, reading: Reading) -> Opened:
    key = reading.key
    with storage_errors(f"read {path}"):
        if reading.shape is not None and path.exists() and not path.is_file():
            raise ArgumentError(f"{path} is not a file of raw values. Omit shape= (--shape).")
        is_factors = kind_of(folder_at(path)) not in (None, *MATCHES)
        if is_factors and (key is None or holds_network(path)):
            source = FactorSource(FactorStore(folder_at(path), key), (path,))
            return Opened(View.of(source), 2, "block low-rank factors, by tilerank")
        if _is_group(path):
            return _open_member(path, reading)
        if _is_array(path):
            if key is not None:
                raise ArgumentError(f"{path} is not a group, so it has no key {key!r}. Omit it.")
            return _open_array(path, reading)
        if path.is_file():  # Only now, since a web server answers for a folder too.
            return open_file(path, reading)
        if path.exists():
            if checkpoint := checkpoint_in(path):
                return open_file(checkpoint, reading)
            if path.suffix == ".zarr" and any(_arrays(path)):  # Some writers leave out the root.
                return _open_member(path, reading)
            raise FormatError(
                f"{path} is neither a regular file, a Zarr array (it has no zarr.json or .zarray) "
                "nor a folder with one safetensors checkpoint. Give the path of one of these."
            )
        holder = next((parent for parent in path.parents if parent.exists()), None)
        if key is None and holder and (holder.is_file() or checkpoint_in(holder)):
            return _open(holder, replace(reading, key=str(path)[len(str(holder)) + 1 :]))
    raise NotFoundError(f"{path} does not exist. Check the path.")


def open_zarr(array: Any, reading: Reading) -> Opened:
    """An open `zarr.Array`. One with a path or URL is opened by it, for its checksums."""
    from tilerank.storage.stores.foreign.opening import wrap_foreign
    from tilerank.storage.stores.foreign.source import cf_attributes

    if (path := zarr_path(array)) is not None:
        return open_path(path, reading)
    stored = wrap_foreign(array)
    attributes = cf_attributes(stored.metadata, dict(array.attrs)) if reading.decode else {}
    return Opened(View.of(cf.decoded(stored, attributes)), array.ndim, "Zarr", array.chunks)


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


def _open_array(path: Place, reading: Reading) -> Opened:
    folder = folder_at(path)
    if manifest := Manifest.read(folder):
        layout, window = manifest.layout, View.of(NativeSource(folder, manifest, (path,)))
        name = "Zarr v3, by tilerank" + f", compressed by {layout.codec}" * bool(layout.codec)
        return Opened(window, layout.ndim, name, layout.chunks[: layout.ndim])
    from tilerank.storage.stores.foreign.opening import open_foreign  # Codecs import slowly.
    from tilerank.storage.stores.foreign.source import cf_attributes

    stored = open_foreign(path)
    source = cf.decoded(stored, cf_attributes(stored.metadata, path) if reading.decode else {})
    version = f"Zarr v{stored.metadata['zarr_format']}"
    return Opened(oriented(source, stored.column_major), stored.ndim, version, stored.zarr_chunks)


def _is_group(path: Place) -> bool:
    try:
        return bool(read_document(folder_at(path), METADATA)["node_type"] == "group")
    except (ValueError, KeyError):
        for name in (".zgroup", ".zarray"):
            check_no_dangling_link(path, name)
        return (path / ".zgroup").is_file()


def _is_array(path: Place) -> bool:
    return is_described(path) or (path / CHECKSUMS).is_file()


def _open_member(group: Place, reading: Reading) -> Opened:
    from tilerank.storage.stores.foreign.source import read_metadata

    key, usual = reading.key, None
    is_named = key and _is_array(group / key) and not _is_group(group / key)
    shapes: dict[Any, Any] = dict.fromkeys([key] if is_named else sorted(_arrays(group)), (2, 2))
    for name in shapes if key not in shapes and len(shapes) > 1 else ():
        with suppress(FormatError, KeyError, TypeError, ValueError):
            shapes[name] = [int(length) for length in read_metadata(group / name)["shape"]]
    with suppress(ValueError):
        usual = "X" if read_attributes(folder_at(group)).get("encoding-type") == "anndata" else None
    member = group / (name := chosen(group, "a Zarr group", shapes, key, usual=usual))
    opened = _open_array(locate(member) if isinstance(member, Path) else member, reading)
    if key is None and len(shapes) > 1:
        opened.window.base.note_choice(group, f"the array {name}")
    return opened


def _arrays(group: Place) -> Iterator[str]:
    for name in folder_at(group).names():
        check_no_dangling_link(group, name)
        if _is_group(group / name):
            yield from (f"{name}/{inner}" for inner in _arrays(group / name))
        elif _is_array(group / name):
            yield name
