"""The forms that a layer's weight can take, and what each costs. Arithmetic only."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from tilerank.buffers import Array, Shape
from tilerank.units import ceil_div

_GRIDS = (1, 2, 4)
_SMALLEST_BLOCK = 16
"""The shortest side of a block that is tried unasked."""
_MOST_RANKS = 64


@dataclass(frozen=True)
class ModelRequest:
    reduce: float
    """The share of all the parameters' bytes to remove by rank."""
    reduce_flops: float
    """The share of the layers' arithmetic to remove."""
    blocks: int | None
    int8: bool
    has_usual_flops: bool = False
    """Whether `reduce_flops` was left to follow from the layers."""


@dataclass(frozen=True)
class Form:
    blocks: int = 1
    """The number of blocks along each side."""
    split: bool = False
    """Whether a convolution's first factor takes its height, and the second its width."""

    def __str__(self) -> str:
        return f"{self.blocks}{' split' * self.split}"


@dataclass(frozen=True)
class Choice:
    form: Form
    rank: int
    """The rank of every block."""


@dataclass(frozen=True)
class Layer:
    """One weight, however many modules share it, as a matrix of outputs × inputs.

    An embedding has a row for each token, and a convolution a column for each entry of a patch.
    """

    name: str
    outputs: int
    inputs: int
    kernel: Shape | None
    """The height and width of a convolution's kernel, or None for any other layer."""
    itemsize: int
    uses: int = 1
    biases: int = 0
    """How many of its modules have no bias of their own, and gain one with their factors."""
    positions: float = 1
    """How often a pass multiplies by it."""
    stride: int = 1
    """A convolution's stride along the width, which the first factor of a split cannot use."""
    longest_metric: int = 8192
    """Past this side, only the diagonal of a covariance is kept."""

    def shape(self, split: bool = False) -> Shape:
        height, width = self.kernel or (1, 1)
        if split:
            return self.outputs * width, self.inputs * height
        return self.outputs, self.inputs * height * width

    def block(self, form: Form) -> Shape:
        """Return a block's shape. Shorter last blocks are padded to it, to run as one batch."""
        rows, cols = self.shape(form.split)
        return ceil_div(rows, form.blocks), ceil_div(cols, form.blocks)

    @property
    def nbytes(self) -> int:
        return prod(self.shape()) * self.itemsize

    @property
    def flops(self) -> float:
        return 2.0 * prod(self.shape()) * self.positions

    def factor_bytes(self, form: Form, rank: Any) -> Any:
        numbers = form.blocks**2 * rank * sum(self.block(form))
        return (numbers + self.biases * self.outputs) * self.itemsize

    def factor_flops(self, form: Form, rank: Any) -> Any:
        rows, cols = self.block(form)
        first = cols * (self.stride if form.split else 1)
        return 2.0 * form.blocks**2 * rank * (first + rows) * self.positions

    def ranks(self, form: Form) -> Array:
        """List the ranks that save bytes. Of many, keep the multiples of 8, which run fastest."""
        ranks = np.arange(1, min(self.block(form)) + 1)
        ranks = ranks[self.factor_bytes(form, ranks) < self.nbytes]
        step = 1 if len(ranks) <= _MOST_RANKS else 8
        return np.extract((ranks % step == 0) | (ranks < step), ranks)

    def forms(self, blocks: int | None) -> list[Form]:
        """List the forms that could save bytes. With `blocks`, only that grid is considered."""
        splits = [False] + [True] * bool(self.kernel and min(self.kernel) > 1)
        forms = [Form(n, split) for n in ([blocks] if blocks else _GRIDS) for split in splits]
        if not blocks:
            forms = [f for f in forms if f.blocks == 1 or min(self.block(f)) >= _SMALLEST_BLOCK]
        return [form for form in forms if self._divides(form.blocks) and len(self.ranks(form))]

    def _divides(self, blocks: int) -> bool:
        sides = self.outputs, self.inputs
        if self.kernel:  # Its blocks run as the groups of a convolution.
            return all(side % blocks == 0 for side in sides)
        return all((blocks - 1) * ceil_div(side, blocks) < side for side in sides)

    def arranged(self, matrix: Array, split: bool) -> Array:
        """The weight's entries in the form's order."""
        if not (split and self.kernel):
            return matrix
        entries = matrix.reshape(self.outputs, self.inputs, *self.kernel)
        return entries.transpose(0, 3, 1, 2).reshape(self.shape(split))

    def restored(self, matrix: Array, split: bool) -> Array:
        """The inverse of `arranged`."""
        if not (split and self.kernel):
            return matrix
        entries = matrix.reshape(self.outputs, self.kernel[1], self.inputs, self.kernel[0])
        return entries.transpose(0, 2, 3, 1).reshape(self.shape())
