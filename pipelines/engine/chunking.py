"""The chunks and the codec that a user asks of a stored result."""

from __future__ import annotations

import operator
from dataclasses import dataclass, replace
from math import prod
from typing import Any

from tilerank.buffers import Shape
from tilerank.errors import ArgumentError
from tilerank.pipelines.engine.stage import Target
from tilerank.storage.commit.destination import Destination
from tilerank.storage.core.grid import grid_shape
from tilerank.storage.stores.codecs import check_chunk_size, checked

_MOST_CHUNKS = 10_000_000


@dataclass(frozen=True)
class Chunking:
    sides: tuple[int, ...] | None = None
    codec: str | None = None

    @staticmethod
    def parse(chunks: Any, codec: str | None) -> Chunking:
        try:
            sides = None if chunks is None else tuple(map(operator.index, chunks))
        except TypeError:
            sides = ()
        if sides is not None and not (len(sides) in (1, 2) and min(sides) > 0):
            raise _unsuitable(f"chunks={chunks!r} cannot be used")
        return Chunking(sides, checked(codec))

    def check(self, destination: Destination) -> None:
        if destination.format != "zarr" and self != Chunking():
            raise ArgumentError(
                f"{destination.path} is not Zarr, so it has no chunks and no codec. Omit them."
            )

    def applied(self, target: Target, shape: Shape, is_member: bool = False) -> Target:
        """A vector that is a member of a group takes the first side, and a matrix both."""
        if self.sides is None:
            return replace(target, codec=self.codec)
        if len(sides := self.sides[: target.ndim if is_member else 2]) != target.ndim:
            raise _unsuitable(f"chunks={self.sides} does not suit shape {shape[: target.ndim]}")
        rows, cols = (max(1, min(pair)) for pair in zip([*sides, 1], shape, strict=False))
        if (files := prod(grid_shape(shape, (rows, cols)))) > _MOST_CHUNKS:
            raise ArgumentError(
                f"chunks={self.sides} would make {files:,} files; the limit is {_MOST_CHUNKS:,}. "
                "Use larger chunks."
            )
        check_chunk_size(self.codec, rows * cols * target.dtype.itemsize)
        return replace(target, chunks=(rows, cols), codec=self.codec)


def _unsuitable(problem: str) -> ArgumentError:
    return ArgumentError(f"{problem}. Give one positive whole number for each dimension.")
