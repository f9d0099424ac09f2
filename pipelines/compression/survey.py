"""What a sample of the blocks tells: the norm, symmetry, the best block size, and what to expect.

A sample is compressed exactly as the whole would be, each block weighted by what it stands for.
"""

from dataclasses import dataclass
from functools import partial
from math import prod

import numpy as np

from tilerank.pipelines.compression import sampling
from tilerank.pipelines.compression.allocation import Outcome, Tables, allocate
from tilerank.pipelines.compression.factoring import AsymmetricError
from tilerank.pipelines.compression.goal import Aim, Goal
from tilerank.pipelines.compression.ledger import OFFER
from tilerank.pipelines.compression.sampling import Weights
from tilerank.pipelines.compression.search import Search
from tilerank.pipelines.compression.setting import Setting
from tilerank.pipelines.compression.tiling import plan_sample
from tilerank.storage.bllr.records import DENSE

_SMALL = 2**19
"""Entries of a matrix that is cheaper to try whole than to reason about."""


@dataclass
class Survey:
    """Block sizes are positions in `setting.grids`."""

    setting: Setting
    effort: int = 1

    def __post_init__(self) -> None:
        setting = self.setting
        self.start = setting.request.start(setting.grids)
        self.whole = setting.window.size <= _SMALL
        self.finest = max(0, self.start - 1)
        self.weights = self._draw(self.finest, 2)
        try:
            norms = self._run(self.start, self._at(self.start), None, setting.checked)
        except AsymmetricError:
            setting.symmetric = False
            norms = self._run(self.start, self._at(self.start), None)
        self.magnitude = allocate(norms).magnitude

    def predict(self, size: int, goal: Goal, weights: Weights | None = None) -> Outcome:
        setting, grid = self.setting, self.setting.grids[size]
        run = partial(self._run, size, weights or self._at(size))
        search = Search(run, setting.request.aim, setting.window.size, self.magnitude)
        if goal.kind == "tol":
            return search.once(goal.value)
        return search.meet(goal, setting.request.budget(grid), 1e-3)[0]

    def best_size(self, goal: Goal) -> int:
        """Climb from the usual size while the sample shows a gain beyond its own noise."""
        size, last = self.start, len(self.setting.grids) - 1
        if not last:
            return size
        here = self.predict(size, goal)
        if goal.kind == "ratio":  # Sizes rank alike for a fixed error, which is quicker to try.
            goal = Goal("tol", float(np.clip(here.error, 1e-14, 0.9)))
            here = self.predict(size, goal)
        best, gain, total = size, 1.0, 1.0
        for step in (1,) if goal.kind == "rank" else (1, -1):
            for other in range(size + step, last + 1 if step > 0 else -1, step):
                one, two = self._compare(other - step, other, goal, here)
                total *= _gain(goal, one, two)
                if total > gain * (1.01 if self.whole else 1.2):
                    best, gain = other, total
                # Larger blocks may show a low rank that none of the smaller ones has.
                elif step < 0 or goal.kind == "rank" or not _is_dense(two):
                    break
            if best != size:
                break
            total = 1.0
        return best

    def _compare(self, one: int, two: int, goal: Goal, first: Outcome) -> tuple[Outcome, Outcome]:
        if one == self.start:
            return first, self.predict(two, goal)
        finer = min(one, two)
        drawn, counts = self._draw(finer, 1), self.setting.grids[finer].counts
        a, b = (
            self.predict(k, goal, sampling.coarsened(drawn, counts, k - finer)) for k in (one, two)
        )
        return a, b

    def _draw(self, size: int, rows: int) -> Weights:
        grid = self.setting.grids[size]
        if self.whole:
            return sampling.everything(grid.counts)
        rows *= self.effort * int(np.clip(prod(grid.counts) // 4096, 1, 3))
        return sampling.draw(grid.counts, rows, 4, self.setting.request.aim.seed)

    def _at(self, size: int) -> Weights:
        counts = self.setting.grids[self.finest].counts
        if size < self.finest:
            return self._draw(size, 2)
        return sampling.coarsened(self.weights, counts, size - self.finest)

    def _run(self, size: int, weights: Weights, aim: Aim | None, checked: bool = False) -> Tables:
        setting = self.setting
        weights = sampling.folded(weights) if setting.symmetric else weights
        kernel = setting.kernel(setting.grids[size], aim, checked)
        stage = plan_sample(setting.window, kernel, list(weights), setting.free(kernel.grid))
        setting.planner.include(stage)
        offers = np.frombuffer(b"".join(setting.work.runner.summarise(stage)), OFFER)
        table = sampling.weighted(offers, weights, kernel.grid.counts)
        return lambda: [table]


def _gain(goal: Goal, before: Outcome, after: Outcome) -> float:
    """At a fixed rank, larger blocks are a gain only where they cost next to no accuracy."""
    if goal.kind == "rank" and after.error > 1.1 * before.error + 1e-6:
        return 0.0
    return (before.size + 1) / (after.size + 1)


def _is_dense(outcome: Outcome) -> bool:
    dense = outcome.taken["entry"][:, DENSE] > 0
    return bool(outcome.taken["size"][dense].sum() > 0.9 * outcome.size)
