"""A search from plan to result: scan the scores, and deliver what was kept."""

from __future__ import annotations

import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tilerank.buffers import Array
from tilerank.caching import cached_property
from tilerank.cluster.budget import Resources
from tilerank.pipelines.engine.copying import plan_copy
from tilerank.pipelines.engine.costs import NoRoomError
from tilerank.pipelines.engine.expression import Expression, digest, paths
from tilerank.pipelines.engine.groups import publish_group
from tilerank.pipelines.engine.job import JobContext
from tilerank.pipelines.engine.operation import labels, labels_memory
from tilerank.pipelines.engine.options import Options
from tilerank.pipelines.engine.plan import Plan
from tilerank.pipelines.engine.planner import Planner
from tilerank.pipelines.engine.report import Report
from tilerank.pipelines.engine.resuming import commit
from tilerank.pipelines.engine.stage import Stage, Target
from tilerank.pipelines.engine.tracking import Meter
from tilerank.pipelines.product.operation import by_rows, lazy_product
from tilerank.pipelines.product.source import ProductSource
from tilerank.pipelines.similarity.matches import Field, Matches
from tilerank.pipelines.similarity.metrics import METRICS
from tilerank.storage.commit.destination import Destination
from tilerank.storage.commit.parts import Parts
from tilerank.storage.commit.workspace import Record
from tilerank.storage.core.view import View, Window, is_in_memory
from tilerank.storage.formats.text.write import quoted
from tilerank.storage.fs.paths import Location, Place
from tilerank.storage.sparse.mapped import sparse_part
from tilerank.units import MiB

_TEXT_MEMORY = 24 * MiB
_LINES = 2**14
_WRITERS = {"text": "text.listing", "parquet": "files.parquet_writer"}


class SearchPlan(NamedTuple):
    """A planned search: its first stage, and the function that runs it."""

    first: Stage
    largest: Matches
    """A stand-in for the result, which takes as much memory to read as that could."""
    run: Callable[[], Matches]
    """A function that calls `NeighbourJob.scan` as often as it takes, and returns the result."""


