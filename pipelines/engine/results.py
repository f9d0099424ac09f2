"""A dense result, from plan to values: computed into memory, or saved whole or not at all."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from typing import BinaryIO

import numpy as np

from tilerank.buffers import Array
from tilerank.caching import cached_property
from tilerank.cluster.budget import Resources
from tilerank.errors import ArgumentError, MemoryLimitError
from tilerank.pipelines.engine.expression import Expression, digest, paths
from tilerank.pipelines.engine.fitting import plan_within_limit
from tilerank.pipelines.engine.job import JobContext
from tilerank.pipelines.engine.operation import labels, labels_memory
from tilerank.pipelines.engine.options import Options
from tilerank.pipelines.engine.plan import Plan, bytes_written
from tilerank.pipelines.engine.planner import Planner
from tilerank.pipelines.engine.report import Report
from tilerank.pipelines.engine.resuming import commit
from tilerank.pipelines.engine.runner import Filling, Receiver
from tilerank.pipelines.engine.stage import Stage, Target
from tilerank.storage.commit.destination import Destination
from tilerank.storage.commit.workspace import Record
from tilerank.storage.formats.files.npy import NpyWriter
from tilerank.storage.formats.images.png import PngWriter
from tilerank.storage.formats.text.write import TextWriter, check_writable
from tilerank.storage.fs.failures import storage_errors
from tilerank.storage.fs.paths import Place
from tilerank.storage.stores.labels import write_labels
from tilerank.units import MiB, format_shape, format_size


def make_plan(
    expression: Expression, target: Target, resources: Resources, driver: Resources | None
) -> Plan:
    """For workers that need not exist."""
    attempt = partial(_planned, expression, target, 0)
    return plan_within_limit(attempt, [expression], resources, driver)


def _planned(expression: Expression, target: Target, labelling: int, planner: Planner) -> Plan:
    """`labelling` is what the labels hold: beside the tiles in text, and otherwise after them."""
    planner.held = labelling * target.is_file
    planner.finish(expression, target)
    if labelling and not target.is_file:  # Their reader reuses what the copies have left.
        planner.reserve(max(0, labelling - planner.retained[0]))
    return planner.plan(f"a {format_shape(expression.shape[: target.ndim])} {target.dtype} result")


def stream(results: Sequence[tuple[Expression, Receiver]], options: Options) -> None:
    """Hand over each result block by block, in any order and from any thread."""
    job = JobContext(options, *(expression for expression, _ in results))

    def attempt(planner: Planner) -> dict[Stage, Receiver]:
        planner.survey(*job.inputs)
        receivers = {}
        for expression, receiver in results:
            planner.finish(expression, Target(expression.dtype, "memory"))
            receivers[planner.stages[-1]] = receiver
        return receivers

    receivers, job.runner.tracker.is_planned = job.plan(attempt), True
    with job.temporary():
        job.run(into=receivers)


def computed(expression: Expression, options: Options) -> Array:
    values = allocated(expression)
    stream([(expression, Filling(values))], options)
    return values


def allocated(expression: Expression) -> Array:
    try:
        return np.empty(expression.shape, expression.dtype)
    except (MemoryError, ValueError):
        size = format_size(expression.size * expression.dtype.itemsize)
        raise MemoryLimitError(
            f"The result takes {size}, which cannot be allocated. Use .save(), or compute a "
            "window such as C[:512, :512]."
        ) from None


@dataclass
class Saving:
    expression: Expression
    target: Target
    options: Options
    destination: Destination | None = None
    keeps_labels: bool = True

    def labels(self, axis: int) -> Iterator[str] | None:
        is_wanted = self.keeps_labels and axis < self.target.ndim
        return labels(self.expression, axis) if is_wanted else None

    @cached_property
    def job(self) -> JobContext:
        return JobContext(self.options, self.expression)

    @cached_property
    def plan(self) -> Plan:
        is_labelled = self.keeps_labels and self.target.kind in ("zarr", "text", "parquet")
        axes = range(self.target.ndim * is_labelled)
        labelling = max((labels_memory(self.expression, axis) for axis in axes), default=0)
        advice = (
            f" Reading the labels takes {format_size(labelling)}; convert with labels=False "
            "(--no-labels) leaves them out."
        )
        return self.job.plan(
            partial(_planned, self.expression, self.target, labelling),
            self.destination.path if self.destination else None,
            advice=advice * (labelling > 96 * MiB),
        )

    def check(self, destination: Destination) -> None:
        """Refuse an output that this job could never write."""
        destination.check_apart_from(paths(self.expression), self.options.scratch)
        destination.check_not_for_factors()
        self.options.chunking.check(destination)
        if self.target.kind == "text":
            check_writable(self.expression.shape, self.target.dtype)
        if self.target.kind == "parquet":
            if self.target.dtype.kind == "c" or not self.expression.shape[1]:
                raise ArgumentError(
                    "Parquet needs a column, of real numbers. Save it as Zarr or .npy."
                )
            import_module("tilerank.storage.formats.files.parquet_writer")  # The plan counts Arrow.

    def save(self, overwrite: bool) -> Report:
        destination, target = self.destination, self.target
        assert destination is not None
        with storage_errors(f"write {destination.path}"):
            destination.check_capacity(self.expression.size * target.dtype.itemsize)
        options = digest(
            target.chunks,
            target.kind,
            destination.delimiter,
            target.codec,
            self.keeps_labels,
            *(target.scale or ()),
        )
        asked = Record(options, list(self.expression.shape[: target.ndim]), target.dtype.name)

        def prepare() -> Callable[[], Place]:
            return partial(self._produce, self.plan._stages[-1], destination.delimiter)

        ran = commit(self.job, destination, overwrite, asked, prepare)
        return self.job.report(destination.path, self.plan, ran)

    def _produce(self, last: Stage, delimiter: str) -> Place:
        """Run every stage. Returns the finished file or folder, still inside the workspace."""
        self.job.runner.tracker.is_planned = True
        if self.target.is_file:
            return self.job.export(partial(self._export, last, delimiter), bytes_written(last))
        folder, manifests = self.job.publish({"": last})
        pages = write_labels(folder, [self.labels(0), self.labels(1)])
        replace(manifests[""], labels=pages).write(folder)
        folder.create()  # Sweeps up after tasks whose worker died.
        return folder.path

    def _export(self, stage: Stage, delimiter: str, file: BinaryIO) -> None:
        target, shape = self.target, self.expression.shape[: self.target.ndim]
        if target.kind == "parquet":
            from tilerank.storage.formats.files.parquet_writer import MatrixWriter

            about = self.expression.shape[1], target.dtype, self.labels(0), self.labels(1)
            with closing(MatrixWriter(file, *about)) as writer:
                self.job.run(into={stage: writer.write_block})
            return
        if target.kind == "npy":
            write = NpyWriter(file, shape, target.dtype).write
        elif target.scale:
            write = PngWriter(file, shape, target.scale).write
        else:
            write = TextWriter(file, delimiter, self.labels(0), self.labels(1)).write
        self.job.run(into={stage: write})
