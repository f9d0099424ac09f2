"""The first rows of a file, field by field, for telling titles and names from data."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np

from tilerank.caching import cached_property
from tilerank.errors import FormatError
from tilerank.storage.formats.files.stream import Stream
from tilerank.storage.formats.text import words
from tilerank.storage.formats.text.fields import Fields
from tilerank.storage.formats.text.lines import Lines, count_rows, segments
from tilerank.storage.formats.text.syntax import Syntax
from tilerank.units import KiB

MOST_LINES = 400
_FEWEST_LINES, _ENOUGH_BYTES = 8, 64 * KiB
LEADING, _LAST = 1000, 24
"""How many fields are sampled at each end of a row. Those between are taken to be numbers."""


@dataclass(frozen=True)
class Row:
    start: int
    end: int
    count: int
    filled: int
    """The number of fields up to the last one that is not empty."""
    cells: dict[int, bytes]
    is_spaced: bool
    """Whether a space follows its first separator, as in prose."""

    @cached_property
    def kinds(self) -> dict[int, words.Kind]:
        return {column: words.kind(words.unquoted(cell)) for column, cell in self.cells.items()}

    @property
    def has_numbers(self) -> bool:
        return "number" in self.kinds.values()

    def between(self, start: int, stop: int) -> list[bytes]:
        """Return the cells in a range of columns, up to the last of the leading sampled ones."""
        return [self.cells.get(column, b"") for column in range(start, min(stop, LEADING))]


def after_lines(stream: Stream, count: int) -> int:
    end = 0
    for offset, data in segments(stream) if count else ():
        for found in re.finditer(rb"\r\n?|\n", data):
            if not (count := count - 1):
                return offset + found.end()
        end = offset + len(data)
    return end


def beginnings(stream: Stream, start: int, footer: int) -> list[bytes]:
    """Return the beginning of each of the first lines, before the separator is known."""
    return [
        lines.data[lines.starts[k] : lines.ends[k]][: 2 * KiB].partition(b" # ")[0]
        for _, lines, k in _first_lines(stream, Syntax(), start, footer)
    ]


def first_rows(stream: Stream, syntax: Syntax, start: int, footer: int = 0) -> list[Row]:
    rows, fields = [], None
    for offset, lines, k in _first_lines(stream, syntax, start, footer):
        if fields is None or fields.lines is not lines:
            fields = Fields(lines)
        first, count = int(fields.first[k]), int(fields.counts[k])
        starts, ends = (bounds[first : first + count] for bounds in fields.trimmed)
        filled = int(np.flatnonzero(starts < ends).max(initial=-1)) + 1
        columns = chain(range(min(count, LEADING)), range(max(LEADING, count - _LAST), count))
        cells = {column: fields.text(first + column) for column in columns}
        span = offset + int(lines.starts[k]), offset + int(lines.ends[k])
        is_spaced = count > 1 and lines.data[fields.starts[first + 1]] == ord(" ")
        rows.append(Row(*span, count, filled if syntax.delimiter else count, cells, is_spaced))
    return rows


def commented(stream: Stream, syntax: Syntax, start: int, first: Row) -> list[Row]:
    """The comment just above a row, as `np.savetxt` writes a header, if it has as many fields."""
    head = stream.head(min(first.start, _ENOUGH_BYTES))
    found = re.search(rb"(?m)^[#%] *([^\r\n]+)\s*\Z", head) if len(head) == first.start else None
    rows = (
        first_rows(stream, syntax, found.start(1))[:1] if found and found.start() >= start else []
    )
    return [row for row in rows if row.count == first.count and row.start < first.start]


def _first_lines(
    stream: Stream, syntax: Syntax, start: int, footer: int
) -> Iterator[tuple[int, Lines, int]]:
    count, size, most = 0, 0, MOST_LINES
    if footer:
        most = min(most, count_rows(stream, syntax, start, most + footer) - footer)
    if most < 1:
        raise FormatError(
            f"{stream} has no rows above its footer. Lower skip_footer= (--skip-footer)."
        )
    for offset, data in segments(stream, syntax, start):
        lines = Lines(data, syntax)
        for k in range(len(lines)):
            yield offset, lines, k
            length = int(lines.ends[k] - lines.starts[k])
            count, size = count + 1, size + length
            is_enough = count >= _FEWEST_LINES and size > _ENOUGH_BYTES and length > 100
            if is_enough or count == most:
                return
