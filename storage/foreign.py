"""Zarr arrays that other programs wrote. An absent chunk is the fill value, as Zarr specifies."""

from __future__ import annotations

import json
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from tilerank.buffers import Array, Shape, copy_into, pieces
from tilerank.errors import DamagedError, FormatError, TilerankError
from tilerank.storage.chunked import ChunkedSource
from tilerank.storage.folder import LocalFolder
from tilerank.storage.grid import CHUNK_BYTES, as_slice, overlaps
from tilerank.storage.raw import RawLayout
from tilerank.storage.source import ReadProfile, matrix_shape, numeric_dtype
from tilerank.storage.stamp import stamp
from tilerank.storage.zarr_codecs import Encoding, inner_chunks, unpickles
from tilerank.units import KiB, MiB, format_shape


def open_foreign(path: Path) -> ForeignSource:
    metadata = _metadata(path)
    _refuse_pickles(metadata, str(path))
    try:
        if encoding := Encoding.of(metadata):
            return _DecodedHere(metadata, path, encoding)
        import zarr

        array = zarr.open_array(path, mode="r", zarr_format=metadata["zarr_format"])
        return _DecodedByZarr(array, metadata, path)
    except TilerankError:
        raise
    except Exception as error:  # Zarr and its codecs raise every kind.
        raise FormatError(
            f"Cannot open {path} as Zarr: {type(error).__name__}: {error}. Check its metadata, and "
            "that the packages for its codecs are installed."
        ) from error


def wrap_foreign(array: Any) -> ForeignSource:
    """An open `zarr.Array` on a store that is not a local folder."""
    metadata = array.metadata.to_dict()
    _refuse_pickles(metadata, "The Zarr array")
    return _DecodedByZarr(array, metadata, None)


def _metadata(path: Path) -> dict[str, Any]:
    folder = LocalFolder(path)
    try:
        metadata: dict[str, Any] = dict(
            json.loads(folder.get("zarr.json") or folder.get(".zarray") or b"")
        )
    except (ValueError, TypeError, RecursionError) as error:
        raise FormatError(f"The Zarr metadata of {path} is invalid: {error}. Restore it.") from None
    metadata.pop("attributes", None)
    return metadata


def _refuse_pickles(metadata: dict[str, Any], name: str) -> None:
    if unpickles(metadata):
        raise FormatError(
            f"{name} uses the pickle codec, so reading it could run any code. If you trust it, "
            "rewrite it with Zarr and another codec."
        )


class ForeignSource(ChunkedSource):
    """`chunks` are the stored objects: with sharding, the shards."""

    column_major = False

    def __init__(self, metadata: dict[str, Any], dtype: Any, path: Path | None) -> None:
        self.name = str(path) if path else "the Zarr array"
        self.key, self.paths, self.in_memory = path, (path,) if path else (), path is None
        self.metadata, self.ndim = metadata, len(metadata["shape"])
        self.shape = matrix_shape(tuple(metadata["shape"]), self.name)
        self.dtype = numeric_dtype(dtype, f"The dtype of {self.name}")
        grid = metadata.get("chunks") or metadata["chunk_grid"]["configuration"]["chunk_shape"]
        rows, cols = matrix_shape(tuple(grid), self.name)
        if len(grid) != self.ndim or min(self.shape) < 0 or (min(grid) < 1 and all(self.shape)):
            raise ValueError(f"chunks {grid} do not suit shape {metadata['shape']}")
        self.chunks = max(1, rows), max(1, cols)
        self.zarr_chunks = inner_chunks(metadata) or tuple(grid)

    def identity(self) -> str | None:
        if not self.paths:
            return None
        # NaN fill values differ from themselves, but not as text.
        if not self.paths[0].is_dir() or str(_metadata(self.paths[0])) != str(self.metadata):
            raise self.changed()
        return stamp(self.paths[0])

    @abstractmethod
    def _key(self, i: int, j: int) -> str: ...

    def _unit(self, grain: Shape) -> str:
        shape = grain[::-1] if self.column_major else grain
        return f"a {format_shape(shape[: self.ndim])} chunk of {self.name}"

    @contextmanager
    def _decoding(self, i: int, j: int) -> Iterator[None]:
        try:
            yield
        except (TilerankError, MemoryError):
            raise
        except Exception as error:
            raise DamagedError(
                f"{self.name} is damaged: chunk {self._key(i, j)} cannot be decoded ({error}). "
                "Restore it from a copy, or write it again."
            ) from error


