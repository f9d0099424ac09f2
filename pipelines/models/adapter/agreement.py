"""How alike two models answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import exp, sqrt
from typing import Any

import torch
from torch import Tensor, nn

from tilerank.pipelines.models.adapter.batches import Answer, Batch, answers
from tilerank.pipelines.models.adapter.examples import is_causal


@dataclass
class Agreement:
    """Running totals of how closely a compressed model's outputs follow the dense model's."""

    answers: int = 0
    choices: int = 0
    """The number of answers with several outputs, for which the largest can be compared."""
    same: int = 0
    difference: float = 0
    norm: float = 0
    tokens: int = 0
    losses: tuple[float, float, float] = 0, 0, 0
    """Each model's loss and the KL divergence from the dense one, summed over the tokens."""

    def add(self, dense: Sequence[Answer], compressed: Sequence[Answer]) -> None:
        for (wanted, is_logits), (found, _) in zip(dense, compressed, strict=True):
            found = found.to(wanted.device)
            self.answers += len(wanted)
            if wanted.shape[1] > 1:
                self.choices += len(wanted)
                self.same += int((wanted.argmax(1) == found.argmax(1)).sum())
            wanted, found = (v.where(wanted.isfinite(), 0) for v in (wanted, found))
            if is_logits:  # Adding a constant to logits changes no prediction.
                wanted, found = (v - v.mean(1, keepdim=True) for v in (wanted, found))
            self.difference += float((wanted - found).square().sum())
            self.norm += float(wanted.square().sum())

    def compare(self, dense: nn.Module, compressed: nn.Module, batch: Batch) -> None:
        wanted, found = answers(dense, batch), answers(compressed, batch)
        self.add(wanted, found)
        named = batch if isinstance(batch, dict) else {"input_ids": batch}
        if is_causal(dense) and named.get("input_ids") is not None:
            tokens = named["input_ids"].to(wanted[0].values.device)
            mask = named.get("attention_mask")
            is_text = torch.ones_like(tokens, dtype=torch.bool)
            if mask is not None and mask.shape == tokens.shape:
                is_text = mask.to(tokens.device) != 0
            samples = is_text.nonzero()[:, 0]
            if len(samples) == len(wanted[0].values):
                goes_on = (samples[1:] == samples[:-1]).nonzero()[:, 0]
                logits = (each[0].values[goes_on] for each in (wanted, found))
                self.predict(next(logits), next(logits), tokens[is_text][goes_on + 1].long())

    def predict(self, dense: Tensor, compressed: Tensor, following: Tensor) -> None:
        """Add the losses of two causal models, from their logits and the tokens that did follow."""
        wanted, found = dense.log_softmax(1), compressed.to(dense.device).log_softmax(1)
        losses = [-each.gather(1, following[:, None]).sum() for each in (wanted, found)]
        losses.append(found.sub_(wanted).mul_(wanted.exp_()).nan_to_num_(0).sum().neg())
        a, b, c = (old + float(new) for old, new in zip(self.losses, losses, strict=True))
        self.tokens, self.losses = self.tokens + len(following), (a, b, c)

    def facts(self) -> dict[str, Any]:
        """Return the totals as the fields of a report."""
        found: dict[str, Any] = {"agreement": self.share, "output_error": self.error}
        if self.tokens:
            before, after, kl = (total / self.tokens for total in self.losses)
            found |= {"perplexity_before": exp(min(before, 700)), "kl_divergence": max(kl, 0)}
            found["perplexity_after"] = exp(min(after, 700))
        return found | {"answers": self.answers}

    @property
    def share(self) -> float | None:
        return self.same / self.choices if self.choices else None

    @property
    def error(self) -> float | None:
        return sqrt(self.difference / (self.norm or 1)) if self.answers else None
