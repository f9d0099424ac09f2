"""From texts and image files to batches."""

import random
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from PIL import Image, ImageOps

from tilerank.errors import ArgumentError, FormatError
from tilerank.pipelines.models.adapter.batches import Batch, gathered
from tilerank.pipelines.models.samples import Samples

_TOKENS, _IMAGES = 15_000, 256
"""The most tokens, or images, that a calibration takes from a file or folder."""
_BATCH_TOKENS, _BATCH_IMAGES = 512, 8
_WINDOW = 256


def batches_of(data: Samples | list[Batch] | None, model: Any, processor: Any) -> list[Batch]:
    return (
        gathered(calibration_batches(data, model, processor))
        if isinstance(data, Samples)
        else data or []
    )


def calibration_batches(samples: Samples, model: Any, processor: Any) -> list[Batch]:
    check_fit(samples, model, processor)
    inputs: list[Any] = samples.texts
    if is_causal(model) and not samples.seconds:
        starts = list(range(0, len(inputs), 16))
        random.Random(0).shuffle(starts)  # Passages, from all over the file.
        lines = _enough([line for k in starts for line in inputs[k : k + 16]], processor)
        found = list(windows(lines, model, processor, _TOKENS))
        found[1::3] = [_as_chat(batch, processor) for batch in found[1::3]]
        return found
    random.Random(0).shuffle(inputs)
    if samples.are_images:
        return [batch for _, batch in image_batches(inputs[:_IMAGES], processor)]
    return [
        batch
        for _, batch in text_batches(
            _enough(inputs, processor, longest(model, processor)), model, processor
        )
    ]


def _as_chat(window: Any, tokenizer: Any) -> Any:
    """Wrap a text in the chat template, with its start as a question and the rest as the answer."""
    tokens = window["input_ids"][0].tolist()
    asked, answered = len(tokens) // 6, 3 * len(tokens) // 4
    turns = zip(("user", "assistant"), (tokens[:asked], tokens[asked:answered]), strict=True)
    chat = [
        {"role": role, "content": tokenizer.decode(t, skip_special_tokens=True)}
        for role, t in turns
    ]
    with suppress(Exception):  # It has no template, or one that refuses in its own way.
        text = tokenizer.apply_chat_template(chat, tokenize=False)
        wrapped = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        return {"input_ids": torch.tensor([(wrapped + tokens[answered:] + tokens)[: len(tokens)]])}
    return window


def check_fit(samples: Samples, model: Any, processor: Any) -> None:
    wanted = "an image processor" if samples.are_images else "a tokenizer"
    if processor is None:
        raise ArgumentError(
            f"Reading {samples.path} takes {wanted}, and none lies with the model. Save one in its "
            "folder, or pass processor=."
        )
    name = getattr(model, "main_input_name", None)
    needed = "pixel_values" if samples.are_images else "input_ids"
    if name not in (None, needed):
        raise ArgumentError(
            f"The model takes {name}, which {samples.path} does not give. Use a file for text, a "
            "folder for images, or batches from Python."
        )


def is_causal(model: Any) -> bool:
    generates = hasattr(model, "can_generate") and model.can_generate()
    return bool(generates and not model.config.is_encoder_decoder)


def longest(model: Any, tokenizer: Any) -> int:
    """Return the most tokens that a sample may have, for this model and tokenizer."""
    positions = getattr(getattr(model, "config", None), "max_position_embeddings", None)
    for name, module in model.named_modules():  # RoBERTa counts from after its padding.
        if name.endswith("position_embeddings") and getattr(module, "padding_idx", None):
            positions = module.num_embeddings - module.padding_idx - 1
    return int(min(512, tokenizer.model_max_length, positions or 512))


def windows(
    lines: Sequence[str], model: Any, tokenizer: Any, most: int | None = None
) -> Iterator[Batch]:
    """Join the lines into running text, and cut its tokens into batches of equal length."""
    tokens = torch.tensor(tokenizer("\n".join(lines), verbose=False).input_ids[:most])
    side = min(_WINDOW, longest(model, tokenizer))
    yield from ({"input_ids": piece[None]} for piece in tokens.split(side) if len(piece) > 1)


def text_batches(
    texts: Sequence[Any], model: Any, tokenizer: Any
) -> Iterator[tuple[list[int], Any]]:
    """Yield batches of texts of similar lengths, each after the positions of its texts.

    A text may be a pair, or a list of words.
    """
    options = {"truncation": True, "max_length": longest(model, tokenizer)}
    options |= {"is_split_into_words": isinstance(texts[0], list)}
    lengths = [len(tokens) for tokens in tokenizer(list(texts), **options).input_ids]
    waiting = sorted((k for k, n in enumerate(lengths) if n), key=lambda k: -lengths[k])
    pads = tokenizer.pad_token is not None and getattr(model.config, "pad_token_id", 0) is not None
    while waiting:
        count = max(1, pads * _BATCH_TOKENS // lengths[waiting[0]])
        some, waiting = waiting[:count], waiting[count:]
        batch = tokenizer([texts[k] for k in some], **options, padding=pads, return_tensors="pt")
        if model.config.is_encoder_decoder and model.can_generate():  # It reads back its input.
            batch["labels"] = batch["input_ids"]
        yield some, batch


def image_batches(paths: Sequence[str], processor: Any) -> Iterator[tuple[list[int], Any]]:
    for start in range(0, len(paths), _BATCH_IMAGES):
        some = list(range(start, min(len(paths), start + _BATCH_IMAGES)))
        yield some, dict(processor(images=[_image(paths[k]) for k in some], return_tensors="pt"))


def _image(path: str) -> Any:
    try:
        with Image.open(path) as image:
            return ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise FormatError(f"Cannot read the image {path}: {error}. Remove or replace it.") from None


def _enough(texts: Sequence[Any], tokenizer: Any, most: int = _TOKENS) -> Sequence[Any]:
    """Return the first texts, as many as make up the calibration's tokens."""
    total = 0
    for count, text in enumerate(texts, 1):
        whole = text if isinstance(text, str) else " ".join(text)
        total += min(most, len(tokenizer(whole[: 20 * most], verbose=False).input_ids))
        if total >= _TOKENS:
            return texts[:count]
    return texts
