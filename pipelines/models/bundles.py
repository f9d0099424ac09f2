"""Named arrays as a task's part, so that a later stage can read each alone."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import xxhash

from tilerank.buffers import Array, as_bytes, empty
from tilerank.storage.commit.parts import Part, Parts


def bundle(arrays: Mapping[str, Array]) -> Part:
    table, payload, start = {}, [], 0
    for name, array in arrays.items():
        payload.append(data := as_bytes(np.ascontiguousarray(array)).data)
        table[name] = start, xxhash.xxh3_64_intdigest(data), array.dtype.str, array.shape
        start += len(data)
    return Part(json.dumps(table).encode(), payload)


class Bundles:
    """The named arrays that all the tasks of a stage have left, each read when it is asked for."""

    def __init__(self, parts: Parts) -> None:
        self.parts, self.identity = parts, tuple(parts.checksums.items())
        self.table: dict[str, tuple[Any, ...]] = {
            name: (corner, *entry)
            for corner, summary in zip(parts.checksums, parts, strict=True)
            for name, entry in json.loads(summary).items()
        }

    @property
    def pieces(self) -> dict[str, tuple[Any, ...]]:
        """The table's entries for the bytes of a store."""
        return {name: entry for name, entry in self.table.items() if name.startswith("bytes/")}

    @property
    def stored_bytes(self) -> int:
        return sum(length for *_, (length,) in self.pieces.values())

    def __contains__(self, name: str) -> bool:
        return name in self.table

    def __getitem__(self, name: str) -> Array:
        corner, start, checksum, dtype, shape = self.table[name]
        array = empty((1, int(np.prod(shape))), np.dtype(dtype))
        self.parts.read_into(corner, start, as_bytes(array), [checksum], array.nbytes)
        return array.reshape(shape)
