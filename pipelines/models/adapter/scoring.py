"""A model's answers on samples, and its score if they have labels."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tilerank.buffers import Array
from tilerank.cluster.executor import Tick, ignore_ticks
from tilerank.errors import FormatError
from tilerank.pipelines.models.adapter import examples
from tilerank.pipelines.models.adapter.agreement import Agreement
from tilerank.pipelines.models.adapter.batches import answers, called
from tilerank.pipelines.models.samples import Samples
from tilerank.pipelines.models.scores import Score, entities
from tilerank.units import ceil_div

_BY_WORD = "accuracy by word"
_COMPARED = 8


class EvaluationTask:
    """An evaluation on some samples. Its batches are made once, so every model sees the same."""

    def __init__(self, samples: Samples, model: Any, processor: Any) -> None:
        examples.check_fit(samples, model, processor)
        self.samples, self.metric = samples, None if samples.labels is None else "accuracy"
        self.names: dict[int, str] = dict(model.config.id2label or {})
        if samples.are_images:
            self.batches = list(examples.image_batches(samples.inputs, processor))
        elif examples.is_causal(model) and samples.labels is None:
            pieces = examples.windows(samples.inputs, model, processor)
            self.batches, self.metric = [([k], p) for k, p in enumerate(pieces)], "perplexity"
        elif samples.labels and type(model).__name__.endswith("TokenClassification"):
            words = [text.split() for text in samples.inputs]
            self.batches = list(examples.text_batches(words, model, processor))
            are_spans = all(re.fullmatch("O|[BI]-.+", name) for name in self.names.values())
            self.metric = "F1" if are_spans else _BY_WORD
        else:
            self.batches = list(examples.text_batches(samples.texts, model, processor))
        if not self.batches:
            raise FormatError(f"{samples.path} holds too little text to evaluate on. Give more.")
        if samples.labels and len(self.names) < 2:
            raise FormatError(f"{samples.path} has labels, and the model no classes. Drop them.")
        self.numbers = {str(number): number for number in self.names}
        self.numbers |= {name.lower(): number for number, name in self.names.items()}
        self.wanted = [self._wanted(k, label) for k, label in enumerate(samples.labels or ())]

    def _wanted(self, position: int, label: str) -> list[int]:
        is_tagged = self.metric in ("F1", _BY_WORD)
        labels = label.split() if is_tagged else [label]
        if is_tagged and len(labels) != len(self.samples.inputs[position].split()):
            problem = "another number of tags than of words"
        elif unknown := [name for name in labels if name.lower() not in self.numbers]:
            problem = f"the label {unknown[0]!r}, which the model lacks"
        else:
            return [self.numbers[name.lower()] for name in labels]
        raise FormatError(
            f"Sample {position + 1} of {self.samples.path} has {problem}. Give a class's number or "
            "name, or one for each word."
        )

    @torch.no_grad()
    def closeness(self, dense: nn.Module, compressed: nn.Module) -> Agreement:
        """Compare the two models' outputs on a few of the batches."""
        found = Agreement()
        for _, batch in self.batches[:: ceil_div(len(self.batches), _COMPARED)]:
            found.compare(dense, compressed, dict(batch))
        return found

    @torch.no_grad()
    def run(self, model: nn.Module, tick: Tick = ignore_ticks) -> tuple[Array, Score | None]:
        """Run the model, and return the position of each answer's largest output, and the score."""
        chosen, counts = list[Tensor](), list[tuple[float, int]]()
        for positions, batch in self.batches:
            if self.metric:
                logits = called(model, dict(batch)).logits.float().cpu()
                chosen.append(self._unpadded(logits.argmax(-1), batch))
                counts += self._counts(positions, batch, logits)
            else:
                chosen += [answer.values.argmax(1).cpu() for answer in answers(model, dict(batch))]
            tick(1 / len(self.batches))
        score = Score(self.metric, np.array(counts, float)) if self.metric else None
        return torch.cat(chosen).numpy(), score

    def _unpadded(self, chosen: Tensor, batch: Any) -> Tensor:
        is_padded = chosen.ndim == 2 and "attention_mask" in batch
        return chosen[batch["attention_mask"] != 0] if is_padded else chosen.flatten()

    def _counts(
        self, positions: list[int], batch: Any, logits: Tensor
    ) -> Iterator[tuple[float, int]]:
        for row, position in enumerate(positions):
            if self.metric == "perplexity":
                following = batch["input_ids"][row, 1:]
                loss = nn.functional.cross_entropy(logits[row, :-1], following, reduction="sum")
                yield float(loss), len(following)
            elif self.metric in ("F1", _BY_WORD):  # A word takes the tag of its first piece.
                wanted, tags = self.wanted[position], [-1] * len(self.wanted[position])
                pieces = zip(batch.word_ids(row), logits[row].argmax(1).tolist(), strict=True)
                for word, number in reversed(list(pieces)):
                    if word is not None:
                        tags[word] = number
                if self.metric == _BY_WORD:
                    yield int(np.equal(tags, wanted).sum()), len(wanted)
                    continue
                ours, true = (entities([self.names.get(n, "O") for n in t]) for t in (tags, wanted))
                yield 2 * len(ours & true), len(ours) + len(true)
            elif logits.ndim == 2:
                yield [int(logits[row].argmax())] == self.wanted[position], 1
            else:
                raise FormatError(
                    f"{self.samples.path} has labels, and the model is no classifier. Drop them."
                )
