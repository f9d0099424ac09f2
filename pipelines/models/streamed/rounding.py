"""Some rows of a weight as low-rank factors, and a residual rounded with error feedback.

Columns are rounded one by one, and each one's error is handed on to those that remain, as in GPTQ.
With C = U Uᵀ, a column's rounding error then costs only its pivot of U. The factors take out what
would widen the groups' ranges, and their own rounding goes into the residual.
"""

from dataclasses import dataclass

import numpy as np

from tilerank.buffers import Array, Shape
from tilerank.cluster.device import Device
from tilerank.cluster.executor import Tick
from tilerank.pipelines.compression.svd import Decomposer
from tilerank.pipelines.models.streamed.metrics import ErrorMetric
from tilerank.storage.stores.bllr.quantized import BITS, GROUP, OCTAVE, Piece, levels, powers

_RANKS = (0, 1, 2, 4, 8, 16, 32)
_SAMPLED = 2**16
"""Entries on which each choice's error is measured."""
_SHRINKS = {2: (1, 0.8, 0.6), 3: (1, 0.9, 0.8), 4: (1, 0.93)}
"""Shares of a group's range that are tried. Clipping pays only at few bits."""
_LAZY = 64
"""Columns whose errors are handed on together."""


def choices(shape: Shape) -> list[tuple[int, int]]:
    """List the pairs of width and rank that a piece of that shape may take."""
    return [(bits, rank) for rank in _RANKS if 8 * rank <= min(shape) for bits in BITS]


