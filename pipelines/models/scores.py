"""A task's score from each sample's counts, and how sure a difference between two is."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilerank.buffers import Array

_RESAMPLINGS = 2000


@dataclass(frozen=True)
class Score:
    metric: str
    """The name of the score. Accuracy and F1 are in percent."""
    counts: Array
    """For each sample, its part of the numerator and of the denominator."""

    @property
    def value(self) -> float:
        return float(self._of(self.counts.sum(axis=0)))

    def change_from(self, other: "Score") -> tuple[float, float]:
        """The 95% interval of the difference, by a paired bootstrap over the samples."""
        rng, size, changes = np.random.default_rng(0), len(self.counts), []
        for _ in range(_RESAMPLINGS):
            times = np.bincount(rng.integers(size, size=size), minlength=size)
            changes.append(self._of(times @ self.counts) - other._of(times @ other.counts))
        low, high = np.percentile(changes, [2.5, 97.5])
        return float(low), float(high)

    def _of(self, totals: Array) -> float:
        ratio = totals[0] / (totals[1] or 1)
        return float(np.exp(min(ratio, 700)) if self.metric == "perplexity" else 100 * ratio)


def entities(tags: Sequence[str]) -> set[tuple[str, int, int]]:
    """Return the kind, start and end of each tagged entity. As in CoNLL, a stray I- begins one."""
    found, kind, start = set(), "", 0
    for position, tag in enumerate([*tags, "O"]):
        if not kind or tag != f"I-{kind}":
            if kind:
                found.add((kind, start, position))
            kind, start = tag[2:] if tag[:2] in ("B-", "I-") else "", position
    return found
