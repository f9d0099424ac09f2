"""One fast pass over a text, for what its first lines cannot show: rows, dtype and decimal mark."""

import math
import re
from array import array
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import xxhash

from tilerank.buffers import DType
from tilerank.errors import FormatError
from tilerank.storage.formats.files.stream import Stream
from tilerank.storage.formats.text import cautions
from tilerank.storage.formats.text.dialect import Dialect
from tilerank.storage.formats.text.lines import Lines, count_rows, line_number, segments, zero_byte
from tilerank.storage.formats.text.syntax import doubtful_comments
from tilerank.storage.formats.text.table import Table
from tilerank.storage.formats.text.thousands import ThousandsDetector
from tilerank.storage.formats.text.words import SWAPPED
from tilerank.units import KiB, MiB

JOINED_MEMORY = 20 * MiB

_IN_INTEGERS = b"0123456789+- \n'\xc2\xa0\xe2\x80\xaf\x99\x88\x92"
"""The bytes that integers may contain, including thousands separators and the minus sign."""
_LONG_INTEGER = re.compile(rb"(?<![-\d])\d{19,20}(?!\d)")
_POINT = re.compile(
    rb"^ *[-+]?(?:(?![1-9]\d{0,2}\.\d{3} *$)[\d ']*\.[^.,\n]*|[\d,]+,\d{3}(?:,\d{3}|\.\d*) *)$",
    re.M,
)
"""A number that cannot be read with a decimal comma."""
_PAIR = re.compile(rb"^\([^,\n]+,[^,\n]+\)$", re.M)


