"""The groups that hold a sparse matrix: CSR as AnnData lays it out, and pairs (docs/format.md)."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from tilerank.buffers import Shape
from tilerank.storage.core.view import View, Window, labelled
from tilerank.storage.fs.folder import LocalFolder
from tilerank.storage.fs.paths import Place
from tilerank.storage.fs.remote.url import Url
from tilerank.storage.sparse.compressed import compressed, stated_shape
from tilerank.storage.sparse.listed import Coordinates
from tilerank.storage.stores.group import FORMAT_VERSION, MEMBERS, Group, write_group
from tilerank.storage.stores.labels import AXES, read_labels, write_labels
from tilerank.storage.stores.manifest import Manifest

Labels = Sequence[Iterable[str] | None]


def write_sparse(
    folder: LocalFolder | Url, shape: Shape, manifests: Mapping[str, Manifest], labels: Labels
) -> None:
    fields = {"format": FORMAT_VERSION, "kind": "sparse", "shape": shape}
    standard = {"encoding-type": "csr_matrix", "encoding-version": "0.1.0", "shape": shape}
    write_group(folder, fields | label_fields(folder, "sparse", labels), manifests, standard)


def label_fields(folder: LocalFolder | Url, kind: str, labels: Labels) -> dict[str, object]:
    """Write the labels, and return the group's fields that describe them.

    The pages go into the first array's folder, since Zarr warns of unknown files in a group's.
    """
    pages = write_labels(folder / MEMBERS[kind][0], labels)
    return {"labels": pages} if pages else {}


def open_sparse(place: Place) -> Window:
    fields, members = (group := Group(place)).fields, group.members
    names, shape = MEMBERS[fields["kind"]], stated_shape(fields["shape"], str(place))
    vectors: list[Window] = [View.of(members[name]) for name in names]
    if fields["kind"] == "pairs":
        window: Window = View.of(Coordinates(shape, vectors, str(place), (place,)))
    else:
        window = compressed(shape, vectors, str(place), (place,))
    return with_labels(window, group)


def with_labels(window: Window, group: Group) -> Window:
    pages = group.fields.get("labels", {})
    read = partial(read_labels, group.folder / MEMBERS[group.fields["kind"]][0], pages)
    return labelled(window, *(partial(read, axis) if axis in pages else None for axis in AXES))
