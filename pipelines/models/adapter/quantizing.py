"""Rounding weights to int8."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from tilerank.pipelines.models.adapter.weight import Weight

_SLAB = 2**21


@torch.no_grad()
def quantize(dtypes: Mapping[Weight, torch.dtype], run: Callable[[], None]) -> None:
    """Round the weights to int8 in place.

    `dtypes` are those of each weight's stored scales. `run` gives the weights typical inputs.
    """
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
        run()
    for weight, dtype in dtypes.items():
        _round(weight, reach.get(weight), dtype)


def _round(weight: Weight, reach: Tensor | None, dtype: torch.dtype) -> None:
    """Round one weight, given the largest magnitude that each of its input channels reached.

    The spread shares the differences between input channels equally between the weight and the
    input, since both get one scale across those channels.
    """
    values, tiny = weight.grouped(), torch.finfo(dtype).tiny
    height = max(1, _SLAB // values[:, 0].numel())
    spread = values.new_zeros(weight.groups, values.shape[2])
    for sizes in map(torch.abs, values.split(height, 1)):
        shares = sizes / sizes.amax((2, 3), keepdim=True).clamp(1e-30)
        spread = torch.maximum(spread, shares.amax((1, 3)))
    spread = _floored(spread.flatten())
    spread = spread if reach is None else (spread / _floored(reach)).sqrt()
    spread = (spread / spread.log().mean().exp()).to(dtype).to(values)
    levels, scales = values.new_empty(values.shape, dtype=torch.int8), []
    for slab, rounded in zip(values.split(height, 1), levels.split(height, 1), strict=True):
        slab = slab / spread.view(weight.groups, 1, -1, 1)
        scale = (slab.abs().amax((2, 3), keepdim=True) / 127).clamp(tiny / 16).to(dtype).to(slab)
        rounded.copy_((slab / scale).round_().clamp_(-127, 127))
        scales.append(scale)
    scale = torch.cat(scales, 1)
    weight.values = nn.Parameter(levels.reshape(weight.values.shape), False)
    weight.scale, weight.spread = nn.Parameter(scale.flatten(), False), nn.Parameter(spread, False)


def _floored(sizes: Tensor) -> Tensor:
    """Raise sizes to a tenth of their mean, since a channel that was silent may not stay so."""
    return sizes.clamp(float(sizes.mean()) / 10 or 1)
