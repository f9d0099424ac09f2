"""Which of the first rows are titles and a header, and which columns are names or text."""

from __future__ import annotations

import re
from collections import Counter
from itertools import takewhile

from tilerank.caching import cached_property
from tilerank.errors import FormatError
from tilerank.storage.formats.reading import Reading
from tilerank.storage.formats.text.numeric_header import (
    are_fractions,
    integers,
    is_header,
    is_header_with_corner,
    step,
)
from tilerank.storage.formats.text.sample import LEADING, MOST_LINES, Row
from tilerank.storage.formats.text.words import ROW_NAMES, is_fraction, is_quoted, label, unquoted

_HEADER = "Pass header=True or False (--header, --no-header)"
_INDEX = "Pass index=True or False (--index, --no-index)"
_TEXT = re.compile(r"(.*[ _.])?names?|notes?|comments?|remarks?|description", re.I)
"""Headings of a column that is for text, even when it is empty."""
_FIRST_TEXT = {"label", "labels", "sample", "gene", "country"}


class Heading:
    """The titles, the header and the text columns that a file's first rows show."""

    header: Row | None = None
    shift = 0
    """1 if the header has no field for the row names, as R writes it."""

    def __init__(
        self, rows: list[Row], is_delimited: bool, reading: Reading, name: str, border: int = 0
    ) -> None:
        """`border` is 1 if a separator opens each row, as in Markdown."""
        self.is_delimited, self.reading, self.name = is_delimited, reading, name
        body = [row for row in rows if row.has_numbers]
        body = body or [row for row in rows if {*row.kinds.values()} <= {"missing", "odd"}]
        if not body:
            where = f" in its first {MOST_LINES} lines" * (len(rows) == MOST_LINES)
            raise FormatError(
                f"{name} holds no numbers{where}. Check that it is the file you meant, and its "
                "delimiter= (--delimiter); skip= (--skip) passes over a long preamble."
            )
        plain = [row for row in body if "word" not in row.kinds.values()]
        counts = Counter(row.count for row in (plain if 2 * len(plain) >= len(body) else body))
        usual = counts.most_common(1)[0][0]
        body = [row for row in body if row.count == usual]
        self.width = max(1, *(row.filled for row in rows if row.count == usual))
        alike = [row.cells for row in rows if row.count == usual and row.filled > 1]
        empty = takewhile(lambda c: alike and not any(r.get(c, 1) for r in alike), range(usual - 1))
        self.margin = border if reading.index is True else len(list(empty))
        self.text = self._text_columns(body, has_title=rows[0] is not body[0])
        above = self._above(rows)
        self.rows = rows[len(above) :]
        above = self._find_header(above)
        self.titles = len(above) - (self.header in above)
        if self.header and not self.shift:  # Those after the first are further levels of an index.
            headings = self.header.between(self.margin, self.width)
            unnamed = len(list(takewhile(lambda cell: not cell, headings)))
            self.text |= set(range(self.margin + 1, self.margin + unnamed))
        if not self.rows:
            raise FormatError(f"{name} holds no numbers under its header. Check the file.")
        self.start = rows[-len(self.rows) - 1].end if len(self.rows) < len(rows) else None
        self.blank: set[int] = set()
        """The columns that count as text only by their heading, since they begin empty."""
        for column, heading in self.names.items():
            is_first = column == self.margin
            is_text = _TEXT.fullmatch(heading) or (is_first and heading.lower() in _FIRST_TEXT)
            if is_text and self.is_empty(column) and not (is_first and reading.index is False):
                self.blank.add(column)
        self.text |= self.blank

    @cached_property
    def names(self) -> dict[int, str]:
        """The headings of the columns that were sampled."""
        cells = self.header.cells if self.header else {}
        return {column + self.shift: label(cell) for column, cell in cells.items()}

    def is_empty(self, column: int) -> bool:
        return not any(unquoted(row.cells.get(column, b"?")) for row in self.rows)

    @property
    def has_names(self) -> bool:
        """Whether the first column names the rows."""
        if isinstance(self.reading.index, bool):
            return self.reading.index
        if self.shift or self.margin in self.text:
            return True
        corner = label(self.header.cells.get(self.margin, b"?")) if self.header else "?"
        is_escaped = self.header and self.header.cells.get(self.margin, b"").startswith(b"\"'")
        return corner.lower() in ROW_NAMES and self.width > self.margin + 1 and not is_escaped

    def _text_columns(self, body: list[Row], has_title: bool) -> set[int]:
        """Find the columns that are mostly words. A stray word among numbers stays an error."""
        found = {self.margin} if self.reading.index is True else set()
        for column in body[0].cells if len(body) > 1 or has_title else ():
            kinds = Counter(row.kinds[column] for row in body)
            share = 0.5 if column == self.margin else 0.8
            if kinds["word"] > share * (kinds["word"] + kinds["number"]):
                found.add(column)
        firsts = (is_quoted(row.cells.get(self.margin, b"")) for row in body)
        is_bare = any(
            kind == "number" and not is_quoted(row.cells[column])
            for row in body
            for column, kind in row.kinds.items()
        )
        # A decimal comma is quoted too.
        are_numbers = all(is_fraction(unquoted(row.cells.get(self.margin, b""))) for row in body)
        if all(firsts) and is_bare and not are_numbers and self.reading.index is not False:
            found.add(self.margin)
        return found

    def _fits(self, row: Row) -> bool:
        return row.filled <= self.width <= row.count

    def _above(self, rows: list[Row]) -> list[Row]:
        """The lines of text before the first numbers."""
        count = 0
        for position, row in enumerate(rows):
            kinds = Counter(kind for column, kind in row.kinds.items() if column not in self.text)
            if self._fits(row):
                is_text = kinds["word"] > kinds["number"] and self.reading.header is not False
            else:
                is_text = "word" in row.kinds.values() and kinds["word"] >= kinds["number"]
            if is_text or self._is_quoted_over_bare(row, rows[-1]):
                count = position + 1
            elif kinds["number"]:
                break
        return rows[:count]

    def _is_quoted_over_bare(self, row: Row, last: Row) -> bool:
        cells, below = (r.between(self.margin, r.filled) for r in (row, last))
        is_quoted_text = (
            all(is_quoted(cell) and not is_fraction(unquoted(cell)) for cell in cells) and cells
        )
        is_bare = any(not is_quoted(cell) and cell for cell in below) and last.has_numbers
        is_name = self.margin in self.text and len(cells) == 1 < row.count
        is_name = is_name or cells == [b'""']  # A missing value.
        return bool(is_quoted_text and is_bare and not is_name and self.reading.header is not False)

    def _find_header(self, above: list[Row]) -> list[Row]:
        """Choose the header, and return the lines above the data. All others are read as rows."""
        if self.reading.header is False or not self.rows:
            return above
        is_narrow = self.width == self.margin + 1
        full = [
            row
            for row in filter(self._fits, above)
            if is_narrow or any(row.between(self.margin + 1, self.width))
        ]
        plain = [row for row in full if self.rows[0].is_spaced or not row.is_spaced]
        if above and above[-1].count == self.width - 1 and self._lacks_corner(above[-1]):
            self.header, self.shift = above[-1], 1
        elif not plain and self._is_numeric_header(self.rows[0], self.rows[1:]):
            self._take_first_row()
        elif candidates := plain or full:
            if is_narrow or not (self.is_delimited or self.text):  # A title may fit by chance.
                candidates = candidates[::-1]
            self.header = max(candidates, key=lambda row: sum(map(bool, row.cells.values())))
            self._check_single(self.header, len(plain) > 1)
        elif self.reading.header:
            self._take_first_row()
        for position, row in enumerate(above):
            if self._may_be_data(row):
                self.rows = above[position:] + self.rows
                self.header = self.header if self.header in above[:position] else None
                return above[:position]
        return above

    def _take_first_row(self) -> None:
        self.header, *self.rows = self.rows
        self.shift = int(self.header.count == self.width - 1)
        if not (self.shift or self._fits(self.header)):
            raise FormatError(
                f"The header of {self.name} has {self.header.filled:,} fields, and its rows have "
                f"{self.width:,}. Correct it, or pass over it with skip= (--skip) in place of "
                "header=True (--header)."
            )

    def _may_be_data(self, row: Row) -> bool:
        """Whether a line under the header may be data. A line of units has no number or name."""
        if not (self.header and row.start > self.header.start and self._fits(row)):
            return False
        name = label(row.cells.get(self.margin, b"")) if self.margin in self.text else ""
        return row.has_numbers or not re.fullmatch(r"|-+|units?|[\[(].*", name, re.I)

    def _check_single(self, header: Row, has_rival: bool) -> None:
        """Refuse a header of several rows, as pandas writes for columns with several levels."""
        names, (first, *others) = header.between(1, self.width), self.rows[:3]
        has_levels = has_rival or len(set(names)) < len(names)
        if has_levels and self.text and any(row.filled == 1 for row in (first, *others)):
            raise FormatError(
                f"{self.name} has a header of several rows. Pass over all of them with skip= "
                "(--skip) and header=False (--no-header), or save it with one."
            )

    def _lacks_corner(self, row: Row) -> bool:
        if self.reading.index is not None:
            return self.reading.index is True
        cells = row.between(0, row.count)
        if 0 in self.text:
            return row.count > 1 or is_quoted(cells[0]) or not self.is_delimited
        names = integers([other.cells[0] for other in self.rows])
        is_counting = len(names) > 1 and names[0] in (0, 1) and step(names) == 1
        if is_counting and all(re.fullmatch(rb'"?[VX]\d+"?', cell) for cell in cells):
            return True
        has_fractions = any(b"." in c for other in self.rows for c in other.cells.values())
        is_full = self.is_delimited and row.count > 1 and b"" not in cells
        if is_full or is_counting or (len(names) > 1 and has_fractions):
            raise FormatError(
                f"The line above the numbers in {self.name} has one field less than they do: it "
                f"may be a title, or a header over row names. {_INDEX}."
            )
        return False

    def _is_numeric_header(self, first: Row, rest: list[Row]) -> bool:
        corner, margin = first.cells.get(self.margin, b""), self.margin
        if not rest or margin not in first.cells or self.reading.header:
            return False
        if first.count == self.width - 1:
            is_range = integers(first.between(0, first.count)) == list(range(first.count))
            return is_range and first.count > 1 and (0 in self.text or rest[0].cells[0] == b"0")
        has_corner = margin in self.text or first.kinds[margin] == "word" or not unquoted(corner)
        columns = [c for c in first.cells if margin + has_corner <= c < self.width]
        columns = [c for c in columns[: LEADING - has_corner - margin] if c not in self.text]
        cells, *below = ([row.cells.get(c, b"") for c in columns] for row in (first, *rest))
        if not (cells and self._fits(first)):
            return False
        if not has_corner:
            verdict = is_header(cells, below, self.is_delimited)
        elif corner[1:-1] and all(is_quoted(r.cells.get(margin, b"")) for r in (first, *rest)):
            is_odd = integers(cells) and are_fractions(below) and len(cells) > 1
            verdict = None if is_odd else False
        else:
            verdict = is_header_with_corner(
                corner, cells, below, margin in self.text, self.is_delimited
            )
        if verdict is None:
            shown = ", ".join(map(label, first.between(margin, min(margin + 4, self.width))))
            raise FormatError(
                f"The first row of {self.name} ({shown[:60]}) may be a header or data. {_HEADER}."
            )
        return verdict
