"""All that decides which fields of a text are the matrix, from its first lines and the options."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tilerank.decoding import decoded
from tilerank.errors import ArgumentError, FormatError
from tilerank.storage.formats.files.stream import Stream
from tilerank.storage.formats.reading import Reading, listed
from tilerank.storage.formats.text import cautions, markdown, non_tables, sample, words
from tilerank.storage.formats.text.fields import Fields
from tilerank.storage.formats.text.heading import Heading
from tilerank.storage.formats.text.lines import Lines, segments, zero_byte
from tilerank.storage.formats.text.separators import sniffed
from tilerank.storage.formats.text.syntax import Syntax
from tilerank.units import count

_NAMES = {None: "spaces", b"\t": "tabs", b",": "commas", b";": "semicolons"}
_OCTAVE = re.compile(rb"^# (ndims:|type: (?!(float )?(complex )?(matrix|scalar))).*", re.M)
_PADDED = re.compile(rb"(?:\xef\xbb\xbf)?(?:[#%][^\d,;\t\r\n]+[,;\t]+[\r\n]+)+")


@dataclass(frozen=True)
class Dialect:
    syntax: Syntax
    start: int
    """The byte offset of the first row of data."""
    width: int
    """The number of fields in a row. Any further ones must be empty, as must the first `margin`."""
    columns: Sequence[int]
    margin: int = 0
    index: int | None = None
    header: tuple[int, int, int] | None = None
    """The header's start and end offsets, and the column of its first field."""
    tokens: bool = False
    """Whether the row names are a vocabulary: taken as they stand, even with spaces."""
    rows: int | None = None
    """The number of rows, if the file states it."""

    def names(self, stream: Stream, columns: Sequence[int]) -> Iterator[str]:
        """Yield the headings of the given columns."""
        if self.header:
            start, end, shift = self.header
            fields = Fields(Lines(stream.read(start, end - start), replace(self.syntax, named=0)))
            for column in columns:
                yield words.label(fields.text(column - shift)) if column >= shift else ""


def detected(stream: Stream, reading: Reading) -> tuple[Dialect, list[str], list[str], list[str]]:
    """Return the dialect, phrases that describe it, the text columns left out, and warnings."""
    if kind := _OCTAVE.search(stream.head()):
        raise FormatError(
            f"{stream} holds an Octave variable that is not a plain matrix "
            f"({decoded(kind[0][2:40]).strip()}). Save full(double(A)) instead."
        )
    start, delimiter = _delimiter(stream, reading)
    syntax = Syntax(delimiter, reading.decimal.encode() if reading.decimal else None)
    rows, stated = sample.first_rows(stream, syntax, start, reading.skip_footer or 0), None
    non_tables.check_not_triangular(rows, str(stream))
    found = [f"separated by {_NAMES.get(delimiter) or ascii((delimiter or b'').decode())}"]
    if not delimiter and reading.header is not False and (counts := _stated_shape(rows)):
        start, stated, rows = rows[0].end, counts[0], rows[1:]
        has_names = rows[0].count > counts[1] if reading.index is None else reading.index
        reading = replace(reading, header=False, index=has_names)
        found.append("a line with the shape")
    first, border = _after_remarks(stream, start), 0
    if delimiter == b"|" and (table := markdown.divided(rows, reading.header)):
        above, rule, below = table
        first, border, rows = rule.end, int(not rule.cells[0]), above + below
        reading = replace(reading, header=bool(above or reading.header))
        found.append("a Markdown table")
    elif reading.header and rows and "word" not in rows[0].kinds.values():
        rows = sample.commented(stream, syntax, start, rows[0]) + rows
    heading = Heading(rows, bool(delimiter), reading, str(stream), border)
    width, header, margin = heading.width, heading.header, heading.margin
    dialect = Dialect(syntax, max(heading.start or 0, first), width, (), margin, rows=stated)
    dialect = replace(dialect, header=(header.start, header.end, heading.shift) if header else None)
    is_named = reading.columns is not None or isinstance(reading.index, str)
    names = list(dialect.names(stream, range(width))) if is_named else []
    asked = reading.positions(names, width, str(stream))
    index = _index(heading, names, asked, reading, stream)
    text = sorted(heading.text - {index}) if asked is None else []
    columns: Sequence[int] = range(margin + (index == margin), width)
    if asked or text or index not in (None, margin):
        columns = tuple(asked or (c for c in columns if c != index and c not in heading.text))
    if not columns:
        raise FormatError(f"{stream} has no column of numbers. Check its delimiter= (--delimiter).")
    _check_preamble(stream, start, dialect)
    if not delimiter and asked is None:
        guessed = [0] * (index == 0 and reading.index is None)
        non_tables.check_text(heading.rows, guessed + text, str(stream))
    named = max(1, width - margin - len(heading.text | {margin})) * (margin in heading.text)
    hollow = (width - 1) * (reading.empty_rows == "keep")
    tokens = not (delimiter or header) and index == 0
    dialect = replace(
        dialect,
        syntax=replace(syntax, named=named, hollow=hollow),
        columns=columns,
        index=index,
        tokens=tokens and not words.is_quoted(heading.rows[0].cells[0]),
    )
    found += [f"skipped {count(heading.titles, 'line')} of text"] * bool(heading.titles)
    found += ["a header" if header else "no header"] + ["row names"] * (index is not None)
    text = [column for column in text if column not in heading.blank]
    left_out = list(dialect.names(stream, text)) or [f"column {c + 1}" for c in text]
    warnings = list(cautions.about_columns(heading, columns, index)) if asked is None else []
    if not (delimiter or header or reading.delimiter or reading.decimal):
        warnings += cautions.about_spaces(heading.rows)
    return dialect, found, left_out, warnings


