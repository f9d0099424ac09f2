"""A job from plan to result: computed into memory, or saved whole or not at all."""

from __future__ import annotations

import logging
import os
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from tilerank.buffers import Array, copy_into
from tilerank.cluster.executor import Executor
from tilerank.cluster.local import LocalExecutor
from tilerank.cluster.progress import Progress
from tilerank.cluster.selection import active_executor
from tilerank.errors import (
    DoesNotFitError,
    FormatError,
    InputChangedError,
    MemoryLimitError,
    storage_errors,
)
from tilerank.pipelines.expression import (
    Expression,
    Product,
    describe,
    digest,
    fingerprint,
    sources,
)
from tilerank.pipelines.options import Options
from tilerank.pipelines.plan import Plan, bytes_written
from tilerank.pipelines.planner import make_plan
from tilerank.pipelines.report import Report
from tilerank.pipelines.runner import Place, Runner
from tilerank.pipelines.stage import Stage, Target
from tilerank.storage.destination import Destination
from tilerank.storage.folder import LocalFolder
from tilerank.storage.journal import CHUNKS
from tilerank.storage.npy import NpyWriter
from tilerank.storage.source import Source
from tilerank.storage.text.write import TextWriter, check_writable
from tilerank.storage.workspace import Record, Workspace, check_space, prepare_journal
from tilerank.units import format_size

_log = logging.getLogger("tilerank")
Identities = Mapping[Source, str | None]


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
        workers = self.executor.resources(self.options.memory)
        driver = LocalExecutor().resources(workers.limit) if workers.remote else workers
        return make_plan(self.expression, self.target, workers, driver)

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
        *earlier, last = self.plan._stages
        # Hashing an array could take longer than the job, and there is nothing to resume.
        identities = {s: s.identity() for s in sources(self.expression) if not s.in_memory}
        with ExitStack() as stack:
            folders: dict[Source, LocalFolder] = {}
            if earlier:
                root = stack.enter_context(temporary_folder(self.options.scratch))
                for output in (output for stage in earlier for output in stage.outputs):
                    folders[output] = LocalFolder(root / str(len(folders)), durable=False)
                    prepare_journal(folders[output])
            runner = self._runner(earlier, folders)
            for stage in earlier:
                runner.store(stage)
            runner.assemble(last, place)
        _check_unchanged(identities)

    def check(self, destination: Destination) -> None:
        """Refuse an output that this job could never write."""
        inputs = [path for source in sources(self.expression) for path in source.paths]
        destination.check_apart_from(inputs, self.options.scratch)
        if self.target.kind == "text":
            check_writable(self.expression.shape, self.target.dtype)

    def save(self, destination: Destination, overwrite: bool) -> Report:
        started = time.perf_counter()
        with storage_errors(f"write {destination.path}"):
            destination.check_capacity(self.expression.size * self.target.dtype.itemsize)
        plan, workspace = self.plan, Workspace(destination.path)
        with storage_errors(f"write {destination.path}"), workspace.locked():
            if not workspace.is_published():
                destination.check_replaceable(overwrite)
            identities = {source: source.identity() for source in sources(self.expression)}
            record = self._record(identities, destination)
            if workspace.is_published():
                same = workspace.holds(record)
                workspace.discard()
                if same:
                    seconds, device = time.perf_counter() - started, self.options.device.name
                    return Report(destination.path, plan, device, seconds, 0, 0, plan.tasks, ())
                destination.check_replaceable(overwrite)
            names = _folder_names(plan._stages, identities)
            notes = self._begin(workspace, record, names)
            try:
                folders = {output: workspace.folder(name) for output, name in names.items()}
                last = plan._stages[-1].outputs[0]
                # A copy is made in order to be read next. A product's cores have better to do.
                folders[last] = replace(folders[last], cached=not plan.flops)
                runner = self._runner(plan._stages, folders)
                result = self._produce(runner, folders[last], destination)
                _check_unchanged(identities)
            except BaseException as error:
                # Mending these changes the inputs or the options, so no tile would be reused.
                hopeless = isinstance(error, DoesNotFitError | FormatError | InputChangedError)
                if hopeless or record.fingerprint is None or not workspace.progress()[0]:
                    workspace.discard()
                raise
            destination.check_replaceable(overwrite)
            workspace.commit(result, destination)
        return Report(
            destination.path,
            plan,
            self.options.device.name,
            time.perf_counter() - started,
            round(runner.flops),
            runner.tasks_run,
            runner.tasks_resumed,
            notes,
        )

    def _record(self, identities: Identities, destination: Destination) -> Record:
        value, target = fingerprint(self.expression, identities), self.target
        asked = target.dtype.name, target.ndim, target.chunks, target.kind, destination.delimiter
        return Record(
            value and digest(value, asked),
            list(self.expression.shape[: target.ndim]),
            target.dtype.name,
            str(self.options.scratch) if self.options.scratch else None,
        )

    def _begin(
        self, workspace: Workspace, record: Record, names: Mapping[Source, str]
    ) -> tuple[str, ...]:
        """Start or resume, and say why if earlier work is lost or this run's would be."""
        old, note = workspace.record, None
        if record.fingerprint is None:
            note = (
                "Starting afresh: a dask array or an in-memory Zarr array has no identity, so "
                "this job cannot resume. Save that operand first if it should."
            )
        elif old and not workspace.holds(record):
            note = "Starting again: the inputs or options changed since the unfinished run."
        elif old and (old.scratch, [*old.chunks]) != (record.scratch, [*names.values()]):
            note = "Starting again where the plan or scratch folder differs from the last run's."
        if note and old:
            _log.warning(note)
        elif note:
            Progress(bool(self.options.progress)).say(note)
        layouts = {names[out]: stage.layout for stage in self.plan._stages for out in stage.outputs}
        workspace.begin(record, layouts)
        return (note,) if note else ()

    def _runner(
        self, stages: tuple[Stage, ...] | list[Stage], folders: Mapping[Source, LocalFolder]
    ) -> Runner:
        check_space(
            {
                folders[output].path: bytes_written(stage) // len(stage.tiling.inner)
                for stage in stages
                for output in stage.outputs
            }
        )
        return Runner(self.executor, self.options.device, Progress(self.options.progress), folders)

    def _produce(self, runner: Runner, folder: LocalFolder, destination: Destination) -> Path:
        """Run every stage. Returns the finished file or folder, still inside the workspace."""
        *earlier, last = self.plan._stages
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


