"""Plan a product with block low-rank factors. Arithmetic only: no I/O.

Every task reads all the factors that its rows touch, so tiles are as tall and as wide as memory
allows. In a reordered matrix any few rows touch every block.
"""

from dataclasses import dataclass

import numpy as np

from tilerank.buffers import DType
from tilerank.cluster.budget import Resources
from tilerank.pipelines.engine import costs
from tilerank.pipelines.engine.costs import Candidates, Numbers
from tilerank.pipelines.engine.stage import Cost, Operand, Schedule, Stage, Target, Tiling
from tilerank.pipelines.factored.streamed import MultiplyFactors
from tilerank.pipelines.product.arithmetic import carried_dtype
from tilerank.storage.core.grid import cut
from tilerank.storage.core.view import Window
from tilerank.storage.stores.bllr.records import parts
from tilerank.storage.stores.bllr.source import FactorSource
from tilerank.storage.stores.bllr.store import FactorStore
from tilerank.units import KiB, MiB, ceil_div, count

_DECODE_SECONDS = 0.7e-9
_BLOCK_SECONDS = 50e-6
_CORE_FLOPS = 30e9


def plan_factored(left: Window, right: Window, target: Target, resources: Resources) -> Stage:
    """If the stage has several outputs, their sum is the product."""
    inner = left.shape[1]
    found: list[Stage] = []
    partial = Target(carried_dtype([left.dtype, right.dtype], target.dtype))
    for length in sorted({max(1, ceil_div(inner, 4**step)) for step in range(6)}, reverse=True):
        search = _Tiler(left, right, target if length >= inner else partial, resources, length)
        alone = (s for s in costs.schedules(resources) if s.threads == 1 or not resources.gpu)
        found += filter(None, map(search.best, alone))
        if found:  # The inner dimension is split only to fit.
            return min(found, key=lambda stage: stage.cost.seconds)
    raise costs.NoRoomError


class Factors(FactorSource):
    """Products with them never form the matrix."""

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
    """On a GPU: the operand, the sum, and a few blocks with their temporaries."""
    store = _store(factors)
    lengths = _touched(factors, 0, rows) + _touched(factors, 1, inner) + 6 * max(store.grid.block)
    return (lengths * columns + 6 * int(store.numbers.max())) * work.itemsize + 16 * KiB


def _store(factors: Window) -> FactorStore:
    assert isinstance(factors.base, FactorSource)
    return factors.base.store


def _touched(factors: Window, axis: int, length: Numbers) -> Numbers:
    """The rows, or columns, of the blocks that this many of the window's lie in."""
    store = _store(factors)
    block, whole = factors.orient(store.grid.block)[axis], factors.orient(store.grid.shape)[axis]
    spread = block if store.orders[0] is not None else min(block, abs(factors.spans[axis].step))
    return np.minimum(whole, length * float(spread) + 2 * block)


@dataclass
class _Tiler:
    left: Window
    right: Window
    target: Target
    resources: Resources
    length: int
    """Of a part of the inner dimension."""

    def best(self, schedule: Schedule) -> Stage | None:
        """The schedule's threads share a task's blocks, so BLAS itself gets one."""
        tasks, threads = schedule.tasks, schedule.threads
        left, right, target, resources = self.left, self.right, self.target, self.resources
        shape, flipped = (left.shape[0], right.shape[1]), not isinstance(left.base, Factors)
        factors, other = (right.T, left.T) if flipped else (left, right)
        store, work = _store(factors), carried_dtype([left.dtype, right.dtype], target.dtype)
        inner = tuple(cut(range(left.shape[1]), self.length)) or (range(0),)
        tiles = Candidates.of(shape, target, smallest=1)
        sides = np.minimum(tiles.rows, max(1, shape[0])), np.minimum(tiles.cols, max(1, shape[1]))
        rows, columns = sides[::-1] if flipped else sides
        total = np.maximum(1, np.multiply(*tiles.grid(shape)) * len(inner))

        held = _streaming_memory(factors, rows, self.length, columns, work, threads)
        on_card = _card_memory(factors, rows, self.length, columns, work)
        held = held + self.length * columns * work.itemsize + other.base.profile.memory
        held = held + tiles.write_memory(target, resources)
        at_once = np.minimum(tasks, total)
        memory = at_once * held + costs.bookkeeping(
            total, tiles.files(shape) * len(inner), resources
        )

        share = (
            _touched(factors, 0, rows)
            * _touched(factors, 1, self.length)
            / np.prod(store.grid.shape, dtype=float)
        )
        stored = np.minimum(1, share * (1 + store.symmetric))
        numbers = store.numbers.sum() + store.symmetric * np.triu(store.numbers, 1).sum()
        flops = 2.0 * numbers * parts(store.dtype) * parts(work) * share * columns
        size, seconds = costs.read_cost(other, (self.length,) * 2, (columns, columns))
        passes = np.ceil(factors.shape[0] / rows)
        each = stored * store.nbytes * _DECODE_SECONDS + share * store.grid.blocks * _BLOCK_SECONDS
        each = (each + flops / _CORE_FLOPS) / (1 + 0.7 * (threads - 1))
        each = each + (seconds * passes + tiles.write_seconds(shape, target)) / total
        read = total * stored * store.nbytes + size * passes
        rounds = np.ceil(total / (tasks * resources.workers))
        price = costs.duration(each, each, read / resources.workers, held, rounds) * tiles.handicap
        best = costs.cheapest(price, costs.fits(resources, memory, at_once * on_card))
        if best is None:
            return None
        work_done = int(flops[best] / columns[best] * other.shape[1] * passes[best] * len(inner))
        retained = int(at_once[best]) * threads * 4 * MiB
        return Stage(
            "multiply",
            MultiplyFactors(work, target.dtype, flipped, threads),
            (Operand(left, (True, False)), Operand(right, (False, True))),
            target,
            Tiling(shape, *tiles.choice(best[0]), inner),
            costs.schedule(resources, int(at_once[best]), on_card[best]),
            Cost(int(memory[best]), int(read[best]), float(price[best]), work_done, retained),
            "multiply",
            [f"by the factors of {store.folder}, in {work}, {count(threads, 'thread')} a task"],
        )
