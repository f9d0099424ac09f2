"""How alike two models answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import sqrt

from tilerank.pipelines.models.adapter.batches import Answer


@dataclass
class Agreement:
    answers: int = 0
    choices: int = 0
    """The answers that have several outputs, and so a largest."""
    same: int = 0
    difference: float = 0
    norm: float = 0

    def add(self, dense: Sequence[Answer], compressed: Sequence[Answer]) -> None:
        for (wanted, is_logits), (found, _) in zip(dense, compressed, strict=True):
            found = found.to(wanted.device)
            self.answers += len(wanted)
            if wanted.shape[1] > 1:
                self.choices += len(wanted)
                self.same += int((wanted.argmax(1) == found.argmax(1)).sum())
            wanted, found = (v.where(wanted.isfinite(), 0) for v in (wanted, found))
            if is_logits:  # Their mean means nothing.
                wanted, found = (v - v.mean(1, keepdim=True) for v in (wanted, found))
            self.difference += float((wanted - found).square().sum())
            self.norm += float(wanted.square().sum())

    @property
    def share(self) -> float | None:
        return self.same / self.choices if self.choices else None

    @property
    def error(self) -> float | None:
        return sqrt(self.difference / (self.norm or 1)) if self.answers else None
