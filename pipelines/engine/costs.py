"""The cost model that all planners share. It prices whole arrays of candidates at once.

Arithmetic is the same for all candidates, so the choice falls on few bytes read, large calls and
even loads. Each tiler states what its candidates need, and `choose` takes the cheapest that fits.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from tilerank.buffers import Array, Shape
from tilerank.cluster.budget import Resources
from tilerank.cluster.cpu import CPU
from tilerank.cluster.gpu.processor import THREADS, Gpu
from tilerank.pipelines.engine import rates
from tilerank.pipelines.engine.stage import Cost, Schedule, Target
from tilerank.storage.core.grid import CHUNK_BYTES, chunk_edge, preferred_chunks
from tilerank.storage.core.view import Window
from tilerank.storage.formats.text.write import longest_value
from tilerank.units import KiB, MiB, ceil_div, round_up

Numbers: TypeAlias = Any
"""A number, or an array with one for each candidate."""

_STRAGGLING = 0.02
"""The share of a task that idle cores wait for at the end, or that a kill loses."""
LONGEST_TASK = 90.0
"""The nominal seconds of a task's work that a kill may lose."""
_LONG_TASKS = 0.25
"""The most that a plan is handicapped for losing more."""
_SMALL_CHUNKS = 1.3
"""The handicap of a plan that leaves a stored result in smaller chunks than the preferred."""


class NoRoomError(Exception):
    """No candidate fits the budget. The planner turns this into a refusal with the remedy."""


@dataclass(frozen=True)
class Candidates:
    """Tile shapes, each with the chunk shape that it would write."""

    rows: Array
    cols: Array
    chunk_rows: Array
    chunk_cols: Array
    handicap: Array

    @staticmethod
    def of(
        shape: Shape, target: Target, smallest: int, square: bool = False, whole_rows: bool = False
    ) -> "Candidates":
        """`smallest` is the shortest side worth trying."""
        itemsize = target.dtype.itemsize
        chunks = target.chunks or preferred_chunks(shape, itemsize)
        bases = [chunk_edge(length, itemsize) for length in shape]
        edges = [
            _multiples(length, chunk) | (set() if target.chunks else _parts(chunk, base, smallest))
            for length, chunk, base in zip(shape, chunks, bases, strict=True)
        ]
        if target.in_whole_rows:
            edges[1] = {max(1, shape[1])}
        elif whole_rows:
            edges[1] = {max(edges[1])}
        pairs = [(r, c) for r in sorted(edges[0]) for c in sorted(edges[1]) if r == c or not square]
        rows, cols = np.array(pairs, np.int64).T[:, :, None, None]
        shrunk = (rows < bases[0]).astype(int) + (cols < bases[1])
        lasting = target.kind == "zarr" and not target.chunks and shape != chunks
        handicap = (_SMALL_CHUNKS if lasting else 1.0) ** shrunk
        return Candidates(
            rows, cols, np.minimum(rows, chunks[0]), np.minimum(cols, chunks[1]), handicap
        )

    def where(self, keep: Array) -> "Candidates":
        if not keep.any():
            raise NoRoomError
        fields = self.rows, self.cols, self.chunk_rows, self.chunk_cols, self.handicap
        return Candidates(*(field[keep.ravel()] for field in fields))

    def choice(self, index: int) -> tuple[Shape, Shape]:
        """The tile and the chunks of one candidate."""
        tile = self.rows.item(index), self.cols.item(index)
        return tile, (self.chunk_rows.item(index), self.chunk_cols.item(index))

    def grid(self, shape: Shape) -> tuple[Array, Array]:
        return np.ceil(shape[0] / self.rows), np.ceil(shape[1] / self.cols)

    def files(self, shape: Shape) -> Numbers:
        return np.ceil(shape[0] / self.chunk_rows) * np.ceil(shape[1] / self.chunk_cols)

    def write_seconds(self, shape: Shape, target: Target) -> Numbers:
        size = shape[0] * shape[1] * target.dtype.itemsize
        if target.kind == "zarr":
            return size * rates.WRITE_SECONDS + self.files(shape) * rates.FILE_SECONDS
        runs = shape[0] * (self.grid(shape)[1] - 1) if target.is_file else 0
        return size * rates.WRITE_SECONDS + runs * rates.SEEK_SECONDS

    def write_memory(self, target: Target, resources: Resources) -> Numbers:
        """What a task holds to deliver its tile, with an allowance for stacks and temporaries."""
        held: Numbers = 0
        if target.kind == "zarr":
            held = self.chunk_rows * self.chunk_cols * target.dtype.itemsize
            held = held * 4 + 8 * MiB if target.codec else held
        elif target.kind == "text":  # The finished file is scanned, to be returned as a matrix.
            held = self.cols * (7 * longest_value(target.dtype) + 120) + 24 * MiB
        elif target.kind == "parquet":  # A copy by columns, the labels, and Arrow's buffers.
            held = (
                self.rows * (self.cols * target.dtype.itemsize + 200)
                + 6 * KiB * self.cols
                + 32 * MiB
            )
        elif target.kind == "picture":
            held = self.cols * 32 + 4 * MiB
        elif resources.remote:  # One tile being sent, and one that waits for it.
            held = 2 * self.rows * self.cols * target.dtype.itemsize
        held = held + (target.epilogue.memory if target.epilogue else 0)
        return held + 2 * MiB + request_memory(resources)


