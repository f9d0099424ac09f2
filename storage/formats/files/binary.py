"""Raw binary, of a shape and dtype that the user gives."""

import numpy as np

from tilerank.errors import FormatError
from tilerank.storage.core.raw import RawLayout
from tilerank.storage.core.source import flattened, numeric_dtype
from tilerank.storage.formats.files.source import RawSource
from tilerank.storage.formats.files.stream import Stream
from tilerank.storage.formats.opened import Opened, oriented
from tilerank.storage.formats.reading import Reading
from tilerank.storage.fs.paths import Place
from tilerank.units import format_shape


def open_binary(path: Place, reading: Reading) -> Opened:
    """Open raw values. The file's size must match the shape, unless an offset is given."""
    shape, stream = reading.shape or (), Stream(path)
    numeric_dtype(reading.dtype)
    column_major = reading.order == "F" and len(shape) > 1
    flat = flattened(shape, reading.flatten)
    raw = RawLayout.of(path, flat, np.dtype(reading.dtype), reading.offset or 0, column_major)
    if (size := stream.stored_size()) < raw.end or (size > raw.end and reading.offset is None):
        raise FormatError(
            f"{path} has {size:,} bytes, and {format_shape(shape)} values of {raw.dtype} would end "
            f"at {raw.end:,}. Check the shape and dtype; if the file holds more than the matrix, "
            "give where that starts as offset= (--offset)."
        )
    return Opened(oriented(RawSource(stream, raw), column_major, shape), len(flat), "raw binary")
