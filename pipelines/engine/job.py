"""Where a job's stages write: a workspace that is resumed and committed, or a temporary folder."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from math import prod
from pathlib import Path
from typing import BinaryIO

from tilerank.cluster.budget import Limits, Resources
from tilerank.cluster.local import LocalExecutor
from tilerank.cluster.progress import Progress
from tilerank.errors import DoesNotFitError, InputChangedError, RefusedError, StorageError
from tilerank.pipelines.engine.expression import (
    Expression,
    describe,
    digest,
    fingerprint,
    paths,
    sources,
)
from tilerank.pipelines.engine.label_check import comparing_memory, disagreements
from tilerank.pipelines.engine.options import Options
from tilerank.pipelines.engine.plan import Plan, bytes_written
from tilerank.pipelines.engine.report import Report
from tilerank.pipelines.engine.runner import Runner
from tilerank.pipelines.engine.stage import PartStage, Stage
from tilerank.pipelines.engine.supervision import supervised
from tilerank.storage.commit.destination import Destination
from tilerank.storage.commit.workspace import Record, Workspace, check_space, prepare_journal
from tilerank.storage.core.read_log import READS, logged_reads, source_number
from tilerank.storage.core.source import Source
from tilerank.storage.core.view import Window
from tilerank.storage.formats.opening import checksummed
from tilerank.storage.fs.failures import storage_errors
from tilerank.storage.fs.folder import LocalFolder
from tilerank.storage.fs.paths import Place
from tilerank.storage.fs.remote.url import Url
from tilerank.storage.fs.temporary import temporary_folder
from tilerank.units import format_size

_log = logging.getLogger("tilerank")
_REPLANNED = "Starting again where the plan or scratch folder differs from the last run's."


@dataclass
class JobContext:
    """A job adds its stages all at once, or as the results of earlier ones decide them."""

    options: Options
    expression: Expression
    names: dict[Source, str | None] = field(default_factory=dict)
    """Of the inputs, their identities; of the outputs, their folders."""
    counts: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    started: float = field(default_factory=time.perf_counter)

    def __post_init__(self) -> None:
        self.runner = Runner(Progress(self.options.progress))

    def resources(self, destination: Place | None, computes: bool) -> tuple[Resources, Resources]:
        """Of each worker, and of this process. A copy starts no GPU unless one was asked for."""
        limits, places = self.options.limits, [destination, self.options.scratch]
        if limits.device == "auto" and not computes:
            limits = replace(limits, device="cpu")
        networked = any(isinstance(place, Url) for place in (*places, *paths(self.expression)))
        workers = self.runner.executor.resources(
            replace(limits, networked=networked), self.runner.waiting
        )
        self.runner.waiting("")
        workers = replace(workers, strassen=self.options.strassen)
        here = Limits(workers.limit, networked=networked)
        self._here = LocalExecutor().resources(here) if workers.remote else workers
        return workers, self._here

    def check_labels(self) -> None:
        """Warn of operands whose labels disagree, if the memory limit allows to read those."""
        if (memory := comparing_memory(self.expression)) and memory > self._here.budget:
            self._warn(f"The operands' labels were not compared: that takes {format_size(memory)}.")
        elif memory:
            for warning in disagreements(self.expression):
                self._warn(warning)

    @contextmanager
    def temporary(self) -> Iterator[None]:
        """Within this context, stages write to a folder that is removed afterwards."""
        # Hashing an array could take longer than the job, and there is nothing to resume.
        identities = {s: s.identity() for s in sources(self.expression) if not s.in_memory}
        self.names = dict.fromkeys(sources(self.expression))
        self.check_labels()
        with ExitStack() as stack:
            root = cache(lambda: stack.enter_context(temporary_folder(self.options.scratch)))

            def place(names: Sequence[str], result: str | None) -> list[LocalFolder | Url]:
                folders = [_fleeting(root() / name) for name in names]
                for folder in folders:
                    prepare_journal(folder)
                return folders

            self._place = place
            yield
        _check_unchanged(identities)

    def commit(
        self,
        destination: Destination,
        overwrite: bool,
        asked: Record,
        prepare: Callable[[], Callable[[], Place]],
    ) -> bool:
        """Put a result at the destination, whole or not at all.

        `prepare` plans the job, which may wait for workers, and returns what makes the result. The
        fingerprint of `asked` covers the options that affect the result. Returns False if an
        earlier run of the same job had only its tidying up left to do.
        """
        workspace = Workspace(destination.path, self.options.storage_options)
        with storage_errors(f"write {destination.path}"), workspace.locked():
            if not workspace.is_published():
                if workspace.record and workspace.record.ready:
                    destination.clear_half_published()
                destination.check_replaceable(overwrite)
            with supervised(workspace, self.runner):
                ran = self._commit(workspace, destination, overwrite, asked, prepare())
            workspace.discard()  # Until now, `status` tells from the record that the job is done.
        return ran

    def _commit(
        self,
        workspace: Workspace,
        destination: Destination,
        overwrite: bool,
        asked: Record,
        produce: Callable[[], Place],
    ) -> bool:
        identities = {source: source.identity() for source in sources(self.expression)}
        self.names, value = dict(identities), fingerprint(self.expression, identities)
        rounding = ["tf32"] * self.options.limits.tf32 + ["strassen"] * self.options.strassen
        scratch = str(self.options.scratch) if self.options.scratch else None
        record = replace(
            asked, fingerprint=value and digest(value, asked, *rounding, READS), scratch=scratch
        )
        if workspace.is_published():
            if workspace.holds(record):
                return False
            workspace.discard()
            destination.check_replaceable(overwrite)
        self.check_labels()
        for note in filter(None, (source.absent() for source in identities)):
            self.notes.append(note)
            Progress(bool(self.options.progress)).say(note)
        self.runner.logged = {
            source: source_number(identity)
            for source, identity in identities.items()
            if identity and value and _may_change_unseen(source)
        }
        self._begin(workspace, record)
        try:
            result = produce()
            _check_unchanged(identities)
        except BaseException as error:
            with suppress(StorageError):  # Which would hide the first failure.
                if _hopeless(error) or record.fingerprint is None or not workspace.progress()[0]:
                    workspace.discard()
            raise
        self.runner.doing, self.runner.watcher = "publishing", None
        self.runner.check()
        destination.check_replaceable(overwrite)
        workspace.commit(result, self.runner.check)
        return True

    def add(
        self, stages: Sequence[Stage | PartStage], final: bool = False
    ) -> list[LocalFolder | Url]:
        """Give each output a folder. If `final`, the last is the one to be published."""
        outputs: list[tuple[Source | PartStage, str, int]] = []
        for stage in stages:
            outputs += self._name(stage)
        if not outputs:
            return []
        keys, names, sizes = zip(*outputs, strict=True)
        folders = self._place(names, names[-1] if final else None)
        check_space({folder.path: size for folder, size in zip(folders, sizes, strict=True)})
        self.runner.folders.update(zip(keys, folders, strict=True))
        return folders

    def store_all(self, stages: Sequence[Stage | PartStage]) -> None:
        """Add and run those of the stages that make matrices."""
        self.add(matrices := [stage for stage in stages if isinstance(stage, Stage)])
        for stage in matrices:
            self.runner.store(stage)

    def result_folder(self) -> LocalFolder | Url:
        """For a result that no stage makes."""
        self.counts[name := digest("result", len(self.counts))] = 0
        return self._place([name], name)[0]

    def export(self, folder: LocalFolder | Url, write: Callable[[BinaryIO], object]) -> Place:
        """Make a result that is one file, in the result's folder."""
        with ExitStack() as stack:
            local = folder.path
            if isinstance(folder, Url):  # Files are written by offset, which it does not offer.
                scratch = self.options.scratch if isinstance(self.options.scratch, Path) else None
                local = stack.enter_context(temporary_folder(scratch))
            assert isinstance(local, Path)
            with (local / "export").open("wb") as file:
                write(file)
                file.flush()
                os.fsync(file.fileno())
            if isinstance(folder, Url):
                (folder / "export").upload(local / "export")
        return folder.path / "export"

    def report(self, path: Place, plan: Plan, ran: bool) -> Report:
        runner, seconds = self.runner, time.perf_counter() - self.started
        tasks = runner.tasks_run, runner.tasks_resumed if ran else plan.tasks
        detected = (source.note for source in sources(self.expression))
        notes = tuple(filter(None, [plan._resources.note, *detected, *self.notes]))
        return Report(
            path if isinstance(path, Path) else str(path),
            plan,
            plan.device,
            seconds,
            round(runner.flops),
            *tasks,
            notes,
        )

    def _name(self, stage: Stage | PartStage) -> list[tuple[Source | PartStage, str, int]]:
        """Name each output after all that decides its content, so that no two plans' work mixes.

        For a matrix, tile and panel sizes are not among that: it can resume under another limit.
        """
        if isinstance(stage, PartStage):
            name = digest(self._describe(stage.window), stage.tiling, stage.signature)
            self.counts[name] = len(stage.tiling)
            return [(stage, name, 0)]
        operands = [self._describe(operand.window) for operand in stage.operands]
        layout = replace(stage.layout, chunks=(1, 1)) if stage.target.is_file else stage.layout
        made = len(self.counts), operands, layout
        found: list[tuple[Source | PartStage, str, int]] = []
        for output, inner in zip(stage.outputs, stage.tiling.inner, strict=True):
            name = self.names[output] = digest(made, inner, stage.tiling.triangle)
            self.counts[name] = prod(stage.layout.grid)
            found.append((output, name, bytes_written(stage) // len(stage.tiling.inner)))
        return found

    def _describe(self, window: Window) -> tuple[object, ...]:
        base = window.base
        return describe(window, {base: self.names[base] if base in self.names else base.identity()})

    def _begin(self, workspace: Workspace, record: Record) -> None:
        """Start or resume, and say why if earlier work is lost or this run's would be."""
        old = workspace.record
        if record.fingerprint is None:
            note = (
                "Starting afresh: a dask array, an in-memory Zarr array, a kernel function or a "
                "store that cannot be listed has no identity, so this job cannot resume. Save that "
                "operand first if it should."
            )
            self.notes.append(note)
            (_log.warning if old else Progress(bool(self.options.progress)).say)(note)
        elif old and not (workspace.holds(record) and self._reads_hold(workspace)):
            self._warn(
                "Starting again: the inputs or options changed since the unfinished run, or "
                "another release began it."
            )
            workspace.discard()
        elif old and old.scratch != record.scratch:
            self._warn(_REPLANNED)
        workspace.begin(record)

        def place(names: Sequence[str], result: str | None) -> list[LocalFolder | Url]:
            if workspace.declare(self.counts, result):
                self._warn(_REPLANNED)
            return [workspace.folder(name) for name in names]

        self._place = place

    def _reads_hold(self, workspace: Workspace) -> bool:
        assert workspace.record is not None
        reads = logged_reads(map(workspace.folder, workspace.record.chunks))
        return reads is not None and self.runner.reads_hold(reads)

    def _warn(self, note: str) -> None:
        self.notes.append(note)
        _log.warning(note)


def _fleeting(place: Place) -> LocalFolder | Url:
    return place if isinstance(place, Url) else LocalFolder(place, durable=False)


def _may_change_unseen(source: Source) -> bool:
    """Whether its identity rests on the times of local files."""
    is_local = any(isinstance(path, Path) for path in source.paths)
    return is_local and not (source.in_memory or source.is_hashed or checksummed(source))


def _hopeless(error: BaseException) -> bool:
    """Mending these changes the inputs or the options, so no tile would be reused."""
    refused_values = isinstance(error, RefusedError) and isinstance(error, ValueError)
    return refused_values or isinstance(error, DoesNotFitError | InputChangedError)


def _check_unchanged(identities: Mapping[Source, str | None]) -> None:
    for source, identity in identities.items():
        if source.identity() != identity:
            raise InputChangedError(
                f"{source.name} changed while the job was reading it, so the result was "
                "discarded. Run the job again once nothing is writing to it."
            )
