"""Numbers to text, in the fewest digits that give them back."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tilerank.buffers import Array
from tilerank.storage.formats.text.numbers import matching


def spelled(block: Array, delimiter: bytes, ends_lines: bool) -> bytes:
    """Narrow floats are written as the float64 they equal, so that every reader gets that value."""
    end, kind = b"\n" if ends_lines else delimiter, block.dtype.kind
    if kind == "c":
        rows = ([f"({z.real!r}{z.imag:+}j)".encode() for z in row] for row in block.tolist())
        return b"".join(delimiter.join(row) + end for row in rows)
    pool = {"memory_pool": pa.system_memory_pool()}
    endings = np.zeros(block.shape, np.int8)
    endings[:, -1] = 1
    with np.errstate(invalid="ignore"):  # A signalling NaN raises the flag.
        values = block.astype({"b": "u1", "f": "f8"}.get(kind, f"{kind}8"), order="C").ravel()
        texts = pc.cast(_arrow(values), pa.string(), **pool)
        if kind == "f" and (values == np.rint(values)).any():  # They must not read as integers.
            endings += 2 * matching(texts, "^-?[0-9]+$").reshape(block.shape)
    choices = _strings([delimiter, end, b".0" + delimiter, b".0" + end])
    suffixes = pc.take(choices, _arrow(endings.ravel()), **pool)
    joined = pc.binary_join_element_wise(texts, suffixes, _strings([b""])[0], **pool)
    _, offsets, data = joined.buffers()
    return bytes(data[: int(np.frombuffer(offsets, np.int32)[len(joined)])])


def _arrow(values: Array) -> Any:
    """Wrap values as an Arrow array, avoiding `pa.array`, which imports pandas."""
    kind = pa.from_numpy_dtype(values.dtype)
    return pa.Array.from_buffers(kind, len(values), [None, pa.py_buffer(values)])


def _strings(texts: list[bytes]) -> Any:
    offsets = np.cumsum([0, *map(len, texts)], dtype=np.int32)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(texts))]
    return pa.Array.from_buffers(pa.string(), len(texts), buffers)
