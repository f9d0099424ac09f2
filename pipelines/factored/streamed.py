"""Y = F X with the factors read from their store, a block at a time.

A block of rank r and shape m × n takes 2r(m + n) flops for each column of X.
"""

from dataclasses import dataclass

import numpy as np

from tilerank.buffers import Array, DType, empty
from tilerank.cluster.cpu import CPU
from tilerank.cluster.device import Device, Resident
from tilerank.cluster.executor import Tick
from tilerank.pipelines.engine.stage import Task
from tilerank.pipelines.factored import scaling
from tilerank.sharing import share
from tilerank.storage.core.view import Window, load
from tilerank.storage.stores.bllr.source import FactorSource, Selection


@dataclass(frozen=True)
class MultiplyFactors:
    work: DType
    result: DType
    on_the_right: bool
    """Whether the factors are the right operand: X F = (Fᵀ Xᵀ)ᵀ."""
    threads: int
    """The number of threads that share the blocks, each with a sum of its own."""

    def __call__(self, task: Task) -> Array:
        left, right = task.operands
        factors, other = (right.T, left.T) if self.on_the_right else (left, right)
        y = self.multiply(factors, load(other, self.work), task.device, task.tick)
        return y.T if self.on_the_right else y

    def multiply(self, factors: Window, x: Array, device: Device, tick: Tick) -> Array:
        source, (out_axis, in_axis) = factors.base, factors.orient((0, 1))
        assert isinstance(source, FactorSource)
        store, (rows, cols) = source.store, factors.spans
        outputs = _TouchedBlocks(source, out_axis, source.select(out_axis, rows))
        inputs = _TouchedBlocks(source, in_axis, source.select(in_axis, cols))
        dtype, shift = scaling.factor_dtype(store, self.work), scaling.shift(store)
        spread = CPU.zeros((inputs.length, x.shape[1]), self.work)
        spread[inputs.places] = x
        scaling.begun(spread, shift)
        pieces = inputs.split(device.upload(scaling.as_factors_see_it(spread, dtype)))
        wanted = outputs.touched[:, None] & inputs.touched
        needed = store.needed(wanted.T if factors.transposed else wanted)
        sizes = store.sizes[*needed.T]

        shape = outputs.length, x.shape[1] * self.work.itemsize // dtype.itemsize
        totals = [device.zeros(shape, dtype) for _ in range(self.threads)]
        cuts = sizes.cumsum().searchsorted(np.arange(1, self.threads) / self.threads * sizes.sum())

        def add_up(thread: int) -> None:
            sums = outputs.split(totals[thread])
            for block in store.blocks(np.split(needed, cuts)[thread], dtype):
                i, j, (left, right) = block.i, block.j, scaling.sides(block, shift, device)
                mirrored = store.symmetric and i != j
                if (mirrored or not factors.transposed) and i in sums and j in pieces:
                    sums[i] += left.T.dot(pieces[j] if right is None else right.dot(pieces[j]))
                if (mirrored or factors.transposed) and j in sums and i in pieces:
                    inner = left.dot(pieces[i])
                    sums[j] += inner if right is None else right.T.dot(inner)
                tick(1 / len(needed))

        share(add_up, range(self.threads), self.threads)
        total, *others = totals
        for other in others:
            total += other
        total = device.download(total).view(self.work)
        y = np.take(total, outputs.places, 0, empty((len(rows), x.shape[1]), self.work), "clip")
        return scaling.finished(y, x, shift, self.result)


class _TouchedBlocks:
    """The blocks that a selection touches along one axis, laid end to end."""

    def __init__(self, source: FactorSource, axis: int, selection: Selection) -> None:
        self.touched = selection.touched
        self.lengths = source.store.grid.sides[axis].ravel() * self.touched
        self.starts = self.lengths.cumsum() - self.lengths
        self.places = self.starts[selection.blocks] + selection.offsets
        self.length = int(self.lengths.sum())

    def split(self, array: Resident) -> dict[int, Resident]:
        starts, stops = self.starts.tolist(), (self.starts + self.lengths).tolist()
        return {b: array[starts[b] : stops[b]] for b in np.flatnonzero(self.touched).tolist()}
