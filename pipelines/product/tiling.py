"""Choose the tiles, panels, threads and split of one product. Arithmetic only: no I/O.

With tiles of tm × tn, A is read ⌈n / tn⌉ times and B ⌈m / tm⌉ times. Chunk grids, ragged edges and
the number of workers bend that rule, so every sensible combination is priced and the cheapest
that fits is taken. Candidates lie along three array axes: tile, depth and strip.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import product
from typing import ClassVar

import numpy as np

from tilerank.buffers import Array
from tilerank.cluster.budget import Resources
from tilerank.pipelines.engine import costs, rates
from tilerank.pipelines.engine.costs import Candidates, Numbers
from tilerank.pipelines.engine.stage import Operand, Schedule, Stage, Target, Tiling
from tilerank.pipelines.product.arithmetic import Arithmetic, carried_dtype
from tilerank.pipelines.product.kernel import Multiply
from tilerank.pipelines.product.metric import Metric, passes
from tilerank.pipelines.product.panels import Panels
from tilerank.storage.commit import checkpoints
from tilerank.storage.core.grid import cut
from tilerank.storage.core.view import Window
from tilerank.units import ceil_div, format_shape, round_up

_SHORT_TASK = 15.0
"""No disk space is set aside for checkpoints of tasks that take fewer nominal seconds than this."""
_SHORTEST_PART = 2048
_SMALLEST_TILE = 32
_WORTH_SMALL = 128
_LONGEST_SIDE = 2**22


def plan_product(
    kind: type[GemmTiler],
    metric: Metric | None,
    left: Window,
    right: Window,
    target: Target,
    resources: Resources,
) -> Stage:
    """Plan the cheapest stage for a product.

    If it has several outputs, their sum is the product.
    """
    triangle = left == right.T and left.shape[0] > 1 and target.can_mirror
    found: list[Stage] = []
    lengths = _part_lengths(left, right, resources)[: 1 if metric else None]
    is_plain = target.dtype.kind in "fc" and not (metric or resources.gpu)
    for length, strassen in product(lengths, range(3 if resources.strassen and is_plain else 1)):
        split = length < left.shape[1]
        partial = Target(carried_dtype([left.dtype, right.dtype], target.dtype))
        with suppress(costs.NoRoomError):
            made = partial if split else target
            tiler = kind(left, right, made, resources, length, triangle, metric, strassen)
            found.append(tiler.stage(costs.choose(resources, tiler.schedules(), tiler.priced)))
    if not found:
        raise costs.NoRoomError
    return min(found, key=lambda stage: stage.cost.seconds)


def _part_lengths(left: Window, right: Window, resources: Resources) -> list[int]:
    """Lengths to cut the inner dimension into. Only a result smaller than its operands is split."""
    (m, inner), n = left.shape, right.shape[1]
    lengths = {max(1, inner)}
    slots = resources.workers * (1 if resources.gpu else resources.cores)
    grain = max(g if g < inner // 4 else 1 for g in (*_inner_grains(left, right), 1))
    for parts in (slots // 16, slots // 4, slots // 2, slots, 4 * slots, 16 * slots):
        length = round_up(ceil_div(inner, max(1, parts)), grain)
        if m * n and max(_SHORTEST_PART, 2 * min(m, n)) <= length < inner:
            lengths.add(length)
    return sorted(lengths, reverse=True)


def _inner_grains(left: Window, right: Window) -> tuple[int, int]:
    return left.orient(left.base.profile.grain)[1], right.orient(right.base.profile.grain)[0]


@dataclass
class GemmTiler(ABC):
    """The candidates, and what each reads. A subclass prices them for its processor."""

    left: Window
    right: Window
    target: Target
    resources: Resources
    length: int
    """The length of each part into which the inner dimension is split."""
    triangle: bool
    metric: Metric | None
    strassen: int
    """The number of levels of Strassen's method."""

    depths: ClassVar[tuple[int, ...]]
    has_small_integers: ClassVar[bool] = False
    rows: Array = field(init=False)
    cols: Array = field(init=False)
    run: Array | None = field(default=None, init=False)
    """The candidates for `Panels.run`, or None if operands are read in whole panels."""

    def __post_init__(self) -> None:
        left, right = self.left, self.right
        gpu = bool(self.resources.gpu) and not self.metric  # Prepared rows need all their bits.
        self.shape = m, n = left.shape[0], right.shape[1]
        self.inner = left.shape[1]
        self.parts = max(1, ceil_div(self.inner, self.length))
        self.stage_seconds = (self.parts > 1) * rates.STAGE_SECONDS
        self.arithmetic = Arithmetic.of(
            left.dtype, right.dtype, self.target.dtype, self.length, gpu
        )
        is_bytes = left.dtype.itemsize == right.dtype.itemsize == 1
        if self.has_small_integers and is_bytes and self.target.dtype.kind in "iu":
            is_small = min(m, n) >= _WORTH_SMALL and not self.arithmetic.guarded
            self.arithmetic = replace(self.arithmetic, is_small=is_small)
        tiles = Candidates.of(self.shape, self.target, _SMALLEST_TILE, self.triangle)
        self.tiles = tiles = tiles.where(self._accumulator_fits(tiles))
        self.height = np.minimum(tiles.rows, max(m, 1))
        self.width = np.minimum(tiles.cols, max(n, 1))
        self.depth = self._sides(self.length, self.depths, _inner_grains(left, right))[:, None]
        self._choose_panels()

        down, along = tiles.grid(self.shape)
        self.diagonal = down * self.parts if self.triangle else 0
        self.full = self.parts * (down * (down - 1) / 2 if self.triangle else down * along)
        self.tasks = np.maximum(1, self.full + self.diagonal)
        self.files = tiles.files(self.shape) * self.parts
        self.profiles = profiles = left.base.profile, right.base.profile
        self.reader = max(p.workspace for p in profiles) + max(p.overhead for p in profiles)
        self.retained = max(p.retained for p in profiles)
        self.read, self.read_seconds = self._reading(down, along)
        self.flops = self.arithmetic.flops * m * n * self.inner
        if self.triangle:
            self.flops = self.arithmetic.flops * m * (m + 1) // 2 * self.inner

    def _sides(self, longest: int, wishes: tuple[int, ...], grains: tuple[int, int]) -> Array:
        """List candidate sides of a panel: the `wishes`, those rounded up to whole chunks, and half
        of any long chunk."""
        sides = {round_up(wish, grain) for wish in wishes for grain in (1, *grains)}
        sides |= {ceil_div(grain, 2) for grain in grains if grain > 2048}
        return np.array(sorted({min(side, longest, _LONGEST_SIDE) for side in sides | {longest}}))

    def _area(self, tiles: Candidates) -> Numbers:
        rows, cols = np.minimum(tiles.rows, self.shape[0]), np.minimum(tiles.cols, self.shape[1])
        return rows * cols.astype(float)

    @property
    def _run(self) -> Array:
        return self.depth if self.run is None else self.run

    @property
    def _depths(self) -> tuple[Array, Array]:
        """The depths of the left panel and of the right one."""
        is_tall = self.shape[0] >= self.shape[1]
        return (self._run, self.depth) if is_tall else (self.depth, self._run)

    def _reading(self, down: Array, along: Array) -> tuple[Numbers, Numbers]:
        tiles, (left, right) = self.tiles, self._depths
        a = costs.read_cost(self.left, (tiles.rows, self.rows), (self.length, left))
        b = costs.read_cost(self.right, (self.length, right), (tiles.cols, self.cols))
        a = a[0], a[1] * (self.metric is not None or not self._is_free(self.left))
        b = b[0], b[1] * (self.metric is not None or not self._is_free(self.right))
        if self.triangle:  # A tile on the diagonal reads only B.
            along, down = (down - 1) / 2, (down + 1) / 2
        times = passes(self.metric, self.inner, self.depth)
        return times * (a[0] * along + b[0] * down), times * (a[1] * along + b[1] * down)

    def _is_free(self, side: Window) -> bool:
        """Whether its panels take no time to read."""
        return False

    def _metric_memory(self, movers: int) -> Numbers:
        """What a task holds for the metric."""
        lines, work = self.height + self.width, self.arithmetic.work
        return self.metric.memory(lines, self.inner, work, movers) if self.metric else 0

    @property
    def _checkpoint_bytes(self) -> Numbers:
        return self._area(self.tiles) * self.arithmetic.work.itemsize * 1.75**self.strassen

    def _at_risk(self, longest: Numbers, movers: int) -> Numbers:
        """Return the seconds of work that an interruption may lose.

        Checkpoints come between slabs, and seldom if they are large. Products in limbs have none.
        """
        if self.target.kind != "zarr" or self.arithmetic.guarded:
            return longest * (self.target.kind == "zarr")
        rate = rates.WRITE_SECONDS + self.resources.networked * rates.NETWORK_SECONDS / movers
        spacing = self._checkpoint_bytes * rate * checkpoints.SPACING
        return np.maximum(longest * self.depth / self.length, np.minimum(longest, spacing))

    @abstractmethod
    def schedules(self) -> list[Schedule]: ...

    @abstractmethod
    def priced(self, schedule: Schedule) -> costs.Price: ...

    @abstractmethod
    def stage(self, best: costs.Choice) -> Stage: ...

    @abstractmethod
    def _accumulator_fits(self, tiles: Candidates) -> Numbers:
        """Whether a tile's accumulator alone would fit."""

    @abstractmethod
    def _choose_panels(self) -> None:
        """Set `rows` and `cols`, the sides of a step."""

    def _stage(
        self, best: costs.Choice, panels: Panels, schedule: Schedule, how: str, team: int = 1
    ) -> Stage:
        inner = tuple(cut(range(self.inner), self.length)) or (range(0),)
        tiling = Tiling(self.shape, *self.tiles.choice(best.index[0]), inner, self.triangle)
        depth = panels.run or panels.depth
        notes = [
            f"panels of ({format_shape((panels.rows, depth))}) @ "
            f"({format_shape((depth, panels.cols))}) in {self.arithmetic.shown}, {how}"
        ]
        if self.triangle:
            notes.append("the result is symmetric, so one triangle is computed and mirrored")
        if self.strassen:
            levels = ("one level", "two levels")[self.strassen - 1]
            notes.append(f"{levels} of Strassen's method" + ", off the diagonal" * self.triangle)
        elif self.resources.strassen:
            notes.append("Strassen's method does not apply here, or would not pay")
        if self.parts > 1:
            notes.append(f"the result is small, so the inner dimension is split {self.parts} ways")
        if self.arithmetic.guarded:
            notes.append("tiles whose sums might pass 2^53 take further passes to stay exact")
        operands = Operand(self.left, (True, False)), Operand(self.right, (False, True))
        kernel = Multiply(self.arithmetic, panels, self.metric, self.strassen, team)
        name = self.metric.name if self.metric else "multiply"
        cost, running = best.cost, min(len(tiling), schedule.tasks * self.resources.workers)
        if panels.depth < self.length and cost.seconds * running > len(tiling) * _SHORT_TASK:
            cost = replace(cost, checkpoints=2 * running * best.of(self._checkpoint_bytes))
        return Stage(name, kernel, operands, self.target, tiling, schedule, cost, name, notes)
