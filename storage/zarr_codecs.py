"""Decoding the usual kinds of Zarr array on the calling thread.

Zarr's own reader hands each chunk to an event loop and a thread pool, and copies it twice more.
That is slower and harder to bound in memory, and importing it takes as long as a small job.
Whatever is not recognised here in full is left to Zarr.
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
_FREE_TEXT = {"attributes", "dimension_names"}
_V3_FIELDS = _FREE_TEXT | {
    *("zarr_format", "node_type", "shape", "data_type", "fill_value"),
    *("chunk_grid", "chunk_key_encoding", "codecs"),
}


@dataclass(frozen=True)
class Encoding:
    dtype: DType
    """As stored, with its byte order."""
    column_major: bool
    codecs: tuple[str, ...]
    """From bytes to bytes, in the order that they were applied."""
    key_prefix: str
    key_separator: str
    fill_value: Array

    @staticmethod
    def of(metadata: dict[str, Any]) -> Encoding | None:
        try:
            found = {2: _version_2, 3: _version_3}[metadata["zarr_format"]](metadata)
        except (ValueError, KeyError, TypeError, IndexError, OverflowError, AttributeError):
            return None
        known = {"crc32c", *_COMPRESSORS}.issuperset(found.codecs)
        return found if known and found.key_separator in (".", "/") else None

    def key(self, position: tuple[int, ...]) -> str:
        return self.key_prefix + self.key_separator.join(map(str, position))

    def decode(self, data: Array) -> Array:
        for name in reversed(self.codecs):
            if name == "crc32c":
                data, recorded = data[:-4], data[-4:].tobytes()
                if google_crc32c.value(data).to_bytes(4, "little") != recorded:
                    raise ValueError("its CRC does not match")
            else:
                data = np.frombuffer(numcodecs.get_codec({"id": name}).decode(data), np.uint8)
        return data.view(self.dtype)


def _version_2(metadata: dict[str, Any]) -> Encoding:
    compressor, dtype = metadata["compressor"], np.dtype(metadata["dtype"])
    codecs = (compressor["id"],) if compressor else ()
    if metadata.get("filters") or "crc32c" in codecs:  # Here the CRC comes first by default.
        raise ValueError("left to Zarr")
    column_major = {"C": False, "F": True}[metadata["order"]]
    separator = metadata.get("dimension_separator") or "."
    return Encoding(dtype, column_major, codecs, "", separator, _fill_value(metadata, dtype))


def _version_3(metadata: dict[str, Any]) -> Encoding:
    chain, column_major = [_named(codec) for codec in metadata["codecs"]], False
    while chain[0][0] == "transpose":
        column_major ^= {(0,): False, (0, 1): False, (1, 0): True}[tuple(chain.pop(0)[1]["order"])]
    extended = any(value for field, value in metadata.items() if field not in _V3_FIELDS)
    if extended or chain[0][0] != "bytes" or metadata["chunk_grid"]["name"] != "regular":
        raise ValueError("left to Zarr")
    dtype = np.dtype(metadata["data_type"])
    big_endian = {"little": False, "big": True}[chain[0][1].get("endian", "little")]
    dtype = dtype.newbyteorder(">" if big_endian else "<")
    keys, settings = _named(metadata["chunk_key_encoding"])
    separator = settings.get("separator", {"default": "/", "v2": "."}[keys])
    prefix = f"c{separator}" if keys == "default" else ""
    codecs = tuple(name for name, _ in chain[1:])
    return Encoding(dtype, column_major, codecs, prefix, separator, _fill_value(metadata, dtype))


def _fill_value(metadata: dict[str, Any], dtype: DType) -> Array:
    def number(value: Any) -> Any:
        special = {"NaN": np.nan, "Infinity": np.inf, "-Infinity": -np.inf}
        return special[value] if isinstance(value, str) else 0 if value is None else value

    value = metadata["fill_value"]
    return np.array(
        complex(*map(number, value)) if isinstance(value, list) else number(value), dtype
    )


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


def _named(codec: str | dict[str, Any]) -> tuple[str, dict[str, Any]]:
    if isinstance(codec, str):
        return codec, {}
    return codec["name"], codec.get("configuration", {})
