"""A matrix of any size, reduced under the memory limit to a grid of cells that can be drawn."""

from bisect import bisect
from dataclasses import dataclass
from math import prod

import numpy as np

from tilerank.buffers import Array, Shape, pieces
from tilerank.pipelines.engine.copying import Copy, plan_elementwise
from tilerank.pipelines.engine.costs import NoRoomError
from tilerank.pipelines.engine.expression import Expression
from tilerank.pipelines.engine.job import JobContext
from tilerank.pipelines.engine.options import Options
from tilerank.pipelines.engine.planner import Planner
from tilerank.pipelines.engine.stage import Stage, Target, Task, Tile
from tilerank.storage.commit.parts import Part
from tilerank.storage.core.arrays import array_window
from tilerank.storage.core.grid import as_slice, grid_shape
from tilerank.storage.core.view import load
from tilerank.storage.stores.bllr.grid import BlockGrid
from tilerank.units import MiB

_SIDE = 512
_PIECE = 2**17
_DRAWING = 64 * MiB
"""For the cells, and for matplotlib to render them."""


@dataclass(frozen=True)
class Cells:
    values: Array
    """Of a cell's finite entries, or NaN if it has none."""
    grid: BlockGrid
    not_finite: int


def box_aspect(shape: Shape) -> float:
    """Height over width of a matrix's picture."""
    return min(max(shape[0] / shape[1], 0.4), 2.5)


def cell_grid(shape: Shape) -> BlockGrid:
    """Cells of nearly one size, and few enough that each can have a pixel."""
    aspect = box_aspect(shape)
    most = round(_SIDE * min(1, aspect)), round(_SIDE / max(1, aspect))
    return BlockGrid.even(shape, grid_shape(shape, grid_shape(shape, most)))


@dataclass(frozen=True)
class _Reduce:
    """Its summary has two planes for the cells that the tile touches: values, and counts."""

    grid: BlockGrid
    is_max: bool

    @property
    def divisor(self) -> float:
        """Of the values, so that a sum of large ones stays finite."""
        return 1.0 if self.is_max else 2.0 ** prod(self.grid.block).bit_length()

    def span(self, tile: Tile) -> tuple[slice, slice]:
        rows, cols = (
            slice(bisect(edges, span[0]) - 1, bisect(edges, span[-1]))
            for span, edges in ((tile.rows, self.grid.row_edges), (tile.cols, self.grid.col_edges))
        )
        return rows, cols

    def add(self, planes: Array, more: Array) -> None:
        (np.maximum if self.is_max else np.add)(planes[0], more[0], out=planes[0])
        planes[1] += more[1]

    def __call__(self, task: Task) -> Part:
        (window,), tile = task.operands, task.tile
        values, (rows, cols) = (
            load(window[as_slice(tile.rows), as_slice(tile.cols)]),
            self.span(tile),
        )
        planes = np.zeros((2, rows.stop - rows.start, cols.stop - cols.start))
        for i, j in pieces(values.shape, _PIECE):
            down, across = self.span(piece := Tile(tile.rows[i], tile.cols[j]))
            place = planes[:, down.start - rows.start :, across.start - cols.start :]
            found = self._reduced(values[i, j], piece)
            self.add(place[:, : found.shape[1], : found.shape[2]], found)
            task.tick(piece.work / tile.work)
        return Part(planes.tobytes())

    def _reduced(self, values: Array, piece: Tile) -> Array:
        values = values.astype(np.result_type(values, np.float64))
        values = np.abs(values) if self.is_max or values.dtype.kind == "c" else values
        rows, cols = self.span(piece)
        down = np.maximum(0, np.array(self.grid.row_edges[rows]) - piece.rows.start)
        across = np.maximum(0, np.array(self.grid.col_edges[cols]) - piece.cols.start)
        if (finite := np.isfinite(values)).all():
            counts = np.outer(
                np.diff(down, append=len(values)), np.diff(across, append=len(values.T))
            )
        else:
            counts = np.add.reduceat(np.add.reduceat(finite, across, 1, np.intp), down, 0)
            values[~finite] = 0
        values /= self.divisor
        combine = (np.maximum if self.is_max else np.add).reduceat
        return np.stack([combine(combine(values, across, 1), down, 0), counts])


def reduced(expression: Expression, is_max: bool, options: Options, growth: float = 1) -> Cells:
    """To the mean of each cell, or its largest magnitude. Complex numbers count by magnitude.

    There must then be room to draw a picture of `growth` times the usual number of pixels.
    """
    if expression.transposed:
        found = reduced(expression.T, is_max, options, growth)
        grid = BlockGrid(found.grid.col_edges, found.grid.row_edges)
        return Cells(found.values.T, grid, found.not_finite)
    kernel, job = _Reduce(cell_grid(expression.shape), is_max), JobContext(options, expression)

    def attempt(planner: Planner) -> Stage:
        window, planner.held = planner.readable(expression), 16 * MiB
        if planner.free(on_driver=True).budget < _DRAWING * growth - planner.held:
            raise NoRoomError
        target, entry = Target(window.dtype, "memory"), window.dtype.itemsize
        like = plan_elementwise(
            "", Copy(window.dtype), [window], entry, target, planner.free(), more=12 * MiB
        )
        return Stage.of_parts(
            "reduce", kernel, window, like.tiling, like.tile, like.schedule, like.cost, kernel
        )

    stage = job.plan(attempt)
    planes = np.zeros((2, *kernel.grid.counts))
    with job.temporary():
        for tile, summary in zip(stage.tiling, job.summarise(stage), strict=True):
            place = planes[:, *kernel.span(tile)]
            kernel.add(place, np.frombuffer(summary).reshape(place.shape))
    counts = np.where(planes[1] > 0, planes[1], np.nan)
    largest = np.finfo(np.float64).max / kernel.divisor  # Rounding may carry a mean past it.
    values = np.clip(planes[0] / (counts / counts if is_max else counts), -largest, largest)
    return Cells(values * kernel.divisor, kernel.grid, expression.size - int(planes[1].sum()))


def check_room_to_draw(held: int, options: Options, growth: float) -> None:
    """For a picture that reads no matrix, but is made from `held` bytes of figures."""

    def attempt(planner: Planner) -> Planner:
        if planner.free(on_driver=True).budget < _DRAWING * growth + held:
            raise NoRoomError
        return planner

    JobContext(options, array_window(np.zeros(1))).plan(attempt)
