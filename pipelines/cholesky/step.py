"""The tasks of one step of the block low-rank Cholesky factorization.

Step s makes block column s − 1 below its diagonal. The task that has the first of those blocks goes
on to factor diagonal block s, so no core waits for that alone.

A block is truncated before its triangular solve, and later steps use it as it was stored. So its
error is exactly that of the same block of K − L Lᴴ, and the blocks' errors add in squares.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import chain

import numpy as np

from tilerank.buffers import Array, allocate, carve, scale
from tilerank.cluster import lapack
from tilerank.cluster.cpu import CPU
from tilerank.cluster.device import Resident
from tilerank.pipelines.cholesky.pivots import factor_or_breakdown
from tilerank.pipelines.cholesky.truncation import RoundedBlock, Truncation, sketched, stored_dense
from tilerank.pipelines.cholesky.updates import FinishedBlocks, TermSum, Updates
from tilerank.pipelines.compression.candidate_table import OFFER, CandidateTable, joined
from tilerank.pipelines.compression.rank_candidates import ROUNDING
from tilerank.pipelines.compression.svd import EPSILON, Decomposer
from tilerank.pipelines.engine.stage import Task
from tilerank.pipelines.kernels.skeletons import Skeletons
from tilerank.storage.commit.parts import Part
from tilerank.storage.core.view import read_into
from tilerank.storage.stores.bllr import records
from tilerank.storage.stores.bllr.records import DENSE, Terms

SQUARES_IN_A_PART = 7
"""The most that a task's records take, in dense blocks."""
SAFE_SHARE = 0.01
"""The error that a block should have, as a share of the smallest eigenvalue.

An allowance of more than ten times that stops the attempt.
"""
_FAR_SKETCH, _NEAR_SKETCH = 16, 36
"""The number of random vectors in the first sketch of a far block, and of a near one."""


class TaskStatus(IntEnum):
    """How a task ended. Each status comes with up to three numbers."""

    DONE = 0
    """It comes with the diagonal block's smallest eigenvalue and log-determinant, if it has one."""
    BREAKDOWN = 1
    """A pivot failed. It comes with the row in the blocks' order, the pivot, and K's entry."""
    TOO_LOOSE = 2
    """The blocks' errors are not small beside an eigenvalue. It comes with that eigenvalue."""
    TOO_LARGE = 3
    """Far blocks have turned out to have high ranks, so each needs a task of its own."""


class StoppedError(Exception):
    """A task stopped early. Its arguments are a `TaskStatus` and the numbers that go with it.

    Tasks return these in their summaries, since Dask would log an exception.
    """


@dataclass(frozen=True)
class ColumnStep:
    """The kernel of one step. A tile's rows are blocks of L, and its column is the step's number.

    A task's summary lists the blocks that it stored, and then its `TaskStatus` as four floats.
    """

    finished: FinishedBlocks
    allowance: float
    """The error that a block may have, in the Frobenius norm."""
    exponent: int
    """K is scaled by 2 to this power, as are all other values here."""
    nugget: Array
    """The values to add to the diagonal of this step's diagonal block."""
    skeletons: Skeletons | None
    capacity: int
    """The most terms of earlier columns that a task holds at once."""

    def __call__(self, task: Task) -> Part:
        work, step, rows = _ColumnTask(self, task), task.tile.cols.start, task.tile.rows
        try:
            last = work.column(step - 1, rows) if step else None
            facts = work.diagonal(step, last) if rows.start == step else (np.inf, 0.0)
        except StoppedError as stopped:
            return Part(np.array([*stopped.args, 0, 0, 0][:4], float).tobytes())
        status = np.array([TaskStatus.DONE, *facts, 0]).tobytes()
        return Part(joined(work.table.tables).tobytes() + status, work.table.payload)


