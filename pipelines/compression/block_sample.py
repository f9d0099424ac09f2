"""What a sample of the blocks tells: the norm, symmetry, the best block size, and what to expect.

A sample is compressed exactly as the whole would be, each block weighted by what it stands for.
"""

from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from math import prod

import numpy as np

from tilerank.pipelines.compression import sampling
from tilerank.pipelines.compression.allocation import Allocation, Tables, allocate
from tilerank.pipelines.compression.candidate_table import OFFER
from tilerank.pipelines.compression.factoring import AsymmetricError
from tilerank.pipelines.compression.goal import Aim, Goal
from tilerank.pipelines.compression.plan import CompressionPlan
from tilerank.pipelines.compression.sampling import Weights
from tilerank.pipelines.compression.tiling import plan_sample
from tilerank.pipelines.compression.tolerance_search import ToleranceSearch
from tilerank.storage.stores.bllr.records import DENSE

_SMALL = 2**19
"""Up to this many entries, the sample is the whole matrix."""
_NOISE = 1.2
"""A gain up to this factor may be only the noise of the sample."""
_WORTH_A_STEP = 1.03
_COARSE = 0.01
"""If a ratio reaches an error below this, block sizes are compared at that tolerance instead.

They come out in the same order, and a tolerance is quicker to try.
"""


@dataclass
class BlockSample:
    """Compresses a sample of the blocks. A block size is given as a position in `plan.grids`."""

    plan: CompressionPlan
    effort: int = 1
    known: dict[tuple[int, Goal], Allocation] = field(default_factory=dict)

    def __post_init__(self) -> None:
        plan = self.plan
        self.start = plan.request.start(plan.grids)
        self.whole = plan.window.size <= _SMALL
        self.finest = max(0, self.start - 1)
        self.weights = self._draw(self.finest, 2)
        try:
            norms = self._run(self.start, self._at(self.start), None, plan.checked)
        except AsymmetricError:
            plan.symmetric = False
            norms = self._run(self.start, self._at(self.start), None)
        self.magnitude = allocate(norms).magnitude

    def predict(self, size: int, goal: Goal) -> Allocation:
        if (size, goal) not in self.known:
            self.known[size, goal] = self._try(size, goal, self._at(size))
        return self.known[size, goal]

    def _try(self, size: int, goal: Goal, weights: Weights) -> Allocation:
        plan, grid = self.plan, self.plan.grids[size]
        run = partial(self._run, size, weights)
        search = ToleranceSearch(run, plan.request.aim, plan.window.size, self.magnitude)
        if goal.kind == "tol":
            return search.once(goal.value)
        return search.meet(goal, plan.request.budget(grid), 1e-3)[0]

    def best_size(self, goal: Goal) -> int:
        """Choose a block size. It leaves the usual one only for a gain beyond the sample's noise.

        Larger sizes are tried first, and smaller ones only if none of those gains.
        """
        if len(self.plan.grids) == 1:
            return 0
        if goal.kind == "ratio" and (error := self.predict(self.start, goal).error) < _COARSE:
            goal = Goal("tol", max(error, 1e-14))
        larger = self._climb(range(self.start, len(self.plan.grids)), goal)
        if larger != self.start or goal.kind == "rank":
            return larger
        return self._climb(range(self.start, -1, -1), goal)

    def _climb(self, sizes: range, goal: Goal) -> int:
        """Step through the sizes for as long as each step gains, and return the best."""
        best, record, total = self.start, 1.01 if self.whole else _NOISE, 1.0
        for one, two in pairwise(sizes):
            before, after = self._compare(one, two, goal)
            total *= (gain := _gain(goal, before, after))
            if total > record:
                best, record = two, 1.01 * total
            # Larger blocks may show a low rank that none of the smaller ones has.
            hidden = two > one and goal.kind == "tol" and _is_dense(after)
            if gain < _WORTH_A_STEP and not (hidden or (self.whole and two > one)):
                break
        return best

    def _compare(self, one: int, two: int, goal: Goal) -> tuple[Allocation, Allocation]:
        if one == self.start:
            return self.predict(one, goal), self.predict(two, goal)
        finer = min(one, two)
        drawn, counts = self._draw(finer, 1), self.plan.grids[finer].counts
        a, b = (
            self._try(k, goal, sampling.coarsened(drawn, counts, k - finer)) for k in (one, two)
        )
        return a, b

    def _draw(self, size: int, rows: int) -> Weights:
        grid = self.plan.grids[size]
        if self.whole:
            return sampling.everything(grid.counts)
        rows *= self.effort * int(np.clip(prod(grid.counts) // 4096, 1, 3))
        return sampling.draw(grid.counts, rows, 4, self.plan.request.aim.seed)

    def _at(self, size: int) -> Weights:
        counts = self.plan.grids[self.finest].counts
        if size < self.finest:
            return self._draw(size, 2)
        return sampling.coarsened(self.weights, counts, size - self.finest)

    def _run(self, size: int, weights: Weights, aim: Aim | None, checked: bool = False) -> Tables:
        plan = self.plan
        weights = sampling.folded(weights) if plan.symmetric else weights
        kernel = plan.kernel(plan.grids[size], aim, checked)
        stage = plan_sample(plan.window, kernel, list(weights), plan.free(kernel.grid))
        offers = np.frombuffer(b"".join(plan.job.summarise(stage)), OFFER)
        table = sampling.weighted(offers, weights, kernel.grid.counts)
        return lambda: [table]


def _gain(goal: Goal, before: Allocation, after: Allocation) -> float:
    """Return the factor by which `after` is better than `before`.

    It compares bytes, or for a ratio the correct digits, which grow about as the bytes do.
    """
    if goal.kind == "ratio":
        old, new = np.log(np.clip([before.error, after.error], 1e-15, 1 - 1e-9))
        return float(new / old)
    # At a fixed rank, larger blocks are a gain only where they cost next to no accuracy.
    if goal.kind == "rank" and after.error > 1.1 * before.error + 1e-6:
        return 0.0
    return (before.size + 1) / (after.size + 1)


def _is_dense(outcome: Allocation) -> bool:
    dense = outcome.taken["entry"][:, DENSE] > 0
    return bool(outcome.taken["size"][dense].sum() > 0.9 * outcome.size)
