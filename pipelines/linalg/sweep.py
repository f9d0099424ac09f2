"""Plan one pass down a tall matrix in panels of whole rows, each task leaving a small result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from tilerank.buffers import DType, Shape
from tilerank.pipelines.engine import costs, rates
from tilerank.pipelines.engine.planner import Planner
from tilerank.pipelines.engine.stage import Kernel, Operand, Schedule, Stage, Target, Tiling
from tilerank.storage.core.grid import cut, preferred_chunks
from tilerank.storage.core.view import Window
from tilerank.units import MiB, ceil_div, round_up

_HEIGHTS = 2 ** np.arange(5, 17)
_BLAS_BUFFER = 4 * MiB


@dataclass(frozen=True)
class Sweep:
    """One pass down a tall matrix. The kernel's first operand is the transpose of a task's rows."""

    name: str
    window: Window
    others: Sequence[Operand]
    kernel: Callable[[int], Kernel]
    """A function that makes the kernel for panels of a given height."""
    shape: Shape
    dtype: DType
    memory: tuple[int, int]
    """The bytes that a task holds besides its readers: a fixed part, and a part for each panel
    row."""
    flops: float
    seconds: float
    """The nominal time for one row. `flops` is also for one row."""
    lengths: tuple[int, int]
    """The fewest and the most rows of a task."""
    on_card: tuple[int, int] | None = None
    """The GPU memory in the same form as `memory`, or None if the kernel runs only on the CPU."""
    entries: Window | None = None
    """The sparse window that the kernel reads in place of the matrix."""

    def stage(self, planner: Planner) -> Stage:
        """Plan the stage, which has an output for each task.

        It reuses the buffers that BLAS has kept from earlier passes.
        """
        window, (rows, cols) = self.entries or self.window, self.window.shape
        itemsize = self.dtype.itemsize
        resources = planner.free() if self.on_card else replace(planner.free(), gpu=None)
        grain = window.orient(window.base.profile.grain)[0]
        cell, slots = grain if grain < rows else 1, resources.workers * resources.cores
        least = ceil_div(rows, self.lengths[1])
        parts = np.maximum(least, [1, *(slots << doublings for doublings in range(14))])
        length = np.unique(_rounded(np.maximum(-(-rows // parts), self.lengths[0]), cell))
        height = np.minimum(np.append(_HEIGHTS, _rounded(_HEIGHTS, cell))[:, None], length)
        tasks, chunks = -(-rows // length), preferred_chunks(self.shape, itemsize)
        profiles = [each.base.profile for each in (window, *(o.window for o in self.others))]
        held = self.memory[0] + self.memory[1] * np.minimum(height, rows).astype(float)
        held = held + sum(profile.memory for profile in profiles) + prod(chunks) * itemsize
        held = held + costs.request_memory(resources) + 2 * MiB
        card = self.on_card or (0, 0)
        on_card = (card[0] + card[1] * np.minimum(height, rows)) * bool(resources.gpu)
        read, reading = costs.read_cost(window, (length, height), (cols, cols))
        if self.entries:
            read, reading = costs.read_once(window)[0], 0
        # A panel that outgrows the cache is fetched from memory a second time.
        uncached = np.log2(np.maximum(1, height * self.memory[1] / (8 * MiB))) / 50
        computing = rows * self.seconds * (1 + 32 / height + uncached)
        computing = computing + rows / height * rates.STEP_SECONDS
        size, is_new = prod(self.shape) * itemsize, bool(resources.remote or self.entries)

        def priced(schedule: Schedule) -> costs.Price:
            packed = _BLAS_BUFFER * schedule.threads * (not self.entries)
            retained = packed + max(each.retained for each in profiles)
            reused = np.minimum(planner.retained[1], retained * np.minimum(tasks, schedule.tasks))
            work = reading + computing / (1 + 0.7 * (schedule.threads - 1))
            each = work * np.minimum(length, rows) / rows + size * rates.STORE_SECONDS
            rounds = np.ceil(tasks / (schedule.tasks * resources.workers))
            time = costs.duration(each, each, read / resources.workers, held, rounds)
            time = time + (tasks > 1) * (rates.STAGE_SECONDS + tasks * size * rates.STORE_SECONDS)
            return costs.Price(
                *(tasks, tasks * ceil_div(prod(self.shape), prod(chunks)), held + packed, time),
                *(read, on_card, retained),
                flops=max(1, self.flops * rows),
                shared=max(each.library for each in profiles) * is_new - reused,
                at_risk=each,
            )

        is_threaded = not (self.entries or resources.gpu)
        among = (costs.schedules if is_threaded else costs.single_threaded)(resources)
        best = costs.choose(resources, among, priced)
        tiling = Tiling(self.shape, self.shape, chunks, tuple(cut(range(rows), best.of(length))))
        operands = Operand(self.window.T, (True, False)), *self.others
        return Stage(
            *(self.name, self.kernel(best.of(height)), operands, Target(self.dtype), tiling),
            *(best.placed(resources) if resources.gpu else best.schedule, best.cost, self.name),
            takes_entries=bool(self.entries),
        )


def _rounded(sides: costs.Numbers, cell: int) -> costs.Numbers:
    return np.array([round_up(int(side), cell) for side in sides])
