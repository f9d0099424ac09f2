"""Zarr's arrays, and the choice of a member in its groups."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tilerank.errors import FormatError
from tilerank.storage.core import cf
from tilerank.storage.core.view import View, Window
from tilerank.storage.formats import annotated
from tilerank.storage.formats.members import UNKNOWN_SHAPE, chosen
from tilerank.storage.formats.opened import Opened, oriented
from tilerank.storage.formats.reading import Reading
from tilerank.storage.fs.paths import Place, folder_at, is_described, locate
from tilerank.storage.stores.manifest import CHECKSUMS, METADATA, Manifest
from tilerank.storage.stores.metadata import check_no_dangling_link, read_attributes, read_document
from tilerank.storage.stores.native import NativeSource


def open_array(path: Place, reading: Reading) -> Opened:
    folder = folder_at(path)
    if manifest := Manifest.read(folder):
        layout, window = manifest.layout, View.of(NativeSource(folder, manifest, (path,)))
        name = "Zarr v3, by tilerank" + f", compressed by {layout.codec}" * bool(layout.codec)
        return Opened(window, layout.ndim, name, layout.chunks[: layout.ndim])
    # Imported late, because the codecs load slowly.
    from tilerank.storage.stores.foreign.opening import open_flattened, open_foreign
    from tilerank.storage.stores.foreign.source import cf_attributes, read_metadata

    metadata = read_metadata(path)
    attributes = partial(cf_attributes, metadata, path) if reading.decode else dict
    if reading.flatten and (flat := open_flattened(path, metadata)):
        source = cf.decoded(flat, attributes())
        return Opened(View.of(source), 2, f"Zarr v{metadata['zarr_format']}")
    stored = open_foreign(path, metadata)
    source, version = cf.decoded(stored, attributes()), f"Zarr v{metadata['zarr_format']}"
    return Opened(oriented(source, stored.column_major), stored.ndim, version, stored.zarr_chunks)


def is_group(path: Place) -> bool:
    try:
        return bool(read_document(folder_at(path), METADATA)["node_type"] == "group")
    except (ValueError, KeyError):
        for name in (".zgroup", ".zarray"):
            check_no_dangling_link(path, name)
        return (path / ".zgroup").is_file()


def is_array(path: Place) -> bool:
    return is_described(path) or (path / CHECKSUMS).is_file()


def open_member(group: Place, reading: Reading) -> Opened:
    key, shapes = annotated.member_for(tree := _Tree(group), reading.key), None
    name = (key or "").strip("/")
    if key is None or not (tree.kind(name) == "array" or annotated.sparse_layout(tree, name)):
        name = chosen(group, "a Zarr group", shapes := dict(sorted(members(group))), key)
    if window := annotated.sparse_member(tree, name):
        opened = Opened(window, 2, "Zarr, sparse")
    else:
        opened = open_array(tree.place(name), reading)
    if reading.key is None and (len(shapes or ()) > 1 or name == "X"):
        opened.window.base.note_choice(group, f"the array {name}")
    annotated.with_labels(tree, name, opened.window)
    return opened


def anndata_above(path: Place) -> Place | None:
    """Return the AnnData store that a path is a member of, and that has its labels, or None."""
    for store in list[Place](path.parents)[:2]:
        if store.suffix == ".zarr" and annotated.is_anndata(_Tree(store)):
            return store
    return None


def members(root: Place, prefix: str = "") -> Iterator[tuple[str, tuple[int, ...]]]:
    """The arrays and the sparse matrices below a group, with their shapes."""
    from tilerank.storage.stores.foreign.source import read_metadata

    tree = _Tree(root)
    for name in (prefix + each for each in folder_at(root / prefix.rstrip("/")).names()):
        check_no_dangling_link(root, name)
        if (kind := tree.kind(name)) == "array":
            shape: tuple[int, ...] = UNKNOWN_SHAPE
            with suppress(FormatError, KeyError, TypeError, ValueError):
                shape = tuple(map(int, read_metadata(root / name)["shape"]))
            yield name, shape
        elif kind and (layout := annotated.sparse_layout(tree, name)):
            yield name, layout[0]
        elif kind:
            yield from members(root, f"{name}/")


@dataclass
class _Tree:
    path: Place

    def place(self, name: str) -> Place:
        return locate(place) if isinstance(place := self.path / name, Path) else place

    def kind(self, name: str) -> str | None:
        if is_group(self.path / name):
            return "group"
        return "array" if is_array(self.path / name) else None

    def attribute(self, name: str, attribute: str) -> Any:
        with suppress(ValueError):
            return read_attributes(folder_at(self.path / name)).get(attribute)
        return None

    def vector(self, name: str) -> Window:
        return open_array(self.place(name), Reading(decode=False)).window

    def opener(self, name: str) -> annotated.Opener:
        from tilerank.storage.stores.foreign.opening import opened_with_zarr

        return partial(opened_with_zarr, self.place(name))
