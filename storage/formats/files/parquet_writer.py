"""Writing Parquet: a matrix with its labels, as pandas would, or columns of numbers and text."""

import json
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tilerank.buffers import Array, DType, copy_into
from tilerank.errors import ArgumentError
from tilerank.storage.formats.arrow_arrays import arrow_array
from tilerank.units import MiB

_INDEX = "__index_level_0__"
_GROUP = 8 * MiB
"""The bytes of batches that are gathered into one row group."""


class TableWriter:
    """Writes Parquet from columns that are arrays of numbers, or lists of texts in UTF-8."""

    def __init__(self, file: BinaryIO, empty: Mapping[str, Any], index: str | None = None) -> None:
        schema, self.waiting = _batch(empty).schema, list[Any]()
        if index:
            about = {"name": None, "field_name": index, "pandas_type": "unicode"}
            about |= {"numpy_type": "object", "metadata": None}
            pandas = {"index_columns": [index], "column_indexes": [], "columns": [about]}
            schema = schema.with_metadata({"pandas": json.dumps(pandas)})
        self.writer = pq.ParquetWriter(
            file,
            schema,
            use_dictionary=False,
            write_page_checksum=True,
            memory_pool=pa.system_memory_pool(),
        )

    def write(self, columns: Mapping[str, Any]) -> None:
        self.waiting.append(_batch(columns))
        if sum(batch.nbytes for batch in self.waiting) >= _GROUP:
            self._flush()

    def close(self) -> None:
        self._flush()
        self.writer.close()

    def _flush(self) -> None:
        batches, self.waiting = self.waiting, []
        self.writer.write_table(pa.Table.from_batches(batches, self.writer.schema), 2**26)


class MatrixWriter(TableWriter):
    """Writes a matrix as Parquet, from blocks of whole rows that come in order."""

    def __init__(
        self,
        file: BinaryIO,
        width: int,
        dtype: DType,
        rows: Iterator[str] | None,
        columns: Iterable[str] | None,
    ) -> None:
        self.rows, self.names = rows, [*map(str, range(width) if columns is None else columns)]
        if len({*self.names, _INDEX}) <= width:
            raise ArgumentError(
                "Two columns have one name, which Parquet does not allow. Leave the names out with "
                "labels=False (--no-labels) of convert, or save it as Zarr."
            )
        super().__init__(
            file, self._columns(np.empty((0, width), dtype)), None if rows is None else _INDEX
        )

    def write_block(self, top: int, left: int, block: Array) -> None:
        self.write(self._columns(block))

    def _columns(self, block: Array) -> dict[str, Any]:
        copy_into(by_columns := np.empty(block.shape, block.dtype, "F"), block)
        found: dict[str, Any] = dict(zip(self.names, by_columns.T, strict=True))
        if self.rows is not None:
            found[_INDEX] = [
                name.encode(errors="replace") for name in islice(self.rows, len(block))
            ]
        return found


def _batch(columns: Mapping[str, Any]) -> Any:
    return pa.RecordBatch.from_arrays([*map(arrow_array, columns.values())], [*columns])
