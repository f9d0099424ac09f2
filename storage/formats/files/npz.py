"""NumPy's .npz archives. A member that is not compressed is read in place."""

import struct
import zipfile
from dataclasses import replace
from math import inf, prod

from tilerank.errors import FormatError
from tilerank.storage.core.raw import RawLayout
from tilerank.storage.formats.files import npy
from tilerank.storage.formats.files.source import RawSource
from tilerank.storage.formats.files.stream import Stream, buffered
from tilerank.storage.formats.members import RECORDS, Unreadable, chosen
from tilerank.storage.formats.opened import Opened, oriented
from tilerank.storage.fs.paths import Place
from tilerank.units import KiB, MiB, format_size

MAGIC = b"PK\x03\x04", b"PK\x05\x06"
_MOST_PROBED = 100
"""Of the members, whose headers are read to find the only matrix."""
_SMALL_PICKLE = 64 * KiB
"""One object of up to this size is taken for settings, unless it is a sparse matrix."""
_OTHERS = {
    "xl/workbook.xml": "is an Excel workbook. Save the sheet as CSV",
    "content.xml": "is an OpenDocument file. Save the sheet as CSV",
    "data.pkl": "is a PyTorch pickle, which could run any code. Save it as safetensors",
    "format.npy": "is a SciPy sparse matrix. Write it with scipy.io.mmwrite",
    "zarr.json": "is a zipped Zarr store. Extract it",
    ".zarray": "is a zipped Zarr store. Extract it",
}
_FILE = "a file beside NumPy's arrays, and may be the matrix. Extract it"
_PICKLE = (
    "a pickle, which could run any code, and may be a sparse matrix. If you trust it, load it and "
    "save it with np.save or scipy.io.mmwrite"
)


def members(path: Place) -> dict[str, zipfile.ZipInfo]:
    with Stream(path).damage(), buffered(path) as file:
        found = {info.filename: info for info in zipfile.ZipFile(file).infolist()}
    names = {*found, *(name.rpartition("/")[2] for name in found)}
    for name, advice in _OTHERS.items():
        if name in names and (name != "format.npy" or {"data.npy", "shape.npy"} <= names):
            raise FormatError(f"{path} {advice}.")
    return {n: info for n, info in found.items() if n[-1:] != "/" and "__MACOSX/" not in n}


def member_stream(path: Place, name: str) -> Stream:
    return Stream(path, name, memory=12 * MiB)


def open_npz(path: Place, entries: dict[str, zipfile.ZipInfo], key: str | None) -> Opened:
    names = [name.removesuffix(".npy") for name in entries if name.endswith(".npy")]
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(names, (2, 2))
    files = (name for name in entries if not name.endswith(".npy"))
    unreadable = {name: Unreadable(_FILE, entries[name].file_size // 8) for name in files}
    key = key and key.removesuffix(".npy")
    for name in names if key not in shapes and 1 < len(entries) <= _MOST_PROBED else ():
        stream, size = member_stream(path, f"{name}.npy"), entries[f"{name}.npy"].file_size
        shapes[name], _, dtype, _ = npy.read_header(stream)
        if dtype.kind == "O":
            unreadable[name] = Unreadable(_PICKLE, _pickled_numbers(stream, shapes[name], size))
        elif dtype.kind == "V":
            unreadable[name] = Unreadable(RECORDS, size // 8)
    shapes = {name: shape for name, shape in shapes.items() if name not in unreadable}
    name = chosen(path, "a .npz archive", shapes, key, unreadable)
    stream, info = member_stream(path, f"{name}.npy"), entries[f"{name}.npy"]
    raw, ndim, column_major = npy.layout(stream)
    if info.file_size < raw.end:
        raise raw.truncated(stream, info.file_size)
    if info.compress_type == zipfile.ZIP_STORED:
        source: RawSource = _Stored(stream, raw, info.header_offset)
    elif info.compress_type == zipfile.ZIP_DEFLATED:
        source = RawSource(stream, raw)
    else:  # `zipfile` expands these without a bound.
        raise FormatError(
            f"{stream} ({format_size(info.file_size)}) is not compressed as NumPy does. Extract it."
        )
    if key is None and len(entries) > 1:
        source.note_choice(path, f"the array {name}")
    return Opened(oriented(source, column_major), ndim, "NumPy .npz")


def _pickled_numbers(stream: Stream, shape: tuple[int, ...], size: int) -> float:
    """Estimate the size of the matrix that a pickle may be, without loading it."""
    if shape:
        return prod(shape) if sum(n > 1 for n in shape) > 1 else 0  # A vector holds labels.
    if b"scipy.sparse" in stream.head():
        return inf
    return size // 8 if size > _SMALL_PICKLE else 0


class _Stored(RawSource):
    def __init__(self, member: Stream, raw: RawLayout, header: int) -> None:
        with member.damage(), buffered(member.path) as file:
            file.seek(header + 26)
            start = header + 30 + sum(struct.unpack("<HH", file.read(4)))
        super().__init__(Stream(member.path), replace(raw, offset=start + raw.offset), str(member))
        self.unchecked: Stream | None = member

    def identity(self) -> str | None:
        """Windows cannot test the archive's checksum, so one pass before the first job does."""
        found = super().identity()
        for _ in self.unchecked.pieces() if self.unchecked else ():
            pass
        self.unchecked = None
        return found
