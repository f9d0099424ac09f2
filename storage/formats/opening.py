"""Recognise what is at a path, by content, and open it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from tilerank.errors import ArgumentError, DamagedError, FormatError, IncompleteError, NotFoundError
from tilerank.storage.commit.workspace import Workspace
from tilerank.storage.core import cf
from tilerank.storage.core.source import Source
from tilerank.storage.core.view import View
from tilerank.storage.formats.cell_ranger import cell_ranger, open_cell_ranger
from tilerank.storage.formats.files.recognition import open_file
from tilerank.storage.formats.files.safetensors import checkpoint_in
from tilerank.storage.formats.opened import Opened
from tilerank.storage.formats.reading import Reading
from tilerank.storage.formats.zarr import (
    anndata_above,
    is_array,
    is_group,
    members,
    open_array,
    open_member,
)
from tilerank.storage.fs.failures import storage_errors
from tilerank.storage.fs.paths import (
    Place,
    folder_at,
    is_described,
    locate,
)
from tilerank.storage.stores.bllr.network import NetworkStore, holds_network
from tilerank.storage.stores.bllr.source import FactorSource
from tilerank.storage.stores.bllr.store import FactorStore
from tilerank.storage.stores.cholesky import LowerTriangle, open_cholesky
from tilerank.storage.stores.group import DECOMPOSITIONS, MEMBERS, SPARSE, Group, kind_of
from tilerank.storage.stores.native import NativeSource
from tilerank.storage.stores.sparse import open_sparse, with_labels

Found = TypeVar("Found")

_OBJECT_STORES = ("s3", "gs", "gcs", "abfs", "az")


class PlainFolderError(FormatError):
    """The folder is no format of its own, so its files may be the shards of a matrix."""


def open_path(path: Place, reading: Reading | None = None) -> Opened:
    reading = reading or Reading()
    opened = _finished(path, lambda: _open(path, reading))
    if reading.columns is not None and opened.format not in ("text", "Parquet", "Arrow"):
        raise ArgumentError(
            f"{path} is not text, Parquet or Arrow, so columns= (--columns) does not apply. Slice "
            "it instead, as in tr.open(path)[:, 2:5]."
        )
    return opened


def open_network(path: Place) -> NetworkStore:
    return _finished(path, lambda: NetworkStore(path))


def _finished(path: Place, opening: Callable[[], Found]) -> Found:
    """Run `opening`, and raise `IncompleteError` if it fails because a job has not finished."""
    try:
        return opening()
    except (DamagedError, FormatError, NotFoundError):
        record = Workspace(path).record
        # In an object store, a result that is being published has chunks and no metadata.
        if record is None or path.is_file() or is_described(path) or is_group(path):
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
        if (kind := kind_of(folder_at(path))) in SPARSE and key is None:
            return Opened(open_sparse(path), 2, "sparse Zarr v3 group, by tilerank")
        if kind == "cholesky" and key is None:
            return Opened(open_cholesky(path), 2, "Cholesky factor, by tilerank")
        if kind == "bllr-cholesky" and key is None:
            upper = View.of(FactorSource(FactorStore(folder_at(path)), (path,)))
            window = with_labels(upper.T, Group(path))
            return Opened(window, 2, "block low-rank Cholesky factor, by tilerank")
        if kind in DECOMPOSITIONS and key is None:
            raise FormatError(
                f"{path} holds a decomposition, and not one matrix. Name a part with key= (--key): "
                f"{', '.join(MEMBERS[kind])}."
            )
        if kind not in (None, *MEMBERS.keys() - {"bllr", "model"}) and (
            key is None or holds_network(path)
        ):
            source = FactorSource(FactorStore(folder_at(path), key), (path,))
            return Opened(View.of(source), 2, "block low-rank factors, by tilerank")
        if key is None and (root := anndata_above(path)) and path.exists():
            return open_member(root, replace(reading, key=str(path)[len(str(root)) + 1 :]))
        if is_group(path):
            return open_member(path, reading)
        if is_array(path):
            if key is not None:
                raise ArgumentError(f"{path} is not a group, so it has no key {key!r}. Omit it.")
            return open_array(path, reading)
        if path.is_file():  # Only now, since a web server answers for a folder too.
            return open_file(path, reading)
        if path.exists():
            if checkpoint := checkpoint_in(path):
                return open_file(checkpoint, reading)
            if path.suffix == ".zarr" and any(members(path)):  # Some writers leave out the root.
                return open_member(path, reading)
            if triplet := cell_ranger(path):
                return open_cell_ranger(*triplet, reading)
            raise PlainFolderError(
                f"{path} is neither a regular file, a Zarr array (it has no zarr.json or .zarray) "
                "nor a folder of files that hold a matrix. Give the path of one of these."
            )
        holder = next((parent for parent in path.parents if parent.exists()), None)
        if key is None and holder and (holder.is_file() or checkpoint_in(holder)):
            return _open(holder, replace(reading, key=str(path)[len(str(holder)) + 1 :]))
    raise NotFoundError(f"{path} does not exist. Check the path.")


def open_zarr(array: Any, reading: Reading) -> Opened:
    """Open a `zarr.Array`, by its path or URL if it has one, so that checksums are tested."""
    from tilerank.storage.stores.foreign.opening import wrap_foreign
    from tilerank.storage.stores.foreign.source import cf_attributes

    if (path := zarr_path(array)) is not None:
        return open_path(path, reading)
    stored, metadata = wrap_foreign(array, reading.flatten), array.metadata.to_dict()
    attributes = cf_attributes(metadata, dict(array.attrs)) if reading.decode else {}
    return Opened(View.of(cf.decoded(stored, attributes)), min(2, array.ndim), "Zarr", array.chunks)


def checksummed(source: Source) -> list[NativeSource]:
    """Return the arrays behind a source that tilerank wrote, or none for any other source."""
    if isinstance(source, FactorSource):
        return list(source.store.members.values())
    is_group = source.is_sparse or isinstance(source, LowerTriangle)
    parts = [child.base for child in source.children] if is_group else [source]
    return [part for part in parts if isinstance(part, NativeSource)]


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
