"""Run a plan's stages: skip the tiles that are finished, run the rest, and show progress."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from math import prod
from typing import Any, TypeVar

from tilerank.buffers import Array, copy_into
from tilerank.caching import cached_property
from tilerank.cluster.executor import Batch, Executor, Tick
from tilerank.cluster.local import LocalExecutor
from tilerank.cluster.peak import Peak, measuring
from tilerank.cluster.progress import Progress
from tilerank.cluster.selection import active_executor
from tilerank.pipelines.engine.outputs import Chunks, PartFiles
from tilerank.pipelines.engine.stage import Stage, Tile
from tilerank.pipelines.engine.tasks import TileTask, batch_of, name_of, tile_batch
from tilerank.pipelines.engine.tracking import Advance, Meter, TileMap, Tracker
from tilerank.sharing import share
from tilerank.storage.commit.checkpoints import describe_shares, drop_checkpoints, saved_shares
from tilerank.storage.commit.journal import recorded_chunks
from tilerank.storage.core.read_log import checking_memory, is_unchanged
from tilerank.storage.core.source import Source
from tilerank.storage.formats.reading import advising_open
from tilerank.storage.fs.folder import LocalFolder
from tilerank.storage.fs.paths import Place
from tilerank.storage.fs.remote.url import Url
from tilerank.storage.stores.native import Block, Receipt

Found = TypeVar("Found")
Receiver = Callable[[int, int, Array], None]
"""Takes a block of a result that is assembled in this process."""

_INSPECTED = 32
"""Chunks that one task reads back."""


@dataclass(frozen=True)
class Filling:
    """The receiver that fills an array."""

    whole: Array

    def __call__(self, top: int, left: int, block: Array) -> None:
        copy_into(self.whole[top : top + block.shape[0], left : left + block.shape[1]], block)


@dataclass
class Runner:
    progress: Progress
    remark: Callable[[str], None]
    """Takes what tasks have remarked on."""
    finished: dict[Source, Source] = field(default_factory=dict)
    """The stored matrix behind each output of a stage."""
    logged: dict[Source, int] = field(default_factory=dict)
    """The inputs whose reads a rerun will check, with their numbers in the log."""
    can_resume: bool = False
    tasks_run: int = 0
    tasks_resumed: int = 0
    flops: float = 0
    stop: Exception | None = None
    """Any thread may set this. It is raised at the job's next step."""
    dashboard: str | None = None
    tracker: Tracker = field(default_factory=Tracker)
    peak: Peak | None = None

    @cached_property
    def executor(self) -> Executor:
        executor = active_executor()
        self.dashboard = executor.dashboard
        return executor

    @contextmanager
    def running(self, output: str = "", is_measured: bool = False) -> Iterator[None]:
        """A job runs its stages within this context, which shows it on any dashboard."""
        self.tracker.output = output
        with (
            closing(self.executor),
            self.executor.showing(self.tracker.snapshot, bool(output)),
            measuring() if is_measured else nullcontext() as self.peak,
        ):
            yield
            if self.peak:
                self.peak.workers = self.executor.peak_memory()

    def check(self) -> None:
        if self.stop:
            raise self.stop

    def waiting(self, what: str) -> None:
        """Called often while nothing can run, and with nothing once something can."""
        self.check()
        if what and what != self.tracker.awaited:
            self.progress.say(f"{what[0].upper()}{what[1:]}.")
        self.tracker.awaited = what

    def recover(self, stage: Stage, output: Chunks | PartFiles) -> None:
        """Take up what an earlier run left, as far as it reads back right."""
        brief = self.progress.brief
        for part in range(len(output.journals)):
            journal = output.journals[part]
            recorded, places = recorded_chunks(journal.folder), [journal.folder.path]
            intact = self.inspect("recover", stage, journal.intact, recorded, places, brief)
            output.record(part, sorted(intact))

    def store(self, stage: Stage, output: Chunks | PartFiles) -> None:
        """Write the tiles that are not finished."""
        writers, folders = tuple(journal.write for journal in output.journals), output.folders
        paths = {path for source in stage.sources for path in source.paths}
        logged = {s: n for s, n in self.logged.items() if paths.intersection(s.paths)}
        tiles = [tile for tile in stage.tiling if not output.has(tile)]
        task = TileTask(stage.reading(self.finished), writers, folders, logged, self.can_resume)
        saved = _saved(folders, tiles) if self.can_resume else {}
        tiles.sort(key=lambda tile: tile not in saved)  # So that their scratch is freed first.
        self._run(task, tiles, lambda tile, receipt: output.record(tile.part, receipt), saved=saved)
        for folder in folders if self.can_resume else ():
            drop_checkpoints(folder)
        self.finished.update(zip(stage.outputs, output.sources(), strict=True))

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
        task = TileTask(stage.reading(self.finished))
        if isinstance(self._executor(stage), LocalExecutor):
            result = place.whole if isinstance(place, Filling) else None
            task = replace(task, writers=(write,) * len(stage.outputs), result=result)
        self._run(task, list(stage.tiling), receive)

    def summarise(self, stage: Stage) -> list[bytes]:
        """The summaries of the stage's parts, tile by tile. Nothing is written."""
        found: dict[Tile, bytes] = {}
        task = TileTask(stage.reading(self.finished))
        self._run(task, list(stage.tiling), found.__setitem__, self.progress.brief)
        return [found[tile] for tile in stage.tiling]

    def inspect(
        self,
        name: str,
        stage: Stage,
        function: Callable[[Receipt], list[Found]],
        chunks: Receipt,
        places: list[Place],
        progress: Progress | None = None,
    ) -> list[Found]:
        """What `function` finds in stored chunks of a stage. Workers read them, a few to a task."""
        groups = [chunks[start : start + _INSPECTED] for start in range(0, len(chunks), _INSPECTED)]
        size = stage.layout.chunk_bytes if stage.target.kind != "parts" else 1
        batch, found = batch_of(name, stage, partial(_inspect, function), groups, places), []
        weights = [float(len(group) * size) for group in groups]
        with self.tracker.step(Meter(name, sum(weights), 0, "B"), progress or self.progress) as bar:
            watcher = _Watcher(self, groups, weights, bar, lambda _, some: found.extend(some))
            self._watch(self._executor(stage), batch, watcher)
        return found

    def reads_hold(self, reads: Array) -> bool:
        """Whether the inputs still hold what an earlier run's tasks have read of them."""
        verdicts = [set(reads["source"].tolist()) <= set(self.logged.values())]
        for source, number in self.logged.items():
            own = reads[reads["source"] == number]
            groups = [own[start : start + _INSPECTED] for start in range(0, len(own), _INSPECTED)]
            check, memory = partial(is_unchanged, source), checking_memory(source)
            batch = Batch("check-tilerank", check, groups, 1, memory, paths=source.paths)
            meter, weights = Meter("check inputs", len(groups), 0, " tasks"), [1.0] * len(groups)
            with self.tracker.step(meter, self.progress.brief) as bar:
                watcher = _Watcher(self, groups, weights, bar, lambda _, v: verdicts.append(v))
                self._watch(self.executor, batch, watcher, source.sequential)
        return all(verdicts)

    def _executor(self, stage: Stage) -> Executor:
        return LocalExecutor() if stage.schedule.on_driver else self.executor

    def _run(
        self,
        task: TileTask,
        tiles: list[Tile],
        done: Callable[[Tile, Any], object],
        progress: Progress | None = None,
        saved: Mapping[Tile, float] | None = None,
    ) -> None:
        """`saved` has the share of each tile's work that a checkpoint holds."""
        progress, saved = progress or self.progress, saved or {}
        stage, skipped = task.stage, len(task.stage.tiling) - len(tiles)
        self.tasks_run += len(tiles)
        self.tasks_resumed += skipped
        if skipped or saved:
            begun = f", with {describe_shares(saved.values())}" if saved else ""
            finished = f"{skipped:,} of {len(stage.tiling):,} tiles are done"
            progress.say(f"Resuming {stage.name}: {finished}{begun}.")
        if not tiles:
            return
        size = stage.cost.read
        if not stage.extent:
            size = prod(stage.tiling.shape) * stage.target.dtype.itemsize
        total, unit = (stage.cost.flops, "FLOP") if stage.cost.flops else (size, "B")
        scale = total / sum(tile.work for tile in stage.tiling)
        weights = [tile.work * scale * (1 - saved.get(tile, 0)) for tile in tiles]
        self.flops += sum(weights) if stage.cost.flops else 0
        already = total - sum(weights) if skipped or saved else 0

        def receive(tile: Tile, outcome: tuple[Any, list[str]]) -> None:
            for remark in outcome[1]:
                self.remark(remark)
            done(tile, outcome[0])

        with self.tracker.step(Meter(stage.name, total, already, unit), progress) as bar:
            watcher = _Watcher(self, tiles, weights, bar, receive)
            self.tracker.tiles = TileMap(stage.tiling, tiles, watcher.left)
            batch = tile_batch(task, tiles)
            self._watch(self._executor(stage), batch, watcher, stage.schedule.in_order)

    def _watch(
        self, executor: Executor, batch: Batch, watcher: _Watcher, in_order: bool = False
    ) -> None:
        self.check()
        with advising_open():
            if in_order:
                for position, tile in enumerate(batch.items):
                    watcher.finished(position, batch.function(tile, lambda fraction: None))
            elif batch.items:
                executor.run(batch, watcher)