class TextScan:
    """The segments, dtype and decimal mark of a text, from one pass over it.

    Segment k is `sizes[k]` bytes at `offsets[k]`, and has the rows from `tops[k]` on.
    """

    def __init__(
        self,
        stream: Stream,
        dialect: Dialect,
        dtype: DType | None,
        footer: int,
        advance: Callable[[float], None],
    ) -> None:
        self.offsets, self.sizes, self.tops = array("q"), array("q"), array("q", [0])
        self.memory = self._last_memory = self.hollow = variables = 0
        # Once a block of this size is freed, glibc keeps the temporaries of one segment for the
        # next. Otherwise it gives their pages back each time, which adds a quarter to the parsing.
        np.empty(JOINED_MEMORY // 4, np.uint8)
        inference, syntax = _TypeInference(dialect.syntax.decimal), dialect.syntax
        self.last_row, hasher = b"", xxhash.xxh3_128()
        doubts, first_doubt = 0, 0
        for offset, data, lines in _above_footer(stream, dialect, footer, advance):
            self.hollow += lines.hollow
            for start in doubtful_comments(data, lines.masked, syntax):
                doubts, first_doubt = doubts + 1, first_doubt if doubts else offset + start
            if b"#" in data and (variables := variables + data.count(b"# name: ")) > 1:
                raise FormatError(
                    f"{stream} is an Octave file of several variables. Save one in it."
                )
            hasher.update(data)
            if b"\0" in data:
                if not lines:
                    raise zero_byte(stream, offset + data.index(b"\0"))
                Table(lines, offset, dialect, stream).check_zero_bytes()
            if not lines:
                continue
            self.last_row = data[lines.starts[-1] : min(lines.ends[-1], lines.starts[-1] + KiB)]
            self._add(offset, len(data), len(lines), _parsing_memory(lines, dialect.width))
            if dtype is None and inference.wants(lines.data):
                inference.add(Table(lines, offset, dialect, stream))
        decimal = inference.decimal_mark(stream, syntax.delimiter)
        self.dialect = replace(dialect, syntax=replace(syntax, decimal=decimal))
        self.dtype = inference.dtype(decimal) if dtype is None else dtype
        self.cautions, self.digest = [], hasher.hexdigest()
        if doubts:
            self.cautions.append(cautions.about_comments(line_number(stream, first_doubt), doubts))
        has_fractions = inference.decimal == b"."
        column = inference.thousands.suspect(has_fractions)
        if column is not None and decimal == b"." and not syntax.decimal:
            self.cautions.append(cautions.about_thousands(column, syntax.delimiter, has_fractions))

    def _add(self, offset: int, size: int, rows: int, memory: int) -> None:
        """Record a segment. Small ones are joined, since threads contend for the GIL on each."""
        follows = bool(self.sizes) and self.offsets[-1] + self.sizes[-1] == offset
        if follows and self._last_memory + memory <= JOINED_MEMORY:
            self.sizes[-1] += size
            self.tops[-1] += rows
            self._last_memory += memory
        else:
            self.offsets.append(offset)
            self.sizes.append(size)
            self.tops.append(self.tops[-1] + rows)
            self._last_memory = memory
        self.memory = max(self.memory, self._last_memory)


def _above_footer(
    stream: Stream, dialect: Dialect, footer: int, advance: Callable[[float], None]
) -> Iterator[tuple[int, bytes, Lines]]:
    """The segments with their offsets and lines, up to the last `footer` rows."""
    syntax = dialect.syntax
    left = count_rows(stream, syntax, dialect.start) - footer if footer else math.inf
    for offset, data in segments(stream, syntax, dialect.start, advance):
        if len(lines := Lines(data, syntax)) > left:
            above = data[: lines.starts[int(left)]]
            yield offset, above, Lines(above, syntax)
            return
        left -= len(lines)
        yield offset, data, lines


def _parsing_memory(lines: Lines, width: int) -> int:
    """Estimate the bytes of the text's masks and copies, and of its fields' bounds and values."""
    is_masked = any(mark in lines.data for mark in (b'"', b"#", b"%", b"`", b"\0"))
    is_padded = lines.syntax.delimiter and (b" " in lines.data or b"\t" in lines.data)
    copies = 8 if is_masked or is_padded else 5
    return copies * len(lines.data) + 96 * len(lines) * width + 80 * len(lines.breaks)


class _TypeInference:
    """What the numbers seen so far show about the dtype and the decimal mark."""

    def __init__(self, decimal: bytes | None) -> None:
        self.decimal, self.marks = decimal, set[bytes]()
        self.thousands = ThousandsDetector()
        self.is_float = self.is_complex = self.is_unsigned = self.has_bare = False

    def wants(self, data: bytes) -> bool:
        """Tell whether a segment could change the verdict. In most files, only the first can."""
        is_open = not self.decimal and (b"," in data or b"." in data)
        return is_open or not self.is_float or (not self.is_complex and _has_imaginary(data))

    def add(self, table: Table) -> None:
        text = table.numerals()
        if b"(" in text and _PAIR.search(text):  # As Octave and Fortran write complex numbers.
            self.is_complex, self.decimal = True, self.decimal or b"."
        self.is_complex = self.is_complex or _has_imaginary(text)
        marks = {mark for mark in (b".", b",") if mark in text}
        if b"." in marks and not self.decimal:
            self.thousands.add(table)
        if marks and not self.decimal:
            spellings = {b".": text}
            if b"," in text or re.search(rb"\.\d{3}\.", text):
                spellings[b","] = text.translate(SWAPPED)
            found = {mark: _POINT.search(spelled) for mark, spelled in spellings.items()}
            proofs = {mark: proof.start() for mark, proof in found.items() if proof}
            self.decimal = min(proofs, key=proofs.__getitem__, default=None)
        if not self.decimal:
            self.has_bare = self.has_bare or bool(re.search(rb"^-?\d+$", text, re.M))
        self.marks |= marks
        self.is_float = self.is_float or self.decimal in self.marks or table.has_empty_cells
        self.is_float = self.is_float or bool(text.translate(None, _IN_INTEGERS + b".,"))
        if not self.is_float and np.subtract(*table.bounds).min() <= -19:
            self.is_unsigned |= any(int(word) >= 2**63 for word in _LONG_INTEGER.findall(text))

    def decimal_mark(self, stream: Stream, delimiter: bytes | None) -> bytes:
        if self.decimal:
            return self.decimal
        if b"," in self.marks or (self.marks and delimiter == b";" and self.has_bare):
            example = "1,234" if b"," in self.marks else "1.234"
            raise FormatError(
                f"{stream} has numbers like {example}, which may be fractions or thousands. Name "
                "its decimal mark: decimal=',' or '.' (--decimal)."
            )
        return b"."

    def dtype(self, decimal: bytes) -> DType:
        if self.is_complex or self.is_float or decimal in self.marks:
            return np.dtype("c16" if self.is_complex else "f8")
        return np.dtype("u8" if self.is_unsigned else "i8")


def _has_imaginary(data: bytes) -> bool:
    if b"i" not in data and b"j" not in data:
        return False
    plain = np.frombuffer(data, np.uint8)
    places = np.flatnonzero((plain == ord("i")) | (plain == ord("j")))
    follows_digit = np.isin(plain[places - 1], list(b"0123456789.")).any()
    return bool(follows_digit) or any(w in data for w in (b"nanj", b"infj", b"NaNi", b"Infi\n"))
