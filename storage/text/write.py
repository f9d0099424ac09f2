"""Text that `np.loadtxt` and tilerank read back bit for bit."""

from collections.abc import Callable
from typing import Any, BinaryIO

from tilerank.buffers import Array, DType, Shape, pieces
from tilerank.errors import ShapeError
from tilerank.storage.text.scan import LONGEST_LINE
from tilerank.units import KiB, format_size

# Narrow floats are written as the float64 they equal, so that every reader gets the same value.
_SPELLING: dict[str, Callable[[Any], str]] = {
    "b": "{:d}".format,
    "c": lambda value: f"({value.real!r}{value.imag:+}j)",
}


def longest_value(dtype: DType) -> int:
    """The most bytes that a value and its delimiter take."""
    return {"b": 2, "f": 25, "c": 52}.get(dtype.kind, 2 + (5 * dtype.itemsize + 1) // 2)


def check_writable(shape: Shape, dtype: DType) -> None:
    if not all(shape):
        raise ShapeError("Text cannot record the shape of an empty matrix. Use .npy or Zarr.")
    if shape[1] * longest_value(dtype) > LONGEST_LINE:
        raise ShapeError(
            f"Rows of {shape[1]:,} values could pass the limit of {format_size(LONGEST_LINE)} for "
            "a line of text. Use .npy or Zarr."
        )


class TextWriter:
    """Takes blocks of whole rows, from top to bottom."""

    def __init__(self, file: BinaryIO, delimiter: str) -> None:
        self.file, self.delimiter = file, delimiter

    def write(self, top: int, left: int, block: Array) -> None:
        spell = _SPELLING.get(block.dtype.kind, repr)
        for down, across in pieces(block.shape, 4 * KiB):
            end = "\n" if across.stop >= block.shape[1] else self.delimiter
            rows = block[down, across].tolist()
            text = "".join(self.delimiter.join(map(spell, row)) + end for row in rows)
            self.file.write(text.encode())
