"""What an HDF5 file holds, by the conventions of MATLAB, netCDF, pandas and AnnData."""

from collections.abc import Callable
from math import prod
from typing import Any

import h5py

from tilerank.storage.formats.members import RECORDS, Unreadable

NUMERIC = {"double", "single", "logical", *(f"{u}int{8 << n}" for u in ("", "u") for n in range(4))}
"""The names of MATLAB's numeric classes."""
_LINK = Unreadable("a link to another file. Open that one")
_DANGLING = Unreadable("a link to something that the file lacks. Restore its target")
_FRAME = Unreadable(
    "a pandas frame that is stored as a table, or has numbers of several types. Load it with "
    "pandas.read_hdf, and save it with to_parquet"
)
_HIDDEN = "MATLAB's cells, tables or objects. Save the matrix in them as a variable of its own"


class Members:
    """A listing of a file's numeric arrays, dense or sparse, and of its unreadable members."""

    def __init__(self, file: Any, sparse_shape: Callable[[str], tuple[int, ...] | None]) -> None:
        self._sparse_shape = sparse_shape
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.unreadable: dict[str, Unreadable] = {}
        self.frames: dict[str, str] = {}
        """For each of pandas' frames that can be read, the dataset that has all its numbers."""
        self.partial: set[str] = set()
        """The datasets of frames that also have columns of other types."""
        self._seen: set[Any] = set()
        self._add_group(file, "")
        if hidden := [name for name in self.shapes if name.startswith("#")]:
            size = sum(prod(self.shapes.pop(name)) for name in hidden if "#refs#" in name)
            self.shapes = {name: shape for name, shape in self.shapes.items() if name[0] != "#"}
            self.unreadable[""] = Unreadable(f"a file with more numbers inside {_HIDDEN}", size)

    def _add_group(self, group: Any, prefix: str) -> None:
        self._seen.add(group.id)
        for child in group:
            name, link = f"{prefix}{child}", group.get(child, getlink=True)
            if isinstance(link, h5py.ExternalLink):
                self.unreadable[name] = _LINK
            elif isinstance(link, h5py.SoftLink) and _dangles(group, child):
                self.unreadable[name] = _DANGLING
            elif not isinstance(link, h5py.HardLink) or (item := group[child]).id in self._seen:
                continue
            elif isinstance(item, h5py.Dataset):
                self._add_dataset(item, name)
            elif shape := self._sparse_shape(name):
                self.shapes[name] = shape
            elif "pandas_type" in item.attrs:
                self._add_frame(item, name)
            elif isinstance(item, h5py.Group):
                self._add_group(item, f"{name}/")

    def _add_dataset(self, dataset: Any, name: str) -> None:
        dtype = dataset.dtype
        if "MATLAB_object_decode" in dataset.attrs or not dataset.shape:
            return
        if _is_numeric(dataset):
            self.shapes[name] = dataset.shape
            self._seen.update([dataset.id] if h5py.h5o.get_info(dataset.id).rc > 1 else [])
        elif dtype.names:
            fields = (dtype[field] for field in dtype.names)
            width = sum(prod(field.shape) for field in fields if field.base.kind in "biufc")
            self.unreadable[name] = Unreadable(RECORDS, dataset.size * width)

    def _add_frame(self, group: Any, name: str) -> None:
        """List a pandas frame, which has a block of columns for each type.

        Times are not numbers.
        """
        blocks = [child for child in group if child.endswith("values")]
        numeric = [
            b for b in blocks if _is_numeric(group[b]) and "value_type" not in group[b].attrs
        ]
        if len(numeric) != 1:
            self.unreadable[name] = _FRAME
            return
        self.frames[name] = dataset = f"{name}/{numeric[0]}"
        self.shapes[dataset] = group[numeric[0]].shape
        self.partial.update([dataset] if len(blocks) > 1 else [])


def text_attribute(item: Any, name: str) -> str:
    found = item.attrs.get(name, "")
    return found.decode(errors="replace") if isinstance(found, bytes) else str(found)


def _dangles(group: Any, name: str) -> bool:
    try:
        return group.get(name) is None
    except RuntimeError:  # The links form a loop.
        return True


def _is_numeric(item: Any) -> bool:
    """Tell whether an item is a numeric dataset, and not MATLAB's text or a netCDF dimension."""
    return (
        isinstance(item, h5py.Dataset)
        and (item.dtype.kind in "biufc" or item.dtype.names == ("real", "imag"))
        and (text_attribute(item, "MATLAB_class") or "double") in NUMERIC
        and not text_attribute(item, "NAME").startswith("This is a netCDF dimension but not")
    )
