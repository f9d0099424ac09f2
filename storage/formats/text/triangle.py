"""A triangle of distances, as PHYLIP, mothur and R write it, read as the whole symmetric matrix."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np

from tilerank.buffers import Array
from tilerank.decoding import decoded
from tilerank.errors import FormatError
from tilerank.storage.core.grid import as_slice
from tilerank.storage.core.view import View, cover, load
from tilerank.storage.formats.files.scanned import Advance, ScannedRows
from tilerank.storage.formats.files.source import ARROW_BYTES, FileSource
from tilerank.storage.formats.files.stream import Stream
from tilerank.storage.formats.reading import Reading
from tilerank.storage.formats.text import words
from tilerank.storage.formats.text.lines import every_line, segments
from tilerank.storage.formats.text.numbers import FieldError, parsed
from tilerank.units import MiB, count

_PIECE = 2**18
_REMEDY = (
    "Put the number of objects on the first line and, before each row, a name that neither is nor "
    "ends in a number; or save the whole square matrix"
)


class Triangle(FileSource):
    read_once = is_hashed = True

    def __init__(self, stream: Stream, reading: Reading) -> None:
        super().__init__(stream.path, str(stream))
        self.half = half = _Half(stream, reading)
        self.children, self.shape, self.dtype = (View.of(half),), half.shape, half.dtype
        self.details, self.symmetric = (half.details, "mirrored"), True
        self.profile = replace(half.profile, grain=(1, 1), overhead=half.profile.memory + 12 * MiB)
        side, has = "lower" if half.step > 0 else "upper", "with" if half.diagonal else "without"
        self.note = f"{stream}: the {side} triangle of a symmetric matrix, {has} the diagonal"

    def read_into(self, rows: range, cols: range, out: Array, workspace: Array) -> None:
        out[...] = 0
        for is_mirror, half in enumerate((self.children[0], self.children[0].T)):
            window = half[as_slice(rows), as_slice(cols)]
            for down, across in cover(window, _PIECE):
                values = load(window[down, across])
                if is_mirror:
                    values[np.equal.outer(rows[down], cols[across])] = 0
                out[down, across] += values

    def labels(self, axis: int) -> Iterator[str] | None:
        return iter(self.half.names) if self.half.names else None


class _Line(NamedTuple):
    name: list[bytes]
    numbers: int
    first: bytes
    last: bytes


class _Half(ScannedRows):
    """The triangle that the file holds, with zeros in the other one."""

    def __init__(self, stream: Stream, reading: Reading) -> None:
        sample = b"\n".join(islice(_lines(every_line(stream)), 1, 6))
        marks = [mark for mark in (b"\t", b";", b"|") if mark in sample]
        has_commas = b"," in sample and not re.search(rb"[\d.] +[-\d.]", sample)
        self.delimiter = next(iter(marks), b"," if has_commas else None)
        self.decimal = b"," if b"," in sample and self.delimiter != b"," else b"."
        self.dtype, self.lines = np.dtype("f8"), list[_Line]()
        super().__init__(stream, reading)
        self._lay_out()
        self.describe(60, 30e-9)
        self.profile = replace(self.profile, library=ARROW_BYTES)

    def scan(self, advance: Advance) -> Iterator[tuple[int, bytes, int]]:
        for offset, data in segments(self.stream, advance=advance):
            lines = [*map(self._fields, _lines(data.splitlines()))]
            for fields in lines:
                lead = fields if len(self.lines) < 3 else fields[:8]
                named = max(
                    (k + 1 for k, f in enumerate(lead) if words.kind(f) == "word"), default=0
                )
                numbers = fields[named:] or [b""]
                self.lines.append(
                    _Line(fields[:named], len(fields) - named, numbers[0], numbers[-1])
                )
            yield offset, data, len(lines)

    def _fields(self, line: bytes) -> list[bytes]:
        line = line.strip(b" \t" + (self.delimiter or b""))
        if self.delimiter not in (None, b"\t"):
            return line.split(self.delimiter)
        name, _, rest = line.partition(b"\t")  # Before a tab, a name may end in a number.
        is_named = self.delimiter and name and words.kind(name.split()[0]) == "word"
        return [name, *rest.split()] if is_named else line.split()

    def _lay_out(self) -> None:
        """Decide where the rows begin, and whether they have the diagonal and every object."""
        lines, counts = self.lines, np.array([line.numbers for line in self.lines])
        self.step, is_named = 1 if counts[-1] > counts[-2] else -1, bool(lines[-1].name)
        skipped = int(np.flatnonzero(np.diff(counts) != self.step).max(initial=-1)) + 1
        skipped += is_named and not lines[skipped].name
        sizes = [line.first for line in lines[:skipped] if line.numbers]
        stated = [int(size) for size in sizes if size.isdigit()]
        edges = {
            words.value(line.last if self.step > 0 else line.first)
            for line in lines[skipped:]
            if line.numbers
        }
        is_marked = edges in ({0}, {1})  # As the diagonal of distances or of correlations is.
        top, below = lines[skipped], [word for line in lines[skipped + 1 :] for word in line.name]
        if not top.numbers and not stated and (top.name == below or is_marked):
            skipped, is_marked = skipped + 1, True  # The line is a heading, not an empty row.
        elif not top.numbers and top.name[1:] == below[:-1]:
            del top.name[1:]  # R's heading begins with the name of the empty row.
        rows, least = lines[skipped:], int(counts[skipped:].min())
        if skipped > 3 or least > 1:
            raise self._refusal("its rows do not run from the shortest to the longest")
        self.diagonal = bool(least) and stated != [len(rows) + 1]
        is_spaced = self.delimiter is None and _counts_on([line.first for line in rows])
        if self.diagonal and not (is_marked or (is_named and stated and not is_spaced)):
            raise self._refusal("it does not show whether the diagonal is there")
        lacking = bool(least and not self.diagonal)  # The row that would be empty.
        self.shape = (size := len(rows) + lacking), size
        is_cut = lacking and (is_marked or (is_named and self.step > 0))
        if stated not in ([], [size]) or len(stated) != len(sizes) or is_cut:
            raise self._refusal(f"its {count(len(rows), 'row')} do not match the lines above them")
        self.names = (
            [words.label(b" ".join(row.name)) for row in rows] + [""] * lacking if is_named else []
        )
        self.shift, self.skipped = skipped - (lacking and self.step > 0), skipped
        del self.lines

    def _refusal(self, problem: str) -> FormatError:
        return FormatError(f"{self.stream} holds a triangle of numbers, but {problem}. {_REMEDY}.")

    def read_into(self, rows: range, cols: range, out: Array, workspace: Array) -> None:
        out[...] = 0
        lines = np.array(rows) + self.shift
        first, last = lines.searchsorted([self.skipped, self.tops[-1]])
        if some := rows[first:last]:
            own = range(some.start + self.shift, some.stop + self.shift, some.step)
            super().read_into(own, cols, out[first:last], workspace)

    def fill(self, number: int, rows: slice, cols: slice, out: Array) -> None:
        lines = enumerate(_lines(self.segment(number).splitlines()), self.tops[number] - self.shift)
        for (row, line), target in zip(list(lines)[rows], out, strict=True):
            whole = np.zeros(self.shape[1])
            part = (
                whole[: row + self.diagonal] if self.step > 0 else whole[row + 1 - self.diagonal :]
            )
            fields = self._fields(line)[-len(part) :] if len(part) else []
            ends = np.cumsum([len(field) + 1 for field in fields], dtype=int) - 1
            starts = np.append(0, ends + 1)[:-1]
            try:
                part[:] = parsed(b" ".join(fields), starts, ends, self.dtype, self.decimal)
            except FieldError as error:
                shown = decoded(fields[error.args[0]][:40])
                raise FormatError(
                    f"{self.name}, row {row + 1}: {shown!r} {error.args[1]}"
                ) from None
            target[:] = whole[cols]


def _lines(lines: Iterable[bytes]) -> Iterator[bytes]:
    return (line for line in lines if line.strip(b" \t,;") and line[:1] not in b"#%")


def _counts_on(fields: list[bytes]) -> bool:
    """Whether they are ascending whole numbers, and so may be the ends of names like Sample 1."""
    return all(map(bytes.isdigit, fields)) and all(int(a) < int(b) for a, b in pairwise(fields))