def _multiples(length: int, chunk: int) -> set[int]:
    """Sides that divide an axis into tiles of nearly equal numbers of whole chunks."""
    chunks = max(1, ceil_div(length, chunk))
    sizes = {*range(1, 9), *(int(8 * 1.25**step) for step in range(1, 60))}
    counts = {*range(1, 9), *(ceil_div(chunks, size) for size in sizes)}
    return {ceil_div(chunks, tiles) * chunk for tiles in counts}


def _parts(chunk: int, base: int, smallest: int) -> set[int]:
    """Sides below the preferred chunk, for tight limits and for many workers."""
    sides = set()
    while (half := ceil_div(chunk, 2)) >= smallest and chunk > 1:
        chunk = round_up(half, base if half > base else 8 if half > 8 else 1)
        sides.add(chunk)
    return sides


def request_memory(resources: Resources) -> int:
    """What an object store's client holds for one request: a few copies of a chunk."""
    return 4 * CHUNK_BYTES * resources.networked


def bookkeeping(tasks: Numbers, files: Numbers, resources: Resources) -> Numbers:
    """Memory for Dask's graph and the receipts. Workers hold neither."""
    return 2 * MiB + (0 if resources.remote else 3 * KiB * tasks + 400 * files)


def duration(work: Numbers, longest: Numbers, read: Numbers, held: Numbers, rounds: Numbers) -> Any:
    """Seconds for a stage whose busiest core runs `rounds` tasks of `work` seconds on average."""
    per_task = rates.TASK_SECONDS + held * rates.ALLOCATE_SECONDS
    busy = np.maximum(rounds * work, longest) + np.ceil(rounds) * per_task
    return busy + _STRAGGLING * longest + read * rates.SHARED_STORAGE_SECONDS


def read_cost(
    window: Window, rows: tuple[Numbers, Numbers], cols: tuple[Numbers, Numbers]
) -> tuple[Numbers, Numbers]:
    """Bytes and seconds to read a window once, piece by piece.

    Each axis is cut into lengths of its pair's first number, and those by its second.
    """
    profile, spans = window.base.profile, window.spans
    grain, request = window.orient(profile.grain), window.orient(profile.request)
    touched = _cells(spans[0], grain[0], *rows) * _cells(spans[1], grain[1], *cols)
    size = touched * float(grain[0] * grain[1] * window.dtype.itemsize)
    requests = _cells(spans[0], request[0], *rows) * _cells(spans[1], request[1], *cols)
    copied = np.minimum(*(rows if window.transposed else cols)) != profile.grain[1]
    seconds = size * (profile.byte_seconds + copied * profile.copy_seconds)
    seconds = seconds + window.size * window.dtype.itemsize * profile.compute_seconds
    return size * profile.amplification, seconds + requests * profile.request_seconds


def read_once(window: Window) -> tuple[float, float]:
    """The least bytes and seconds in which a window can be read."""
    profile, size = window.base.profile, window.size * window.dtype.itemsize
    return size * profile.amplification, size * (profile.byte_seconds + profile.compute_seconds)


