"""Products with int8 weights in integer arithmetic, on CPUs that do that exactly.

The inputs are rounded to 8 bits too, at a scale taken from themselves, so none is ever clipped.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from math import isfinite
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


class Packed:
    """A convolution's weight in oneDNN's own layout, made on first use. Copies start empty."""

    def __init__(self) -> None:
        self.forms: dict[Any, tuple[Tensor, Tensor]] = {}
        """The packed weight and the sum of each output's weights, by the input's shape."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Packed, ()


def can_take(x: Tensor) -> bool:
    """Whether the integer kernels can take this input, and are exact on this CPU."""
    plain = x.device.type == "cpu" and x.dtype == torch.float32 and x.numel() > 0
    return plain and not x.requires_grad and _are_exact()


def multiplied(
    x: Tensor, values: Tensor, scale: Tensor, spread: Tensor, bias: Tensor | None
) -> Tensor:
    """Apply an int8 linear layer. Each row of the input is rounded at a scale of its own."""
    with torch.no_grad():
        rows = x.reshape(-1, x.shape[-1]) * spread
        unit = rows.abs().amax(1, keepdim=True).clamp_(1e-30).div_(127)
        sums = torch._int_mm(rows.div_(unit).round_().to(torch.int8), values.T)
        result = sums.to(torch.float32).mul_(unit)
        result = (
            result.mul_(scale) if bias is None else torch.addcmul(bias, result, scale, out=result)
        )
        return result.view(*x.shape[:-1], -1)


def convolved(
    x: Tensor,
    values: Tensor,
    scale: Tensor,
    spread: Tensor,
    bias: Tensor | None,
    geometry: Sequence[Sequence[int]],
    groups: int,
    packed: Packed,
) -> Tensor | None:
    """Apply an int8 convolution with one scale for the input, or return None if it is not finite.

    oneDNN rearranges the weight in every call unless it was packed for this very shape, and has no
    zero point. So the zero point goes into the padding and the bias.
    """
    with torch.no_grad():
        pixels = x.permute(0, 2, 3, 1) * spread
        low, high = map(float, pixels.aminmax())
        if not isfinite(high - low):
            return None
        unit = (max(high, 0) - min(low, 0)) / 254 + 1e-30
        zero = int(-min(low, 0) / unit + 0.999)
        levels = torch.add(torch.tensor(zero + 0.5), pixels, alpha=1 / unit, out=pixels)
        rounded, (stride, (top, left), dilation) = levels.to(torch.int16).to(torch.uint8), geometry
        if zero and (top or left):
            rounded = functional.pad(rounded, (0, 0, left, left, top, top), value=zero)
            geometry = stride, (0, 0), dilation
        rounded, operators = rounded.contiguous().permute(0, 3, 1, 2), torch.ops.onednn
        key = tuple(geometry), rounded.shape, values.is_inference() or values._version
        if (found := packed.forms.get(key)) is None:
            options = 1.0, 0, *geometry, groups, rounded.shape
            form = operators.qconv_prepack(values.contiguous(), scale, *options)
            packed.forms = {key: (found := (form, values.sum((1, 2, 3)).float()))}
        if zero:
            shift = found[1] * scale * (-zero * unit)
            bias = shift if bias is None else shift + bias
        zeros = torch.zeros(len(scale), dtype=torch.int64)
        result: Tensor = operators.qconv2d_pointwise(
            *(rounded, unit, 0, found[0], scale, zeros, bias, *geometry, groups),
            *(1.0, 0, torch.float32, "none", [], ""),
        )
        is_last = any(t.stride(1) == 1 < t.stride(3) for t in (x, values))
        return result if is_last else result.contiguous()


@cache
def _are_exact() -> bool:
    """Test the kernels, since x86 without VNNI adds products in 16 bits and silently saturates."""
    with suppress(RuntimeError, AttributeError):  # This build lacks the kernels.
        x, ones = torch.ones(4, 64, 3, 3, device="cpu"), torch.ones(64, device="cpu")
        values = torch.full((64, 64, 1, 1), 127, dtype=torch.int8, device="cpu")
        pointwise = (1, 1), (0, 0), (1, 1)
        found = (
            convolved(x, values, ones, ones, None, pointwise, 1, Packed()),
            multiplied(x.movedim(1, -1), values.flatten(1), ones, ones, None),
        )
        return all(f is not None and bool(((f - 64 * 127).abs() < 0.1).all()) for f in found)
    return False
