"""Passes forwards and backwards, without labels.

The gradient that goes in is random, with the covariance of the model's Fisher information. What
arrives at a layer then shows which changes of its output would move the answers.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from math import sqrt
from typing import Any

import torch
from torch import Tensor, nn

from tilerank.cluster.executor import Tick
from tilerank.pipelines.models.adapter.batches import Answer, Batch, answers, check_finite

Watcher = Callable[[Any, Tensor, Tensor], Callable[[Tensor], None]]
"""It is given a module, its input and its output, and returns a hook for the output's gradient."""

_TEMPERATURE = 2.0
"""It softens the logits, or the few samples that a model is unsure of would decide everything."""


def backpropagate(
    model: nn.Module,
    batches: Sequence[Batch],
    modules: Iterable[nn.Module],
    watcher: Watcher,
    tick: Tick,
    draws: int = 1,
) -> None:
    """Run each batch forwards once and backwards `draws` times, with a watcher on those modules."""
    anchor = torch.zeros((), requires_grad=True)

    def hook(module: nn.Module, args: Any, kwargs: Any, output: Tensor) -> Tensor:
        given = args[0] if args else next(iter(kwargs.values()))
        with torch.no_grad():
            receiver = watcher(module, given.detach(), output.detach())
        torch.set_grad_enabled(True)  # For the rest of a frozen part's `no_grad` block.
        output = output + anchor  # So that it has a gradient, and is no view.
        if output.requires_grad:
            output.register_hook(receiver)
        return output

    with ExitStack() as hooks, torch.enable_grad():
        for module in modules:
            hooks.enter_context(module.register_forward_hook(hook, with_kwargs=True))
        generator = torch.Generator().manual_seed(0)
        for batch in batches:
            check_finite(found := answers(model, batch))
            found = [answer for answer in found if answer.values.requires_grad]
            for left in reversed(range(draws * bool(found))):
                values = [a.values for a in found]
                seeds = [_random_gradient(a, generator) for a in found]
                torch.autograd.grad(values, anchor, seeds, retain_graph=left > 0, allow_unused=True)
            tick(1 / len(batches))


@torch.no_grad()
def _random_gradient(answer: Answer, generator: torch.Generator) -> Tensor:
    values = answer.values
    signs = torch.randint(2, values.shape, generator=generator, dtype=torch.int8).to(values) * 2 - 1
    if not answer.is_logits:
        return signs / sqrt(values.shape[1])
    chances = (values / _TEMPERATURE).softmax(1)
    signs *= chances.sqrt()
    return torch.addcmul(signs, chances, signs.sum(1, keepdim=True), value=-1)
