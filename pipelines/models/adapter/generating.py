"""What a causal model says to a few prompts, and how fast."""

import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilerank.pipelines.models.adapter import hub
from tilerank.pipelines.models.adapter.examples import longest

_QUESTIONS = (
    "What is the capital of France?",
    "Explain in one sentence why the sky is blue.",
    "Write a Python function that adds two numbers.",
)
_TOKENS, _OPENING = 32, 12


def prompts(texts: Sequence[str], tokenizer: Any) -> dict[str, Tensor]:
    """Make prompts: questions in the template of a chat model, or else the starts of some texts."""
    if getattr(tokenizer, "chat_template", None):
        options = {"add_generation_prompt": True, "return_tensors": "pt", "return_dict": True}
        chats = {question: [{"role": "user", "content": question}] for question in _QUESTIONS}
        return {q: tokenizer.apply_chat_template(c, **options).input_ids for q, c in chats.items()}
    some = sorted(texts[:100], key=len)[-len(_QUESTIONS) :]
    starts = (tokenizer(text[:1000], verbose=False).input_ids[:_OPENING] for text in some)
    return {tokenizer.decode(tokens): torch.tensor([tokens]) for tokens in starts if tokens}


def answer(model: Any, tokenizer: Any, prompt: Tensor) -> str:
    tokens = _generated(model, prompt, _room(model, tokenizer, prompt))
    return str(tokenizer.decode(tokens, skip_special_tokens=True)).strip()


def decoding_rates(models: Sequence[Any], tokenizer: Any, prompt: Tensor) -> list[float]:
    """Measure each model's tokens a second at batch 1, as the best of three turns."""
    start, rates = prompt[:, :1], [0.0] * len(models)
    count = _room(models[0], tokenizer, start)
    for k in [*range(len(models))] * 3:
        began = time.perf_counter()
        made = len(_generated(models[k], start, count, min_new_tokens=count))
        rates[k] = max(rates[k], made / (time.perf_counter() - began))
    return rates


def _room(model: Any, tokenizer: Any, prompt: Tensor) -> int:
    return max(1, min(_TOKENS, longest(model, tokenizer) - prompt.shape[1]))


def _generated(model: Any, prompt: Tensor, count: int, **more: int) -> list[int]:
    given = {"input_ids": prompt, "attention_mask": torch.ones_like(prompt)}
    given = {name: tensor.to(model.device) for name, tensor in given.items()}
    with hub.quiet():
        output = model.generate(**given, max_new_tokens=count, do_sample=False, **more)
    tokens: list[int] = output[0, prompt.shape[1] :].tolist()
    return tokens
