"""The modules that stand in for linear layers, embeddings and convolutions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from tilerank.pipelines.models.adapter.lazy import LazyWeight
from tilerank.pipelines.models.adapter.weight import POINTWISE, Geometry, Weight


class CompressedModule(nn.Module):
    """One weight, or two factors of N × N blocks that each run as one batched product.

    Group j of the first factor takes the jth part of the inputs to the terms of every block in
    column j. Group i of the second takes the terms of row i to the ith part of the outputs.
    """

    bias: nn.Parameter | None

    def __init__(
        self, original: nn.Module, weights: Sequence[Weight], bias: Tensor | None, split: bool
    ) -> None:
        super().__init__()
        vars(self).update({name: v for name, v in vars(original).items() if name[0] != "_"})
        assert isinstance(original.weight, Tensor)
        self.dense_shape, self.split = original.weight.shape, split
        self.is_transposed, self.gain = is_transposed(original), gain(original)
        self.factors = nn.ModuleList(weights)
        is_ready = bias is None or isinstance(bias, nn.Parameter)  # Then any tie is kept.
        self.register_parameter("bias", bias if is_ready else nn.Parameter(bias))  # type: ignore[arg-type]
        if isinstance(original, nn.Conv2d):
            self.margins = tuple(original._reversed_padding_repeated_twice)

    @property
    def weights(self) -> list[Weight]:
        factors: Any = self._modules["factors"]  # Quicker than the attribute, for decoding.
        return list(factors)

    @property
    def blocks(self) -> int:
        return self.weights[0].groups

    @property
    def weight(self) -> Tensor:
        """A lazy dense weight, for parents that ask for its dtype or device."""
        first = self.weights[0]
        return LazyWeight(self.dense_shape, first.dtype, first.values.device, self._dense)

    def _dense(self) -> Tensor:
        count, shape = self.blocks, self.dense_shape
        if len(self.weights) == 1:
            matrix = self.weights[0].dense()
        else:
            down, up = (weight.dense() for weight in self.weights)
            down = down.reshape(count, count, len(down) // count**2, -1)
            up = up.reshape(count, -1, count, down.shape[2], shape[3] if self.split else 1)
            matrix = torch.einsum("ipjrw,jirq->ipjqw", up, down).flatten(2).flatten(0, 1)
        if len(shape) == 4:
            return matrix.reshape(shape)
        return (matrix.T if self.is_transposed else matrix)[: shape[0], : shape[1]]

    def extra_repr(self) -> str:
        if len(self.weights) == 1:
            return str(tuple(self.dense_shape))
        rank, count = len(self.weights[0].values) // self.blocks**2, self.blocks
        return f"{tuple(self.dense_shape)}, {count} × {count} blocks of rank {rank}"


class CompressedLinear(CompressedModule):
    def forward(self, input: Tensor) -> Tensor:
        *first, last = weights = self.weights
        if (count := weights[0].groups) == 1:
            whole: Tensor = last(first[0](input) if first else input, self.bias)
            return whole
        outputs, inputs = self.dense_shape[:: -1 if self.is_transposed else 1]
        rows, width = input.reshape(-1, inputs), first[0].values.shape[1]
        if count * width > inputs:
            rows = functional.pad(rows, (0, count * width - inputs))
        terms = first[0](rows.unflatten(1, (count, width)).transpose(0, 1))
        terms = terms.unflatten(2, (count, -1)).permute(2, 1, 0, 3).flatten(2)
        parts: Tensor = last(terms).transpose(0, 1).flatten(1)[:, :outputs]
        result = parts.contiguous() if self.bias is None else parts + self.bias.to(parts.dtype)
        return result.view(*input.shape[:-1], outputs)


class CompressedEmbedding(CompressedModule):
    def forward(self, input: Tensor) -> Tensor:
        rows = self._rows(input)
        if hasattr(self, "scalar_embed_scale"):  # Gemma rounds it to the weight's dtype.
            return rows * rows.new_tensor(self.gain)
        return rows if self.gain == 1 else rows * self.gain

    def _rows(self, input: Tensor) -> Tensor:
        count, (*first, last), (tokens, width) = self.blocks, self.weights, self.dense_shape
        terms = last.rows(input, tokens)
        if not first:
            return terms
        down = first[0].dense()
        if count == 1:
            return terms @ down
        # A token has terms in one row of blocks, and zeros stand for the others.
        row = input.reshape(-1, 1) // (len(last.values) // count)
        mine = (row == torch.arange(count, device=input.device))[:, :, None]
        spread = terms.reshape(len(row), count, 1, terms.shape[-1] // count).transpose(0, 1) * mine
        values = torch.bmm(spread.flatten(2), down.unflatten(0, (count, -1)))
        return values.transpose(0, 1).flatten(1)[:, :width].contiguous().view(*input.shape, width)


class CompressedConv2d(CompressedModule):
    stride: tuple[int, int]
    dilation: tuple[int, int]
    padding_mode: str

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim == 3:
            return self.forward(input[None])[0]
        left, right, top, bottom = self.margins
        if self.padding_mode != "zeros" or (left, top) != (right, bottom):
            input, left, top = padded(input, self.margins, self.padding_mode), 0, 0
        count, (*first, last) = self.blocks, self.weights
        whole = Geometry(self.stride, (top, left), self.dilation)
        stride = self.stride
        dilation = self.dilation
        before, after = whole, POINTWISE if first else whole
        if self.split:
            before = Geometry((stride[0], 1), (top, 0), (dilation[0], 1))
            after = Geometry((1, stride[1]), (0, left), (1, dilation[1]))
        terms = first[0](input, None, before) if first else input
        if count > 1:
            terms = terms.unflatten(1, (count, count, -1)).transpose(1, 2).flatten(1, 3)
        result: Tensor = last(terms, self.bias, after)
        return result


def padded(images: Tensor, margins: Sequence[int], mode: str) -> Tensor:
    return functional.pad(images, list(margins), mode.replace("zeros", "constant"))


def is_transposed(module: nn.Module) -> bool:
    """Whether it is GPT-2's `Conv1D`, a linear layer whose weight is inputs × outputs."""
    return any(
        _full_name(kind) == "transformers.pytorch_utils.Conv1D" for kind in type(module).mro()
    )


def is_scaled(module: nn.Module) -> bool:
    """Whether it is an embedding that multiplies its rows by a constant, as in BART and Gemma."""
    name = _full_name(type(module))
    return name.startswith("transformers.models.") and name.endswith("ScaledWordEmbedding")


def gain(module: Any) -> float:
    """Return the constant by which a scaled embedding multiplies its rows, or else 1."""
    if not is_scaled(module):
        return 1.0
    return float(getattr(module, "scalar_embed_scale", None) or module.embed_scale)


def replacement_class(module: nn.Module) -> type[CompressedModule] | None:
    if isinstance(module, nn.Linear) or is_transposed(module):
        return CompressedLinear
    if isinstance(module, nn.Embedding):
        return CompressedEmbedding
    return CompressedConv2d if isinstance(module, nn.Conv2d) else None


def _full_name(kind: Any) -> str:
    return f"{kind.__module__}.{kind.__name__}"
