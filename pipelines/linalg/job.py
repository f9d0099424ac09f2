"""The driver's part in a decomposition: steps that depend on the values of earlier ones."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np

from tilerank.buffers import Array
from tilerank.errors import ArgumentError, MemoryLimitError
from tilerank.pipelines.engine import rates
from tilerank.pipelines.engine.costs import NoRoomError
from tilerank.pipelines.engine.expression import digest, fingerprint, paths, sources
from tilerank.pipelines.engine.job import JobContext
from tilerank.pipelines.engine.operation import labels_memory
from tilerank.pipelines.engine.options import Options
from tilerank.pipelines.engine.planner import Planner
from tilerank.pipelines.engine.report import Report
from tilerank.pipelines.engine.results import allocated
from tilerank.pipelines.engine.resuming import commit
from tilerank.pipelines.engine.runner import Filling
from tilerank.pipelines.engine.stage import Stage, Target
from tilerank.pipelines.linalg.checks import working_dtype
from tilerank.pipelines.matrix import Matrix
from tilerank.storage.commit.destination import Destination
from tilerank.storage.commit.workspace import Record
from tilerank.storage.fs.paths import Location, Place
from tilerank.units import MiB, format_shape

Planned = TypeVar("Planned")

_SPARE = 32 * MiB
"""Bytes reserved for small steps that are seldom needed, such as finding a NaN."""


class LinalgJob(JobContext):
    """A job that plans each step once the earlier ones have run.

    `about` holds its `kind`, and everything besides the matrix that decides the result.
    """

    def __init__(
        self, matrix: Matrix, about: Mapping[str, Any], dest: Location | None, options: Options
    ) -> None:
        super().__init__(options, matrix._expression)
        self.matrix, self.about, self.dtype = matrix, about, working_dtype(matrix.dtype)
        self.destination = None if dest is None else Destination.at(dest, options.storage_options)
        self.runner.progress = self.runner.progress.brief  # The stages are many.
        if self.destination:
            if self.destination.format != "zarr":
                raise ArgumentError(
                    f"The result is a Zarr group, so it cannot be {self.destination.path}. Use a "
                    "suffix such as .zarr, and then convert a part, as in OUT.zarr --key NAME."
                )
            self.destination.check_not_for_factors()
            self.destination.check_apart_from(paths(*self.inputs), options.scratch)

    def conduct(
        self,
        attempt: Callable[[Planner], Planned],
        produce: Callable[[Planned], Any],
        overwrite: bool,
    ) -> Report:
        """Plan the job with `attempt`, and pass what that returns to `produce`, which runs it.

        With a destination, `produce` returns the folder that is to be published.
        """
        place, ran = self.destination.path if self.destination else None, True

        def produced(planned: Planned) -> Any:
            try:
                return produce(planned)
            except NoRoomError:
                raise MemoryLimitError(
                    "A step that the values call for does not fit the memory limit. Raise memory= "
                    "(--memory)."
                ) from None

        def prepare() -> Callable[[], Place]:
            each = max(rates.COMPRESS_SECONDS, min(self.matrix.shape) / 3 / rates.CORE_FLOPS)
            return partial(produced, self.plan(attempt, place, each * self.matrix.size))

        if self.destination:
            asked = Record(digest(self.about), list(self.matrix.shape), self.dtype.name)
            ran = commit(self, self.destination, overwrite, asked, prepare)
        else:
            go = prepare()
            with self.temporary(is_measured=True):
                go()
        subject = f"{self.about['kind']} of a {format_shape(self.matrix.shape)} matrix"
        return self.report(place or "", self.planner.plan(subject), ran)

    @contextmanager
    def rehearsal(self, planner: Planner) -> Iterator[Planner]:
        """Yield a planner for stand-ins of later steps, so that a job that would not fit is refused
        before it starts."""
        yield (trial := planner.fork())
        axes = range(2 * bool(self.destination))
        reading = max(source.profile.memory for source in sources(*self.inputs))
        spare = _SPARE + reading * (not planner.stored)
        trial.reserve(max([spare, *(labels_memory(self.inputs[0], axis) for axis in axes)]))
        planner.peak = trial.peak

    def planned(self, planner: Planner, matrices: Iterable[Matrix]) -> list[Stage]:
        """Add the stages that bring these into memory. Returns the last of each.

        In a job that can resume they pass through scratch, so that a long one keeps its tiles.
        """
        expressions, stages = [matrix._expression for matrix in matrices], []
        planner.forget()
        planner.survey(*expressions)
        for each in expressions:
            stored = planner.store(each) if self.destination and each.base.children else each
            planner.finish(stored, Target(each.dtype, "memory"))
            stages.append(planner.stages[-1])
        return stages

    def compute(self, *matrices: Matrix) -> list[Array]:
        """Compute the matrices into memory. A resumed job recalls those that it computed before."""
        arrays = [allocated(matrix._expression) for matrix in matrices]

        def run() -> None:
            stages = self.planned(self.planner, matrices)
            self.run(into=dict(zip(stages, map(Filling, arrays), strict=True)))

        def answer() -> bytes:
            run()
            return b"".join(array.data for array in arrays)

        if (names := self.scratch.names) is None:
            run()
        else:
            data = self.remember([fingerprint(m._expression, names) for m in matrices], answer)
            starts = accumulate((array.nbytes for array in arrays), initial=0)
            for array, start in zip(arrays, starts, strict=False):
                array.ravel()[:] = np.frombuffer(data, array.dtype, array.size, start)
        return [array.reshape(m.shape) for array, m in zip(arrays, matrices, strict=True)]

    def prepared(self, matrix: Matrix, stored: bool = False) -> Matrix:
        """Return the matrix in a form that tasks can read until the job ends.

        With `stored`, it is computed into scratch.
        """
        find = self.planner.evaluate if stored else self.planner.readable
        self.run(window := find(matrix._expression))
        return Matrix(window, matrix.ndim)
