"""A store of a whole network: its layers' factors, its other tensors and its files."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from math import log2
from typing import Any

import numpy as np

from tilerank.buffers import Array, allocate
from tilerank.errors import FormatError, NotFoundError
from tilerank.storage.core.view import View, load, read_into
from tilerank.storage.fs.failures import storage_errors
from tilerank.storage.fs.paths import Place, folder_at
from tilerank.storage.stores.bllr.grid import BlockGrid
from tilerank.storage.stores.bllr.header import FACTORS, INDEX
from tilerank.storage.stores.bllr.quantized import Piece, layout
from tilerank.storage.stores.bllr.records import (
    COLUMNS,
    WIDTHS,
    Terms,
    decode_terms,
    encode_terms,
    term_bytes,
)
from tilerank.storage.stores.group import Group, kind_of, read_fields
from tilerank.storage.stores.manifest import damaged

_REAL = np.dtype("f8")


@dataclass(frozen=True)
class Network:
    """The contents of a network's store, written or about to be (docs/format.md)."""

    fields: Mapping[str, Any]
    index: Array
    read: Callable[[int, int], Array]
    """`read(start, size)` returns bytes of the factors in a new array."""

    def blocks(self, layer: Mapping[str, Any]) -> dict[tuple[int, int], Terms]:
        about = layer["matrix"]
        grid = BlockGrid(tuple(about["row_edges"]), tuple(about["column_edges"]))
        (first, start), found = about["place"], {}
        for entry, (i, j) in zip(
            self.index[first:].tolist(), np.ndindex(grid.counts), strict=False
        ):
            shape, counts = grid.block_shape(i, j), tuple(entry[: len(WIDTHS)])
            size = int(np.dot(counts, term_bytes(*shape, _REAL, np.array(WIDTHS))))
            dtype = np.dtype(about["dtype"])
            found[i, j] = decode_terms(self.read(start, size), counts, shape, dtype)
            start += size
        return found

    def pieces(self, layer: Mapping[str, Any]) -> Iterator[Piece]:
        """Yield the pieces of a quantized layer, from its first rows to its last."""
        for rows, bits, rank, start in layer["pieces"]:
            size = layout(shape := (rows, layer["inputs"]), bits, rank).itemsize
            yield Piece.of(self.read(start, size), shape, bits, rank)


class Draft:
    """A network that is being assembled in memory, by appending its bytes in order."""

    def __init__(self) -> None:
        self.pieces: list[Array] = []
        self.starts, self.entries = [0], [[0] * COLUMNS]  # So that the index is never empty.

    def add(self, data: Array) -> int:
        """Append bytes, and return the offset at which they start."""
        self.pieces.append(data)
        self.starts.append(self.starts[-1] + len(data))
        return self.starts[-2]

    def add_matrix(
        self, grid: BlockGrid, blocks: Mapping[tuple[int, int], Terms], width: int, error: float
    ) -> dict[str, Any]:
        """Append blocks as records of `width`-byte floats, and return the matrix's metadata."""
        place, dtype = [len(self.entries), self.starts[-1]], np.result_type(f"f{width}", "f4")
        for position in np.ndindex(grid.counts):
            terms = blocks[position[0], position[1]]
            stack = Terms(*(array[None] for array in terms))
            (record,), _ = encode_terms(stack, np.full(stack.s.shape, width))
            self.add(np.frombuffer(record, np.uint8))
            self.entries.append([len(terms.s) * (width == each) for each in WIDTHS] + [0, 0])
        norm = float(np.linalg.norm([np.linalg.norm(terms.s) for terms in blocks.values()]))
        return {
            "dtype": dtype.name,
            "row_edges": grid.row_edges,
            "column_edges": grid.col_edges,
            "error": error,
            "magnitude": round(log2(norm or 1)),
            "place": place,
        }

    def network(self, fields: Mapping[str, Any]) -> Network:
        pieces = dict(zip(self.starts, self.pieces, strict=False))  # An empty one is overwritten.
        return Network(
            fields,
            np.array(self.entries, np.int16),
            lambda start, size: pieces[start].copy() if size else np.empty(0, np.uint8),
        )


class NetworkStore(Group):
    def __init__(self, place: Place) -> None:
        with storage_errors(f"read {place}"):
            if not kind_of(folder_at(place)) and not place.exists():
                raise NotFoundError(f"{place} does not exist. Check the path.")
            if not holds_network(place):
                raise FormatError(
                    f"{place} is not a compressed model. Make one with compress_model (tilerank "
                    "model compress), or open a matrix with tr.open."
                )
        super().__init__(place)

    def network(self) -> Network:
        source = self.members[FACTORS]

        def read(start: int, size: int) -> Array:
            data, window = allocate(size), View.of(source)[start : start + size, :]
            read_into(window, data[:, None], allocate(source.profile.workspace))
            return data

        return Network(self.fields, load(View.of(self.members[INDEX])), read)

    def files(self) -> dict[str, bytes]:
        found = {name: self.folder.get(name) for name in self.fields["files"]}
        for name, content in found.items():
            if content is None or file_digest(content) != self.fields["files"][name]:
                raise damaged(self.folder, f"{name} is missing or has been changed")
        return {name: content or b"" for name, content in found.items()}


def holds_network(place: Place) -> bool:
    folder = folder_at(place)
    return bool(kind_of(folder)) and read_fields(folder)["kind"] == "model"


def file_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
