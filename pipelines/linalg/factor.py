"""A stored Cholesky factor, and solving with it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np

from tilerank.buffers import Array, DType, allocate, empty
from tilerank.caching import cached_property
from tilerank.cluster import blas, lapack
from tilerank.pipelines.engine import costs, rates
from tilerank.pipelines.engine.casting import does_not_fit
from tilerank.pipelines.engine.expression import Expression
from tilerank.pipelines.engine.operation import Operation, names
from tilerank.pipelines.engine.options import Options, RunOptions
from tilerank.pipelines.engine.planner import Planner
from tilerank.pipelines.engine.stage import Operand, Schedule, Stage, Target, Task, Tiling
from tilerank.pipelines.linalg.checks import check_finite, right_hand_side, working_dtype
from tilerank.pipelines.matrix import Matrix
from tilerank.storage.core.grid import as_slice, cut
from tilerank.storage.core.view import View, Window, read, read_into
from tilerank.storage.fs.paths import Location
from tilerank.units import MiB, format_shape, whole_number


class Cholesky(Matrix):
    """The lower triangular L with K = L Lᴴ. Get one from `linalg.cholesky` or `open`."""

    def solve(
        self,
        y: Any,
        *,
        dest: Location | None = None,
        overwrite: bool = False,
        **options: Unpack[RunOptions],
    ) -> Any:
        """The x with K x = y, as an ndarray, or with `dest` as a stored matrix.

        `y` is anything that `open` takes: a vector, or a matrix with a column for each system.
        """
        right = right_hand_side(y, len(self), Options.parse(**options))
        x = Matrix(View.of(Substitution(self._expression, right._expression)), right.ndim)
        return (
            x.compute(**options) if dest is None else x.save(dest, overwrite=overwrite, **options)
        )

    @cached_property
    def logdet(self) -> float:
        """The natural logarithm of K's determinant. It reads the chunks on the diagonal."""
        return 2 * float(np.log(self.diagonal()._values().real, dtype=float).sum())

    def sample(
        self, n: int = 1, *, seed: int | None = None, **options: Unpack[RunOptions]
    ) -> Array:
        """Draws from the normal distribution with mean 0 and covariance K, one in each column."""
        rng = np.random.default_rng(None if seed is None else whole_number(seed, "seed", 0))
        parts = 2 if self.dtype.kind == "c" else 1
        shape = whole_number(n, "n", 0), len(self) * parts
        white = rng.standard_normal(shape, np.finfo(self.dtype).dtype).view(self.dtype)
        white /= parts**0.5
        return (self @ white.T).compute(**options)

    def __repr__(self) -> str:
        return f"<tilerank Cholesky factor {format_shape(self.shape)} {self.dtype}, {self._origin}>"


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
        (n, count), size, side = y.shape, self.dtype.itemsize, factor.base.profile.grain[0]
        tiles = costs.Candidates.of(y.shape, target, 1)
        tiles = tiles.where(tiles.rows >= n)
        cols, tasks = np.minimum(tiles.cols, count), np.maximum(1, tiles.grid(y.shape)[1])
        held = ((n + 4 * side) * cols + 2 * side**2) * float(size) + n * cols + 4 * MiB
        held = held + factor.base.profile.memory + y.base.profile.memory
        held = held + tiles.write_memory(target, resources)
        flops = (8 if self.dtype.kind == "c" else 2) * n**2
        stored, reading = costs.read_once(factor)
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
                task.tick((number + 0.5) / len(blocks) ** 2)
            np.conjugate(x, out=x)
        if not np.isfinite(x).all():
            raise does_not_fit("A value of the solution", self.dtype)
        return x
