"""A block low-rank Cholesky factorization from start to commit: survey, factor, tighten, pack."""

import json
from contextlib import suppress
from dataclasses import dataclass, replace
from math import ceil, floor, frexp, log2, log10
from pathlib import Path
from typing import Any

import numpy as np

from tilerank.buffers import Array
from tilerank.errors import NotPositiveDefiniteError, UnreachableError
from tilerank.pipelines.algebra import statistics
from tilerank.pipelines.cholesky.attempt import Attempt
from tilerank.pipelines.cholesky.step import SAFE_SHARE, StoppedError, TaskStatus
from tilerank.pipelines.cholesky.tiling import plan_tasks
from tilerank.pipelines.compression.candidate_table import OFFER
from tilerank.pipelines.compression.goal import coarse
from tilerank.pipelines.compression.ordering import even_sides, reordered
from tilerank.pipelines.compression.packing import Packed, check_room_to_pack, pack
from tilerank.pipelines.compression.request import CompressionRequest
from tilerank.pipelines.compression.svd import EPSILON
from tilerank.pipelines.engine.costs import NoRoomError
from tilerank.pipelines.engine.expression import digest, fingerprint, paths
from tilerank.pipelines.engine.operation import labels
from tilerank.pipelines.engine.options import Options
from tilerank.pipelines.engine.planner import Planner
from tilerank.pipelines.kernels.skeletons import Clusters, has_skeletons
from tilerank.pipelines.kernels.source import KernelSource, built_in
from tilerank.pipelines.linalg.checks import check_hermitian, probe_vectors, probes
from tilerank.pipelines.linalg.job import LinalgJob
from tilerank.pipelines.linalg.staging import in_blocks
from tilerank.pipelines.matrix import Matrix
from tilerank.storage.core.view import Window
from tilerank.storage.fs.paths import Location, Place
from tilerank.storage.stores.bllr.grid import BlockGrid
from tilerank.storage.stores.bllr.header import INDEX, Header
from tilerank.storage.stores.bllr.records import EXPONENT
from tilerank.storage.stores.bllr.writing import finish
from tilerank.storage.stores.sparse import label_fields
from tilerank.units import MiB, ceil_div

_SAMPLED_ROWS = 128


@dataclass(frozen=True)
class _Blocking:
    """The matrix as it will be read, and the block sizes that fit in memory."""

    window: Window
    """K in the order of the blocks."""
    slots: dict[int, int]
    """For each side of a block that fits, the best first, the tasks that would run at once."""


