"""Zarr's documents of JSON, read in bounded memory whatever their attributes hold."""

import json
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from tilerank.errors import DamagedError
from tilerank.storage.core import cf
from tilerank.storage.fs.folder import Folder
from tilerank.storage.fs.paths import Place, folder_at
from tilerank.storage.fs.stamp import stamp
from tilerank.storage.stores.json_scan import json_members
from tilerank.units import KiB

_LARGEST_WHOLE = 256 * KiB
"""A document of up to this size is parsed whole."""
_WANTED = {"tilerank", "encoding-type", "shape", "_index", "_ARRAY_DIMENSIONS", *cf.ATTRIBUTES}
"""The attributes that a larger document keeps."""


def read_document(folder: Folder, key: str) -> dict[str, Any]:
    """Parse a JSON document. Raises `ValueError` if it is absent, or is not a JSON object."""
    text = folder.get(key, _LARGEST_WHOLE + 1) or b""
    if not text:
        check_no_dangling_link(folder.path, key)
    elif len(text) > _LARGEST_WHOLE:
        span, version = range(folder.get_into(key, []) or 0), stamp(folder.path / key) or object()
        text = _abridged(folder.path, key, span, version)
    try:
        return dict(json.loads(text))
    except (TypeError, RecursionError) as error:
        raise ValueError(error) from None


def read_attributes(folder: Folder) -> dict[str, Any]:
    """Read the attributes of an array or a group. Raises `ValueError` if they are damaged."""
    with suppress(ValueError, TypeError):
        return dict(read_document(folder, "zarr.json").get("attributes") or {})
    try:
        return read_document(folder, ".zattrs")
    except ValueError:
        if folder.get(".zattrs", 1) is None:
            return {}
        raise


def check_no_dangling_link(root: Any, key: str) -> None:
    """Raise if `key` or a folder above it is a broken link, as in a dataset not yet fetched."""
    for part in (key, *Path(key).parents[:-1]) if isinstance(root, Path) else ():
        if (link := root / part).is_symlink() and not link.exists():
            raise DamagedError(
                f"{link} is a link to {link.readlink()}, which is missing. Fetch the whole "
                "dataset, as with `datalad get` or `git annex get`, or restore the link's target."
            )


@lru_cache(8)
def _abridged(place: Place, key: str, span: range, version: object) -> bytes:
    """The object in that span, without consolidated metadata and unwanted attributes."""
    read = partial(_read, folder_at(place), key)

    def abridged(span: range, is_attributes: bool) -> bytes:
        kept = []
        for name, value in json_members(read, span):
            if name in _WANTED if is_attributes else name != "consolidated_metadata":
                text = abridged(value, True) if name == "attributes" else read(value)
                kept.append(b'"%s":%s' % (name.encode(), text))
        return b"{%s}" % b",".join(kept)

    return abridged(span, key == ".zattrs")


def _read(folder: Folder, key: str, span: range) -> bytes:
    folder.get_into(key, [buffer := np.zeros(len(span), np.uint8)], span.start)
    return buffer.tobytes()
