"""Y = F X with the factors in memory, stacked so that a few large products do the work.

All the vectors that meet one segment of rows form one basis, and likewise for columns. A product
projects each segment of X on its basis, hands each coefficient to its term's other vector, and
expands. In a symmetric matrix, rows and columns share their bases.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from tilerank.buffers import Array, DType, allocate, carve
from tilerank.pipelines.factored import scaling
from tilerank.pipelines.factored.streamed import sides
from tilerank.storage.bllr.store import FactorStore


@dataclass(frozen=True)
class _Side:
    """The rows of the matrix, or its columns."""

    segments: list[slice]
    bases: list[Array]
    slots: list[slice]
    """Where each basis's coefficients lie among those of the side."""
    partners: Array
    """For each coefficient, the position of the same term's on the other side."""
    order: Array | None

    @cached_property
    def positions(self) -> Array:
        assert self.order is not None
        return np.argsort(self.order)

    @staticmethod
    def of(edges: tuple[int, ...], counts: Array, order: Array | None, dtype: DType) -> "_Side":
        ends, lengths = [0, *counts.cumsum().tolist()], np.diff(edges)
        buffer, bases = allocate(int(counts @ lengths) * dtype.itemsize), []
        for count, length in zip(counts.tolist(), lengths.tolist(), strict=True):
            bases.append(carve(buffer, (count, length), dtype))
            buffer = buffer[bases[-1].nbytes :]
        segments, slots = ([slice(*pair) for pair in pairwise(cuts)] for cuts in (edges, ends))
        return _Side(segments, bases, slots, np.empty(ends[-1], np.intp), order)


def resident_memory(store: FactorStore, dtype: DType) -> int:
    objects = 400 * (int(store.dense.sum()) + sum(store.grid.counts))
    return int(store.numbers.sum()) * dtype.itemsize + 16 * int(store.terms.sum()) + objects


def column_memory(store: FactorStore, work: DType) -> int:
    """What a product holds for each column that it takes at once."""
    return (2 * sum(store.grid.shape) + 4 * int(store.terms.sum())) * work.itemsize


class Resident:
    def __init__(self, store: FactorStore, dtype: DType) -> None:
        self.dtype, self.symmetric, self.shift = dtype, store.symmetric, scaling.shift(store)
        grid, down, across = store.grid, store.terms.sum(axis=1), store.terms.sum(axis=0)
        if store.symmetric:
            rows = cols = _Side.of(grid.row_edges, down + across, store.orders[0], dtype)
            used = [[0] * len(down)] * 2
        else:
            rows = _Side.of(grid.row_edges, down, store.orders[0], dtype)
            cols = _Side.of(grid.col_edges, across, store.orders[1], dtype)
            used = [[0] * len(down), [0] * len(across)]
        self.rows, self.cols = rows, cols
        self.dense: list[tuple[int, int, Array]] = []

        def stack(axis: int, block: int, vectors: Array) -> Array:
            side, start = (rows, cols)[axis], used[axis][block]
            used[axis][block] = stop = start + len(vectors)
            side.bases[block][start:stop] = vectors
            return np.arange(start, stop) + side.slots[block].start

        everything = store.needed(np.ones(grid.counts, bool))
        for block in store.blocks(everything, dtype):
            left, right = sides(block, self.shift)
            if right is None:
                self.dense.append((block.i, block.j, left.T))
                continue
            if store.symmetric and block.i == block.j:
                left /= 2  # It is applied both as it is and transposed.
            ours, theirs = stack(0, block.i, left), stack(1, block.j, right)
            rows.partners[ours], cols.partners[theirs] = theirs, ours

    def multiply(self, x: Array, work: DType, transposed: bool) -> Array:
        """F x or Fᵀ x, less the shift."""
        outputs, inputs = (self.cols, self.rows) if transposed else (self.rows, self.cols)
        x = np.ascontiguousarray(x if inputs.order is None else x[inputs.order], work)
        result: Array = np.empty((outputs.segments[-1].stop, x.shape[1]), work)
        x, y = (scaling.as_factors_see_it(array, self.dtype) for array in (x, result))
        found = np.empty((len(inputs.partners), x.shape[1]), self.dtype)
        for segment, basis, slot in zip(inputs.segments, inputs.bases, inputs.slots, strict=True):
            np.matmul(basis, x[segment], out=found[slot])
        for segment, basis, slot in zip(
            outputs.segments, outputs.bases, outputs.slots, strict=True
        ):
            np.matmul(basis.T, found[outputs.partners[slot]], out=y[segment])
        for i, j, block in self.dense:
            down, across, mirrored = (
                self.rows.segments[i],
                self.cols.segments[j],
                self.symmetric and i != j,
            )
            if mirrored or not transposed:
                y[down] += block @ x[across]
            if mirrored or transposed:
                y[across] += block.T @ x[down]
        if outputs.order is not None:
            result = result[outputs.positions]
        return result
