"""Price the tiles of a product with a sparse operand. Arithmetic only: no I/O.

A cut across the rows of a sparse matrix costs nothing. A cut along them costs a whole pass.
"""

from dataclasses import dataclass, replace
from math import prod

import numpy as np

from tilerank.buffers import Array
from tilerank.pipelines.engine import costs, rates
from tilerank.pipelines.engine.costs import Candidates, Numbers
from tilerank.pipelines.engine.stage import Schedule, Stage
from tilerank.pipelines.product.arithmetic import Arithmetic
from tilerank.pipelines.product.metric import passes
from tilerank.pipelines.product.panels import Panels
from tilerank.pipelines.product.sparse_kernel import SparseMultiply, pair_memory
from tilerank.pipelines.product.tiling import GemmTiler
from tilerank.storage.core.view import Window
from tilerank.storage.sparse.mapped import sparse_part
from tilerank.storage.sparse.source import SCIPY_BYTES, likely_entries, sparse
from tilerank.units import MiB

_UNEVEN = 0.2
"""The share by which a task may take longer than planned, since entries lie unevenly."""


def terms(left: Window, right: Window) -> float:
    """The multiply-adds of one entry of the product, on average."""
    parts = filter(None, map(sparse_part, (left, right)))
    return left.shape[1] * prod(likely_entries(part) / max(1, part.size) for part in parts)


def term_seconds(left: Window, right: Window, arithmetic: Arithmetic) -> float:
    if sparse_part(left) and sparse_part(right):
        return rates.PAIR_SECONDS
    return arithmetic.work.itemsize / 2 / rates.SPARSE_FLOPS


def panel_memory(
    left: Window,
    right: Window,
    rows: Numbers,
    depth: Numbers,
    cols: Numbers,
    arithmetic: Arithmetic,
) -> Numbers:
    """What a tile's product holds, besides its accumulator and its operands' readers."""
    size = float(arithmetic.work.itemsize)
    # A quarter of the tile is multiplied again where the operands hold NaN or infinity.
    spare = (rows * size * cols) * (1.3 if _has_offset(left, right) else 0.3) + (rows + cols) * size
    if sparse_part(left) and sparse_part(right):
        return spare + pair_memory(arithmetic.work) + _has_offset(left, right) * depth * size
    return spare + depth * size * (1 + (cols if sparse_part(left) else rows))


def _has_offset(left: Window, right: Window) -> bool:
    return any(sparse_part(side) not in (None, side) for side in (left, right))


def reading(
    window: Window, lines: Numbers, slabs: tuple[Numbers, Numbers]
) -> tuple[Numbers, Numbers]:
    """Bytes and seconds to read an operand's rows once, so many at a time and in those slabs."""
    if not (part := sparse_part(window)):
        return costs.read_cost(window, (lines, lines), slabs)
    base, (height, width) = sparse(part), part.shape
    seconds = likely_entries(part) * (base.entry_seconds + rates.ENTRY_SECONDS)
    size, once = costs.read_cost(part, (lines, lines), slabs)[0], costs.read_once(part)[0]
    # Rows do not end where chunks do, so each piece begins by reading a chunk again.
    again = base.entries * base.profile.grain[0] / max(1, base.shape[0]) * base.entry_seconds
    starts = np.ceil(height / lines) * np.ceil(width / np.maximum(1, slabs[1]))
    return size, seconds * size / max(1.0, once) + starts * (again + rates.BAND_SECONDS)


@dataclass
class SparseTiler(GemmTiler):
    depths = (256, 2**11, 2**14, 2**16, 2**18, 2**20)

    def schedules(self) -> list[Schedule]:
        return costs.single_threaded(self.resources)

    def _accumulator_fits(self, tiles: Candidates) -> Numbers:
        fits = self._area(tiles) * self.arithmetic.entry_bytes < self.resources.budget
        return fits & (not self.strassen)

    def _choose_panels(self) -> None:
        self.rows, self.cols = self.height, self.width

    def _reading(self, down: Array, along: Array) -> tuple[Numbers, Numbers]:
        is_pair = sparse_part(self.left) and sparse_part(self.right)
        slabs = self.length, self.length + 0 * self.depth if is_pair else self.depth
        a, b = reading(self.left, self.rows, slabs), reading(self.right.T, self.cols, slabs)
        times = passes(self.metric, self.inner, 0) * (0.5 + 0.5 / down if self.triangle else 1)
        return times * (a[0] * along + b[0] * down), times * (a[1] * along + b[1] * down)

    def priced(self, schedule: Schedule) -> costs.Price:
        left, right, tiles, resources = self.left, self.right, self.tiles, self.resources
        held = self._area(tiles) * self.arithmetic.entry_bytes + self._metric_memory(1)
        held = held + panel_memory(left, right, self.rows, self.depth, self.cols, self.arithmetic)
        held = (
            held + sum(p.memory for p in self.profiles) + tiles.write_memory(self.target, resources)
        )
        share = np.maximum(1, self.full + self.diagonal) / np.maximum(
            1, np.multiply(*tiles.grid(self.shape)) * self.parts
        )
        products = prod(self.shape) * terms(left, right) * share
        work = products * term_seconds(left, right, self.arithmetic) + self.read_seconds
        work = work + tiles.write_seconds(self.shape, self.target) * (2 * self.parts - 1)
        work = work + resources.networked * self.read * rates.NETWORK_SECONDS
        longest = work * self._area(tiles) / max(1, prod(self.shape) * self.parts) / share
        rounds = np.ceil(self.tasks / (schedule.tasks * resources.workers))
        time = costs.duration(longest, longest, self.read / resources.workers, held, rounds)
        time = (time + _UNEVEN * longest) * tiles.handicap + self.stage_seconds
        return costs.Price(
            *(self.tasks, self.files, held, time, self.read, 0, self.retained + MiB),
            flops=np.maximum(1, self.arithmetic.flops * products),
            shared=SCIPY_BYTES,
            at_risk=longest * (self.target.kind == "zarr"),
        )

    def stage(self, best: costs.Choice) -> Stage:
        panels = Panels(best.of(self.rows), best.of(self.depth), best.of(self.cols), False)
        how = "over the stored entries" + ", centred implicitly" * _has_offset(
            self.left, self.right
        )
        stage = self._stage(best, panels, best.schedule, how)
        kernel = SparseMultiply(self.arithmetic, panels, self.metric)
        return replace(stage, kernel=kernel, cost=best.cost, takes_entries=True)
