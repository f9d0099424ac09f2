"""Calibration data, a pass over a batch, and the answers that come out."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from tilerank.errors import ArgumentError, NotFiniteError
from tilerank.units import GiB, format_size

Batch: TypeAlias = Tensor | dict[str, Any]

ASIDE = 10
"""One sample in this many is set aside, to measure the result on."""
_MOST_BATCHES, _MOST_BYTES = 20_000, 8 * GiB


class Answer(NamedTuple):
    values: Tensor
    """A row for each sample, or for each position that is not padding."""
    is_logits: bool


def gathered(batches: Iterable[Any]) -> list[Batch]:
    """Check the user's calibration batches, and copy them into a list."""
    if isinstance(batches, Tensor | Mapping):
        batches = [batches]
    if not isinstance(batches, Iterable):
        raise ArgumentError("calibration is not iterable. Give a list of batches, or a path.")
    found: list[Batch] = []
    size = 0
    for batch in batches:
        if isinstance(batch, list | tuple) and len(batch) == 1:  # As a TensorDataset gives it.
            (batch,) = batch
        batch = dict(batch) if isinstance(batch, Mapping) else batch
        if not isinstance(batch, Tensor | dict) or not (inputs := list(tensors(batch))):
            raise ArgumentError(
                f"Calibration batch {len(found)} is a {type(batch).__name__} that is not a tensor "
                "or a dictionary of tensors. Give the model's inputs alone, without labels; ask a "
                "tokenizer for return_tensors='pt'."
            )
        size += sum(tensor.nbytes for tensor in inputs)
        if len(found) == _MOST_BATCHES or size > _MOST_BYTES:
            raise ArgumentError(
                f"The calibration data is past the limit of {_MOST_BATCHES:,} batches or "
                f"{format_size(_MOST_BYTES)}. About 10,000 tokens or 250 images are enough."
            )
        found.append(_mapped(batch, lambda t: t.detach().clone()))  # Loaders reuse theirs.
    if not (found := [batch for batch in found if length(batch)]):
        raise ArgumentError("The calibration data is empty. Give some batches, or None.")
    return found


def split_off(
    model: nn.Module, batches: list[Batch], period: int
) -> tuple[list[Batch], list[Batch]]:
    """Split off about one sample in `period`, and return the rest and those.

    Nothing is split off a single sample.
    """
    if len(batches) > period // 2:
        taken = range(period // 2, len(batches), period)
        return [b for k, b in enumerate(batches) if k not in taken], [batches[k] for k in taken]
    if not batches:
        return [], []
    *others, last = batches
    size = max(1, sum(map(length, batches)) // period)
    if halves := _halves(model, last, length(last) - min(length(last) - 1, size)):
        return [*others, halves[0]], [halves[1]]
    return (others, [last]) if others else (batches, [])


@torch.no_grad()
def _halves(model: nn.Module, batch: Batch, end: int) -> list[Batch] | None:
    """Cut a batch in two at `end`, or return None if its first axis does not count samples.

    The test of that is that the model's answers stay the same.
    """
    if end == length(batch) or any(t.ndim and len(t) != length(batch) for t in tensors(batch)):
        return None
    halves = [
        _mapped(batch, lambda t, part=part: t[part] if t.ndim else t)
        for part in (slice(end), slice(end, None))
    ]
    with suppress(Exception):  # A model refuses a shape in any way that it likes.
        found = zip(*(answers(model, b) for b in (batch, *halves)), strict=True)
        for whole, first, rest in found:
            joined, wanted = torch.cat([first.values, rest.values]), whole.values
            gaps = (joined - wanted).where(wanted.isfinite(), 0)
            if (
                joined.shape != wanted.shape
                or gaps.norm() > 1e-3 * wanted.nan_to_num(0, 0, 0).norm()
            ):
                return None
        return halves
    return None


def tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from tensors(inner)


def length(batch: Batch) -> int:
    return next((len(tensor) for tensor in tensors(batch) if tensor.ndim), 1)


def called(model: nn.Module, batch: Batch) -> Any:
    """Call the model on a batch, which is first moved to its device and its precision."""
    floats = (t for t in chain(model.parameters(), model.buffers()) if t.is_floating_point())
    like = next(floats)
    batch = _mapped(
        batch, lambda t: t.to(like.device, like.dtype if t.is_floating_point() else None, copy=True)
    )
    try:
        return model(**batch) if isinstance(batch, dict) else model(batch)
    except (TypeError, ValueError, IndexError, RuntimeError) as error:
        raise ArgumentError(
            f"The model fails on a batch: {str(error).rstrip('.')}. Give inputs that it takes."
        ) from error


def answers(model: nn.Module, batch: Batch) -> list[Answer]:
    """Run the model, and return its logits, or if it has none, every floating-point output."""
    output, is_logits = called(model, batch), False
    if isinstance(output, Mapping):
        logits = [value for name, value in output.items() if str(name).endswith("logits")]
        output, is_logits = logits or [v for n, v in output.items() if n != "loss"], bool(logits)
    named = batch if isinstance(batch, dict) else {}
    mask = named.get("decoder_attention_mask", named.get("attention_mask"))
    found = []
    for values in (t for t in tensors(output) if t.is_floating_point() and t.numel()):
        if isinstance(mask, Tensor) and values.ndim == 3 and values.shape[:2] == mask.shape:
            values = values[mask.to(values.device) != 0]
        values = values.movedim(1, -1) if values.ndim == 4 else values
        values = values.reshape(-1, values.shape[-1] if values.ndim > 1 else 1).float()
        found.append(Answer(values, is_logits and values.shape[1] > 1))
    if not found:
        raise ArgumentError("The model returns no floating-point tensor. Wrap it so that it does.")
    return found


def check_finite(found: Iterable[Answer]) -> None:
    for values, is_logits in found:
        if not (values.softmax(1) if is_logits else values).isfinite().all():
            raise NotFiniteError(
                "The model gives NaN or infinity for a calibration batch. Check the data."
            )


def _mapped(batch: Batch, function: Any) -> Batch:
    if isinstance(batch, Tensor):
        mapped: Tensor = function(batch)
        return mapped
    return {name: function(v) if isinstance(v, Tensor) else v for name, v in batch.items()}