def _saved(folders: Sequence[LocalFolder | Url], tiles: list[Tile]) -> dict[Tile, float]:
    """The shares of these tiles that checkpoints hold. All other checkpoints are removed."""
    saved = {}
    for part, folder in enumerate(folders):
        shares = saved_shares(folder)
        own = {name_of(t): t for t in tiles if shares and t.part == part and name_of(t) in shares}
        drop_checkpoints(folder, but=own)
        saved.update({tile: shares[name] for name, tile in own.items()})
    return saved


def _inspect(
    function: Callable[[Receipt], list[Found]], chunks: Receipt, tick: Tick
) -> list[Found]:
    return function(chunks)


class _Watcher:
    """The `Observer` of one batch."""

    def __init__(
        self,
        runner: Runner,
        items: list[Any],
        weights: list[float],
        advance: Advance,
        done: Callable[[Any, Any], object],
    ) -> None:
        self.items, self.weights, self.advance, self.done = items, weights, advance, done
        self.check, self.waiting, self.left = runner.check, runner.waiting, [1.0] * len(items)

    def advanced(self, position: int, fraction: float) -> None:
        self.check()
        fraction = min(fraction, self.left[position])
        self.left[position] -= fraction
        self.advance(fraction * self.weights[position])

    def finished(self, position: int, result: Any) -> None:
        self.done(self.items[position], result)
        self.advanced(position, 1.0)
