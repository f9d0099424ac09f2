"""Skeletons: a few points of a cluster that stand for all of it, as seen from afar.

Proxy points fill the space beyond a margin around the cluster. An interpolative decomposition of
the kernel between them and the cluster picks the skeleton. For two clusters that lie beyond each
other's margins, K(X, Y) ≈ Eₓᵀ Rₓ K(Sₓ, Sᵧ) Rᵧᵀ Eᵧ, where the rows of each E are orthonormal.

Errors here are root mean squares over a cluster. They are estimates, from the worst of some further
proxy points.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import scipy.linalg
import xxhash

from tilerank.buffers import Array, as_bytes, pieces
from tilerank.cluster import lapack
from tilerank.cluster.budget import Resources
from tilerank.pipelines.engine import costs, rates
from tilerank.pipelines.engine.job import JobContext
from tilerank.pipelines.engine.stage import Schedule, Stage, Task, Tiling
from tilerank.pipelines.kernels.functions import Kernel
from tilerank.pipelines.kernels.source import CELL, KernelSource, built_in
from tilerank.storage.commit.parts import Part, Parts
from tilerank.storage.core.view import View, Window
from tilerank.units import ceil_div

FINEST = 1e-14
"""The least error that rounding allows, for a variance of 1."""

_MARGIN = 0.45
"""The margin around a cluster, as a share of its longest side.

Under a half, only the neighbours in a k-d tree are near. A cluster that fills three dimensions has
twice this margin, or its skeleton would be too large.
"""
_FIRST_SKETCH, _SPARE_COLUMNS, _TEST_POINTS = 96, 6, 128
_ENTRY = np.dtype(
    [("rank", "<i8"), ("error", "<f8"), ("part", "<i8"), ("start", "<i8"), ("checksum", "<u8")]
)


def has_skeletons(view: Window) -> bool:
    """Whether this is a built-in kernel in up to three dimensions, beyond which none is small."""
    return (source := built_in(view)) is not None and source.points.shape[1] <= 3


class Skeleton(NamedTuple):
    basis: Array
    """E, whose orthonormal rows have an entry for each point of the cluster."""
    weights: Array
    """R, the triangular matrix between the basis and the skeleton's points."""
    points: Array
    """S, the points that stand for the cluster."""


