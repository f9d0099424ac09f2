"""A model's answers on samples, and its score if they have labels."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tilerank.buffers import Array
from tilerank.cluster.executor import Tick, ignore_ticks
from tilerank.errors import FormatError
from tilerank.pipelines.models.adapter import examples
from tilerank.pipelines.models.adapter.batches import answers, called
from tilerank.pipelines.models.samples import Samples
from tilerank.pipelines.models.scores import Score, entities


class Task:
    """The batches are made once, so that every model sees the same."""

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
            self.batches, self.metric = list(examples.text_batches(words, model, processor)), "F1"
        else:
            self.batches = list(examples.text_batches(samples.inputs, model, processor))
        if not self.batches:
            raise FormatError(f"{samples.path} holds too little text to evaluate on. Give more.")
        self.wanted = [self._wanted(k, label) for k, label in enumerate(samples.labels or ())]

    def _wanted(self, position: int, label: str) -> Any:
        text, problem = self.samples.inputs[position], f"the label {label!r}, which the model lacks"
        if self.metric == "F1":
            if len(label.split()) == len(text.split()):
                return entities(label.split())
            problem = "another number of tags than of words"
        else:
            known = {name.lower(): number for number, name in self.names.items()}
            known = {str(number): number for number in self.names} | known
            if label.lower() in known:
                return known[label.lower()]
        raise FormatError(
            f"Sample {position + 1} of {self.samples.path} has {problem}. Give a class's number or "
            "name, or a tag for each word."
        )

    @torch.no_grad()
    def run(self, model: nn.Module, tick: Tick = ignore_ticks) -> tuple[Array, Score | None]:
        """The position of the largest output in each answer, and the score."""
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
            elif self.metric == "F1":  # A word takes the tag of its first piece.
                tags = ["O"] * len(self.samples.inputs[position].split())
                pieces = zip(batch.word_ids(row), logits[row].argmax(1).tolist(), strict=True)
                for word, number in reversed(list(pieces)):
                    if word is not None:
                        tags[word] = self.names[number]
                found, wanted = entities(tags), self.wanted[position]
                yield 2 * len(found & wanted), len(found) + len(wanted)
            elif logits.ndim == 2:
                yield int(logits[row].argmax()) == self.wanted[position], 1
            else:
                raise FormatError(
                    f"{self.samples.path} has labels, and the model is no classifier. Drop them."
                )
