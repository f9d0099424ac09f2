"""Choose the blocks and tiles of a scan. Arithmetic only: no I/O.

A block is one call of the product's kernel, so its size decides what is read. A tile is the blocks
of one task, and decides the balance of the load and how much is left to merge.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from heapq import heapreplace
from itertools import islice
from math import isqrt, log2
from typing import Any, TypeVar

from tilerank.buffers import DType, Shape
from tilerank.caching import cached_property
from tilerank.cluster.blas import PACKED_DEPTH
from tilerank.cluster.budget import Resources
from tilerank.pipelines.engine import costs, rates
from tilerank.pipelines.engine.stage import Kernel, Schedule, Stage, Tile, Tiling
from tilerank.pipelines.product.metric import passes
from tilerank.pipelines.product.panels import Panels
from tilerank.pipelines.product.source import ProductSource
from tilerank.pipelines.product.sparse_tiling import reading
from tilerank.pipelines.similarity import distances
from tilerank.pipelines.similarity.best import room_for, selecting_memory
from tilerank.pipelines.similarity.gpu_best import SORTING_BYTES, sorted_at_once
from tilerank.pipelines.similarity.metrics import METRICS
from tilerank.pipelines.similarity.scan import KeepBest, KeepPairs, Scan
from tilerank.storage.core.grid import cut
from tilerank.storage.core.view import View, Window
from tilerank.storage.sparse.mapped import sparse_part
from tilerank.storage.sparse.source import SCIPY_BYTES
from tilerank.units import GiB, KiB, MiB, ceil_div, count, format_shape, round_up

_MOST_TILES = 4096
"""The most tiles in a stage, unless memory allows no larger ones."""

_GPU_SIDES = (16384, 8192)
_SIDES = (4096, 2048, 1024, 256, 32, 4, 1)
_CAPACITIES = (2**21, 2**18, 2**15)
_NARROWEST = 256
"""The least width of a block or a panel.

