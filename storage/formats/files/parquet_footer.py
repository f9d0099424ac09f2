"""A Parquet file's metadata. Arrow holds ten times the footer, so it gets a large one in parts."""

from __future__ import annotations

from array import array
from base64 import b64decode
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tilerank.errors import FormatError
from tilerank.storage.formats.files import thrift
from tilerank.storage.formats.files.stream import Stream
from tilerank.storage.formats.files.thrift import BINARY, INT32, INT64, LIST, ThriftReader
from tilerank.storage.stores.json_scan import read_member
from tilerank.units import MiB, format_size

LARGEST_FOOTER = 64 * MiB
_LARGEST_WHOLE = 2 * MiB
_BAND = 256
"""The number of columns in one part of a split footer."""


class Footer:
    """A footer that is small enough to be parsed once, as one part."""

    groups: list[int]
    """The number of rows in each row group."""
    rows: int
    types: dict[str, Any]
    created_by: str
    pandas_index: list[Any]

    def __init__(self, file: Any) -> None:
        self.whole, schema = file.metadata, file.schema_arrow
        self.groups = [self.whole.row_group(k).num_rows for k in range(file.num_row_groups)]
        self.rows, self.created_by = self.whole.num_rows, self.whole.created_by or ""
        pandas = (schema.metadata or {}).get(b"pandas", b"")
        self._describe(list(schema), lambda at: pandas[at.start : at.stop], range(len(pandas)))

    def _describe(self, fields: list[Any], read: Callable[[range], bytes], pandas: range) -> None:
        """`pandas` is the span of pandas' JSON, which may hold a frame's attributes of any size."""
        self.types = {field.name: field.type for field in fields}
        self.is_ambiguous = len(self.types) < len(fields)
        self.pandas_index = list(read_member(read, pandas, "index_columns") or ())

    def locate(self, name: str, group: int) -> tuple[tuple[int, int], int]:
        """The part that describes a column in a row group, and the group's number there."""
        return (0, 0), group

    def part(self, band: int, group: int) -> Any:
        return self.whole

    def chunks(self, names: list[str]) -> Iterator[Any]:
        """The metadata of those columns, in every row group."""
        wanted = set(names)
        bands = {self.locate(name, 0)[0][0] for name in names}
        parts = {self.locate(names[0], group)[0][1] for group in range(len(self.groups))}
        for band in sorted(bands):
            leaves = None
            for part in (self.part(band, group) for group in sorted(parts)):
                paths = (part.schema.column(k).path for k in range(part.num_columns))
                leaves = leaves or [k for k, p in enumerate(paths) if {p, _field(p)} & wanted]
                for group in map(part.row_group, range(part.num_row_groups)):
                    yield from map(group.column, leaves)


