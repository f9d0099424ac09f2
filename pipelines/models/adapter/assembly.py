"""From a layer's factors to modules, and back."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tilerank.buffers import Array
from tilerank.pipelines.models.adapter.inventory import Member
from tilerank.pipelines.models.adapter.layers import CompressedModule, replacement_class
from tilerank.pipelines.models.adapter.weight import Weight
from tilerank.pipelines.models.weighted import BlockFactors


def as_weights(up: Tensor, down: Tensor, kernel: Sequence[int], split: bool) -> list[Weight]:
    """Lay out `BlockFactors` as two grouped weights. `kernel` is empty unless they convolve."""
    count, _, _, rank = up.shape
    first, second = ((kernel[0], 1), (1, kernel[1])) if split else (kernel, [1] * len(kernel))
    down = down.permute(1, 0, 3, 2).reshape(count * count * rank, -1, *first)
    up = up.unflatten(2, (-1, kernel[1] if split else 1)).permute(0, 2, 1, 4, 3)
    up = up.reshape(-1, count * rank, *second)
    # Strides that hint at another layout would change that of the outputs.
    return [Weight(v.clone(memory_format=torch.contiguous_format), count) for v in (down, up)]


def as_factors(module: CompressedModule) -> BlockFactors:
    count, (down, up) = module.blocks, (w.dense().detach().cpu().double() for w in module.weights)
    rank = len(down) // count**2
    down = down.reshape(count, count, rank, -1).permute(1, 0, 3, 2)
    up = up.reshape(count, len(up) // count, count, rank, -1).permute(0, 2, 1, 4, 3).flatten(2, 3)
    return BlockFactors(up.numpy(), down.numpy())


def stand_in(
    module: Any, weights: Sequence[Weight], bias: Tensor | None, split: bool = False
) -> CompressedModule:
    kind = replacement_class(module)
    assert kind is not None
    return kind(module, weights, bias, split)


def factored(
    member: Member, factors: BlockFactors, shifts: Array | None, split: bool
) -> dict[nn.Module, CompressedModule]:
    """Make a factored stand-in for each module of the layer. They share factors, but no bias."""
    up, down = (torch.from_numpy(factor).to(member.matrix) for factor in factors)
    weights, found = as_weights(up, down, member.layer.kernel or (), split), {}
    for position, module in enumerate(member.modules.values()):
        bias = getattr(module, "bias", None)
        if shifts is not None and not isinstance(module, nn.Embedding):
            bias = torch.from_numpy(shifts[position]).to(up) + (0 if bias is None else bias)
        found[module] = stand_in(module, weights, bias, split).requires_grad_(False)
    return found


def wrapped(member: Member) -> dict[nn.Module, CompressedModule]:
    """Make stand-ins that keep the whole weight, so that it can be rounded to int8."""
    layer = member.layer
    values = member.matrix.reshape(layer.outputs, layer.inputs, *layer.kernel or ()).contiguous()
    weights = [Weight(values)]
    return {
        module: stand_in(module, weights, getattr(module, "bias", None)).requires_grad_(False)
        for module in member.modules.values()
    }