@dataclass
class NeighbourJob(ABC):
    """A search through a matrix of scores. A subclass says which scores are kept."""

    scores: Expression
    metric: str
    options: Options

    found: list[Parts] = field(init=False, default_factory=list)

    @cached_property
    def job(self) -> JobContext:
        return JobContext(self.options, self.scores)

    @property
    def sign(self) -> int:
        """1 if low scores are best, or else −1."""
        metric = METRICS[self.metric]
        return 1 if metric and metric.is_distance else -1

    @property
    def is_self_search(self) -> bool:
        return self.scores.base.symmetric

    @property
    @abstractmethod
    def about(self) -> dict[str, Any]:
        """The kind of search, and everything besides the operands that decides its result."""

    @abstractmethod
    def plan(self, source: ProductSource, resources: Resources) -> SearchPlan: ...

    def scan(self, stage: Stage) -> Parts:
        if self.found:  # A later scan reuses the buffers that BLAS kept from the first.
            stage = replace(
                stage, cost=replace(stage.cost, memory=stage.cost.memory - stage.cost.retained)
            )
        self.found.append(self.job.keep(stage))
        return self.found[-1]

    def compute(self) -> list[Array]:
        """Run the search, and return the arrays of the result, which are outside the memory
        limit."""
        search_plan = self._plan_search(None, None)
        with self.job.temporary():
            matches = self._search(search_plan)
            arrays = [np.empty(matches.shape, matches.dtype(name)) for name in matches.arrays]
            for rows, records in self._read(matches):
                for array, name in zip(arrays, matches.arrays.values(), strict=True):
                    array[rows.start : rows.stop] = records[name]
        return arrays

    def dry_run(self, dest: Location | None) -> Plan:
        """Plan without running.

        The plan lists the stages up to the scan, and counts the memory of all stages. Without
        `dest`, it assumes a Zarr group.
        """
        destination = None if dest is None else self._destination(dest)
        search_plan = self._plan_search(destination.format if destination else "zarr", destination)
        self.job.planner.add(search_plan.first)
        return self._plan

    @property
    def _plan(self) -> Plan:
        return self.job.planner.plan(f"the {self.about['kind']} by {self.metric}")

    def _destination(self, dest: Location) -> Destination:
        destination = Destination.at(
            dest, self.options.storage_options, ("zarr", "text", "parquet")
        )
        destination.check_not_for_factors()
        destination.check_apart_from(paths(self.scores), self.options.scratch)
        self.options.chunking.check(destination)
        if writer := _WRITERS.get(destination.format):  # The plan must count Arrow's memory.
            import_module(f"tilerank.storage.formats.{writer}")
        return destination

    def save(self, dest: Location, overwrite: bool) -> Report:
        destination = self._destination(dest)
        deliver = (
            self._store if destination.format == "zarr" else partial(self._export, destination)
        )

        def prepare() -> Callable[[], Place]:
            search_plan = self._plan_search(destination.format, destination)
            return lambda: deliver(self._search(search_plan))

        options = digest(self.about, destination.format, destination.delimiter)
        asked = Record(options, list(self.scores.shape), self.scores.dtype.name)
        ran = commit(self.job, destination, overwrite, asked, prepare)
        return self.job.report(destination.path, self._plan, ran)

    def _plan_search(self, form: str | None, destination: Destination | None) -> SearchPlan:
        """Plan the search without reading, and refuse a memory limit that any stage would
        exceed."""

        def attempt(fresh: Planner) -> SearchPlan:
            planner, search_plan = self._cheapest(fresh)
            (trial := planner.fork()).add(search_plan.first)
            held = max(labels_memory(self.scores, axis) for axis in (0, 1)) if form else 0
            if form == "zarr":
                self._copies(search_plan.largest, trial)
            else:
                held = max(held, search_plan.largest.memory)
            if form in _WRITERS:
                named = (self.scores.shape[a] for a in (0, 1) if labels(self.scores, a) is not None)
                held += _TEXT_MEMORY * (1 + (form == "parquet")) + 9 * sum(named)
            trial.reserve(held)
            self.job.planner, planner.peak = planner, trial.peak
            return search_plan

        return self.job.plan(attempt, destination.path if destination else None)

    def _search(self, search_plan: SearchPlan) -> Matches:
        self.job.run(search_plan.first.operands[0].window)
        return search_plan.run()

    def _cheapest(self, planner: Planner) -> tuple[Planner, SearchPlan]:
        """Plan the search over the operands as they are, or over copies if that pays."""
        planner.survey(self.scores)
        source, options = lazy_product(self.scores, planner), []
        is_lent = is_in_memory(source.left) and is_in_memory(source.right)
        for staged in (False, True)[: 2 - is_lent]:
            trial = planner.fork()
            with suppress(NoRoomError):
                if staged:
                    x = _staged(source.left, trial)
                    y = x if source.symmetric else _staged(source.right.T, trial)
                    source = ProductSource(x, y.T, source.dtype, source.kernel.metric)
                search_plan = self.plan(source, trial.free())
                seconds = sum(each.cost.seconds for each in (*trial.stages, search_plan.first))
                options.append((seconds * (1 + 0.25 * staged), trial, search_plan))
        if not options:
            raise NoRoomError
        return min(options, key=lambda option: option[0])[1:]

    def _copies(self, matches: Matches, planner: Planner) -> dict[str, Stage]:
        origin = digest([parts.checksums for parts in self.found])
        chunked = self.options.chunking.applied
        return {
            name: plan_copy(
                f"write {name}",
                View.of(Field(matches, name, origin)),
                chunked(Target(matches.dtype(name), ndim=matches.ndim), matches.shape, True),
                planner.free(),
            )
            for name in matches.arrays
        }

    def _store(self, matches: Matches) -> Place:
        stages = self._copies(matches, self.job.planner)
        for stage in stages.values():
            self.job.planner.add(stage)
        fields = {**self.about, "shape": self.scores.shape}
        if matches.ndim == 1:
            return publish_group(self.job, stages, fields, [labels(self.scores, a) for a in (0, 1)])
        return publish_group(
            self.job, stages, fields, {n: [labels(self.scores, 0)] for n in stages}
        )

    def _export(self, destination: Destination, matches: Matches) -> Place:
        from tilerank.storage.formats.text.listing import MatchWriter, Names

        delimiter, names = destination.delimiter.encode(), dict[str, Names]()
        is_text = destination.format == "text"

        def named(columns: dict[str, Array]) -> dict[str, Any]:
            return columns | {f"{n}_label": own.at(columns[n]) for n, own in names.items()}

        def write(file: Any) -> None:
            with ExitStack() as stack:
                for axis, column in enumerate(("row", "match")):
                    if axis and self.is_self_search and names:
                        names[column] = names["row"]
                    elif (found := labels(self.scores, axis)) is not None:
                        spool = tempfile.TemporaryFile(dir=Path(file.name).parent)  # noqa: SIM115
                        texts = (
                            quoted(n, delimiter) if is_text else n.encode(errors="replace")
                            for n in found
                        )
                        names[column] = Names(texts, stack.enter_context(spool))
                no_rows = named(_wide(matches.columns(range(0), np.empty((0, 1), matches.record))))
                writer: Any = (
                    MatchWriter(file, no_rows, delimiter) if is_text else _parquet(file, no_rows)
                )
                stack.callback(writer.close)
                for rows, records in self._read(matches):
                    columns = _wide(matches.columns(rows, records))
                    for start in range(0, records.size, _LINES):
                        writer.write(
                            named({n: c[start : start + _LINES] for n, c in columns.items()})
                        )

        return self.job.export(write)

    def _read(self, matches: Matches) -> Iterator[tuple[range, Array]]:
        runner, rows = self.job.runner, range(matches.shape[0])
        with runner.tracker.step(Meter("merge", len(rows), 0, " rows"), runner.progress) as advance:
            for band in matches.bands(rows):
                runner.check()
                yield band, matches.read(band)
                advance(len(band))


def _parquet(file: Any, no_rows: dict[str, Any]) -> Any:
    from tilerank.storage.formats.files.parquet_writer import TableWriter

    return TableWriter(file, no_rows)


def _wide(columns: dict[str, Array]) -> dict[str, Array]:
    return {n: c if n == "score" else c.astype(np.int64, copy=False) for n, c in columns.items()}


def _staged(rows: Window, planner: Planner) -> Window:
    return by_rows(rows, planner) if sparse_part(rows) else planner.staged(rows)