@dataclass
class _ColumnTask:
    """The buffers of one task, and the blocks that it has made."""

    step: ColumnStep
    task: Task
    table: CandidateTable = field(init=False)

    def __post_init__(self) -> None:
        tile, finished = self.task.tile, self.step.finished
        self.grid, self.dtype, self.device = finished.grid, finished.dtype, self.task.device
        self.table = CandidateTable((tile.rows.start, tile.cols.start))
        self.square = self.grid.block[0] ** 2 * self.dtype.itemsize
        self.buffers = np.split(allocate(3 * self.square), 3)

    def column(self, j: int, rows: range) -> Terms:
        """Make the blocks of column j in those rows, and return the terms of the first."""
        step, skeletons = self.step, self.step.skeletons
        truncation = Truncation(step.finished.diagonal(j), step.allowance)
        updates = Updates(step.finished, j, j, step.capacity)
        is_far = skeletons.far(j) if skeletons else np.zeros(rows.stop, bool)
        for group in updates.groups(rows):
            first, *later = updates.batches(group)
            sums = dict(zip(group, updates.of(group, first), strict=True))
            far = {i: sums[i] for i in group if is_far[i] and not later}
            made = dict(self._far(j, far, truncation)) if far else {}
            for i in group:
                if skeletons and not later and i not in far:
                    made |= self._sketched(j, i, sums[i], truncation)
                rest = (updates.of(group, batch)[0] for batch in later)
                self._add(
                    j, i, *(made.get(i) or self._measured(j, i, chain([sums[i]], rest), truncation))
                )
                self.task.tick(1 / (len(rows) + 1))
        entry, record = self.table.tables[0]["entry"][0], np.frombuffer(self.table.payload[0], "u1")
        rank = records.term_counts(entry, len(truncation.pivots)).item()
        shape = self.grid.block_shape(j, rows.start)
        u, v = (np.empty((rank, side), self.dtype) for side in shape)
        records.decode_many(
            record, entry, np.zeros(1, int), first_block := Terms(u, np.empty(rank), v)
        )
        return first_block

    def diagonal(self, j: int, last: Terms | None) -> tuple[float, float]:
        """Factor diagonal block j, and return its smallest eigenvalue and its log-determinant.

        `last` is the block to its left in L, which this task has just made.
        """
        step, values, top = self.step, self._entries(j, j), self.grid.row_edges[j]
        values.ravel()[:: len(values) + 1] += step.nugget
        norm, entries = CPU.squared_norms(values[None]).item(), values.diagonal().real.copy()
        if last:
            updates, block = Updates(step.finished, j, j - 1, step.capacity), range(j, j + 1)
            core = last.u.conj() @ last.u.T * -last.s[:, None] * last.s
            sums = (updates.of(block, batch)[0] for batch in updates.batches(block))
            updated = self._updated(values, chain(sums, [TermSum(last.v.conj(), core @ last.v)]))
            values = self.device.download(updated)
        np.copyto(upper := carve(self.buffers[1], values.shape, self.dtype), values)
        if breakdown := factor_or_breakdown(upper.T, entries):
            row, pivot = breakdown
            raise StoppedError(TaskStatus.BREAKDOWN, top + row, pivot, entries.item(row))
        logdet = 2 * np.log(upper.diagonal().real).sum()
        error = 2 * ROUNDING[4] * values.trace().real * values.diagonal().real.max()
        is_coarse = error <= (step.allowance / 8) ** 2
        record, kept = stored_dense(upper, 4 if is_coarse else 8, triangle=True)
        least = _least_eigenvalue(kept.T)
        if step.allowance > max(10 * SAFE_SHARE * least, EPSILON * entries.min()):
            raise StoppedError(TaskStatus.TOO_LOOSE, least)
        if not (step.skeletons and is_coarse):
            values -= np.matmul(kept.conj().T, kept, out=upper)
            error = CPU.squared_norms(values[None]).item()
        self._add(j, j, record._replace(error=error), norm)
        return least, logdet

    def _entries(self, j: int, i: int) -> Array:
        """Read block (j, i) of Kᵀ, which is the conjugate of K, and scale it."""
        (window,), spans = self.task.operands, self.grid.span(range(j, j + 1), range(i, i + 1))
        values = carve(self.buffers[0], self.grid.block_shape(j, i), self.dtype)
        read_into(window[spans], values, allocate(window.base.profile.workspace))
        return scale(
            np.conj(values, out=values) if self.dtype.kind == "c" else values, self.step.exponent
        )

    def _updated(self, values: Array, sums: Iterable[TermSum]) -> Resident:
        device = self.device
        block = device.upload(values)
        for left, right in sums:
            device.gemm(device.upload(left).T, device.upload(right), block)
        return block

    def _measured(
        self, j: int, i: int, sums: Iterable[TermSum], truncation: Truncation
    ) -> tuple[RoundedBlock, float]:
        """Truncate a block by the SVD of `compress`, and measure its error on every entry.

        Returns its record, and the squared norm of K's own block.
        """
        device, share, values = self.device, np.full(1, self.step.allowance**2), self._entries(j, i)
        norm, block = CPU.squared_norms(values[None]).item(), self._updated(values, sums)
        norms, most = device.squared_norms(block[None]), min(block.shape) // 2
        if not norms.item() < 1e100:  # If K is positive definite, no block outgrows its diagonal.
            raise StoppedError(TaskStatus.BREAKDOWN, self.grid.row_edges[i], -np.inf, np.inf)
        spares = [device.spare(carve(b, (1, *block.shape), self.dtype)) for b in self.buffers[1:]]
        decomposer = Decomposer(block[None], norms, spares, [(j, i)], device)
        for found in decomposer.to_accuracy(np.arange(1), share, share, np.full(1, most)):
            for _, record, product in truncation.low_rank(found):
                device.gemm(device.upload(-product.left).T, device.upload(product.right), block)
                return record._replace(error=device.squared_norms(block[None]).item()), norm
        return truncation.dense(device.download(block)), norm

    def _sketched(
        self, j: int, i: int, update: TermSum, truncation: Truncation
    ) -> Iterator[tuple[int, tuple[RoundedBlock, float]]]:
        """Truncate a near block from a sketch, which only estimates its error.

        Yields its row with what `_measured` returns, or nothing if its rank is too high.
        """
        block = [(values := self._entries(j, i),), (update.left.T, update.right)]
        for found in sketched([block], self.step.allowance / 3, _NEAR_SKETCH, (j, i), self.device):
            for _, record, _ in truncation.low_rank(found):
                yield i, (record, CPU.squared_norms(values[None]).item())

    def _far(
        self, j: int, updates: dict[int, TermSum], truncation: Truncation
    ) -> Iterator[tuple[int, tuple[RoundedBlock, float]]]:
        """Truncate far blocks from their skeletons, without forming them.

        Yields as `_sketched` does, for each block whose rank is low enough.
        """
        step, rows, skeletons = self.step, list(updates), self.step.skeletons
        assert skeletons
        own, blocks, norms = skeletons[j], [], []
        for i, update in updates.items():
            core = scale(skeletons.core(own, other := skeletons[i]), step.exponent)
            blocks.append([(own.basis.T, core, other.basis), (update.left.T, update.right)])
            norms.append(float(np.vdot(core, core)))
        for found in sketched(blocks, step.allowance / 3, _FAR_SKETCH, (j, rows[0]), self.device):
            for k, record, _ in truncation.low_rank(found):
                # The usual error is far below the worst proxy point's, and the allowance has room.
                error = record.error + np.ldexp(skeletons.error(j, rows[k]) / 4, step.exponent) ** 2
                yield rows[k], (record._replace(error=error), norms[k])

    def _add(self, j: int, i: int, block: RoundedBlock, norm: float) -> None:
        offer, weight = np.zeros((1, 1), OFFER), 1 + (i != j)
        offer["block"], offer["size"] = j * self.grid.counts[1] + i, len(block.record)
        offer["entry"][..., : DENSE + 1] = block.entry
        offer["norm"], offer["error"] = weight * norm, weight * block.error
        self.table.add(offer, [block.record])
        if self.table.size > SQUARES_IN_A_PART * self.square:
            raise StoppedError(TaskStatus.TOO_LARGE)


def _least_eigenvalue(lower: Array) -> float:
    """Estimate the smallest eigenvalue of L Lᴴ from above, by inverse iteration."""
    x = np.random.default_rng(0).standard_normal((len(lower), 1)).astype(lower.dtype)
    for transposed in (False, True) * 3:
        x /= np.linalg.norm(x)
        lapack.substitute(lower, x, transposed)
        np.conj(x, out=x)
    return float(np.linalg.norm(x) ** -2)
