"""Lazy reductions, which share a pass over a matrix where they can.

Each task of a pass leaves one record, with the state of every reduction over its part of the
matrix. The records are an ordinary intermediate, and a result merges them as it is read.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import islice, product
from math import prod

import numpy as np

from tilerank.buffers import Array, DType, Shape, allocate
from tilerank.cluster.budget import Resources
from tilerank.cluster.device import Device, Resident
from tilerank.pipelines.algebra.elementwise import Region, lies_transposed
from tilerank.pipelines.algebra.fused import Fused
from tilerank.pipelines.algebra.reducers import FirstExtreme, Reducer, State
from tilerank.pipelines.algebra.sparse_states import States, grouped
from tilerank.pipelines.algebra.steps import on_host
from tilerank.pipelines.engine import costs, rates
from tilerank.pipelines.engine.copying import Computed, gpu_bytes, placed_on_gpu
from tilerank.pipelines.engine.expression import Expression
from tilerank.pipelines.engine.operation import Operation, names
from tilerank.pipelines.engine.planner import Planner
from tilerank.pipelines.engine.stage import Operand, Schedule, Stage, Target, Task, Tiling
from tilerank.storage.core.grid import as_slice, grid_shape, overlaps
from tilerank.storage.core.node import Node, View
from tilerank.storage.core.source import ReadProfile
from tilerank.storage.core.view import Window, read
from tilerank.storage.sparse.source import (
    SCIPY_BYTES,
    band_memory,
    bands,
    likely_entries,
    most_entries,
    sparse,
)
from tilerank.units import KiB, MiB, count, round_up

SHORTEST_TASK = 0.02
_LONGEST_TASK = 20.0
"""The bounds on the duration of a task, in nominal seconds."""
_LONGEST_STATE = 2**16
_WIDEST_SPARSE = 2**17
_MOST_SHARING = 16


class Reduction(Operation):
    """A lazy column with one value for each column of its operand, or one for the whole operand."""

    name = "a lazy reduction"

    def __init__(self, reducer: Reducer, operand: Expression, axis: int | None) -> None:
        with np.errstate(all="ignore"):
            state = reducer.of(np.ones((1, 1), operand.dtype), 0, lambda found: found)
            dtype = reducer.result(state).dtype
        shape = 1 if axis is None else operand.shape[1], 1
        super().__init__(shape, dtype, [operand], reducer, axis)
        self.named = None if axis is None else names(operand, 1), None
        dtypes, self.operand = tuple(each.dtype for each in state), operand
        self.is_by_entries = operand.base.is_sparse and operand.size > 1
        # A task holds a state for every column of a sparse matrix, so a wide one is transposed.
        is_wide = self.is_by_entries and axis == 0 and operand.shape[1] > _WIDEST_SPARSE
        is_flipped = lies_transposed(operand) or is_wide
        if self.is_by_entries and axis is None and isinstance(reducer, FirstExtreme):
            is_flipped = False  # Its zeros must be met in row-major order.
        self.how = _How(reducer, axis, is_flipped, dtypes, dtype, operand.shape[1])

    def framed(self, span: range) -> Expression:
        """Return the part of the operand that this span of the result needs, transposed if that is
        faster to read."""
        operand = self.operand if self.how.axis is None else self.operand[:, as_slice(span)]
        return operand.T if self.how.is_flipped else operand

    def serves(self, other: Reduction) -> bool:
        is_alike = (self.operand, self.how.axis) == (other.operand, other.how.axis)
        return is_alike and self.how.reducer.serves(other.how.reducer)

    def read(self, view: Expression, planner: Planner) -> Window:
        whole: Expression = View.of(self)
        if whole not in planner.known and view != whole and view.size:
            alike = [each for each in _sharing(self, planner) if each.how.kept == self.how.kept]
            return _add_pass(alike, view.rows, planner)
        found = planner.known.get(whole) or _add_pass(_sharing(self, planner), None, planner)
        return view.over(found.base)


def _sharing(reduction: Reduction, planner: Planner) -> list[Reduction]:
    """Return this reduction and the unplanned ones that can share its pass, because they read the
    same shape and do not depend on each other."""
    if (key := (Reduction, len(planner.parents))) not in planner.known:
        levels: dict[Node, int] = {}
        groups, planner.known[key] = defaultdict[object, list[Reduction]](list), {}
        for node in planner.parents:  # Each comes after its children.
            levels[node] = max((levels.get(child.base, 0) for child in node.children), default=0)
            if isinstance(node, Reduction):
                levels[node] += 1
                frame = node.framed(range(node.shape[0]))
                group = groups[levels[node], frame if node.is_by_entries else frame.shape]
                planner.known[key][node] = group
                group.append(node)
    group = planner.known[key][reduction]
    others = (each for each in group if each != reduction and View.of(each) not in planner.known)
    return [reduction, *islice(others, _MOST_SHARING - 1)]


def _add_pass(reductions: Sequence[Reduction], span: range | None, planner: Planner) -> Window:
    """Plan one pass for the reductions.

    Return the first result, and leave the others with the planner.
    """
    spans = {each: span or range(each.shape[0]) for each in reductions}
    # A mean is had for nothing from the state of a variance.
    carriers = {each: next((r for r in reductions if r.serves(each)), each) for each in reductions}
    carried = list(dict.fromkeys(carriers.values()))
    frames, hows = [each.framed(spans[each]) for each in carried], tuple(r.how for r in carried)
    if carried[0].is_by_entries and planner.driver:
        kernel, stage = _plan_entries(
            planner.by_rows(planner.read(frames[0])), hows, planner.free()
        )
    else:
        source = Region(frames, planner, reductions).fused()
        kernel = _Pass.over(source, hows, planner.free())
        stage = _plan(source, kernel, planner.free())
    records = planner.add(stage)
    for each, rows in spans.items():
        merged = _Merged(records, kernel, carried.index(carriers[each]), each.how, len(rows))
        planner.known[View(each, rows, range(1))] = View.of(merged)
    first: Window = planner.known[View(reductions[0], spans[reductions[0]], range(1))]
    return first


@dataclass(frozen=True)
class _How:
    reducer: Reducer
    axis: int | None
    is_flipped: bool
    """Whether the pass reads the operand's transpose."""
    dtypes: tuple[DType, ...]
    """The dtype of each array of the state."""
    dtype: DType
    width: int
    """The number of columns of the operand."""

    @property
    def kept(self) -> int | None:
        """The axis of the pass along which the result lies."""
        return None if self.axis is None else 1 - self.is_flipped


