"""Y = F X with the factors in memory, stacked so that a few large products do the work.

All the vectors that meet one segment of rows form one basis, and likewise for columns. A product
projects each segment of X on its basis, hands each coefficient to its term's other vector, and
expands. In a symmetric matrix, rows and columns share their bases.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from tilerank.buffers import Array, DType, carve
from tilerank.cluster.device import Device, Resident
from tilerank.pipelines.factored import scaling
from tilerank.sharing import share
from tilerank.storage.stores.bllr.store import FactorStore


@dataclass
class _Axis:
    """The factors' vectors along the rows of the matrix, or along its columns."""

    segments: list[slice]
    bases: list[Resident]
    slots: list[slice]
    """Where each basis's coefficients lie among those of the side."""
    partners: Resident
    """For each coefficient, the position of the same term's on the other side."""
    order: Array | None
    dense: list[list[tuple[int, Resident]]]
    """For each segment, its dense blocks, each with the other side's segment."""

    def places(self, i: int | None) -> Array | slice:
        """Return the user's indices of segment i, or of all the segments if i is None."""
        span = slice(None) if i is None else self.segments[i]
        return span if self.order is None else self.order[span]

    @staticmethod
    def of(
        edges: tuple[int, ...], counts: Array, order: Array | None, dtype: DType, device: Device
    ) -> "_Axis":
        ends, lengths = [0, *counts.cumsum().tolist()], np.diff(edges)
        buffer, bases = device.allocate(int(counts @ lengths) * dtype.itemsize), []
        for count, length in zip(counts.tolist(), lengths.tolist(), strict=True):
            bases.append(carve(buffer, (count, length), dtype))
            buffer = buffer[bases[-1].nbytes :]
        segments, slots = ([slice(*pair) for pair in pairwise(cuts)] for cuts in (edges, ends))
        return _Axis(
            segments, bases, slots, np.empty(ends[-1], np.intp), order, [[] for _ in bases]
        )


def resident_memory(store: FactorStore, dtype: DType) -> int:
    objects = 512 * (int(store.dense.sum()) + sum(store.grid.counts))
    return int(store.numbers.sum()) * dtype.itemsize + 16 * int(store.terms.sum()) + objects


def column_memory(store: FactorStore, work: DType) -> int:
    """What a product holds for each column that it takes at once."""
    return (3 * max(store.grid.shape) + 4 * int(store.terms.sum())) * work.itemsize


class ResidentFactors:
    """All the factors of a store, on a device, stacked into one basis for each segment."""

    def __init__(self, store: FactorStore, dtype: DType, device: Device) -> None:
        self.dtype, self.shift, self.numbers = dtype, scaling.shift(store), int(store.numbers.sum())
        grid, down, across = store.grid, store.terms.sum(axis=1), store.terms.sum(axis=0)
        if store.symmetric:
            rows = cols = _Axis.of(grid.row_edges, down + across, store.orders[0], dtype, device)
            used = [[0] * len(down)] * 2
        else:
            rows = _Axis.of(grid.row_edges, down, store.orders[0], dtype, device)
            cols = _Axis.of(grid.col_edges, across, store.orders[1], dtype, device)
            used = [[0] * len(down), [0] * len(across)]
        self.rows, self.cols = rows, cols

        def stack(axis: int, block: int, vectors: Resident) -> Array:
            side, start = (rows, cols)[axis], used[axis][block]
            used[axis][block] = stop = start + len(vectors)
            side.bases[block][start:stop] = vectors
            offset = side.slots[block].start
            return np.arange(offset + start, offset + stop)

        everything = store.needed(np.ones(grid.counts, bool))
        for block in store.blocks(everything, dtype):
            left, right = scaling.sides(block, self.shift, device)
            if right is None:
                rows.dense[block.i].append((block.j, left.T))
                if not (store.symmetric and block.i == block.j):
                    cols.dense[block.j].append((block.i, left))
                continue
            if store.symmetric and block.i == block.j:
                left /= 2  # It is applied both as it is and transposed.
            ours, theirs = stack(0, block.i, left), stack(1, block.j, right)
            rows.partners[ours], cols.partners[theirs] = theirs, ours
        for side in (rows,) if store.symmetric else (rows, cols):
            side.partners = device.upload(side.partners)

    def multiply(
        self, x: Array, out: Array, transposed: bool, device: Device, threads: int
    ) -> None:
        """Put F x or Fᵀ x in `out`, still to be scaled by `scaling.finished`.

        Threads share the segments. They call `dot`, which releases the GIL, as `@` does not when
        its result is short.
        """
        outputs, inputs = (self.cols, self.rows) if transposed else (self.rows, self.cols)
        pieces: dict[int, Resident] = {}
        work = out.dtype
        width = x.shape[1] * work.itemsize // self.dtype.itemsize
        found = device.xp.empty((len(inputs.partners), width), self.dtype)

        def prepared(places: Array | slice) -> Resident:
            piece = np.ascontiguousarray(x[places], work)
            piece = scaling.begun(piece.copy(), self.shift) if self.shift else piece
            return device.upload(scaling.as_factors_see_it(piece, self.dtype))

        # A GPU takes X and gives Y in one copy each. A core gathers only what it is about to use.
        is_gpu = device.xp is not np
        given = prepared(inputs.places(None)) if is_gpu else None
        sums = device.xp.empty((len(out), width), self.dtype) if is_gpu else None

        def project(j: int) -> None:
            pieces[j] = prepared(inputs.places(j)) if given is None else given[inputs.segments[j]]
            inputs.bases[j].dot(pieces[j], out=found[inputs.slots[j]])

        def expand(i: int) -> None:
            y = outputs.bases[i].T.dot(found[outputs.partners[outputs.slots[i]]])
            for j, block in outputs.dense[i]:
                y += block.dot(pieces[j])
            if sums is None:
                out[outputs.places(i)] = y.view(work)
            else:
                sums[outputs.segments[i]] = y

        share(project, range(len(inputs.bases)), threads)
        share(expand, range(len(outputs.bases))[::-1], threads)  # The last are still in the cache.
        if sums is not None:
            out[outputs.places(None)] = device.download(sums).view(work)
