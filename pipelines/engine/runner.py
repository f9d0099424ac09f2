"""Run a plan's stages: skip the tiles that are finished, run the rest, and show progress."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from math import prod
from typing import Any, TypeVar

import numpy as np

from tilerank.buffers import Array
from tilerank.caching import cached_property
from tilerank.cluster.executor import Batch, Executor, Tick
from tilerank.cluster.local import LocalExecutor
from tilerank.cluster.progress import Progress
from tilerank.cluster.selection import active_executor
from tilerank.pipelines.engine.stage import PartStage, Stage, Tile
from tilerank.pipelines.engine.tasks import PartTask, TileTask, batch_of, corner, tile_batch
from tilerank.sharing import share
from tilerank.storage.commit.journal import Journal, recorded_chunks
from tilerank.storage.commit.parts import PartJournal, Parts
from tilerank.storage.core.read_log import checking_memory, is_unchanged
from tilerank.storage.core.source import Source
from tilerank.storage.core.view import resolved
from tilerank.storage.formats.reading import advising_open
from tilerank.storage.fs.folder import Folder
from tilerank.storage.fs.paths import Place
from tilerank.storage.stores.manifest import Manifest
from tilerank.storage.stores.native import Block, NativeSource, Receipt

Found = TypeVar("Found")
Receiver = Callable[[int, int, Array], None]
"""Takes a block of a result that is assembled in this process."""

_INSPECTED = 32
"""Chunks that one task reads back."""


@dataclass
class Runner:
    progress: Progress
    folders: dict[Source | PartStage, Folder] = field(default_factory=dict)
    """Where each stored output of a stage goes."""
    finished: dict[Source, NativeSource] = field(default_factory=dict)
    logged: dict[Source, int] = field(default_factory=dict)
    """The inputs whose reads a rerun will check, with their numbers in the log."""
    tasks_run: int = 0
    tasks_resumed: int = 0
    flops: float = 0
    stop: Exception | None = None
    """Any thread may set this. It is raised at the job's next step."""
    dashboard: str | None = None
    doing: str = "planning"
    awaited: str = ""
    watcher: _Watcher | None = None

    @cached_property
    def executor(self) -> Executor:
        executor = active_executor()
        self.dashboard = executor.dashboard
        return executor

    def check(self) -> None:
        if self.stop:
            raise self.stop

    def waiting(self, what: str) -> None:
        """Called often while nothing can run, and with nothing once something can."""
        self.check()
        if what and what != self.awaited:
            self.progress.say(f"{what[0].upper()}{what[1:]}.")
        self.awaited = what

    def position(self) -> tuple[str, float | None, float | None]:
        """What the job is doing, how much of that is done, and the seconds left."""
        watcher = self.watcher
        if self.awaited or not watcher:
            return self.awaited or self.doing, None, None
        return self.doing, *watcher.position()

    def store(self, stage: Stage, member: Folder | None = None) -> Manifest:
        """Write the stage's outputs as chunks, keeping what an earlier run left."""
        layout = stage.layout
        journals = [Journal(self.folders[output], layout, member) for output in stage.outputs]
        checksums = np.zeros((len(journals), *layout.grid), np.uint64)
        present = np.zeros(checksums.shape, bool)

        def record(part: int, receipt: Receipt) -> None:
            for i, j, checksum in receipt:
                checksums[part, i, j], present[part, i, j] = checksum, True

        def is_finished(tile: Tile) -> bool:
            down, across = (
                slice(span[0] // size, span[-1] // size + 1)
                for span, size in zip((tile.rows, tile.cols), layout.chunks, strict=True)
            )
            mirror = tile.symmetry != "mirrored" or present[tile.part, across, down].all()
            return bool(mirror and present[tile.part, down, across].all())

        for part, journal in enumerate(journals):
            record(part, self._recover(stage, journal))
        tiles = [tile for tile in stage.tiling if not is_finished(tile)]
        writers, folders = zip(*((j.write, j.folder) for j in journals), strict=True)
        task = TileTask(stage.resolved(self.finished), writers, folders, self._logged(stage))
        self._run(task, tiles, lambda tile, receipt: record(tile.part, receipt))
        assert present.all()
        for output, journal, table in zip(stage.outputs, journals, checksums, strict=True):
            manifest = Manifest(layout, table)
            self.finished[output] = NativeSource(journal.chunks, manifest, published=False)
        return self.finished[stage.outputs[0]].manifest

    def assemble(self, stage: Stage, place: Receiver) -> None:
        """Bring the stage's tiles into this process: into an array, or a file."""

        def place_all(blocks: Iterable[Block]) -> None:
            for block in blocks:
                place(*block)

        def write(*streams: Iterable[Block]) -> None:
            share(place_all, streams, len(streams))

        def receive(tile: Tile, values: Array | None) -> None:
            place_all(() if values is None else tile.blocks(values))

        # Local tasks place their own tiles. Returned ones would all be held until the end.
        writers = (write,) if isinstance(self._executor(stage), LocalExecutor) else ()
        self._run(TileTask(stage.resolved(self.finished), writers), list(stage.tiling), receive)

    def keep(self, stage: PartStage) -> Parts:
        """Write the stage's parts, keeping what an earlier run left."""
        journal = PartJournal(self.folders[stage])
        found = {(i, j): checksum for i, j, checksum in self._recover(stage, journal)}
        tiles = [tile for tile in stage.tiling if corner(tile) not in found]
        task = self._part_task(stage, journal)
        self._run(task, tiles, lambda tile, checksum: found.update({corner(tile): checksum}))
        return Parts(journal, {place: found[place] for place in sorted(found)})

    def summarise(self, stage: PartStage) -> list[bytes]:
        """The summaries of the stage's parts, tile by tile. Nothing is written."""
        found: dict[Tile, bytes] = {}
        self._run(
            self._part_task(stage, None), list(stage.tiling), found.__setitem__, self.progress.brief
        )
        return [found[tile] for tile in stage.tiling]

    def inspect(
        self,
        name: str,
        stage: Stage | PartStage,
        function: Callable[[Receipt], list[Found]],
        chunks: Receipt,
        places: list[Place],
        progress: Progress | None = None,
    ) -> list[Found]:
        """What `function` finds in stored chunks of a stage. Workers read them, a few to a task."""
        groups = [chunks[start : start + _INSPECTED] for start in range(0, len(chunks), _INSPECTED)]
        size = stage.layout.chunk_bytes if isinstance(stage, Stage) else 1
        batch, found = batch_of(name, stage, partial(_inspect, function), groups, places), []
        weights = [float(len(group) * size) for group in groups]
        with (progress or self.progress).stage(name, sum(weights), 0, "B") as advance:
            watcher = _Watcher(
                self, groups, weights, 0, advance, lambda _, some: found.extend(some)
            )
            self._watch(name, self._executor(stage), batch, watcher)
        return found

    def reads_hold(self, reads: Array) -> bool:
        """Whether the inputs still hold what an earlier run's tasks have read of them."""
        verdicts = [set(reads["source"].tolist()) <= set(self.logged.values())]
        for source, number in self.logged.items():
            own = reads[reads["source"] == number]
            groups = [own[start : start + _INSPECTED] for start in range(0, len(own), _INSPECTED)]
            check, memory = partial(is_unchanged, source), checking_memory(source)
            batch = Batch("tilerank-check", check, groups, 1, memory, paths=source.paths)
            with self.progress.brief.stage("check inputs", len(groups), 0, " tasks") as advance:
                weights = [1.0] * len(groups)
                watcher = _Watcher(
                    self, groups, weights, 0, advance, lambda _, v: verdicts.append(v)
                )
                self._watch("check inputs", self.executor, batch, watcher, source.sequential)
        return all(verdicts)

    def _recover(self, stage: Stage | PartStage, journal: Journal | PartJournal) -> Receipt:
        recorded, places = recorded_chunks(journal.folder), [journal.folder.path]
        return sorted(
            self.inspect("recover", stage, journal.intact, recorded, places, self.progress.brief)
        )

    def _part_task(self, stage: PartStage, journal: PartJournal | None) -> PartTask:
        bound = replace(stage, window=resolved(stage.window, self.finished))
        return PartTask(bound, journal, self._logged(stage) if journal else {})

    def _logged(self, stage: Stage | PartStage) -> dict[Source, int]:
        """Those of the logged inputs whose files the stage reads."""
        windows = [o.window for o in stage.operands] if isinstance(stage, Stage) else [stage.window]
        paths = {path for window in windows for path in window.base.paths}
        return {source: n for source, n in self.logged.items() if paths.intersection(source.paths)}

    def _executor(self, stage: Stage | PartStage) -> Executor:
        return LocalExecutor() if stage.schedule.on_driver else self.executor

    def _run(
        self,
        task: TileTask | PartTask,
        tiles: list[Tile],
        done: Callable[[Tile, Any], object],
        progress: Progress | None = None,
    ) -> None:
        progress = progress or self.progress
        stage, skipped = task.stage, len(task.stage.tiling) - len(tiles)
        self.tasks_run += len(tiles)
        self.tasks_resumed += skipped
        if skipped:
            progress.say(
                f"Resuming {stage.name}: {skipped:,} of {len(stage.tiling):,} tiles are done."
            )
        if not tiles:
            return
        size = stage.cost.read
        if isinstance(stage, Stage):
            size = prod(stage.tiling.shape) * stage.target.dtype.itemsize
        total, unit = (stage.cost.flops, "FLOP") if stage.cost.flops else (size, "B")
        scale = total / sum(tile.work for tile in stage.tiling)
        weights = [tile.work * scale for tile in tiles]
        self.flops += sum(weights) if stage.cost.flops else 0
        already = total - sum(weights) if skipped else 0
        with progress.stage(stage.name, total, already, unit) as advance:
            watcher = _Watcher(self, tiles, weights, already, advance, done)
            in_order = stage.schedule.in_order
            self._watch(
                stage.name, self._executor(stage), tile_batch(task, tiles), watcher, in_order
            )

    def _watch(
        self,
        name: str,
        executor: Executor,
        batch: Batch,
        watcher: _Watcher,
        in_order: bool = False,
    ) -> None:
        self.check()
        self.doing, self.watcher = name, watcher
        with advising_open():
            if in_order:
                for position, tile in enumerate(batch.items):
                    watcher.finished(position, batch.function(tile, lambda fraction: None))
            elif batch.items:
                executor.run(batch, watcher)


def _inspect(
    function: Callable[[Receipt], list[Found]], chunks: Receipt, tick: Tick
) -> list[Found]:
    return function(chunks)


class _Watcher:
    def __init__(
        self,
        runner: Runner,
        items: list[Any],
        weights: list[float],
        already: float,
        advance: Callable[[float], None],
        done: Callable[[Any, Any], object],
    ) -> None:
        self.items, self.weights, self.advance, self.done = items, weights, advance, done
        self.check, self.waiting, self.already = runner.check, runner.waiting, already
        self.left, self.start = [1.0] * len(items), time.monotonic()

    def advanced(self, position: int, fraction: float) -> None:
        self.check()
        fraction = min(fraction, self.left[position])
        self.left[position] -= fraction
        self.advance(fraction * self.weights[position])

    def finished(self, position: int, result: Any) -> None:
        self.done(self.items[position], result)
        self.advanced(position, 1.0)

    def position(self) -> tuple[float, float | None]:
        ours, left = sum(self.weights), float(np.sum(np.multiply(self.left, self.weights)))
        if left >= ours:
            return self.already / (self.already + ours or 1), None
        seconds = (time.monotonic() - self.start) * left / (ours - left)
        return 1 - left / (self.already + ours), seconds
