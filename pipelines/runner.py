"""Run a plan's stages: skip the tiles that are finished, run the rest, and show progress."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

import numpy as np

from tilerank.buffers import Array
from tilerank.cluster.executor import Batch, Executor, Tick
from tilerank.cluster.local import LocalExecutor
from tilerank.cluster.progress import Progress
from tilerank.pipelines.dask_operand import DaskSource, block_window, sliced
from tilerank.pipelines.stage import PartStage, Stage, Tile
from tilerank.sharing import share
from tilerank.storage.folder import Folder
from tilerank.storage.journal import Journal
from tilerank.storage.manifest import Manifest
from tilerank.storage.native import Block, NativeSource, Receipt
from tilerank.storage.parts import PartJournal, Parts
from tilerank.storage.source import Source
from tilerank.storage.view import Window, resolved

Place = Callable[[int, int, Array], None]
"""Takes a block of a result that is assembled in this process."""


@dataclass(frozen=True)
class TileTask:
    """What Dask runs: compute one tile, and hand streams of its blocks to the part's writer.

    Without writers it returns the tile.
    """

    stage: Stage
    writers: tuple[Callable[..., Any], ...]
    folders: tuple[Folder, ...] = ()

    @property
    def paths(self) -> list[str]:
        return _paths([operand.window for operand in self.stage.operands], self.folders)

    def __call__(self, tile: Tile, tick: Tick, *blocks: Any) -> Any:
        shape, declared = (len(tile.rows), len(tile.cols)), self.stage.operands[0].window.dtype
        given = [block_window(block, shape, declared) for block in blocks]
        if not self.writers:
            return self.stage.compute(tile, tick, *given)
        with self.stage.computed(tile, tick, *given) as values:
            streams = values if isinstance(values, list) else [tile.blocks(values)]
            return self.writers[tile.part](*streams)


@dataclass(frozen=True)
class PartTask:
    """The same for a part. Without a journal, only its summary is wanted."""

    stage: PartStage
    journal: PartJournal | None

    @property
    def paths(self) -> list[str]:
        return _paths([self.stage.window], [self.journal.folder] if self.journal else [])

    def __call__(self, tile: Tile, tick: Tick) -> Any:
        schedule = self.stage.schedule
        with schedule.processor.task(schedule.threads) as device:
            part = self.stage.kernel(self.stage.window, tile, device, tick)
        return self.journal.write(_corner(tile), part) if self.journal else part.summary


def _paths(windows: Iterable[Window], folders: Iterable[Folder]) -> list[str]:
    """Where a task reads and writes."""
    places: list[object] = [*folders]
    for base in (window.base for window in windows):
        if isinstance(base, NativeSource):
            places.append(base.folder)
        elif not (base.in_memory or isinstance(base, DaskSource)):
            places += base.paths
    return list(map(str, places))


def _corner(tile: Tile) -> tuple[int, int]:
    return tile.rows.start, tile.cols.start


@dataclass
class Runner:
    executor: Executor
    progress: Progress
    folders: dict[Source | PartStage, Folder] = field(default_factory=dict)
    """Where each stored output of a stage goes."""
    finished: dict[Source, NativeSource] = field(default_factory=dict)
    tasks_run: int = 0
    tasks_resumed: int = 0
    flops: float = 0

    def store(self, stage: Stage, member: str = "") -> Manifest:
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
            record(part, journal.recover())
        tiles = [tile for tile in stage.tiling if not is_finished(tile)]
        writers, folders = zip(*((j.write, j.folder) for j in journals), strict=True)
        task = TileTask(self._bound(stage), writers, folders)
        self._run(task, tiles, lambda tile, receipt: record(tile.part, receipt))
        assert present.all()
        for output, journal, table in zip(stage.outputs, journals, checksums, strict=True):
            self.finished[output] = NativeSource(journal.chunks, Manifest(layout, table))
        return self.finished[stage.outputs[0]].manifest

    def assemble(self, stage: Stage, place: Place) -> None:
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
        self._run(TileTask(self._bound(stage), writers), list(stage.tiling), receive)

    def keep(self, stage: PartStage) -> Parts:
        """Write the stage's parts, keeping what an earlier run left."""
        journal = PartJournal(self.folders[stage])
        found = journal.recover()
        tiles = [tile for tile in stage.tiling if _corner(tile) not in found]
        task = self._part_task(stage, journal)
        self._run(task, tiles, lambda tile, checksum: found.update({_corner(tile): checksum}))
        return Parts(journal, {corner: found[corner] for corner in sorted(found)})

    def summarise(self, stage: PartStage) -> list[bytes]:
        """The summaries of the stage's parts, tile by tile. Nothing is written."""
        found: dict[Tile, bytes] = {}
        # Such stages come many in a row, so only the long ones show.
        progress = Progress(None if self.progress.show else self.progress.show)
        self._run(self._part_task(stage, None), list(stage.tiling), found.__setitem__, progress)
        return [found[tile] for tile in stage.tiling]

    def _part_task(self, stage: PartStage, journal: PartJournal | None) -> PartTask:
        bound = replace(stage, window=resolved(stage.window, self.finished))
        return PartTask(bound, journal)

    def _bound(self, stage: Stage) -> Stage:
        """The stage, reading stored matrices in place of pending ones."""
        operands = (replace(o, window=resolved(o.window, self.finished)) for o in stage.operands)
        return replace(stage, operands=tuple(operands))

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
            watcher = _Watcher(tiles, weights, advance, done)
            if isinstance(stage, Stage) and stage.target.is_file:
                for position, tile in enumerate(tiles):  # In the order of the file.
                    watcher.finished(position, task(tile, lambda fraction: None))
            else:
                self._executor(stage).run(_batch(task, tiles), watcher)


def _batch(task: TileTask | PartTask, tiles: list[Tile]) -> Batch:
    stage = task.stage
    name = f"tilerank-{stage.name.split()[0]}"
    batch = Batch(name, task, tiles, stage.schedule.tasks, paths=task.paths)
    if isinstance(stage, PartStage):
        return batch
    window, (height, width) = stage.operands[0].window, stage.tiling.tile
    if not isinstance(window.base, DaskSource):
        return batch
    blocks = sliced(window.base.array, window).rechunk((height, width)).to_delayed()
    needs = [blocks[tile.rows.start // height, tile.cols.start // width].key for tile in tiles]
    return replace(batch, needs=needs, graph=blocks[0, 0].__dask_graph__())


class _Watcher:
    def __init__(
        self,
        tiles: list[Tile],
        weights: list[float],
        advance: Callable[[float], None],
        done: Callable[[Tile, Any], object],
    ) -> None:
        self.tiles, self.weights, self.advance, self.done = tiles, weights, advance, done
        self.left = [1.0] * len(tiles)

    def advanced(self, position: int, fraction: float) -> None:
        fraction = min(fraction, self.left[position])
        self.left[position] -= fraction
        self.advance(fraction * self.weights[position])

    def finished(self, position: int, result: Any) -> None:
        self.advanced(position, 1.0)
        self.done(self.tiles[position], result)
