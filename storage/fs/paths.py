"""Resolving what a user typed to a path or URL that means the same in every process."""

import os
import re
import stat
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

from tilerank.errors import ArgumentError, NotFoundError
from tilerank.storage.fs import posix
from tilerank.storage.fs.folder import LocalFolder
from tilerank.storage.fs.remote.url import ARRAY_METADATA, Url

Location: TypeAlias = str | os.PathLike[str] | Url
Place: TypeAlias = Path | Url
StorageOptions: TypeAlias = Mapping[str, Any] | None


def locate(location: Location, options: StorageOptions = None) -> Place:
    """Resolve a location to an absolute path or a `Url`. `options` are fsspec's, for a URL."""
    if isinstance(location, Url):
        return location
    if not isinstance(options, Mapping | None):
        raise ArgumentError("storage_options is not a mapping. Give a dict of fsspec's options.")
    if not isinstance(location, str | os.PathLike) or not (text := os.fspath(location)):
        raise ArgumentError(f"{location!r} is not a path. Give a string or a pathlib.Path.")
    if re.match(r"[a-z][a-z0-9+.:-]*://", text := text.removeprefix("file://"), re.IGNORECASE):
        return Url.parse(text, options or {})
    if "\0" in text:
        raise ArgumentError(f"{text!r} is not a path, since it holds a zero byte. Remove that.")
    if re.match(r"(s3|gs|gcs|az|abfs|https?):/", text):
        raise ArgumentError("pathlib has turned a URL's // into /. Give the URL as a string.")
    try:
        return Path(os.path.realpath(os.path.expanduser(text)))
    except FileNotFoundError:
        raise NotFoundError(
            f"The working folder has been deleted, so {text} names nothing. Change to a folder "
            "that exists, or give an absolute path."
        ) from None


def folder_at(place: Place) -> LocalFolder | Url:
    return place if isinstance(place, Url) else LocalFolder(place)


def is_described(place: Place) -> bool:
    """Whether it has the metadata of a Zarr array, or of a group of version 3."""
    return any((place / name).is_file() for name in ARRAY_METADATA)


def is_inside(place: Place, other: Place) -> bool:
    """Tell whether `place` is `other` or lies under it.

    The endpoints of URLs are ignored, since two endpoints may serve one store.
    """
    inner, outer = (p.canonical if isinstance(p, Url) else str(p) for p in (place, other))
    return f"{inner}/".startswith(f"{outer.rstrip('/')}/")


def stored_size(place: Place) -> int:
    if isinstance(place, Url):
        return sum(entry.size for entry in place.entries().values())
    return posix.size_on_disk(place)


def is_pipe(location: object) -> bool:
    """Tell whether a location is a pipe, or a nameless file such as a shell's here-document."""
    if isinstance(location, str | os.PathLike):
        with suppress(OSError, ValueError):
            status = os.stat(location)
            is_nameless = stat.S_ISREG(status.st_mode) and not status.st_nlink
            return stat.S_ISFIFO(status.st_mode) or is_nameless
    return False
