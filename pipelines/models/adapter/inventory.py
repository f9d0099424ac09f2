"""Which of a model's weights can be replaced, and why the others cannot."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tilerank.cluster.executor import ignore_ticks
from tilerank.pipelines.models.adapter.batches import Batch, answers, check_finite, tensors
from tilerank.pipelines.models.adapter.gradients import backpropagate
from tilerank.pipelines.models.adapter.layers import is_scaled, is_transposed, replacement_class
from tilerank.pipelines.models.forms import Layer
from tilerank.units import ceil_div

_TRACED = 3


@dataclass(frozen=True)
class Member:
    """A weight that can be replaced, with the modules that use it."""

    layer: Layer
    modules: dict[str, Any]
    """The modules that share the weight, by name."""

    @property
    def matrix(self) -> Tensor:
        module = next(iter(self.modules.values()))
        weight: Tensor = module.weight.detach()
        return weight.T if is_transposed(module) else weight.flatten(1)


@dataclass(frozen=True)
class Inventory:
    members: list[Member]
    others: dict[str, tuple[str, str]]
    """The full name of each other parameter of two dimensions or more, and why it must stay."""

    @staticmethod
    def of(
        model: nn.Module, batches: Sequence[Batch], itemsizes: Mapping[str, int], gains_biases: bool
    ) -> Inventory:
        """Sort the model's weights into those that can be replaced and the others.

        `itemsizes` are those of the user's own tensors, by name. Without batches, no value is read.
        """
        users: dict[nn.Parameter, dict[str, tuple[nn.Module, str]]] = defaultdict(dict)
        for name, module in model.named_modules():
            for key, parameter in module.named_parameters(recurse=False):
                if parameter.ndim >= 2:
                    users[parameter][name] = module, key
        names = Counter(id(p) for m in model.modules() for p in m.parameters(recurse=False))
        trace, found = _Trace(model, batches), Inventory([], {})
        for weight, holders in users.items():
            first, (module, key) = next(iter(holders.items()))
            modules, path = {n: m for n, (m, _) in holders.items()}, f"{first}.{key}".lstrip(".")
            reasons = [
                obstacle(*holder) or trace.obstacle(holder[0]) for holder in holders.values()
            ]
            if batches and not any(trace.outputs[module] for module in modules.values()):
                reasons.append("the calibration data does not reach it")
            if batches and trace.has_gradient.isdisjoint(modules.values()):
                reasons.append("no gradient comes back to it, so its effect cannot be measured")
            if len({is_transposed(module) for module in modules.values()}) > 1:
                reasons.append("it is tied to its own transpose")
            if reason := next(filter(None, reasons), None):
                found.others[first if key == "weight" else path] = path, reason
                continue
            outputs, inputs = weight.shape[1::-1] if is_transposed(module) else weight.shape[:2]
            products = [m for m in modules.values() if not isinstance(m, nn.Embedding)]
            layer = Layer(
                *(first, outputs, inputs),
                module.kernel_size if isinstance(module, nn.Conv2d) else None,  # type: ignore[arg-type]
                itemsizes[path],
                len(modules),
                sum(m.bias is None or names[id(m.bias)] > 1 for m in products) * gains_biases,
                sum(trace.outputs[m] / outputs if batches else 1 for m in products),
                module.stride[1] if isinstance(module, nn.Conv2d) else 1,
            )
            found.members.append(Member(layer, modules))
        return found


def obstacle(module: Any, key: str) -> str | None:
    """Return the reason why that parameter of a module cannot be replaced, or None if it can."""
    if key != "weight" and hasattr(module, "weight"):
        return "its weight is computed from other parameters"
    if key != "weight" or not replacement_class(module):
        return f"it belongs to a {type(module).__name__}"
    if not module.weight.is_floating_point() or not module.weight.numel():
        return "it is not a matrix of real floating-point numbers"
    owners = {
        getattr(module, n).__module__ for n in ("forward", "_conv_forward") if hasattr(module, n)
    }
    is_plain = all(
        o.startswith(("torch.nn.modules.", "transformers.pytorch_utils")) for o in owners
    )
    if not (is_plain or is_scaled(module)):
        return f"{type(module).__name__} has a forward method of its own"
    if module._forward_hooks or module._forward_pre_hooks:
        return "it has hooks"
    if {*module._parameters, *module._buffers, *module._modules} - {
        "weight",
        "bias",
        "embed_scale",
    }:
        return "it holds more than a weight and a bias"
    if getattr(module, "groups", 1) > 1:
        return "it is a convolution in groups"
    return "it renormalises its rows" if getattr(module, "max_norm", None) else None


class _Trace(TorchFunctionMode):
    """Runs a few batches, to see which modules run, get a gradient, or have their weight read."""

    def __init__(self, model: nn.Module, batches: Sequence[Batch]) -> None:
        super().__init__()
        self.outputs, self.inside = Counter[nn.Module](), 0
        self.weights = {id(m.weight) for m in model.modules() if replacement_class(m)}
        attention = (m for m in model.modules() if isinstance(m, nn.MultiheadAttention))
        self.read = {id(module.out_proj.weight) for module in attention}
        self.has_gradient: set[nn.Module] = set()
        modules = list(filter(replacement_class, model.modules()))
        batches = batches[:: ceil_div(len(batches), _TRACED) or 1]
        with ExitStack() as stack, torch.no_grad(), self:
            for module in modules:
                stack.enter_context(module.register_forward_pre_hook(self._enter))
                stack.enter_context(module.register_forward_hook(self._leave))
            for batch in batches:
                check_finite(answers(model, batch))
        plain = [module for module in modules if not obstacle(module, "weight")]
        backpropagate(
            model, batches, plain, lambda m, x, y: partial(self._note_gradient, m), ignore_ticks
        )

    def obstacle(self, module: nn.Module) -> str | None:
        return (
            "another module reads its weight directly" if id(module.weight) in self.read else None
        )

    def _note_gradient(self, module: nn.Module, gradient: Tensor) -> None:
        if gradient.any():
            self.has_gradient.add(module)

    def _enter(self, *_: object) -> None:
        self.inside += 1

    def _leave(self, module: nn.Module, inputs: object, output: Any) -> None:
        self.inside -= 1
        self.outputs[module] += next(tensors(output)).numel()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not self.inside and any(True for _ in tensors(result)):
            self.read |= self.weights.intersection(map(id, tensors([args, kwargs])))
        return result