class _SplitFooter(Footer):
    """A large footer, which is parsed in parts, each for one band of columns in one row group."""

    def __init__(self, stream: Stream, start: int, size: int) -> None:
        self.stream, self.start, self.created_by = stream, start, ""
        self.groups, self.offsets, entries = [], array("q"), {}
        reader = ThriftReader(_read(stream, start, size))
        for number in reader.fields():
            if number == 2:
                self._read_schema(reader)
            elif number == 3:
                self.rows = reader.integer()
            elif number == 4:
                self.groups = [self._read_group(reader) for _ in range(reader.length())]
            elif number == 5:
                entries = dict(_used_entries(reader))
            elif number == 6:
                self.created_by = reader.binary().decode(errors="replace")
        del reader
        bands = (self._parsed(band, b"", 0) for band in range(len(self.schemas)))
        fields = [field for part in bands for field in part.schema.to_arrow_schema()]
        if encoded := entries.get(b"ARROW:schema"):
            written = list(pa.ipc.read_schema(pa.py_buffer(self._decoded(encoded))))
            fields = (
                list(map(_as_written, fields, written)) if len(written) == len(fields) else fields
            )
        self._describe(fields, self._text, entries.get(b"pandas", range(0)))
        self.bands = {field.name: k // _BAND for k, field in enumerate(fields)}

    def _text(self, span: range) -> bytes:
        return bytes(_read(self.stream, self.start + span.start, len(span)))

    def _decoded(self, span: range) -> bytearray:
        """Decode base64 in pieces, since Arrow's schema repeats all the other entries."""
        found = bytearray()
        for start in range(0, len(span), MiB):
            found += b64decode(self._text(span[start : start + MiB]))
        return found

    def _read_schema(self, reader: ThriftReader) -> None:
        """Split the schema into bands.

        It is a tree in preorder, with a column chunk for each leaf.
        """
        self.schemas: list[bytes] = []
        self.leaves = [0]
        reader.length()
        columns = reader.integers(5)[5]
        for first in range(0, columns, _BAND):
            start, width, leaves = reader.position, min(_BAND, columns - first), self.leaves[-1]
            pending, elements = width, 0
            while pending:
                children = reader.integers(5).get(5, 0)
                pending += children - 1
                elements += 1
                leaves += not children
            root = thrift.struct(
                (4, BINARY, thrift.binary(b"schema")), (5, INT32, thrift.integer(width))
            )
            self.schemas.append(
                thrift.structs(elements + 1, root + reader.data[start : reader.position])
            )
            self.leaves.append(leaves)

    def _read_group(self, reader: ThriftReader) -> int:
        """Note where each band's chunks lie, and return the number of rows."""
        rows = -1
        for number in reader.fields():
            if number == 1:
                if reader.length() != self.leaves[-1]:
                    raise ValueError("a row group does not match the schema")
                for first, last in pairwise([0, *self.leaves]):
                    for _ in range(first, last):
                        reader.skip()
                    self.offsets.append(reader.position)
            elif number == 3:
                rows = reader.integer()
        return rows

    def locate(self, name: str, group: int) -> tuple[tuple[int, int], int]:
        return (self.bands[name], group), 0

    def part(self, band: int, group: int) -> Any:
        at = group * len(self.leaves) + band
        start, stop = self.offsets[at : at + 2]
        chunks, rows = _read(self.stream, self.start + start, stop - start), self.groups[group]
        columns = thrift.structs(self.leaves[band + 1] - self.leaves[band], chunks)
        sizes = (2, INT64, thrift.integer(0)), (3, INT64, thrift.integer(rows))
        return self._parsed(band, thrift.struct((1, LIST, columns), *sizes), rows)

    def _parsed(self, band: int, group: bytes, rows: int) -> Any:
        footer = thrift.struct(
            (1, INT32, thrift.integer(2)),
            (2, LIST, self.schemas[band]),
            (3, INT64, thrift.integer(rows)),
            (4, LIST, thrift.structs(bool(group), group)),
            (6, BINARY, thrift.binary(self.created_by.encode())),
        )
        ending = len(footer).to_bytes(4, "little") + b"PAR1"
        return pq.read_metadata(pa.BufferReader(b"PAR1" + footer + ending))


def read_footer(stream: Stream, file: Any) -> Footer:
    """Parse a file's footer, in parts if it is large. `file` is the open file, for Arrow."""
    end = max(0, stream.stored_size() - 8)
    tail = _read(stream, end, 8)
    size = int.from_bytes(tail[:4], "little") if tail[4:] == b"PAR1" else 0
    if size > LARGEST_FOOTER:
        raise FormatError(
            f"{stream} has a footer of {format_size(size)}, past the limit of "
            f"{format_size(LARGEST_FOOTER)}. Write it with larger row groups, or as lists."
        )
    try:
        is_large = _LARGEST_WHOLE < size <= end
        footer = (
            _SplitFooter(stream, end - size, size) if is_large else Footer(pq.ParquetFile(file))
        )
        if min(footer.groups, default=0) < 0 or sum(footer.groups) != footer.rows:
            raise ValueError("its row groups do not add up")
    except (LookupError, AttributeError, TypeError, RecursionError):
        raise ValueError("its footer is damaged") from None
    return footer


def pages(stream: Stream, chunk: Any) -> Iterator[tuple[int, int]]:
    """The decoded bytes and the number of values of each page of a column chunk."""
    starts = chunk.dictionary_page_offset, chunk.data_page_offset
    position = min(start for start in starts if start)
    end = position + chunk.total_compressed_size
    while position < end:
        for most in (1024, 16 * MiB):  # A header may hold the longest and the shortest value.
            reader, sizes, values = ThriftReader(_read(stream, position, most)), {}, 0
            try:
                for number in reader.fields():
                    if number in (2, 3):
                        sizes[number] = reader.integer()
                    elif number in (5, 7, 8):
                        values = reader.integers(1)[1]
                position += reader.position + max(0, sizes[3])
                yield sizes[2], values
                break
            except (LookupError, RecursionError):
                continue
        else:
            raise ValueError("the header of a page is damaged")


def _used_entries(reader: ThriftReader) -> Iterator[tuple[bytes, range]]:
    """Yield the key and the value's span for those entries that describe the columns."""
    for _ in range(reader.length()):
        spans = [reader.span() for _ in reader.fields()]
        for key in (b"ARROW:schema", b"pandas"):
            if len(spans[0]) == len(key) and reader.data.startswith(key, spans[0].start):
                yield key, spans[1][: len(reader.data)] if spans[1:] else range(0)


def _field(path: str) -> str:
    """Return the name of the column of lists that a leaf's path belongs to."""
    return path.rsplit(".", 2)[0]


def _as_written(field: Any, written: Any) -> Any:
    """Restore a column's original type as Arrow does, except for categories that are not text."""
    is_lost = pa.types.is_dictionary(written.type) and not pa.types.is_string(field.type)
    return field if is_lost or field.name != written.name else written


def _read(stream: Stream, start: int, size: int) -> bytearray:
    data = bytearray(size)
    del data[stream.read_into(np.frombuffer(data, np.uint8), start) :]
    return data
