"""The .fvecs, .ivecs and .bvecs files of vector search, which have a length before each row."""

import numpy as np

from tilerank.buffers import Array, DType
from tilerank.errors import FormatError
from tilerank.storage.core.raw import RawLayout
from tilerank.storage.core.view import View, load
from tilerank.storage.formats.files.source import RawSource
from tilerank.storage.formats.files.stream import Stream
from tilerank.storage.formats.opened import Opened

DTYPES: dict[str, DType] = {
    ".fvecs": np.dtype("<f4"),
    ".ivecs": np.dtype("<i4"),
    ".bvecs": np.dtype("u1"),
}
_CHECKED = 64
"""The number of rows, spread over the file, whose lengths are compared with the first."""


def seems_vecs(stream: Stream) -> bool:
    """Tell whether each row has its length before it, as in .fvecs files or Fortran's records."""
    if not stream.is_plain:
        return False
    start, marks = 0, np.zeros(2, "<u4")
    for _ in range(3):
        if not stream.read_into(marks[:1].view(np.uint8), start):
            return True
        stream.read_into(marks[1:].view(np.uint8), start := start + 4 + int(marks[0]))
        if marks[0] != marks[1] or not marks[0] or (start := start + 4) > stream.stored_size():
            return any(_rows(stream, dtype) for dtype in DTYPES.values())
    return True


def open_vecs(stream: Stream) -> Opened:
    """Open a file of vectors, whose suffix alone tells floats from integers."""
    suffix = stream.path.suffix.lower()
    if suffix not in DTYPES or not (source := _rows(stream, DTYPES[suffix])):
        raise FormatError(
            f"{stream} has a length before each row, as .fvecs files and Fortran's records do, so "
            "it is not raw values. If it is an .fvecs, .ivecs or .bvecs file, give it that suffix, "
            "and check that it is whole and unpacked; otherwise save the matrix as .npy."
        )
    return Opened(View.of(source)[:, 4 // source.dtype.itemsize :], 2, suffix)


def _rows(stream: Stream, dtype: DType) -> RawSource | None:
    """Return the rows with their lengths, or None unless those agree and match the file's size."""
    lead, length = 4 // dtype.itemsize, int.from_bytes(stream.head(4), "little")
    rows, rest = divmod(stream.stored_size(), (lead + length) * dtype.itemsize)
    if rest or not (stream.is_plain and length and rows):
        return None
    source = RawSource(stream, RawLayout.of(stream.path, (rows, lead + length), dtype, 0))
    lengths: Array = load(View.of(source)[:: -max(1, rows // _CHECKED), :lead])
    return source if (lengths.view("<i4") == length).all() else None
