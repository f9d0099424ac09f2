"""Choose how many blocks a task of the factoring stage takes. Arithmetic only: no I/O."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from math import prod

import numpy as np

from tilerank.cluster.budget import Resources
from tilerank.pipelines.compression.candidate_table import OFFER
from tilerank.pipelines.compression.factoring import Factor, stack_height, work_dtype
from tilerank.pipelines.engine import costs, rates
from tilerank.pipelines.engine.copying import Generated
from tilerank.pipelines.engine.costs import Numbers
from tilerank.pipelines.engine.stage import Cost, Schedule, Stage, Tile, Tiling
from tilerank.storage.core.grid import as_slice, cut
from tilerank.storage.core.view import Window
from tilerank.storage.stores.bllr.records import parts
from tilerank.units import MiB, ceil_div, format_shape

SOLVER_NUMBERS = 2**22


def plan_factoring(window: Window, kernel: Factor, resources: Resources) -> Stage:
    """Plan the stage that factors every block.

    BLAS gets one thread, so that the factors are the same however tasks are scheduled.
    """
    grid, triangle = kernel.grid, kernel.symmetric
    sides = [sorted({min(2**k, count) for k in range(20)}) for count in grid.counts]
    pairs = [(r, c) for r in sides[0] for c in sides[1] if r == c or not triangle]
    down, across = np.array(pairs).T
    rows = np.minimum(down * grid.block[0], grid.shape[0])
    cols = np.minimum(across * grid.block[1], grid.shape[1])
    along = np.ceil(grid.counts[0] / down)
    tasks = along * (along + 1) / 2 if triangle else along * np.ceil(grid.counts[1] / across)
    read, seconds = costs.read_cost(window, (rows, rows), (cols, cols))
    piecemeal = costs.read_cost(window, (grid.block[0],) * 2, (grid.block[1],) * 2)
    if piecemeal[1] <= np.min(seconds) + window.size * rates.COPY_SECONDS:
        kernel, (read, seconds) = replace(kernel, by_block=True), piecemeal
    if triangle and not kernel.checked:
        read, seconds = (x * (along + 1) / (2 * along) for x in (read, seconds))
    work = window.size * rates.COMPRESS_SECONDS + grid.blocks * rates.COMPRESS_BLOCK_SECONDS
    each = (work / (1 + triangle) + seconds) / tasks + rates.PART_SECONDS
    held = _held(window, kernel, rows * cols.astype(float), down * across)
    held, on_card = held + costs.request_memory(resources), _on_card(window, kernel, down * across)

    def priced(schedule: Schedule) -> costs.Price:
        rounds = np.ceil(tasks / (schedule.tasks * resources.workers))
        # Blocks differ in rank, so a long last task keeps the other cores waiting.
        time = costs.duration(each, each, read / resources.workers, 0, rounds) + each
        return costs.Price(tasks, tasks, held, time, read, on_card, at_risk=each)

    best = costs.choose(resources, costs.single_threaded(resources), priced)
    notes = [f"blocks of {format_shape(grid.block)}"]
    if triangle:
        notes.append("one triangle" + ", checked against the other" * kernel.checked)
    blocks, tile = pairs[best.index[0]], (best.of(rows), best.of(cols))
    tiling = Tiling(grid.counts, blocks, blocks, triangle=triangle)
    schedule, cost = best.placed(resources), best.cost
    return Stage.of_parts("factor", kernel, window, tiling, tile, schedule, cost, kernel, notes)


def plan_by_proxy(window: Window, kernel: Factor, resources: Resources) -> Stage:
    """Plan the factoring stage when skeletons give the far blocks.

    A task takes a few near blocks, or as many far ones as would take the same memory.
    """
    grid, skeletons, sizes = kernel.grid, kernel.skeletons, np.array([8, 4, 2, 1])
    assert skeletons
    kernel, area = replace(kernel, by_block=True), prod(grid.block)
    held = _held(window, kernel, sizes * area, sizes) + costs.request_memory(resources)
    shared = (2 * skeletons.clusters.source.nbytes + 100 * grid.blocks) * resources.remote

    def priced(schedule: Schedule) -> costs.Price:
        seconds, on_card = (1 + 1 / sizes) / schedule.tasks, _on_card(window, kernel, sizes)
        return costs.Price(grid.blocks // 8, 0, held, seconds, 0, on_card, shared=shared)

    best = costs.choose(resources, costs.single_threaded(resources), priced)
    is_far = np.array([kernel.far(i) for i in range(grid.counts[0])])
    is_wanted = ~np.tri(*grid.counts, -1, bool) if kernel.symmetric else True
    near, far = (np.argwhere(kind & is_wanted).tolist() for kind in (~is_far, is_far))
    size, more = best.of(sizes), max(1, 2 * min(grid.block) // int(skeletons.ranks.max()))
    groups = [near[as_slice(span)] for span in cut(range(len(near)), size)]
    groups += [far[as_slice(span)] for span in cut(range(len(far)), size * more)]
    cost = replace(best.cost, read=len(near) * area * 8)
    notes = [f"blocks of {format_shape(grid.block)}, {len(far):,} of them from proxy points"]
    return _listed_stage("factor", window, kernel, groups, best.placed(resources), cost, notes)


def plan_sample(
    window: Window, kernel: Factor, positions: Sequence[tuple[int, int]], resources: Resources
) -> Stage:
    """Plan the stage that factors the sampled blocks, dealing the costly ones out evenly."""
    area, slots = prod(kernel.grid.block), resources.cores * resources.workers
    most = min(ceil_div(len(positions), slots), stack_height(kernel.grid, window.dtype))
    kernel, sizes = replace(kernel, by_block=True), np.array([most, 1])
    held = _held(window, kernel, sizes * area, sizes) + costs.request_memory(resources)
    read, on_card = len(positions) * area * window.dtype.itemsize, _on_card(window, kernel, sizes)
    # Single blocks are the last resort. The price says only that, and is no time.
    price = costs.Price(-(-len(positions) // sizes), 0, held, np.arange(2), read, on_card)
    best = costs.choose(resources, costs.single_threaded(resources), lambda _: price)
    tasks, by_cost = best.of(price.tasks), sorted(positions, key=lambda p: abs(p[0] - p[1]))
    groups, cost = [by_cost[k::tasks] for k in range(tasks)], replace(best.cost, seconds=0.0)
    return _listed_stage("sample", window, kernel, groups, best.placed(resources), cost)


def _listed_stage(
    name: str,
    window: Window,
    kernel: Factor,
    groups: Sequence[Sequence[Sequence[int]]],
    schedule: Schedule,
    cost: Cost,
    notes: Sequence[str] = (),
) -> Stage:
    """Make a stage with one task for each group of block positions."""
    kernel = replace(kernel, sample=tuple((i, j) for group in groups for i, j in group))
    ends = accumulate(map(len, groups), initial=0)
    tiles, block = tuple(Tile(range(*pair), range(1)) for pair in pairwise(ends)), kernel.grid.block
    return Stage.of_parts(name, kernel, window, tiles, block, schedule, cost, kernel, notes)


def _on_card(window: Window, kernel: Factor, blocks: Numbers) -> Numbers:
    """What a task holds on a GPU: three stacks, factors and copies, and cuSOLVER's workspace."""
    stacked = np.minimum(blocks, stack_height(kernel.grid, window.dtype))
    number = work_dtype(window.dtype).itemsize
    making = window.base.on_card if isinstance(window.base, Generated) else 0
    return ((14 * stacked + 6) * prod(kernel.grid.block) + SOLVER_NUMBERS) * number + making


