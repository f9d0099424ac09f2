"""Decoding the usual Zarr codec chains on the calling thread.

Zarr's own reader hands each chunk to an event loop and a thread pool, and copies it twice more.
For the chains known here that is both slower and harder to bound in memory. Any other chain is
left to Zarr.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import google_crc32c
import numcodecs
import numpy as np

from tilerank.buffers import Array, DType

_COMPRESSORS = {"blosc", "bz2", "gzip", "lz4", "zlib", "zstd"}
"""Their streams describe themselves, so decoding needs none of their settings."""


@dataclass(frozen=True)
class Decoder:
    dtype: DType
    """As stored, with its byte order."""
    column_major: bool
    codecs: tuple[str, ...]
    """From bytes to bytes, in the order that they were applied."""

    @staticmethod
    def of(metadata: dict[str, Any], dtype: DType) -> Decoder | None:
        if metadata["zarr_format"] == 2:
            compressor = metadata.get("compressor")
            names = [compressor["id"]] if compressor else []
            if metadata.get("filters") or not _COMPRESSORS.issuperset(names):
                return None
            return Decoder(np.dtype(metadata["dtype"]), metadata["order"] == "F", tuple(names))
        chain = [_named(codec) for codec in metadata["codecs"]]
        column_major = False
        while chain[0][0] == "transpose":
            column_major ^= list(chain.pop(0)[1]["order"]) == [1, 0]
        (serializer, settings), names = chain[0], [name for name, _ in chain[1:]]
        if serializer != "bytes" or not {"crc32c", *_COMPRESSORS}.issuperset(names):
            return None
        stored = dtype.newbyteorder(">" if settings.get("endian") == "big" else "<")
        return Decoder(stored, column_major, tuple(names))

    def decode(self, data: Array) -> Array:
        for name in reversed(self.codecs):
            if name == "crc32c":
                data, recorded = data[:-4], data[-4:].tobytes()
                if google_crc32c.value(data).to_bytes(4, "little") != recorded:
                    raise ValueError("its CRC does not match")
            else:
                data = np.frombuffer(numcodecs.get_codec({"id": name}).decode(data), np.uint8)
        return data.view(self.dtype)


def inner_chunks(metadata: dict[str, Any]) -> tuple[int, ...] | None:
    """The chunks inside a shard, if they can be read without the rest of it."""
    chain = [_named(codec) for codec in metadata.get("codecs", [])]
    if [name for name, _ in chain] == ["sharding_indexed"]:
        return tuple(chain[0][1]["chunk_shape"])
    return None


def unpickles(metadata: Any) -> bool:
    """Whether any codec would run code that the store supplies."""
    if isinstance(metadata, dict):
        return any(unpickles(value) for key, value in metadata.items() if key not in _FREE_TEXT)
    if isinstance(metadata, list | tuple):
        return any(map(unpickles, metadata))
    return isinstance(metadata, str) and metadata.lower().endswith("pickle")


_FREE_TEXT = ("attributes", "dimension_names")


def _named(codec: str | dict[str, Any]) -> tuple[str, dict[str, Any]]:
    return (
        (codec, {}) if isinstance(codec, str) else (codec["name"], codec.get("configuration", {}))
    )
