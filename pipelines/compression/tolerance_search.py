"""From a goal to the offers that meet it.

Blocks are factored before the matrix's norm is known, or the error that a ratio allows, so a pass
aims at an estimate. The allocation then shows the truth. Where the two are far apart the pass is
repeated, since the offers were too coarse, or in types wider than they need be.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import inf, log2
from typing import NamedTuple

from tilerank.pipelines.compression.allocation import Allocation, Tables, allocate
from tilerank.pipelines.compression.goal import Aim, Goal, coarse

Pass = Callable[[Aim], Tables]

HEADROOM = 0.995
"""The share of the tolerance that is used. The rest absorbs the rounding of a later product."""
_MOST_PASSES = 5
_FINEST = -53.0


class _AimRange(NamedTuple):
    """How far, in bits, the aim of a pass for a ratio may lie above the error that it reaches."""

    finest: float
    best: float
    coarsest: float


# Offers go about a bit past their aim, and a finer aim widens some terms. In a fixed type, it costs
# only time.
_FREE_TYPES, _FIXED_TYPE = _AimRange(-1, 0.25, 0.85), _AimRange(-inf, -0.75, 0)


@dataclass(frozen=True)
class ToleranceSearch:
    run: Pass
    base: Aim
    entries: int
    magnitude: float
    """An estimate of the base-2 logarithm of the norm."""

    def meet(self, goal: Goal, budget: float, guess: float) -> tuple[Allocation, Aim]:
        """Find the offers that meet the goal, and return them with the aim of their pass.

        For a ratio, `budget` is the bytes that it allows, and `guess` the error expected.
        """
        if goal.kind == "rank":
            aim = replace(self.base, rank=int(goal.value))
            return allocate(self.run(aim)), aim
        if goal.kind == "tol":
            return self.tolerance(goal.value)
        return self._size(budget, guess)

    def aim(self, accuracy: float, magnitude: float) -> Aim:
        """Make the aim for a relative error and a norm, both given as base-2 logarithms."""
        level = coarse(accuracy + magnitude - log2(self.entries) / 2)
        return replace(self.base, level=level, reach=64.0 * self.entries)

    def once(self, tolerance: float) -> Allocation:
        """Meet a tolerance by a single pass, which trusts the estimate of the norm."""
        limit = HEADROOM * tolerance
        return allocate(self.run(self.aim(log2(limit), self.magnitude)), limit)

    def tolerance(self, tolerance: float) -> tuple[Allocation, Aim]:
        """Meet a tolerance, with a second pass if the estimate of the norm was far off."""
        limit = HEADROOM * tolerance
        aim = self.aim(log2(limit), self.magnitude - 0.15)
        outcome = allocate(self.run(aim), limit)
        right = self.aim(log2(limit), outcome.magnitude)
        failed = outcome.bound > limit and aim.level > right.level
        if outcome.magnitude > -inf and (failed or not -2 <= aim.level - right.level <= 0.5):
            return allocate(self.run(right), limit), right
        return outcome, aim

    def _size(self, budget: float, guess: float) -> tuple[Allocation, Aim]:
        """Search for the aim that gives the least error within a budget of bytes.

        Accuracies here are base-2 logarithms of relative errors.
        """
        accepted = _FIXED_TYPE if self.base.width else _FREE_TYPES
        accuracy, magnitude = (
            max(_FINEST, log2(guess or 2**_FINEST) + accepted.best),
            self.magnitude,
        )
        too_fine, too_coarse = -inf, inf
        passes: list[tuple[Allocation, Aim]] = []
        while len(passes) < _MOST_PASSES:
            aim = replace(self.aim(min(accuracy, 0), magnitude), reach=inf, narrower=True)
            outcome = allocate(self.run(aim), size=budget)
            passes.append((outcome, aim))
            if not outcome.error:
                break
            magnitude, reached = outcome.magnitude, log2(outcome.error)
            aimed = aim.level + log2(self.entries) / 2 - magnitude
            unspent = outcome.exhausted and outcome.size < 0.99 * budget
            if aimed - reached < accepted.finest:
                # Narrower types will lower the error, so stop short of it.
                too_fine, accuracy = aimed, aimed + 0.7 * (reached + accepted.best - aimed)
            elif (aimed - reached > accepted.coarsest or unspent) and aimed > _FINEST:
                # The error of most matrices falls about geometrically with the bytes.
                hoped = min(reached, aimed - 1) * budget / max(1.0, outcome.size)
                too_coarse, accuracy = aimed, max(_FINEST, hoped + accepted.best)
            else:
                break
            if (quarter := (too_coarse - too_fine) / 4) < inf:
                accuracy = min(max(accuracy, too_fine + quarter), too_coarse - quarter)
        return min(passes, key=lambda found: found[0].error)
