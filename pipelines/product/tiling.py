"""Choose the tiles, panels, threads and split of one product. Arithmetic only: no I/O.

With tiles of tm × tn, A is read ⌈n / tn⌉ times and B ⌈m / tm⌉ times. Chunk grids, ragged edges and
the number of workers bend that rule, so every sensible combination is priced and the cheapest
that fits is taken. Candidates lie along three array axes: tile, depth and strip.
"""

from dataclasses import dataclass, replace

import numpy as np

from tilerank.buffers import Array
from tilerank.cluster.budget import Resources
from tilerank.pipelines import costs
from tilerank.pipelines.costs import Candidates, Numbers
from tilerank.pipelines.product.arithmetic import Arithmetic, carried_dtype
from tilerank.pipelines.product.kernel import Multiply
from tilerank.pipelines.product.panels import Panels
from tilerank.pipelines.stage import Cost, Operand, Schedule, Stage, Target, Tiling
from tilerank.storage.grid import ceil_div, cut, round_up
from tilerank.storage.view import Window
from tilerank.units import MiB, count, format_shape

_CORE_FLOPS = 100e9
"""In single precision."""
_STEP_SECONDS = 60e-6
_STAGE_SECONDS = 15e-3
_SHORTEST_PART = 2048
_SMALLEST_TILE = 32
_LONGEST_SIDE = 2**22


def plan_product(left: Window, right: Window, target: Target, resources: Resources) -> Stage:
    """If the stage has several outputs, their sum is the product."""
    triangle = left == right.T and left.shape[0] > 1 and target.can_mirror
    found = []
    for length in _part_lengths(left, right, resources):
        split = length < left.shape[1]
        partial = Target(carried_dtype([left.dtype, right.dtype], target.dtype))
        try:
            search = _Search(left, right, partial if split else target, resources, length, triangle)
        except costs.NoRoomError:
            continue
        found += [
            stage for schedule in costs.schedules(resources) if (stage := search.best(schedule))
        ]
    if not found:
        raise costs.NoRoomError
    return min(found, key=lambda stage: stage.cost.seconds)


