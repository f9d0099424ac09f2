"""The size of the blocks, and the tasks of each step. Arithmetic only: no I/O."""

from itertools import pairwise
from math import ceil

import numpy as np

from tilerank.buffers import Array, DType
from tilerank.cluster.budget import Resources
from tilerank.pipelines.cholesky.step import SQUARES_IN_A_PART
from tilerank.pipelines.compression.candidate_table import OFFER
from tilerank.pipelines.compression.tiling import SOLVER_NUMBERS
from tilerank.pipelines.engine import costs
from tilerank.pipelines.engine.stage import Schedule, Tile
from tilerank.storage.core.view import Window
from tilerank.units import MiB, ceil_div

_CAPACITIES = np.array([8, 4, 2, 1])
"""The numbers of terms that a task may hold, in multiples of a block's side."""
_FAR_WORK, _DIAGONAL_WORK, _TASK_WORK = 0.16, 1.2, 6
"""The work of a far block and of a diagonal one, and the most for a task. A near block counts 1."""
_MOST_TASKS = 64


def plan_tasks(
    window: Window, side: int, dtype: DType, resources: Resources
) -> tuple[costs.Choice, int]:
    """Choose a schedule that fits whatever the ranks are, and how many terms a task may hold."""
    blocks, square = ceil_div(window.shape[0], side), side**2 * dtype.itemsize
    # Three buffers, the diagonal block, an exact SVD, terms being decoded, and the records.
    held = (15 + SQUARES_IN_A_PART + 7 * _CAPACITIES) * square + window.base.profile.memory
    held = held + costs.request_memory(resources) + 8 * MiB
    on_card = (20 + 2 * _CAPACITIES) * square + SOLVER_NUMBERS * dtype.itemsize
    travelling = OFFER.itemsize * blocks**2 // 2 + 2 * getattr(window.base, "nbytes", 0)
    tasks, shared = min(blocks, _MOST_TASKS), travelling * resources.remote

    def priced(schedule: Schedule) -> costs.Price:
        seconds = (1 + 0.3 / _CAPACITIES) / min(schedule.tasks, 4 + blocks // 32)
        return costs.Price(
            tasks, tasks, held, seconds - 1e-6 * schedule.tasks, 0, on_card, shared=shared
        )

    best = costs.choose(resources, costs.single_threaded(resources), priced)
    return best, best.of(_CAPACITIES) * side


def work_of(is_far: Array) -> Array:
    """Return the work of each block of a step. The first includes the next diagonal block."""
    work = np.where(is_far, _FAR_WORK, 1.0)
    work[0] += _DIAGONAL_WORK
    return work


def tiles_of(step: int, is_far: Array, slots: int) -> tuple[Tile, ...]:
    """Divide a step's blocks into tasks of about equal work, which fill the slots in whole rounds.

    `is_far` has a flag for each block from row `step` down.
    """
    work = work_of(is_far)
    count = slots * ceil(max(work.sum() / 3, (~is_far).sum()) / _TASK_WORK / slots)
    tasks = ((work.cumsum() - work / 2) * count / work.sum()).astype(int)
    starts = [*np.flatnonzero(np.diff(tasks, prepend=-1)).tolist(), len(work)]
    return tuple(
        Tile(range(step + a, step + b), range(step, step + 1)) for a, b in pairwise(starts)
    )
