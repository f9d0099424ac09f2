"""The covariances of each layer's inputs and gradients.

A position that gets no gradient, such as padding, counts for nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tilerank.buffers import Array
from tilerank.errors import NotFiniteError
from tilerank.pipelines.models.adapter.gradients import Watcher
from tilerank.pipelines.models.adapter.inventory import Member
from tilerank.pipelines.models.adapter.layers import gain, padded
from tilerank.units import ceil_div

_DAMPING, _SHRINKAGE, _FLOOR = 0.01, 0.1, 1e-3
_EVEN_SHARE = 0.2
"""The share of an embedding's row metric that is spread over all tokens, seen or not."""
_PATCHES = 24_000
"""The number of a convolution's input patches that are drawn from all the batches together."""
_STRIP = 512


def statistics(
    members: Sequence[Member], batches: int, run: Callable[[Collection[Any], Watcher], None]
) -> dict[str, Array]:
    """Collect each layer's weight W, its metrics G and C, and the mean input of each module.

    `run` takes that many batches forwards and backwards, and shows those modules to a watcher.
    """
    quota = ceil_div(_PATCHES, max(1, batches))
    uses = {
        m: _ModuleStatistics(m, member, quota)
        for member in members
        for m in member.modules.values()
    }
    run(uses, lambda m, x, y: uses[m].watch(x))
    found: dict[str, Array] = {}
    for member in members:
        name, weight = member.layer.name, member.matrix.float()
        ours = [uses.pop(module) for module in member.modules.values()]
        means = torch.stack([use.mean for use in ours])
        outputs, inputs, scale = _combined([use.metrics() for use in ours])
        if not batches:  # Then each layer's relative error counts alike.
            scale = 1 / (float(weight.square().sum()) or 1)
        if not np.isfinite(scale):
            raise NotFiniteError(f"The gradients at {name} are NaN or infinite. Check the data.")
        values = {"W": weight, "G": outputs, "C": inputs, "means": means}
        found |= {f"{name}/{key}": value.cpu().numpy() for key, value in values.items()}
        found[f"{name}/scale"] = np.array([scale])
    return found


class _Covariance:
    """Accumulates the second moments of rows. Past a side of `longest`, it keeps the diagonal."""

    def __init__(self, side: int, longest: int, centred: bool) -> None:
        self.side, self.is_square, self.centred, self.count = side, side <= longest, centred, 0
        self.origin = self.total = self.products = torch.zeros(side)

    def add(self, rows: Tensor) -> None:
        rows, side = rows.float(), self.side
        if not len(rows):
            return
        if not self.count:
            self.origin = rows.mean(0) * self.centred  # Or a large mean would cancel the digits.
            self.total = rows.new_zeros(side)
            self.products = rows.new_zeros((side,) * (1 + self.is_square))
        if self.centred:
            rows = rows - self.origin
            self.total += rows.sum(0)
        self.count += len(rows)
        if self.products.ndim == 1:
            self.products += rows.square().sum(0)
            return
        for start in range(0, side, _STRIP):
            strip = slice(start, start + _STRIP)
            self.products[strip, start:].addmm_(rows[:, strip].T, rows[:, start:])

    @property
    def mean(self) -> Tensor:
        return self.origin + self.total / max(1, self.count)

    def metric(self) -> Tensor:
        """Finish the covariance in place. The fewer rows it has seen, the more it is damped."""
        values, offset = self.products.div_(max(1, self.count)), self.total / max(1, self.count)
        if values.ndim == 1:
            diagonal = values.sub_(offset.square())
        else:
            values.triu_().add_(values.triu(1).T).addr_(offset, offset, alpha=-1)
            diagonal = values.diagonal()
        share = _DAMPING + _SHRINKAGE * min(10, self.side / max(1, self.count))
        diagonal.clamp_(min=0).mul_(1 + share).add_(_FLOOR * diagonal.mean())
        return values


class _ModuleStatistics:
    """Accumulates the inputs of one module, and the gradients at its output."""

    def __init__(self, module: Any, member: Member, quota: int) -> None:
        self.module, self.quota, self.positions = module, quota, 0.0
        self.looks_up, self.generator = isinstance(module, nn.Embedding), torch.Generator()
        (rows, cols), longest = member.layer.shape(), member.layer.longest_metric
        self.gradients = _Covariance(cols if self.looks_up else rows, longest, centred=False)
        self.inputs = _Covariance(cols, longest, centred=True)
        self.tokens = torch.zeros(rows * self.looks_up)

    def watch(self, given: Tensor) -> Callable[[Tensor], None]:
        return partial(self._add, given.clone())  # The model may change it in place.

    def _add(self, given: Tensor, gradient: Tensor) -> None:
        if is_image := isinstance(self.module, nn.Conv2d):
            given, gradient = (t if t.ndim == 4 else t[None] for t in (given, gradient))
            gradient = gradient.movedim(1, -1)
        gradient = torch.atleast_2d(gradient)
        places = gradient.any(-1).nonzero()
        self.positions += len(places)
        if is_image and len(places) > self.quota:
            places = places[torch.randperm(len(places), generator=self.generator)[: self.quota]]
        where = places.unbind(1)
        self.gradients.add(gradient[where] * gain(self.module))
        if self.looks_up:
            tokens = torch.atleast_1d(given)[where].cpu()
            self.tokens += torch.bincount(tokens, minlength=len(self.tokens))
        else:
            rows = _patches(self.module, given) if is_image else torch.atleast_2d(given)
            self.inputs.add(rows[where].flatten(1))

    @property
    def mean(self) -> Tensor:
        return self.inputs.mean.cpu()

    def metrics(self) -> tuple[Tensor, Tensor]:
        """Return the metric for the weight's rows, and that for its columns."""
        gradients = self.gradients.metric().cpu()
        if not self.looks_up:
            return gradients.mul_(self.positions), self.inputs.metric().cpu()
        even = _EVEN_SHARE * self.tokens.mean()
        return (1 - _EVEN_SHARE) * self.tokens + even, gradients


def _patches(module: nn.Conv2d, images: Tensor) -> Tensor:
    """A view of images × height × width × channels × the kernel's two sides."""
    images = padded(images, module._reversed_padding_repeated_twice, module.padding_mode)
    for axis, size, stride, gap in zip(
        (2, 3), module.kernel_size, module.stride, module.dilation, strict=True
    ):
        images = images.unfold(axis, (size - 1) * gap + 1, stride)[..., ::gap]
    return images.movedim(1, 3)


def _combined(pairs: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor, float]:
    """Merge the metrics of a weight's uses into one pair with diagonals of mean 1, and a scale."""
    sizes = [[float(_diagonal(metric).mean()) for metric in pair] for pair in pairs]
    scale, found = sum(rows * cols for rows, cols in sizes), []
    for side in (0, 1):
        if not scale:
            found.append(torch.ones(len(pairs[0][side])))
            continue
        first, *others = sorted(
            (
                pair[side].mul_(size[1 - side] / scale)
                for pair, size in zip(pairs, sizes, strict=True)
            ),
            key=lambda metric: -metric.ndim,
        )
        for other in others:
            (first if other.ndim == 2 else _diagonal(first)).add_(other)
        found.append(first)
    return found[0], found[1], scale


def _diagonal(metric: Tensor) -> Tensor:
    return metric.diagonal() if metric.ndim == 2 else metric
