"""What a streamed compression asks of the model: arrays in, and arrays out.

A batch's activations, or the gradient at them, are the array `hidden/N` of a bundle.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tilerank.buffers import Array, empty
from tilerank.cluster.cpu import trim_heap
from tilerank.cluster.executor import Tick
from tilerank.errors import ArgumentError
from tilerank.pipelines.models.adapter.agreement import Agreement
from tilerank.pipelines.models.adapter.batches import Answer, Batch
from tilerank.pipelines.models.adapter.checkpoint import SLAB, StoredWeight
from tilerank.pipelines.models.adapter.segments import FRONT, Fitted, Segments
from tilerank.pipelines.models.bundles import Bundles
from tilerank.pipelines.models.streamed.metrics import FLOAT, Metric, panels, rooted
from tilerank.units import MiB, ceil_div

_ASIDE = 10
_SURVEYED = 4096
"""Tokens whose gradients measure what each layer's errors cost."""
_BATCH_ENTRIES, _LOGITS = 2**22, 2**23
_EVEN = 0.2
"""The share of a vocabulary's weight that goes to all tokens alike, since many are never seen."""
_NOTHING = torch.empty(0)


class Passes:
    def __init__(self, segments: Segments, batches: Sequence[Batch]) -> None:
        self.segments, texts = segments, _sequences(batches, segments.model)
        self.vocabulary: int = segments.check(texts[0][None, :4]).shape[1]
        sides = [
            side
            for k in range(segments.tail)
            for w in segments.weights[k]
            for side in w.window.shape
        ]
        self.widest = max(sides)
        self.width: int = segments.model.get_input_embeddings().embedding_dim
        aside = texts[min(len(texts) - 1, _ASIDE // 2) :: _ASIDE] if texts[1:] else []
        fitting = [text for text in texts if not any(text is other for other in aside)]
        surveyed = fitting[:: ceil_div(sum(map(len, fitting)), _SURVEYED)]
        most = min(2048, _BATCH_ENTRIES // self.widest)
        self.surveyed, self.fitting, self.aside = (
            _batched(x, most) for x in (surveyed, fitting, aside)
        )

    def memory(self, panel: int) -> int:
        """The most that a pass holds, if a covariance's panels are up to that wide."""
        tokens = max(batch.numel() for batch in self.fitting + self.surveyed + self.aside)
        gradients = sum(batch.numel() for batch in self.surveyed) * self.width
        layers = max(
            self.segments.weights.values(), key=lambda ws: sum(w.window.shape[1] for w in ws)
        )
        squares = [
            (p.stop - p.start) ** 2 for w in layers for p in panels(w.window.shape[1], panel)
        ]
        block = max(
            sum(w.window.size for w in self.segments.weights[k]) for k in range(self.segments.tail)
        )
        running = tokens * (8 * self.widest + 16 * self.width)
        entries = max(sum(squares) + max(max(squares), running), running + block // 4)
        return 4 * (max(entries, 6 * _LOGITS + 2 * max(squares)) + gradients + 2 * SLAB) + 64 * MiB

    @torch.no_grad()
    def advanced(
        self,
        segment: int,
        tokens: Tensor,
        number: int,
        inputs: Bundles | None,
        fitted: Fitted,
        tick: Tick,
    ) -> dict[str, Array]:
        """The output of a segment for the batch of that number."""
        output = self.segments.run(segment, tokens, _hidden(inputs, number), fitted)
        return {f"hidden/{number}": output.numpy()}

    @torch.no_grad()
    def moments(self, block: int, inputs: Bundles, panel: int, tick: Tick) -> dict[str, Array]:
        """The column metrics of a block's layers, from all the tokens."""
        sums = _Sums(panel)
        for number, tokens in enumerate(self.fitting):
            self.segments.run(block, tokens, _hidden(inputs, number), None, sums.observe)
            sums.finish_batch(tick, self.fitting)
        return sums.metrics(self.segments.weights[block])

    def gradients(
        self,
        segment: int,
        inputs: Bundles | None,
        later: Bundles | None,
        ends: Bundles | None,
        panel: int,
        tick: Tick,
    ) -> dict[str, Array]:
        """The whole metrics of a segment's layers, and the gradients at its input.

        Gradients are those of tokens drawn from the model's own predictions, so their squares
        estimate the Fisher information. The tail leaves its sums for the front, as `ends`.
        """
        sums, found, tail = _Sums(panel), {}, self.segments.tail
        for number, tokens in enumerate(self.surveyed):
            hidden = _hidden(inputs, number).requires_grad_(segment != FRONT)
            if segment == tail:
                generator = torch.Generator().manual_seed(number)
                for some in hidden.flatten(0, 1).split(max(1, _LOGITS // self.vocabulary)):
                    logits = self.segments.logits(some, None, sums.observe)
                    logits.backward(_drawn(logits.detach(), generator))
                    tick(0)
            else:
                output = self.segments.run(segment, tokens, hidden, None, sums.observe)
                output.backward(_hidden(later, number))
            if hidden.grad is not None:
                found[f"hidden/{number}"] = hidden.grad.numpy()
            sums.finish_batch(tick, self.surveyed)
        if segment == tail:
            return found | sums.unfinished()
        if ends:
            sums.merge(ends, self.segments.weights[segment])
        return found | sums.metrics(self.segments.weights[segment])

    @torch.no_grad()
    def judged(self, outputs: Bundles, first: int, fitted: Fitted, tick: Tick) -> Agreement:
        """From batch `first` on, the last block's `outputs` are those of the text that was set
        aside: in the compressed model, and then in the dense one."""
        agreement, size = Agreement(), max(1, _LOGITS // self.vocabulary // 2)
        for number, tokens in enumerate(self.aside, first):
            ours, dense = (
                _hidden(outputs, number + k)[:, :-1].flatten(0, 1) for k in (0, len(self.aside))
            )
            for a, b, following in zip(
                *(x.split(size) for x in (dense, ours, tokens[:, 1:].flatten())), strict=True
            ):
                wanted, found = self.segments.logits(a), self.segments.logits(b, fitted)
                agreement.add([Answer(wanted, True)], [Answer(found, True)])
                agreement.predict(wanted, found, following)
                tick(len(a) / len(dense) / len(self.aside))
        return agreement


def _hidden(bundles: Bundles | None, number: int) -> Tensor:
    return torch.from_numpy(bundles[f"hidden/{number}"]) if bundles else _NOTHING.clone()


def _drawn(logits: Tensor, generator: torch.Generator) -> Tensor:
    """The gradient of the loss, for a token drawn from each row's own distribution."""
    chances = logits.softmax(1)
    points = torch.rand(len(chances), 1, generator=generator)
    tokens = torch.searchsorted(chances.cumsum(1), points).clamp_(max=chances.shape[1] - 1)
    return chances.scatter_add_(1, tokens, -torch.ones_like(points))


@dataclass
class _Sums:
    """Of each layer, the two sides of its metric."""

    panel: int
    columns: dict[str, list[Array]] = field(default_factory=dict)
    rows: dict[str, Any] = field(default_factory=lambda: defaultdict(float))
    owners: dict[str, str] = field(default_factory=dict)
    tokens: int = 0
    last: tuple[Tensor, str] | None = None

    def observe(self, weight: StoredWeight, x: Tensor, y: Tensor) -> None:
        name = weight.name
        if x.is_floating_point():
            is_shared = self.last is not None and self.last[0] is x
            self.last = self.last if self.last and is_shared else (x, name)
            self.owners[name] = self.last[1]
            if not is_shared:
                self._add(name, x.detach())
        if y.requires_grad:
            y.register_hook(partial(self._felt, weight, None if x.is_floating_point() else x))

    def finish_batch(self, tick: Tick, batches: Sequence[Tensor]) -> None:
        self.last, self.tokens = None, sum(batch.numel() for batch in batches)
        trim_heap()
        tick(1 / len(batches))

    def unfinished(self) -> dict[str, Array]:
        found = {f"{name}/rows": rows.numpy() for name, rows in self.rows.items()}
        for name, owner in self.owners.items():
            found |= {f"{name}/{k}": panel for k, panel in enumerate(self.columns[owner])}
        return found

    def merge(self, tail: Bundles, weights: Sequence[StoredWeight]) -> None:
        """Add the tail's uses of these weights. With rows that sum to 1, the columns simply add."""
        for name, (height, width) in ((w.name, w.window.shape) for w in weights):
            moments, rows = self._moments(name, width), torch.zeros(height, dtype=torch.float64)
            uses = [(self.rows.get(name), moments)]
            if f"{name}/rows" in tail:
                stored = [tail[f"{name}/{k}"] for k in range(len(moments))]
                uses.append((torch.from_numpy(tail[f"{name}/rows"]), stored))
            for own, sums in uses:
                if own is not None and (total := float(own.sum())):
                    rows += own * sum(float(each.trace()) for each in sums)
                    for panel, each in zip(moments, sums, strict=True):
                        np.multiply(each, total, out=each)
                        panel += 0 if each is panel else each
            self.rows[name] = (1 - _EVEN) * rows / (rows.sum() or 1) + _EVEN / height
            self.owners[name] = name

    def metrics(self, weights: Sequence[StoredWeight]) -> dict[str, Array]:
        """A layer that no token has reached counts as costing nothing."""
        found: dict[str, Array] = {}
        for name, (height, width) in ((w.name, w.window.shape) for w in weights):
            if (owner := self.owners.get(name, name)) == name:
                found |= rooted(name, self._moments(name, width), self.tokens)
            rows = (torch.zeros(height) + self.rows[name]) / (2 * self.tokens**2)
            found |= Metric.arrays(name, owner, rows.numpy())
        return found

    def _moments(self, name: str, width: int) -> list[Array]:
        if name not in self.columns:
            sides = (len(range(width)[span]) for span in panels(width, self.panel))
            self.columns[name] = [empty((side, side), FLOAT) for side in sides]
            for panel in self.columns[name]:
                panel.fill(0)
        return self.columns[name]

    def _add(self, name: str, x: Tensor) -> None:
        x = x.reshape(-1, width := x.shape[-1])
        for panel, span in zip(self._moments(name, width), panels(width, self.panel), strict=True):
            torch.from_numpy(panel).addmm_(x[:, span].T, x[:, span])

    def _felt(self, weight: StoredWeight, indices: Tensor | None, gradient: Tensor) -> None:
        squares = gradient.reshape(-1, gradient.shape[-1]).square()
        if indices is None:
            self.rows[weight.name] += squares.sum(0).double()
            return
        self._add(weight.name, gradient)
        self.rows[weight.name] += (
            indices.flatten().bincount(minlength=weight.window.shape[0]).double()
        )


def _sequences(batches: Sequence[Batch], model: Any) -> list[Tensor]:
    """The tokens of each sample, without padding."""
    found, size = list[Tensor](), model.get_input_embeddings().num_embeddings
    longest = getattr(model.config, "max_position_embeddings", None) or 2048
    for batch in batches:
        named = batch if isinstance(batch, dict) else {"input_ids": batch}
        tokens = named.get("input_ids", torch.ones(1)).cpu()
        if tokens.is_floating_point() or not 0 <= tokens.min() <= tokens.max() < size:
            raise ArgumentError(
                f"A calibration batch has no input_ids below {size:,}. Give a text file, or what "
                "the model's tokenizer returns."
            )
        mask = named.get("attention_mask", torch.ones_like(tokens)).cpu() != 0
        for row, is_text in zip(*map(torch.atleast_2d, (tokens.long(), mask)), strict=True):
            found += [text for text in row[is_text].split(min(longest, 2048)) if len(text) > 1]
    if not found:
        raise ArgumentError("The calibration data has no text of two tokens or more. Give more.")
    return found


def _batched(texts: Sequence[Tensor], most: int) -> list[Tensor]:
    """Texts of equal length go together, up to that many tokens."""
    groups = groupby(sorted(texts, key=len), len)
    return [b for n, same in groups for b in torch.stack([*same]).split(max(1, most // n))]
