"""NumPy's .npz archives. A member that is not compressed is read in place."""

import io
import struct
import zipfile
from dataclasses import replace
from math import inf, prod
from typing import Any

import numpy as np

from tilerank.errors import FormatError
from tilerank.storage.core.arrays import array_window
from tilerank.storage.core.raw import RawLayout
from tilerank.storage.core.view import View, Window
from tilerank.storage.formats.files import npy
from tilerank.storage.formats.files.source import RawSource
from tilerank.storage.formats.files.stream import Stream, buffered
from tilerank.storage.formats.members import RECORDS, UNKNOWN_SHAPE, Unreadable, chosen
from tilerank.storage.formats.opened import Opened, oriented
from tilerank.storage.formats.reading import Reading
from tilerank.storage.formats.spool import shown
from tilerank.storage.fs.paths import Place
from tilerank.storage.sparse.arrays import Blocks, Diagonals
from tilerank.storage.sparse.compressed import compressed, invalid, stated_shape
from tilerank.storage.sparse.listed import Coordinates
from tilerank.units import KiB, MiB, format_size

MAGIC = b"PK\x03\x04", b"PK\x05\x06"
_MOST_PROBED = 100
"""The most members whose headers are read in order to find the only matrix."""
_SMALL_PICKLE = 64 * KiB
"""One object of up to this size is taken for settings, unless it is a sparse matrix."""
_OTHERS = {
    "xl/workbook.xml": "is an Excel workbook. Save the sheet as CSV",
    "content.xml": "is an OpenDocument file. Save the sheet as CSV",
    "data.pkl": "is a PyTorch pickle, which could run any code. Save it as safetensors",
    "zarr.json": "is a zipped Zarr store. Extract it",
    ".zarray": "is a zipped Zarr store. Extract it",
}
_VECTORS = {
    **dict.fromkeys(("csr", "csc", "bsr"), ("indptr", "indices", "data")),
    **{"coo": ("row", "col", "data"), "coords": ("coords", "data"), "dia": ("offsets", "data")},
}
_FILE = "a file beside NumPy's arrays, and may be the matrix. Extract it"
_PICKLE = (
    "a pickle, which could run any code, and may be a sparse matrix. If you trust it, load it and "
    "save it with np.save or scipy.sparse.save_npz"
)


def members(path: Place) -> dict[str, zipfile.ZipInfo]:
    with Stream(path).damage(), buffered(path) as file:
        found = {info.filename: info for info in zipfile.ZipFile(file).infolist()}
    names = {*found, *(name.rpartition("/")[2] for name in found)}
    for name, advice in _OTHERS.items():
        if name in names:
            raise FormatError(f"{path} {advice}.")
    return {n: info for n, info in found.items() if n[-1:] != "/" and "__MACOSX/" not in n}


def member_stream(path: Place, name: str) -> Stream:
    return Stream(path, name, memory=12 * MiB)


