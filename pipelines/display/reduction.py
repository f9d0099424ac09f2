"""A matrix of any size, reduced under the memory limit to a grid of cells that can be drawn."""

from dataclasses import dataclass

import numpy as np

from tilerank.buffers import Array, Shape, pieces
from tilerank.cluster.device import Device
from tilerank.cluster.executor import Tick
from tilerank.pipelines.copying import Copy, plan_elementwise
from tilerank.pipelines.costs import NoRoomError
from tilerank.pipelines.expression import Expression, Product
from tilerank.pipelines.fitting import fit
from tilerank.pipelines.options import Options
from tilerank.pipelines.planner import Planner
from tilerank.pipelines.stage import PartStage, Target, Tile
from tilerank.pipelines.work import Work
from tilerank.storage.grid import as_slice, grid_shape
from tilerank.storage.parts import Part
from tilerank.storage.view import Window, load
from tilerank.units import MiB, ceil_div

_SIDE = 512
_PIECE = 2**17
_DRAWING = 64 * MiB
"""For the cells, and for matplotlib to render them."""


@dataclass(frozen=True)
class Cells:
    values: Array
    """Of a cell's finite entries, or NaN if it has none."""
    cell: Shape
    not_finite: int


@dataclass(frozen=True)
class _Reduce:
    """Its summary has two planes for the cells that the tile touches: values, and counts."""

    cell: Shape
    is_max: bool

    def span(self, tile: Tile) -> tuple[slice, slice]:
        rows, cols = (
            slice(span[0] // side, span[-1] // side + 1)
            for span, side in zip((tile.rows, tile.cols), self.cell, strict=True)
        )
        return rows, cols

    def add(self, planes: Array, more: Array) -> None:
        (np.maximum if self.is_max else np.add)(planes[0], more[0], out=planes[0])
        planes[1] += more[1]

    def __call__(self, window: Window, tile: Tile, device: Device, tick: Tick) -> Part:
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
            tick(piece.work / tile.work)
        return Part(planes.tobytes())

    def _reduced(self, values: Array, piece: Tile) -> Array:
        values = np.abs(values) if values.dtype.kind == "c" else values.astype(np.float64)
        down, across = (
            np.maximum(0, np.arange(-(span.start % side), len(span), side))
            for span, side in zip((piece.rows, piece.cols), self.cell, strict=True)
        )
        if (finite := np.isfinite(values)).all():
            counts = np.outer(
                np.diff(down, append=len(values)), np.diff(across, append=len(values.T))
            )
        else:
            counts = np.add.reduceat(np.add.reduceat(finite, across, 1, np.intp), down, 0)
            values[~finite] = 0
        # Dividing first keeps a sum of large values finite.
        values = np.abs(values) if self.is_max else values / (self.cell[0] * self.cell[1])
        combine = (np.maximum if self.is_max else np.add).reduceat
        return np.stack([combine(combine(values, across, 1), down, 0), counts])


def reduced(expression: Expression, is_max: bool, options: Options) -> Cells:
    """To the mean of each cell, or its largest magnitude. Complex numbers count by magnitude."""
    if expression.transposed:
        found = reduced(expression.T, is_max, options)
        return Cells(found.values.T, (found.cell[1], found.cell[0]), found.not_finite)
    height, width = (ceil_div(length, _SIDE) for length in expression.shape)
    kernel, work = _Reduce((height, width), is_max), Work(options, expression)

    def attempt(planner: Planner) -> tuple[Planner, PartStage]:
        window, planner.held = planner.readable(expression), 16 * MiB
        if planner.free(on_driver=True).budget < _DRAWING - planner.held:
            raise NoRoomError
        target, entry = Target(window.dtype, "memory"), window.dtype.itemsize
        like = plan_elementwise(
            "", Copy(window.dtype), [window], entry, target, planner.free(), more=12 * MiB
        )
        return planner, PartStage(
            "reduce", kernel, window, like.tiling, like.tile, like.schedule, like.cost
        )

    planner, stage = fit(
        attempt, expression, *work.resources(None, isinstance(expression.base, Product))
    )
    planes = np.zeros((2, *grid_shape(expression.shape, kernel.cell)))
    with work.temporary():
        work.store_all(planner.stages)
        for tile, summary in zip(stage.tiling, work.runner.summarise(stage), strict=True):
            place = planes[:, *kernel.span(tile)]
            kernel.add(place, np.frombuffer(summary).reshape(place.shape))
    counts = np.where(planes[1] > 0, planes[1], np.nan)
    values = planes[0] * (counts / counts if is_max else height * width / counts)
    return Cells(values, kernel.cell, expression.size - int(planes[1].sum()))
