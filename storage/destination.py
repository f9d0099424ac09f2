"""An output path: what may be written there, and the one step that puts a result in place."""

from __future__ import annotations

import json
import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import filterfalse
from pathlib import Path
from typing import Literal

from tilerank.errors import ArgumentError, DiskSpaceError, OutputExistsError, storage_errors
from tilerank.storage.bllr.header import FACTORS, INDEX, ORDERS, holds_factors
from tilerank.storage.folder import LocalFolder
from tilerank.storage.manifest import CHECKSUMS, METADATA
from tilerank.storage.paths import local_path
from tilerank.storage.posix import exchange, sync_directory
from tilerank.units import format_size

Format = Literal["zarr", "npy", "text"]

DELIMITERS = {".txt": " ", ".dat": " ", ".csv": ",", ".tsv": "\t"}
_OTHER_FORMATS = re.compile(
    r"\.(npz|h5|hdf5?|nc|mat|mtx|parquet|safetensors|xlsx?|json|pkl|pt|bin|raw|zip|gz|bz2|xz|zst)"
)
_PART_OF_AN_ARRAY = re.compile(
    rf"{re.escape(METADATA)}|{re.escape(CHECKSUMS)}|\.z(array|attrs|metadata)|\.DS_Store"
    r"|(c|\d+)(\.\d+)*(\.\w+\.partial)?"
)
_MEMBERS = {FACTORS, INDEX, *ORDERS}


@dataclass(frozen=True)
class Destination:
    path: Path
    format: Format
    delimiter: str = " "

    @staticmethod
    def at(location: str | os.PathLike[str]) -> Destination:
        """The suffix decides the format; any that names no other format means Zarr."""
        path, suffix = local_path(location), Path(location).suffix.lower()
        if _OTHER_FORMATS.fullmatch(suffix):
            raise ArgumentError(
                f"Cannot write {path}: {suffix} output is not supported. "
                f"Use .zarr, .npy or text ({', '.join(DELIMITERS)})."
            )
        if suffix in DELIMITERS:
            return Destination(path, "text", DELIMITERS[suffix])
        return Destination(path, "npy" if suffix == ".npy" else "zarr")

    def check_apart_from(self, inputs: Sequence[Path], scratch: Path | None) -> None:
        for path in (self.path, workspace_path(self.path), *inputs):
            if scratch and scratch.is_relative_to(path):
                raise ArgumentError(
                    f"The scratch folder {scratch} lies inside {path}. Choose one apart from the "
                    "inputs and the output."
                )
        for path in inputs:
            nested = path.is_relative_to(self.path) or self.path.is_relative_to(path)
            if nested or (self.path.exists() and path.exists() and self.path.samefile(path)):
                raise ArgumentError(
                    f"The output {self.path} is or overlaps the input {path}. Inputs are never "
                    "overwritten: choose another output path."
                )
        for parent in self.path.parents:
            if parent.is_file() or _is_array(parent):
                raise ArgumentError(
                    f"The output {self.path} lies inside {parent}, which is a file or a Zarr "
                    "array. Choose another output path."
                )

    def check_capacity(self, size: int) -> None:
        """Refuse what even an empty disk could not hold. Free space is checked with the plan."""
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
        if not overwrite and not (self.path.is_dir() and not os.listdir(self.path)):
            raise OutputExistsError(
                f"{self.path} already exists. Pass overwrite=True (--overwrite) to replace it, "
                "or choose another output path."
            )

    def _obstacle(self) -> str | None:
        if self.format != "zarr":
            return None if self.path.is_file() else "is not a regular file"
        if not self.path.is_dir():
            return "is a file, not a Zarr array"
        if os.path.ismount(self.path) or self.path == Path.cwd():
            return "is a mount point or the current folder"
        if os.listdir(self.path) and not _is_array(self.path):
            return "is a folder that is not a Zarr array"
        members = _MEMBERS if holds_factors(LocalFolder(self.path)) else set()
        for directory, folders, files in os.walk(self.path):
            for name in filterfalse(_PART_OF_AN_ARRAY.fullmatch, {*folders, *files} - members):
                stranger = Path(directory, name).relative_to(self.path)
                return f"holds {stranger}, which is no part of a Zarr array"
        return None

    def publish(self, result: Path, trash: Path) -> None:
        """Put a finished file or folder in place. The old content ends up at `trash`.

        Readers see the old content or the new. Only on file systems that cannot swap two
        folders is there an instant with neither, and after a kill then, a rerun publishes.
        """
        with storage_errors(f"write {self.path}"):
            if not self.path.is_dir():
                result.replace(self.path)
            elif exchange(result, self.path):
                result.rename(trash)
            else:
                self.path.rename(trash)
                try:
                    result.rename(self.path)
                except BaseException:
                    if not self.path.exists():
                        trash.rename(self.path)
                    raise
            sync_directory(self.path.parent)


def workspace_path(destination: Path) -> Path:
    return Path(f"{destination}.tilerank-partial")


def _is_array(path: Path) -> bool:
    """A store of factors counts as one."""
    if os.path.isfile(path / ".zarray") or os.path.isfile(path / CHECKSUMS):
        return True
    try:
        if holds_factors(LocalFolder(path)):
            return True
        return bool(json.loads(LocalFolder(path).get(METADATA) or b"")["node_type"] == "array")
    except (ValueError, KeyError, TypeError, OSError):
        return False
