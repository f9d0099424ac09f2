"""Forward and back substitution with a stored Cholesky factor."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from tilerank.buffers import Array, DType, allocate, empty, scale
from tilerank.cluster import blas, lapack
from tilerank.cluster.cpu import CPU
from tilerank.cluster.executor import Tick
from tilerank.pipelines.engine import costs, rates
from tilerank.pipelines.engine.casting import does_not_fit
from tilerank.pipelines.engine.expression import Expression
from tilerank.pipelines.engine.operation import Operation, names
from tilerank.pipelines.engine.planner import Planner
from tilerank.pipelines.engine.stage import Operand, Schedule, Stage, Target, Task, Tiling
from tilerank.pipelines.factored import scaling
from tilerank.pipelines.linalg.checks import check_finite, working_dtype
from tilerank.storage.core.grid import as_slice, cut
from tilerank.storage.core.view import Window, read, read_into
from tilerank.storage.stores.bllr.records import EXPONENT
from tilerank.storage.stores.bllr.source import FactorSource
from tilerank.storage.stores.bllr.store import FactorStore
from tilerank.units import MiB


class Substitution(Operation):
    """(L Lᴴ)⁻¹ Y. A task holds some columns of Y, and passes over L forwards and backwards."""

    name = "a solution"

    def __init__(self, factor: Expression, y: Expression) -> None:
        super().__init__(y.shape, working_dtype(factor.dtype, y.dtype), (factor, y))
        self.named = names(factor, 0) or names(y, 0), names(y, 1)

    def matched(self) -> Iterable[tuple[Expression | None, Expression | None]]:
        return [(names(self.children[0], 0), names(self.children[1], 0))]

    def write(self, view: Expression, target: Target, planner: Planner) -> Window:
        if target.is_file:
            return planner.copy(planner.store(view), target)
        (factor, y), resources = map(planner.read, self.children), planner.free()
        (n, count), size = y.shape, self.dtype.itemsize
        store = factor.base.store if isinstance(factor.base, FactorSource) else None
        side = store.grid.block[0] if store else factor.base.profile.grain[0]
        tiles = costs.Candidates.of(y.shape, target, 1)
        tiles = tiles.where(tiles.rows >= n)
        cols, tasks = np.minimum(tiles.cols, count), np.maximum(1, tiles.grid(y.shape)[1])
        held = (
            ((n * (2 if store else 1) + 4 * side) * cols + 2 * side**2) * float(size)
            + n * cols
            + 4 * MiB
        )
        held = held + factor.base.profile.memory + y.base.profile.memory
        held = held + tiles.write_memory(target, resources)
        flops = (8 if self.dtype.kind == "c" else 2) * (
            2 * int(store.numbers.sum()) if store else n**2
        )
        stored, reading = costs.read_once(factor)
        if store:
            stored, reading = 2 * store.nbytes, 2 * store.nbytes * rates.DECODE_SECONDS
        each = reading + flops * cols * size / 4 / rates.CORE_FLOPS

        def priced(schedule: Schedule) -> costs.Price:
            rounds = np.ceil(tasks / (schedule.tasks * resources.workers))
            time = costs.duration(each, each, stored * tasks / resources.workers, held, rounds)
            needs = held, time * tiles.handicap, stored * tasks, 0, 4 * MiB, flops * count
            return costs.Price(tasks, tiles.files(y.shape), *needs, at_risk=each)

        best = costs.choose(resources, costs.single_threaded(resources), priced)
        tiling, kernel = Tiling(y.shape, *tiles.choice(best.index[0])), _Solve(self.dtype, side)
        operands = Operand(factor, None), Operand(y)
        return planner.add(
            Stage("solve", kernel, operands, target, tiling, best.schedule, best.cost, "solve")
        )


@dataclass(frozen=True)
class _Solve:
    dtype: DType
    side: int

    def __call__(self, task: Task) -> Array:
        factor, y = task.operands
        workspace = allocate(max(each.base.profile.workspace for each in task.operands))
        read_into(y, x := empty(y.shape, self.dtype), workspace)
        check_finite(x, "y", 0, task.tile.cols.start)
        if isinstance(factor.base, FactorSource):
            _by_factors(factor.base.store, x, task.tick)
        else:
            self._by_blocks(factor, x, workspace, task.tick)
        if not np.isfinite(x).all():
            raise does_not_fit("A value of the solution", self.dtype)
        return x

    def _by_blocks(self, factor: Window, x: Array, workspace: Array, tick: Tick) -> None:
        blocks = [*map(as_slice, cut(range(len(x)), self.side))]
        buffer = allocate(self.side**2 * self.dtype.itemsize)
        # With both sides conjugated, Lᴴ x = z is a system in Lᵀ, whose blocks go from the last.
        for triangle, order in (factor, blocks), (factor.T, blocks[::-1]):
            for number, own in enumerate(order):
                known = np.zeros_like(x[own])
                for other in order[:number]:
                    block = read(triangle[own, other], self.dtype, buffer, workspace)
                    blas.gemm(block, x[other], known)
                x[own] -= known
                pivots = read(factor[own, own], self.dtype, buffer, workspace)
                lapack.substitute(pivots, x[own], transposed=triangle.transposed)
                tick((number + 0.5) / len(blocks) ** 2)
            np.conjugate(x, out=x)


def _by_factors(store: FactorStore, y: Array, tick: Tick) -> None:
    """Solve in place with a block low-rank factor.

    The store holds Lᵀ, so each of its rows is a block column of L. All blocks share one exponent.
    """
    order, count = store.orders[0], store.grid.counts[0]
    x, exponent = y if order is None else y[order], -store.index.item(0, 0, EXPONENT)
    pieces = np.split(scaling.as_factors_see_it(x, store.dtype), store.grid.row_edges[1:-1])
    for is_back in (False, True):
        for j in range(count)[:: -1 if is_back else 1]:
            row = store.blocks(
                [np.array([j, i]) for i in np.flatnonzero(store.sizes[j])], store.dtype
            )
            pivots = np.asarray(next(row).values).T
            if not is_back:
                lapack.substitute(pivots, pieces[j], transposed=False)
            for block in row:
                left, right = scaling.sides(block, block.exponent, CPU)
                if is_back:
                    inner = pieces[block.j] if right is None else right.dot(pieces[block.j])
                    pieces[j] -= left.T.dot(inner)
                else:
                    inner = left.dot(pieces[j])
                    pieces[block.j] -= inner if right is None else right.T.dot(inner)
            if is_back:
                lapack.substitute(pivots, pieces[j], transposed=True)
            tick((count - j) / (count * (count + 1)))
        np.conjugate(scale(x, exponent), out=x)
    if order is not None:
        y[order] = x