Only a large k needs smaller blocks, and those have fewer rows instead.
"""
_PIECE = 2**20
_PANEL = 2**22
_BRIEF = 0.05
"""Nominal seconds, below which looking for a better plan costs more than it could save."""

Option = TypeVar("Option")
Strip = tuple[Tile, ...]
"""Tiles of the same rows, from left to right."""


@dataclass(frozen=True)
class ScanTiler:
    """One way to pass over the scores, and what that takes."""

    source: ProductSource
    resources: Resources
    scan: Scan
    at_once: int

    @staticmethod
    def of(
        source: ProductSource, resources: Resources, triangle: bool, side: int
    ) -> list["ScanTiler"]:
        """List tilers whose blocks have about `side` rows, for each number of tasks at once."""
        inner = source.left.shape[1]
        resources = replace(resources, gpu=None) if source.has_entries else resources
        rows = _side(source.left, side)
        panel = _PANEL * (16 if resources.gpu else 1)
        depth = min(inner, max(_NARROWEST, min(panel // side, side * side // rows)))
        cols = _side(
            source.right.T, max(side, min(side * side // rows, panel // depth), _NARROWEST)
        )
        piece = min(_PIECE, max(rows * cols, rows * rows, max(rows, cols) * depth))
        product = replace(source.kernel, panels=Panels(rows, depth, cols, False, piece))
        if not resources.gpu:
            among = [each.tasks for each in costs.single_threaded(resources)]
            return [ScanTiler(source, resources, Scan(product, triangle), tasks) for tasks in among]
        # While one task reads, the other computes.
        whole = source.right.size * product.arithmetic.work.itemsize * (depth == inner)
        return [
            ScanTiler(source, resources, Scan(product, triangle, room), tasks)
            for tasks in {1, min(2, resources.cores)}
            for room in {
                0,
                min(whole, resources.gpu.limit // 2 // tasks) * (source.shape[0] > rows),
            }
        ]

    @property
    def shape(self) -> Shape:
        return self.scan.product.panels.rows, self.scan.product.panels.cols

    @property
    def slots(self) -> int:
        return self.at_once * self.resources.workers

    @property
    def most_scores(self) -> int:
        """The most scores in a task that is short enough to repeat after an interruption."""
        return max(1, int(costs.LONGEST_TASK / 2 / self._score_seconds))

    @property
    def _score_seconds(self) -> float:
        row = self.source.terms * self.scan.product.arithmetic.work.itemsize
        if self.resources.gpu:
            return rates.GPU_SCORE_SECONDS + row / 2 / rates.GPU_FLOPS
        return rates.SCORE_SECONDS + row / 2 / rates.CORE_FLOPS

    def stage(
        self, kernel: Kernel, tiles: Tiling | tuple[Tile, ...], held: int, more: float, k: int = 0
    ) -> Stage | None:
        """Return the stage for these tiles, or None if it does not fit.

        `held` is the bytes that each task needs besides the scan, and `more` is the further seconds
        of all tasks. A GPU holds `k` candidates for each row.
        """
        source, resources, (rows, cols) = self.source, self.resources, self.shape
        product, inner = self.scan.product, source.left.shape[1]
        panels, itemsize = product.panels, product.arithmetic.work.itemsize
        lines = rows + cols
        arrays = rows * max(rows * self.scan.triangle, cols) * itemsize
        arrays += source.panel_memory(rows, panels.depth, cols)
        packed = min(panels.depth, PACKED_DEPTH) * lines * itemsize + 3 * MiB
        profiles = source.left.base.profile, source.right.base.profile
        held += max(p.memory for p in profiles) + costs.request_memory(resources) + 2 * MiB
        held += source.has_entries * (min(p.memory for p in profiles) + SCIPY_BYTES)
        held += 2 * panels.piece * itemsize if resources.gpu else arrays
        held += packed + product.memory(lines, inner, 1)
        first = next(iter(tiles), Tile(range(0), range(0)))
        tile, block = (len(first.rows), len(first.cols)), rows * max(rows, cols)
        # Beside the scores: a rounded copy, one in groups, and a metric's temporaries.
        on_card = arrays + 2 * block * itemsize + 24 * min(block, _PIECE) + 64 * lines + 16 * KiB
        on_card += source.panel_memory(rows, panels.depth, cols) + self.scan.room
        on_card += SORTING_BYTES * sorted_at_once(block, max(rows, cols), k)
        on_card += 32 * k * (tile[0] + tile[1] * self.scan.triangle)
        on_card += 24 * min(block, _CAPACITIES[0]) * (not k)
        if resources.gpu and product.metric == METRICS["euclidean"]:
            held += min(distances.GPU_MEMORY, 64 * block)
        if min(self.at_once, len(tiles)) * held > resources.budget:  # Not worth pricing.
            return None

        areas = [*map(self._area, islice(tiles, 16 * self.slots))]
        is_kept = tile[1] * inner * itemsize <= self.scan.room
        read, seconds = self._reading(
            max(rows, tile[0] * is_kept), max(cols, tile[1] * (panels.depth == inner))
        )
        if isinstance(tiles, Tiling):
            scores = tiles.shape[0] * (
                (tiles.shape[1] + 1) / 2 if tiles.triangle else tiles.shape[1]
            )
        else:
            scores = sum(map(self._area, tiles))
        part = scores / max(1, source.shape[0] * source.shape[1])
        seconds = seconds * part + more + scores / (rows * cols) * rates.SCAN_BLOCK_SECONDS
        seconds += scores * self._score_seconds
        each = seconds / max(1.0, scores)
        busiest = each * (_longest_share(areas, self.slots) + (scores - sum(areas)) / self.slots)
        longest = each * max(areas, default=0)
        price = costs.duration(busiest, longest, read * part, 0, 1)
        price += len(tiles) / self.slots * 2 * rates.SCAN_BLOCK_SECONDS
        retained, flops = packed + max(p.retained for p in profiles), 2 * scores * inner
        sizes = read * part, on_card, retained, flops
        needs = costs.Price(len(tiles), 0, held, price, *sizes, at_risk=longest)
        try:
            best = costs.choose(resources, [Schedule(self.at_once)], lambda _: needs)
        except costs.NoRoomError:
            return None
        rounds = bool(resources.gpu and resources.gpu.tf32 and product.arithmetic.may_round)
        cost, buffers = best.cost, 2 * best.schedule.tasks
        schedule = best.placed(resources, panels.piece * itemsize, buffers, rounds)
        notes = [f"{format_shape(self.shape)} scores at a time, in {product.arithmetic.work}"]
        notes += ["X meets itself, so each pair is computed once"] * self.scan.triangle
        window = View.of(source)
        stage = Stage.of_parts("search", kernel, window, tiles, tile, schedule, cost, kernel, notes)
        return replace(stage, takes_entries=source.has_entries)

    def _area(self, tile: Tile) -> float:
        meets = self.scan.triangle and tile.cols.start <= tile.rows.start
        return len(tile.rows) * (len(tile.cols) - meets * (len(tile.rows) - 1) / 2)

    def _reading(self, height: int, width: int) -> tuple[float, float]:
        """Return the bytes and seconds of all reads, if rows are read once for each part of this
        shape."""
        source, product = self.source, self.scan.product
        (a, b), slabs = self._reading_once
        down, along = (
            ceil_div(source.shape[0], height),
            ceil_div(source.shape[1], self.shape[1] if source.has_entries else width),
        )
        times = passes(product.metric, *slabs)
        read, seconds = (times * float(x * along + y * down) for x, y in zip(a, b, strict=True))
        return read, seconds + self.resources.networked * read * rates.NETWORK_SECONDS

    @cached_property
    def _reading_once(self) -> tuple[Any, Shape]:
        source, (rows, cols), product = self.source, self.shape, self.scan.product
        is_pair = sparse_part(source.left) and sparse_part(source.right)
        slabs = (inner := source.left.shape[1]), inner if is_pair else product.panels.depth
        return (reading(source.left, rows, slabs), reading(source.right.T, cols, slabs)), slabs


def plan_best(
    source: ProductSource, k: int, record: DType, sign: int, resources: Resources
) -> Stage:
    """Plan the scan for each row's best k.

    Computing one triangle halves the arithmetic, but leaves k candidates for each row in every
    tile, so both ways are priced.
    """
    operands = sum(side.size * side.dtype.itemsize for side in (source.left, source.right))

    def options(tiler: ScanTiler) -> Iterator[tuple[float, Stage]]:
        (m, n), triangle = source.shape, tiler.scan.triangle
        for tile in _tiles(tiler, k):
            kept, parts = min(k, tile[1]), ceil_div(n, tile[1])
            tiling = Tiling(source.shape, tile, tile, triangle=triangle)
            scratch = m * parts * kept * record.itemsize
            if parts > 1 and (scratch > max(GiB, operands) or len(tiling) > 16 * _MOST_TILES):
                continue
            rows = min(m, tile[0]) * (2 if triangle and parts > 1 else 1)
            held = rows * ((room_for(kept) + kept) * record.itemsize + 16)
            held += selecting_memory(kept, tiler.scan.product.panels.piece)
            candidates = m * parts * (kept * (2 + log2(tile[1] / kept)) + 100)
            seconds = (m * parts * kept if resources.gpu else candidates) * rates.CANDIDATE_SECONDS
            if stage := tiler.stage(
                KeepBest(tiler.scan, k, record, sign), tiling, held, seconds, kept
            ):
                yield stage.cost.seconds, stage

    return _cheapest(options, source, resources, {False, source.symmetric})


def _cheapest(
    options: Callable[[ScanTiler], Iterator[tuple[float, Option]]],
    source: ProductSource,
    resources: Resources,
    triangles: set[bool],
) -> Option:
    """Return the cheapest option among the three largest sizes of block that fit.

    Tiny blocks are only a last resort.
    """
    found: list[tuple[float, Option]] = []
    for triangle in sorted(triangles):
        fitting = 0
        for side in _GPU_SIDES * bool(resources.gpu and not source.has_entries) + _SIDES:
            if fitting >= (3 if side >= _NARROWEST else 1):
                break
            before = len(found)
            for tiler in ScanTiler.of(source, resources, triangle, side):
                found += options(tiler)
                if found and min(option[0] for option in found) < _BRIEF:
                    return min(found, key=lambda option: option[0])[1]
            fitting += len(found) > before
    if not found:
        raise costs.NoRoomError
    return min(found, key=lambda option: option[0])[1]


def _tiles(tiler: ScanTiler, k: int) -> set[Shape]:
    (m, n), (rows, cols) = tiler.source.shape, tiler.shape
    if tiler.scan.triangle:
        least = int((2 * tiler.slots) ** 0.5)
        counts = {1, *range(least, least + 4), *(least * 2**step for step in range(1, 6))}
        counts.add(max(1, ceil_div(n, isqrt(tiler.most_scores))))
        grain = _grain(tiler.source.left, rows)
        sides = {round_up(ceil_div(n, parts), grain) for parts in counts}
        return {(side, side) for side in sides if side >= min(n, 8 * k)}
    found, grain = set(), _grain(tiler.source.right.T, cols)
    taller = {rows * ceil_div(m, rows * 4**step) for step in range(3)} if tiler.scan.room else ()
    for height in {rows, _height(m, rows), *taller}:
        down = ceil_div(max(1, m), height)
        counts = {ceil_div(waves * tiler.slots, down) for waves in (0, 1, 4, 16)}
        for parts in counts | {ceil_div(height * n, tiler.most_scores)}:
            width = round_up(ceil_div(n, max(1, parts)), grain)
            found.add((height, max(width, cols, min(n, 8 * k))))
    return found


def plan_pairs(
    source: ProductSource, threshold: float, record: DType, sign: int, resources: Resources
) -> tuple[ScanTiler, KeepPairs, list[Strip]]:
    """Plan the scan for pairs. Return the tiler, the kernel, and the strips to try first."""

    def options(
        tiler: ScanTiler,
    ) -> Iterator[tuple[float, tuple[ScanTiler, KeepPairs, list[Strip]]]]:
        (m, n), (rows, cols) = source.shape, tiler.shape
        stripes = cut(range(m * bool(n)), height := _height(m, rows))
        width = round_up(ceil_div(n, ceil_div(4 * tiler.slots, max(1, len(stripes)))), cols)
        short = max(
            height, tiler.most_scores // height, ceil_div(n * len(stripes), 8 * _MOST_TILES)
        )
        width = min(max(1, n) if source.symmetric else width, round_up(short, cols))
        spans = (range(rows.start * source.symmetric, n) for rows in stripes)
        strips = [
            tuple(Tile(rows, some) for some in cut(span, width))
            for rows, span in zip(stripes, spans, strict=True)
        ]
        for capacity in _CAPACITIES:
            kernel = KeepPairs(tiler.scan, threshold, record, sign, min(capacity, max(1, m * n)))
            if stage := pairs_stage(tiler, kernel, strips):
                # Less room is more likely to need a second try.
                yield stage.cost.seconds * (1 + 2**16 / capacity), (tiler, kernel, strips)
                return

    return _cheapest(options, source, resources, {source.symmetric})


def pairs_stage(tiler: ScanTiler, kernel: KeepPairs, strips: Sequence[Strip]) -> Stage | None:
    tiles = tuple(tile for strip in strips for tile in strip)
    held = sorting_memory(kernel) + 4 * tiler.scan.product.panels.piece + 4 * MiB
    stage = tiler.stage(kernel, tiles, held, 0)
    note = f"a tile with more than {count(kernel.capacity, 'pair')} is divided and tried again"
    return stage and replace(stage, notes=[*stage.notes, note])


def sorting_memory(kernel: KeepPairs) -> int:
    return kernel.capacity * (2 * kernel.record.itemsize + 24)


def _grain(rows: Window, most: int) -> int:
    grain = rows.orient(rows.base.profile.grain)[0]
    return grain if grain <= most else 1


def _side(rows: Window, most: int) -> int:
    """Return a block side that cuts the rows into nearly equal parts, in whole chunks if those
    fit."""
    length, grain = max(1, rows.shape[0]), _grain(rows, most)
    parts = ceil_div(length, most // grain * grain)
    return min(length, round_up(ceil_div(length, parts), grain))


def _height(m: int, rows: int) -> int:
    return rows * max(1, ceil_div(m, rows * _MOST_TILES // 2))


def _longest_share(areas: list[float], slots: int) -> float:
    """Return the work of the busiest slot, when each slot takes the next tile as it comes free."""
    loads = [0.0] * slots
    for area in areas:
        heapreplace(loads, loads[0] + area)
    return max(loads)
