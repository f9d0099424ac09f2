"""Inputs for a model, with labels if there are any: a text file, a table or a folder of images."""

from __future__ import annotations

import csv
import io
import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from tilerank.decoding import file_text
from tilerank.errors import FormatError, NotFoundError
from tilerank.storage.fs.failures import storage_errors
from tilerank.units import MiB

_LARGEST, _TITLES = 256 * MiB, 10
_IMAGES = {".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm"}
_INPUTS, _LABELS = ("sentence", "text", "tokens", "file"), ("label", "labels", "tags", "ner_tags")
_PAIRS = [("question", "sentence"), ("premise", "hypothesis"), ("query", "passage")]
_PAIRS += [(f"{name}1", f"{name}2") for name in ("sentence", "question", "text")]
_COUNTERS = {"", "id", "idx", "index"}


@dataclass(frozen=True)
class Samples:
    path: Path
    inputs: list[str]
    """Texts, or the paths of images."""
    labels: list[str] | None = None
    seconds: list[str] | None = None
    """The second text of each pair, if the samples are pairs."""
    are_images: bool = False

    @property
    def texts(self) -> list[Any]:
        return list(zip(self.inputs, self.seconds, strict=True) if self.seconds else self.inputs)

    def part(self, rows: slice) -> Samples:
        inputs, labels, seconds = (x and x[rows] for x in (self.inputs, self.labels, self.seconds))
        return replace(self, inputs=inputs or [], labels=labels, seconds=seconds)

    @staticmethod
    def read(location: str | os.PathLike[str]) -> Samples:
        path = Path(location).expanduser()
        if not path.exists():
            raise NotFoundError(f"{path} does not exist. Give a text file or a folder of images.")
        with storage_errors(f"read {path}"):
            found = _images(path) if path.is_dir() else Samples(path, *_columns(path))
        if not found.inputs:
            what = "image" if found.are_images else "text"
            raise FormatError(f"{path} holds no {what}. Give some of the model's typical inputs.")
        return found


def _images(folder: Path) -> Samples:
    for table in filter(Path.is_file, (folder / "labels.tsv", folder / "labels.csv")):
        names, labels, _ = _columns(table)
        if labels is None:
            raise FormatError(f"{table} needs a header row with the columns file and label.")
        return Samples(folder, [str(folder / name) for name in names], labels, are_images=True)
    paths = (path for path in folder.rglob("*") if path.suffix.lower() in _IMAGES)
    visible = (p for p in paths if not any(n[0] == "." for n in p.relative_to(folder).parts))
    return Samples(folder, sorted(map(str, visible)), are_images=True)


def _columns(path: Path) -> tuple[list[str], list[str] | None, list[str] | None]:
    """Return a table's inputs, labels and second texts, or the lines of any other text."""
    text = re.sub("\r\n?", "\n", _text(path)).lstrip("\n").rstrip("\x1a")
    first = text.split("\n", _TITLES)[:_TITLES]
    for (number, line), delimiter in product(enumerate(first), "\t,;"):
        header = [n.strip(' "').lower() for n in line.split(delimiter)]
        if number and ({*header}.isdisjoint(_INPUTS) or {*header}.isdisjoint(_LABELS)):
            continue  # Under a title, only an unmistakable header counts.
        if (len(header) > 1 or delimiter == ";") and (names := _text_columns(path, header)):
            body = "\n" * number + text.split("\n", number)[-1]
            rows = _rows(path, body, delimiter if len(header) > 1 else "\t", header)
            label = next((name for name in _LABELS if name in header), None)
            inputs, labels, seconds = (
                [row[header.index(name)].strip() for row in rows] if name else None
                for name in (names[0], label, (*names, None)[1])
            )
            return inputs or [], labels, seconds
    return [line.strip() for line in text.split("\n") if line.strip()], None, None


def _text_columns(path: Path, header: list[str]) -> tuple[str, ...]:
    """Return the names of the one or two text columns, or nothing if the line is no header."""
    for names in (*_PAIRS, *zip(_INPUTS)):
        if set(names) <= set(header):
            return names
    if set(header).isdisjoint(_LABELS) or len(header) == 1:
        return ()
    if len(others := [name for name in header if name not in {*_LABELS, *_COUNTERS}]) != 1:
        raise FormatError(
            f"Cannot tell which column of {path} holds the text. Name it text, or name a pair "
            "text1 and text2."
        )
    return tuple(others)


def _rows(path: Path, text: str, delimiter: str, header: list[str]) -> list[list[str]]:
    """Split the rows. Between tabs, quotes are text unless the whole file uses them to quote."""
    rows: list[tuple[int, list[str]]] = []
    try:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True)
        rows = [(reader.line_num, row) for row in reader]
    except csv.Error as error:
        if delimiter != "\t":
            raise FormatError(f"{path}, line {reader.line_num}: {error}. Correct it.") from None
    if delimiter == "\t" and (not rows or re.search(r'[^\t\n"]"[^\t\n"]|(^|\t)"\s', text, re.M)):
        rows = [(number, line.split("\t")) for number, line in enumerate(text.split("\n"), 1)]
    rows = [(number, row) for number, row in rows if "".join(row).strip()][1:]
    width = max(position for position, name in enumerate(header, 1) if name)
    for number, row in rows:
        if len(row) < width or "".join(row[width:]).strip():
            raise FormatError(
                f"{path}, line {number} has {len(row)} fields, and its header {width}. Correct it."
            )
    return [row for _, row in rows]


def _text(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(_LARGEST + 1) if path.stat().st_size <= _LARGEST else None
    if data is None or len(data) > _LARGEST:
        raise FormatError(f"{path} is past the limit of 256 MiB. Give a part of it.")
    with suppress(UnicodeError):
        if "\0" not in (text := file_text(data)):
            return text
    raise FormatError(f"{path} is not text in a known encoding. Save it as UTF-8.")
