"""The one driver. A feature plans through it, runs its stages, and publishes what they made."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from math import prod
from pathlib import Path
from typing import BinaryIO, cast

import numpy as np

from tilerank.cluster.budget import Limits, Resources
from tilerank.cluster.local import LocalExecutor
from tilerank.cluster.progress import Progress
from tilerank.errors import InputChangedError
from tilerank.pipelines.engine.copying import Computed
from tilerank.pipelines.engine.expression import Expression, digest, paths, sources
from tilerank.pipelines.engine.fitting import Planned, plan_within_limit
from tilerank.pipelines.engine.label_check import comparing_memory, disagreements
from tilerank.pipelines.engine.operation import operations
from tilerank.pipelines.engine.options import Options
from tilerank.pipelines.engine.outputs import Chunks, PartFiles
from tilerank.pipelines.engine.plan import Plan, bytes_written
from tilerank.pipelines.engine.planner import Planner
from tilerank.pipelines.engine.report import Report
from tilerank.pipelines.engine.runner import Filling, Receiver, Runner
from tilerank.pipelines.engine.scratch import Scratch, empty_out
from tilerank.pipelines.engine.stage import Stage
from tilerank.pipelines.engine.tracking import Meter
from tilerank.storage.commit.journal import CHUNKS, recorded_chunks
from tilerank.storage.commit.parts import Part, Parts
from tilerank.storage.commit.workspace import Workspace, check_space, prepare_journal
from tilerank.storage.core.arrays import ArraySource
from tilerank.storage.core.node import Node, nodes
from tilerank.storage.core.source import Source
from tilerank.storage.core.view import Window
from tilerank.storage.fs.folder import LocalFolder
from tilerank.storage.fs.paths import Place
from tilerank.storage.fs.remote.url import Url
from tilerank.storage.fs.temporary import temporary_folder
from tilerank.storage.stores.manifest import Manifest
from tilerank.units import MiB, format_size

REPLANNED = "Starting again where the plan or scratch folder differs from the last run's."
REMARKS = "remarks"
_IN_MEMORY = 2 * MiB


class JobContext:
    """A job plans its stages all at once, or as the results of earlier ones decide them.

    Stages run within `temporary`, or within `resuming.commit`.
    """

    planner: Planner
    """With the stages so far, once `plan` has been called."""
    scratch: Scratch
    workspace: Workspace | None = None

    def __init__(self, options: Options, *inputs: Expression) -> None:
        self.options, self.inputs, self.started = options, inputs, time.perf_counter()
        self.runner = Runner(Progress(options.progress), self.remark)
        self.notes: list[str] = []
        self._folders: dict[Node, LocalFolder | Url] = {}
        self._taken = 0

    def resources(self, destination: Place | None, seconds: float) -> tuple[Resources, Resources]:
        """Of each worker, and of this process. A copy starts no GPU unless one was asked for.

        `seconds` are one core's nominal ones, for any arithmetic beyond that of the inputs.
        """
        places, steps = [destination, self.options.scratch], operations(*self.inputs)
        seconds += sum(each.heavy_seconds for each in steps if each.is_heavy)
        limits = replace(self.options.limits, seconds=seconds)
        if limits.device == "auto" and not seconds:
            limits = replace(limits, device="cpu")
        networked = any(isinstance(place, Url) for place in (*places, *paths(*self.inputs)))
        workers = self.runner.executor.resources(
            replace(limits, networked=networked), self.runner.waiting
        )
        self.runner.waiting("")
        workers = replace(workers, strassen=self.options.strassen)
        here = Limits(workers.limit, networked=networked)
        self.runner.tracker.limit = workers.limit
        self._here = LocalExecutor().resources(here) if workers.remote else workers
        return workers, self._here

    def plan(
        self,
        attempt: Callable[[Planner], Planned],
        destination: Place | None = None,
        seconds: float = 0,
        advice: str = "",
    ) -> Planned:
        """Reads nothing. If `attempt` finds no room, the job is refused with the limit it needs."""

        def tried(planner: Planner) -> Planned:
            self.planner = planner
            return attempt(planner)

        return plan_within_limit(tried, self.inputs, *self.resources(destination, seconds), advice)

    @contextmanager
    def temporary(self, is_measured: bool = False) -> Iterator[None]:
        """Within this context, stages write to a folder that is removed afterwards."""
        # Hashing an array could take longer than the job, and there is nothing to resume.
        identities = {s: s.identity() for s in sources(*self.inputs) if not s.in_memory}
        self.check_labels()
        with ExitStack() as stack:
            stack.enter_context(self.runner.running(is_measured=is_measured))
            root = cache(lambda: stack.enter_context(temporary_folder(self.options.scratch)))
            self.scratch = Scratch(lambda name, _: _fleeting(root() / name))
            yield
        check_unchanged(identities)

    def run(self, *wanted: Window, into: Mapping[Stage, Receiver] | None = None) -> None:
        """Run what the planner has added since last time, for the `wanted` windows.

        Those stay readable until they are released. A stage that stores nothing hands its blocks
        to its receiver `into`, in any order and from any thread.
        """
        self._run(nodes(wanted), into or {})

    def release(self, *windows: Window) -> None:
        """Delete the intermediates behind these windows."""
        self._delete(nodes(windows))

    def keep(self, stage: Stage) -> Parts:
        """Add a stage that makes parts, and run it."""
        self.planner.add(stage)
        output = self._run(stage.outputs, {})[stage]
        assert isinstance(output, PartFiles)
        return output.parts()

    @contextmanager
    def phase(self, name: str, total: float, unit: str) -> Iterator[Callable[[float], None]]:
        """Show one bar for all the stages that run in this context, and yield what advances it."""
        shown, self.runner.progress = self.runner.progress, Progress(False)
        tracker = self.runner.tracker
        outer, tracker.phase = tracker.phase, Meter(name, total, 0, unit)
        try:
            with tracker.metering(tracker.phase, Progress(self.options.progress)) as advance:
                yield advance
        finally:
            self.runner.progress, tracker.phase = shown, outer

    def is_kept(self, stage: Stage) -> bool:
        """Whether an earlier run left all the parts of this stage, so that it needs no inputs."""
        return all(map(self._recovered(self.scratch.next_folder(stage)).has, stage.tiling))

    def _recovered(self, folder: LocalFolder | Url) -> PartFiles:
        kept = PartFiles(folder)
        if folder in self.scratch.earlier:
            kept.record(0, kept.journals[0].intact(recorded_chunks(folder)))
        return kept

    def summarise(self, stage: Stage) -> list[bytes]:
        """Add and run a stage for the summaries of its parts, tile by tile. Nothing is kept."""
        self.run(*(operand.window for operand in stage.operands))
        self.planner.add(stage)
        self._taken += 1
        self._begin(stage)
        return self.runner.summarise(stage)

    def remember(self, question: object, answer: Callable[[], bytes]) -> bytes:
        """Durable state of the driver: a resumed job recalls the answer without calling for it."""
        kept = self._recovered(folder := self.scratch.claim(question))
        self.runner.tasks_resumed += len(kept.checksums)
        if not kept.checksums:
            state = Part(answer())
            prepare_journal(folder)
            kept.record(0, kept.journals[0].write((0, 0), state))
        return next(iter(kept.parts()))

    def publish(
        self, members: Mapping[str, Stage]
    ) -> tuple[LocalFolder | Url, dict[str, Manifest]]:
        """Run the plan's last stages into the folder that is to be published, and return that.

        Each becomes the array of its name there. An empty name stands for the folder itself.
        """
        names = {stage: name for name, stage in members.items()}
        made = self._run([stage.outputs[0] for stage in names], {}, names)
        folder = self._folders[self.planner.stages[-1].outputs[0]] / CHUNKS
        return folder, {n: cast(Chunks, made[s]).sources()[0].manifest for s, n in names.items()}

    def export(self, write: Callable[[BinaryIO], object], size: int = 0) -> Place:
        """Make a result that is one file, of at most `size` bytes as far as is known."""
        prepare_journal(folder := self.scratch.claim("export", is_result=True))
        check_space({folder.path: size})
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

    def _run(
        self,
        wanted: Sequence[Node],
        into: Mapping[Stage, Receiver],
        members: Mapping[Stage, str] | None = None,
    ) -> dict[Stage, Chunks | PartFiles]:
        stages, self._taken = self.planner.stages[self._taken :], len(self.planner.stages)
        self.planner.forget()
        is_last, into = bool(members or into), {**into, **self._kept_in_memory(stages)}
        outputs = self._placed([stage for stage in stages if stage not in into], members or {})
        if self.workspace and is_last:
            self.workspace.expect(sum(map(_chunks, self.planner.stages)))
            if self.scratch.sweep():
                self.warn(REPLANNED)

        # From the last stage back, so that what only fed finished stages is not made again.
        needed, steps = set(wanted), list[tuple[Stage, list[Node]]]()
        made = {output for stage in stages for output in stage.outputs}
        for stage in reversed(stages):
            is_needed, inputs = stage in into or not needed.isdisjoint(stage.outputs), stage.sources
            folders = [self._folders[output] for output in stage.outputs if stage in outputs]
            if not is_needed:
                self.runner.tasks_resumed += len(stage.tiling) * bool(self.scratch.earlier)
                self._delete(stage.outputs)
                continue
            if self.scratch.earlier.intersection(folders):
                self.runner.recover(stage, outputs[stage])
                inputs = [] if all(map(outputs[stage].has, stage.tiling)) else inputs
            steps.append((stage, [s for s in inputs if s in made and s not in needed]))
            needed.update(inputs)
        self._check_space(steps[::-1])
        for stage, last_used in reversed(steps):
            self._begin(stage)
            if stage in into:
                self.runner.assemble(stage, into[stage])
            else:
                for output in stage.outputs:
                    prepare_journal(self._folders[output])
                self.runner.store(stage, outputs[stage])
            self._delete(last_used)
        return outputs

    def _begin(self, stage: Stage) -> None:
        self.runner.tracker.stages, self.runner.tracker.stage = self.planner.stages, stage

    def _kept_in_memory(self, stages: Sequence[Stage]) -> dict[Stage, Receiver]:
        """Small computed intermediates, such as means, need no scratch if nothing can resume."""
        finished, receivers = self.runner.finished, dict[Stage, Receiver]()
        room = _IN_MEMORY - sum(
            s.array.nbytes for s in finished.values() if isinstance(s, ArraySource)
        )
        for stage in () if self.workspace else stages:
            is_matrix = stage.target.kind == "zarr" and len(stage.outputs) == 1
            is_computed = isinstance(stage.operands[0].window.base, Computed)
            if is_matrix and is_computed and (size := bytes_written(stage)) <= room // 2:
                values, room = np.empty(stage.tiling.shape, stage.target.dtype), room - size
                finished[stage.outputs[0]] = ArraySource(values, "an intermediate")
                receivers[stage] = Filling(values)
        return receivers

    def _placed(
        self, stages: Sequence[Stage], members: Mapping[Stage, str]
    ) -> dict[Stage, Chunks | PartFiles]:
        folders = {s: self.scratch.folders(s, s in members and s is stages[-1]) for s in stages}
        outputs: dict[Stage, Chunks | PartFiles] = {}
        for stage, own in folders.items():
            self._folders.update(zip(stage.outputs, own, strict=True))
            member = None
            if name := members.get(stage):
                (member := folders[stages[-1]][0] / CHUNKS / name).create()
            elif stage in members and isinstance(own[0], LocalFolder):
                # A copy is made in order to be read next. A product's cores have better to do.
                own = [replace(own[0], cached=not any(each.cost.flops for each in stages))]
            is_parts = stage.target.kind == "parts"
            outputs[stage] = PartFiles(own[0]) if is_parts else Chunks(stage, own, member)
        return outputs

    def _check_space(self, steps: Sequence[tuple[Stage, list[Node]]]) -> None:
        """For the step at which the outputs take the most."""
        live: dict[Node, int] = {}
        fullest = live
        for stage, last_used in steps:
            size = bytes_written(stage) // len(stage.outputs)
            live.update((output, size) for output in stage.outputs if output in self._folders)
            now, first = dict(live), stage.outputs[0]
            if self.runner.can_resume and first in now:
                now[first] += stage.cost.checkpoints
            fullest = max(fullest, now, key=lambda sizes: sum(sizes.values()))
            live = {output: size for output, size in live.items() if output not in last_used}
        check_space({self._folders[output].path: size for output, size in fullest.items()})

    def _delete(self, outputs: Sequence[Node]) -> None:
        for output in (each for each in outputs if isinstance(each, Source)):
            self.runner.finished.pop(output, None)
        empty_out(self._folders.pop(output) for output in outputs if output in self._folders)

    def report(self, path: Place | str, plan: Plan, ran: bool) -> Report:
        runner, seconds = self.runner, time.perf_counter() - self.started
        tasks = runner.tasks_run, runner.tasks_resumed if ran else plan.tasks
        detected = (source.note for source in sources(*self.inputs))
        notes = tuple(filter(None, [plan._resources.note, *detected, *self.notes]))
        where = path if isinstance(path, Path) else str(path)
        flops = round(runner.flops)
        return Report(where, plan, plan.device, seconds, flops, *tasks, notes, _peak=runner.peak)

    def check_labels(self) -> None:
        """Warn of operands whose labels disagree, if the memory limit allows to read those."""
        if (memory := comparing_memory(*self.inputs)) and memory > self._here.budget:
            self.warn(f"The operands' labels were not compared: that takes {format_size(memory)}.")
        elif memory:
            for warning in disagreements(*self.inputs):
                self.warn(warning)

    def remark(self, note: str) -> None:
        """Warn once of what a task has met, and keep it for a rerun, which will skip that task."""
        if note not in self.notes:
            self.warn(note)
            if self.workspace:
                (folder := self.workspace.folder(REMARKS, True)).create()
                folder.put([(digest(note), [note.encode()])])

    def warn(self, note: str) -> None:
        self.notes.append(note)
        logging.getLogger("tilerank").warning(note)


def _chunks(stage: Stage) -> int:
    is_parts = stage.target.kind == "parts"
    return len(stage.tiling) if is_parts else len(stage.outputs) * prod(stage.layout.grid)


def _fleeting(place: Place) -> LocalFolder | Url:
    return place if isinstance(place, Url) else LocalFolder(place, durable=False)


def check_unchanged(identities: Mapping[Source, str | None]) -> None:
    for source, identity in identities.items():
        if source.identity() != identity:
            raise InputChangedError(
                f"{source.name} changed while the job was reading it, so the result was "
                "discarded. Run the job again once nothing is writing to it."
            )
