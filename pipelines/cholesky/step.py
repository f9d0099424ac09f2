"""The tasks of one step of the block low-rank Cholesky factorization.

Step s makes block column s − 1 below its diagonal. The task that has the first of those blocks goes
on to factor diagonal block s, so no core waits for that alone.

A block is truncated before its triangular solve, and later steps use it as it was stored. So its
error is exactly that of the same block of K − L Lᴴ, and the blocks' errors add in squares.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain

import numpy as np

from tilerank.buffers import Array, allocate, carve, scale
from tilerank.cluster import lapack
from tilerank.cluster.cpu import CPU
from tilerank.cluster.device import Resident
from tilerank.pipelines.cholesky.truncation import Rounded, rounded, sketched, stored_dense
from tilerank.pipelines.cholesky.updates import Finished, Sum, Updates
from tilerank.pipelines.compression.candidate_table import OFFER, CandidateTable, joined
from tilerank.pipelines.compression.rank_candidates import ROUNDING
from tilerank.pipelines.compression.svd import EPSILON, Decomposer
from tilerank.pipelines.engine.stage import Task
from tilerank.pipelines.kernels.skeletons import Skeletons
from tilerank.storage.commit.parts import Part
from tilerank.storage.core.view import read_into
from tilerank.storage.stores.bllr import records
from tilerank.storage.stores.bllr.records import DENSE, Terms

SQUARES_IN_A_PART = 4
"""The most that a task's records take, in dense blocks."""
SAFE_SHARE = 0.01
"""Of the smallest eigenvalue: what a block's error should be. Ten times as much is not accepted."""


class BreakdownError(Exception):
    """Its arguments are a row in the order of the blocks, its pivot, and its entry of K."""


class TooLooseError(Exception):
    """Its argument is an eigenvalue, beside which the blocks' errors are not small."""


class PartTooLargeError(Exception):
    """Far blocks have turned out to have high ranks, so each needs a task of its own."""


@dataclass(frozen=True)
class Step:
    """A tile's rows are blocks of L, and its one column is the number of the step.

    A summary is the offers that the task took, and then two floats: the smallest eigenvalue and
    the log-determinant of its diagonal block, if it has one.
    """

    finished: Finished
    allowance: float
    """The error that a block may have, in the Frobenius norm."""
    exponent: int
    """K is scaled by 2 to this power, as are all other values here."""
    nugget: Array
    """To be added to the diagonal block."""
    skeletons: Skeletons | None
    capacity: int

    def __call__(self, task: Task) -> Part:
        work, step, rows = _Work(self, task), task.tile.cols.start, task.tile.rows
        last = work.column(step - 1, rows) if step else None
        facts = work.diagonal(step, last) if rows.start == step else (np.inf, 0.0)
        summary = joined(work.table.tables).tobytes() + np.array(facts).tobytes()
        return Part(summary, work.table.payload)


