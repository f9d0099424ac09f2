"""What svd, pca and eigh share: their options, the loop of passes, and delivering the parts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from tilerank.buffers import Array
from tilerank.cluster.cpu import blas_threads
from tilerank.cluster.progress import Progress
from tilerank.errors import ArgumentError, ConvergenceError, DoesNotFitError
from tilerank.pipelines.engine.costs import NoRoomError
from tilerank.pipelines.engine.groups import publish_group
from tilerank.pipelines.engine.operation import labels
from tilerank.pipelines.engine.options import Options
from tilerank.pipelines.engine.planner import Planner, seconds
from tilerank.pipelines.engine.stage import Target
from tilerank.pipelines.linalg.checks import real_number, working_dtype
from tilerank.pipelines.linalg.job import LinalgJob
from tilerank.pipelines.linalg.krylov import Basis, Krylov
from tilerank.pipelines.linalg.results import RESULTS, IterationReport, stored_result
from tilerank.pipelines.linalg.staging import for_passes
from tilerank.pipelines.matrix import Matrix
from tilerank.pipelines.operands import lazy
from tilerank.storage.core.view import Window
from tilerank.storage.fs.paths import Location, Place
from tilerank.storage.stores.group import Group
from tilerank.units import count, whole_number

AxisLabels: TypeAlias = int | list[str] | None
"""The labels of a part's axis: those of that axis of the operand, its own, or none."""
ResultArrays: TypeAlias = Mapping[str, tuple[Array | Matrix, AxisLabels, AxisLabels]]

_LIKELY_PASSES = 10
_DOUBLE_TOL = 1e-8


