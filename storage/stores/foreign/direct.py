"""Arrays with known codecs, sharded or not, read without Zarr."""

from dataclasses import replace
from math import prod
from typing import Any, BinaryIO

import google_crc32c
import numcodecs
import numpy as np
from numcodecs.compat import ensure_contiguous_ndarray

from tilerank.buffers import Array, as_bytes, copy_into, kept_by_malloc
from tilerank.storage.core.grid import CHUNK_BYTES, as_slice, grid_shape, overlaps
from tilerank.storage.core.raw import RawLayout
from tilerank.storage.core.source import ReadProfile
from tilerank.storage.fs.failures import storage_errors
from tilerank.storage.fs.handles import file_size, read_at
from tilerank.storage.fs.paths import Place
from tilerank.storage.fs.remote.url import Url
from tilerank.storage.stores.foreign.encoding import BYTE_CODECS, Encoding
from tilerank.storage.stores.foreign.source import ForeignSource
from tilerank.units import KiB, MiB, round_up

_ABSENT = 2**64 - 1
_FAST = {"blosc", "lz4", "zstd"}
"""The codecs that can decode into a given buffer."""


class DirectSource(ForeignSource):
    def __init__(self, metadata: dict[str, Any], path: Place, encoding: Encoding) -> None:
        super().__init__(metadata, encoding.dtype, path)
        self.encoding, self.column_major = encoding, encoding.column_major and self.ndim == 2
        if self.column_major:
            self.shape, self.chunks = self.shape[::-1], self.chunks[::-1]
            self.grain = self.grain[::-1]
        self.size = prod(self.grain) * self.dtype.itemsize
        names = [codec["id"] for codec in encoding.codecs if codec["id"] != "crc32c"]
        self.in_place = len(names) == 1 and encoding.codecs[0]["id"] in _FAST
        # A filter that does arithmetic may work, and store, in double precision.
        arithmetic = not {*BYTE_CODECS, "shuffle"}.issuperset(names)
        widest = max(self.size, 8 * prod(self.grain) * arithmetic)
        # Compression can make a chunk slightly larger.
        self.encoded = round_up(widest + widest // 64 + 4 * KiB, 64)
        self.raw = None
        if not encoding.codecs and self.size > CHUNK_BYTES:
            self.raw = RawLayout(self.grain, encoding.dtype, remote=isinstance(path, Url))
        self.profile = self.raw.profile if self.raw else self._profile(names, widest)

    def _profile(self, names: list[str], widest: int) -> ReadProfile:
        allocating = bool(names) and not self.in_place
        retained = kept_by_malloc(widest) * allocating
        index = 16 * prod(grid_shape(self.chunks, self.grain))
        return ReadProfile(
            self.grain,
            self.grain,
            workspace=self.encoded + self.size * self.in_place,
            # Python's own decompressors copy their input and join their output from parts.
            overhead=max(3 * widest * allocating, retained) + index + MiB * bool(names),
            retained=retained,
            byte_seconds=6e-9 if allocating else 1.2e-9 if names else 0.25e-9,
            unit=self.unit,
        )

    def chunk_key(self, i: int, j: int) -> str:
        return self.encoding.key((j, i) if self.column_major else (i, j)[: self.ndim])

    def fill(self, i: int, j: int, rows: range, cols: range, out: Array, workspace: Array) -> None:
        path = self.paths[0] / self.chunk_key(i, j)
        with self.decoding(i, j), storage_errors(f"read {path}"):
            try:
                file = path.open("rb", buffering=0)
            except FileNotFoundError:
                self.check_absence(i, j)
                out[...] = self.encoding.fill_value
                return
            with file:
                index = self._index(file)
                for p, inner_rows, down in overlaps(rows, self.grain[0]):
                    for q, inner_cols, across in overlaps(cols, self.grain[1]):
                        (offset, size), part = index[p, q].tolist(), out[down, across]
                        if offset == size == _ABSENT:
                            part[...] = self.encoding.fill_value
                        elif self.raw and size == self.size:
                            raw = replace(self.raw, offset=offset)
                            raw.read_into(path, inner_rows, inner_cols, part, workspace)
                        else:
                            self._fill(
                                file, offset, size, (inner_rows, inner_cols), part, workspace
                            )

    def _index(self, file: BinaryIO) -> Array:
        """Return the offset and size of each chunk in a file. Without sharding there is one."""
        size, layout = file_size(file), self.encoding.index
        if layout is None:
            return np.array([[[0, size]]])
        grid = grid_shape(self.chunks, self.grain)
        data = np.empty(16 * prod(grid) + 4 * layout.checked, np.uint8)
        if size < len(data):
            raise ValueError("it is shorter than its index")
        read_at(file, data, size - len(data) if layout.at_end else 0)
        table = (_checked(data) if layout.checked else data).view("<u8")
        if self.column_major:
            return table.reshape(*grid[::-1], 2).transpose(1, 0, 2)
        return table.reshape(*grid, 2)

    def _fill(
        self,
        file: BinaryIO,
        offset: int,
        size: int,
        part: tuple[range, range],
        out: Array,
        workspace: Array,
    ) -> None:
        """Decode one chunk, straight into `out` if that has its shape, dtype and layout."""
        is_alike = (out.shape, out.dtype) == (self.grain, self.encoding.dtype)
        is_direct = self.in_place and is_alike and out.flags.c_contiguous
        room = as_bytes(out) if is_direct else workspace[self.encoded :][: self.size]
        data = workspace[: min(size, self.encoded)]
        if self.raw or read_at(file, data, offset) != size:
            raise ValueError(f"{size:,} bytes at offset {offset:,} cannot be right")
        for codec in reversed(self.encoding.codecs):
            if codec["id"] == "crc32c":
                data = _checked(data)
            elif self.in_place:
                data = _decoded_into(room, codec, data)
            else:
                data = as_bytes(ensure_contiguous_ndarray(numcodecs.get_codec(codec).decode(data)))
        if not is_direct:
            chunk = data.view(self.encoding.dtype).reshape(self.grain)
            copy_into(out, chunk[as_slice(part[0]), as_slice(part[1])])


def _decoded_into(out: Array, codec: dict[str, Any], data: Array) -> Array:
    """Decode a chunk into `out`, and check that it fills the buffer, which the codecs do not.

    The last byte is marked first. If the mark survives, it may be data, so another is tried.
    """
    for mark in (0xA5, 0x5A):
        out[-1] = mark
        numcodecs.get_codec(codec).decode(data, out)
        if out[-1] != mark:
            return out
    raise ValueError("it holds too few values")


def _checked(data: Array) -> Array:
    if google_crc32c.value(data[:-4]).to_bytes(4, "little") != data[-4:].tobytes():
        raise ValueError("its CRC does not match")
    return data[:-4]
