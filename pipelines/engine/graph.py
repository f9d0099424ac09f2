"""A plan as a `dask.array`: one block for each tile, with intermediates as graph dependencies."""

from __future__ import annotations

import uuid
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef

from tilerank.buffers import Array, Shape
from tilerank.cluster.executor import ignore_ticks
from tilerank.pipelines.engine.dask_operand import READERS, DaskSource, block_window
from tilerank.pipelines.engine.expression import Expression
from tilerank.pipelines.engine.job import JobContext
from tilerank.pipelines.engine.options import Options
from tilerank.pipelines.engine.results import make_plan
from tilerank.pipelines.engine.stage import Stage, Target, Tile
from tilerank.storage.core.chunked import ChunkedSource
from tilerank.storage.core.grid import as_slice, cut, overlaps
from tilerank.storage.core.node import postorder
from tilerank.storage.core.source import ReadProfile, Source
from tilerank.storage.core.view import read_into
from tilerank.storage.fs.paths import Place

Need = tuple[int, int, int]
"""Which of a stage's sources, and the position of a block of it."""


def as_dask_array(expression: Expression, options: Options) -> Any:
    if not expression.size:
        return da.empty(expression.shape, dtype=expression.dtype, chunks=-1)
    # The caller's scheduler runs a task on every core, and moves the blocks itself.
    job = JobContext(options, expression)
    resources = replace(job.resources(None, 0)[0], task_per_core=True)
    job.check_labels()
    arrays: dict[Source, Any] = {}
    for stage in make_plan(expression, Target(expression.dtype, "memory"), resources, None)._stages:
        if isinstance(first := stage.operands[0].window.base, DaskSource):
            arrays[first] = first.array.rechunk(first.array.chunksize)
        for part, output in enumerate(stage.outputs):
            arrays[output] = _blocks(stage, part, arrays)
    return arrays[output]


def _blocks(stage: Stage, part: int, arrays: Mapping[Source, Any]) -> Any:
    tiling, dtype = stage.tiling, stage.target.dtype
    if not len(tiling):
        return da.empty(tiling.shape, dtype=dtype, chunks=-1)
    spans = [cut(range(n), side) for n, side in zip(tiling.shape, tiling.tile, strict=True)]
    chunks, meta = tuple(tuple(map(len, each)) for each in spans), np.empty((0, 0), dtype)
    name = f"{stage.name.split()[0]}-tilerank-{uuid.uuid4().hex}"
    given = {source: arrays[source] for source in stage.sources if source in arrays}
    sizes = tuple((source.for_tasks(), array.chunksize) for source, array in given.items())
    task = READERS[name] = _BlockTask(stage, part, sizes, name)
    style = {"chunks": chunks, "dtype": dtype, "meta": meta}
    if given:
        names, layer = [array.name for array in given.values()], dict[Any, Task]()
        for position in np.ndindex(*map(len, spans)):
            needs = task.needs(position)
            blocks = (TaskRef((names[number], i, j)) for number, i, j in needs)
            layer[name, *position] = Task((name, *position), task.of, position, needs, *blocks)
        graph = HighLevelGraph.from_collections(name, layer, list(given.values()))
        upper = da.Array(graph, name, **style)
    else:
        upper = da.map_blocks(task, name=name, **style)
    if not tiling.triangle:
        return upper
    return da.map_blocks(_mirror, upper, upper.T, name=f"mirror-{name}", **style)


@dataclass(frozen=True)
class _BlockTask:
    stage: Stage
    part: int
    given: tuple[tuple[Source, Shape], ...]
    """The sources whose blocks arrive as arguments, with the shapes of those."""
    name: str

    @property
    def paths(self) -> list[Place]:
        return [path for source in self.stage.sources for path in source.paths]

    def __dask_tokenize__(self) -> str:
        return self.name  # Or Dask would hash every operand that is an array.

    def __call__(self, block_id: tuple[int, int] = (0, 0)) -> Array:
        return self.of(block_id, [])

    def needs(self, position: tuple[int, ...]) -> list[Need]:
        tile, tiling, found = self._tile(position), self.stage.tiling, set[Need]()
        if tiling.triangle and position[0] > position[1]:
            return []
        windows: list[Expression] = [
            operand.for_tile(tile, tiling.inner[self.part]) for operand in self.stage.operands
        ]
        numbers = {source.key: number for number, (source, _) in enumerate(self.given)}
        for view in postorder(windows, lambda v: v.base.needs(as_slice(v.rows), as_slice(v.cols))):
            if (number := numbers.get(view.base.key)) is not None:
                down, across = (
                    [index for index, *_ in overlaps(span if span.step > 0 else span[::-1], side)]
                    for span, side in zip(
                        (view.rows, view.cols), self.given[number][1], strict=True
                    )
                )
                found.update(product([number], down, across))
        return sorted(found)

    def of(self, position: tuple[int, ...], needs: list[Need], *blocks: Any) -> Array:
        tile, stage = self._tile(position), self.stage
        if stage.triangle and position[0] > position[1]:  # Never looked at.
            return np.broadcast_to(
                np.zeros((), stage.target.dtype), (len(tile.rows), len(tile.cols))
            )
        sources = [_GivenBlocks(*each) for each in self.given]
        for (number, i, j), block in zip(needs, blocks, strict=True):
            sources[number].blocks[i, j] = block
        others = {source: ours for (source, _), ours in zip(self.given, sources, strict=True)}
        compute = partial(stage.reading(others).compute, tile, ignore_ticks)
        values: Array = stage.schedule.processor.run(compute)
        return values

    def _tile(self, position: tuple[int, ...]) -> Tile:
        tiling = self.stage.tiling
        rows, cols = (
            range(length)[index * side : (index + 1) * side]
            for length, side, index in zip(tiling.shape, tiling.tile, position, strict=True)
        )
        return Tile(
            rows, cols, self.part, "diagonal" if tiling.triangle and rows == cols else "none"
        )


class _GivenBlocks(ChunkedSource):
    """The blocks of a dask array that one task has been given."""

    def __init__(self, like: Source, chunks: Shape) -> None:
        self.shape, self.dtype, self.name, self.key = like.shape, like.dtype, like.name, like.key
        self.chunks, self.profile = chunks, ReadProfile((1, 1), chunks)
        self.blocks: dict[tuple[int, int], Any] = {}

    def fill(self, i: int, j: int, rows: range, cols: range, out: Array, workspace: Array) -> None:
        (height, width), (m, n) = self.chunks, self.shape
        shape = min(height, m - i * height), min(width, n - j * width)
        window = block_window(self.blocks[i, j], shape, self.dtype)
        read_into(window[as_slice(rows), as_slice(cols)], out, workspace)

    def identity(self) -> None:
        return None


def _mirror(upper: Array, lower: Array, block_id: tuple[int, int] = (0, 0)) -> Array:
    return upper if block_id[0] <= block_id[1] else lower