def _part_lengths(left: Window, right: Window, resources: Resources) -> list[int]:
    """Lengths to cut the inner dimension into. Only a result smaller than its operands is split."""
    (m, inner), n = left.shape, right.shape[1]
    lengths = {max(1, inner)}
    slots = resources.cores * resources.workers
    grain = max(g if g < inner // 4 else 1 for g in (*_inner_grains(left, right), 1))
    for parts in (slots // 16, slots // 4, slots // 2, slots, 4 * slots, 16 * slots):
        length = round_up(ceil_div(inner, max(1, parts)), grain)
        if m * n and max(_SHORTEST_PART, 2 * min(m, n)) <= length < inner:
            lengths.add(length)
    return sorted(lengths, reverse=True)


def _inner_grains(left: Window, right: Window) -> tuple[int, int]:
    return left.orient(left.base.profile.grain)[1], right.orient(right.base.profile.grain)[0]


def _lengths(longest: int, wishes: tuple[int, ...], grains: tuple[int, int]) -> Array:
    """Panel sides near the wished ones, both as they are and in whole chunks."""
    sides = {round_up(wish, grain) for wish in wishes for grain in (1, *grains)}
    return np.array(sorted({min(side, longest, _LONGEST_SIDE) for side in sides | {longest}}))


@dataclass
class _Search:
    left: Window
    right: Window
    target: Target
    resources: Resources
    length: int
    """Of a part of the inner dimension."""
    triangle: bool

    def __post_init__(self) -> None:
        left, right = self.left, self.right
        self.shape = m, n = left.shape[0], right.shape[1]
        self.inner = left.shape[1]
        self.parts = max(1, ceil_div(self.inner, self.length))
        self.arithmetic = Arithmetic.of(left.dtype, right.dtype, self.target.dtype, self.length)
        tiles = Candidates.of(self.shape, self.target, _SMALLEST_TILE, self.triangle)
        self.tiles = tiles = tiles.where(self._accumulator(tiles) < self.resources.budget)

        wishes = (32, 128, 256, 512, 1024, 2048, 8192, 2**15, 2**17, 2**19)
        self.depth = _lengths(self.length, wishes, _inner_grains(left, right))[:, None]
        across = left.orient(left.base.profile.grain)[0], right.orient(right.base.profile.grain)[1]
        strip = _lengths(max(m, n, 1), (8, 64, 256, 1024, 2048, 4096, 2**15, 2**18), across)
        height, width = np.minimum(tiles.rows, max(m, 1)), np.minimum(tiles.cols, max(n, 1))
        # The longer side of the tile streams in strips; the panel of the shorter one is held.
        self.rows = np.where(height >= width, np.minimum(strip, height), height)
        self.cols = np.where(height >= width, width, np.minimum(strip, width))

        down, along = tiles.grid(self.shape)
        self.diagonal = down * self.parts if self.triangle else 0
        self.full = self.parts * (down * (down - 1) / 2 if self.triangle else down * along)
        self.largest = height * width.astype(float) / max(1, m * n * self.parts)
        self.read, self.read_seconds = self._reading(down, along)
        self.flops = self.arithmetic.flops * m * n * self.inner
        if self.triangle:
            self.flops = self.arithmetic.flops * m * (m + 1) // 2 * self.inner
        self.blas_seconds, self.other_seconds = self._computing()

    def _accumulator(self, tiles: Candidates) -> Numbers:
        area = np.minimum(tiles.rows, self.shape[0]) * np.minimum(tiles.cols, self.shape[1])
        return area * float(self.arithmetic.entry_bytes)

    def _reading(self, down: Array, along: Array) -> tuple[Numbers, Numbers]:
        slabs, tiles = (self.length, self.depth), self.tiles
        a = costs.read_cost(self.left, (tiles.rows, self.rows), slabs)
        b = costs.read_cost(self.right, slabs, (tiles.cols, self.cols))
        if self.triangle:  # A tile on the diagonal reads only B.
            along, down = (down - 1) / 2, (down + 1) / 2
        return a[0] * along + b[0] * down, a[1] * along + b[1] * down

    def _computing(self) -> tuple[Numbers, Numbers]:
        """Seconds of one core in BLAS, and seconds on everything but that and reading."""
        precision = np.finfo(self.arithmetic.work).bits / 32
        # Each call packs both panels and passes over the accumulator, except for a vector.
        # Past a certain size BLAS cuts the call up itself, and nothing more is gained.
        packing = 32 / np.minimum(self.rows, 4096) + 48 / np.minimum(self.cols, 4096)
        packing = np.where(np.minimum(self.rows, self.cols) > 1, packing, 4)
        passes = 24 / np.minimum(self.depth, 1024)
        blas = self.flops * precision / _CORE_FLOPS * (1 + packing + passes)
        volume = self.rows * self.cols.astype(float) * self.depth
        other = self.flops / self.arithmetic.flops / volume * _STEP_SECONDS
        # Partial products are written, read and added.
        writing = self.tiles.write_seconds(self.shape, self.target)
        return blas, other + writing * (1 if self.parts == 1 else 2 * self.parts + 1)

    def best(self, schedule: Schedule) -> Stage | None:
        tiles, resources, itemsize = self.tiles, self.resources, self.arithmetic.work.itemsize
        # Next to a vector there is no arithmetic to hide reads behind, and data is best used
        # while it is still in the cache of the core that read it.
        read_ahead = min(self.shape) > 8 or schedule.threads > 1
        depth = self.depth * float(itemsize)
        panels = (1 + read_ahead) * depth * (self.rows + self.cols)
        packed = self._blas_buffers(schedule.threads)
        profiles = self.left.base.profile, self.right.base.profile
        reading = max(p.workspace for p in profiles) + max(p.overhead for p in profiles)
        held = (
            self._accumulator(tiles) + panels + reading + tiles.write_memory(self.target, resources)
        )
        tasks = np.maximum(1, self.full + self.diagonal)
        at_once = np.minimum(schedule.tasks, tasks)
        files = tiles.files(self.shape) * self.parts
        memory = at_once * (held + packed) + costs.bookkeeping(tasks, files, resources)

        slots = schedule.tasks * resources.workers
        speed = 1 + 0.9 * (schedule.threads - 1)
        uncached = 1 + 0.3 * (panels > 6 * MiB)
        work = self.blas_seconds / speed + self.read_seconds * uncached + self.other_seconds
        # Tiles on the diagonal are half the work, and fill the gaps that the others leave.
        halves = np.maximum(1, 2 * self.full + self.diagonal)
        rounds = np.maximum(np.ceil(self.full / slots), np.ceil(halves / slots) / 2)
        longest = work * self.largest * np.where(self.triangle & (self.full > 0), 2, 1)
        read = self.read / resources.workers
        price = costs.duration(2 * work / halves, longest, read, held, rounds) * tiles.handicap
        price = price + (self.parts > 1) * _STAGE_SECONDS
        index = costs.cheapest(price, memory <= resources.budget)
        if index is None:
            return None

        def chosen(values: Numbers) -> float:
            return float(np.broadcast_to(values, price.shape)[index])

        cost = Cost(
            int(chosen(memory)),
            int(chosen(self.read)),
            chosen(price),
            self.flops,
            retained=int(chosen(at_once * (packed + max(p.retained for p in profiles)))),
        )
        rows, slab, cols = (int(chosen(side)) for side in (self.rows, self.depth, self.cols))
        schedule = replace(schedule, tasks=int(chosen(at_once)))
        return self._stage(index[0], Panels(rows, slab, cols, read_ahead), schedule, cost)

    def _blas_buffers(self, threads: int) -> Numbers:
        """OpenBLAS packs up to 448 of depth: all rows once, and a block of columns per thread."""
        depth = np.minimum(self.depth, 448) * float(self.arithmetic.work.itemsize)
        rows = self.cols if self.triangle else self.rows
        return np.minimum(depth * rows, threads * 32 * MiB) + threads * (
            np.minimum(depth * self.cols, 2 * MiB) + MiB / 4
        )

    def _stage(self, index: int, panels: Panels, schedule: Schedule, cost: Cost) -> Stage:
        inner = tuple(cut(range(self.inner), self.length)) or (range(0),)
        tiling = Tiling(self.shape, *self.tiles.choice(index), inner, self.triangle)
        notes = [
            f"steps of ({format_shape((panels.rows, panels.depth))}) @ "
            f"({format_shape((panels.depth, panels.cols))}) in {self.arithmetic.work}, "
            f"{count(schedule.threads, 'BLAS thread')} a task"
            + (", reading ahead" if panels.read_ahead else "")
        ]
        if self.triangle:
            notes.append("the result is symmetric, so one triangle is computed and mirrored")
        if self.parts > 1:
            notes.append(f"the result is small, so the inner dimension is split {self.parts} ways")
        if self.arithmetic.guarded:
            notes.append("tiles whose sums might pass 2^53 take further passes to stay exact")
        operands = Operand(self.left, (True, False)), Operand(self.right, (False, True))
        kernel = Multiply(self.arithmetic, panels)
        return Stage(
            "multiply", kernel, operands, self.target, tiling, schedule, cost, tuple(notes)
        )