@dataclass(frozen=True)
class _Pass:
    hows: tuple[_How, ...]
    cell: Shape
    """The part of the matrix that one task reduces."""

    @staticmethod
    def over(source: Fused, hows: tuple[_How, ...], resources: Resources) -> _Pass:
        """Choose the cell that each task reduces.

        Tasks hold no tile, so its size only balances the load and bounds the work that an
        interruption loses.
        """
        seconds, kept, cell = (
            _pass_cost(source, hows)[1],
            {how.kept for how in hows},
            [*source.block],
        )
        wanted = seconds / (8 * resources.cores * resources.workers)
        most = np.clip(wanted, SHORTEST_TASK, _LONGEST_TASK) / seconds * prod(source.shape)
        if prod(cell) > 2 * most:  # Its entries are so costly that a block is too much.
            cell[0] = round_up(max(1, int(most / cell[1])), source.cell[0])
        for axis in sorted((0, 1), key=lambda axis: (axis in kept, -axis)):
            while 2 * prod(cell) <= most and not (axis in kept and 2 * cell[axis] > _LONGEST_STATE):
                if cell[axis] == (longer := min(source.shape[axis], 2 * cell[axis])):
                    break
                cell[axis] = longer
        return _Pass(hows, (cell[0], cell[1]))

    @property
    def record(self) -> DType:
        fields = [
            (f"{number}.{k}", dtype, (1 if how.kept is None else self.cell[how.kept],))
            for number, how in enumerate(self.hows)
            for k, dtype in enumerate(how.dtypes)
        ]
        return np.dtype(fields, align=True)

    def state(self, record: Array, number: int) -> list[Array]:
        return [record[f"{number}.{k}"][0] for k in range(len(self.hows[number].dtypes))]

    def __call__(self, task: Task) -> Array:
        (window,), record = task.operands, np.zeros(1, self.record)
        source, states = window.base, [self.state(record, k) for k in range(len(self.hows))]
        assert isinstance(source, Fused)
        workspace = allocate(source.profile.workspace)
        for top, left, strips in source.strips(window.rows, window.cols, workspace, task.device):
            corner = window.rows.start + top, window.cols.start + left
            with _noting_overflow(source.remarks):
                for how, state, values in zip(self.hows, states, strips, strict=True):
                    _add(how, state, values, (top, left), corner, task.device)
            task.tick(strips[0].size / window.size)
        return record.view(np.uint8)[None]


