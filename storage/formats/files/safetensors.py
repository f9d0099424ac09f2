"""safetensors files and sharded checkpoints, read in place."""

import json
import re
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from tilerank.buffers import Array, carve, pieces
from tilerank.errors import DTypeError, FormatError, NotFoundError
from tilerank.storage.core.raw import RawLayout
from tilerank.storage.core.source import flattened
from tilerank.storage.core.view import View
from tilerank.storage.formats.files.source import RawSource
from tilerank.storage.formats.files.stream import Stream
from tilerank.storage.formats.members import UNKNOWN_SHAPE, chosen
from tilerank.storage.formats.opened import Opened
from tilerank.storage.formats.reading import Reading
from tilerank.storage.fs.paths import Place, folder_at
from tilerank.units import KiB, MiB, format_size

LARGEST_HEADER = 16 * MiB
_WIDENED = 256 * KiB
_DTYPES = {"BOOL": "?", "BF16": "<u2", "C64": "<c8", "F16": "<f2", "F32": "<f4", "F64": "<f8"}
_DTYPES |= {f"{kind}{8 * n}": f"<{kind.lower()}{n}" for kind in "IU" for n in (1, 2, 4, 8)}


def is_safetensors(head: bytes) -> bool:
    return bool(re.match(rb".{4}.?\0{3,4}(?<=^.{8})\{\s*[\"}]", head, re.S))


def is_index(head: bytes) -> bool:
    return head.lstrip().startswith(b"{") and b'"weight_map"' in head


def checkpoint_in(folder: Place) -> Place | None:
    """A folder's only index, or else its only safetensors file."""
    names = folder_at(folder).names()
    for suffix in (".safetensors.index.json", ".safetensors"):
        if found := [name for name in names if name.endswith(suffix) and name[0] != "."]:
            return folder / found[0] if len(found) == 1 else None
    return None


def shards_of(index: Place) -> dict[str, str]:
    """The name of the file that holds each tensor."""
    shards = _json(stream := Stream(index), 0, stream.stored_size()).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
        raise _invalid(index, "it has no weight_map of tensors and files")
    return shards


def open_index(path: Place, reading: Reading) -> Opened:
    shards = shards_of(path)
    key = chosen(path, "a sharded checkpoint", dict.fromkeys(shards, UNKNOWN_SHAPE), reading.key)
    if not re.fullmatch(r"[^/\0]{1,240}\.safetensors", shards[key]):
        raise _invalid(path, f"{shards[key][:80]!r} is not a safetensors file beside it")
    if not (shard := path.parents[0] / shards[key]).is_file():
        raise NotFoundError(f"{shard}, which holds {key}, is missing. Copy the whole checkpoint.")
    return open_safetensors(shard, replace(reading, key=key))


def header(stream: Stream) -> tuple[dict[str, Any], int]:
    """Return the header's description of each tensor, and the header's length."""
    length = int.from_bytes(stream.head(8), "little")
    found = _json(stream, 8, length)
    return {name: about for name, about in found.items() if name != "__metadata__"}, length


def open_safetensors(path: Place, reading: Reading) -> Opened:
    stream, key = Stream(path), reading.key
    tensors, length = header(stream)
    try:
        shapes = {name: tuple(map(_count, tensor["shape"])) for name, tensor in tensors.items()}
        name = chosen(path, "a safetensors file", shapes, key)
        kind, (start, end) = str(tensors[name]["dtype"]), map(_count, tensors[name]["data_offsets"])
    except (KeyError, TypeError, ValueError) as error:
        if isinstance(error, FormatError):
            raise
        raise _invalid(path, "a tensor lacks its dtype, shape or offsets") from None
    if kind not in _DTYPES:
        raise DTypeError(
            f"{name} in {path} is {kind[:20]}, which is not supported. Save it as bfloat16."
        )
    dtype, shape = np.dtype(_DTYPES[kind]), shapes[name]
    if end - start != prod(shape[:8]) * dtype.itemsize:
        raise _invalid(path, f"the offsets of {name} do not match its shape")
    raw = RawLayout.of(
        path / name, shape := flattened(shape, reading.flatten), dtype, 8 + length + start
    )
    source = (_BFloat16 if kind == "BF16" else RawSource)(stream, raw, f"{path}/{name}")
    if key is None and len(tensors) > 1:
        source.note_choice(path, f"the tensor {name}")
    return Opened(View.of(source), len(shape), "safetensors" + ", bfloat16" * (kind == "BF16"))


class _BFloat16(RawSource):
    """A bfloat16 tensor, which is read as the upper half of float32."""

    def __init__(self, stream: Stream, raw: RawLayout, name: str) -> None:
        super().__init__(stream, raw, name)
        self.dtype = np.dtype("f4")
        self.profile = replace(raw.profile, workspace=raw.workspace + 6 * _WIDENED)

    def read_into(self, rows: range, cols: range, out: Array, workspace: Array) -> None:
        for down, across in pieces(out.shape, _WIDENED):
            shape = out[down, across].shape
            narrow = carve(workspace[self.raw.workspace :], shape, self.raw.dtype)
            wide = carve(workspace[self.raw.workspace + 2 * _WIDENED :], shape, np.dtype("u4"))
            super().read_into(rows[down], cols[across], narrow, workspace)
            with np.errstate(invalid="ignore"):  # Widening a signalling NaN raises the flag.
                out[down, across] = np.left_shift(narrow, 16, out=wide, dtype="u4").view("f4")


def _json(stream: Stream, start: int, length: int) -> dict[str, Any]:
    if length > LARGEST_HEADER:
        raise FormatError(
            f"{stream} has a header of {format_size(length)}, past the limit of "
            f"{format_size(LARGEST_HEADER)}. Save fewer tensors in a file."
        )
    if len(data := stream.read(start, length)) < length:
        raise _invalid(stream, "it is cut short inside its header")
    try:
        return dict(json.loads(data))
    except (ValueError, TypeError, RecursionError):
        raise _invalid(stream, "its header is not a JSON object") from None


def _count(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError
    return value


def _invalid(path: object, problem: str) -> FormatError:
    return FormatError(f"{path} is not valid safetensors: {problem}. Copy or save it again.")
