"""Choose the tiles and panels of a product on a GPU. Arithmetic only: no I/O.

The accumulator and two pairs of panels are in the GPU's memory, and the host holds only the pieces
that are on their way, so each limit is met on its own. Uploads hide behind the arithmetic once a
tile's side is about (bytes of a number) × (flop rate) / (bandwidth): over 10,000 on a large card.
"""

from dataclasses import dataclass, replace
from math import isqrt

import numpy as np

from tilerank.buffers import Shape
from tilerank.caching import cached_property
from tilerank.pipelines.engine import costs, rates
from tilerank.pipelines.engine.copying import gpu_bytes, is_generated
from tilerank.pipelines.engine.costs import Numbers
from tilerank.pipelines.engine.stage import Schedule, Stage
from tilerank.pipelines.product.panels import Panels
from tilerank.pipelines.product.tiling import GemmTiler
from tilerank.storage.core.view import Window
from tilerank.units import KiB, MiB, count, format_size

_PIECE = 8 * MiB
_MOST_MOVERS = 16
_DEEPEST = 4096
"""Tensor cores truncate their sums, and only this few terms keep that within the usual bound."""
_LONGEST_SIDE = 2**26


@dataclass
class GpuGemmTiler(GemmTiler):
    depths = (32, 128, 256, 512, 1024, 2048, _DEEPEST, 2**15, 2**18)

    def schedules(self) -> list[Schedule]:
        """With two tasks, one stores its tile while the other computes."""
        assert self.resources.gpu
        most = min(_MOST_MOVERS, self.resources.gpu.cores)
        movers = {max(1, most >> halvings) for halvings in range(5)}
        tasks = {1, min(2, self.resources.cores)}
        return [Schedule(n, movers=m) for n in sorted(tasks) for m in sorted(movers, reverse=True)]

    def _choose_panels(self) -> None:
        self.rows, self.cols = self.height, self.width
        if self.arithmetic.halves:
            self.depth = np.unique(np.minimum(self.depth, _DEEPEST))[:, None]

    def _accumulator_fits(self, tiles: costs.Candidates) -> Numbers:
        assert self.resources.gpu
        fits = self._area(tiles) * self.arithmetic.work.itemsize < self.resources.gpu.limit
        return fits & (np.maximum(tiles.rows, tiles.cols) <= _LONGEST_SIDE)

    def _generating(self, side: Window) -> int:
        return gpu_bytes(side.base, self.resources) * is_generated(side)

    def _is_free(self, side: Window) -> bool:
        return is_generated(side)

    @property
    def _tf32(self) -> bool:
        return bool(self.resources.gpu and self.resources.gpu.tf32 and self.arithmetic.may_round)

    @property
    def _panel_bytes(self) -> Numbers:
        return (self.rows + self.cols) * self.depth.astype(float) * self.arithmetic.panel.itemsize

    def priced(self, schedule: Schedule) -> costs.Price:
        tiles, resources, arithmetic = self.tiles, self.resources, self.arithmetic
        area, lines, movers = self._area(tiles), self.rows + self.cols, schedule.movers
        on_card = (area + lines) * arithmetic.work.itemsize + 2 * self._panel_bytes + 8 * KiB
        on_card = on_card + max(self._generating(side) for side in (self.left, self.right))
        tasks, piece = self.tasks, self._piece_bytes
        writing = tiles.write_memory(self.target, replace(resources, remote=False))
        widening = 2 * piece * (arithmetic.result.itemsize > arithmetic.work.itemsize)
        held = movers * (self.reader + writing + widening) + piece + 9 * lines
        if self.target.kind == "memory" and (resources.remote or resources.task_per_core):
            held = held + 3 * area * arithmetic.result.itemsize  # Returned whole.
        held = (
            held + area * arithmetic.entry_bytes * arithmetic.guarded + self._metric_memory(movers)
        )

        rate = rates.TENSOR_CORE_FLOPS if self._tf32 or arithmetic.halves else rates.GPU_FLOPS
        computing = self.flops / rate * (1 + 50 / self.depth)
        moving = np.maximum(self.read_seconds / movers, self.read * rates.LINK_SECONDS)
        moving = moving + resources.networked * self.read * rates.NETWORK_SECONDS / movers
        slabs = np.ceil(self.length / self.depth)
        # They overlap less than fully where they are nearly equal, and not for the first slab.
        each = ((computing**4 + moving**4) ** 0.25 + moving / slabs) / tasks
        each = each + slabs * rates.GPU_STEP_SECONDS
        storing = tiles.write_seconds(self.shape, self.target) / movers / tasks
        storing = storing * (1 if self.parts == 1 else 2 * self.parts + 1)
        rounds = np.ceil(tasks / resources.workers)
        overlapped = rounds * np.maximum(each, storing) + np.minimum(each, storing)
        price = np.where(tasks.clip(1, schedule.tasks) > 1, overlapped, rounds * (each + storing))
        price = price * tiles.handicap + self.stage_seconds + 2 * movers * piece * rates.PIN_SECONDS
        needs = held, price, self.read, on_card, movers * self.retained, self.flops
        at_risk = self._at_risk(each, movers)
        return costs.Price(tasks, self.files, *needs, shared=2 * movers * piece, at_risk=at_risk)

    def stage(self, best: costs.Choice) -> Stage:
        movers, arithmetic = best.schedule.movers, self.arithmetic
        piece, tf32 = best.of(self._piece_bytes), self._tf32
        sides = best.of(self.rows), best.of(self.depth), best.of(self.cols)
        entries = piece // arithmetic.work.itemsize
        delivered = self._delivered(*self.tiles.choice(best.index[0]), entries)
        schedule = best.placed(self.resources, piece, 2 * movers, tf32)
        schedule = replace(schedule, movers=movers, piece=delivered)
        how = (
            f"{'tensor cores, ' * arithmetic.halves}{'TF32, ' * tf32}"
            f"{count(movers, 'thread')} moving pieces of {format_size(piece)}"
        )
        return self._stage(best, Panels(*sides, True, entries, movers), schedule, how)

    @cached_property
    def _piece_bytes(self) -> Numbers:
        """The size of a pinned buffer.

        It holds at least a chunk of the result, and a chunk of each operand as far as a panel spans
        it.
        """
        itemsize, tiles = self.arithmetic.work.itemsize, self.tiles
        least = tiles.chunk_rows * tiles.chunk_cols
        for window, across in ((self.left, self.rows), (self.right.T, self.cols)):
            down, along = window.orient(window.base.profile.grain)
            least = np.maximum(least, np.minimum(down, across) * np.minimum(along, self.depth))
        useful = np.minimum(_PIECE, np.maximum(self._panel_bytes, self._area(tiles) * itemsize))
        return np.maximum(least * itemsize, useful // itemsize * itemsize)

    def _delivered(self, tile: Shape, chunks: Shape, entries: int) -> Shape:
        """The piece in which a finished tile leaves the GPU."""
        if self.target.kind == "zarr":
            return chunks
        if self.triangle:
            return isqrt(entries), isqrt(entries)
        width = max(1, min(tile[1], self.shape[1], entries))
        return entries // width, width
