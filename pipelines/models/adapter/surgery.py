"""Copies of a model that share its tensors, and changes to their structure."""

import copy
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from tilerank.errors import ArgumentError

_F = TypeVar("_F", bound=Callable[..., Any])


def slots(model: nn.Module) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Yield the name, dictionary and key of every place where a module holds a tensor, or could."""
    for prefix, module in model.named_modules(remove_duplicate=False):
        plain = {name for name, value in vars(module).items() if isinstance(value, Tensor)}
        for holder in (module._parameters, module._buffers, vars(module)):
            for key in list(holder):
                if key in plain or holder is not vars(module):
                    yield f"{prefix}.{key}".lstrip("."), holder, key


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    return {name: holder[key] for name, holder, key in slots(model) if holder[key] is not None}


def shared_copy(model: nn.Module) -> nn.Module:
    """Copy a model for inference, sharing its tensors. They may be replaced, but not written to."""
    memo: dict[int, Any] = {}
    views: dict[object, Tensor] = {}
    for tensor in named_tensors(model).values():
        view = tensor.clone() if tensor.is_inference() else tensor.detach()
        view = nn.Parameter(view, requires_grad=False) if isinstance(tensor, nn.Parameter) else view
        place = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, type(view)
        memo[id(tensor)] = views.setdefault(place, view)  # Ties through `.data` count too.
    try:
        return for_inference(copy.deepcopy(model, memo))
    except (TypeError, RuntimeError) as error:
        raise ArgumentError(
            f"The model cannot be copied: {error}. Remove what copy.deepcopy cannot take."
        ) from None


def for_inference(model: nn.Module) -> nn.Module:
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder):  # Only its fused layers take such tensors.
            module.use_nested_tensor = False
    return model.eval()


def with_gradients(function: _F) -> _F:
    """Make a function run outside inference mode, since calibration needs gradients."""
    return torch.inference_mode(False)(function)


def widen(model: nn.Module) -> None:
    for tensor in named_tensors(model).values():
        if tensor.dtype in (torch.float16, torch.bfloat16):
            tensor.data = tensor.data.float()


def replaced(model: nn.Module, old: nn.Module, new: nn.Module) -> nn.Module:
    """The model, with the new module under every name of the old."""
    for parent in list(model.modules()):
        for name in [name for name, child in parent._modules.items() if child is old]:
            parent._modules[name] = new
    return new if model is old else model


def parameter_shapes(model: nn.Module) -> dict[str, list[int]]:
    """Return the shape of each parameter, under every name that it has."""
    return {name: list(p.shape) for name, p in model.named_parameters(remove_duplicate=False)}


def parameter_bytes(model: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in model.parameters())
