"""K x = y to a residual on K itself, by conjugate gradients with a Cholesky factor."""

import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from tilerank.buffers import Array, DType, real_view
from tilerank.cluster.cpu import trim_heap
from tilerank.errors import ConvergenceError, NotPositiveDefiniteError
from tilerank.pipelines.engine.casting import does_not_fit
from tilerank.pipelines.engine.costs import NoRoomError
from tilerank.pipelines.engine.options import Options
from tilerank.pipelines.engine.planner import Planner
from tilerank.pipelines.engine.report import Report
from tilerank.pipelines.engine.stage import Stage
from tilerank.pipelines.kernels.product import plan_kernel_product
from tilerank.pipelines.kernels.skeletons import (
    FINEST,
    Clusters,
    Skeletons,
    has_skeletons,
    plan_skeletons,
)
from tilerank.pipelines.kernels.source import built_in
from tilerank.pipelines.linalg.checks import check_finite
from tilerank.pipelines.linalg.job import LinalgJob
from tilerank.pipelines.linalg.staging import for_passes
from tilerank.pipelines.linalg.substitution import Substitution
from tilerank.pipelines.matrix import Matrix
from tilerank.storage.core.arrays import array_window
from tilerank.storage.core.grid import as_slice, cut
from tilerank.storage.core.view import View
from tilerank.units import MiB, ceil_div, count

_EPSILON = float(np.finfo(float).eps)
_MOST_STEPS = 100
_SKELETONS_FROM = 40_000
"""With fewer points, evaluating the whole kernel at every step is about as quick."""
_SAMPLED_ROWS = 1024
_ARRAYS = 11
"""The number of arrays of a batch's size that the calling process holds."""


@dataclass(frozen=True, repr=False)
class SolveReport(Report):
    steps: int
    """The most steps that any column took. Each is a product with K and a solve with the factor."""
    residual: float
    """The largest ‖K x − y‖ / ‖y‖ of any column."""
    estimated: bool
    """Whether the residual is estimated from proxy points and a sample of K's rows, or measured."""

    @property
    def _results(self) -> dict[str, str]:
        how = f"estimated from {_SAMPLED_ROWS:,} exact rows" if self.estimated else "measured"
        return {"residual": f"{self.residual:.2g} after {count(self.steps, 'step')}, {how}"}


@dataclass(frozen=True)
class System:
    """The matrix K + diag(nugget) of a linear system, and an approximate Cholesky factor of it."""

    matrix: Matrix
    nugget: Array
    factor: Matrix
    norm: float
    """The Frobenius norm of K, or 0 if that is not known."""
    order: Array
    side: int
    """In `order`, this many consecutive rows belong to nearby points. It is 0 if none do."""


