"""Rounding weights to int8."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from tilerank.cluster.executor import Tick
from tilerank.pipelines.models.adapter.batches import Batch, called
from tilerank.pipelines.models.adapter.weight import Weight


@torch.no_grad()
def quantize(
    model: nn.Module, dtypes: Mapping[Weight, torch.dtype], batches: Sequence[Batch], tick: Tick
) -> None:
    """`dtypes` are those in which each weight's scales will be stored."""
    reach: dict[nn.Module, Tensor] = {}

    def note(weight: Any, inputs: Any) -> None:
        x = inputs[0].abs()
        if weight.values.ndim == 4:
            largest = x.amax((0, 2, 3))
        else:
            largest = (
                x.amax(1).flatten() if weight.groups > 1 else x.reshape(-1, x.shape[-1]).amax(0)
            )
        reach[weight] = torch.maximum(largest, reach.get(weight, largest))

    with ExitStack() as hooks:
        for weight in dtypes:
            hooks.enter_context(weight.register_forward_pre_hook(note))
        for batch in batches:
            called(model, batch)
            tick(1 / len(batches))
    for weight, dtype in dtypes.items():
        _round(weight, reach.get(weight), dtype)


def _round(weight: Weight, reach: Tensor | None, dtype: torch.dtype) -> None:
    """The spread shares the differences between input channels equally between the weight and the
    input, since both get one scale across those channels."""
    values, tiny = weight.grouped(), torch.finfo(dtype).tiny
    rows = values.abs().amax((2, 3), keepdim=True).clamp(1e-30)
    spread = _floored((values.abs() / rows).amax((1, 3)).flatten())
    spread = spread if reach is None else (spread / _floored(reach)).sqrt()
    spread = (spread / spread.log().mean().exp()).to(dtype).to(values)
    values = values / spread.view(weight.groups, 1, -1, 1)
    scale = (values.abs().amax((2, 3), keepdim=True) / 127).clamp(tiny / 16).to(dtype).to(values)
    levels = (values / scale).round_().clamp_(-127, 127).to(torch.int8)
    weight.values = nn.Parameter(levels.reshape(weight.values.shape), False)
    weight.scale, weight.spread = nn.Parameter(scale.flatten(), False), nn.Parameter(spread, False)


def _floored(sizes: Tensor) -> Tensor:
    """A channel that was silent in the calibration may not always be."""
    return sizes.clamp(float(sizes.mean()) / 10 or 1)