class _DecodedHere(ForeignSource):
    def __init__(self, metadata: dict[str, Any], path: Path, encoding: Encoding) -> None:
        super().__init__(metadata, encoding.dtype, path)
        self.folder, self.encoding = LocalFolder(path), encoding
        self.column_major = encoding.column_major and self.ndim == 2
        if self.column_major:
            self.shape, self.chunks = self.shape[::-1], self.chunks[::-1]
        size = prod(self.chunks) * self.dtype.itemsize
        compressed = set(encoding.codecs) - {"crc32c"}
        self.raw = None
        if not encoding.codecs and size > CHUNK_BYTES:
            self.raw = RawLayout(self.chunks, encoding.dtype)
            self.profile = self.raw.profile
            return
        self.profile = ReadProfile(
            self.chunks,
            self.chunks,
            workspace=size + size // 64 + 4 * KiB,  # Compression can add a little.
            unit=self._unit(self.chunks),
        )
        if compressed:
            # Python's own decompressors copy their input and join their output from parts.
            slow = not compressed <= {"blosc", "lz4", "zstd"}
            # `malloc` may keep one freed chunk, unless it is large enough to have been mapped.
            overhead = (3 if slow else 1) * len(compressed) * size + min(size, 32 * MiB) + MiB
            seconds = 6e-9 if slow else 1.2e-9
            self.profile = replace(self.profile, overhead=overhead, byte_seconds=seconds)

    def _key(self, i: int, j: int) -> str:
        return self.encoding.key((j, i) if self.column_major else (i, j)[: self.ndim])

    def _chunk(self, i: int, j: int, workspace: Array) -> Array:
        key = self._key(i, j)
        size = self.folder.get_into(key, [workspace])
        if size is None:
            return np.broadcast_to(self.encoding.fill_value, self.chunks)
        with self._decoding(i, j):
            if size > len(workspace):
                raise ValueError(f"{size:,} bytes are more than its values could take")
            return self.encoding.decode(workspace[:size]).reshape(self.chunks)

    def fill(self, i: int, j: int, rows: range, cols: range, out: Array, workspace: Array) -> None:
        if self.raw is None:
            copy_into(out, self._chunk(i, j, workspace)[as_slice(rows), as_slice(cols)])
        elif (size := self.folder.get_into(self._key(i, j), [])) is None:
            out[...] = self.encoding.fill_value
        elif size != self.raw.end:
            raise self.raw.truncated(self.folder.path / self._key(i, j), size)
        else:
            self.raw.read_into(self.folder.path / self._key(i, j), rows, cols, out, workspace)


class _DecodedByZarr(ForeignSource):
    """Sharded arrays and rare codecs. Zarr is asked for a bounded batch of chunks at a time."""

    def __init__(self, array: Any, metadata: dict[str, Any], path: Path | None) -> None:
        super().__init__(metadata, array.dtype, path)
        self.array, self.key = array, path or id(array)
        grain = matrix_shape(inner_chunks(metadata) or self.chunks, self.name)
        size = prod(grain) * self.dtype.itemsize
        down, across = next(pieces((64, self.chunks[1] // grain[1]), _batch(size)))
        self.batch = grain[0] * down.stop, grain[1] * across.stop
        self.profile = ReadProfile(
            grain,
            grain,
            overhead=6 * max(size, 2 * MiB) + 8 * MiB,
            request_seconds=400e-6,
            byte_seconds=2e-9,
            unit=self._unit(grain),
        )

    def _key(self, i: int, j: int) -> str:
        return str(self.array.metadata.encode_chunk_key((i, j)[: self.ndim]))

    def fill(self, i: int, j: int, rows: range, cols: range, out: Array, workspace: Array) -> None:
        with self._decoding(i, j):
            # Some Zarr releases take an empty shard for an absent one.
            if self.paths and LocalFolder(self.paths[0]).get_into(self._key(i, j), []) == 0:
                raise ValueError("its file is empty")
            for p, batch_rows, down in overlaps(rows, self.batch[0]):
                for q, batch_cols, across in overlaps(cols, self.batch[1]):
                    window = (
                        _shifted(batch_rows, i * self.chunks[0] + p * self.batch[0]),
                        _shifted(batch_cols, j * self.chunks[1] + q * self.batch[1]),
                    )
                    target = out[down, across]
                    copy_into(target, self.array[window[: self.ndim]].reshape(target.shape))


def _batch(chunk_bytes: int) -> int:
    return max(1, min(64, 2 * MiB // chunk_bytes))


def _shifted(span: range, offset: int) -> slice:
    return as_slice(range(span[0] + offset, span[-1] + offset + 1, span.step))
