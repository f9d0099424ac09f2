"""Parquet files: their numeric columns, or one column of lists such as embeddings."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tilerank.buffers import Array, DType
from tilerank.errors import ArgumentError, DamagedError, FormatError, TilerankError
from tilerank.storage.failures import storage_errors
from tilerank.storage.files.cursor import Cursor
from tilerank.storage.files.source import ARROW_BYTES, FileSource
from tilerank.storage.files.stream import Stream, buffered
from tilerank.storage.grid import as_slice
from tilerank.storage.opened import Opened, chosen, oriented
from tilerank.storage.paths import Place
from tilerank.storage.reading import Reading, listed
from tilerank.storage.remote.url import Url
from tilerank.storage.source import ReadProfile
from tilerank.units import KiB, MiB, count, format_size

LARGEST_FOOTER = 64 * MiB
_BATCH = 128 * KiB
"""Values that are decoded at once."""
_SMALL_PAGES = re.compile("parquet-(cpp|mr|rs)")
"""Writers that end a page near 1 MiB. Others may make one of a whole column."""


def open_parquet(path: Place, reading: Reading) -> Opened:
    file = _File(path)
    fields = {field.name: _stored(field.type) for field in file.schema}
    if len(fields) < len(file.schema):
        raise FormatError(f"{path} has two columns of one name. Rename one.")
    names, index = list(fields), _index(file, fields, reading)
    positions = reading.positions(names, len(names), str(path))
    levels = file.pandas.get("index_columns", ()) if reading.index is None else ()
    asked = [name for name in names if name != index and name not in levels]
    asked = asked if positions is None else [names[position] for position in positions]
    lists = [n for n in asked if _is_list(fields[n]) and _dtype(fields[n].value_type) is not None]
    if reading.key or (lists and (positions is None or len(asked) == 1)):
        about = f"{path} is a Parquet file with columns of lists"
        used = [chosen(about, dict.fromkeys(lists, (2, 2)), reading.key)]
        source: _Table = _Lists(file, used, index)
    else:
        used = [name for name in asked if _dtype(fields[name]) is not None]
        if not used or (positions is not None and used != asked):
            raise FormatError(
                f"{path} has no plain numbers in {listed([n for n in asked if n not in used])}. "
                "Choose numeric columns, or one of lists, with columns= (--columns)."
            )
        source = _Columns(file, used, index)
    others = [name for name in names if name not in {*used, index}] if positions is None else []
    found = [f"lists in {used[0]}" if source.sequential else count(len(used), "numeric column")]
    found += [f"row names in {index}"] * bool(index) + [f"left out {listed(others, 5)}"] * bool(
        others
    )
    source.note, source.omits = f"{path}: {', '.join(found)}", bool(others)
    return Opened(oriented(source, not source.sequential), 2, "Parquet")


class _File:
    def __init__(self, path: Place) -> None:
        self.path, self.metadata, stream = path, None, Stream(path)
        stream.read_into(tail := np.zeros(8, np.uint8), max(0, stream.stored_size() - 8))
        self.footer = int(tail[:4].view("<u4")[0])
        if tail[4:].tobytes() == b"PAR1" and self.footer > LARGEST_FOOTER:
            raise FormatError(
                f"{path} has a footer of {format_size(self.footer)}, past the limit of "
                f"{format_size(LARGEST_FOOTER)}. Write it with larger row groups, or as lists."
            )
        with self.opened() as file:
            self.metadata, self.schema = file.metadata, file.schema_arrow
            self.groups = [file.metadata.row_group(k).num_rows for k in range(file.num_row_groups)]
            self.marks = list(accumulate(self.groups, initial=0))
            self.pandas = self.schema.pandas_metadata or {}
            if min(self.groups, default=0) < 0 or self.marks[-1] != file.metadata.num_rows:
                raise ValueError("its row groups do not add up")

    @contextmanager
    def opened(self) -> Iterator[Any]:
        with storage_errors(f"read {self.path}"):
            stored = (
                buffered(self.path) if isinstance(self.path, Url) else pa.OSFile(str(self.path))
            )
        try:
            with stored:
                options = {"buffer_size": MiB, "page_checksum_verification": True}
                yield pq.ParquetFile(stored, metadata=self.metadata, pre_buffer=False, **options)
        except (TilerankError, MemoryError):
            raise
        except (OSError, ValueError, pa.ArrowException) as error:
            raise DamagedError(
                f"{self.path} cannot be read as Parquet: {str(error).strip().rstrip('.')}. Copy or "
                "write it again."
            ) from None

    def batches(self, file: Any, name: str, group: int, size: int) -> Iterator[Any]:
        left = self.groups[group]
        for batch in file.iter_batches(size, [group], [name], use_threads=False):
            left -= len(batch)
            yield getattr(column := batch.column(name), "storage", column)
        if left:
            raise ValueError(f"the column {name} has another number of rows than its row group")

    def chunks(self, names: list[str]) -> Iterator[Any]:
        """The metadata of those columns, in every row group."""
        metadata: Any = self.metadata
        leaves = (metadata.schema.column(k).path for k in range(metadata.num_columns))
        wanted = set(names)
        found = [k for k, leaf in enumerate(leaves) if {leaf, leaf.rsplit(".", 2)[0]} & wanted]
        return (metadata.row_group(g).column(k) for g in range(len(self.groups)) for k in found)


class _Table(FileSource):
    def __init__(self, file: _File, names: list[str], index: str | None, types: list[Any]) -> None:
        super().__init__(file.path)
        self.file, self.names, self.index, self.details = file, names, index, (*names, index)
        self.dtype, page, has_nulls = np.result_type(*set(map(_dtype, types))), 0, False
        with file.opened():
            for chunk in file.chunks(names):
                page = max(page, chunk.total_uncompressed_size)
                if self.dtype.kind in "biu" and (facts := chunk.statistics):
                    has_nulls = has_nulls or bool(facts.null_count)
            small = _SMALL_PAGES.match(file.metadata.created_by or "")  # type: ignore[union-attr]
        self.dtype = np.dtype("f8") if has_nulls else self.dtype
        self.overhead = 3 * min(page, 4 * MiB if small else 128 * MiB) + 40 * MiB
        self.unit = f"a page of {self.name}"

    def row_labels(self) -> Iterator[str]:
        with self.file.opened() as file:
            for group in range(len(self.file.groups)):
                for batch in self.file.batches(file, self.index or "", group, 4 * KiB):
                    is_plain = not (pa.types.is_nested(batch.type) or "binary" in str(batch.type))
                    for word in (_cast(batch, pa.string()) if is_plain else batch).to_pylist():
                        yield word.hex() if isinstance(word, bytes) else str(word or "")

    def numbers(self, values: Any, name: str) -> Array:
        """Not by `to_numpy`, which imports pandas."""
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


class _Columns(_Table):
    """The transpose: each of its rows is a column of the file, and is read alone."""

    def __init__(self, file: _File, names: list[str], index: str | None) -> None:
        types = {field.name: field.type for field in file.schema}
        super().__init__(file, names, index, [types[name] for name in names])
        self.shape, grain = (len(names), file.marks[-1]), (1, max([1, *file.groups]))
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
        with self.file.opened() as file:
            self.identity()
            for row, line in zip(rows, out, strict=True):
                cursor = Cursor(partial(self._column, file, self.names[row]), self.file.marks)
                cursor.visit(cols[0], cols[-1] + 1, partial(_place, line, cols))

    def _column(self, file: Any, name: str, first: int) -> Iterator[Array]:
        for group in range(first, len(self.file.groups)):
            batches = self.file.batches(file, name, group, _BATCH)
            yield from (self.numbers(batch, name) for batch in batches)


class _Lists(_Table):
    """A row group may be far larger than memory, and can be decoded only from its start."""

    sequential = read_once = True

    def __init__(self, file: _File, names: list[str], index: str | None) -> None:
        super().__init__(file, names, index, [_stored(file.schema.field(names[0]).type).value_type])
        with file.opened() as opened:
            groups = (k for k, rows in enumerate(file.groups) if rows)
            first = next((b for k in groups for b in file.batches(opened, names[0], k, 1)), None)
        width = 0 if first is None else len(first.flatten())
        if file.marks[-1] and not width:
            raise FormatError(f"Row 1 of {self.name} has no values in {names[0]}. Remove that row.")
        self.shape, grain = (file.marks[-1], width), (1, max(1, width))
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

        self.identity()
        self.cursor = self.cursor or Cursor(self._rows, self.file.marks)
        self.cursor.visit(rows[0], rows[-1] + 1, take)

    def _rows(self, first: int) -> Iterator[Array]:
        (name,), width, row = self.names, self.shape[1], self.file.marks[first]
        with self.file.opened() as file:
            for group in range(first, len(self.file.groups)):
                for batch in self.file.batches(file, name, group, max(1, _BATCH // width)):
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
    """Of the values that begin at that position, those that are wanted."""
    first = -((wanted.start - position) // wanted.step)
    values = values[wanted.start + first * wanted.step - position :: wanted.step]
    out[first : first + len(values)] = values


def _index(file: _File, fields: dict[str, Any], reading: Reading) -> str | None:
    """The column that names the rows: pandas' index, or the first of text, or one called id."""
    if isinstance(reading.index, str) and reading.index not in fields:
        raise ArgumentError(
            f"{file.path} has no column {reading.index!r}. Its columns: {listed(list(fields))}."
        )
    if reading.index is not None:
        return next(iter(fields), None) if reading.index is True else reading.index or None
    found = [n for n in file.pandas.get("index_columns", ()) if isinstance(n, str) and n in fields]
    found += [name for name, kind in fields.items() if name.lower() == "id" and not _is_list(kind)]
    found += [name for name, kind in fields.items() if re.search("^[a-z_]*string", str(kind))]
    return found[0] if found and len(fields) > 1 else None


def _stored(kind: Any) -> Any:
    """Tensors are stored as lists."""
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
