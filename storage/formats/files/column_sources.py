"""Sources over a Parquet or Arrow table: its numeric columns, or one column of lists."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tilerank.buffers import Array, DType
from tilerank.caching import cached_property
from tilerank.errors import ArgumentError, FormatError
from tilerank.storage.core.grid import as_slice
from tilerank.storage.core.source import ReadProfile, Source
from tilerank.storage.formats.files.columnar import LABEL_BYTES, Columnar
from tilerank.storage.formats.files.cursor import Cursor
from tilerank.storage.formats.files.source import ARROW_BYTES
from tilerank.storage.formats.members import UNKNOWN_SHAPE, chosen
from tilerank.storage.formats.opened import Opened, oriented
from tilerank.storage.formats.reading import Reading, listed
from tilerank.storage.formats.text.cautions import IDENTIFIER, about_identifiers
from tilerank.units import KiB, MiB, count

_BATCH = 128 * KiB
"""The number of values that are decoded at once."""
_MOST_PROBED = 20
"""How many columns that are named like identifiers are looked into."""


def open_columns(file: Columnar, reading: Reading) -> Opened:
    fields, path = {name: _stored(kind) for name, kind in file.types.items()}, file.name
    if file.is_ambiguous:
        raise FormatError(f"{path} has two columns of one name. Rename one.")
    names, index = list(fields), _index(file, fields, reading)
    positions = reading.positions(names, len(names), path)
    levels = file.pandas_index if reading.index is None else ()
    asked = [name for name in names if name != index and name not in levels]
    asked = asked if positions is None else [names[position] for position in positions]
    lists = [n for n in asked if _is_list(fields[n]) and _dtype(fields[n].value_type) is not None]
    if reading.key or (lists and (positions is None or len(asked) == 1)):
        kind = "a table with columns of lists"
        used = [chosen(path, kind, dict.fromkeys(lists, UNKNOWN_SHAPE), reading.key)]
        source: _TableSource = _ListColumn(file, used, index)
    else:
        used = [name for name in asked if _dtype(fields[name]) is not None]
        if not used or (positions is not None and used != asked):
            others = [name for name in asked if _dtype(fields[name]) is None]
            raise FormatError(
                f"{path} has no plain numbers in {listed(others)}. "
                "Choose numeric columns, or one of lists, with columns= (--columns)."
            )
        source = _NumericColumns(file, used, index)
    taken = {*used, index}
    others = [name for name in names if name not in taken] if positions is None else []
    found = [f"lists in {used[0]}" if source.sequential else count(len(used), "numeric column")]
    found += [f"row names in {index}"] * bool(index)
    found += [f"left out {listed(others, 5)}"] * bool(others)
    source.note, source.omits = f"{path}: {', '.join(found)}", bool(others)
    if positions is None and not source.sequential:
        suspects = [n for n in used if IDENTIFIER.fullmatch(n) and pa.types.is_integer(fields[n])]
        if distinct := [name for name in suspects[:_MOST_PROBED] if source.seems_distinct(name)]:
            source.note += f". {about_identifiers(distinct, bool(index))}"
            source.omits = True
    return Opened(oriented(source, not source.sequential), 2, file.format)


class _TableSource(Source):
    def __init__(
        self, file: Columnar, names: list[str], index: str | None, types: list[Any]
    ) -> None:
        self.file, self.names, self.index, self.name = file, names, index, file.name
        self.key, self.paths, self.in_memory = (file.key, *names, index), file.paths, not file.paths
        self.dtype = np.result_type(*set(map(_dtype, types)))
        held, has_nulls = file.memory_and_nulls(names, self.dtype.kind in "biu")
        self.dtype = np.dtype("f8") if has_nulls else self.dtype
        self.overhead, self.unit = held + 40 * MiB, f"{file.unit} of {self.name}"

    def identity(self) -> str | None:
        return (found := self.file.identity()) and f"{found}:{(*self.names, self.index)!a}"

    def seems_distinct(self, name: str) -> bool:
        """Tell whether a column's first values all differ. Assume so if its pages are too large."""
        if self.overhead > 64 * MiB:
            return True
        with self.file.opened() as reader:
            groups = range(len(self.file.groups))
            batches = (batch for k in groups for batch in reader.batches(name, k, 400))
            first = islice((value for batch in batches for value in batch.to_pylist()), 400)
            values = [value for value in first if value is not None]
        return len(set(values)) == len(values) > 1

    def row_labels(self) -> Iterator[str]:
        """Yield the row names in small batches, since a few stored kilobytes may be gigabytes."""
        name, usual = self.index or "", self._label_sizes[0]
        is_text = re.search("string|binary", str(self.file.types[name]))
        with self.file.opened() as reader:
            for group in range(len(self.file.groups)):
                longest = max(usual, reader.longest_repeated(name, group) if is_text else 0)
                for batch in reader.batches(
                    name, group, max(1, min(4 * KiB, LABEL_BYTES // longest))
                ):
                    is_plain = not (pa.types.is_nested(batch.type) or "binary" in str(batch.type))
                    for word in (_cast(batch, pa.string()) if is_plain else batch).to_pylist():
                        yield word.hex() if isinstance(word, bytes) else str(word or "")
        pa.default_memory_pool().release_unused()

    def label_memory(self, axis: int) -> int:
        """Count the pages, and a batch in Arrow and in Python. JSON may be six times as long."""
        longest, page = self._label_sizes if axis == (not self.sequential) else (0, 0)
        return 5 * page + 8 * LABEL_BYTES + 16 * longest

    @cached_property
    def _label_sizes(self) -> tuple[int, int]:
        return self.file.label_sizes(self.index) if self.index else (1, 0)

    def numbers(self, values: Any, name: str) -> Array:
        """Convert an Arrow array to NumPy without `to_numpy`, which imports pandas."""
        dtype = np.dtype("u1") if self.dtype.kind == "b" else self.dtype
        if pa.types.is_decimal(values.type) and values.type.scale:
            values = _cast(values, pa.string())  # The direct cast is not correctly rounded.
        values = _cast(values, pa.uint8()) if pa.types.is_boolean(values.type) else values
        own = _dtype(values.type)
        try:
            values = _cast(_cast(values, pa.from_numpy_dtype(dtype if own is None else own)), dtype)
        except pa.ArrowInvalid:
            raise FormatError(
                f"The column {name} of {self.name} has an integer that {dtype} may not hold "
                "exactly. Read it apart from columns of fractions, with columns= (--columns)."
            ) from None
        validity, data = values.buffers()
        found = np.frombuffer(data or b"", dtype, len(values), values.offset * dtype.itemsize)
        if not values.null_count:
            return found
        if dtype.kind != "f":
            raise FormatError(
                f"The column {name} of {self.name} has missing values, which its statistics do "
                "not show. Write it as floats."
            )
        present = np.unpackbits(np.frombuffer(validity, np.uint8), bitorder="little")
        return np.where(present[values.offset :][: len(found)], found, np.nan)


class _NumericColumns(_TableSource):
    """The transpose of a table: each of its rows is a column of the file, and is read alone."""

    def __init__(self, file: Columnar, names: list[str], index: str | None) -> None:
        super().__init__(file, names, index, [file.types[name] for name in names])
        self.shape, grain = (len(names), file.edges[-1]), (1, max([1, *file.groups]))
        self.profile = ReadProfile(
            *(grain, grain, 0, self.overhead, self.overhead),
            request_seconds=200e-6,
            byte_seconds=1.5e-9,
            unit=self.unit,
            library=ARROW_BYTES,
        )

    def labels(self, axis: int) -> Iterator[str] | None:
        return iter(self.names) if axis == 0 else self.row_labels() if self.index else None

    def read_into(self, rows: range, cols: range, out: Array, workspace: Array) -> None:
        edges = self.file.edges
        with self.file.opened() as reader:
            self.file.check()
            for group in range(bisect_right(edges, cols[0]) - 1, bisect_right(edges, cols[-1])):
                for row, line in zip(rows, out, strict=True):
                    position = edges[group]
                    for batch in reader.batches(self.names[row], group, _BATCH):
                        _place(line, cols, position, self.numbers(batch, self.names[row]))
                        if (position := position + len(batch)) > cols[-1]:
                            break


class _ListColumn(_TableSource):
    """A column of lists of one length, such as embeddings, with one row for each list.

    It is read in order, since a row group may exceed memory and is decoded only from its start.
    """

    sequential = read_once = True

    def __init__(self, file: Columnar, names: list[str], index: str | None) -> None:
        super().__init__(file, names, index, [_stored(file.types[names[0]]).value_type])
        with file.opened() as reader:
            groups = (k for k, rows in enumerate(file.groups) if rows)
            first = next((b for k in groups for b in reader.batches(names[0], k, 1)), None)
        width = 0 if first is None else len(first.flatten())
        if file.edges[-1] and not width:
            raise FormatError(f"Row 1 of {self.name} has no values in {names[0]}. Remove that row.")
        self.shape, grain = (file.edges[-1], width), (1, max(1, width))
        overhead = self.overhead + 64 * width
        self.profile = ReadProfile(grain, (1024, grain[1]), 0, overhead, overhead, unit=self.unit)
        self.cursor: Cursor | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"cursor": None}

    def labels(self, axis: int) -> Iterator[str] | None:
        return self.row_labels() if axis == 0 and self.index else None

    def read_into(self, rows: range, cols: range, out: Array, workspace: Array) -> None:
        def take(position: int, values: Array) -> None:
            _place(out, rows, position, values[:, as_slice(cols)])

        self.file.check()
        self.cursor = self.cursor or Cursor(self._rows, self.file.edges)
        self.cursor.visit(rows[0], rows[-1] + 1, take)

    def _rows(self, first: int) -> Iterator[Array]:
        (name,), width, row = self.names, self.shape[1], self.file.edges[first]
        with self.file.opened() as reader:
            for group in range(first, len(self.file.groups)):
                for batch in reader.batches(name, group, max(1, _BATCH // width)):
                    lengths = pc.list_value_length(batch).to_pylist()
                    if wrong := [(k, n or 0) for k, n in enumerate(lengths) if n != width]:
                        raise FormatError(
                            f"Row {row + wrong[0][0] + 1:,} of {self.name} has "
                            f"{count(wrong[0][1], 'value')} in {name}, and the first {width:,}. "
                            "Give every row a list of the same length."
                        )
                    row += len(batch)
                    yield self.numbers(batch.flatten(), name).reshape(-1, width)


def _place(out: Array, wanted: range, position: int, values: Array) -> None:
    """Copy the `wanted` positions to `out`, from `values` that begin at `position`."""
    first = max(0, -((wanted.start - position) // wanted.step))
    values = values[wanted.start + first * wanted.step - position :: wanted.step]
    values = values[: len(out[first:])]
    out[first : first + len(values)] = values


def _index(file: Columnar, fields: dict[str, Any], reading: Reading) -> str | None:
    """Choose the column of row names: pandas' index, one called id, or the first of text."""
    if isinstance(reading.index, str) and reading.index not in fields:
        raise ArgumentError(
            f"{file.name} has no column {reading.index!r}. Its columns: {listed(list(fields))}."
        )
    if reading.index is not None:
        return next(iter(fields), None) if reading.index is True else reading.index or None
    found = [n for n in file.pandas_index if isinstance(n, str) and n in fields]
    found += [name for name, kind in fields.items() if name.lower() == "id" and not _is_list(kind)]
    found += [name for name, kind in fields.items() if re.search("^[a-z_]*string", str(kind))]
    return found[0] if found and len(fields) > 1 else None


def _stored(kind: Any) -> Any:
    """Return the list type in which a tensor type is stored, or any other type unchanged."""
    return kind.storage_type if isinstance(kind, pa.FixedShapeTensorType) else kind


def _is_list(kind: Any) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _dtype(kind: Any) -> DType | None:
    if pa.types.is_decimal(kind):
        return np.dtype("f8" if kind.scale else "i8")
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        letter = "f" if pa.types.is_floating(kind) else str(kind)[0]
        return np.dtype(f"{letter}{kind.bit_width // 8}")
    return np.dtype("?") if pa.types.is_boolean(kind) else None


def _cast(values: Any, kind: Any) -> Any:
    return pc.cast(values, pa.from_numpy_dtype(kind) if isinstance(kind, np.dtype) else kind)
