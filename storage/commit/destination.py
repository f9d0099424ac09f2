"""An output path: what may be written there."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from tilerank.errors import ArgumentError, DiskSpaceError, OutputExistsError
from tilerank.storage.fs.paths import (
    Location,
    Place,
    StorageOptions,
    folder_at,
    is_described,
    is_inside,
    is_pipe,
    locate,
)
from tilerank.storage.fs.remote.url import Url
from tilerank.storage.stores.group import LOOSE_FILE, MEMBERS, kind_of, loose_files
from tilerank.storage.stores.labels import PAGE
from tilerank.storage.stores.manifest import CHECKSUMS, METADATA
from tilerank.storage.stores.metadata import read_document
from tilerank.units import count, format_size

Format = Literal["zarr", "npy", "text", "parquet", "picture"]

DELIMITERS = {".txt": " ", ".dat": " ", ".csv": ",", ".tsv": "\t"}
PICTURES = (".png", ".svg", ".pdf")
_SUFFIXES: dict[Format, Collection[str]] = {
    "zarr": [".zarr"],
    "npy": [".npy"],
    "text": DELIMITERS,
    "parquet": [".parquet"],
    "picture": [".png"],
}
_OTHER_FORMATS = re.compile(
    r"\.(npz|h5|hdf5?|nc|mat|mtx|safetensors|xlsx?|json|pkl|pt|bin|raw|zip|gz|bz2|xz|zst"
    r"|jpe?g|tiff?|bmp|gif|webp)"
)
_PART_OF_AN_ARRAY = re.compile(
    rf"{re.escape(METADATA)}|{re.escape(CHECKSUMS)}|\.z(array|attrs|metadata)|\.DS_Store|{PAGE}"
    r"|(diagonal|below)-\d+|(c|\d+)(\.\d+)*(\.\w+\.partial|-[0-9a-f]{16})?"
)
_LONGEST_NAME = 255
_MEMBERS = {name for names in MEMBERS.values() for name in names}


@dataclass(frozen=True)
class Destination:
    path: Place
    format: Format
    delimiter: str = " "

    def __post_init__(self) -> None:
        parts = Path(str(workspace_path(self.path))).parts if isinstance(self.path, Path) else ()
        if excess := max([0, *(len(os.fsencode(part)) - _LONGEST_NAME for part in parts)]):
            raise ArgumentError(
                f"Cannot write {self.path}: a name may have {_LONGEST_NAME} bytes, and the job "
                f"adds a suffix to the last. Shorten the name by {count(excess, 'byte')}."
            )

    @staticmethod
    def at(
        location: Location,
        options: StorageOptions = None,
        formats: Sequence[Format] = ("zarr", "npy", "text", "parquet"),
    ) -> Destination:
        """Parse an output location.

        Its suffix gives the format, and an unknown suffix means Zarr.
        """
        if is_pipe(location):
            raise ArgumentError(f"{location} is a pipe, and a result must be a file. Give a path.")
        path = locate(location, options)
        named_as = path if isinstance(path, Url) or isinstance(location, Url) else Path(location)
        suffix = named_as.suffix.lower()
        if isinstance(path, Url) and (not path.parents or path.is_web):
            raise ArgumentError(
                f"Cannot write {path}. Give a name inside a bucket, such as s3://bucket/C.zarr."
            )
        named = (found for found, suffixes in _SUFFIXES.items() if suffix in suffixes)
        found = next(named, None if _OTHER_FORMATS.fullmatch(suffix) else "zarr")
        if found is None or found not in formats:
            known = ", ".join(name for each in formats for name in _SUFFIXES[each])
            raise ArgumentError(
                f"Cannot write {path}: {suffix} output is not supported here. Use one of {known}."
            )
        return Destination(path, found, DELIMITERS.get(suffix, " "))

    @staticmethod
    def of_factors(location: Location, options: StorageOptions) -> Destination:
        if (found := Destination.at(location, options)).format != "zarr":
            raise ArgumentError(
                f"Factors are stored as a Zarr group, so not in {found.path}. Use a suffix such "
                "as .bllr."
            )
        return found

    def check_not_for_factors(self) -> None:
        if self.path.suffix.lower() == ".bllr":
            raise ArgumentError(
                f"{self.path} would hold no factors. Use compress to write those, or a suffix "
                "such as .zarr."
            )

    def check_apart_from(self, inputs: Sequence[Place], scratch: Place | None) -> None:
        for path in (self.path, workspace_path(self.path), *inputs):
            if scratch and is_inside(scratch, path):
                raise ArgumentError(
                    f"The scratch folder {scratch} lies inside {path}. Choose one apart from the "
                    "inputs and the output."
                )
        for path in inputs:
            if is_inside(path, self.path) or is_inside(self.path, path) or _linked(path, self.path):
                raise ArgumentError(
                    f"The output {self.path} is or overlaps the input {path}. Inputs are never "
                    "overwritten: choose another output path."
                )
        for parent in self.path.parents:
            if (isinstance(parent, Path) and parent.is_file()) or _holds_array(parent):
                raise ArgumentError(
                    f"The output {self.path} lies inside {parent}, which is a file or a Zarr "
                    "array. Choose another output path."
                )

    def check_capacity(self, size: int) -> None:
        """Refuse what even an empty disk could not hold. Free space is checked with the plan."""
        if isinstance(self.path, Url):
            return
        place = next((parent for parent in self.path.parents if parent.exists()), self.path)
        if 0 < (capacity := shutil.disk_usage(place).total) < size:
            raise DiskSpaceError(
                f"The result takes {format_size(size)} of disk space, and the whole disk of "
                f"{place} holds {format_size(capacity)}. Choose another disk, or a narrower dtype."
            )

    def check_replaceable(self, overwrite: bool) -> None:
        if not self.path.exists():
            return
        if problem := self._obstacle():
            raise OutputExistsError(
                f"{self.path} {problem}, so it is never overwritten. Choose another output path, "
                "or remove it yourself."
            )
        if not overwrite and (self.path.is_file() or folder_at(self.path).names()):
            raise OutputExistsError(
                f"{self.path} already exists. Pass overwrite=True (--overwrite) to replace it, "
                "or choose another output path."
            )

    def _obstacle(self) -> str | None:
        if self.format != "zarr":
            return None if self.path.is_file() else "is not a regular file"
        path = self.path
        if path.is_file() if isinstance(path, Url) else not path.is_dir():
            return "is a file, not a Zarr array"
        if isinstance(path, Path) and (os.path.ismount(path) or path.samefile(".")):
            return "is a mount point or the current folder"
        if folder_at(path).names() and not _holds_array(path):
            return "is a folder that is not a Zarr array"
        unexpected = self._unexpected_entry(
            bool(kind_of(folder_at(path))), loose_files(folder_at(path))
        )
        return unexpected and f"holds {unexpected}, which is no part of a Zarr array"

    def _unexpected_entry(self, is_group: bool, files: Collection[str]) -> str | None:
        if isinstance(self.path, Url):
            keys = list(self.path.entries())
        else:
            keys = [str(inner.relative_to(self.path)) for inner in self.path.rglob("*")]
        for key in sorted(set(keys).difference(files)):
            parts = set(key.split("/")) - (_MEMBERS if is_group else set())
            if not all(map(_PART_OF_AN_ARRAY.fullmatch, parts)):
                return key
        return None

    def clear_half_published(self) -> None:
        """Remove the objects of a run that stopped between deleting and writing the metadata."""
        path = self.path
        if isinstance(path, Url) and self.format == "zarr" and not path.is_file():
            files = [name for name in path.names() if LOOSE_FILE.fullmatch(name)]
            if not is_described(path) and not self._unexpected_entry(
                True, files if (path / "factors").exists() else ()
            ):
                path.remove()


def workspace_path(destination: Place) -> Place:
    if isinstance(destination, Url):
        return replace(destination, location=f"{destination.location}.tilerank-partial")
    return Path(f"{destination}.tilerank-partial")


def _linked(one: Place, other: Place) -> bool:
    if not (isinstance(one, Path) and isinstance(other, Path)):
        return False
    return one.exists() and other.exists() and one.samefile(other)


def _holds_array(path: Place) -> bool:
    """Tell whether `path` is a Zarr array, or a group that tilerank wrote."""
    try:
        if (path / ".zarray").is_file() or (path / CHECKSUMS).is_file():
            return True
        if kind_of(folder_at(path)):
            return True
        return bool(read_document(folder_at(path), METADATA)["node_type"] == "array")
    except (ValueError, KeyError, TypeError, OSError):
        return False