@dataclass
class Rounding:
    weight: Array
    """The rows in float32. They are overwritten."""
    rows: Array
    metric: ErrorMetric
    device: Device

    def __post_init__(self) -> None:
        """Scale the columns, to share their differences equally between range and cost."""
        self.shape, pivots = (len(self.weight), len(self.weight.T)), self.metric.pivots()
        sizes = np.sqrt(np.einsum("ij,ij->j", self.weight, self.weight))
        wanted = np.sqrt(np.maximum(sizes, sizes.mean() / 30 or 1) / pivots)
        padding = -self.shape[1] % GROUP
        self.spreads = np.pad(_exponents(wanted / wanted.max()), (0, padding))
        self.weight = np.pad(self.weight, [(0, 0), (0, padding)]) if padding else self.weight
        self.weight /= powers(self.spreads)
        self.costs = np.square(np.pad(pivots, (0, padding)) * powers(self.spreads))

    def errors(self) -> Array:
        """Estimate the error of each of the `choices`, from a sample that favours costly rows."""
        options = choices(self.shape)
        up, terms, down = self._factors(options[-1][1])
        shares = (self.rows * np.einsum("ij,ij->i", self.weight, self.weight)).astype(float)
        if not (total := shares.sum()):
            return np.zeros(len(options))
        count = max(16, _SAMPLED // self.shape[1])
        drawn = shares.cumsum().searchsorted((np.arange(count) + 0.5) * total / count)
        some, times = np.unique(drawn, return_counts=True)
        weights, errors = self.rows[some] * times * total / count / shares[some], []
        for bits, rank in options:
            rest = self.weight[some] - up[some, :rank] * terms[:rank] @ down[:rank]
            grid = _Levels(rest, bits, self.costs)
            errors.append(weights @ (grid.errors.sum(axis=1) * np.square(grid.scale, dtype=float)))
        return np.array(errors)

    def piece(self, bits: int, rank: int, tick: Tick) -> Piece:
        up, terms, down = self._factors(rank)
        if rank:
            self.weight -= up * terms @ down
        grid = _Levels(self.weight, bits, self.costs)
        spreads = powers(self.spreads)
        device = self.device
        codes = np.zeros(self.weight.shape[::-1], np.uint8)
        middles, steps = (np.ascontiguousarray(x.T, "f4") for x in (grid.middles, grid.steps))
        for order, root in self.metric.roots():
            root *= spreads[order, None]
            root /= root.diagonal().copy()
            # A column's row here holds its values, and then its errors.
            columns = self.weight.T[order]
            for start in range(0, len(order), _LAZY):
                now = slice(start, start + _LAZY)
                earlier = device.upload(root[:start, now].T) @ device.upload(columns[:start])
                targets, local = columns[now] + device.download(earlier), root[now, now].T.copy()
                for k, column in enumerate(order[now].tolist()):
                    group = middles[column // GROUP], steps[column // GROUP]
                    target = targets[k] + local[k, :k].dot(columns[start : start + k])
                    codes[column] = code = _nearest(target, *group, bits)
                    columns[start + k] -= levels(code, *group, bits)
                tick(_LAZY / self.shape[1])
        groups = {"middles": grid.middles, "steps": grid.steps} if bits < 8 else {}
        factors = {"up": up, "terms": terms, "down": down}
        scales = {"unit": grid.unit, "scales": grid.scales, "spreads": self.spreads}
        return Piece.made(np.ascontiguousarray(codes.T), bits, **groups, **factors, **scales)

    def _factors(self, rank: int) -> tuple[Array, Array, Array]:
        """Return the left factor, a float for each term, and the right factor. Both fit int8."""
        if not rank:
            return self.weight[:, :0], np.zeros(0, "f4"), self.weight[:0]
        device, roots = self.device, np.sqrt(self.rows / (self.rows.max() or 1), dtype=float)
        block = device.upload((roots[:, None] * self.weight)[None])
        spares = [device.spare(np.empty(block.shape))] * 2
        decomposer = Decomposer(block, device.squared_norms(block), spares, [(0,)], device)
        down, across = _integers(decomposer.to_rank(rank)[0].terms.v[0, :rank])
        up, along = _integers(down * across[:, None] @ self.weight.T)
        return up.T, along * across, down


def _integers(vectors: Array) -> tuple[Array, Array]:
    """Each row as integers up to 127, and what multiplies them."""
    units = (abs(vectors).max(axis=1) / 127).astype("f4")
    return np.rint(vectors / np.where(units, units, 1)[:, None]).astype("f4"), units


def _exponents(shares: Array) -> Array:
    """Encode values of at most 1 as the bytes that `powers` decodes, rounding the values up."""
    exponents: Array = np.floor(-OCTAVE * np.log2(np.clip(shares, 2 ** (-255 / OCTAVE), 1)))
    return exponents.astype(np.uint8)


def _nearest(values: Array, middles: Array, steps: Array, bits: int) -> Array:
    positions = values if bits == 8 else (values - middles) * (np.float32(2**bits) / steps)
    codes: Array = np.rint(positions + 2 ** (bits - 1)).clip(bits == 8, 2**bits - 1)
    return codes


class _Levels:
    """The levels of each group, and the cost of rounding to the nearest.

    It divides the values by their rows' scales, in place.
    """

    def __init__(self, values: Array, bits: int, costs: Array) -> None:
        largest = np.maximum(values.max(axis=1), -values.min(axis=1)) / (127 * (1 - 2.0**-bits))
        self.unit = np.array(largest.max() or 1, "f4")
        self.scales = _exponents(largest / self.unit)
        self.scale = self.unit * powers(self.scales)
        values /= self.scale[:, None]
        groups = values.reshape(len(values), -1, GROUP)
        low, high = groups.min(axis=2, keepdims=True), groups.max(axis=2, keepdims=True)
        self.errors = np.full(groups.shape[:2], np.inf)
        self.middles, self.steps = np.zeros((2, *groups.shape[:2]), "f4")
        for shrink in _SHRINKS.get(bits, (1,)):
            steps = np.ceil((high - low) * shrink / (1 - 2.0**-bits)).clip(1, 255)
            middles = np.rint((low + high + steps * 2.0**-bits) / 2).clip(-127, 127)
            rest = levels(_nearest(groups, middles, steps, bits), middles, steps, bits)
            rest -= groups
            errors = np.einsum("igk,igk,gk->ig", rest, rest, costs.reshape(-1, GROUP))
            is_better = errors < self.errors
            for kept, new in ((self.middles, middles), (self.steps, steps), (self.errors, errors)):
                np.copyto(kept, new.reshape(kept.shape), where=is_better)
