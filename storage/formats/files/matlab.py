"""MATLAB's files of levels 4 and 5, up to -v7, read in place. SciPy would load them whole."""

import re
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np

from tilerank.buffers import Array, DType
from tilerank.errors import DamagedError
from tilerank.storage.core.grid import as_slice
from tilerank.storage.core.raw import RawLayout
from tilerank.storage.core.source import Source, flattened
from tilerank.storage.core.view import View, Window, load, read_into
from tilerank.storage.formats.files.source import FileSource, RawSource
from tilerank.storage.formats.files.stream import Stream
from tilerank.storage.formats.members import MATLAB_CELLS, Unreadable, chosen
from tilerank.storage.formats.opened import Opened, oriented
from tilerank.storage.formats.reading import Reading
from tilerank.storage.sparse.compressed import compressed
from tilerank.storage.sparse.listed import Coordinates
from tilerank.units import MiB, round_up

_TYPES = {
    1: "i1",
    2: "u1",
    3: "i2",
    4: "u2",
    5: "i4",
    6: "u4",
    7: "f4",
    9: "f8",
    12: "i8",
    13: "u8",
}
_CLASSES = dict(enumerate(["f8", "f8", "f4", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"], 5))
_TEXT, _SPARSE, _COMPRESSED, _LOGICAL, _COMPLEX = 4, 5, 15, 0x200, 0x800
_LEVEL_4 = "f8", "f4", "i4", "i2", "u2", "u1"


class _Variable(NamedTuple):
    name: str
    shape: tuple[int, ...]
    open: Callable[[bool], Window] | None
    """A function of `flatten` that opens it, or None for cells, structures and objects."""


def is_matlab(head: bytes) -> bool:
    return head[124:128] in (b"\0\1IM", b"\1\0MI") or _header_4(head) is not None


def open_matlab(stream: Stream, reading: Reading) -> Opened:
    level = 4 if _header_4(stream.head()) else 5
    try:
        every = {v.name: v for v in (_level_4 if level == 4 else _level_5)(stream)}
        shapes = {name: v.shape for name, v in every.items() if v.open}
        others = {
            n: Unreadable(MATLAB_CELLS, prod(v.shape)) for n, v in every.items() if not v.open
        }
        name = chosen(stream, "a MATLAB file", shapes, reading.key, others)
        window = every[name].open(reading.flatten)  # type: ignore[misc]
    except (KeyError, struct.error, EOFError):
        raise DamagedError(f"{stream} is cut short or damaged. Copy or save it again.") from None
    if reading.key is None and len(every) > 1:
        window.base.note_choice(stream, f"the variable {name}")
    return Opened(window, 2, f"MATLAB {level}" + ", sparse" * window.base.is_sparse)


def _read(stream: Stream, start: int, size: int) -> bytes:
    if size > MiB or len(data := stream.read(start, size)) < size:
        raise EOFError
    return data


def _header_4(head: bytes) -> tuple[DType, int, int, int, int, bytes] | None:
    """The type, the kind of matrix, its rows and columns, whether it is complex, and its name."""
    for machine, order in enumerate("<>"):
        with suppress(struct.error, IndexError):
            code, rows, cols, is_complex, length = struct.unpack_from(f"{order}5I", head)
            is_valid = code // 100 == 10 * machine and code % 10 < 3 and is_complex < 2
            if is_valid and re.fullmatch(rb"[ -~]+\0", name := head[20 : 20 + length]):
                dtype = np.dtype(order + _LEVEL_4[code // 10 % 10])
                return dtype, code % 10, rows, cols, is_complex, name
    return None


def _level_4(stream: Stream) -> Iterator[_Variable]:
    start, size = 0, stream.stored_size()
    while start < size:
        if not (header := _header_4(_read(stream, start, min(4096, size - start)))):
            raise EOFError
        dtype, kind, rows, cols, is_complex, word = header
        raw = RawLayout.of(stream.path, (cols, rows), dtype, start + 20 + len(word))
        name = word[:-1].decode()
        parts = [raw, replace(raw, offset=raw.end)][: 1 + is_complex]
        if (start := parts[-1].end) > size or (kind == 2 and not (rows and cols in (3, 4))):
            raise EOFError
        opening = partial(_sparse_4 if kind else _dense, stream, name, parts, None)
        if kind != 1:  # Kind 1 is text.
            yield _Variable(name, (rows + 1 if kind else rows, cols), opening)


def _sparse_4(stream: Stream, name: str, parts: list[RawLayout], *_: object) -> Window:
    """Open a level 4 sparse matrix: a table of row, column and value that ends with the shape."""
    (raw,), length = parts, parts[0].shape[1]
    columns = [
        replace(raw, shape=(length - 1, 1), offset=raw.offset + k * raw.row_bytes)
        for k in range(raw.shape[0])
    ]
    vectors = [
        View.of(_values(stream, name, c, None)) for c in ([columns[0]], [columns[1]], columns[2:])
    ]
    sides = load(View.of(RawSource(stream, raw))[:2, -1:])[:, 0]
    if not ((sides >= 0) & (sides < 2**53)).all():
        raise EOFError
    shape = int(sides[0]), int(sides[1])
    return View.of(Coordinates(shape, vectors, f"{stream}/{name}", (stream.path,), origin=1))


def _elements(stream: Stream, order: str, start: int) -> Iterator[tuple[int, int, int]]:
    """Yield the type, offset and size of each data element. A small one lies inside its tag."""
    while True:
        kind, size = struct.unpack(f"{order}II", _read(stream, start, 8))
        yield (kind & 0xFFFF, start + 4, kind >> 16) if kind >> 16 else (kind, start + 8, size)
        start += 8 if kind >> 16 else 8 + (size if kind == _COMPRESSED else round_up(size, 8))


def _level_5(file: Stream) -> Iterator[_Variable]:
    order, total = "<" if file.head()[126:128] == b"IM" else ">", file.stored_size()
    for kind, start, size in _elements(file, order, 128) if total > 128 else ():
        if start + size > total:
            raise EOFError
        is_packed = kind == _COMPRESSED
        stream = replace(file, compression="zlib", start=start) if is_packed else file
        elements = _elements(stream, order, 8 if is_packed else start)
        words, sides, name = (_read(stream, *next(elements)[1:]) for _ in range(3))
        flags, label = struct.unpack_from(f"{order}I", words)[0], name.decode("latin1")
        if flags & 0xFF in _CLASSES and name:
            shape = struct.unpack(f"{order}{len(sides) // 4}I", sides)
            opening = partial(_open_5, stream, label, order, elements, flags, shape)
            yield _Variable(label, shape, opening)
        elif flags & 0xFF != _TEXT:
            yield _Variable(label, (size // 8,), None)
        if start + size + 8 > total:
            return


def _open_5(
    stream: Stream,
    name: str,
    order: str,
    elements: Iterator[tuple[int, int, int]],
    flags: int,
    shape: tuple[int, ...],
    flatten: bool,
) -> Window:
    is_sparse, parts = flags & 0xFF == _SPARSE, list[RawLayout]()
    dtype = np.dtype(bool if flags & _LOGICAL else _CLASSES[flags & 0xFF])
    for number in range(2 * is_sparse + 1 + bool(flags & _COMPLEX)):
        kind, start, size = next(elements)
        stored = np.dtype(order + _TYPES[kind])
        if number == 2 and flags & _LOGICAL and size <= parts[0].shape[0]:
            stored = np.dtype("u1")  # MATLAB tags these bytes as doubles.
        parts.append(RawLayout.of(stream.path, (size // stored.itemsize,), stored, start))
    if is_sparse:  # It may have room for more entries than it holds.
        room = min(part.shape for part in (parts[0], *parts[2:]))
        indices, indptr, *data = (p if p is parts[1] else replace(p, shape=room) for p in parts)
        sources = [_values(stream, name, [each], None) for each in (indptr, indices)]
        vectors = [*map(View.of, [*sources, _values(stream, name, data, dtype)])]
        return compressed(shape, vectors, f"{stream}/{name}", (stream.path,), by_columns=True)
    if any(part.shape[0] != prod(shape) for part in parts):
        raise EOFError
    flat, place = flattened(shape, flatten), stream.path / name
    parts = [RawLayout.of(place, flat, p.dtype, p.offset, transposed=True) for p in parts]
    return _dense(stream, name, parts, dtype, flatten, shape)


def _dense(
    stream: Stream,
    name: str,
    parts: list[RawLayout],
    dtype: DType | None,
    flatten: bool,
    shape: tuple[int, ...] = (),
) -> Window:
    return oriented(_values(stream, name, parts, dtype), True, shape)


def _values(stream: Stream, name: str, parts: list[RawLayout], dtype: DType | None) -> Source:
    """Return a source over the real and any imaginary part, widened to `dtype`.

    MATLAB stores doubles in a narrower type if they are small whole numbers.
    """
    sources = [RawSource(replace(stream), raw, f"{stream}/{name}") for raw in parts]
    for source in sources:
        source.dtype = source.dtype if dtype is None else dtype
        source.details = source.details, stream.start, source.dtype
    return sources[0] if len(sources) == 1 else _Complex(*sources)


class _Complex(FileSource):
    def __init__(self, real: RawSource, imaginary: RawSource) -> None:
        super().__init__(real.paths[0], real.name)
        self.children, self.shape = (View.of(real), View.of(imaginary)), real.shape
        self.dtype, self.details = np.result_type(real.dtype, "c8"), (real.details, "complex")
        self.read_once, needs = real.read_once, 8 * MiB  # Staged parts have chunks of their own.
        self.profile = replace(real.profile, workspace=max(needs, real.profile.workspace))

    def read_into(self, rows: range, cols: range, out: Array, workspace: Array) -> None:
        for child, part in zip(self.children, (out.real, out.imag), strict=True):
            read_into(child[as_slice(rows), as_slice(cols)], part, workspace)
