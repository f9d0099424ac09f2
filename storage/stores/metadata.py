"""Zarr's documents of JSON, read in bounded memory whatever their attributes hold."""

import json
import re
from collections.abc import Callable, Iterator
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
from tilerank.units import KiB

_BLOCK = 256 * KiB
"""A document of up to this size is parsed whole."""
_WANTED = {"tilerank", "encoding-type", "shape", "_index", "_ARRAY_DIMENSIONS", *cf.ATTRIBUTES}
"""The attributes that a larger document keeps."""
_NAME = re.compile(rb'\s*"([^"\\]*(?:\\.[^"\\]*)*)"\s*:')
_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1


def read_document(folder: Folder, key: str) -> dict[str, Any]:
    """Raises `ValueError` if it is absent, or is not a JSON object."""
    text = folder.get(key, _BLOCK + 1) or b""
    if not text:
        check_no_dangling_link(folder.path, key)
    elif len(text) > _BLOCK:
        span, version = range(folder.get_into(key, []) or 0), stamp(folder.path / key) or object()
        text = _abridged(folder.path, key, span, version)
    try:
        return dict(json.loads(text))
    except (TypeError, RecursionError) as error:
        raise ValueError(error) from None


def read_attributes(folder: Folder) -> dict[str, Any]:
    """Of an array or a group, in either version. Raises `ValueError` if they are damaged."""
    with suppress(ValueError, TypeError):
        return dict(read_document(folder, "zarr.json").get("attributes") or {})
    try:
        return read_document(folder, ".zattrs")
    except ValueError:
        if folder.get(".zattrs", 1) is None:
            return {}
        raise


def read_member(read: Callable[[range], bytes], span: range, name: str) -> Any:
    """Parse one small member of the JSON object in a span, or return None if it has none."""
    value = next((value for found, value in json_members(read, span) if found == name), None)
    return None if value is None else json.loads(read(value[:_BLOCK]))


def check_no_dangling_link(root: Any, key: str) -> None:
    """Something absent may be legal, but not something that is known and was not fetched."""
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


def json_members(read: Callable[[range], bytes], span: range) -> Iterator[tuple[str, range]]:
    """The name of each member of an object, and where its value lies."""
    depth, quoted, escaped, name, start = 0, False, False, None, 0
    for offset in span[::_BLOCK]:
        data = read(range(offset, span.stop)[: _BLOCK + 4 * KiB])
        text = (b"\\" * escaped + data[:_BLOCK]).replace(b"\\\\", b"  ").replace(b'\\"', b"  ")
        codes = np.frombuffer(text[escaped:], np.uint8)
        inside = np.logical_xor.accumulate(codes == ord('"')) ^ quoted
        steps = _STEPS[codes] * ~inside
        depths = depth + steps.cumsum(dtype=np.int32)
        begins = (depths == 1) & ((steps > 0) | ((codes == ord(",")) & ~inside))
        for at in np.flatnonzero(begins | ((depths == 0) & (steps < 0))).tolist():
            if name is not None:
                yield name, range(start, offset + at)
            found = _NAME.match(data, at + 1)
            name, start = (found[1].decode(), offset + found.end()) if found else (None, 0)
        depth, quoted, escaped = int(depths[-1]), bool(inside[-1]), text.endswith(b"\\")
    if depth or quoted:
        raise ValueError("it is cut short")


def _read(folder: Folder, key: str, span: range) -> bytes:
    folder.get_into(key, [buffer := np.zeros(len(span), np.uint8)], span.start)
    return buffer.tobytes()
