"""A dense result, from plan to values: computed into memory, or saved whole or not at all."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import BinaryIO

import numpy as np

from tilerank.buffers import Array, copy_into
from tilerank.caching import cached_property
from tilerank.errors import MemoryLimitError
from tilerank.pipelines.engine.expression import (
    Expression,
    Product,
    digest,
    labels,
    labels_memory,
    paths,
)
from tilerank.pipelines.engine.fitting import make_plan
from tilerank.pipelines.engine.job import JobContext
from tilerank.pipelines.engine.options import Options
from tilerank.pipelines.engine.plan import Plan
from tilerank.pipelines.engine.report import Report
from tilerank.pipelines.engine.runner import Receiver
from tilerank.pipelines.engine.stage import Stage, Target
from tilerank.storage.commit.destination import Destination
from tilerank.storage.commit.journal import CHUNKS
from tilerank.storage.commit.workspace import Record
from tilerank.storage.formats.files.npy import NpyWriter
from tilerank.storage.formats.images.png import PngWriter
from tilerank.storage.formats.text.write import TextWriter, check_writable
from tilerank.storage.fs.failures import storage_errors
from tilerank.storage.fs.folder import LocalFolder
from tilerank.storage.fs.paths import Place
from tilerank.storage.stores.codecs import check_chunk_size
from tilerank.storage.stores.labels import write_labels
from tilerank.units import format_size


@dataclass
class Job:
    expression: Expression
    target: Target
    options: Options
    destination: Destination | None = None
    keeps_labels: bool = True

    def labels(self, axis: int) -> Iterator[str] | None:
        is_wanted = self.keeps_labels and axis < self.target.ndim
        return labels(self.expression, axis) if is_wanted else None

    @cached_property
    def work(self) -> JobContext:
        return JobContext(self.options, self.expression)

    @cached_property
    def plan(self) -> Plan:
        place = self.destination.path if self.destination else None
        resources = self.work.resources(place, isinstance(self.expression.base, Product))
        is_labelled = self.keeps_labels and self.target.kind in ("zarr", "text")
        sizes = (labels_memory(self.expression, axis) for axis in range(self.target.ndim))
        return make_plan(self.expression, self.target, *resources, max(sizes) if is_labelled else 0)

    @property
    def stages(self) -> list[Stage]:
        return [stage for stage in self.plan._stages if isinstance(stage, Stage)]

    def compute(self) -> Array:
        try:
            result = np.empty(self.expression.shape, self.target.dtype)
        except (MemoryError, ValueError):
            size = format_size(self.expression.size * self.target.dtype.itemsize)
            raise MemoryLimitError(
                f"The result takes {size}, which cannot be allocated. Use .save(), or compute a "
                "window such as C[:512, :512]."
            ) from None

        def place(top: int, left: int, block: Array) -> None:
            copy_into(result[top : top + block.shape[0], left : left + block.shape[1]], block)

        self.stream(place)
        return result

    def stream(self, place: Receiver) -> None:
        """Hand over the result block by block, in any order and from any thread."""
        *earlier, last = self.stages
        work = self.work
        with work.temporary():
            work.store_all(earlier)
            work.runner.assemble(last, place)

    def check(self, destination: Destination) -> None:
        """Refuse an output that this job could never write."""
        destination.check_apart_from(paths(self.expression), self.options.scratch)
        destination.check_not_for_factors()
        check_chunk_size(
            self.target.codec, prod(self.target.chunks or ()) * self.target.dtype.itemsize
        )
        if self.target.kind == "text":
            check_writable(self.expression.shape, self.target.dtype)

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
        ran = self.work.commit(
            destination, overwrite, asked, lambda: partial(self._produce, self.stages, destination)
        )
        return self.work.report(destination.path, self.plan, ran)

    def _produce(self, stages: list[Stage], destination: Destination) -> Place:
        """Run every stage. Returns the finished file or folder, still inside the workspace."""
        (*earlier, last), runner = stages, self.work.runner
        folder = self.work.add(stages, final=True)[-1]
        if isinstance(folder, LocalFolder):
            # A copy is made in order to be read next. A product's cores have better to do.
            runner.folders[last.outputs[0]] = replace(folder, cached=not self.plan.flops)
        for stage in earlier:
            runner.store(stage)
        if not self.target.is_file:
            manifest = runner.store(last)
            pages = write_labels(folder / CHUNKS, [self.labels(0), self.labels(1)])
            replace(manifest, labels=pages).write(folder / CHUNKS)
            (folder / CHUNKS).create()  # Sweeps up after tasks whose worker died.
            return folder.path / CHUNKS
        return self.work.export(folder, partial(self._export, last, destination.delimiter))

    def _export(self, stage: Stage, delimiter: str, file: BinaryIO) -> None:
        target, shape = self.target, self.expression.shape[: self.target.ndim]
        if target.kind == "npy":
            write = NpyWriter(file, shape, target.dtype).write
        elif target.scale:
            write = PngWriter(file, shape, target.scale).write
        else:
            write = TextWriter(file, delimiter, self.labels(0), self.labels(1)).write
        self.work.runner.assemble(stage, write)
