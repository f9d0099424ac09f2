"""The files of one matrix: those in a folder, those that a pattern matches, or those in a list."""

import os
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

from tilerank.errors import FormatError, IncompleteError, NotFoundError, ShapeError
from tilerank.sharing import share
from tilerank.storage.commit.destination import DELIMITERS
from tilerank.storage.formats.files.recognition import open_file
from tilerank.storage.formats.files.stream import Stream
from tilerank.storage.formats.opened import Opened
from tilerank.storage.formats.opening import PlainFolderError, open_path
from tilerank.storage.formats.reading import Reading, listed
from tilerank.storage.formats.spool import spooled
from tilerank.storage.fs.failures import storage_errors
from tilerank.storage.fs.paths import (
    Location,
    Place,
    StorageOptions,
    folder_at,
    is_pipe,
    locate,
    stored_size,
)
from tilerank.storage.fs.remote.url import REQUESTS, Url
from tilerank.storage.stores.labels import labels_of
from tilerank.storage.stores.metadata import check_no_dangling_link
from tilerank.units import count

_IGNORED = re.compile(
    r"[._].*|.*\.(crc\d*c?|md5(sum)?|sha\d*(sum)?|bim|fam)|.*(_\$folder\$|~)|thumbs\.db|desktop\.ini"
    r"|((md5|sha\d*)(sums?)?|checksums?|readme|licen[cs]e)(\.(txt|md|rst))?|(dataset_info|state)\.json",
    re.I,
)
_UNFINISHED = re.compile(
    r"_temporary|(?!\d+\.part$).*\.(tilerank-partial|part|partial|crdownload|incomplete)"
)
"""Dask's finished parts of a table have names like 07.part."""
_COUNTED = re.compile(r"([^.]*?)\d+[-_]of[-_](\d+)(?!.*\.(?:crc|md5|sha))")
_LONGEST_HEADER = 2**22
_PATTERN = re.compile(r"[*?[]")


def is_location(source: Any) -> bool:
    """Whether it is a path or URL, or a list of those."""
    given = source if isinstance(source, list | tuple) and source else [source]
    return all(isinstance(each, str | os.PathLike | Url) for each in given)


def open_shards(
    given: Location | Sequence[Location],
    reading: Reading,
    options: StorageOptions,
    scratch: Place | None = None,
) -> list[Opened]:
    """Open the files of one matrix in order. Their columns must agree, though in any order."""
    locations = [given] if isinstance(given, str | os.PathLike | Url) else given
    shards = [each for at in locations for each in _open(at, reading, options, scratch)]
    # A filter leaves parts without rows, whose columns may have lost their types and lengths.
    shards = [shard for shard in shards if shard.window.shape[0]] or shards
    if len(shards) == 1:
        return shards
    if all(shard.format.startswith("svmlight") for shard in shards):
        from tilerank.storage.formats.text.svmlight import aligned

        shards = aligned(shards)
    _check_columns(shards)
    said = set[str]()
    for source in (shard.window.base for shard in shards):  # Said once if it holds for many.
        if (note := re.sub(r"[\d,]+ ×", "", source.note.partition(": ")[2])) in said:
            source.note, source.omits = "", False
        said.add(note)
    return shards


def _open(
    location: Location, reading: Reading, options: StorageOptions, scratch: Place | None
) -> list[Opened]:
    if is_pipe(location):
        return [spooled(str(location), scratch, lambda copy: open_path(copy, reading))]
    place = locate(location, options)
    with storage_errors(f"read {place}"):
        if not (_PATTERN.search(str(place)) and not place.exists()):
            return _open_place(place, reading)
        if not (matches := list(_matching(place))):
            raise NotFoundError(f"{place} does not exist, and matches no file. Check the path.")
        return _open_all(matches, reading)


def _open_place(place: Place, reading: Reading) -> list[Opened]:
    try:
        return [open_path(place, reading)]
    except PlainFolderError:
        if not (members := _members(place)):
            raise
    shards = _open_all(members, reading)
    (first := shards[0].window.base).made_from += (place,)
    if (column := re.match(r"(\w+)=", members[0].name)) and not members[0].is_file():
        first.note = (
            f"{place}: left out the column {column[1]}, which only the folders' names hold"
        ) + f". {first.note}" * bool(first.note)
        first.omits = True
    return shards


