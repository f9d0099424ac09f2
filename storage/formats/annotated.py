"""Sparse and labelled matrices in HDF5 and Zarr: the conventions of AnnData, 10x and BIOM."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Protocol

import numpy as np

from tilerank.buffers import Shape
from tilerank.errors import FormatError
from tilerank.storage.core.grid import as_slice, cut
from tilerank.storage.core.source import LabelReader
from tilerank.storage.core.view import Window, labelled, load
from tilerank.storage.formats.spool import shown
from tilerank.storage.fs.paths import Place
from tilerank.storage.sparse.compressed import compressed, stated_shape

Opener = Callable[[], AbstractContextManager[Any]]

VECTORS = "indptr", "indices", "data"
_FRAMES = {
    **dict.fromkeys(("X", "layers"), ("obs", "var")),
    **{"raw/X": ("obs", "raw/var"), "raw.X": ("obs", "raw.var")},
    **{"obsm": ("obs", ""), "varm": ("var", ""), "obsp": ("obs", "obs"), "varp": ("var", "var")},
}
"""AnnData's tables whose index names the rows and the columns of a member."""
_PAGE = 2**14


class Tree(Protocol):
    """An HDF5 file or a Zarr group. The root's name is empty."""

    path: Place

    def kind(self, name: str) -> str | None:
        """Return "array" or "group", or None if the member is absent."""

    def attribute(self, name: str, attribute: str) -> Any:
        """Return a member's attribute, with bytes decoded to text, or None if it is absent."""

    def vector(self, name: str) -> Window: ...

    def opener(self, name: str) -> Opener:
        """Return a function that opens an array with its own library, in any process."""


def is_anndata(tree: Tree) -> bool:
    """Recognise AnnData by its attribute, or by its members if it is older than version 0.7."""
    is_marked = tree.attribute("", "encoding-type") == "anndata"
    return is_marked or all(map(tree.kind, ("X", "obs", "var")))


def member_for(tree: Tree, key: str | None) -> str | None:
    """Return the member that a key stands for, or without a key the format's usual one."""
    if key is not None:
        is_layer = not tree.kind(name := key.strip("/")) and tree.kind(f"layers/{name}")
        return f"layers/{name}" if is_layer else key
    if is_anndata(tree):
        return "X"
    return next((n for n in ("observation/matrix", "") if sparse_layout(tree, n)), None)


def sparse_layout(tree: Tree, name: str) -> tuple[Shape, bool] | None:
    """The shape of the sparse matrix in a group, and whether that lies by columns."""
    if not all(tree.kind(_inside(name, part)) == "array" for part in VECTORS):
        return None
    subject = _inside(shown(tree.path), name)
    for form, size in (("encoding-type", "shape"), ("h5sparse_format", "h5sparse_shape")):
        if (layout := str(tree.attribute(name, form))[:3]) in ("csr", "csc"):
            return stated_shape(tree.attribute(name, size), subject), layout == "csc"
    if name == "observation/matrix":
        return stated_shape(tree.attribute("", "shape"), subject), False
    if all(tree.kind(_inside(name, part)) for part in ("shape", "barcodes")):
        return stated_shape(load(tree.vector(_inside(name, "shape"))[:3, :]), subject), True
    return None


def sparse_member(tree: Tree, name: str) -> Window | None:
    if not (layout := sparse_layout(tree, name)):
        return None
    vectors = [tree.vector(_inside(name, part)) for part in VECTORS]
    return compressed(layout[0], vectors, _inside(shown(tree.path), name), (tree.path,), layout[1])


def with_labels(tree: Tree, name: str, window: Window) -> Window:
    """Give a member that has just been opened the names that its file has for it."""
    places: list[str] = ["", ""]
    if name == "observation/matrix":
        places = ["observation/ids", "sample/ids"]
    elif window.base.is_sparse and tree.kind(_inside(name, "barcodes")):
        genes = "features/id" if tree.kind(_inside(name, "features")) else "genes"
        places = [_inside(name, genes), _inside(name, "barcodes")]
    elif (frames := _FRAMES.get(name) or _FRAMES.get(name.split("/")[0])) and is_anndata(tree):
        places = [_index(tree, frame) if frame else "" for frame in frames]
    return labelled(window, *map(partial(_label_reader, tree), places, window.shape))


def _index(tree: Tree, frame: str) -> str:
    if tree.kind(frame) != "group":
        return frame  # A table of records.
    return f"{frame}/{tree.attribute(frame, '_index') or '_index'}"


def _label_reader(tree: Tree, place: str, length: int) -> LabelReader | None:
    """Return a function that yields the labels at `place`, or None if there are none.

    AnnData stores nullable and categorical labels as a group of arrays.
    """
    kinds = {part: tree.kind(f"{place}/{part}") for part in ("values", "codes")} if place else {}
    place, words = (
        (f"{place}/codes", tree.opener(f"{place}/categories"))
        if kinds.get("codes")
        else (place + "/values" * bool(kinds.get("values")), None)
    )
    if not place or tree.kind(place) != "array":
        return None
    return partial(_names, tree.opener(place), words, length, f"{shown(tree.path)}/{place}")


def _names(opener: Opener, categories: Opener | None, length: int, name: str) -> Iterator[str]:
    with opener() as array:
        if array.shape[:1] != (length,):
            raise FormatError(
                f"{name} does not have the {length:,} names of its matrix. Write it again."
            )
        page = max(_PAGE, (array.chunks or (1,))[0])
    words = None
    if categories:
        with categories() as array:
            words = np.append(np.array(array[:], object), "")
    for span in cut(range(length), page):
        with opener() as array:
            found = array[as_slice(span)]
        found = found[found.dtype.names[0]] if found.dtype.names else found
        for word in (found if words is None else words[found]).tolist():
            yield word.decode(errors="replace") if isinstance(word, bytes) else str(word)


def _inside(group: str, name: str) -> str:
    return "/".join(filter(None, (group, name)))