class BlockCholeskyJob(LinalgJob):
    """Factors K + diag(nugget) to a tolerance, and stores the block low-rank factor."""

    def __init__(
        self,
        matrix: Matrix,
        tol: float,
        nugget: Array,
        block: int | None,
        points: Any,
        dest: Location,
        options: Options,
    ) -> None:
        self.sides = [min(block, len(matrix))] if block else even_sides(len(matrix))
        self.request = CompressionRequest.parse(matrix, block=self.sides[-1], points=points)
        if orders := self.request.orders:  # The two may differ, as symmetry is not yet checked.
            self.request = replace(self.request, orders=(orders[0], orders[0]))
        self.tol, self.nugget = tol, nugget
        self.order = orders[0] if orders else np.arange(len(matrix))
        given = tol, self.request.fingerprint, digest(nugget.tobytes())
        super().__init__(matrix, {"kind": "cholesky", "given": given}, dest, options)
        self.dtype = np.result_type(self.dtype, np.float64)
        expression = matrix._expression
        self.kernel = built_in(expression) if expression.is_symmetric else None
        own = self.kernel.nugget[self.kernel.indices(expression)[0]] if self.kernel else 0
        self.noise = nugget + own
        self.is_semidefinite = bool(self.kernel and self.noise.min() >= 0)
        """Whether K is known to have no negative eigenvalue."""

    def attempt(self, planner: Planner) -> _Blocking:
        (matrix, orders), size = self.request.ordered(), len(self.matrix)
        planner.held = 8 * MiB + 160 * size
        window = planner.readable(matrix)
        if orders is not None:
            window = reordered(window, orders[0], planner.staged)
        if window.base.profile.grain != (1, 1):
            window = in_blocks(window, planner, (self.sides[0], self.sides[0]))
        found, held = [], planner.held
        with self.rehearsal(planner) as trial:
            if not self.kernel:
                whole = Matrix(window, 2)
                self.planned(trial, [*probes(whole, probe_vectors(whole)), _norm(whole)])
            for halvings, side in enumerate(self.sides):
                with suppress(NoRoomError):
                    trial.held = held + 4 * OFFER.itemsize * ceil_div(size, side) ** 2
                    trial.reserve(0)
                    check_room_to_pack(size**2 * 4, side**2 * self.dtype.itemsize, trial.free())
                    best = plan_tasks(window, side, self.dtype, trial.free())[0]
                    slots = best.schedule.tasks * planner.workers.workers
                    found.append((best.cost.seconds * 1.5**halvings, side, slots))
            if not found:
                raise NoRoomError
        return _Blocking(window, {side: slots for _, side, slots in sorted(found)})

    def produce(self, plan: _Blocking) -> Place:
        self.run(window := plan.window)
        # A resumed job keeps its blocks and tasks under another limit, or on other workers.
        best = next(iter(plan.slots.items()))
        side, slots = json.loads(self.remember("blocks", lambda: json.dumps(best).encode()))
        side, slots = (side, slots) if side in plan.slots else best
        grid = BlockGrid.regular(window.shape, (side, side))
        self.planner.held += 4 * OFFER.itemsize * grid.blocks
        norm = self._survey(window) or 1.0
        exponent = frexp(norm)[1] // 2 * -2 if not 2**-30 < norm < 2**40 else 0
        is_smooth = self.kernel and has_skeletons(window)
        clusters = Clusters.of(window, grid.row_edges) if is_smooth else None
        nugget = np.ldexp(self.nugget[self.order], exponent)
        self.norm = float(np.ldexp(norm, exponent))
        start = Attempt(self, window, grid, slots, clusters, exponent, nugget, 0)
        if self.kernel:
            self._check_repeats(self.kernel, start)
        asked = 2 ** coarse(log2(self.tol * self.norm / grid.counts[0]))
        # A few points may have no nugget. If that matters, a diagonal block will show it.
        least = max(0, np.ldexp(np.quantile(self.noise, 0.1), exponent)) or np.inf
        done = self._factor(replace(start, allowance=min(asked, SAFE_SHARE * float(least))))
        if done.allowance < asked / 1.5 and grid.blocks > 1:
            self.notes.append(
                f"The tolerance was tightened to {self.tol * done.allowance / asked:.2g}, which "
                "keeps the error of each block small beside the eigenvalues, which go down to "
                f"{np.ldexp(done.least, -exponent):.2g} or lower."
            )
        return self._pack(done)

    def _survey(self, window: Window) -> float:
        """Check K, and estimate its norm. For a built-in kernel, only some rows are read."""
        matrix, size = Matrix(window, 2), window.shape[0]
        if self.kernel:
            sample = matrix[:: ceil_div(size, _SAMPLED_ROWS)]
            norm = self.compute(_norm(sample))[0] * (size / len(sample)) ** 0.5
        else:
            check_hermitian(self.matrix if self.request.orders else matrix, self.compute)
            norm = self.compute(_norm(matrix))[0]
        return float(np.hypot(norm, abs(self.nugget).mean() * size**0.5))

    def _factor(self, attempt: Attempt) -> Attempt:
        """Tighten the allowance until the factor is sound, or the fault is K's own."""
        before = [-1, 0.0]
        while problem := self._try(attempt, "factor", check_error=True):
            attempt.release()
            allowance, (kind, *facts) = attempt.allowance, problem
            if kind == TaskStatus.TOO_LOOSE:
                allowance = SAFE_SHARE * facts[0] / 2
            elif kind == "uncertain":
                allowance *= facts[0] / 4
            elif kind == "inexact":
                if allowance < EPSILON * self.norm / attempt.grid.blocks:
                    raise UnreachableError(
                        f"tol={self.tol:g} cannot be reached: rounding alone leaves an error of "
                        f"{facts[0]:.2g}. Ask for a larger tolerance."
                    )
                allowance *= min(0.7, 0.7 * self.tol / facts[0])
            else:
                row, pivot, entry = facts
                side = attempt.grid.block[0]
                is_same = row == before[0] and abs(pivot - before[1]) <= abs(pivot) / 10
                if row < side or is_same or allowance <= EPSILON * side * entry:
                    own, value = self.order[int(row)], np.ldexp(pivot, -attempt.exponent)
                    raise self._indefinite(
                        f"the pivot of row {own:,}, counting from 0, is {value:.3g}"
                        + ", which is within rounding of zero" * (pivot > 0),
                        attempt,
                    )
                before, allowance = facts, allowance / 1000
            attempt = replace(attempt, allowance=allowance)
        if not attempt.parts:  # Its success was only recalled, so its blocks are still to be found.
            attempt.run("factor")
        return attempt

    def _try(self, attempt: Attempt, name: str, check_error: bool) -> list[Any]:
        """Run the attempt, and return the kind and the numbers of its failure, or an empty list.

        A resumed job recalls the answer, and does not run the attempt again.
        """

        def answer() -> bytes:
            try:
                attempt.run(name)
            except StoppedError as stopped:
                return json.dumps(stopped.args).encode()
            return json.dumps(self._excess_error(attempt) if check_error else []).encode()

        question = attempt.allowance, attempt.grid, digest(attempt.nugget.tobytes())
        problem: list[Any] = json.loads(self.remember(question, answer))
        return problem

    def _excess_error(self, attempt: Attempt) -> list[Any]:
        """Say if a finished factor misses the tolerance, or could hide a negative eigenvalue."""
        if attempt.error > self.tol * attempt.norm:
            return ["inexact", attempt.error / attempt.norm]
        can_tighten = attempt.allowance > 100 * EPSILON * self.norm / attempt.grid.counts[0]
        if not self.is_semidefinite and can_tighten and attempt.error > attempt.least / 2:
            return ["uncertain", attempt.least / attempt.error]
        return []

    def _check_repeats(self, kernel: KernelSource, attempt: Attempt) -> None:
        """Refuse a kernel that has the same point twice without a nugget, which is singular."""
        bare = np.flatnonzero(self.noise <= 0)
        points = kernel.points[kernel.indices(self.inputs[0])[0][bare]]
        order = np.lexsort(points.T)
        for k in np.flatnonzero((points[order[1:]] == points[order[:-1]]).all(axis=1))[:1]:
            one, other = sorted(bare[order[k : k + 2]])
            cause = (
                f"points {one:,} and {other:,}, counting from 0, are the same and have no nugget"
            )
            raise self._indefinite(cause, attempt)

    def _indefinite(self, cause: str, attempt: Attempt) -> NotPositiveDefiniteError:
        """Make the error for a K that is not positive definite, with a nugget that would do.

        A built-in kernel lacks only a margin for rounding. For any other matrix, powers of ten are
        tried by bisection.
        """
        decades = attempt.exponent * log10(2)
        low, high = (log10(self.norm * factor) - decades for factor in (100 * EPSILON, 2))
        fails, works = floor(low), ceil(low if self.is_semidefinite else high)
        while works - fails > 1:
            shift = 10 ** ((middle := (fails + works) // 2) + decades)
            trial = replace(attempt, nugget=attempt.nugget + shift, allowance=SAFE_SHARE * shift)
            problem = self._try(trial, f"try a nugget of {10.0**middle:g}", check_error=False)
            trial.release()
            fails, works = (middle, works) if problem else (fails, middle)
        return NotPositiveDefiniteError(
            f"K is not positive definite: {cause}. Adding {10.0**works:g} to its diagonal would "
            "do: give that much more as nugget= (--nugget). More makes solutions more precise."
        )

    def _pack(self, done: Attempt) -> Place:
        size, exponent, diagonal = len(self.matrix), done.exponent, done.offers.diagonal()
        source = Packed(done.offers.ravel(), *{id(p): p for p in done.parts.values()}.values())
        folder, factors = pack(source, self.planner.free(), self)
        index = done.offers["entry"].reshape(done.grid.blocks, -1).copy()
        index[:, EXPONENT] = -exponent // 2
        facts = {
            "logdet": done.logdet - size * exponent * np.log(2),
            "norm": float(np.ldexp(done.norm, -exponent)),
            "least_eigenvalue": float(np.ldexp(done.least, -exponent)),
        }
        arrays = {"nugget": self.nugget[:, None].copy()} if self.nugget.any() else {}
        facts |= self._origin(arrays)
        magnitude = (frexp(diagonal["norm"].sum() ** 0.5)[1] - exponent) // 2
        error, goal = done.error / done.norm, {"tol": self.tol}
        header = Header(done.grid, self.dtype, False, error, magnitude, goal, {})
        header = replace(header, estimated=bool(done.skeletons), cholesky=facts)
        (folder / INDEX).create()
        named = label_fields(folder, "bllr", [labels(self.inputs[0], axis) for axis in (0, 1)])
        finish(folder, header.fields() | named, factors, index, self.request.orders, **arrays)
        return folder.path

    def _origin(self, arrays: dict[str, Array]) -> dict[str, Any]:
        """Record how `solve` can find K again: by its points, added to `arrays`, or by its path."""
        view, base = self.inputs[0], self.inputs[0].base
        if isinstance(base, KernelSource) and base.kernel.nu and view.is_symmetric:
            own, kernel = base.indices(view)[0], base.kernel
            arrays["points"] = np.column_stack([base.points[own], base.nugget[own]])
            return {"kernel": [kernel.unit, kernel.variance, str(kernel.nu), base.dtype.name]}
        places = paths(view)
        if len(places) == 1 and isinstance(places[0], Path) and self.scratch.names:
            return {"path": str(places[0]), "fingerprint": fingerprint(view, {})}
        return {}


def _norm(matrix: Matrix) -> Matrix:
    wide = matrix.astype(np.result_type(matrix.dtype, np.float64))
    return Matrix._of(statistics.norm(wide, None, None, False))