class Refinement(LinalgJob):
    def __init__(
        self, system: System, y: Matrix, rtol: float, dtype: DType, options: Options
    ) -> None:
        super().__init__(system.matrix, {"kind": "solve"}, None, options)
        view = system.matrix._expression
        self.inputs = view, system.factor._expression, y._expression
        self.system, self.y, self.rtol, self.dtype = system, Matrix(y._expression, 2), rtol, dtype
        self.steps, self.residual, self.nugget = 0, 0.0, system.nugget[:, None]
        self.clusters: Clusters | None = None
        self.skeletons: Skeletons | None = None
        self.is_large = self.is_estimated = False
        if view.is_symmetric and (kernel := built_in(view)):
            own, size = kernel.indices(view)[0], len(self.y)
            self.nugget = self.nugget + kernel.nugget[own, None]
            is_ordered = system.side and has_skeletons(View.of(kernel))
            self.is_large = bool(size >= _SKELETONS_FROM and is_ordered)
            side = (
                system.side * 2 ** max(0, round(np.log2(1024 / system.side)))
                if self.is_large
                else 512
            )
            ordered = View.of(kernel.selected(own[system.order], own[system.order]))
            self.clusters = Clusters.of(ordered, [*range(0, size, side), size])

    def solve(self, receive: Callable[[slice, Array], None]) -> SolveReport:
        """Hand over the solution, in as many columns at a time as memory allows."""

        def produce(width: int) -> None:
            self.run(*self.windows)
            if self.clusters and self.is_large:
                error = FINEST * self.clusters.source.kernel.variance
                with suppress(NoRoomError):
                    self.skeletons = Skeletons.make(self.clusters, error, self)
            for span in map(as_slice, cut(range(self.y.shape[1]), width)):
                (y,) = self.compute(self.y[:, span].astype(self.dtype))
                check_finite(y, "y", 0, span.start)
                receive(span, self._solved(y))
                trim_heap()

        report = self.conduct(self._attempt, produce, False)
        return SolveReport(
            **vars(report), steps=self.steps, residual=self.residual, estimated=self.is_estimated
        )

    def _attempt(self, planner: Planner) -> int:
        """Plan the job, and return the number of columns to solve at a time."""
        matrix = self.inputs[0]
        self.windows = [planner.readable(self.inputs[2])]
        self.y = Matrix(self.windows[0], 2)
        if not self.clusters:
            self.windows.append(for_passes(matrix, planner, 3))
            self.matrix = Matrix(self.windows[1], 2)
        size, columns = self.y.shape
        for batches in (2**doublings for doublings in range(max(1, columns).bit_length() + 1)):
            width = max(1, ceil_div(columns, batches))
            planner.held = (_ARRAYS * width * self.dtype.itemsize + 96) * size + 4 * MiB
            if width > 1 and 3 * planner.held > 2 * planner.driver.budget:  # type: ignore[union-attr]
                continue
            x = np.broadcast_to(self.dtype.type(1), (size, width))
            with suppress(NoRoomError), self.rehearsal(planner) as trial:
                self.planned(trial, [self._substituted(x), self.matrix[:_SAMPLED_ROWS] @ x])
                self._plan_product(trial, x)
                if self.clusters and self.is_large:
                    with suppress(NoRoomError):
                        trial.add(plan_skeletons(self.clusters, 0, trial.free()))
                return width
        raise NoRoomError

    def _solved(self, y: Array) -> Array:
        # Powers of two keep the inner products in range.
        exponents = np.frexp(abs(y).max(axis=0))[1].repeat(real_view(y[:1]).size // y.shape[1])
        np.ldexp(real_view(y), -exponents, out=real_view(y))
        sizes = np.maximum(_norms(y), 0.5)
        x, r, best = np.zeros_like(y), y.copy(), np.inf
        steps = 0
        while True:
            for _ in self._conjugate_gradients(x, r, 0.9 * sizes * self.rtol):
                if (steps := steps + 1) > _MOST_STEPS:
                    raise self._slow(float((_norms(r) / sizes).max()))
            # The recurrence drifts from the true residual by no more than rounding a product can.
            rounding = _EPSILON * _norms(x * self.system.norm)
            drift = self._sampled_drift(x, y - r) if self.skeletons else rounding
            left = _norms(r) + drift
            if (self.skeletons or self.system.norm) and (left <= sizes * self.rtol).all():
                self.is_estimated |= bool(self.skeletons)
            else:  # Refining can fit the rounding of this very product, so the usual is added.
                self.skeletons = None
                np.subtract(y, self._product(x), out=r)
                left = np.hypot(_norms(r), rounding / len(x) ** 0.5)
            if (residual := float((left / sizes).max())) <= self.rtol:
                break
            if residual > best / 2:
                raise self._unreachable(max(residual, best))
            best = residual
        self.steps, self.residual = max(self.steps, steps), max(self.residual, residual)
        with np.errstate(over="ignore"):
            if not np.isfinite(np.ldexp(real_view(x), exponents, out=real_view(x))).all():
                raise does_not_fit("A value of the solution", x.dtype)
        return x

    def _conjugate_gradients(self, x: Array, r: Array, goals: Array) -> Iterator[None]:
        """Improve x and its residual r in place, yielding before each step."""
        p, before = np.zeros_like(x), np.ones(x.shape[1])
        while (is_active := _norms(r) > goals).any():
            yield
            (z,) = self.compute(self._substituted(r))
            now = np.where(is_active, _dots(r, z), 1)
            p *= now / before
            p += z
            p *= is_active
            image, before = self._product(p), now
            curvature = np.where(is_active, _dots(p, image), 1)
            if not (curvature > 0).all():
                raise NotPositiveDefiniteError(
                    "The matrix is not positive definite, although its factor is. Check that it "
                    "is the matrix that was factored, and factor it with a smaller tol."
                )
            x += np.multiply(p, now / curvature, out=z)
            r -= np.multiply(image, now / curvature, out=z)
            del z, image

    def _substituted(self, r: Array) -> Matrix:
        return Matrix(View.of(Substitution(self.inputs[1], array_window(r))), 2)

    def _plan_product(self, planner: Planner, x: Array) -> Stage:
        if not self.clusters:
            return self.planned(planner, [self.matrix @ x])[0]
        planner.forget()
        window = planner.readable(array_window(x))
        planner.add(plan_kernel_product(self.clusters, self.skeletons, window, planner.free()))
        return planner.stages[-1]

    def _product(self, x: Array) -> Array:
        y: Array = self.nugget * x
        order, lock = self.system.order if self.clusters else np.arange(len(x)), threading.Lock()

        def add(top: int, left: int, block: Array) -> None:
            with lock:
                y[order[top : top + len(block)], left : left + block.shape[1]] += block

        self.run(into={self._plan_product(self.planner, x[order]): add})
        return y

    def _sampled_drift(self, x: Array, expected: Array) -> Array:
        """Estimate how far K x lies from `expected`, by computing evenly spaced rows exactly."""
        assert self.clusters
        source, order = self.clusters.source, self.system.order
        places = np.linspace(0, len(x) - 1, _SAMPLED_ROWS).astype(int)
        rows = Matrix(View.of(source.selected(source.rows[places], source.cols)), 2)
        own = order[places]
        exact = self.compute(rows @ x[order])[0] + self.system.nugget[own, None] * x[own]
        drift: Array = np.linalg.norm(exact - expected[own], axis=0) * (len(x) / len(own)) ** 0.5
        return drift

    def _unreachable(self, residual: float) -> ConvergenceError:
        enough = 10.0 ** np.ceil(np.log10(2 * residual))
        return ConvergenceError(
            f"rtol={self.rtol:g} cannot be reached: K is so ill-conditioned that rounding allows a "
            f"residual of about {residual:.2g}. Pass rtol={enough:g} (--rtol), or use a larger "
            "nugget."
        )

    def _slow(self, residual: float) -> ConvergenceError:
        return ConvergenceError(
            f"The residual is still {residual:.2g} after {_MOST_STEPS} steps, so the factor is far "
            "from the matrix. Check that it is the matrix that was factored, and factor it with a "
            "smaller tol."
        )


def _dots(a: Array, b: Array) -> Array:
    """The real part of each column's inner product."""
    sums: Array = np.einsum("ij,ij->j", real_view(a), real_view(b)).reshape(a.shape[1], -1).sum(1)
    return sums


def _norms(columns: Array) -> Array:
    return np.sqrt(_dots(columns, columns))
