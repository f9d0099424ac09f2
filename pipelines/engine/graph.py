"""A plan as a `dask.array`: one block for each tile, with intermediates as graph dependencies."""

from __future__ import annotations

import uuid
from dataclasses import dataclass, replace
from typing import Any

import dask.array as da
import numpy as np

from tilerank.buffers import Array
from tilerank.cluster.executor import ignore_ticks
from tilerank.pipelines.engine.dask_operand import READERS, DaskSource, sliced
from tilerank.pipelines.engine.expression import Expression, Product
from tilerank.pipelines.engine.fitting import make_plan
from tilerank.pipelines.engine.job import JobContext
from tilerank.pipelines.engine.options import Options
from tilerank.pipelines.engine.stage import Stage, Target, Tile
from tilerank.storage.core.arrays import array_window
from tilerank.storage.core.grid import as_slice, cut
from tilerank.storage.core.source import Source
from tilerank.storage.fs.paths import Place


def as_dask_array(expression: Expression, options: Options) -> Any:
    if not expression.size:
        return da.empty(expression.shape, dtype=expression.dtype, chunks=-1)
    # The caller's scheduler runs a task on every core, and moves the blocks itself.
    work = JobContext(options, expression)
    workers, _ = work.resources(None, isinstance(expression.base, Product))
    work.check_labels()
    resources = replace(workers, task_per_core=True)
    plan = make_plan(expression, Target(expression.dtype, "memory"), resources, None)
    arrays: dict[Source, Any] = {}
    for stage in plan._stages:
        assert isinstance(stage, Stage)
        for part, output in enumerate(stage.outputs):
            arrays[output] = _blocks(stage, part, arrays)
    return arrays[output]


def _blocks(stage: Stage, part: int, arrays: dict[Source, Any]) -> Any:
    tiling, dtype = stage.tiling, stage.target.dtype
    if not len(tiling):
        return da.empty(tiling.shape, dtype=dtype, chunks=-1)
    needs = {}
    for position, operand in enumerate(stage.operands):
        base = operand.window.base
        array = base.array if isinstance(base, DaskSource) else arrays.get(base)
        if array is not None and operand.window.size:
            inner = as_slice(tiling.inner[part])
            array = sliced(array, operand.window)
            array = array[tuple(slice(None) if tiled else inner for tiled in operand.tiled)]
            sides = zip(tiling.tile, operand.tiled, strict=True)
            needs[position] = array.rechunk(tuple(side if tiled else -1 for side, tiled in sides))
    chunks = [cut(range(n), side) for n, side in zip(tiling.shape, tiling.tile, strict=True)]
    style = {
        "chunks": tuple(tuple(map(len, spans)) for spans in chunks),
        "dtype": dtype,
        "meta": np.empty((0, 0), dtype),
    }
    name = f"tilerank-{stage.name.split()[0]}-{uuid.uuid4().hex}"
    task = _Block(stage, part, tuple(needs), name)
    READERS[name] = task
    # `map_blocks` takes its grid from its arguments, and one operand spans only one axis of it.
    grid = [da.empty(tiling.shape, chunks=style["chunks"], dtype=bool)] if needs else []
    upper = da.map_blocks(task, *needs.values(), *grid, name=name, **style)
    if not tiling.triangle:
        return upper
    return da.map_blocks(_mirror, upper, upper.T, name=f"mirror-{name}", **style)


@dataclass(frozen=True)
class _Block:
    stage: Stage
    part: int
    positions: tuple[int, ...]
    """Of the operands whose windows arrive as arguments."""
    name: str

    @property
    def paths(self) -> list[Place]:
        return [path for operand in self.stage.operands for path in operand.window.base.paths]

    def __dask_tokenize__(self) -> str:
        return self.name  # Or Dask would hash every operand that is an array.

    def __call__(self, *blocks: Array, block_id: tuple[int, int] = (0, 0)) -> Array:
        tiling, (i, j) = self.stage.tiling, block_id
        rows, cols = (
            range(length)[index * side : (index + 1) * side]
            for length, side, index in zip(tiling.shape, tiling.tile, block_id, strict=True)
        )
        if tiling.triangle and i > j:  # Never looked at.
            return np.broadcast_to(np.zeros((), self.stage.target.dtype), (len(rows), len(cols)))
        tile = Tile(rows, cols, self.part, "diagonal" if tiling.triangle and i == j else "none")
        windows = dict(zip(self.positions, map(array_window, blocks), strict=False))
        given = map(windows.get, range(len(self.stage.operands)))
        return self.stage.compute(tile, ignore_ticks, *given)


def _mirror(upper: Array, lower: Array, block_id: tuple[int, int] = (0, 0)) -> Array:
    return upper if block_id[0] <= block_id[1] else lower
