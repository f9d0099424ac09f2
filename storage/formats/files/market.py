"""Matrix Market files. Their entries are a text matrix, which is staged and then laid out."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tilerank.buffers import Array, DType, Shape
from tilerank.errors import FormatError
from tilerank.storage.core.grid import as_slice, cut
from tilerank.storage.core.source import ReadProfile
from tilerank.storage.core.view import View, load
from tilerank.storage.formats.files.source import FileSource
from tilerank.storage.formats.files.stream import Stream
from tilerank.storage.formats.opened import Opened, oriented
from tilerank.storage.formats.reading import Reading
from tilerank.storage.formats.text.dialect import Dialect
from tilerank.storage.formats.text.lines import Lines, segments
from tilerank.storage.formats.text.source import TextSource
from tilerank.storage.formats.text.syntax import Syntax
from tilerank.storage.sparse.band import overflow
from tilerank.storage.sparse.listed import Listed, Triplets
from tilerank.units import KiB, ceil_div, count, format_shape

_PIECE = 256 * KiB
"""Entries that are read at once."""
_FIELDS = {"real": "f8", "double": "f8", "complex": "c16", "integer": "i8", "pattern": "f8"}
_FIELDS["unsigned-integer"] = "u8"
_SYMMETRIES = ("general", "symmetric", "skew-symmetric", "hermitian")


@dataclass(frozen=True)
class _Header:
    is_coordinate: bool
    field: str
    symmetry: str
    shape: Shape
    entries: int
    end: int

    @property
    def width(self) -> int:
        return 2 * self.is_coordinate + {"pattern": 0, "complex": 2}.get(self.field, 1)


def open_market(stream: Stream, reading: Reading) -> Opened:
    header = _read_header(stream)
    stored = np.dtype("f8" if header.field == "complex" else _FIELDS[header.field])
    dialect = Dialect(Syntax(decimal=b"."), header.end, header.width, range(header.width))
    entries = TextSource(stream, reading, dialect, stored)
    if entries.shape[0] != header.entries:
        raise FormatError(
            f"{stream} has {count(entries.shape[0], 'line')} of entries, and its header calls for "
            f"{header.entries:,}. Copy or write it again."
        )
    source = (_CoordinateSource if header.is_coordinate else _DenseSource)(entries, header)
    layout = "coordinate" if header.is_coordinate else "array"
    name = f"Matrix Market, {layout} {header.field} {header.symmetry}"
    return Opened(oriented(source, not header.is_coordinate), 2, name)


def _read_header(stream: Stream) -> _Header:
    words = re.split(rb"[\r\n]", stream.head().lstrip(b"\xef\xbb\xbf \t\r\n"))[0].lower().split()
    kind, layout, field, symmetry = (w.decode("latin1") for w in (words + [b""] * 4)[1:5])
    is_coordinate, sizes, end = layout == "coordinate", [], 0
    known = field in _FIELDS and symmetry in _SYMMETRIES and kind == "matrix"
    if not known or not (is_coordinate or (layout == "array" and field != "pattern")):
        raise FormatError(
            f"{stream} has a Matrix Market banner of an unknown kind. It should read like "
            "'%%MatrixMarket matrix coordinate real general'."
        )
    for offset, data in segments(stream):
        if len(lines := Lines(data, Syntax())):
            sizes = data[lines.starts[0] : lines.ends[0]].split(maxsplit=4)
            end = offset + int(lines.ends[0])
            break
    if len(sizes) != 2 + is_coordinate or not all(re.fullmatch(rb"\d{1,15}", n) for n in sizes):
        wanted = "rows, columns and entries" if is_coordinate else "rows and columns"
        raise FormatError(f"{stream} lacks the line that counts its {wanted}. Write it again.")
    rows, cols, *entries = map(int, sizes)
    if symmetry != "general" and rows != cols:
        raise FormatError(f"{stream} is {symmetry}, yet {format_shape((rows, cols))}. Correct it.")
    triangle = rows * (rows + (-1 if symmetry == "skew-symmetric" else 1)) // 2
    entries = entries or [rows * cols if symmetry == "general" else triangle]
    return _Header(is_coordinate, field, symmetry, (rows, cols), entries[0], end)


class _MarketSource(FileSource):
    read_once = is_hashed = True

    def __init__(self, entries: TextSource, header: _Header) -> None:
        super().__init__(entries.paths[0], entries.name)
        self.children, self.header = (View.of(entries),), header
        self.details = header, entries.details
        self.dtype: DType = np.dtype(_FIELDS[header.field])
        self.shape = header.shape if header.is_coordinate else header.shape[::-1]

    def entries(self, start: int) -> Array:
        return load(self.children[0][start : start + _PIECE, :])

    def values(self, entries: Array) -> Array:
        if self.header.field == "complex":
            return np.ascontiguousarray(entries[:, -2:]).view(complex)[:, 0]
        return np.ones(len(entries)) if self.header.field == "pattern" else entries[:, -1]

    def mirrored(self, values: Array) -> Array:
        if self.header.symmetry != "skew-symmetric":
            return values.conj() if self.header.symmetry == "hermitian" else values
        if (
            values.dtype.kind in "iu"
            and ((-values == values) | (values.dtype.kind == "u"))[values != 0].any()
        ):
            raise overflow(self.name, self.dtype)
        return -values


class _CoordinateSource(_MarketSource, Listed):
    def __init__(self, entries: TextSource, header: _Header) -> None:
        super().__init__(entries, header)
        size = min(_PIECE, header.entries) * (1 if header.symmetry == "general" else 2)
        self.describe(ceil_div(header.entries, _PIECE), size, entries.profile.memory)

    def batch(self, number: int) -> Triplets:
        entries = self.entries(start := number * _PIECE)
        i, j = (self._indices(entries, axis, start) for axis in (0, 1))
        values, apart = self.values(entries), i != j
        if self.header.symmetry == "general":
            return i, j, values
        mirrored = self.mirrored(values[apart])
        return np.append(i, j[apart]), np.append(j, i[apart]), np.append(values, mirrored)

    def _indices(self, entries: Array, axis: int, start: int) -> Array:
        given, length = entries[:, axis], self.shape[axis]
        if not (valid := (given >= 1) & (given <= length) & (given == np.rint(given))).all():
            raise FormatError(
                f"Entry {start + valid.argmin() + 1:,} of {self.name} is in "
                f"{('row', 'column')[axis]} {given[valid.argmin()]:.15g}, which is not one from 1 "
                f"to {length:,}. Correct it."
            )
        return given.astype(np.int64) - 1


class _DenseSource(_MarketSource):
    """The transpose of a dense matrix, whose file goes column by column.

    In a symmetric file, each column begins at the diagonal.
    """

    @property
    def profile(self) -> ReadProfile:  # type: ignore[override]
        grain = 1, max(1, self.shape[1])
        held = self.children[0].base.profile.memory + 120 * min(_PIECE, self.header.entries)
        return ReadProfile(grain, grain, 0, held, held, 5e-6)

    def read_into(self, rows: range, cols: range, out: Array, workspace: Array) -> None:
        symmetry = self.header.symmetry
        if symmetry == "skew-symmetric":
            out[...] = 0
        gap = None if symmetry == "general" else int(symmetry == "skew-symmetric")
        for line, part, values in self._runs(rows, cols, gap):
            out[line, part] = values
        for line, part, values in self._runs(cols, rows, 1) if gap is not None else ():
            out[part, line] = self.mirrored(values)

    def _runs(
        self, lines: range, span: range, gap: int | None
    ) -> Iterator[tuple[int, slice, Array]]:
        """Yield each stored line's values in `span` that are at least `gap` past the diagonal."""
        length, is_skew = self.shape[1], self.header.symmetry == "skew-symmetric"
        start, held = 0, np.empty(0)
        for number, line in enumerate(lines):
            origin, first = line * length, 0
            if gap is not None:
                origin -= line * (line + 1) // 2 + (line + 1) * is_skew
                first = max(0, -((span.start - line - gap) // span.step))
            for part in cut(range(first, len(span)), max(1, _PIECE // span.step)):
                low, high = origin + span[part[0]], origin + span[part[-1]] + 1
                if low < start or high > start + len(held):
                    start, held = low, self.values(self.entries(low))
                yield number, as_slice(part), held[low - start : high - start : span.step]