class _EntryPass(_Pass):
    """A pass over the stored entries of a sparse window. Each cell spans the whole width."""

    def __call__(self, task: Task) -> Array:
        (window,), record = task.operands, np.zeros(1, self.record)
        (height, width), top = window.shape, task.tile.rows.start * self.cell[0]
        lengths = {None: (1, window.size), 0: (height, width), 1: (width, height)}
        states = []
        for number, how in enumerate(self.hows):
            state = [part[: lengths[how.kept][0]] for part in self.state(record, number)]
            shift = {None: top * width, 0: 0, 1: top}[how.kept]
            states.append(States(how.reducer, state, partial(np.add, np.int64(shift))))
        for each in bands(window):
            groups = {kept: grouped(each, width, kept) for kept in {how.kept for how in self.hows}}
            for how, own in zip(self.hows, states, strict=True):
                own.add(*groups[how.kept])
            task.tick(len(each.data) / max(1.0, likely_entries(window)))
        for how, own in zip(self.hows, states, strict=True):
            own.finish(lengths[how.kept][1], np.zeros(1, window.dtype))
        return record.view(np.uint8)[None]


def _add(
    how: _How, state: list[Array], values: Resident, place: Shape, corner: Shape, device: Device
) -> None:
    """Merge a strip into a tile's state.

    The strip starts at `place` in the tile, and at `corner` in the matrix.
    """
    if how.is_flipped:
        values, place, corner = values.T, place[::-1], corner[::-1]

    def position(found: Array) -> Array:
        if how.axis == 0:
            return found + corner[0]
        down, across = np.divmod(found, values.shape[1])
        return np.asarray((down + corner[0]) * how.width + across + corner[1])

    parts = state if how.axis is None else [s[place[1] :][: values.shape[1]] for s in state]
    reducer, is_later, found = how.reducer, place[0] or (place[1] and how.axis is None), None
    if not isinstance(values, np.ndarray) and values.dtype.char in "fd":
        found = reducer.on_gpu(values, how.axis, device)
    if found is not None and all(np.isfinite(each).all() for each in found):
        found = reducer.merged(parts, found) if is_later else found
    elif is_later:
        reducer.add(parts, on_host(values, device), how.axis, position, place[0])
        return
    else:
        found = reducer.of(on_host(values, device), how.axis, position)
    for part, new in zip(parts, found, strict=True):
        part[...] = new


@contextmanager
def _noting_overflow(remarks: set[str]) -> Iterator[None]:
    def remark(kind: str, flag: int) -> None:
        remarks.add("A reduction produced NaN or infinity from finite inputs.")

    with np.errstate(all="ignore", over="call", call=remark):
        yield


def _pass_cost(source: Fused, hows: Sequence[_How]) -> tuple[float, float]:
    """The bytes that a pass reads, and its nominal seconds."""
    size, seconds = costs.read_once(View.of(source))
    return size, seconds + prod(source.shape) * len(hows) * rates.REDUCE_SECONDS


def _plan(source: Fused, kernel: _Pass, resources: Resources) -> Stage:
    held = gpu_bytes(source, resources) * bool(source.program)
    stage = _stage(View.of(source), kernel, _pass_cost(source, kernel.hows), held, resources)
    if not source.program:
        return stage
    stage.notes[0] += f", after {count(len(source.program), 'elementwise step')}"
    return placed_on_gpu(stage, source, resources)


