"""The statistics by which weights are rounded to a budget of bits, a segment at a time."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import ref

import numpy as np
import torch
from torch import Tensor

from tilerank.buffers import Array, empty
from tilerank.cluster.cpu import trim_heap
from tilerank.cluster.executor import Tick
from tilerank.pipelines.models.adapter.checkpoint import StoredWeight
from tilerank.pipelines.models.adapter.passes import Passes
from tilerank.pipelines.models.bundles import Bundles
from tilerank.pipelines.models.streamed.metrics import FLOAT, ErrorMetric, factored_panels, panels

_EVEN = 0.2
"""The share of a vocabulary's weight that goes to all tokens alike, since many are never seen."""


def memory(passes: Passes, panel: int) -> int:
    """Return the most bytes that a step holds, if a covariance's panels are up to that wide."""
    weights = passes.segments.weights
    layers = max(weights.values(), key=lambda ws: sum(w.window.shape[1] for w in ws))
    squares = [
        4 * (p.stop - p.start) ** 2 for w in layers for p in panels(w.window.shape[1], panel)
    ]
    decoded = max(sum(w.window.size for w in weights[k]) for k in range(passes.segments.tail))
    in_blocks = max(sum(squares) + max(max(squares), passes.running), passes.running + decoded)
    return max(in_blocks, passes.predicting + 2 * max(squares)) + passes.always


def of_inputs(
    passes: Passes, block: int, inputs: Bundles | None, panel: int, tick: Tick
) -> dict[str, Array]:
    """Run all the fitting text through a block, and return the column metrics of its layers."""
    sums = _MetricSums(panel, passes.fitting)
    for number, tokens in enumerate(passes.fitting):
        passes.advanced(block, tokens, number, inputs, {}, tick, sums.observe)
        trim_heap()
        tick(1 / len(passes.fitting))
    return sums.metrics(passes.segments.weights[block])


def with_gradients(
    passes: Passes,
    segment: int,
    inputs: Bundles | None,
    later: Bundles | None,
    ends: Bundles | None,
    panel: int,
    tick: Tick,
) -> dict[str, Array]:
    """Return both metrics of a segment's layers, and the gradients at its input.

    The tail returns unfinished sums, which the front is given as `ends`.
    """
    sums = _MetricSums(panel, passes.surveyed)
    found = passes.backward(segment, inputs, later, sums.observe, tick)
    if segment == passes.segments.tail:
        return found | sums.unfinished()
    if ends:
        sums.merge(ends, passes.segments.weights[segment])
    return found | sums.metrics(passes.segments.weights[segment])


@dataclass
class _MetricSums:
    """Accumulates the sums behind the row metric and the column metric of each layer."""

    panel: int
    batches: Sequence[Tensor]
    columns: dict[str, list[Array]] = field(default_factory=dict)
    rows: dict[str, Any] = field(default_factory=lambda: defaultdict(float))
    owners: dict[str, str] = field(default_factory=dict)
    last: tuple[ref[Tensor], str] | None = None

    @property
    def tokens(self) -> int:
        return sum(batch.numel() for batch in self.batches)

    def observe(self, weight: StoredWeight, module: str, x: Tensor, y: Tensor) -> None:
        name = weight.name
        if x.is_floating_point():
            is_shared = self.last is not None and self.last[0]() is x
            self.last = self.last if self.last and is_shared else (ref(x), name)
            self.owners[name] = self.last[1]
            if not is_shared:
                self._add(name, x.detach())
        if y.requires_grad:
            y.register_hook(
                partial(self._add_gradient, weight, None if x.is_floating_point() else x)
            )

    def unfinished(self) -> dict[str, Array]:
        found = {f"{name}/rows": rows.numpy() for name, rows in self.rows.items()}
        for name, owner in self.owners.items():
            found |= {f"{name}/{k}": panel for k, panel in enumerate(self.columns[owner])}
        return found

    def merge(self, tail: Bundles, weights: Sequence[StoredWeight]) -> None:
        """Add the tail's uses of these weights. With rows that sum to 1, the columns simply add."""
        for name, (height, width) in ((w.name, w.window.shape) for w in weights):
            moments, rows = self._moments(name, width), torch.zeros(height, dtype=torch.float64)
            uses = [(self.rows.get(name), moments)]
            if f"{name}/rows" in tail:
                stored = [tail[f"{name}/{k}"] for k in range(len(moments))]
                uses.append((torch.from_numpy(tail[f"{name}/rows"]), stored))
            for own, sums in uses:
                if own is not None and (total := float(own.sum())):
                    rows += own * sum(float(each.trace()) for each in sums)
                    for panel, each in zip(moments, sums, strict=True):
                        np.multiply(each, total, out=each)
                        panel += 0 if each is panel else each
            self.rows[name] = (1 - _EVEN) * rows / (rows.sum() or 1) + _EVEN / height
            self.owners[name] = name

    def metrics(self, weights: Sequence[StoredWeight]) -> dict[str, Array]:
        """Finish the metrics of those weights. A layer that no token has reached costs nothing."""
        found: dict[str, Array] = {}
        for name, (height, width) in ((w.name, w.window.shape) for w in weights):
            if (owner := self.owners.get(name, name)) == name:
                found |= factored_panels(name, self._moments(name, width), self.tokens)
            rows = (torch.zeros(height) + self.rows[name]) / (2 * self.tokens**2)
            found |= ErrorMetric.arrays(name, owner, rows.numpy())
        return found

    def _moments(self, name: str, width: int) -> list[Array]:
        if name not in self.columns:
            sides = (len(range(width)[span]) for span in panels(width, self.panel))
            self.columns[name] = [empty((side, side), FLOAT) for side in sides]
            for panel in self.columns[name]:
                panel.fill(0)
        return self.columns[name]

    def _add(self, name: str, x: Tensor) -> None:
        x = x.reshape(-1, width := x.shape[-1])
        for panel, span in zip(self._moments(name, width), panels(width, self.panel), strict=True):
            torch.from_numpy(panel).addmm_(x[:, span].T, x[:, span])

    def _add_gradient(self, weight: StoredWeight, indices: Tensor | None, gradient: Tensor) -> None:
        squares = gradient.reshape(-1, gradient.shape[-1]).square()
        if indices is None:
            self.rows[weight.name] += squares.sum(0).double()
            return
        self._add(weight.name, gradient)
        self.rows[weight.name] += (
            indices.flatten().bincount(minlength=weight.window.shape[0]).double()
        )
