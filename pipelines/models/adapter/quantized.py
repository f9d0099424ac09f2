"""A weight of low-rank factors plus a quantized residual, which stays packed in memory."""

from collections.abc import Callable, Iterable
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from tilerank.buffers import Array, Shape
from tilerank.pipelines.models.adapter import packed_kernels
from tilerank.pipelines.models.adapter.layers import gain
from tilerank.pipelines.models.adapter.weight import Geometry, Weight
from tilerank.storage.stores.bllr.quantized import GROUP, Piece, powers
from tilerank.units import round_up

_BAND = 64
"""Rows of 4 bits are padded to a multiple of this, which suits every kernel."""
_LARGE = 2**22
"""The entries of an output, such as the logits of a batch, that are worth holding only once."""


def loaded_bytes(shape: Shape, bits: int, rank: int, dtype: torch.dtype) -> int:
    rows, cols, rank = shape[0], round_up(shape[1], GROUP), round_up(rank, packed_kernels.VECTOR)
    codes = rows * cols if bits > 4 else round_up(rows, _BAND) * (cols // 2 + 4 * cols // GROUP)
    return codes + (rows + cols) * rank + (rows + cols + rank) * _scale_dtype(dtype).itemsize


def _scale_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype of a piece's scales in a model of that dtype. Float16 lacks the range."""
    return dtype if dtype == torch.bfloat16 else torch.float32


class PackedPiece(nn.Module):
    """Some rows of a quantized weight. Up to 4 bits are held as 4, and more as int8.

    Its factors are padded with zeros for the 8-bit kernel. It computes in float32, except that a
    bfloat16 model decodes in bfloat16.
    """

    def __init__(self, piece: Piece) -> None:
        super().__init__()
        self.scale = _fixed(piece["unit"] * powers(piece["scales"]))
        self.spread = _fixed(powers(piece["spreads"]))
        self.height, self.rank, self.bits = len(self.scale), len(piece["terms"]), piece.bits
        zeros = 0, -self.rank % packed_kernels.VECTOR
        self.up = _fixed(np.pad(piece["up"], ((0, 0), zeros)))
        self.terms = _fixed(np.pad(piece["terms"], zeros))
        self.down = _fixed(np.pad(piece["down"], (zeros, (0, 0))))
        if self.bits > 4:
            self.values = _fixed(piece.levels().astype("i1"))
            return
        padding = 0, 0, 0, -self.height % _BAND
        codes = functional.pad(
            torch.from_numpy(piece.codes() + (8 - 2 ** (self.bits - 1))), padding
        )
        self.values = _fixed(packed_kernels.int4_packed(codes, packed_kernels.int4_band() or _BAND))
        groups = torch.stack(
            [_fixed(piece["steps"]).T / 2**self.bits, _fixed(piece["middles"]).T], 2
        )
        self.groups = _fixed(functional.pad(groups, padding).bfloat16())

    def forward(self, x: Tensor) -> Tensor:
        # Attributes would slow decoding. `DataParallel` moves them out of `_parameters`.
        own: Any = self._parameters or vars(self)
        x = x * own["spread"]
        if self.bits > 4:
            y = packed_kernels.times_int8(x, own["values"], own["scale"])
        else:
            sums = packed_kernels.times_int4(x, own["values"], own["groups"])
            y = sums[:, : self.height] * own["scale"].to(x.dtype)
        if not self.rank:
            return y
        terms = packed_kernels.times_int8(x, own["down"], own["terms"])
        return packed_kernels.add_times_int8(y, terms, own["up"])

    def rows(self, indices: Tensor) -> Tensor:
        if self.bits > 4:
            levels = self.values[indices]
        else:
            levels = packed_kernels.int4_rows(self.values, self.groups, indices)
        factored = self.up[indices] * self.terms.float() @ self.down.float()
        return (levels * self.scale[indices, None].float() + factored) * self.spread.float()

    def extra_repr(self) -> str:
        return f"{self.height} rows of {self.bits} bits, rank {self.rank}"


def _fixed(values: Array | Tensor) -> nn.Parameter:
    """Make a frozen parameter. An array is copied into PyTorch's own memory, which is aligned."""
    own = values if isinstance(values, Tensor) else torch.tensor(values, device="cpu")
    return nn.Parameter(own.contiguous(), False)


def product(
    pieces: Iterable[PackedPiece], x: Tensor, bias: Tensor | None, height: int = 0
) -> Tensor:
    """Given the `height` of all pieces, their outputs are not held twice while being joined."""
    rows, (*batch, inputs) = packed_kernels.as_rows(x, torch.float32), x.shape
    rows = functional.pad(rows, (0, lacking)) if (lacking := -inputs % GROUP) else rows
    if prod(batch) * height > _LARGE:
        y, top = x.new_empty(len(rows), height), 0
        for piece in pieces:
            span, part = slice(top, top := top + piece.height), piece.forward(rows)
            y[:, span] = part if bias is None else part.add_(bias[span])
    else:
        y = packed_kernels.joined([piece.forward(rows) for piece in pieces])
        y = (y if bias is None else y.add_(bias)).type_as(x)
    return y.view(*batch, y.shape[1])


def looked_up(pieces: Iterable[PackedPiece], indices: Tensor, width: int) -> Tensor:
    rows, top = torch.empty(*indices.shape, width, dtype=torch.float32, device=indices.device), 0
    for piece in pieces:
        if (is_own := (indices >= top) & (indices < top + piece.height)).any():
            rows[is_own] = piece.rows(indices[is_own] - top)[:, :width]
        top += piece.height
    if indices.numel() and not 0 <= indices.min() <= indices.max() < top:
        raise IndexError("index out of range in an embedding")
    return rows


def in_place_of(module: Any, pieces: Callable[[], Iterable[PackedPiece]], x: Tensor) -> Tensor:
    """What a linear layer or an embedding would give, with those pieces as its weight."""
    if isinstance(module, nn.Embedding):
        return looked_up(pieces(), x, module.embedding_dim) * gain(module)
    return product(pieces(), x, module.bias)


class QuantizedWeight(Weight):
    """A weight made of packed pieces. Its `values` are empty, and only carry a dtype and device."""

    def __init__(self, pieces: Iterable[PackedPiece], inputs: int, dtype: torch.dtype) -> None:
        super().__init__(torch.empty(0, inputs, dtype=dtype, device="cpu"))
        self.pieces = nn.ModuleList(pieces)
        if _scale_dtype(dtype) == torch.bfloat16:
            self.pieces.bfloat16()
        self.height = sum(piece.height for piece in self._pieces)

    def dense(self) -> Tensor:
        return self.rows(torch.arange(self.height, device=self.values.device), self.height)

    def rows(self, indices: Tensor, length: int) -> Tensor:
        return looked_up(self._pieces, indices, self.values.shape[1]).to(self.dtype)

    def forward(
        self, x: Tensor, bias: Tensor | None = None, geometry: Geometry | None = None
    ) -> Tensor:
        return product(self._pieces, x, bias, self.height)

    __call__ = forward  # It has no hooks, and looking for them would slow decoding.

    @property
    def _pieces(self) -> list[PackedPiece]:
        pieces: Any = self._modules["pieces"]
        return list(pieces)
