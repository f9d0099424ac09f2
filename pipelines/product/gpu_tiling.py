"""Choose the tiles and panels of a product on a GPU. Arithmetic only: no I/O.

The accumulator and two pairs of panels are in the GPU's memory, and the host holds only the pieces
that are on their way, so each limit is met on its own. Uploads hide behind the arithmetic once a
tile's side is about (bytes of a number) × (flop rate) / (bandwidth): over 10,000 on a large card.
"""

from dataclasses import dataclass, replace
from math import isqrt

import numpy as np

from tilerank.buffers import Shape
from tilerank.cluster.gpu.processor import Gpu
from tilerank.pipelines.engine import costs
from tilerank.pipelines.engine.costs import Numbers
from tilerank.pipelines.engine.stage import Cost, Schedule, Stage
from tilerank.pipelines.product.panels import Panels
from tilerank.pipelines.product.tiling import GemmTiler
from tilerank.units import KiB, MiB, count, format_size

_FLOPS = 50e12
_TENSOR_CORE_FLOPS = 300e12
_LINK_SECONDS = 1 / 20e9
_STEP_SECONDS = 0.5e-3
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

    def _room(self, tiles: costs.Candidates) -> Numbers:
        assert self.resources.gpu
        fits = self._area(tiles) * self.arithmetic.work.itemsize < self.resources.gpu.limit
        return fits & (np.maximum(tiles.rows, tiles.cols) <= _LONGEST_SIDE)

    def best(self, schedule: Schedule) -> Stage | None:
        tiles, resources, arithmetic = self.tiles, self.resources, self.arithmetic
        assert resources.gpu
        area, lines, movers = self._area(tiles), self.rows + self.cols, schedule.movers
        panels = lines * self.depth.astype(float) * arithmetic.panel.itemsize
        on_card = (area + lines) * arithmetic.work.itemsize + 2 * panels + 8 * KiB
        tasks = np.maximum(1, self.full + self.diagonal)
        at_once = np.minimum(schedule.tasks, tasks)

        piece = self._piece_bytes(panels, area)
        profiles = self.left.base.profile, self.right.base.profile
        reading = max(p.workspace for p in profiles) + max(p.overhead for p in profiles)
        writing = tiles.write_memory(self.target, replace(resources, remote=False))
        widening = 2 * piece * (arithmetic.result.itemsize > arithmetic.work.itemsize)
        held = movers * (reading + writing + widening) + piece + 9 * lines
        if self.target.kind == "memory" and (resources.remote or resources.task_per_core):
            held = held + 3 * area * arithmetic.result.itemsize  # Returned whole.
        held = held + area * arithmetic.entry_bytes * arithmetic.guarded + self._comparing(movers)
        files = tiles.files(self.shape) * self.parts
        memory = at_once * held + 2 * movers * piece + costs.bookkeeping(tasks, files, resources)

        tf32 = resources.gpu.tf32 and arithmetic.may_round
        rate = _TENSOR_CORE_FLOPS if tf32 or arithmetic.halves else _FLOPS
        computing = self.flops / rate * (1 + 50 / self.depth)
        moving = np.maximum(self.read_seconds / movers, self.read * _LINK_SECONDS)
        moving = moving + resources.networked * self.read * costs.NETWORK_SECONDS / movers
        slabs = np.ceil(self.length / self.depth)
        # They overlap less than fully where they are nearly equal, and not for the first slab.
        each = ((computing**4 + moving**4) ** 0.25 + moving / slabs) / tasks + slabs * _STEP_SECONDS
        storing = tiles.write_seconds(self.shape, self.target) / movers / tasks
        storing = storing * (1 if self.parts == 1 else 2 * self.parts + 1)
        rounds = np.ceil(tasks / resources.workers)
        overlapped = rounds * np.maximum(each, storing) + np.minimum(each, storing)
        price = np.where(at_once > 1, overlapped, rounds * (each + storing)) * tiles.handicap
        price = price + self.stage_seconds + 2 * movers * piece * 0.2e-9
        index = costs.cheapest(price, costs.fits(resources, memory, at_once * on_card))
        if index is None:
            return None

        def chosen(values: Numbers) -> int:
            return int(np.broadcast_to(values, price.shape)[index])

        at_once, piece = chosen(at_once), chosen(piece)
        share = Gpu(chosen(on_card), resources.gpu.limit, at_once, piece, 2 * movers, tf32)
        retained = at_once * movers * max(p.retained for p in profiles)
        cost = Cost(chosen(memory), chosen(self.read), float(price[index]), self.flops, retained)
        sides = chosen(self.rows), chosen(self.depth), chosen(self.cols)
        entries = piece // arithmetic.work.itemsize
        delivered = self._delivered(*tiles.choice(index[0]), entries)
        schedule = Schedule(at_once, processor=share, movers=movers, piece=delivered)
        how = (
            f"{'tensor cores, ' * arithmetic.halves}{'TF32, ' * tf32}"
            f"{count(movers, 'thread')} moving pieces of {format_size(piece)}"
        )
        return self._stage(index[0], Panels(*sides, True, entries, movers), schedule, cost, how)

    def _piece_bytes(self, panels: Numbers, area: Numbers) -> Numbers:
        """At least a chunk of the result, and of each operand as far as a panel spans it."""
        itemsize, least = (
            self.arithmetic.work.itemsize,
            self.tiles.chunk_rows * self.tiles.chunk_cols,
        )
        for window, across in ((self.left, self.rows), (self.right.T, self.cols)):
            down, along = window.orient(window.base.profile.grain)
            least = np.maximum(least, np.minimum(down, across) * np.minimum(along, self.depth))
        useful = np.minimum(_PIECE, np.maximum(panels, area * itemsize))
        return np.maximum(least * itemsize, useful // itemsize * itemsize)

    def _delivered(self, tile: Shape, chunks: Shape, entries: int) -> Shape:
        """The piece in which a finished tile leaves the GPU."""
        if self.target.kind == "zarr":
            return chunks
        if self.triangle:
            return isqrt(entries), isqrt(entries)
        width = max(1, min(tile[1], self.shape[1], entries))
        return entries // width, width
