"""One fast pass over a text file, which finds its shape and dtype and where its rows lie."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tilerank.buffers import DType
from tilerank.errors import FormatError
from tilerank.storage.paths import Place
from tilerank.units import KiB, MiB, format_size

LONGEST_LINE = 64 * MiB
_SEGMENT = 256 * KiB
_IN_INTEGERS = b"0123456789+- \t,;|"
_BLANK = b" \t,;\x0b\x0c\x1a\x1c\x1d\x1e\x1f\x85\xa0"
"""Separators, DOS's end-of-file mark, and all else that NumPy takes for white space."""
_LONG_INTEGER = re.compile(rb"(?<![-\d])\d{19,20}(?!\d)")
_COMMENT = re.compile(rb"#(?!N/A|[A-Z/0]+[!?]|INF|IND|[QS]NAN)")
"""Not a spreadsheet's #N/A or #DIV/0!, nor the 1.#INF of old C libraries: those are values."""


@dataclass(frozen=True, slots=True)
class Segment:
    """Whole lines that are parsed together."""

    offset: int
    size: int
    first_line: int
    first_row: int
    rows: int


@dataclass(frozen=True)
class Survey:
    segments: list[Segment]
    columns: int
    delimiter: bytes | None
    """None for any run of spaces and tabs."""
    dtype: DType


def survey(path: Place) -> Survey:
    segments: list[Segment] = []
    delimiter, columns, line, row = None, 0, 1, 0
    integers, unsigned, complex_ = True, False, False
    for offset, data in _whole_lines(path):
        lines = data.splitlines()
        rows = [content for content in map(without_comment, lines) if content]
        if rows:
            if not segments:
                delimiter = _delimiter(rows[0])
                columns = _count_fields(rows[0], delimiter)
            segments.append(Segment(offset, len(data), line, row, len(rows)))
            body = b" ".join(rows)
            complex_ = complex_ or b"j" in body
            integers = integers and not body.translate(None, _IN_INTEGERS)
            if integers and not unsigned:
                unsigned = any(int(word) >= 2**63 for word in _LONG_INTEGER.findall(body))
        line, row = line + len(lines), row + len(rows)
    if not segments:
        raise FormatError(f"{path} holds no numbers. Check that it is the file you meant.")
    name = "complex128" if complex_ else "float64"
    if integers:
        name = "uint64" if unsigned else "int64"
    return Survey(segments, columns, delimiter, np.dtype(name))


def without_comment(line: bytes) -> bytes:
    """A line's data, or nothing for a blank line, a comment or a spreadsheet's empty row."""
    if b"#" in line and (comment := _COMMENT.search(line)):
        line = line[: comment.start()]
    return line.rstrip(_BLANK)


def _delimiter(row: bytes) -> bytes | None:
    """Tabs count one by one, so that an empty cell is noticed, unless spaces separate too."""
    marks = [b";", b",", b"|", *([] if re.search(rb"\S +\S", row) else [b"\t"])]
    return next((mark for mark in marks if mark in row), None)


def _count_fields(row: bytes, delimiter: bytes | None) -> int:
    if delimiter:
        return row.count(delimiter) + 1
    return sum(1 for _ in re.finditer(rb"\S+", row))


def _whole_lines(path: Place) -> Iterator[tuple[int, bytes]]:
    with path.open("rb") as file:
        offset = len(codecs.BOM_UTF8) if file.read(3) == codecs.BOM_UTF8 else 0
        file.seek(offset)
        pending: list[bytes] = []
        while block := file.read(_SEGMENT):
            # A final CR may be half of a CRLF.
            end = max(block.rfind(b"\n"), block.rfind(b"\r", 0, -1)) + 1
            if end:
                data, pending = b"".join([*pending, block[:end]]), []
                yield offset, data
                offset += len(data)
            pending.append(block[end:])
            if len(pending) * _SEGMENT > LONGEST_LINE + _SEGMENT:
                raise FormatError(
                    f"{path} has a line longer than the limit of {format_size(LONGEST_LINE)}. "
                    "Save the matrix as .npy or Zarr, or with one row on each line."
                )
        if data := b"".join(pending):
            yield offset, data