def _cells(span: range, cell: int, outer: Numbers, inner: Numbers) -> Numbers:
    """Cells touched along one axis. A cut that falls inside a cell has it read twice."""
    length, step = len(span), abs(span.step)
    if not length or step >= cell:
        return float(length)
    once = abs(span[-1] // cell - span[0] // cell) + 1.0
    outer_cuts = -(-length // outer) - 1
    inner_cuts = (
        length // outer * -(-outer // inner) - (-(length % outer) // inner) - 1 - outer_cuts
    )
    if span.step < 0 or span.start % cell:
        return once + outer_cuts + inner_cuts
    outer_hits = outer_cuts // (cell // np.gcd(outer * step, cell))
    inner_hits = inner_cuts // (cell // np.gcd(inner * step, cell)) * (outer_hits == outer_cuts)
    return once + outer_cuts - outer_hits + inner_cuts - inner_hits


def single_threaded(resources: Resources) -> list[Schedule]:
    """The numbers of single-threaded tasks that a worker might run at once, the largest first."""
    halvings = range(1 if resources.task_per_core else resources.cores.bit_length())
    return [Schedule(resources.cores >> halving) for halving in halvings]


def schedules(resources: Resources) -> list[Schedule]:
    """A task for each core, or one task on all of them.

    Nothing between would do: OpenBLAS runs one multi-threaded call at a time.
    """
    is_free = not resources.task_per_core and resources.cores > 1
    return single_threaded(resources) + [Schedule(1, resources.cores)] * is_free


@dataclass(frozen=True)
class Price:
    """What each candidate needs under one schedule."""

    tasks: Numbers
    files: Numbers
    held: Numbers
    """By each task, as are `on_card` and `retained`."""
    seconds: Numbers = 0.0
    read: Numbers = 0
    on_card: Numbers = 0
    retained: Numbers = 0
    flops: Numbers = 0
    shared: Numbers = 0
    """What a worker holds once, however many tasks it runs."""
    at_risk: Numbers = 0.0
    """The most seconds of a task's work that a kill would lose."""


@dataclass(frozen=True)
class Choice:
    schedule: Schedule
    cost: Cost
    on_card: int
    index: tuple[int, ...]
    shape: tuple[int, ...]

    def of(self, values: Numbers) -> int:
        """The chosen candidate's value."""
        return int(np.broadcast_to(values, self.shape)[self.index])

    def placed(self, resources: Resources, *settings: Any) -> Schedule:
        """Single-threaded tasks on the worker's GPU, if it has one. The settings go to `Gpu`."""
        gpu = resources.gpu
        tasks = min(self.schedule.tasks, THREADS) if gpu else self.schedule.tasks
        share = Gpu(self.on_card, gpu.limit, tasks, *settings) if gpu else CPU
        return Schedule(tasks, processor=share)


def choose(
    resources: Resources, among: Iterable[Schedule], priced: Callable[[Schedule], Price]
) -> Choice:
    """The cheapest schedule and candidate that fit a worker, or the first of equals."""
    found, card = [], resources.gpu.limit if resources.gpu else np.inf
    for each in among:
        price = priced(each)
        at_once = np.clip(price.tasks, 1, each.tasks).astype(float)
        memory = at_once * price.held + bookkeeping(price.tasks, price.files, resources)
        memory = memory + price.shared
        fits = (memory <= resources.budget) & (at_once * price.on_card <= card)
        excess = 1 - LONGEST_TASK / np.maximum(price.at_risk, LONGEST_TASK)
        seconds = np.where(fits, price.seconds * (1 + _LONG_TASKS * excess), np.inf)
        best = tuple(map(int, np.unravel_index(np.argmin(seconds), seconds.shape)))
        if np.isfinite(seconds[best]):
            values = at_once, memory, price.read, price.flops, price.retained, price.on_card
            chosen = (int(np.broadcast_to(v, seconds.shape)[best]) for v in values)
            tasks, size, read, flops, retained, on_card = chosen
            cost = Cost(size, read, float(seconds[best]), flops, tasks * retained)
            found.append(Choice(replace(each, tasks=tasks), cost, on_card, best, seconds.shape))
    if not found:
        raise NoRoomError
    return min(found, key=lambda choice: choice.cost.seconds)
