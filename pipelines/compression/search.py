"""From a goal to the offers that meet it.

Blocks are factored before the matrix's norm is known, or the error that a ratio allows, so a pass
aims at an estimate. The allocation then shows the truth. Where the two are far apart the pass is
repeated, since the offers were too coarse, or in types wider than they need be.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import inf, log2

from tilerank.pipelines.compression.allocation import Outcome, Tables, allocate
from tilerank.pipelines.compression.goal import Aim, Goal, coarse

Pass = Callable[[Aim], Tables]

HEADROOM = 0.995
"""Of the tolerance. The rest absorbs the rounding of a product in the matrix's own precision."""
_MOST_PASSES = 5
_FINEST = -53.0


@dataclass(frozen=True)
class Search:
    run: Pass
    base: Aim
    entries: int
    magnitude: float
    """An estimate of the base-2 logarithm of the norm."""

    def meet(self, goal: Goal, budget: float, guess: float) -> tuple[Outcome, Aim]:
        """For a ratio, `budget` is the bytes that it allows, and `guess` the error expected."""
        if goal.kind == "rank":
            aim = replace(self.base, rank=int(goal.value))
            return allocate(self.run(aim)), aim
        if goal.kind == "tol":
            return self.tolerance(goal.value)
        return self._size(budget, guess)

    def aim(self, accuracy: float, magnitude: float) -> Aim:
        """`accuracy` is the base-2 logarithm of a relative error."""
        level = coarse(accuracy + magnitude - log2(self.entries) / 2)
        return replace(self.base, level=level, reach=64.0 * self.entries)

    def once(self, tolerance: float) -> Outcome:
        """One pass, that trusts the estimate of the norm."""
        limit = HEADROOM * tolerance
        return allocate(self.run(self.aim(log2(limit), self.magnitude)), limit)

    def tolerance(self, tolerance: float) -> tuple[Outcome, Aim]:
        limit = HEADROOM * tolerance
        aim = self.aim(log2(limit), self.magnitude - 0.15)
        outcome = allocate(self.run(aim), limit)
        right = self.aim(log2(limit), outcome.magnitude)
        failed = outcome.bound > limit and aim.level > right.level
        if outcome.magnitude > -inf and (failed or not -2 <= aim.level - right.level <= 0.5):
            return allocate(self.run(right), limit), right
        return outcome, aim

    def _size(self, budget: float, guess: float) -> tuple[Outcome, Aim]:
        """Accuracies here are base-2 logarithms of relative errors.

        Offers go a little past their aim, and every bit of aim widens some terms, so the least
        error comes from aiming just above it. In a fixed type, aiming too low costs only time.
        """
        offset, least, most = (-0.75, 0.0, 8.0) if self.base.width else (0.25, -0.85, 1.0)
        accuracy, magnitude = max(_FINEST, log2(guess or 2**_FINEST) + offset), self.magnitude
        low, high, best = _FINEST - 1, 0.0, None
        for _ in range(_MOST_PASSES):
            aim = replace(self.aim(min(accuracy, 0), magnitude), reach=inf)
            outcome = allocate(self.run(aim), size=budget)
            if best is None or outcome.error < best[0].error:
                best = outcome, aim
            if not outcome.error:
                break
            magnitude, reached = outcome.magnitude, log2(outcome.error)
            accuracy = aim.level + log2(self.entries) / 2 - magnitude
            unspent = outcome.exhausted and outcome.size < 0.99 * budget
            if reached - accuracy > most:
                low, accuracy = accuracy, accuracy + 0.7 * (reached + offset - accuracy)
            elif (reached - accuracy < least or unspent) and accuracy > _FINEST:
                # The error of most matrices falls about geometrically with the bytes.
                hoped = min(reached, accuracy - 1) * budget / max(1.0, outcome.size)
                high, accuracy = accuracy, max(_FINEST, hoped + offset)
            else:
                break
            accuracy = accuracy if low < accuracy < high else (low + high) / 2
        assert best is not None
        return best