@dataclass
class _Work:
    step: Step
    task: Task
    table: CandidateTable = field(init=False)

    def __post_init__(self) -> None:
        tile, finished = self.task.tile, self.step.finished
        self.grid, self.dtype, self.device = finished.grid, finished.dtype, self.task.device
        self.table = CandidateTable((tile.rows.start, tile.cols.start))
        self.square = self.grid.block[0] ** 2 * self.dtype.itemsize
        self.buffers = [allocate(self.square) for _ in range(3)]

    def column(self, j: int, rows: range) -> Terms:
        """Make those blocks of column j. Returns the first."""
        step, skeletons = self.step, self.step.skeletons
        pivots, updates = step.finished.diagonal(j), Updates(step.finished, j, j, step.capacity)
        is_far = skeletons.far(j) if skeletons else np.zeros(rows.stop, bool)
        own = skeletons[j] if skeletons and is_far[rows].any() else None
        # Only where the error is an estimate anyway may terms be dropped.
        negligible = 0.1 * step.allowance / (j + 1) ** 0.5 * bool(skeletons)
        for group in updates.groups(rows):
            batches = updates.of(group, negligible, dropped := np.zeros(len(group)))
            first, fits = next(batches), updates.fit(group)
            for slot, i in enumerate(group):
                if skeletons and own and is_far[i] and fits:
                    core = scale(skeletons.core(own, other := skeletons[i]), step.exponent)
                    sums = [Sum(own.basis, core @ other.basis), first[slot]]
                    norm, block = float(np.vdot(core, core)), self._far(sums, pivots, j, i)
                    more = np.ldexp(skeletons.error(j, i), step.exponent) ** 2
                else:
                    rest = (batch[slot] for batch in batches if not fits)
                    values = self._entries(j, i)
                    norm, more = CPU.squared_norms(values[None]).item(), 0.0
                    block = self._near(
                        self._updated(values, chain([first[slot]], rest)), pivots, j, i
                    )
                self._add(j, i, block._replace(error=block.error + more + dropped[slot]), norm)
                self.task.tick(1 / (len(rows) + 1))
        taken, record = self.table.tables[0][0], np.frombuffer(self.table.payload[0], np.uint8)
        lengths = np.array(self.grid.block_shape(j, rows.start)[1:])
        return records.decode_row(
            record, taken["entry"], taken["size"], len(pivots), lengths, self.dtype
        )

    def diagonal(self, j: int, last: Terms | None) -> tuple[float, float]:
        """Factor that block, given the one before it in its row of L."""
        step, values, top = self.step, self._entries(j, j), self.grid.row_edges[j]
        values.ravel()[:: len(values) + 1] += step.nugget
        norm, entries = CPU.squared_norms(values[None]).item(), values.diagonal().real.copy()
        if last:
            updates, block = Updates(step.finished, j, j - 1, step.capacity), range(j, j + 1)
            core = last.u.conj() @ last.u.T * -last.s[:, None] * last.s
            sums = (batch[0] for batch in updates.of(block, 0, np.zeros(1)))
            updated = self._updated(values, chain(sums, [Sum(last.v.conj(), core @ last.v)]))
            values = self.device.download(updated)
        np.copyto(upper := carve(self.buffers[1], values.shape, self.dtype), values)
        positive, pivots = lapack.potrf(upper.T), upper.diagonal().real
        is_sound = (np.arange(len(upper)) < positive) & (pivots**2 > 4 * EPSILON * entries)
        if not is_sound.all():
            at = int(is_sound.argmin())
            raise BreakdownError(
                top + at, pivots.item(at) ** (1 + (at < positive)), entries.item(at)
            )
        # Rounding the factor changes the block by about this much.
        is_coarse = 4 * ROUNDING[4] * (pivots @ pivots) * entries.max() <= (step.allowance / 8) ** 2
        record, lower = stored_dense(upper, 4 if is_coarse else 8, triangle=True)
        least = _least_eigenvalue(lower := lower.T)
        if step.allowance > max(10 * SAFE_SHARE * least, EPSILON * entries.min()):
            raise TooLooseError(least)
        values -= np.matmul(lower.conj(), lower.T, out=upper)
        self._add(j, j, record._replace(error=CPU.squared_norms(values[None]).item()), norm)
        return least, 2 * np.log(lower.diagonal().real).sum()

    def _entries(self, j: int, i: int) -> Array:
        """Block (j, i) of Kᵀ, which is the conjugate of K."""
        (window,), spans = self.task.operands, self.grid.span(range(j, j + 1), range(i, i + 1))
        values = carve(self.buffers[0], self.grid.block_shape(j, i), self.dtype)
        read_into(window[spans], values, allocate(window.base.profile.workspace))
        return scale(
            np.conj(values, out=values) if self.dtype.kind == "c" else values, self.step.exponent
        )

    def _updated(self, values: Array, sums: Iterable[Sum]) -> Resident:
        device = self.device
        block = device.upload(values)
        for left, right in sums:
            device.gemm(device.upload(left).T, device.upload(right), block)
        return block

    def _near(self, block: Resident, pivots: Array, j: int, i: int) -> Rounded:
        """By the block SVD of `compress`, with the error measured on every entry."""
        device, share = self.device, np.full(1, self.step.allowance**2)
        norms, most = device.squared_norms(block[None]), min(block.shape) // 2
        self._check_growth(norms.item(), i)
        spares = [device.spare(carve(b, (1, *block.shape), self.dtype)) for b in self.buffers[1:]]
        decomposer = Decomposer(block[None], norms, spares, [(j, i)], device)
        for found in decomposer.to_accuracy(np.arange(1), share, share, np.full(1, most)):
            terms = Terms(*(each[0] for each in found.terms))
            if made := rounded(terms, found.residual.item(), pivots, self.step.allowance):
                record, product = made
                device.gemm(device.upload(-product.left).T, device.upload(product.right), block)
                return record._replace(error=device.squared_norms(block[None]).item())
        return self._dense(device.download(block), pivots)

    def _far(self, sums: list[Sum], pivots: Array, j: int, i: int) -> Rounded:
        """From products of the sums with random vectors, without forming the block."""
        allowance, finished = self.step.allowance, self.step.finished
        guess = int(finished.counts(j, range(i, i + 1))[-2:].max(initial=8))
        found = sketched(sums, allowance / 4, guess, np.random.default_rng([j, i]), self.device)
        if found and (made := rounded(*found, pivots, allowance)):
            return made[0]
        values = carve(self.buffers[0], self.grid.block_shape(j, i), self.dtype)
        values.fill(0)
        return self._near(self._updated(values, sums), pivots, j, i)

    def _dense(self, values: Array, pivots: Array) -> Rounded:
        solved = np.conj(values, out=carve(self.buffers[1], values.shape, self.dtype))
        lapack.substitute(pivots, solved, transposed=False)
        np.conj(solved, out=solved)
        gain = (
            CPU.squared_norms(solved[None]).item() * np.vdot(pivots.T, pivots.T).real / len(pivots)
        )
        is_coarse = ROUNDING[4] * gain <= (self.step.allowance / 2) ** 2
        record, kept = stored_dense(solved, 4 if is_coarse else 8, triangle=False)
        values -= np.matmul(pivots.conj(), kept, out=solved)
        return record._replace(error=CPU.squared_norms(values[None]).item())

    def _check_growth(self, norm: float, i: int) -> None:
        if not norm < 1e100:  # No block of a positive definite matrix outgrows the diagonal.
            raise BreakdownError(self.grid.row_edges[i], -np.inf, np.inf)

    def _add(self, j: int, i: int, block: Rounded, norm: float) -> None:
        offer, weight = np.zeros((1, 1), OFFER), 1 + (i != j)
        offer["block"], offer["size"] = j * self.grid.counts[1] + i, len(block.record)
        offer["entry"][..., : DENSE + 1] = block.entry
        offer["norm"], offer["error"] = weight * norm, weight * block.error
        self.table.add(offer, [block.record])
        if self.table.size > SQUARES_IN_A_PART * self.square:
            raise PartTooLargeError


def _least_eigenvalue(lower: Array) -> float:
    """Of L Lᴴ, from above, by inverse iteration."""
    x = np.random.default_rng(0).standard_normal((len(lower), 1)).astype(lower.dtype)
    for transposed in (False, True) * 3:
        x /= np.linalg.norm(x)
        lapack.substitute(lower, x, transposed)
        np.conj(x, out=x)
    return float(np.linalg.norm(x) ** -2)
