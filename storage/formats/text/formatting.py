"""Numbers to text, in the fewest digits that give them back."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tilerank.buffers import Array
from tilerank.storage.formats.arrow_arrays import arrow_array
from tilerank.storage.formats.text.numbers import matching


def formatted(block: Array, delimiter: bytes, ends_lines: bool) -> bytes:
    """Return a block as delimited text.

    Narrow floats are written as the float64 they equal, so that every reader gets that value.
    """
    end, kind = b"\n" if ends_lines else delimiter, block.dtype.kind
    if kind == "c":
        rows = ([f"({z.real!r}{z.imag:+}j)".encode() for z in row] for row in block.tolist())
        return b"".join(delimiter.join(row) + end for row in rows)
    pool = {"memory_pool": pa.system_memory_pool()}
    endings = np.zeros(block.shape, np.int8)
    endings[:, -1] = 1
    with np.errstate(invalid="ignore"):  # A signalling NaN raises the flag.
        values = block.astype({"b": "u1", "f": "f8"}.get(kind, f"{kind}8"), order="C").ravel()
        texts = pc.cast(arrow_array(values), pa.string(), **pool)
        if kind == "f" and (values == np.rint(values)).any():  # They must not read as integers.
            endings += 2 * matching(texts, "^-?[0-9]+$").reshape(block.shape)
    choices = arrow_array([delimiter, end, b".0" + delimiter, b".0" + end])
    suffixes = pc.take(choices, arrow_array(endings.ravel()), **pool)
    joined = pc.binary_join_element_wise(texts, suffixes, arrow_array([b""])[0], **pool)
    _, offsets, data = joined.buffers()
    return bytes(data[: int(np.frombuffer(offsets, np.int32)[len(joined)])])
