"""Price the tiles, panels and threads of a product on the CPU. Arithmetic only: no I/O."""

from dataclasses import dataclass, replace
from math import prod

import numpy as np

from tilerank.cluster.blas import PACKED_DEPTH
from tilerank.pipelines.engine import costs, rates
from tilerank.pipelines.engine.costs import Candidates, Numbers
from tilerank.pipelines.engine.stage import Schedule, Stage
from tilerank.pipelines.product import small_integers
from tilerank.pipelines.product.panels import Panels, lent
from tilerank.pipelines.product.tiling import GemmTiler
from tilerank.storage.core.grid import CHUNK_BYTES
from tilerank.storage.core.view import Window
from tilerank.units import MiB, count

_WORTH_STRASSEN = 4096
_THIN = 128
_STRIPS = (8, 64, 256, 1024, 2048, 4096, 2**15, 2**18)


@dataclass
class CpuGemmTiler(GemmTiler):
    depths = (32, 128, 256, 512, 1024, 2048, 4096, 8192, 2**15, 2**17, 2**19)
    has_small_integers = True

    def schedules(self) -> list[Schedule]:
        """List the ways to divide the cores among tasks.

        With an object store, the movers are a task's connections, since one is too slow to feed a
        core. Otherwise, several movers stand for a team of that many cores.
        """
        resources, arithmetic = self.resources, self.arithmetic
        among = (costs.single_threaded if arithmetic.is_small else costs.schedules)(resources)
        if resources.networked:
            return [replace(each, movers=movers) for each in among for movers in (4, 2, 1)]
        is_special = arithmetic.guarded or self.strassen or self.triangle or self.metric
        if among[-1].threads == 1 or is_special or not self.inner:
            return among
        teams = sorted({min(resources.cores, most) for most in (4, 16)})
        return among + [Schedule(resources.cores // team, movers=team) for team in teams]

    def _team(self, schedule: Schedule) -> int:
        return 1 if self.resources.networked else schedule.movers

    def _is_free(self, side: Window) -> bool:
        return lent(side, self.arithmetic.panel) is not None

    def _accumulator_fits(self, tiles: Candidates) -> Numbers:
        is_large = np.minimum(tiles.rows, tiles.cols).clip(0, min(self.shape)) >= _WORTH_STRASSEN
        return (self._accumulator(tiles) < self.resources.budget) & (is_large | (not self.strassen))

    def _accumulator(self, tiles: Candidates) -> Numbers:
        return self._area(tiles) * self.arithmetic.entry_bytes * 1.75**self.strassen

    def _choose_panels(self) -> None:
        """The longer side of the tile streams in strips; the panel of the shorter one is held."""
        left, right, height, width = self.left, self.right, self.height, self.width
        if self.strassen:  # Only the last slab may leave a remainder.
            self.rows, self.cols = height, width
            halves = self.depth % 2**self.strassen == 0
            self.depth = self.depth[halves | (self.depth == self.length)][:, None]
            return
        if self.arithmetic.is_small:
            self.depth = np.unique(np.minimum(self.depth, small_integers.DEEPEST))[:, None]
        across = left.orient(left.base.profile.grain)[0], right.orient(right.base.profile.grain)[1]
        strip = self._sides(max(*self.shape, 1), _STRIPS, across)
        self.rows = np.where(height >= width, np.minimum(strip, height), height)
        self.cols = np.where(height >= width, width, np.minimum(strip, width))
        # Beside a thin operand, each chunk of the other is multiplied while it is in the cache.
        is_tall = self.shape[0] >= self.shape[1]
        streamed = left if is_tall else right.T
        grain = streamed.orient(streamed.base.profile.grain)[1]
        if min(self.shape) <= _THIN and grain >= _THIN and not (self.triangle or self.metric):
            is_tall = is_tall == (height >= width)
            self.run = np.where(is_tall & (self.depth % grain == 0), grain, self.depth)

    def _computing(self, team: int) -> tuple[Numbers, Numbers, Numbers]:
        """Return one core's seconds in BLAS, in writing, and in everything else except reading."""
        precision = np.finfo(self.arithmetic.panel).bits / 32
        # Each call packs both panels and passes over the accumulator, except for a vector.
        # Past a certain size BLAS cuts the call up itself, and nothing more is gained.
        rows, depth, cols = (side / 2**self.strassen for side in (self.rows, self._run, self.cols))
        packing = 32 / np.minimum(rows / team**0.5, 4096) + 48 / np.minimum(cols / team**0.5, 4096)
        packing = np.where(np.minimum(rows, cols) > 1, packing, 4)
        passes = (24 + 200 * self.arithmetic.is_small) / np.minimum(depth, 1024)
        saved = (
            (1 - 0.875**self.strassen) * self.full / np.maximum(0.5, self.full + self.diagonal / 2)
        )
        blas = self.flops * precision / rates.CORE_FLOPS * (1 + packing + passes) * (1 - saved)
        volume = self.rows * self.cols.astype(float) * self._run
        other = self.flops / self.arithmetic.flops / volume * rates.STEP_SECONDS
        if self.strassen:  # Its sums pass once over the panels, and thrice over the tile.
            entries = self.inner * (1 / self.rows + 1 / self.cols) + 3 * self.parts
            size = entries * prod(self.shape) * self.arithmetic.work.itemsize
            other = other + size * rates.SUM_SECONDS * (1, 2.75)[self.strassen - 1]
        # Partial products are written, read and added.
        writing = self.tiles.write_seconds(self.shape, self.target)
        return blas, writing * (1 if self.parts == 1 else 2 * self.parts + 1), other * team

    def _reads_ahead(self, schedule: Schedule) -> bool:
        """Decide whether a task reads the next panels while it multiplies.

        Beside a thin operand there is little arithmetic to hide reads behind, and data is best used
        while it is still in the cache of the core that read it. An operand that is computed keeps
        its core busy, so the memory is better spent on deeper panels.
        """
        if self._team(schedule) > 1:
            return False
        is_computed = any(side.base.profile.compute_seconds for side in (self.left, self.right))
        is_thin = min(self.shape) <= (8 if self.resources.networked else _THIN)
        would_wait = not is_thin and (self.resources.networked or not is_computed)
        return would_wait or schedule.threads > 1

    def priced(self, schedule: Schedule) -> costs.Price:
        tiles, resources, itemsize = self.tiles, self.resources, self.arithmetic.panel.itemsize
        read_ahead = self._reads_ahead(schedule)
        accumulator = self._accumulator(tiles)
        left, right = self._depths
        entries = self.rows * left.astype(float) + self.cols * right.astype(float)
        panels = (1 + read_ahead + (0, 0.25, 0.7)[self.strassen]) * itemsize * entries
        team = self._team(schedule)
        packed = self._blas_buffers(schedule.threads * team)
        moving = (schedule.movers + (team > 1)) * (
            self.reader + tiles.write_memory(self.target, resources)
        )
        returned = schedule.movers > 1 and self.target.kind == "memory"  # Assembled from pieces.
        held = accumulator * (1 + returned) + panels + moving + self._metric_memory(schedule.movers)
        held = held + small_integers.MEMORY * self.arithmetic.is_small

        slots = schedule.tasks * resources.workers
        speed = 1 + 0.9 * (schedule.threads - 1)
        uncached = 1 + 0.3 * (panels > 6 * MiB) + 0.3 * (panels > 16 * MiB)
        blas_seconds, writing, other_seconds = self._computing(team)
        # The thread that reads takes one core of the task's, and does not stop the others.
        fetching = self.read_seconds * uncached
        work = np.maximum(blas_seconds / speed + fetching / max(1, schedule.threads / 2), fetching)
        if team > 1:  # The last slab hides the writing of all but the last strip.
            work = (blas_seconds + self.read_seconds) / team + self.read * rates.DISK_WAIT_SECONDS
            hiding = blas_seconds / team * self.depth / self.length
            writing = writing - np.minimum(writing, hiding) * (1 - self.rows / self.height)
        work = work + writing + other_seconds
        work = work + resources.networked * self.read * rates.NETWORK_SECONDS / schedule.movers
        # Tiles on the diagonal are half the work, and fill the gaps that the others leave.
        halves = np.maximum(1, 2 * self.full + self.diagonal)
        rounds = np.maximum(np.ceil(self.full / slots), np.ceil(halves / slots) / 2)
        largest = self.height * self.width.astype(float) / max(1, prod(self.shape) * self.parts)
        longest = work * largest * np.where(self.triangle & (self.full > 0), 2, 1)
        read = self.read / resources.workers
        price = costs.duration(2 * work / halves, longest, read, held, rounds) * tiles.handicap
        needs = held + packed, price + self.stage_seconds, self.read, 0, packed + self.retained
        at_risk = self._at_risk(longest, schedule.movers)
        return costs.Price(self.tasks, self.files, *needs, self.flops, at_risk=at_risk)

    def stage(self, best: costs.Choice) -> Stage:
        schedule, read_ahead = best.schedule, self._reads_ahead(best.schedule)
        team = self._team(schedule)
        how = f"{count(schedule.threads, 'BLAS thread')} a task" + ", reading ahead" * read_ahead
        sides = Panels(best.of(self.rows), best.of(self.depth), best.of(self.cols), read_ahead)
        if (run := best.of(self._run)) < sides.depth:
            sides = replace(sides, run=run, runs_left=self.shape[0] >= self.shape[1])
        if schedule.movers > 1:
            how += f", {schedule.movers} requests at once"
            how = f"{team} threads a task, writing meanwhile" if team > 1 else how
            least = CHUNK_BYTES // 2 // self.arithmetic.work.itemsize
            piece = max(least, *(prod(p.grain) for p in self.profiles))
            sides = replace(sides, piece=piece, movers=schedule.movers)
            chunks = self.tiles.choice(best.index[0])[1]
            schedule = replace(schedule, piece=chunks, movers=schedule.movers + (team > 1))
        return self._stage(best, sides, schedule, how, team)

    def _blas_buffers(self, threads: int) -> Numbers:
        """Return the bytes of OpenBLAS's buffers.

        It packs all rows once, and a block of columns for each thread.
        """
        depth = np.minimum(self.depth, PACKED_DEPTH) * float(self.arithmetic.work.itemsize)
        rows = self.cols if self.triangle else self.rows
        return np.minimum(depth * rows, threads * 32 * MiB) + threads * (
            np.minimum(depth * self.cols, 2 * MiB) + MiB / 4
        )
