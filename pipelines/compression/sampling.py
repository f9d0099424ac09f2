"""A few blocks that stand for all of them."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from tilerank.buffers import Array, Shape

Weights = Mapping[tuple[int, int], float]
"""For each sampled block, how many it stands for."""

_NEAR_LEVELS = 3


def draw(counts: Shape, rows: int, far: int, seed: int) -> Weights:
    """Draw blocks from `rows` rows of the grid, each weighted by how many it stands for.

    A row gives its diagonal block, one from each of its nearest neighbourhoods, and `far` others,
    since the few blocks near the diagonal often hold most of the bytes.
    """
    (down, across), rng = counts, np.random.default_rng([seed, *counts])
    far = max(far, rows * far // down)  # A wide matrix has few rows to draw from.
    rows, weights = min(rows, down), defaultdict[tuple[int, int], float](float)
    for i in ((np.arange(rows) + rng.random()) * down / rows).astype(int).tolist():
        near = [range(i, i + 1)]
        near += [range((i >> k ^ 1) << k, ((i >> k ^ 1) + 1) << k) for k in range(_NEAR_LEVELS)]
        for span in (range(across)[span.start : span.stop] for span in near):
            if span:
                weights[i, span[rng.integers(len(span))]] += len(span) * down / rows
        first = i >> _NEAR_LEVELS << _NEAR_LEVELS
        skipped = len(range(across)[first : first + 2**_NEAR_LEVELS])
        if others := across - skipped:
            for j in ((np.arange(far) + rng.random()) * others / far).astype(int).tolist():
                weights[i, j + skipped * (j >= first)] += others / far * down / rows
    return weights


def everything(counts: Shape) -> Weights:
    return {(i, j): 1.0 for i in range(counts[0]) for j in range(counts[1])}


def coarsened(weights: Weights, counts: Shape, doublings: int) -> Weights:
    """Move a sample to the larger blocks around the same places, to compare two sizes fairly."""
    found: dict[tuple[int, int], float] = {}
    for position, weight in weights.items():
        i, j = (k >> doublings for k in position)
        held = [
            len(range(n)[k << doublings : (k + 1) << doublings])
            for n, k in zip(counts, (i, j), strict=True)
        ]
        found[i, j] = found.get((i, j), 0) + weight / (held[0] * held[1])
    return found


def folded(weights: Weights) -> Weights:
    """Move a sample onto the upper triangle, whose blocks already count for their mirror images."""
    found = defaultdict[tuple[int, int], float](float)
    for (i, j), weight in weights.items():
        found[min(i, j), max(i, j)] += weight if i == j else weight / 2
    return found


def weighted(offers: Array, weights: Weights, counts: Shape) -> Array:
    """Multiply the offers' sizes and errors by their weights, and sort them as in the grid."""
    table = offers[np.argsort(offers["block"], kind="stable")]
    blocks, lengths = np.unique(table["block"], return_counts=True)
    weight = np.repeat([weights[divmod(block, counts[1])] for block in blocks.tolist()], lengths)
    table["size"] = np.rint(table["size"] * weight)
    for field in ("norm", "error", "bound"):
        table[field] *= weight
    return table
