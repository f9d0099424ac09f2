"""Parquet files, read a page at a time."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow.parquet as pq

from tilerank.storage.formats.files.columnar import LABEL_BYTES, Columnar, longest_in_dictionary
from tilerank.storage.formats.files.parquet_footer import pages, read_footer
from tilerank.storage.formats.files.stream import Stream
from tilerank.storage.fs.paths import Place
from tilerank.units import MiB

_SMALL_PAGES = re.compile("parquet-(cpp|mr|rs)")
"""Writers that end a page near 1 MiB. Others may make one of a whole column."""


class Parquet(Columnar):
    format, unit = "Parquet", "a page"

    def __init__(self, path: Place) -> None:
        super().__init__(path)
        with self.stored() as stored:
            self.footer = footer = read_footer(Stream(path), stored)
        self.types, self.is_ambiguous = footer.types, footer.is_ambiguous
        self.pandas_index, self.groups = footer.pandas_index, footer.groups

    @contextmanager
    def opened(self) -> Iterator[_ParquetReader]:
        with self.stored() as stored:
            yield _ParquetReader(self, stored)

    def memory_and_nulls(self, names: list[str], nulls_matter: bool) -> tuple[int, bool]:
        page, has_nulls = 0, False
        with self.stored():
            for chunk in self.footer.chunks(names):
                page = max(page, chunk.total_uncompressed_size)
                if nulls_matter and (facts := chunk.statistics):
                    has_nulls = has_nulls or bool(facts.null_count)
        small = _SMALL_PAGES.match(self.footer.created_by)
        return 3 * min(page, 4 * MiB if small else 128 * MiB), has_nulls

    def label_sizes(self, name: str) -> tuple[int, int]:
        longest, page = 1, 0
        with self.stored():
            for chunk in self.footer.chunks([name]):
                whole = chunk.total_uncompressed_size, chunk.num_values
                is_delta = "DELTA_BYTE_ARRAY" in chunk.encodings  # A name may repeat the last.
                sizes = pages(Stream(self.paths[0]), chunk) if whole[0] > LABEL_BYTES else [whole]
                for size, n in sizes:
                    longest = max(longest, size // (1 if is_delta else n or 1))
                    page = max(page, size)
        return longest, page


class _ParquetReader:
    """An open file. It keeps the part of the footer that it has used last."""

    def __init__(self, file: Parquet, stored: Any) -> None:
        self.file, self.stored = file, stored
        self.last: tuple[object, Any] = None, None

    def batches(self, name: str, group: int, size: int, as_codes: bool = False) -> Iterator[Any]:
        """Yield a column's values in a row group. `as_codes` leaves text dictionary-encoded."""
        (part, number), left = self.file.footer.locate(name, group), self.file.groups[group]
        if self.last[0] != (part, as_codes):
            options = {"buffer_size": MiB, "page_checksum_verification": True, "pre_buffer": False}
            metadata, codes = self.file.footer.part(*part), [name] if as_codes else None
            arrow = pq.ParquetFile(self.stored, metadata=metadata, read_dictionary=codes, **options)
            self.last = (part, as_codes), arrow
        for batch in self.last[1].iter_batches(size, [number], [name], use_threads=False):
            left -= len(batch)
            yield getattr(column := batch.column(name), "storage", column)
        if left:
            raise ValueError(f"the column {name} has another number of rows than its row group")

    def longest_repeated(self, name: str, group: int) -> int:
        return longest_in_dictionary(next(self.batches(name, group, 1, as_codes=True), None))