@dataclass(frozen=True)
class Clusters:
    """The points behind each block of rows, then behind each block of columns if those differ."""

    source: KernelSource
    members: tuple[Array, ...]
    low: Array
    high: Array
    """`low` and `high` are the corners of each cluster's bounding box."""
    margins: Array

    @staticmethod
    def of(window: Window, *edges: Sequence[int]) -> Clusters:
        source = window.base
        assert isinstance(source, KernelSource)
        axes = zip(source.indices(window), edges, strict=False)
        members = tuple(own[a:b] for own, cuts in axes for a, b in pairwise(cuts))
        sets = [source.points[each] for each in members]
        low, high = np.array([x.min(0) for x in sets]), np.array([x.max(0) for x in sets])
        spreads = (np.linalg.svdvals(x - x.mean(0)) for x in sets)
        is_solid = np.array([len(s) > 2 and s[2] > s[0] / 4 for s in spreads])
        margins = _MARGIN * (1 + is_solid) * (high - low).max(1)
        least = 1e-12 * float((high.max(0) - low.min(0)).max()) or 1.0
        return Clusters(source, members, low, high, np.maximum(margins, least))

    def apart(self, one: int) -> Array:
        """Whether each cluster and this one lie beyond each other's margins."""
        gaps = np.maximum(self.low - self.high[one], self.low[one] - self.high).max(1)
        found: Array = gaps >= np.maximum(self.margins, self.margins[one])
        return found

    def proxies(self, one: int, count: int, rng: np.random.Generator) -> Array:
        """Points on ever larger boxes around the cluster, most of them close to its margin.

        They stay within the box of all the points, since nothing beyond it is asked for. A
        quarter are points of far clusters, so that no part of the data is slighted.
        """
        low, high, margin = self.low[one], self.high[one], self.margins[one]
        corners, tries = (self.low.min(0), self.high.max(0)), 2 * len(low) * count
        reach = max(1, (corners[1] - corners[0]).max() / margin)
        gaps = margin * 0.999 * reach ** np.maximum(0, rng.uniform(-0.15, 1, (tries, 1))) ** 3
        shares = rng.random((tries, len(low)))
        shares[np.arange(tries), rng.integers(len(low), size=tries)] = rng.integers(2, size=tries)
        points = np.clip(low - gaps + shares * (high - low + 2 * gaps), *corners)
        points = points[np.maximum(low - points, points - high).max(1) >= 0.998 * margin]
        others = rng.choice(np.flatnonzero(self.apart(one)), count // 4)
        real = [self.members[k][rng.integers(len(self.members[k]))] for k in others.tolist()]
        return np.concatenate([points[: count - len(real)], self.source.points[real]])


@dataclass(frozen=True)
class Skeletons:
    """The skeletons of all the clusters, kept in scratch. A cluster without one has rank 0."""

    clusters: Clusters
    table: Array
    parts: Parts

    @staticmethod
    def make(clusters: Clusters, error: float, job: JobContext) -> Skeletons | None:
        """Compute the skeletons to that error. Returns None if they would give no far block."""
        parts = job.keep(plan_skeletons(clusters, error, job.planner.free()))
        made = Skeletons(clusters, np.frombuffer(b"".join(parts), _ENTRY), parts)
        return made if any(made.far(one).any() for one in range(len(made.table))) else None

    @property
    def ranks(self) -> Array:
        return self.table["rank"]

    def far(self, one: int) -> Array:
        """Whether skeletons give the block of this cluster with each other one."""
        found: Array = self.clusters.apart(one) & (self.ranks > 0) & (self.ranks[one] > 0)
        return found

    def error(self, one: int, other: int) -> float:
        """Estimate the error of the block between two clusters, in the Frobenius norm."""
        entries = len(self.clusters.members[one]) * len(self.clusters.members[other])
        return float(self.table["error"][[one, other]].sum() * entries**0.5)

    def __getitem__(self, one: int) -> Skeleton:
        rank, _, part, start, checksum = self.table[one].item()
        size, dimensions = len(self.clusters.members[one]), self.clusters.low.shape[1]
        values = np.empty((rank, size + rank + dimensions))
        self.parts.read_into((part, 0), start, as_bytes(values), [checksum], values.nbytes)
        return Skeleton(values[:, :size], values[:, size : size + rank], values[:, size + rank :])

    def core(self, rows: Skeleton, cols: Skeleton) -> Array:
        """Return the small matrix R K(S, S′) R′ᵀ that lies between two skeletons' bases."""
        values = self.clusters.source.kernel(rows.points, cols.points)
        core: Array = rows.weights @ values @ cols.weights.T
        return core


def skeleton_memory(side: int) -> int:
    """Return the most bytes that the skeleton of a cluster of that many points takes."""
    return 8 * (side // 2) * (side + side // 2 + 3)


def plan_skeletons(clusters: Clusters, error: float, resources: Resources) -> Stage:
    count, side = len(clusters.members), max(map(len, clusters.members))
    each = int(np.clip(min(count // 8, 4096 // side), 1, 16))
    held = (each + 8) * skeleton_memory(side) + clusters.source.profile.memory
    held += costs.request_memory(resources)
    tasks, shared = ceil_div(count, each), clusters.source.nbytes * resources.remote
    seconds = count * side**2 * rates.COMPRESS_SECONDS

    def priced(schedule: Schedule) -> costs.Price:
        return costs.Price(tasks, tasks, held, seconds / schedule.tasks, shared=shared)

    best = costs.choose(resources, costs.single_threaded(resources), priced)
    tiling, extent = Tiling((count, 1), (each, 1), (each, 1)), (each * side, side)
    signature = "skeletons", error, xxhash.xxh3_128_hexdigest(np.concatenate(clusters.members).data)
    kernel, window = _Skeletonize(clusters, error), View.of(clusters.source)
    sizes = tuple(map(len, clusters.members))
    return Stage.of_parts(
        "skeletons", kernel, window, tiling, extent, best.schedule, best.cost, (signature, sizes)
    )


@dataclass(frozen=True)
class _Skeletonize:
    clusters: Clusters
    error: float

    def __call__(self, task: Task) -> Part:
        rows = task.tile.rows
        table, payload = np.zeros(len(rows), _ENTRY), list[memoryview]()
        for slot, one in enumerate(rows):
            if self.clusters.apart(one).any() and (found := self._skeleton(one)):
                start = sum(map(len, payload))
                payload.append(data := as_bytes(np.hstack(found[0]).copy("C")).data)
                checksum = xxhash.xxh3_64_intdigest(data)
                table[slot] = len(found[0].basis), found[1], rows.start, start, checksum
            task.tick(1 / len(rows))
        return Part(table.tobytes(), payload)

    def _skeleton(self, one: int) -> tuple[Skeleton, float] | None:
        """Find a cluster's skeleton and its error, or None if no small one is accurate enough.

        The points are the pivots of an LU decomposition of a random sketch, each column of which
        tests the pivots of those before it.
        """
        clusters, rng = self.clusters, np.random.default_rng(one)
        points, kernel = clusters.source.points[clusters.members[one]], clusters.source.kernel
        goal, most = self.error / kernel.variance, len(points) // 2
        first = _FIRST_SKETCH * (1 + (goal < 1e-12 and points.shape[1] > 1) * 2)
        widths = {min(first << doublings, most) for doublings in range(8)}
        for width in sorted(widths) if goal >= FINEST else ():
            test, proxies = (clusters.proxies(one, n, rng) for n in (_TEST_POINTS, 3 * width))
            if width <= _SPARE_COLUMNS:
                continue
            mixing = rng.standard_normal((len(proxies), width)) / len(proxies) ** 0.5
            places, lower, upper = scipy.linalg.lu(
                _times(kernel, points, proxies, mixing), p_indices=True, check_finite=False
            )
            errors = abs(upper.diagonal()) * np.sqrt(np.square(lower).mean(axis=0))
            rank = 1 + int(np.flatnonzero(errors > max(goal / 3, FINEST)).max(initial=0))
            if rank + _SPARE_COLUMNS > width:
                continue
            interpolation, chosen = lower[places, :rank].T.copy(), np.argsort(places)[:rank]
            lapack.substitute(lower[:rank, :rank].copy(), interpolation, transposed=True)
            values = kernel.correlation(points, test)
            squares = np.square(values - interpolation.T @ values[chosen])
            if (error := float(squares.mean(axis=0).max() ** 0.5)) <= 8 * max(goal, 4 * FINEST):
                basis, weights = np.linalg.qr(interpolation.T)
                return Skeleton(basis.T, weights, points[chosen]), error * kernel.variance
        return None


def _times(kernel: Kernel, rows: Array, cols: Array, x: Array) -> Array:
    """The correlations times x, a strip at a time."""
    strips = (strip for strip, _ in pieces((len(rows), len(cols)), max(2 * CELL, len(cols))))
    return np.concatenate([kernel.correlation(rows[strip], cols) @ x for strip in strips])
