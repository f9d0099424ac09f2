"""How an array's chunks are named and encoded, from its Zarr v2 or v3 metadata."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from tilerank.buffers import Array, DType

BYTE_CODECS = {"blosc", "bz2", "crc32c", "gzip", "lz4", "zlib", "zstd"}
"""The codecs whose streams describe themselves, so that decoding needs no settings."""
_V2_FILTERS = {"astype", "delta", "fixedscaleoffset", "quantize", "shuffle"}
_V3_FIELDS = {
    *("zarr_format", "node_type", "shape", "data_type", "fill_value", "dimension_names"),
    *("chunk_grid", "chunk_key_encoding", "codecs"),
}


@dataclass(frozen=True)
class ShardIndex:
    at_end: bool
    checked: bool
    """Whether a CRC follows the index."""


@dataclass(frozen=True)
class Encoding:
    dtype: DType
    """The stored dtype, with its byte order."""
    column_major: bool
    codecs: tuple[dict[str, Any], ...]
    """The numcodecs configurations, in the order that the codecs were applied."""
    key_prefix: str
    key_separator: str
    fill_value: Array
    index: ShardIndex | None = None

    @staticmethod
    def of(metadata: dict[str, Any]) -> Encoding | None:
        """Parse the metadata without importing Zarr. Return None if any of it is unknown."""
        try:
            found = {2: _version_2, 3: _version_3}[metadata["zarr_format"]](metadata)
        except (ValueError, KeyError, TypeError, IndexError, OverflowError, AttributeError):
            return None
        return found if found and found.key_separator in (".", "/") else None

    def key(self, position: tuple[int, ...]) -> str:
        return self.key_prefix + self.key_separator.join(map(str, position))


def _version_2(metadata: dict[str, Any]) -> Encoding | None:
    compressor, dtype = metadata["compressor"], np.dtype(metadata["dtype"])
    codecs = [*(metadata.get("filters") or []), *([compressor] if compressor else [])]
    # Version 2's crc32c has a layout of its own.
    if not {codec["id"] for codec in codecs} <= _V2_FILTERS | (BYTE_CODECS - {"crc32c"}):
        return None
    plain = tuple({"id": c["id"]} if c["id"] in BYTE_CODECS else c for c in codecs)
    column_major = {"C": False, "F": True}[metadata["order"]]
    separator = metadata.get("dimension_separator") or "."
    return Encoding(dtype, column_major, plain, "", separator, _fill_value(metadata, dtype))


def _version_3(metadata: dict[str, Any]) -> Encoding | None:
    shards, column_major = sharding(metadata), False
    chain = [_named(codec) for codec in (shards or metadata)["codecs"]]
    while chain[0][0] == "transpose":
        column_major ^= {(0,): False, (0, 1): False, (1, 0): True}[tuple(chain.pop(0)[1]["order"])]
    names = [name.removeprefix("numcodecs.") for name, _ in chain[1:]]
    known = chain[0][0] == "bytes" and BYTE_CODECS.issuperset(names)
    known = known and "numcodecs.crc32c" not in dict(chain)
    extended = any(value for field, value in metadata.items() if field not in _V3_FIELDS)
    if extended or not known or metadata["chunk_grid"]["name"] != "regular":
        return None
    big_endian = {"little": False, "big": True}[chain[0][1].get("endian", "little")]
    dtype = np.dtype(metadata["data_type"])
    dtype = dtype.newbyteorder(">" if big_endian else "<")
    keys, settings = _named(metadata["chunk_key_encoding"])
    separator = settings.get("separator", {"default": "/", "v2": "."}[keys])
    prefix = f"c{separator}" if keys == "default" else ""
    codecs, fill = tuple({"id": name} for name in names), _fill_value(metadata, dtype)
    index = _shard_index(shards) if shards else None
    return Encoding(dtype, column_major, codecs, prefix, separator, fill, index)


def _shard_index(shards: dict[str, Any]) -> ShardIndex:
    (serializer, settings), *others = map(_named, shards["index_codecs"])
    if (serializer, settings.get("endian")) != ("bytes", "little"):
        raise ValueError("an unusual index")
    checked = {(): False, ("crc32c",): True}[tuple(name for name, _ in others)]
    return ShardIndex({"start": False, "end": True}[shards.get("index_location", "end")], checked)


def _fill_value(metadata: dict[str, Any], dtype: DType) -> Array:
    def number(value: Any) -> Any:
        special = {"NaN": np.nan, "Infinity": np.inf, "-Infinity": -np.inf}
        return special[value] if isinstance(value, str) else 0 if value is None else value

    value = metadata["fill_value"]
    return np.array(
        complex(*map(number, value)) if isinstance(value, list) else number(value), dtype
    )


def sharding(metadata: dict[str, Any]) -> dict[str, Any]:
    """The settings of the sharding, if chunks can be read without the rest of their shard."""
    chain = [_named(codec) for codec in metadata.get("codecs", [])]
    return chain[0][1] if [name for name, _ in chain] == ["sharding_indexed"] else {}


def codec_names(metadata: dict[str, Any]) -> set[str]:
    """Return the names of all codecs in version 3, or "filter" if version 2 has filters."""
    names = {"filter"} if metadata.get("filters") else set()
    for name, settings in map(_named, metadata.get("codecs", [])):
        names |= {name, *codec_names(settings)}
    return names


def _named(codec: str | dict[str, Any]) -> tuple[str, dict[str, Any]]:
    if isinstance(codec, str):
        return codec, {}
    return codec["name"], codec.get("configuration", {})
