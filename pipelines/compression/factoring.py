"""The stage that reads the matrix and makes every block's offers."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import xxhash

from tilerank.buffers import Array, DType, allocate, carve, copy_into, pieces
from tilerank.cluster.device import Device
from tilerank.cluster.executor import Tick
from tilerank.errors import NotFiniteError
from tilerank.pipelines.compression.goal import Aim
from tilerank.pipelines.compression.offers import Block, NotFiniteBlockError
from tilerank.pipelines.stage import Tile
from tilerank.storage.bllr.grid import BlockGrid
from tilerank.storage.bllr.writing import Orders
from tilerank.storage.parts import Part
from tilerank.storage.view import Window, load


class AsymmetricError(Exception):
    """A block differs from its mirror image, so the whole matrix must be factored."""


class NotFiniteEntryError(Exception):
    """Its arguments are the row and the column in the order of the blocks, and the value."""

    def for_the_user(self, orders: Orders) -> NotFiniteError:
        *place, value = self.args
        row, col = place if orders is None else (o[k] for o, k in zip(orders, place, strict=True))
        return NotFiniteError(
            f"The matrix has {value} at row {row}, column {col} (counting from 0), and only finite "
            "values can be compressed. Replace NaN and infinity first."
        )


def work_dtype(dtype: DType) -> DType:
    return np.result_type(dtype, np.float64)


@dataclass(frozen=True)
class Factor:
    """Its tiles are counted in blocks."""

    grid: BlockGrid
    aim: Aim | None
    """None asks only for each block's norm."""
    symmetric: bool
    checked: bool
    """Whether symmetry is a conjecture, to be checked on each pair of blocks."""

    def __call__(self, window: Window, tile: Tile, device: Device[Any], tick: Tick) -> Part:
        tables, payload, start = [], [], 0
        for (i, j), block in self._blocks(window, tile, device):
            for record, table in block.offers(self.aim, (i, j)):
                table["block"], table["part"] = (
                    i * self.grid.counts[1] + j,
                    (tile.rows.start, tile.cols.start),
                )
                if self.symmetric and i != j:
                    for field in ("norm", "error", "bound"):
                        table[field] *= 2
                if len(record):
                    table["start"], table["length"] = start, len(record)
                    table["checksum"] = xxhash.xxh3_64_intdigest(record.data)
                    payload.append(record.data)
                    start += len(record)
                tables.append(table.tobytes())
            tick(1 / max(1, tile.work))
        return Part(b"".join(tables), payload)

    def _blocks(
        self, window: Window, tile: Tile, device: Device[Any]
    ) -> Iterator[tuple[tuple[int, int], Block]]:
        down, across = self.grid.span(tile.rows, tile.cols)
        values = mirror = load(window[down, across])
        if self.checked and down != across:
            mirror = load(window[across, down])
        dtype = work_dtype(window.dtype)
        buffers = [allocate(prod(self.grid.block) * dtype.itemsize) for _ in range(2)]
        for i in tile.rows:
            for j in tile.cols:
                if tile.symmetry == "diagonal" and j < i:
                    continue
                rows, cols = self.grid.span(range(i, i + 1), range(j, j + 1))
                top, left = rows.start - down.start, cols.start - across.start
                height, width = self.grid.block_shape(i, j)
                inside = slice(top, top + height), slice(left, left + width)
                raw, (work, spare) = (
                    values[inside],
                    (carve(b, (height, width), dtype) for b in buffers),
                )
                try:
                    block = Block(raw, work, spare, self.symmetric and i == j, device)
                except NotFiniteBlockError:
                    row, col = np.argwhere(~np.isfinite(raw))[0].tolist()
                    raise NotFiniteEntryError(
                        rows.start + row, cols.start + col, raw[row, col]
                    ) from None
                if self.checked and not _equal(raw, mirror.T[inside], buffers[1]):
                    raise AsymmetricError
                yield (i, j), block


def _equal(one: Array, other: Array, buffer: Array) -> bool:
    """For arrays that are laid out in opposite orders."""
    if one.strides[0] < one.strides[1]:
        one, other = one.T, other.T
    copy_into(turned := carve(buffer, one.shape, one.dtype), other)
    return all(np.array_equal(one[piece], turned[piece]) for piece in pieces(one.shape))
