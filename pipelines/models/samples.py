"""Inputs for a model, with labels if there are any: a text file, a table or a folder of images."""

from __future__ import annotations

import csv
import io
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tilerank.errors import FormatError, NotFoundError, storage_errors
from tilerank.units import MiB

_LARGEST = 256 * MiB
_IMAGES = {".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm"}
_INPUTS, _LABELS = ("sentence", "text", "tokens", "file"), ("label", "tags")
_MARKS = {b"\xff\xfe\0\0": "utf-32", b"\0\0\xfe\xff": "utf-32"}
_MARKS |= {b"\xff\xfe": "utf-16", b"\xfe\xff": "utf-16"}


@dataclass(frozen=True)
class Samples:
    path: Path
    inputs: list[str]
    """Texts, or the paths of images."""
    labels: list[str] | None = None
    are_images: bool = False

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
        names, labels = _columns(table)
        if labels is None:
            raise FormatError(f"{table} needs a header row with the columns file and label.")
        return Samples(folder, [str(folder / name) for name in names], labels, True)
    paths = (path for path in folder.rglob("*") if path.suffix.lower() in _IMAGES)
    visible = (p for p in paths if not any(n[0] == "." for n in p.relative_to(folder).parts))
    return Samples(folder, sorted(map(str, visible)), None, True)


def _columns(path: Path) -> tuple[list[str], list[str] | None]:
    """A table's inputs and labels, or else the lines."""
    text = re.sub("\r\n?", "\n", _text(path)).lstrip("\n").rstrip("\x1a")
    for delimiter in "\t,;":
        header = [n.strip(' "').lower() for n in text.partition("\n")[0].split(delimiter)]
        if inputs := [header.index(name) for name in _INPUTS if name in header]:
            if len(header) == 1 and delimiter != ";":
                continue
            rows = _rows(path, text, delimiter if len(header) > 1 else "\t", header)
            labels = [header.index(name) for name in _LABELS if name in header]
            found = [[row[column].strip() for row in rows] for column in inputs[:1] + labels[:1]]
            return found[0], found[1] if labels else None
    return [line.strip() for line in text.split("\n") if line.strip()], None


def _rows(path: Path, text: str, delimiter: str, header: list[str]) -> list[list[str]]:
    """Between tabs, a quote is mostly text. It quotes only if it does so throughout the file."""
    rows: list[tuple[int, list[str]]] = []
    try:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True)
        rows = [(reader.line_num, row) for row in reader]
    except csv.Error as error:
        if delimiter != "\t":
            raise FormatError(f"{path}, line {reader.line_num}: {error}. Correct it.") from None
    if delimiter == "\t" and (not rows or re.search(r'[^\t\n"]"[^\t\n"]|(^|\t)"\s', text, re.M)):
        rows = [(number, line.split("\t")) for number, line in enumerate(text.split("\n"), 1)]
    rows = [(number, row) for number, row in rows[1:] if "".join(row).strip()]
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
    marked = [encoding for mark, encoding in _MARKS.items() if data.startswith(mark)]
    for encoding in marked[:1] or ("utf-8-sig", "cp1252"):
        with suppress(UnicodeError):
            if "\0" not in (text := data.decode(encoding)):
                return text
    raise FormatError(f"{path} is not text in a known encoding. Save it as UTF-8.")
