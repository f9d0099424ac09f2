"""A dense result, from plan to values: computed into memory, or saved whole or not at all."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from tilerank.buffers import Array, copy_into
from tilerank.cluster.executor import Executor
from tilerank.cluster.selection import active_executor, resources_of
from tilerank.errors import ArgumentError, MemoryLimitError, storage_errors
from tilerank.pipelines.expression import Expression, digest, paths
from tilerank.pipelines.options import Options
from tilerank.pipelines.plan import Plan
from tilerank.pipelines.planner import make_plan
from tilerank.pipelines.report import Report
from tilerank.pipelines.runner import Place
from tilerank.pipelines.stage import Stage, Target
from tilerank.pipelines.work import Work
from tilerank.storage.destination import Destination
from tilerank.storage.journal import CHUNKS
from tilerank.storage.npy import NpyWriter
from tilerank.storage.text.write import TextWriter, check_writable
from tilerank.storage.workspace import Record
from tilerank.units import format_size


@dataclass
class Job:
    expression: Expression
    target: Target
    options: Options

    @cached_property
    def executor(self) -> Executor:
        return active_executor()

    @cached_property
    def plan(self) -> Plan:
        resources = resources_of(self.executor, self.options.limits_for(self.expression))
        return make_plan(self.expression, self.target, *resources)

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

    def stream(self, place: Place) -> None:
        """Hand over the result block by block, in any order and from any thread."""
        *earlier, last = self.stages
        work = Work(self.executor, self.options, self.expression)
        with work.temporary():
            work.add(earlier)
            for stage in earlier:
                work.runner.store(stage)
            work.runner.assemble(last, place)

    def check(self, destination: Destination) -> None:
        """Refuse an output that this job could never write."""
        destination.check_apart_from(paths(self.expression), self.options.scratch)
        if destination.path.suffix.lower() == ".bllr":
            raise ArgumentError(
                f"{destination.path} would hold a dense matrix. Use compress to write factors, or "
                "a suffix such as .zarr."
            )
        if self.target.kind == "text":
            check_writable(self.expression.shape, self.target.dtype)

    def save(self, destination: Destination, overwrite: bool) -> Report:
        work, target = Work(self.executor, self.options, self.expression), self.target
        with storage_errors(f"write {destination.path}"):
            destination.check_capacity(self.expression.size * target.dtype.itemsize)
        plan, options = self.plan, digest(target.chunks, target.kind, destination.delimiter)
        asked = Record(options, list(self.expression.shape[: target.ndim]), target.dtype.name)
        ran = work.commit(destination, overwrite, asked, partial(self._produce, work, destination))
        return work.report(destination.path, plan, ran)

    def _produce(self, work: Work, destination: Destination) -> Path:
        """Run every stage. Returns the finished file or folder, still inside the workspace."""
        (*earlier, last), runner = self.stages, work.runner
        folder = work.add(self.stages, final=True)[-1]
        # A copy is made in order to be read next. A product's cores have better to do.
        runner.folders[last.outputs[0]] = replace(folder, cached=not self.plan.flops)
        for stage in earlier:
            runner.store(stage)
        if not self.target.is_file:
            runner.store(last).write(folder / CHUNKS)
            (folder / CHUNKS).create()  # Sweeps up after tasks whose worker died.
            return folder.path / CHUNKS
        shape = self.expression.shape[: self.target.ndim]
        with (folder.path / "export").open("wb") as file:
            if self.target.kind == "npy":
                runner.assemble(last, NpyWriter(file, shape, self.target.dtype).write)
            else:
                runner.assemble(last, TextWriter(file, destination.delimiter).write)
            file.flush()
            os.fsync(file.fileno())
        return folder.path / "export"
