"""Any matrix as a sparse one by rows: an external sort of its entries, by runs that are merged.

Each task sorts as many entries as its memory holds into a run. The merge happens as rows are read.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from tilerank.buffers import Array, DType
from tilerank.cluster.budget import Resources
from tilerank.errors import ShapeError
from tilerank.pipelines.engine import costs, rates
from tilerank.pipelines.engine.dask_operand import DaskSource, sliced
from tilerank.pipelines.engine.outputs import StoredParts
from tilerank.pipelines.engine.stage import (
    Cost,
    Operand,
    Schedule,
    Stage,
    Target,
    Task,
    Tile,
    Tiling,
)
from tilerank.storage.commit.parts import Part
from tilerank.storage.commit.records import Stored, part_of
from tilerank.storage.core.grid import as_slice, cut
from tilerank.storage.core.source import ReadProfile
from tilerank.storage.core.view import View, Window, cover, load
from tilerank.storage.sparse import band
from tilerank.storage.sparse.band import Band
from tilerank.storage.sparse.listed import Listed, Triplets
from tilerank.storage.sparse.source import SCIPY_BYTES, Sparse, band_memory, bands
from tilerank.units import MiB, ceil_div, format_shape

LARGEST = 2**62
"""Of rows times columns, since the key of an entry is its position in row-major order."""
STRETCH = 512
"""Entries of a run that are found by one key, and read together."""
_BATCHES = np.array([1, 2, 4, 8, 16])
"""That one task might sort."""


def plan_sort(window: Window, resources: Resources, on_driver: bool) -> tuple[Stage, Window]:
    """The stage that sorts a list of entries or a dense window, and the window that it makes."""
    if window.size >= LARGEST:
        raise ShapeError(
            f"A sparse matrix of {format_shape(window.shape)} is too large to be sorted. The limit "
            "is 2**62 positions: take a part of it."
        )
    base, record = window.base, _record(window.dtype)
    if isinstance(base, DaskSource):
        stage, entries = _plan_blocks(window, resources)
    else:
        if isinstance(base, Listed):
            batches, size = base.batches, base.batch_size
            seconds = batches * size * rates.SORT_SECONDS
        else:
            batches, size = len(_cells(window)), min(window.size, 4 * band.SIZE)
            seconds = costs.read_once(window)[1] + window.size * rates.ARITHMETIC_SECONDS
        tasks, entries = np.ceil(batches / _BATCHES), batches * size
        held = np.minimum(_BATCHES, batches) * size * (3 * record.itemsize + 12) + 2 * MiB
        held = held + base.profile.memory + 40 * size + costs.request_memory(resources)

        def priced(schedule: Schedule) -> costs.Price:
            rounds = np.ceil(tasks / (schedule.tasks * resources.workers))
            # Each run makes every later read of the result slower.
            time = rounds * seconds / np.maximum(1, tasks) + tasks * 4 * rates.PART_SECONDS
            shared = base.profile.library * resources.remote
            read = entries * record.itemsize
            return costs.Price(tasks, 0, held, time, read, 0, base.profile.retained, shared=shared)

        among = [Schedule(in_order=True)] if base.sequential else costs.single_threaded(resources)
        best = costs.choose(resources, among, priced)
        tiles = tuple(Tile(span, range(1)) for span in cut(range(batches), best.of(_BATCHES)))
        schedule = replace(best.schedule, on_driver=on_driver)
        notes = ["its entries are sorted by row, in runs that are merged as they are read"]
        stage = Stage.of_parts(
            "sort", _Sort(), window, tiles, window.shape, schedule, best.cost, "sort", notes
        )
    stage = replace(stage, takes_entries=isinstance(base, Listed))
    return stage, View.of(_Merged(View.of(stage.outputs[0]), window, entries, len(stage.tiling)))


def _plan_blocks(window: Window, resources: Resources) -> tuple[Stage, int]:
    """A run for each block of a dask array. Only running it would tell how many entries it has."""
    assert isinstance(window.base, DaskSource)
    height, width = (max(1, side) for side in sliced(window.base.array, window).chunksize)
    tiling, tasks = Tiling(window.shape, (height, width), (height, width)), resources.cores
    stage = Stage(
        "sort",
        _SortBlock(window.shape[1]),
        (Operand(window),),
        Target(window.dtype, "parts"),
        tiling,
        Schedule(tasks),
        Cost(tasks * 4 * MiB, 0, 0.0),
        None,
        ["runs the dask array's own graph, whose blocks are outside the memory limit"],
    )
    return stage, min(window.size, len(tiling) * band.SIZE)


def _record(dtype: DType) -> DType:
    return np.dtype([("key", "<i8"), ("value", dtype)])


def _cells(window: Window) -> list[tuple[slice, slice]]:
    return cover(window, 4 * band.SIZE)


def _triplets(window: Window, batches: range) -> Iterator[Triplets]:
    """At their positions in the window."""
    if not isinstance(base := window.base, Listed):
        for down, across in _cells(window)[as_slice(batches)]:
            i, j = np.nonzero(values := load(window[down, across]))
            yield i + (down.start or 0), j + (across.start or 0), values[i, j]
        return
    for i, j, values in map(base.batch, batches if window.size else ()):
        if (window.rows, window.cols) != View.of(base).spans:
            inside = band.within(i, window.rows) & band.within(j, window.cols)
            i = (i[inside] - window.rows.start) // window.rows.step
            j, values = (j[inside] - window.cols.start) // window.cols.step, values[inside]
        yield (j, i, values) if window.transposed else (i, j, values)


def _run(triplets: Iterator[Triplets], width: int, window: Window) -> Part:
    """Its summary has the key that begins each stretch, and the last one."""
    found = [(np.empty(0, np.int64), np.empty(0, window.dtype))]
    found += [(i * width + j, values) for i, j, values in triplets]
    keys, values = map(np.concatenate, zip(*found, strict=True))
    del found
    keys, values = band.summed(keys, values, window.base.name)
    records = np.empty(len(keys), _record(window.dtype))
    records["key"], records["value"] = keys, values
    return part_of(records, STRETCH, [*keys[::STRETCH].tolist(), *keys[-1:].tolist()])


@dataclass(frozen=True)
class _Sort:
    def __call__(self, task: Task) -> Part:
        (window,) = task.operands
        return _run(_triplets(window, task.tile.rows), window.shape[1], window)


@dataclass(frozen=True)
class _SortBlock:
    width: int

    def __call__(self, task: Task) -> Part:
        (block,), top, left = task.operands, task.tile.rows.start, task.tile.cols.start
        if isinstance(base := block.base, Sparse):
            stored = bands(block.T if block.transposed else block)
            sides = (((b.rows, b.indices.astype(np.int64)), b.data) for b in stored)
            found: Iterator[Triplets] = ((*block.orient(at), data) for at, data in sides)  # type: ignore[arg-type, misc]
        else:
            batches = base.batches if isinstance(base, Listed) else len(_cells(block))
            found = _triplets(block, range(batches))
        shifted = ((i + top, j + left, values.astype(block.dtype)) for i, j, values in found)
        return _run(shifted, self.width, block)


class _Merged(Sparse):
    def __init__(self, runs: Window, unsorted: Window, entries: int, number: int) -> None:
        self.children, self.name, self.key = (runs,), unsorted.base.name, object()
        self.shape, self.dtype = unsorted.shape, unsorted.dtype
        self.record = _record(self.dtype)
        # Each run may add a stretch to a band, and has two keys and a checksum for each.
        band_size = min(entries, band.SIZE + 2 * number * STRETCH)
        memory = band_size * (40 + 3 * self.record.itemsize) + 32 * ceil_div(entries, STRETCH)
        height = min(self.shape[0], number * STRETCH * self.shape[0] // max(1, entries))
        profile = ReadProfile((height or 1, 1), (1, 1), library=SCIPY_BYTES)
        self.describe(
            entries, rates.MERGE_SECONDS, memory + band_memory(self.shape[0], 24), profile
        )

    def identity(self) -> str:
        return f"merged {self.shape} {self.dtype}"

    def bands(self, rows: range, cols: range) -> Iterator[Band]:
        width = self.shape[1]
        low, high = rows[0] * width, (rows[-1] + 1) * width
        runs = [(run, keys) for run, keys in self._runs() if keys[0] < high and keys[-1] >= low]
        inside = [keys[slice(*keys.searchsorted([low + 1, high]))] for _, keys in runs]
        every = np.sort(np.concatenate([[low], *inside]))
        cuts = np.unique(every[:: max(1, band.SIZE // STRETCH)]).tolist()
        for start, stop in pairwise([*cuts, high]):
            found = [np.empty(0, self.record)]
            for run, keys in runs:
                if keys[0] < stop and keys[-1] >= start:
                    first, last = keys[:-1].searchsorted([start + 1, stop]).tolist()
                    records = run.read(max(0, first - 1) * STRETCH, min(len(run), last * STRETCH))
                    found.append(records[slice(*records["key"].searchsorted([start, stop]))])
            keys, values = (np.concatenate([f[name] for f in found]) for name in ("key", "value"))
            keys, values = band.summed(keys, values, self.name, "stable")
            for each in band.from_sorted(*np.divmod(keys, width), values):
                yield from band.cropped(each, rows, cols, width)

    def _runs(self) -> Iterator[tuple[Stored, Array]]:
        stored = self.children[0].base
        assert isinstance(stored, StoredParts)
        for corner, summary in stored.summaries.items():
            if len(run := Stored(stored.parts, corner, summary, self.record, STRETCH)):
                yield run, np.frombuffer(summary, "<i8")[1 + ceil_div(len(run), STRETCH) :]
