"""What an executor runs: a stage's kernel on one tile, and the write."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from tilerank.buffers import Array
from tilerank.cluster.executor import Batch, Tick
from tilerank.pipelines.engine.dask_operand import DaskSource, block_window, sliced
from tilerank.pipelines.engine.stage import Stage, Tile
from tilerank.storage.commit.checkpoints import Checkpoint
from tilerank.storage.commit.parts import Part
from tilerank.storage.core.grid import as_slice
from tilerank.storage.core.read_log import LoggedSource, write_log
from tilerank.storage.core.source import Source
from tilerank.storage.formats.opening import checksummed
from tilerank.storage.fs.folder import LocalFolder
from tilerank.storage.fs.paths import Place
from tilerank.storage.fs.remote.url import Url
from tilerank.storage.fs.retry import is_transient_file_error, retried
from tilerank.storage.fs.stamp import Unchecked


@dataclass(frozen=True)
class TileTask:
    """Compute one tile, and hand it to the writer of its output. Without writers, return it."""

    stage: Stage
    writers: tuple[Callable[..., Any], ...] = ()
    folders: tuple[LocalFolder | Url, ...] = ()
    logged: Mapping[Source, int] = field(default_factory=dict)
    """The sources whose reads go into the log of the output's folder, with their numbers."""
    can_resume: bool = False
    result: Array | None = None
    """The array that the writer fills, if there is one."""

    def __call__(self, tile: Tile, tick: Tick, *blocks: Any) -> tuple[Any, list[str]]:
        """With what its sources have remarked on."""
        return self.stage.schedule.processor.run(partial(self._run, tile, tick, blocks))

    def _run(self, tile: Tile, tick: Tick, blocks: tuple[Any, ...]) -> tuple[Any, list[str]]:
        shape, declared = (len(tile.rows), len(tile.cols)), self.stage.operands[0].window.dtype
        given = [block_window(block, shape, declared) for block in blocks]
        if not self.writers:
            return self.stage.compute(tile, tick, *given), self._remarks()
        log: list[bytes] = []

        def flush() -> list[str]:
            tick(0)  # A job that has stopped writes no more.
            if entries := log[:]:  # Another thread may be reading ahead.
                write_log(self.folders[tile.part], entries)
                del log[: len(entries)]
            return self._remarks()

        kept = (
            Checkpoint(self.folders[tile.part], name_of(tile), flush) if self.can_resume else None
        )
        logged = {source: LoggedSource(source, n, log) for source, n in self.logged.items()}
        stage, place = self.stage.reading(logged), (as_slice(tile.rows), as_slice(tile.cols))
        out = None if self.result is None else self.result[place]
        with stage.computed(tile, tick, *given, checkpoint=kept, out=out) as values:
            flush()
            write = self.writers[tile.part]
            if isinstance(values, Part):
                receipt = write((tile.rows.start, tile.cols.start), values)
            else:
                receipt = write(*(values if isinstance(values, list) else [tile.blocks(values)]))
        if kept:
            kept.clear()
        return receipt, self._remarks() + (kept.remarks if kept else [])

    def _remarks(self) -> list[str]:
        return [remark for source in self.stage.sources for remark in tuple(source.remarks)]


def name_of(tile: Tile) -> str:
    """Among the checkpoints of its output."""
    return f"{tile.rows.start}-{tile.cols.start}-{len(tile.rows)}x{len(tile.cols)}-{tile.symmetry}"


def batch_of(
    name: str, stage: Stage, function: Callable[..., Any], items: list[Any], places: list[Place]
) -> Batch:
    """Tasks that each hold no more than one of the stage's."""
    tasks, patient = stage.schedule.tasks, partial(_patiently, function)
    return Batch(
        f"{name}-tilerank", patient, items, tasks, stage.cost.memory // tasks, paths=places
    )


def tile_batch(task: TileTask, tiles: list[Tile]) -> Batch:
    stage, window = task.stage, task.stage.operands[0].window
    stored = [s for s in stage.sources if not (s.in_memory or isinstance(s, DaskSource))]
    places = [*(f.path for f in task.folders), *(path for base in stored for path in base.paths)]
    batch = replace(
        batch_of(stage.name.split()[0], stage, task, tiles, places),
        gpu_memory=stage.schedule.processor.memory,
        unchecked=[Unchecked(path) for s in stored if not checksummed(s) for path in s.paths],
        bulky=not task.writers and stage.target.kind != "parts",
    )
    if not isinstance(window.base, DaskSource):
        return batch
    height, width = stage.tiling.tile
    blocks = sliced(window.base.array, window).rechunk((height, width)).to_delayed()
    needs = [blocks[tile.rows.start // height, tile.cols.start // width].key for tile in tiles]
    return replace(batch, needs=needs, graph=blocks[0, 0].__dask_graph__())


def _patiently(function: Callable[..., Any], item: Any, tick: Tick, *needs: Any) -> Any:
    def sleep(seconds: float) -> None:
        for _ in range(10):
            time.sleep(seconds / 10)
            tick(0)

    return retried(lambda: function(item, tick, *needs), is_transient_file_error, sleep)
