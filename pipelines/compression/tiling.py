"""Choose how many blocks a task of the factoring stage takes. Arithmetic only: no I/O."""

from collections.abc import Sequence
from math import prod

import numpy as np

from tilerank.cluster.budget import Resources
from tilerank.pipelines import costs
from tilerank.pipelines.compression.factoring import Factor, work_dtype
from tilerank.pipelines.compression.offers import OFFER
from tilerank.pipelines.costs import Numbers
from tilerank.pipelines.stage import Cost, PartStage, Schedule, Tile, Tiling
from tilerank.storage.bllr.records import parts
from tilerank.storage.view import Window
from tilerank.units import MiB, format_shape

_ENTRY_SECONDS = 15e-9
_BLOCK_SECONDS = 0.4e-3
_PART_SECONDS = 4e-3


def plan_factoring(window: Window, kernel: Factor, resources: Resources) -> PartStage:
    """BLAS gets one thread, so that the factors are the same however tasks are scheduled."""
    grid, triangle = kernel.grid, kernel.symmetric
    sides = [sorted({min(2**k, count) for k in range(20)}) for count in grid.counts]
    pairs = [(r, c) for r in sides[0] for c in sides[1] if r == c or not triangle]
    down, across = np.array(pairs).T
    rows, cols = (
        np.minimum(down * grid.block[0], grid.shape[0]),
        np.minimum(across * grid.block[1], grid.shape[1]),
    )
    along = np.ceil(grid.counts[0] / down)
    tasks = along * (along + 1) / 2 if triangle else along * np.ceil(grid.counts[1] / across)
    read, seconds = costs.read_cost(window, (rows, rows), (cols, cols))
    if triangle and not kernel.checked:
        read, seconds = (x * (along + 1) / (2 * along) for x in (read, seconds))
    work = (window.size * _ENTRY_SECONDS + grid.blocks * _BLOCK_SECONDS) / (1 + triangle)
    each = (work + seconds) / tasks + _PART_SECONDS
    held = _held(window, kernel, rows * cols.astype(float), down * across)

    found = []
    for at_once in costs.task_counts(resources):
        memory = np.minimum(at_once, tasks) * held + costs.bookkeeping(tasks, tasks, resources)
        rounds = np.ceil(tasks / (at_once * resources.workers))
        # Blocks differ in rank, so a long last task keeps the other cores waiting.
        price = costs.duration(each, each, read / resources.workers, held, rounds) + each / 2
        if best := costs.cheapest(price, memory <= resources.budget):
            at_once, size = min(at_once, int(tasks[best])), np.broadcast_to(read, tasks.shape)[best]
            cost = Cost(int(memory[best]), int(size), float(price[best]))
            found.append((cost, at_once, best[0]))
    if not found:
        raise costs.NoRoomError
    cost, at_once, index = min(found, key=lambda option: option[0].seconds)
    notes = [f"blocks of {format_shape(grid.block)}"]
    if triangle:
        notes.append("one triangle" + ", checked against the other" * kernel.checked)
    tiling = Tiling(grid.counts, pairs[index], pairs[index], triangle=triangle)
    tile = int(rows[index]), int(cols[index])
    return PartStage(
        "factor", kernel, window, tiling, tile, Schedule(at_once), cost, tuple(notes), kernel
    )


def plan_sample(
    window: Window, kernel: Factor, positions: Sequence[tuple[int, int]], resources: Resources
) -> PartStage:
    tiles = tuple(Tile(range(i, i + 1), range(j, j + 1)) for i, j in positions)
    area = prod(kernel.grid.block)
    for at_once in costs.task_counts(resources):
        at_once = min(at_once, len(tiles))
        memory = at_once * _held(window, kernel, area, 1) + costs.bookkeeping(
            len(tiles), 0, resources
        )
        if memory <= resources.budget:
            read = len(tiles) * area * window.dtype.itemsize
            cost = Cost(int(memory), read, 0.0)
            return PartStage(
                "sample", kernel, window, tiles, kernel.grid.block, Schedule(at_once), cost
            )
    raise costs.NoRoomError


def _held(window: Window, kernel: Factor, area: Numbers, blocks: Numbers) -> Numbers:
    """By one task, if every block has to be decomposed exactly and offered in every type."""
    (rows, cols), dtype = kernel.grid.block, window.dtype
    side, number = min(rows, cols), work_dtype(dtype).itemsize
    # Two buffers, and then LAPACK's copy, its factors twice over, and its workspace.
    decomposing = (6 * rows * cols + 7 * side**2) * number
    if kernel.symmetric:
        decomposing += (4 if dtype.kind == "f" else 8) * side**2 * number
    stored = max(dtype.itemsize, ((kernel.aim and kernel.aim.width) or 0) * parts(dtype))
    records = 3 * area * stored
    if kernel.aim and kernel.aim.rank:
        records = blocks * min(side, kernel.aim.rank) * (rows + cols + 1) * number
    tile = area * dtype.itemsize * (1 + kernel.checked) + records
    tables = 2 * blocks * ((side + 4) * OFFER.itemsize + 600)
    return decomposing + tile + tables + window.base.profile.memory + 6 * MiB
