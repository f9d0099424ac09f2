"""Building Arrow arrays without `pa.array`, which imports pandas."""

from typing import Any

import numpy as np
import pyarrow as pa

from tilerank.buffers import Array


def arrow_array(values: Array | list[bytes]) -> Any:
    """Return a vector of numbers, or a list of texts in UTF-8, as an Arrow array."""
    buffers: list[Any]
    if isinstance(values, list):
        offsets = np.cumsum([0, *map(len, values)], dtype="i4")
        kind, buffers = pa.string(), [offsets, b"".join(values)]
    elif values.dtype.kind == "b":
        kind, buffers = pa.bool_(), [np.packbits(values, bitorder="little")]
    else:
        kind, buffers = pa.from_numpy_dtype(values.dtype), [np.ascontiguousarray(values)]
    return pa.Array.from_buffers(kind, len(values), [None, *map(pa.py_buffer, buffers)])