def open_npz(path: Place, entries: dict[str, zipfile.ZipInfo], reading: Reading) -> Opened:
    if {"format.npy", "data.npy", "shape.npy"} <= entries.keys() and reading.key is None:
        return _open_sparse(path, entries)
    names = [name.removesuffix(".npy") for name in entries if name.endswith(".npy")]
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(names, UNKNOWN_SHAPE)
    files = (name for name in entries if not name.endswith(".npy"))
    unreadable = {name: Unreadable(_FILE, entries[name].file_size // 8) for name in files}
    key = reading.key and reading.key.removesuffix(".npy")
    for name in names if key not in shapes and 1 < len(entries) <= _MOST_PROBED else ():
        stream, size = member_stream(path, f"{name}.npy"), entries[f"{name}.npy"].file_size
        shapes[name], _, dtype, _ = npy.read_header(stream)
        if dtype.kind == "O":
            unreadable[name] = Unreadable(_PICKLE, _pickled_numbers(stream, shapes[name], size))
        elif dtype.kind == "V":
            unreadable[name] = Unreadable(RECORDS, size // 8)
    shapes = {name: shape for name, shape in shapes.items() if name not in unreadable}
    name = chosen(path, "a .npz archive", shapes, key, unreadable)
    source, shape, column_major = _member(path, entries[f"{name}.npy"], reading.flatten)
    if key is None and len(entries) > 1:
        source.note_choice(path, f"the array {name}")
    return Opened(oriented(source, column_major, shape), min(2, len(shape)), "NumPy .npz")


def _member(
    path: Place, info: zipfile.ZipInfo, flatten: bool, as_vector: bool = False
) -> tuple[RawSource, tuple[int, ...], bool]:
    stream = member_stream(path, info.filename)
    raw, shape, column_major = npy.layout(stream, flatten)
    if info.file_size < raw.end:
        raise raw.truncated(stream, info.file_size)
    raw = replace(raw, shape=(prod(shape), 1)) if as_vector else raw
    if info.compress_type == zipfile.ZIP_STORED:
        return _UncompressedMember(stream, raw, info.header_offset), shape, column_major
    if info.compress_type == zipfile.ZIP_DEFLATED:
        return RawSource(stream, raw), shape, column_major
    raise FormatError(  # `zipfile` expands these without a bound.
        f"{stream} ({format_size(info.file_size)}) is not compressed as NumPy does. Extract it."
    )


def _open_sparse(path: Place, entries: dict[str, zipfile.ZipInfo]) -> Opened:
    """Open an archive that `scipy.sparse.save_npz` wrote."""
    name = shown(path)

    def small(member: str) -> Any:
        file = io.BytesIO(member_stream(path, f"{member}.npy").head())
        try:
            return np.lib.format.read_array(file, allow_pickle=False)
        except ValueError:
            raise invalid(name, f"its {member} cannot be read") from None

    form, stated = str(small("format").astype(str))[:20], small("shape")
    if np.size(stated) > 2:
        raise FormatError(f"{name} has more than two dimensions. Load it, and .reshape() it first.")
    parts = _VECTORS.get("coords" if "coords.npy" in entries else form, ())
    if not parts or not all(f"{part}.npy" in entries for part in parts):
        raise invalid(name, f"it lacks the arrays of the format {form!r}")
    found = [_member(path, entries[f"{part}.npy"], True, as_vector=True) for part in parts]
    if any(column_major for _, _, column_major in found):
        raise FormatError(f"{name} has an array in Fortran's order. Save it with .tocsr() first.")
    vectors: list[Window] = [View.of(source) for source, _, _ in found]
    shape, is_vector = stated_shape(stated, name), np.size(stated) == 1
    if form in ("csr", "csc"):
        window = compressed(shape, vectors, name, (path,), form == "csc")
    elif form == "bsr":
        window = View.of(Blocks(shape, vectors, name, (path,), found[-1][1][1:]))
    else:
        if parts[0] == "coords":
            split, both = vectors[1].size, vectors[0]
            zeros = array_window(np.broadcast_to(0, split))
            vectors[:1] = [zeros, both] if is_vector else [both[:split, :], both[split:, :]]
        window = View.of(
            (Coordinates if form == "coo" else Diagonals)(shape, vectors, name, (path,))
        )
    return Opened(window.T if is_vector else window, 2 - is_vector, f"SciPy .npz, sparse {form}")


def _pickled_numbers(stream: Stream, shape: tuple[int, ...], size: int) -> float:
    """Estimate the size of the matrix that a pickle may be, without loading it."""
    if shape:
        return prod(shape) if sum(n > 1 for n in shape) > 1 else 0  # A vector holds labels.
    if b"scipy.sparse" in stream.head():
        return inf
    return size // 8 if size > _SMALL_PICKLE else 0


class _UncompressedMember(RawSource):
    def __init__(self, member: Stream, raw: RawLayout, header: int) -> None:
        with member.damage(), buffered(member.path) as file:
            file.seek(header + 26)
            start = header + 30 + sum(struct.unpack("<HH", file.read(4)))
        super().__init__(Stream(member.path), replace(raw, offset=start + raw.offset), str(member))
        self.unchecked: Stream | None = member

    def identity(self) -> str | None:
        """Also test the archive's checksum the first time, since reading windows cannot."""
        found = super().identity()
        for _ in self.unchecked.pieces() if self.unchecked else ():
            pass
        self.unchecked = None
        return found
