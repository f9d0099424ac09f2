"""What a streamed compression asks of the model: arrays in, and arrays out.

A batch's activations, or the gradient at them, are the array `hidden/N` of a bundle.
"""

import inspect
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from tilerank.buffers import Array
from tilerank.cluster.cpu import trim_heap
from tilerank.cluster.executor import Tick
from tilerank.errors import ArgumentError
from tilerank.pipelines.models.adapter.agreement import Agreement
from tilerank.pipelines.models.adapter.batches import ASIDE, Answer, Batch
from tilerank.pipelines.models.adapter.checkpoint import SLAB, NotStreamableError
from tilerank.pipelines.models.adapter.segments import FRONT, LayerObserver, Segments, StandIns
from tilerank.pipelines.models.bundles import Bundles
from tilerank.units import MiB, ceil_div

_SURVEYED = 4096
"""About this many tokens give the gradients that measure what each layer's errors cost."""
_BATCH_ENTRIES, _LOGITS = 2**22, 2**23
_NOTHING = torch.empty(0)


class Passes:
    """The calibration text in batches, and the passes that take it through one segment.

    `fitting` is the text that weights are fitted to, `surveyed` the part of it that also goes
    backwards, and `aside` the text that measures the result.
    """

    def __init__(self, segments: Segments, batches: Sequence[Batch], surveys_all: bool) -> None:
        self.segments, texts = segments, _sequences(batches, segments.model) if batches else []
        tokens = texts[0][None, :4] if texts else torch.arange(4)[None]
        self.vocabulary: int = segments.start(tokens).shape[1]
        sides = [
            side
            for k in range(segments.tail)
            for w in segments.weights[k]
            for side in w.window.shape
        ]
        self.widest: int = max(sides)
        self.width: int = segments.model.get_input_embeddings().embedding_dim
        aside = texts[min(len(texts) - 1, ASIDE // 2) :: ASIDE] if texts[1:] else []
        fitting = [text for text in texts if not any(text is other for other in aside)]
        surveyed = fitting[
            :: 1 if surveys_all else ceil_div(sum(map(len, fitting)), _SURVEYED) or 1
        ]
        most = min(2048, _BATCH_ENTRIES // self.widest)
        self.surveyed, self.fitting, self.aside = (
            _batched(x, most) for x in (surveyed, fitting, aside)
        )
        every, config = self.fitting + self.surveyed + self.aside, segments.model.config
        # Unless attention is fused, it holds several arrays of heads × length for each token.
        heads = getattr(config, "num_attention_heads", 0) * (config._attn_implementation == "eager")
        sizes = (
            b.numel() * (8 * self.widest + 16 * self.width + 5 * heads * len(b.T)) for b in every
        )
        self.running: int = 4 * max(sizes, default=0)
        """The bytes that a batch takes in a block."""
        self.predicting: int = 24 * _LOGITS
        """The bytes that a batch takes in the tail."""
        gradients = sum(batch.numel() for batch in self.surveyed) * self.width
        self.always: int = 4 * (gradients + 2 * SLAB) + 64 * MiB
        """The bytes that any step holds besides."""

    @torch.no_grad()
    def advanced(
        self,
        segment: int,
        tokens: Tensor,
        number: int,
        inputs: Bundles | None,
        stand_ins: StandIns,
        tick: Tick,
        observe: LayerObserver | None = None,
    ) -> dict[str, Array]:
        """Run a batch through a segment, and return its output. The tail's output is dropped."""
        hidden = _hidden(inputs, number)
        if segment == self.segments.tail:
            for some in self._in_chunks(hidden):
                self.segments.logits(some, stand_ins, observe)
            return {}
        output = self.segments.run(segment, tokens, hidden, stand_ins, observe)
        return {f"hidden/{number}": output.numpy()}

    def backward(
        self,
        segment: int,
        inputs: Bundles | None,
        later: Bundles | None,
        observe: LayerObserver | None,
        tick: Tick,
    ) -> dict[str, Array]:
        """Return the gradients at a segment's input, for the surveyed text.

        They are those of tokens drawn from the model's own predictions, so their squares estimate
        the Fisher information.
        """
        found = {}
        for number, tokens in enumerate(self.surveyed):
            hidden = _hidden(inputs, number).requires_grad_(segment != FRONT)
            if segment == self.segments.tail:
                generator = torch.Generator().manual_seed(number)
                for some in self._in_chunks(hidden):
                    logits = self.segments.logits(some, None, observe)
                    logits.backward(_sampled_gradient(logits.detach(), generator))
                    tick(0)
            else:
                output = self.segments.run(segment, tokens, hidden, None, observe)
                output.backward(_hidden(later, number))
            if hidden.grad is not None:
                found[f"hidden/{number}"] = hidden.grad.numpy()
            trim_heap()
            tick(1 / len(self.surveyed))
        return found

    def _in_chunks(self, hidden: Tensor) -> Sequence[Tensor]:
        return torch.split(hidden.flatten(0, 1), max(1, _LOGITS // self.vocabulary))

    @torch.no_grad()
    def judged(
        self, outputs: Bundles | None, first: int, stand_ins: StandIns, tick: Tick
    ) -> Agreement:
        """Compare the two models' predictions on the text that was set aside.

        From batch `first` on, `outputs` holds the last block's outputs for that text: those of the
        compressed model, and then those of the dense one.
        """
        agreement, size = Agreement(), max(1, _LOGITS // self.vocabulary // 2)
        for number, tokens in enumerate(self.aside, first):
            ours, dense = (
                _hidden(outputs, number + k)[:, :-1].flatten(0, 1) for k in (0, len(self.aside))
            )
            for a, b, following in zip(
                *(x.split(size) for x in (dense, ours, tokens[:, 1:].flatten())), strict=True
            ):
                wanted, found = self.segments.logits(a), self.segments.logits(b, stand_ins)
                agreement.add([Answer(wanted, True)], [Answer(found, True)])
                agreement.predict(wanted, found, following)
                tick(len(a) / len(dense) / len(self.aside))
        return agreement


def _hidden(bundles: Bundles | None, number: int) -> Tensor:
    return torch.from_numpy(bundles[f"hidden/{number}"]) if bundles else _NOTHING.clone()


def _sampled_gradient(logits: Tensor, generator: torch.Generator) -> Tensor:
    """The gradient of the loss, for a token drawn from each row's own distribution."""
    chances = logits.softmax(1)
    points = torch.rand(len(chances), 1, generator=generator)
    tokens = torch.searchsorted(chances.cumsum(1), points).clamp_(max=chances.shape[1] - 1)
    return chances.scatter_add_(1, tokens, -torch.ones_like(points))


def _sequences(batches: Sequence[Batch], model: Any) -> list[Tensor]:
    """The tokens of each sample, without padding."""
    found, size = list[Tensor](), model.get_input_embeddings().num_embeddings
    longest = getattr(model.config, "max_position_embeddings", None) or 2048
    for batch in batches:
        given = batch if isinstance(batch, dict) else {"input_ids": batch}
        named = {name: value for name, value in given.items() if value is not None}
        ignored = {"token_type_ids"} - set(inspect.signature(model.forward).parameters)
        if others := named.keys() - {"input_ids", "attention_mask", "labels", *ignored}:
            raise NotStreamableError("a calibration batch", f"holds {min(others)}, beside text")
        tokens = named.get("input_ids", torch.ones(1)).cpu()
        if tokens.is_floating_point() or not 0 <= tokens.min() <= tokens.max() < size:
            raise ArgumentError(
                f"A calibration batch has no input_ids below {size:,}. Give a text file, or what "
                "the model's tokenizer returns."
            )
        mask = named.get("attention_mask", torch.ones_like(tokens)).cpu() != 0
        if mask.shape != tokens.shape:
            raise NotStreamableError("a calibration batch", "has a mask unlike its input_ids")
        for row, is_text in zip(*map(torch.atleast_2d, (tokens.long(), mask)), strict=True):
            found += [text for text in row[is_text].split(min(longest, 2048)) if len(text) > 1]
    if not found:
        raise ArgumentError("The calibration data has no text of two tokens or more. Give more.")
    return found


def _batched(texts: Sequence[Tensor], most: int) -> list[Tensor]:
    """Texts of equal length go together, up to that many tokens."""
    groups = groupby(sorted(texts, key=len), len)
    return [b for n, same in groups for b in torch.stack([*same]).split(max(1, most // n))]
