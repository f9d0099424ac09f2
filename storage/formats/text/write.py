"""Text that `np.loadtxt` and tilerank read back bit for bit."""

from collections.abc import Iterator
from importlib import import_module
from itertools import chain
from typing import BinaryIO

import numpy as np

from tilerank.buffers import Array, DType, Shape, pieces
from tilerank.errors import ShapeError
from tilerank.storage.formats.text import words
from tilerank.storage.formats.text.lines import LONGEST_LINE
from tilerank.storage.formats.text.numeric_header import may_be_column_numbers
from tilerank.units import KiB, format_size

_LOOKED_AT = 1000


def longest_value(dtype: DType) -> int:
    """The most bytes that a value and its delimiter take."""
    return {"b": 2, "f": 26, "c": 52}.get(dtype.kind, 2 + (5 * dtype.itemsize + 1) // 2)


def check_writable(shape: Shape, dtype: DType) -> None:
    if not all(shape):
        raise ShapeError("Text cannot record the shape of an empty matrix. Use .npy or Zarr.")
    if shape[1] * longest_value(dtype) > LONGEST_LINE:
        raise ShapeError(
            f"Rows of {shape[1]:,} values could pass the limit of {format_size(LONGEST_LINE)} for "
            "a line of text. Use .npy or Zarr."
        )
    import_module("tilerank.storage.formats.text.formatting")  # The plan must count Arrow's memory.


def quoted(label: str, delimiter: bytes, heads_data: bool = False) -> bytes:
    if delimiter != b",":  # Only CSV has line breaks in quotes.
        label = label.replace("\r", " ").replace("\n", " ")
    return words.written(label, heads_data)


class TextWriter:
    """Writes delimited text from blocks of whole rows that come in order."""

    def __init__(
        self,
        file: BinaryIO,
        delimiter: str,
        rows: Iterator[str] | None,
        columns: Iterator[str] | None,
    ) -> None:
        self.file, self.delimiter, self.rows = file, delimiter.encode(), rows
        self.is_bare, self.is_first = rows is None and columns is None, columns is None
        if columns is not None:
            first = b'""' if rows else quoted(next(columns), self.delimiter, True)
            others = (self.delimiter + quoted(name, self.delimiter) for name in columns)
            file.writelines(chain([first], others, [b"\n"]))

    def write(self, top: int, left: int, block: Array) -> None:
        from tilerank.storage.formats.text.formatting import formatted

        if not top and self.is_bare and self._seems_a_header(block):
            self.file.write(b"+")
        for down, across in pieces(block.shape, 16 * KiB):
            text = formatted(block[down, across], self.delimiter, across.stop >= block.shape[1])
            if self.rows is None or across.start:
                self.file.write(text)
                continue
            for line in text.splitlines(keepends=True):
                name = quoted(next(self.rows), self.delimiter, self.is_first)
                self.file.write(name + self.delimiter + line)
                self.is_first = False

    def _seems_a_header(self, block: Array) -> bool:
        """Tell whether a first row like 0, 1, 2 needs a sign, lest it be read as column numbers."""
        if block.dtype.kind not in "iu" or self.delimiter == b" ":
            return False
        first, *second = np.asarray(block[:2, :_LOOKED_AT]).tolist()
        return may_be_column_numbers(first, [b"%d" % number for row in second for number in row])
