"""The compression that a stored matrix's chunks may have."""

from typing import Any

from tilerank.buffers import Array
from tilerank.errors import ArgumentError

CODECS = "zstd", "blosc", "gzip"
_LARGEST_BLOSC = 2**31 - 1 - 16


def checked(codec: str | None) -> str | None:
    if codec not in (None, "none", *CODECS):
        raise ArgumentError(f"codec={codec!r} is unknown. Use {', '.join(CODECS)} or none.")
    if codec in CODECS:
        _library(codec, 1)  # The plan must count its memory.
    return None if codec == "none" else codec


def check_chunk_size(codec: str | None, size: int) -> None:
    if codec == "blosc" and size > _LARGEST_BLOSC:
        raise ArgumentError(
            f"A chunk would take {size:,} bytes, and Blosc compresses at most {_LARGEST_BLOSC:,} "
            "at once. Give smaller chunks= (--chunks), or another codec."
        )


def described(codec: str, itemsize: int) -> dict[str, Any]:
    """Return a codec's entry in Zarr v3 metadata."""
    blosc = {"cname": "zstd", "clevel": 3, "shuffle": "shuffle", "typesize": itemsize}
    settings: dict[str, dict[str, Any]] = {
        "zstd": {"level": 3, "checksum": False},
        "blosc": blosc | {"blocksize": 0},
        "gzip": {"level": 5},
    }
    return {"name": codec, "configuration": settings[codec]}


def encoded(codec: str, chunk: Array) -> bytes:
    return bytes(_library(codec, chunk.itemsize).encode(chunk))


def decode(codec: str, data: Array, out: Array) -> None:
    _library(codec, 1).decode(data, out)


def _library(codec: str, itemsize: int) -> Any:
    import numcodecs

    settings = described(codec, itemsize)["configuration"]
    if codec == "blosc":
        settings["shuffle"] = numcodecs.Blosc.SHUFFLE
    return numcodecs.get_codec({"id": codec, **settings})
