"""Plan a product with block low-rank factors. Arithmetic only: no I/O.

Every task reads all the factors that its rows touch, so tiles are as tall and as wide as memory
allows. In a reordered matrix any few rows touch every block.
"""

from contextlib import suppress

import numpy as np

from tilerank.buffers import DType
from tilerank.cluster.budget import Resources
from tilerank.pipelines.engine import costs, rates
from tilerank.pipelines.engine.costs import Candidates, Numbers
from tilerank.pipelines.engine.stage import Operand, Schedule, Stage, Target, Tiling
from tilerank.pipelines.factored.streamed import MultiplyFactors
from tilerank.pipelines.product.arithmetic import carried_dtype
from tilerank.storage.core.grid import cut
from tilerank.storage.core.view import Window
from tilerank.storage.stores.bllr.records import parts
from tilerank.storage.stores.bllr.source import FactorSource
from tilerank.storage.stores.bllr.store import FactorStore
from tilerank.units import KiB, MiB, ceil_div, count


def plan_factored(left: Window, right: Window, target: Target, resources: Resources) -> Stage:
    """Plan a product of which one operand is factors. If it has several outputs, they add up."""
    inner = left.shape[1]
    partial = Target(carried_dtype([left.dtype, right.dtype], target.dtype))
    for length in sorted({max(1, ceil_div(inner, 4**step)) for step in range(6)}, reverse=True):
        with suppress(costs.NoRoomError):  # The inner dimension is split only to fit.
            return _plan(left, right, target if length >= inner else partial, resources, length)
    raise costs.NoRoomError


class Factors(FactorSource):
    """Stored factors as a source whose products are planned without forming the matrix."""

    plan_product = staticmethod(plan_factored)


def _streaming_memory(
    factors: Window, rows: Numbers, inner: Numbers, columns: Numbers, work: DType, threads: int
) -> Numbers:
    """What multiplying a part of the factors holds, besides its operand."""
    store = _store(factors)
    outputs, inputs = _touched(factors, 0, rows), _touched(factors, 1, inner)
    # Each thread has a sum, and the temporaries of one block.
    lengths = inputs + rows + threads * (outputs + 3 * max(store.grid.block))
    routing = 48 * (rows + inner) + 8 * sum(factors.base.shape) * (store.orders[0] is not None)
    each = store.reader_memory + 4 * MiB
    return lengths * columns * float(work.itemsize) + routing + threads * each


def _card_memory(
    factors: Window, rows: Numbers, inner: Numbers, columns: Numbers, work: DType
) -> Numbers:
    """Return what a GPU holds: the operand, the sum, and a few blocks with their temporaries."""
    store = _store(factors)
    lengths = _touched(factors, 0, rows) + _touched(factors, 1, inner) + 6 * max(store.grid.block)
    return (lengths * columns + 6 * int(store.numbers.max())) * work.itemsize + 16 * KiB


def _store(factors: Window) -> FactorStore:
    assert isinstance(factors.base, FactorSource)
    return factors.base.store


def _touched(factors: Window, axis: int, length: Numbers) -> Numbers:
    """Bound the total side of the blocks that `length` of the window's rows, or columns, lie in."""
    store = _store(factors)
    block, whole = factors.orient(store.grid.block)[axis], factors.orient(store.grid.shape)[axis]
    spread = block if store.orders[0] is not None else min(block, abs(factors.spans[axis].step))
    return np.minimum(whole, length * float(spread) + 2 * block)


def _plan(left: Window, right: Window, target: Target, resources: Resources, length: int) -> Stage:
    """Plan the product with its inner dimension cut into parts of that length."""
    shape, flipped = (left.shape[0], right.shape[1]), not isinstance(left.base, Factors)
    factors, other = (right.T, left.T) if flipped else (left, right)
    store, work = _store(factors), carried_dtype([left.dtype, right.dtype], target.dtype)
    inner = tuple(cut(range(left.shape[1]), length)) or (range(0),)
    tiles = Candidates.of(shape, target, smallest=1)
    sides = np.minimum(tiles.rows, max(1, shape[0])), np.minimum(tiles.cols, max(1, shape[1]))
    rows, columns = sides[::-1] if flipped else sides
    total = np.maximum(1, np.multiply(*tiles.grid(shape)) * len(inner))
    files = tiles.files(shape) * len(inner)
    on_card = _card_memory(factors, rows, length, columns, work)

    share = _touched(factors, 0, rows) * _touched(factors, 1, length)
    share = share / np.prod(store.grid.shape, dtype=float)
    stored = np.minimum(1, share * (1 + store.symmetric))
    numbers = store.numbers.sum() + store.symmetric * np.triu(store.numbers, 1).sum()
    flops = 2.0 * numbers * parts(store.dtype) * parts(work) * share * columns
    size, seconds = costs.read_cost(other, (length, length), (columns, columns))
    passes = np.ceil(factors.shape[0] / rows)
    read = total * stored * store.nbytes + size * passes
    all_flops = flops / columns * other.shape[1] * passes * len(inner)
    alone = stored * store.nbytes * rates.DECODE_SECONDS
    alone = alone + share * store.grid.blocks * rates.FACTORED_BLOCK_SECONDS

    def priced(schedule: Schedule) -> costs.Price:
        """The schedule's threads share a task's blocks, so BLAS itself gets one."""
        threads = schedule.threads
        held = _streaming_memory(factors, rows, length, columns, work, threads)
        held = held + length * columns * work.itemsize + other.base.profile.memory
        held = held + tiles.write_memory(target, resources)
        each = (alone + flops / rates.FACTORED_FLOPS) / (1 + 0.7 * (threads - 1))
        each = each + (seconds * passes + tiles.write_seconds(shape, target)) / total
        rounds = np.ceil(total / (schedule.tasks * resources.workers))
        time = costs.duration(each, each, read / resources.workers, held, rounds) * tiles.handicap
        needs = held, time, read, on_card, threads * 4 * MiB, all_flops
        return costs.Price(total, files, *needs, at_risk=each * (target.kind == "zarr"))

    among = (s for s in costs.schedules(resources) if s.threads == 1 or not resources.gpu)
    best = costs.choose(resources, among, priced)
    threads = best.schedule.threads
    return Stage(
        "multiply",
        MultiplyFactors(work, target.dtype, flipped, threads),
        (Operand(left, (True, False)), Operand(right, (False, True))),
        target,
        Tiling(shape, *tiles.choice(best.index[0]), inner),
        best.placed(resources),
        best.cost,
        "multiply",
        [f"by the factors of {store.folder}, in {work}, {count(threads, 'thread')} a task"],
    )