def _delimiter(stream: Stream, reading: Reading) -> tuple[int, bytes | None]:
    """Return the offset of the first line that is not skipped, and the delimiter."""
    start, given = sample.after_lines(stream, reading.skip or 0), reading.delimiter
    if not start and (
        hint := re.match(rb'(?:\xef\xbb\xbf)?"?sep=([,;|\t])"?\W*?[\r\n]', stream.head())
    ):
        start, given = hint.end(), given or hint[1].decode()
    if not (lines := sample.beginnings(stream, start, reading.skip_footer or 0)):
        raise FormatError(f"{stream} holds no numbers. Check that it is the file you meant.")
    if given:
        delimiter = None if given == " " else given.encode()
    else:
        delimiter = sniffed(lines, reading.decimal, str(stream))
    if reading.columns is None:
        non_tables.check_lines(lines, delimiter, str(stream))
    return start, delimiter


def _after_remarks(stream: Stream, start: int) -> int:
    """Pass comments at the top that a spreadsheet has padded, which look like empty rows."""
    found = _PADDED.match(stream.head(), start)
    return found.end() if found else start


def _check_preamble(stream: Stream, start: int, dialect: Dialect) -> None:
    """Above the rows, a zero byte outside the header may have joined a row to a title."""
    low, high, _ = dialect.header or (0, 0, 0)
    for offset, data in segments(stream, None, start) if start < dialect.start else ():
        for zero in re.finditer(b"\0", data[: dialect.start - offset]):
            if not low <= offset + zero.start() < high:
                raise zero_byte(stream, offset + zero.start())
        if offset + len(data) >= dialect.start:
            break


def _stated_shape(rows: list[sample.Row]) -> tuple[int, int] | None:
    """Return the shape on the first line, if the file is in word2vec's format."""
    if len(rows) < 2 or rows[0].count != 2:
        return None
    if not all(re.fullmatch(rb"\d{1,15}", cell) for cell in rows[0].cells.values()):
        return None
    height, width = map(int, rows[0].cells.values())
    differs = rows[1].count != 2 or rows[1].kinds[0] == "word"
    return (height, width) if differs and width and rows[1].count - width in (0, 1) else None


def _index(
    heading: Heading, names: list[str], asked: list[int] | None, reading: Reading, stream: Stream
) -> int | None:
    if not isinstance(reading.index, str):
        is_data = reading.index is None and heading.margin in (asked or ())
        return heading.margin if heading.has_names and not is_data else None
    if reading.index not in names:
        raise ArgumentError(
            f"{stream} has no column {reading.index!r} to name the rows. Its columns: "
            f"{listed(names)}."
        )
    return names.index(reading.index)
