"""What an executor runs: a stage's kernel on one tile, and the write."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from tilerank.cluster.executor import Batch, Tick
from tilerank.pipelines.engine.dask_operand import DaskSource, block_window, sliced
from tilerank.pipelines.engine.stage import PartStage, Stage, Tile
from tilerank.storage.commit.parts import PartJournal
from tilerank.storage.core.read_log import LoggedSource, write_log
from tilerank.storage.core.source import Source
from tilerank.storage.core.view import Window, resolved
from tilerank.storage.formats.opening import checksummed
from tilerank.storage.fs.folder import Folder
from tilerank.storage.fs.paths import Place
from tilerank.storage.fs.retry import file_system_stumbled, retried
from tilerank.storage.fs.stamp import Unchecked


@dataclass(frozen=True)
class TileTask:
    """Compute one tile, and hand streams of its blocks to the part's writer.

    Without writers it returns the tile.
    """

    stage: Stage
    writers: tuple[Callable[..., Any], ...]
    folders: tuple[Folder, ...] = ()
    logged: Mapping[Source, int] = field(default_factory=dict)
    """The sources whose reads go into the log of the part's folder, with their numbers."""

    @property
    def windows(self) -> list[Window]:
        return [operand.window for operand in self.stage.operands]

    def __call__(self, tile: Tile, tick: Tick, *blocks: Any) -> Any:
        shape, declared = (len(tile.rows), len(tile.cols)), self.stage.operands[0].window.dtype
        given = [block_window(block, shape, declared) for block in blocks]
        if not self.writers:
            return self.stage.compute(tile, tick, *given)
        log, sources = _logging(self.logged)
        with self.stage.resolved(sources).computed(tile, tick, *given) as values:
            tick(0)  # A job that has stopped writes no more.
            if log:
                write_log(self.folders[tile.part], log)
            streams = values if isinstance(values, list) else [tile.blocks(values)]
            return self.writers[tile.part](*streams)


@dataclass(frozen=True)
class PartTask:
    """The same for a part. Without a journal, only its summary is wanted."""

    stage: PartStage
    journal: PartJournal | None
    logged: Mapping[Source, int] = field(default_factory=dict)

    @property
    def windows(self) -> list[Window]:
        return [self.stage.window]

    @property
    def folders(self) -> list[Folder]:
        return [self.journal.folder] if self.journal else []

    def __call__(self, tile: Tile, tick: Tick) -> Any:
        schedule, (log, sources) = self.stage.schedule, _logging(self.logged)
        with schedule.processor.task(schedule.threads) as device:
            part = self.stage.kernel(resolved(self.stage.window, sources), tile, device, tick)
        if not self.journal:
            return part.summary
        if log:
            write_log(self.journal.folder, log)
        return self.journal.write(corner(tile), part)


def _logging(numbers: Mapping[Source, int]) -> tuple[list[bytes], dict[Source, Source]]:
    log: list[bytes] = []
    return log, {source: LoggedSource(source, number, log) for source, number in numbers.items()}


def corner(tile: Tile) -> tuple[int, int]:
    return tile.rows.start, tile.cols.start


def batch_of(
    name: str,
    stage: Stage | PartStage,
    function: Callable[..., Any],
    items: list[Any],
    places: list[Place],
) -> Batch:
    """Tasks that each hold no more than one of the stage's."""
    tasks, patient = stage.schedule.tasks, partial(_patiently, function)
    return Batch(
        f"tilerank-{name}", patient, items, tasks, stage.cost.memory // tasks, paths=places
    )


def tile_batch(task: TileTask | PartTask, tiles: list[Tile]) -> Batch:
    stage = task.stage
    bases = [window.base for window in task.windows]
    stored = [base for base in bases if not (base.in_memory or isinstance(base, DaskSource))]
    places = [*(f.path for f in task.folders), *(path for base in stored for path in base.paths)]
    unchecked = [Unchecked(path) for base in stored if not checksummed(base) for path in base.paths]
    batch = batch_of(stage.name.split()[0], stage, task, tiles, places)
    batch = replace(batch, gpu_memory=stage.schedule.processor.memory, unchecked=unchecked)
    if not isinstance(task, TileTask):
        return batch
    batch, window = replace(batch, bulky=not task.writers), task.stage.operands[0].window
    if not isinstance(window.base, DaskSource):
        return batch
    height, width = task.stage.tiling.tile
    blocks = sliced(window.base.array, window).rechunk((height, width)).to_delayed()
    needs = [blocks[tile.rows.start // height, tile.cols.start // width].key for tile in tiles]
    return replace(batch, needs=needs, graph=blocks[0, 0].__dask_graph__())


def _patiently(function: Callable[..., Any], item: Any, tick: Tick, *needs: Any) -> Any:
    def sleep(seconds: float) -> None:
        for _ in range(10):
            time.sleep(seconds / 10)
            tick(0)

    return retried(lambda: function(item, tick, *needs), file_system_stumbled, sleep)
