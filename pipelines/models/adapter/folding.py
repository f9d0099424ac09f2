"""Batch normalisation, folded into the convolution before it."""

from collections import Counter
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from tilerank.pipelines.models.adapter.batches import Batch, answers
from tilerank.pipelines.models.adapter.surgery import named_tensors, replaced, shared_copy


@torch.no_grad()
def folded(model: nn.Module, batch: Batch) -> tuple[nn.Module, dict[str, str]]:
    """Return a copy with its normalisations folded, and the convolution that each went into.

    If the answers change, something else reads a convolution's output, and nothing is folded.
    """
    if not any(type(module) is nn.BatchNorm2d for module in model.modules()):
        return model, {}
    pairs, result = _pairs(model, batch), shared_copy(model)
    for names in pairs.items():
        norm, convolution = map(result.get_submodule, names)
        _fold(norm, convolution)
        replaced(result, norm, nn.Identity())
    try:
        compared = zip(answers(result, batch), answers(model, batch), strict=True)
        same = all((a.values - b.values).norm() <= 1e-4 * b.values.norm() for a, b in compared)
    except AttributeError:  # A parent looks inside its normalisation.
        same = False
    return (result, pairs) if same else (model, {})


def _pairs(model: nn.Module, batch: Batch) -> dict[str, str]:
    names = {module: name for name, module in model.named_modules()}
    holders = Counter(map(id, named_tensors(model).values()))
    calls, pairs = Counter[nn.Module](), dict[Any, Any]()
    last: list[Any] = [None, None]

    def note(module: Any, inputs: Any, output: Any) -> None:
        calls[module] += 1
        if type(module) is nn.Conv2d and holders[id(module.weight)] == 1:
            last[:] = (module, output) if not module._forward_pre_hooks else (None, None)
        elif type(module) is nn.BatchNorm2d and inputs and inputs[0] is last[1]:
            pairs[module] = last[0]

    with ExitStack() as hooks:
        for module in names:
            hooks.enter_context(module.register_forward_hook(note))
        answers(model, batch)
    return {
        names[norm]: names[convolution]
        for norm, convolution in pairs.items()
        if convolution and calls[norm] == calls[convolution] == 1 and norm.running_var is not None
    }


def _fold(norm: Any, convolution: Any) -> None:
    gain: Tensor = (norm.running_var + norm.eps).rsqrt() * (norm.weight if norm.affine else 1)
    bias = ((0 if convolution.bias is None else convolution.bias) - norm.running_mean) * gain
    convolution.weight = nn.Parameter(convolution.weight * gain[:, None, None, None], False)
    convolution.bias = nn.Parameter(bias + norm.bias if norm.affine else bias, False)
