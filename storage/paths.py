"""From what a user typed to a place that means the same in every process."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np

from tilerank.buffers import Array
from tilerank.errors import ArgumentError
from tilerank.storage import posix
from tilerank.storage.folder import LocalFolder
from tilerank.storage.remote.url import RemoteFile, Url
from tilerank.units import MiB

Location: TypeAlias = str | os.PathLike[str] | Url
Place: TypeAlias = Path | Url
StorageOptions: TypeAlias = Mapping[str, Any] | None

_LARGEST_REQUEST = 4 * MiB


def locate(location: Location, options: StorageOptions = None) -> Place:
    """`options` are fsspec's, and matter only for a URL."""
    if isinstance(location, Url):
        return location
    if not isinstance(options, Mapping | None):
        raise ArgumentError("storage_options is not a mapping. Give a dict of fsspec's options.")
    if not isinstance(location, str | os.PathLike) or not (text := os.fspath(location)):
        raise ArgumentError(f"{location!r} is not a path. Give a string or a pathlib.Path.")
    if re.match(r"[a-z][a-z0-9+.:-]*://", text := text.removeprefix("file://"), re.IGNORECASE):
        return Url.parse(text, options or {})
    if re.match(r"(s3|gs|gcs|az|abfs|https?):/", text):
        raise ArgumentError("pathlib has turned a URL's // into /. Give the URL as a string.")
    return Path(os.path.realpath(os.path.expanduser(text)))


def folder_at(place: Place) -> LocalFolder | Url:
    return place if isinstance(place, Url) else LocalFolder(place)


def is_inside(place: Place, other: Place) -> bool:
    """Or the same. Two endpoints may be one store, so they are not told apart."""
    return f"{place}/".startswith(f"{str(other).rstrip('/')}/")


def stored_size(place: Place) -> int:
    if isinstance(place, Url):
        return sum(entry.size for entry in place.entries().values())
    return posix.size_on_disk(place)


def file_size(file: BinaryIO) -> int:
    return file.size if isinstance(file, RemoteFile) else os.fstat(file.fileno()).st_size


def read_at(file: BinaryIO, buffer: Array, offset: int) -> int:
    """Fill a byte buffer from an offset. Returns fewer bytes only at the end of the file."""
    if not isinstance(file, RemoteFile):
        return posix.read_at(file.fileno(), buffer, offset)
    file.seek(offset)
    done = 0
    while done < len(buffer) and (data := file.read(min(_LARGEST_REQUEST, len(buffer) - done))):
        buffer[done : done + len(data)] = np.frombuffer(data, np.uint8)
        done += len(data)
    return done
