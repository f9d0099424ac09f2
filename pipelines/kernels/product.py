"""Y = K X for a symmetric built-in kernel. Each pair of blocks is evaluated once and used twice."""

from dataclasses import dataclass
from itertools import product
from math import isqrt

import numpy as np

from tilerank.buffers import Array, allocate, carve, real_view
from tilerank.cluster.budget import Resources
from tilerank.cluster.cpu import CPU
from tilerank.cluster.device import Device
from tilerank.pipelines.engine import costs
from tilerank.pipelines.engine.copying import Generated
from tilerank.pipelines.engine.stage import Operand, Schedule, Stage, Target, Task, Tiling
from tilerank.pipelines.kernels.skeletons import Clusters, Skeletons, skeleton_memory
from tilerank.pipelines.kernels.source import CELL
from tilerank.storage.core.grid import as_slice, cut
from tilerank.storage.core.view import Window, load
from tilerank.units import KiB, MiB

_TASK_ENTRIES = 2**31
"""The entries that one task evaluates, which take about twenty seconds."""


def plan_kernel_product(
    clusters: Clusters, skeletons: Skeletons | None, x: Window, resources: Resources
) -> Stage:
    """Plan K X without the nugget's share. The sum of the stage's outputs is that product.

    The rows of X and Y are in the order of the clusters. With skeletons, far blocks use them.
    """
    count, size = len(clusters.members), x.size * x.dtype.itemsize
    side, entries = max(map(len, clusters.members)), x.shape[0] ** 2 / (20 if skeletons else 2)
    # X, Y and their coefficients. On a cluster, also a finished Y on its way.
    held = (
        (3 + 2 * resources.remote) * size + x.base.profile.memory + clusters.source.profile.memory
    )
    held += 32 * x.shape[0] + 3 * skeleton_memory(side) * bool(skeletons) + 8 * MiB
    shared = 2 * clusters.source.nbytes * resources.remote

    source, card = clusters.source, resources.gpu.limit if resources.gpu else 0
    on_card = 2 * size + source.on_card + 2 * KiB * count
    on_card *= bool(source.on_card) and on_card <= card

    def parts(schedule: Schedule) -> int:
        slots = schedule.tasks * resources.workers
        return min(count, slots * int(np.ceil(entries / _TASK_ENTRIES / slots)))

    def priced(schedule: Schedule) -> costs.Price:
        seconds, flops = entries * 1e-8 / schedule.tasks, 4 * entries * x.shape[1]
        return costs.Price(parts(schedule), 0, held, seconds, 0, on_card, 4 * MiB, flops, shared)

    best = costs.choose(resources, costs.single_threaded(resources), priced)
    tasks = parts(best.schedule)
    tiling = Tiling(x.shape, x.shape, x.shape, tuple(range(k, count, tasks) for k in range(tasks)))
    kernel, target = _SymmetricProduct(clusters, skeletons), Target(x.dtype, "memory")
    schedule = best.placed(resources) if on_card else best.schedule
    return Stage("multiply", kernel, (Operand(x, None),), target, tiling, schedule, best.cost, None)


@dataclass(frozen=True)
class _SymmetricProduct:
    """The kernel of a task that multiplies by some block rows of K, and by their mirror images.

    Row i evaluates the pair (i, j) or leaves it to row j by the parity of i + j, so that all rows
    have about the same work.
    """

    clusters: Clusters
    skeletons: Skeletons | None

    def __call__(self, task: Task) -> Array:
        skeletons, members, source = self.skeletons, self.clusters.members, self.clusters.source
        x = np.ascontiguousarray(load(task.operands[0]))
        y, buffer = CPU.zeros((len(x), len(x.T)), x.dtype), allocate(8 * CELL)
        edges = np.cumsum([len(each) for each in members])[:-1]
        xs, ys = np.split(real_view(x), edges), np.split(real_view(y), edges)
        device, far = task.device, {}
        near = [
            tuple(map(device.upload, (source.points[each], *pair)))
            for each, *pair in zip(members, xs, ys, strict=True)
        ]
        for one in np.flatnonzero(skeletons.ranks).tolist() if skeletons else ():
            basis, weights, points = skeletons[one]  # type: ignore[index]
            charges = weights.T @ (basis @ xs[one])
            far[one] = points.copy(), charges, np.zeros_like(charges)
        for i in task.inner:
            is_far = skeletons.far(i) if skeletons else np.zeros(len(members), bool)
            for j in (j for j in range(len(members)) if j == i or (j > i) == (i + j) % 2):
                sides = (far[i], far[j]) if is_far[j] else (near[i], near[j])
                self._add(sides[0], sides[1], buffer, CPU if is_far[j] else device)
                task.tick(2 / (len(members) + 1) / len(task.inner))
        for own, (_, _, sums) in zip(ys, near, strict=True):
            own[...] = device.download(sums)
        for one, (_, _, sums) in far.items():
            basis, weights, _ = skeletons[one]  # type: ignore[index]
            ys[one] += basis.T @ (weights @ sums)
        y *= source.kernel.variance
        return y

    def _add(
        self, rows: tuple[Array, ...], cols: tuple[Array, ...], buffer: Array, device: Device
    ) -> None:
        """Add the products of one block and of its mirror image to Y.

        `rows` and `cols` each hold some points, their part of X, and their part of Y.
        """
        kernel, is_gpu = self.clusters.source.kernel, device.xp is not np
        length = isqrt(Generated.STRIP if is_gpu else CELL)
        cuts = [[*map(as_slice, cut(range(len(side[0])), length))] for side in (rows, cols)]
        for down, across in product(*cuts):
            if rows is not cols or down.start <= across.start:
                one, other = rows[0][down], cols[0][across]
                if is_gpu:
                    values = kernel.correlation_on_gpu(one, other)
                else:
                    values = kernel.correlation(
                        one, other, carve(buffer, (len(one), len(other)), one.dtype)
                    )
                device.gemm(values, cols[1][across], rows[2][down])
                if rows is not cols or down != across:
                    device.gemm(values.T, rows[1][down], cols[2][across])