@contextmanager
def temporary_folder(parent: Path | None) -> Iterator[Path]:
    with storage_errors(f"create a scratch folder in {parent or tempfile.gettempdir()}"):
        if parent:
            parent.mkdir(parents=True, exist_ok=True)
        folder = tempfile.TemporaryDirectory("", "tilerank-", parent, ignore_cleanup_errors=True)
    with folder as name:
        yield Path(name).resolve()


def _folder_names(stages: tuple[Stage, ...], identities: Identities) -> dict[Source, str]:
    """Name each output after all that decides its chunks, so that no two plans' chunks mix.

    Tile and panel sizes are not among that: a run can resume under another memory limit.
    """
    known: dict[Source | Product, str | None] = dict(identities.items())
    names: dict[Source, str] = {}
    for number, stage in enumerate(stages):
        operands = [describe(operand.window, known) for operand in stage.operands]
        layout = replace(stage.layout, chunks=(1, 1)) if stage.target.is_file else stage.layout
        made = number, operands, layout.shape, layout.dtype.name, layout.chunks
        for output, inner in zip(stage.outputs, stage.tiling.inner, strict=True):
            known[output] = names[output] = digest(made, inner, stage.tiling.triangle)
    return names


def _check_unchanged(identities: Identities) -> None:
    for source, identity in identities.items():
        if source.identity() != identity:
            raise InputChangedError(
                f"{source.name} changed while the job was reading it, so the result was "
                "discarded. Run the job again once nothing is writing to it."
            )