class Iteration(LinalgJob, ABC):
    single_tol: tuple[float, float]
    """The range of the default tolerance in single precision."""
    sizes: Basis
    _vector_bytes = 0
    """What the driver holds for each column, besides the iteration."""

    def __init__(
        self, matrix: Matrix, max_passes: int, dest: Location | None, options: Options, **about: Any
    ) -> None:
        """`about` holds the kind of decomposition, and its `k`, `tol` and `seed`."""
        self.k, precision = whole_number(about["k"], "k"), np.finfo(working_dtype(matrix.dtype))
        if self.k > min(matrix.shape):
            raise ArgumentError(
                f"k={self.k:,} is more than a matrix of shape {matrix.shape} has. Give a k (-k) of "
                f"at most {min(matrix.shape):,}."
            )
        self.tol = self.single_tol if precision.bits == 32 else (_DOUBLE_TOL, _DOUBLE_TOL)
        self.is_tol_given = about["tol"] is not None
        if self.is_tol_given:
            advice = ", or the matrix in double precision, by .astype()" * (precision.bits == 32)
            self.tol = (real_number(about["tol"], "tol", float(precision.eps), 1, advice),) * 2
        self.seed = whole_number(about["seed"], "seed", 0)
        self.max_passes = whole_number(max_passes, "max_passes")
        about |= {"k": self.k, "tol": self.tol, "seed": self.seed}
        super().__init__(matrix, about, dest, options)
        options.chunking.applied(Target(self.dtype), (max(matrix.shape), self.k))  # Refuse early.
        self.facts: dict[str, Any] = {}

    @abstractmethod
    def rehearse(self, matrix: Matrix, block: Array, planner: Planner) -> None:
        """Plan stand-ins for what `find` will compute."""

    @abstractmethod
    def find(self, matrix: Matrix) -> ResultArrays: ...

    def result(self, overwrite: bool) -> Any:
        parts = {}

        def produce(window: Window) -> Place | None:
            self.run(window)
            found = self.find(Matrix(window, 2))
            if self.destination:
                return self._store(found)
            parts.update({name: self.in_memory(*part) for name, part in found.items()})
            return None

        report = self.conduct(self._attempt, produce, overwrite)
        if self.destination:
            facts, found = (group := Group(self.destination.path)).fields, stored_result(group)
        else:
            facts, found = {**self.about, **self.facts}, RESULTS[self.about["kind"]](**parts)
        names = "kind", "tol", "passes", "residuals", "values"
        found.report = IterationReport(**vars(report), **{name: facts[name] for name in names})
        return found

    def _attempt(self, planner: Planner) -> Window:
        """Plan the job with the size of basis that is fastest.

        A longer basis saves passes, but leaves less memory for the tasks.
        """
        matrix = Matrix(window := for_passes(self.inputs[0], planner, _LIKELY_PASSES), 2)
        found: list[tuple[float, Basis, Planner]] = []
        for sizes in Basis.choices(length := min(matrix.shape), self.k, self.dtype):
            block = np.broadcast_to(np.ones(1, self.dtype), (length, sizes.block))
            (own := planner.fork()).held = sizes.held + self._vector_bytes * matrix.shape[1]
            with suppress(NoRoomError):
                with self.rehearsal(own) as trial:
                    self.rehearse(matrix, block, trial)
                    trial.reserve(sizes.working)
                restarts = sizes.block / sizes.most * (sizes.most < length)
                found.append((seconds(trial.stages) * (1 + 2 * restarts), sizes, own))
                if trial.peak < planner.workers.limit // 2:
                    break
        if not found:
            raise NoRoomError
        _, self.sizes, self.planner = min(found, key=lambda choice: choice[0])
        return window

    def iterated(self, product: Callable[[Array], Array], which: str, squared: bool) -> Krylov:
        """Run Lanczos until it converges.

        The driver's own algebra runs on one thread, so that a rerun repeats it to the bit.
        """
        with blas_threads.limited(1):
            krylov = Krylov(self.sizes, self.k, self.tol, self.seed, which, squared)
        while True:
            image = product(krylov.block)
            with blas_threads.limited(1):
                is_done = krylov.advance(image)
            state = f"{krylov.converged:,} of {self.k:,} have converged"
            Progress(bool(self.options.progress)).say(f"Pass {krylov.passes:,}: {state}.")
            if is_done:
                return krylov
            if krylov.passes >= self.max_passes:
                sizes = np.maximum(abs(krylov.values), krylov.zero)
                raise ConvergenceError(
                    f"After {count(krylov.passes, 'pass')}, {state} to tol={krylov.tol:.2g}, and "
                    f"the worst residual is {(krylov.residuals / sizes).max():.2g} of its value. "
                    "Raise max_passes= (--max-passes)"
                    + ", and the same call goes on from here" * self.runner.can_resume
                    + "; or raise tol= (--tol)."
                )

    def record_residuals(self, krylov: Krylov, values: Array, unit: float = 1) -> None:
        """Record the residuals, and warn if rounding leaves some values uncertain.

        The final `values` are compared with the iteration's, which gave them by another route.
        """
        residuals = np.maximum(krylov.residuals, abs(values - krylov.values))
        self.facts = {"tol": krylov.tol, "passes": krylov.passes}
        self.facts["residuals"] = (residuals / krylov.largest).tolist()
        allowed = krylov.tol if self.is_tol_given else max(krylov.tol, 1e-2)
        if (is_vague := residuals > 2 * allowed * abs(values)).any() and values.any():
            zeros = int((values == 0).sum())
            self.warn(
                f"Rounding in {self.dtype} leaves {is_vague.sum():,} of the {self.k:,} values "
                f"uncertain by up to {max(residuals[is_vague].max(), krylov.zero) * unit:.2g}"
                + f", and {zeros:,} cannot be told from zero" * bool(zeros)
                + "."
                + " If they matter, give the matrix in double precision, by .astype()."
                * (krylov.eps > 1e-10)
            )

    def rounded(self, values: Array) -> Array:
        """Round real values to the precision of the result, or raise if they overflow it."""
        real = np.finfo(self.dtype)
        if not abs(values).max() <= real.max:
            raise DoesNotFitError(
                f"A value of the result is too large for {real.dtype}. Scale the matrix down."
            )
        return values.astype(real.dtype)

    def labels(self, axis: AxisLabels) -> Iterable[str] | None:
        return labels(self.inputs[0], axis) if isinstance(axis, int) else axis

    def in_memory(self, part: Array | Matrix, *axes: AxisLabels) -> Any:
        return self.compute(part)[0] if isinstance(part, Matrix) else part

    def _store(self, parts: ResultArrays) -> Place:
        stages = {}
        for name, (part, *_) in parts.items():
            matrix = lazy(part)
            target, view = Target(matrix.dtype, ndim=matrix.ndim), matrix._expression
            self.planner.finish(view, self.options.chunking.applied(target, view.shape, True))
            stages[name] = self.planner.stages[-1]
        named = {name: [*map(self.labels, axes)] for name, (_, *axes) in parts.items()}
        fields = {**self.about, "shape": self.matrix.shape, **self.facts}
        return publish_group(self, stages, fields, named)


def phases(leading: Array) -> Array:
    """The factors that make these entries real and positive."""
    found: Array = leading.conj() / abs(leading)
    return found


def largest_entries(vectors: Array) -> Array:
    """Return each column's entry of largest magnitude, which is made positive to fix the sign."""
    return np.array([column[abs(column).argmax()] for column in vectors.T])
