"""One weight or factor, in floating point or in int8, and the product with it."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from tilerank.pipelines.models.adapter import integer_kernels, packed_kernels


class Geometry(NamedTuple):
    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]


POINTWISE = Geometry((1, 1), (0, 0), (1, 1))


class Weight(nn.Module):
    """A weight, laid out as for a grouped convolution: outputs, a group's inputs, and any kernel.

    In int8, an entry is `values`, times its output's `scale`, times its input's `spread`.
    """

    scale: nn.Parameter | None
    spread: nn.Parameter | None
    may_round_inputs = True

    def __init__(self, values: Tensor, groups: int = 1) -> None:
        super().__init__()
        self.values, self.groups = nn.Parameter(values), groups
        self.register_parameter("scale", None)
        self.register_parameter("spread", None)
        self.packed = integer_kernels.Packed()

    @property
    def dtype(self) -> torch.dtype:
        return (self.values if self.scale is None else self.scale).dtype

    def grouped(self) -> Tensor:
        """The values as groups × outputs × inputs × entries of the kernel."""
        outputs, inputs = self.values.shape[:2]
        return self.values.reshape(self.groups, outputs // self.groups, inputs, -1)

    def dense(self) -> Tensor:
        if self.scale is None or self.spread is None:
            return self.values
        values = self.grouped() * self.scale.view(self.groups, -1, 1, 1)
        return (values * self.spread.view(self.groups, 1, -1, 1)).view(self.values.shape)

    def rows(self, indices: Tensor, length: int) -> Tensor:
        """Look up rows among the first `length`. The rows after those are padding."""
        rows = functional.embedding(indices, self.values[:length])
        if self.scale is None or self.spread is None:
            return rows
        spread = self.spread.view(self.groups, -1)[indices // (len(self.values) // self.groups)]
        return rows * self.scale[indices, None] * spread

    def forward(
        self, x: Tensor, bias: Tensor | None = None, geometry: Geometry | None = None
    ) -> Tensor:
        """Convolve with that geometry, or without one apply a linear map.

        For a linear map in groups, `x` is groups × rows × inputs.
        """
        scale, spread = self.scale, self.spread
        if scale is not None and spread is not None and self._rounds(x):
            operands = x, self.values, scale, spread, bias
            if geometry:
                found = integer_kernels.convolved(*operands, geometry, self.groups, self.packed)
                if found is not None:
                    return found
            elif self.groups == 1:
                return integer_kernels.multiplied(*operands)
        if geometry:
            return functional.conv2d(x, self.dense(), bias, *geometry, self.groups)
        if self.groups == 1 and scale is not None and spread is not None and x.is_cpu:
            rows = packed_kernels.as_rows(x, torch.promote_types(x.dtype, torch.float32))
            y = packed_kernels.times_int8(rows * spread, self.values, scale)
            return (y if bias is None else y + bias).to(x.dtype).view(*x.shape[:-1], y.shape[1])
        if self.groups == 1:
            return functional.linear(x, self.dense(), bias)
        return torch.bmm(x, self.dense().unflatten(0, (self.groups, -1)).mT)

    def _rounds(self, x: Tensor) -> bool:
        return self.may_round_inputs and integer_kernels.can_take(x)

    def _apply(self, *arguments: Any, **options: Any) -> Any:
        self.packed = integer_kernels.Packed()  # It moves, or changes its type.
        return super()._apply(*arguments, **options)  # type: ignore[no-untyped-call]

    def extra_repr(self) -> str:
        return f"{tuple(self.values.shape)}, {str(self.values.dtype).removeprefix('torch.')}"