def _held(window: Window, kernel: Factor, area: Numbers, blocks: Numbers) -> Numbers:
    """Return the bytes that a task holds if each block takes an exact SVD and every type."""
    (rows, cols), dtype = kernel.grid.block, window.dtype
    side, number = min(rows, cols), work_dtype(dtype).itemsize
    # Four buffers, the factors in several states of rounding, and LAPACK's copies and workspace.
    stacked = np.minimum(blocks, stack_height(kernel.grid, dtype))
    decomposing = (
        stacked * (9 * rows * cols + 6 * side**2) + 2 * rows * cols + 3 * side**2
    ) * number
    if kernel.symmetric and dtype.kind == "c":
        decomposing += 4 * stacked * side**2 * number
    stored = max(dtype.itemsize, ((kernel.aim and kernel.aim.width) or 0) * parts(dtype))
    records = (4 + 3 * bool(kernel.aim and kernel.aim.narrower)) * area * stored
    if not kernel.aim:
        records = 0
    elif kernel.aim.rank:
        records = blocks * min(side, kernel.aim.rank) * (rows + cols + 1) * number
    tile = area * dtype.itemsize * (1 + kernel.checked) * (not kernel.by_block) + records
    tables = (
        (4 + 8 * bool(kernel.aim and kernel.aim.narrower))
        * blocks
        * ((side + 4) * OFFER.itemsize + 600)
    )
    return decomposing + tile + tables + window.base.profile.memory + 6 * MiB