def _plan_entries(
    window: Window, hows: tuple[_How, ...], resources: Resources
) -> tuple[_Pass, Stage]:
    each = sparse(window).entry_seconds + len(hows) * rates.GROUP_SECONDS
    seconds, (height, width) = likely_entries(window) * each, window.shape
    wanted = np.clip(
        seconds / (4 * resources.cores * resources.workers), SHORTEST_TASK, _LONGEST_TASK
    )
    rows = int(np.clip(height * wanted / max(seconds, 1e-9), 1, height))
    kernel = _EntryPass(
        hows, (min(rows, _LONGEST_STATE) if any(h.kept == 0 for h in hows) else rows, width)
    )
    held = band_memory(most_entries(window), 96) + 4 * kernel.record.itemsize + SCIPY_BYTES
    stage = _stage(window, kernel, (costs.read_once(window)[0], seconds), held, resources)
    stage.notes[0] += ", over the stored entries"
    return kernel, replace(stage, takes_entries=True)


def _stage(
    window: Window, kernel: _Pass, once: tuple[float, float], held: int, resources: Resources
) -> Stage:
    """Make the stage of a pass.

    `once` is the bytes that it reads and its nominal seconds, and `held` is a task's memory besides
    its reader and its record.
    """
    grid, length = grid_shape(window.shape, kernel.cell), kernel.record.itemsize
    tasks, profile, (size, seconds) = prod(grid), window.base.profile, once
    held += profile.memory + 4 * length + 2 * MiB + costs.request_memory(resources)
    shared = profile.library * resources.remote

    def priced(schedule: Schedule) -> costs.Price:
        time = seconds / min(tasks, schedule.tasks * resources.workers)
        return costs.Price(tasks, tasks, held, time, size, retained=profile.retained, shared=shared)

    best = costs.choose(resources, costs.single_threaded(resources), priced)
    return Stage(
        "reduce",
        kernel,
        (Operand(window, cell=kernel.cell),),
        Target(np.dtype(np.uint8), chunks=(1, length)),
        Tiling((grid[0], grid[1] * length), (1, length), (1, length)),
        best.schedule,
        best.cost,
        kernel,
        [f"{count(len(kernel.hows), 'reduction')} in one pass"],
        kernel.cell,
    )


class _Merged(Computed):
    """One reduction's result, from the records of a pass."""

    on_card = KiB

    def __init__(self, records: Window, kernel: _Pass, number: int, how: _How, length: int) -> None:
        self.children, self.kernel, self.number = (records,), kernel, number
        self.how, self.name, self.key = how, "the reduction", object()
        self.shape, self.dtype = (length, 1), self.how.dtype
        self.remarks: set[str] = set()
        self.side = 1 if self.how.kept is None else kernel.cell[self.how.kept]
        self.record, own = kernel.record, records.base.profile
        more = records.size / (length * self.dtype.itemsize)
        self.profile = ReadProfile(
            grain=(self.side, 1),
            request=(self.side, 1),
            workspace=own.workspace,
            overhead=6 * self.record.itemsize,
            byte_seconds=more * (1e-9 + 100e-6 / self.record.itemsize),
            amplification=more,
        )

    def identity(self) -> str:
        return f"state {self.number}: {self.how.reducer}"

    def fill(self, rows: range, cols: range, out: Array, workspace: Array, device: Device) -> None:
        (records,), length = self.children, self.record.itemsize
        merged = self.kernel.hows[self.number].reducer.merged
        grid = range(records.shape[0]), range(records.shape[1] // length)

        def state(tile: tuple[int, int], inside: range) -> State:
            window = records[tile[0] : tile[0] + 1, tile[1] * length : (tile[1] + 1) * length]
            record = read(window, window.dtype, np.empty(length, np.uint8), workspace)
            fields = self.kernel.state(record[0].view(self.record), self.number)
            return [field[as_slice(inside)] for field in fields]

        for index, inside, place in overlaps(rows, self.side):
            tiles = product(*([index] if axis == self.how.kept else grid[axis] for axis in (0, 1)))
            with _noting_overflow(self.remarks):
                total = reduce(merged, (state(tile, inside) for tile in tiles))  # type: ignore[arg-type]
                out[place, 0] = self.how.reducer.result(total)
