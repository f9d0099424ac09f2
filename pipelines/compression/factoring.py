"""The stage that reads the matrix and makes every block's offers."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import product
from math import prod

import numpy as np

from tilerank.buffers import Array, DType, Shape, allocate, as_bytes, carve, copy_into
from tilerank.cluster.device import Device, Resident
from tilerank.errors import NotFiniteError
from tilerank.pipelines.compression.candidate_table import CandidateTable
from tilerank.pipelines.compression.far_blocks import FarStack
from tilerank.pipelines.compression.goal import Aim
from tilerank.pipelines.compression.rank_candidates import Stack
from tilerank.pipelines.engine.copying import generate_into, is_generated
from tilerank.pipelines.engine.stage import Task, Tile
from tilerank.pipelines.kernels.skeletons import Skeletons
from tilerank.storage.commit.parts import Part
from tilerank.storage.core.grid import as_slice
from tilerank.storage.core.view import Window, load, read
from tilerank.storage.stores.bllr.grid import BlockGrid
from tilerank.storage.stores.bllr.writing import Orders
from tilerank.units import MiB

Span = tuple[slice, slice]


class AsymmetricError(Exception):
    """A block differs from its mirror image, so the whole matrix must be factored."""


class NotFiniteEntryError(Exception):
    """An entry is not finite. The arguments are its row and column, as ordered, and its value."""

    def for_the_user(self, orders: Orders) -> NotFiniteError:
        *place, value = self.args
        row, col = place if orders is None else (o[k] for o, k in zip(orders, place, strict=True))
        return NotFiniteError(
            f"The matrix has {value} at row {row}, column {col} (counting from 0), and only finite "
            "values can be compressed. Replace NaN and infinity first."
        )


def work_dtype(dtype: DType) -> DType:
    return np.result_type(dtype, np.float64)


def stack_height(grid: BlockGrid, dtype: DType) -> int:
    """Return how many blocks are decomposed together, which is as many as stay in the cache."""
    return max(1, min(64, 8 * MiB // (prod(grid.block) * work_dtype(dtype).itemsize)))


@dataclass(frozen=True)
class Factor:
    """The kernel that makes the offers of a tile's blocks. Its tiles are counted in blocks."""

    grid: BlockGrid
    aim: Aim | None
    """What the pass aims at, or None to find only each block's norm."""
    symmetric: bool
    checked: bool
    """Whether symmetry is a conjecture, to be checked on each pair of blocks."""
    by_block: bool = False
    """Whether blocks are read one by one, rather than the tile at once."""
    sample: tuple[Shape, ...] = ()
    """The positions of chosen blocks. If there are any, a tile's rows index this list."""
    skeletons: Skeletons | None = field(default=None, repr=False, compare=False)
    """The skeletons that give the far blocks, if any. Those of the columns come last."""

    def __call__(self, task: Task) -> Part:
        (window,), tile = task.operands, task.tile
        table = CandidateTable((tile.rows.start, tile.cols.start))
        is_made = task.device.xp is not np and is_generated(window) and not self.checked
        is_made = is_made and window.dtype == np.float64
        span = None if self.by_block or is_made else self.grid.span(tile.rows, tile.cols)
        reader, mirror = (
            _BlockReader(window, span),
            _BlockReader(window.T, span) if self.checked else None,
        )
        height = min(stack_height(self.grid, window.dtype), len(tile.rows) * len(tile.cols))
        dtypes = window.dtype, *[work_dtype(window.dtype)] * 3
        buffers = [allocate(height * prod(self.grid.block) * dtype.itemsize) for dtype in dtypes]
        for (shape, triangle), positions in self._groups(tile).items():
            near = self._offer_far(positions, height, table, task) if self.skeletons else positions
            for first in range(0, len(near), height):
                some = near[first : first + height]
                spans = [self.grid.span(range(i, i + 1), range(j, j + 1)) for i, j in some]
                raw, *work = (
                    carve(b, (len(some), *shape), d) for b, d in zip(buffers, dtypes, strict=True)
                )
                resident = _generated(window, spans, raw, task.device) if is_made else None
                if not is_made:
                    reader.fill(raw, spans)
                numbers = np.array(some) @ (self.grid.counts[1], 1)
                weight = 1 + (self.symmetric and not triangle)
                stack = Stack(raw, numbers, work, triangle, weight, table, task.device, resident)
                if not np.isfinite(stack.norms).all():
                    k, row, col = np.argwhere(~np.isfinite(raw))[0].tolist()
                    raise NotFiniteEntryError(
                        spans[k][0].start + row, spans[k][1].start + col, raw[k, row, col]
                    )
                if mirror:
                    mirror.fill(turned := carve(buffers[-1], raw.shape, raw.dtype), spans)
                    if not np.array_equal(raw, turned):
                        raise AsymmetricError
                stack.offer(self.aim)
                task.tick(len(some) / max(1, tile.work))
        return table.part()

    def far(self, i: int) -> Array:
        """Whether skeletons give each block of that row."""
        assert self.skeletons
        return self.skeletons.far(i)[-self.grid.counts[1] :]

    def _offer_far(
        self, positions: list[Shape], height: int, table: CandidateTable, task: Task
    ) -> list[Shape]:
        """Make the offers of the far blocks among the positions, and return the other positions.

        A stack of far blocks takes the memory of `height` dense ones.
        """
        skeletons, across = self.skeletons, self.grid.counts[1]
        assert skeletons
        offset, is_far = len(skeletons.table) - across, {i: self.far(i) for i in dict(positions)}
        far = [(i, j) for i, j in positions if is_far[i][j]]
        height *= min(self.grid.block) // int(skeletons.ranks.max()) or 1
        for some in (far[first : first + height] for first in range(0, len(far), height)):
            pairs, numbers = [(i, j + offset) for i, j in some], np.array(some) @ (across, 1)
            FarStack(skeletons, pairs, numbers, 1 + self.symmetric, table, task.device).offer(
                self.aim
            )
            task.tick(len(some) / max(1, task.tile.work))
        return [(i, j) for i, j in positions if not is_far[i][j]]

    def _groups(self, tile: Tile) -> dict[tuple[Shape, bool], list[Shape]]:
        """The tile's blocks by shape, and by whether they are their own mirror images."""
        groups = defaultdict(list)
        for i, j in self.sample[as_slice(tile.rows)] or product(tile.rows, tile.cols):
            if i <= j or tile.symmetry != "diagonal":
                groups[self.grid.block_shape(i, j), self.symmetric and i == j].append((i, j))
        return groups


def _generated(window: Window, spans: list[Span], like: Array, device: Device) -> Resident:
    stack = device.spare(like)
    for position, span in enumerate(spans):
        generate_into(window[span], stack[position], device)
    return stack


class _BlockReader:
    def __init__(self, window: Window, tile: Span | None) -> None:
        self.window, self.tile = window, tile and load(window[tile])
        self.top: int = tile[0].start if tile else 0
        self.left: int = tile[1].start if tile else 0
        self.workspace = allocate(0 if tile else window.base.profile.workspace)

    def fill(self, stack: Array, spans: list[Span]) -> None:
        for out, (rows, cols) in zip(stack, spans, strict=True):
            if self.tile is not None:
                corner = self.tile[rows.start - self.top :, cols.start - self.left :]
                copy_into(out, corner[: out.shape[0], : out.shape[1]])
            elif self.window.transposed:
                copy_into(out, load(self.window[rows, cols]))
            else:
                read(self.window[rows, cols], out.dtype, as_bytes(out), self.workspace)