def _open_all(places: list[Place], reading: Reading) -> list[Opened]:
    found: dict[int, list[Opened]] = {}

    def one(number: int) -> None:
        place = places[number]
        is_plain = reading.columns is None and place.is_file()  # Then it is no store.
        try:
            found[number] = [open_file(place, reading)] if is_plain else _open_place(place, reading)
        except FormatError:
            found[number] = []
            if not (place.is_file() and _is_header(place, places)):
                raise

    _check_none_lacking(places)
    share(one, range(len(places)), REQUESTS // 2 if isinstance(places[0], Url) else 1)
    return [shard for number in range(len(places)) for shard in found[number]]


def _is_header(place: Place, others: list[Place]) -> bool:
    """Whether it is a part of a table without rows: one line, with which another part begins."""
    text = Stream(place).head(_LONGEST_HEADER)
    is_line = text.endswith(b"\n") and text.count(b"\n") == 1 and len(text) < _LONGEST_HEADER
    heads = (Stream(other).head(len(text) + 1) for other in others if other.is_file())
    return is_line and any(head.startswith(text) and head != text for head in heads)


def _members(folder: Place, pattern: str = "*") -> list[Place]:
    every = folder_at(folder).names()
    names = [name for name in every if fnmatchcase(name, pattern)]
    busy = (n for n in names if _UNFINISHED.fullmatch(n) and (pattern == "*" or n[0] != "_"))
    if unfinished := next(busy, None):
        raise IncompleteError(
            f"{folder} holds {unfinished}, so it is still being written, or its writer has failed. "
            "Wait for it, or give a pattern such as '*.parquet' that leaves that out."
        )
    places, is_from_spark = [], "_SUCCESS" in every
    wanted = (n for n in names if pattern[0] == "_" or not _IGNORED.fullmatch(n))
    for name in sorted(wanted, key=_natural_key):
        check_no_dangling_link(folder, name)
        # Spark leaves an empty file of text for a partition without rows.
        is_text = (place := folder / name).suffix in ("", *DELIMITERS) and is_from_spark
        if not (is_text and place.is_file() and not stored_size(place)):
            places.append(place)
    return places


def _matching(pattern: Place) -> Iterator[Place]:
    if not _PATTERN.search(str(pattern)) or not pattern.parents or pattern.exists():
        yield from [pattern] * pattern.exists()
        return
    for parent in _matching(pattern.parents[0]):
        if pattern.name == "**":
            yield from _folders(parent)
        elif _PATTERN.search(pattern.name):
            yield from _members(parent, pattern.name)
        elif (parent / pattern.name).exists():
            yield parent / pattern.name


def _folders(root: Place) -> Iterator[Place]:
    yield root
    for member in _members(root):
        yield from () if member.is_file() else _folders(member)


def _natural_key(name: str) -> tuple[list[Any], str]:
    """The key that sorts the numbers in names as numbers."""
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if number % 2 else part for number, part in enumerate(parts)], name


def _check_none_lacking(places: Sequence[Place]) -> None:
    """Raise if names such as train-00001-of-00004 show that files are missing."""
    for folder, stem in {(place.parents[0], _stem(place.name)) for place in places}:
        present = sum(_stem(name) == stem for name in folder_at(folder).names()) if stem else 0
        if stem and present < int(stem[1]):
            raise NotFoundError(
                f"{folder} has {present:,} of the {int(stem[1]):,} files named {stem[0]}*. Fetch "
                "the others, or give a list of those that you mean."
            )


def _stem(name: str) -> tuple[str, ...]:
    return found.groups() if (found := _COUNTED.match(name)) else ()


def _check_columns(shards: Sequence[Opened]) -> None:
    first, named = shards[0], None
    for shard in shards:
        name, width = shard.window.base.name, shard.window.shape[1]
        labels = labels_of(shard.window, 1)
        own = None if labels is None else set(labels)
        named = named or (own and (name, own))
        if own and named and own != named[1]:
            lacks, adds = sorted(named[1] - own), sorted(own - named[1])
            differences = [f"lacks {listed(lacks, 5)}"] * bool(lacks)
            differences += [f"has {listed(adds, 5)}"] * bool(adds)
            problem = f"differs in its columns from {named[0]}: it {' and '.join(differences)}"
        elif (shard.ndim, width) != (first.ndim, first.window.shape[1]):
            problem = f"{_columns(shard)}, and {first.window.base.name} {_columns(first)}"
        else:
            continue
        raise ShapeError(
            f"{name} {problem}. The files of one matrix must have the same columns. Give a pattern "
            "or a list that leaves it out, or join by columns with tr.concatenate(parts, axis=1)."
        )


def _columns(shard: Opened) -> str:
    return f"has {count(shard.window.shape[1], 'column')}" if shard.ndim == 2 else "is a vector"
