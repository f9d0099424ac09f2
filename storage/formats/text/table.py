"""A segment's rows under a dialect: their values and names, or the place of what is wrong."""

from collections.abc import Iterator

import numpy as np

from tilerank.buffers import Array, DType
from tilerank.caching import cached_property
from tilerank.decoding import decoded
from tilerank.errors import FormatError
from tilerank.storage.formats.files.stream import Stream
from tilerank.storage.formats.text import words
from tilerank.storage.formats.text.dialect import Dialect
from tilerank.storage.formats.text.fields import Fields, as_array
from tilerank.storage.formats.text.lines import Lines, line_number, zero_byte
from tilerank.storage.formats.text.numbers import FieldError, parsed
from tilerank.units import count

_ABOVE = " If the line is a header or a title, pass header=True (--header) or skip= (--skip)."
_BELOW = " If the line belongs to a footer, pass skip_footer= (--skip-footer)."
_FOOTER_ROWS = 5


class Table:
    def __init__(self, lines: Lines, offset: int, dialect: Dialect, stream: Stream) -> None:
        self.fields, self.offset, self.dialect, self.stream = Fields(lines), offset, dialect, stream
        self.columns, self.order = as_array(dialect.columns), None
        if (np.diff(self.columns) <= 0).any():
            self.columns, self.order = np.unique(self.columns, return_inverse=True)
        self.first = self.fields.first + self._surplus()

    @cached_property
    def bounds(self) -> tuple[Array, Array]:
        return self.fields.bounds(self.first, self.columns)

    @property
    def has_empty_cells(self) -> bool:
        return bool(np.equal(*self.bounds).any())

    def numerals(self) -> bytes:
        """The text, with line ends in place of all but the matrix's fields."""
        plain = np.frombuffer(self.fields.data, np.uint8)
        lengths = np.diff(np.stack(self.bounds, 1).ravel(), prepend=0, append=len(plain))
        inside = np.repeat(np.arange(len(lengths)) % 2 == 1, lengths)
        return np.where(inside, plain, np.uint8(ord("\n"))).tobytes()

    def check_zero_bytes(self) -> None:
        """Refuse a zero byte in a number or a comment, as damage. A label may hold one."""
        plain, numerals = (np.frombuffer(x, np.uint8) for x in (self.fields.data, self.numerals()))
        is_damaged = (numerals == 0) | ((plain == 0) & (self.fields.lines.masked == ord(" ")))
        if is_damaged.any():
            raise zero_byte(self.stream, self.offset + int(is_damaged.argmax()))

    def values(self, dtype: DType) -> Array:
        data, (starts, ends) = self.fields.data, self.bounds
        try:
            values = parsed(data, starts, ends, dtype, self.dialect.syntax.decimal)
        except FieldError as error:
            number, problem = error.args
            row, column = divmod(number, len(self.columns))
            shown = decoded(data[starts[number] : ends[number]][:40])
            if "not a number" in problem:
                problem += " To leave the column out, pass columns= (--columns)."
            place = f", column {self.columns[column] + 1}: {shown!r} {problem}"
            raise self._fault(row, place, starts[number]) from None
        values = values.reshape(-1, len(self.columns))
        return values if self.order is None else values[:, self.order]

    def names(self) -> Iterator[str]:
        index, name = self.dialect.index or 0, decoded if self.dialect.tokens else words.label
        for start, end in zip(self.fields.first, self.first, strict=True):
            yield name(self.fields.text(start + index, end + index))

    def _surplus(self) -> Array | int:
        """Return the extra fields that spaces in each row's name add.

        Raise for any other misfit.
        """
        fields, width, margin = self.fields, self.dialect.width, self.dialect.margin
        surplus: Array = fields.counts - width
        if not (margin or surplus.any()):
            return 0
        wrong = (surplus < 0) | (fields.filled(0, margin) > 0)
        if fields.lines.syntax.delimiter:
            wrong, surplus = wrong | (fields.filled(width, fields.counts) > 0), 0 * surplus
        for row in np.flatnonzero(surplus > 0):
            last = fields.text(fields.first[row] + surplus[row])
            is_joined = b"\0" in fields.text(fields.first[row], fields.first[row] + surplus[row])
            wrong[row] = not self.dialect.tokens or words.kind(last) == "number" or is_joined
        if not wrong.any():
            return surplus
        found = int(fields.counts[row := wrong.argmax()])
        if found >= width and fields.filled(0, margin)[row]:
            problem = ", column 1 has a value where the first rows have none. Write NA in those."
        else:
            problem = (
                f", column {min(found, width) + 1}: the row has {count(found, 'field')}, and the "
                f"others have {width:,}. Give every row the same length, and write NA for a "
                "missing value."
            )
        raise self._fault(row, problem, fields.lines.starts[row])

    def _fault(self, row: int | np.integer, problem: str, position: int) -> FormatError:
        line = line_number(self.stream, self.offset + int(position))
        is_first = row == 0 and self.offset <= self.dialect.start + 3 and not self.dialect.header
        is_late = 0 < row >= len(self.fields.lines) - _FOOTER_ROWS
        advice = _ABOVE * bool(is_first) + _BELOW * bool(is_late)
        return FormatError(f"{self.stream}, line {line}{problem}{advice}")
