"""Stages whose tiles need only the same tile of each operand: staging, conversion and sums."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from tilerank.buffers import Array, DType, Shape, allocate, mirrored, pieces
from tilerank.cluster.budget import Resources
from tilerank.cluster.cpu import CPU
from tilerank.cluster.device import Device, Resident
from tilerank.cluster.gpu.processor import Gpu
from tilerank.pipelines.engine import costs
from tilerank.pipelines.engine.casting import cast
from tilerank.pipelines.engine.stage import Kernel, Operand, Schedule, Stage, Target, Task, Tiling
from tilerank.storage.core.grid import preferred_chunks
from tilerank.storage.core.read_log import LoggedSource
from tilerank.storage.core.source import Source
from tilerank.storage.core.view import Window, load, read_into
from tilerank.units import GiB, KiB


class Computed(Source):
    """A source whose arithmetic can run on any device, in a stage that only passes over it."""

    on_card: int
    """The bytes of a GPU that this takes."""

    @abstractmethod
    def fill(self, rows: range, cols: range, out: Array, workspace: Array, device: Device) -> None:
        """As `read_into`."""

    def read_into(self, rows: range, cols: range, out: Array, workspace: Array) -> None:
        self.fill(rows, cols, out, workspace, CPU)


class Generated(Computed):
    """A source that reads nothing, so that a GPU can make its values where they are needed."""

    STRIP = 2**20
    """The most entries that are made at a time. Each takes `ENTRY_BYTES` of the card meanwhile."""
    ENTRY_BYTES = 40

    @abstractmethod
    def generate(self, rows: range, cols: range, device: Device) -> Resident:
        """At most a strip, on a GPU. It is called only if `on_card` is not zero."""

    def fill(self, rows: range, cols: range, out: Array, workspace: Array, device: Device) -> None:
        if device.xp is np or not self.on_card:
            self.read_into(rows, cols, out, workspace)
            return
        for i, j in pieces(out.shape, self.STRIP):
            out[i, j] = device.download(self.generate(rows[i], cols[j], device))

    @abstractmethod
    def read_into(self, rows: range, cols: range, out: Array, workspace: Array) -> None: ...


def is_generated(window: Window) -> bool:
    return isinstance(window.base, Generated) and bool(window.base.on_card)


def generate_into(window: Window, out: Resident, device: Device) -> None:
    """Fill an array on a GPU with a window that `is_generated`."""
    source, out = window.base, out.T if window.transposed else out
    assert isinstance(source, Generated)
    for i, j in pieces(out.shape, source.STRIP):
        out[i, j] = source.generate(window.rows[i], window.cols[j], device)


class _Placed(Source):
    """One task's view of a computed source."""

    def __init__(self, source: Computed, device: Device) -> None:
        self.source, self.device, self.dtype = source, device, source.dtype
        self.shape, self.profile, self.key = source.shape, source.profile, source
        self.name = source.name

    def read_into(self, rows: range, cols: range, out: Array, workspace: Array) -> None:
        self.source.fill(rows, cols, out, workspace, self.device)

    def identity(self) -> None:
        return None


def _placed(source: Source, device: Device) -> Source:
    if isinstance(source, LoggedSource):
        return LoggedSource(_placed(source.source, device), source.number, source.log)
    return _Placed(source, device) if isinstance(source, Computed) else source


@dataclass(frozen=True)
class Copy:
    dtype: DType

    def __call__(self, task: Task) -> Array:
        window = task.operands[0].over(_placed(task.operands[0].base, task.device))
        # A source that computes its values then rounds them only once, to the wider type.
        wider = window.dtype.kind in "fc" and np.can_cast(window.dtype, self.dtype)
        values = None if window.transposed else task.out
        if values is not None and values.dtype == window.dtype == self.dtype:
            read_into(window, values, allocate(window.base.profile.workspace))
        else:
            values = cast(load(window, self.dtype if wider else None), self.dtype)
        return mirrored(values) if task.diagonal else values


def plan_copy(name: str, window: Window, target: Target, resources: Resources) -> Stage:
    widening = target.dtype.itemsize > window.dtype.itemsize
    entry = window.dtype.itemsize + widening * target.dtype.itemsize
    triangle = window.is_symmetric and target.can_mirror and not target.in_whole_rows
    kernel, more = Copy(target.dtype), gpu_bytes(window.base, resources)
    stage = plan_elementwise(name, kernel, [window], entry, target, resources, triangle, more)
    return placed_on_gpu(stage, window.base, resources)


def gpu_bytes(source: Source, resources: Resources) -> int:
    """What a task holds of a GPU for the source's arithmetic, and at most of the host for that."""
    return source.on_card if isinstance(source, Computed) and resources.gpu else 0


def placed_on_gpu(stage: Stage, source: Source, resources: Resources) -> Stage:
    """If there is one, and the source has arithmetic for it."""
    if not (resources.gpu and (size := gpu_bytes(source, resources))):
        return stage
    if not (tasks := min(stage.schedule.tasks, resources.gpu.limit // size)):
        raise costs.NoRoomError
    processor = Gpu(size, resources.gpu.limit, tasks, calls_libraries=False)
    return replace(stage, schedule=replace(stage.schedule, tasks=tasks, processor=processor))


def plan_elementwise(
    name: str,
    kernel: Kernel,
    windows: Sequence[Window],
    entry_bytes: int,
    target: Target,
    resources: Resources,
    triangle: bool = False,
    more: int = 0,
) -> Stage:
    """The windows are laid out alike. The kernel holds `entry_bytes` per entry, and `more`."""
    shape, source = windows[0].shape, windows[0].base
    in_order = target.is_file or source.sequential
    tiles = costs.Candidates.of(shape, target, 1, triangle, source.sequential)
    area = np.minimum(tiles.rows, shape[0]) * np.minimum(tiles.cols, shape[1]).astype(float)
    tasks = np.maximum(1, np.multiply(*tiles.grid(shape)))
    held = area * entry_bytes + source.profile.memory + more
    held = held + tiles.write_memory(target, resources)
    if target.kind == "parquet":  # The footer describes each column of each tile.
        held = held + tasks * shape[1] * 2 * KiB
    read, seconds = costs.read_cost(windows[0], (tiles.rows,) * 2, (tiles.cols,) * 2)
    read, files = read * len(windows), tiles.files(shape)
    work = seconds * len(windows) + tiles.write_seconds(shape, target)
    longest = work * area / max(1, prod(shape))

    def priced(schedule: Schedule) -> costs.Price:
        slots = schedule.tasks * resources.workers
        # A ragged tile is soon done, and leaves its core idle in the last round.
        each = longest if slots > 1 else work / tasks
        time = costs.duration(each, longest, read / resources.workers, held, np.ceil(tasks / slots))
        # Large tiles save nothing here, and would make progress and resuming coarse.
        time = time * tiles.handicap * (1 + area * entry_bytes / GiB)
        kept, library = source.profile.retained, source.profile.library * resources.remote
        at_risk = longest * (target.kind == "zarr" and not in_order)
        return costs.Price(tasks, files, held, time, read, 0, kept, shared=library, at_risk=at_risk)

    among = [Schedule(in_order=True)] if in_order else costs.single_threaded(resources)
    best = costs.choose(resources, among, priced)
    tiling = Tiling(shape, *tiles.choice(best.index[0]), triangle=triangle)
    if not target.chunks and not triangle:
        tiling = replace(tiling, chunks=_regrown(tiling, target.dtype))
    operands = tuple(map(Operand, windows))
    return Stage(name, kernel, operands, target, tiling, best.schedule, best.cost, kernel)


def _regrown(tiling: Tiling, dtype: DType) -> Shape:
    """A few very long rows at a time would leave a multitude of tiny files: lengthen those."""
    (rows, cols), most = tiling.chunks, 256 * KiB // dtype.itemsize
    if rows * cols >= most:
        return rows, cols
    if tiling.tile[1] >= tiling.shape[1]:
        cols = max(cols, min(most // rows, preferred_chunks((rows, tiling.shape[1]), 16)[1]))
    elif tiling.tile[0] >= tiling.shape[0]:
        rows = max(rows, min(most // cols, preferred_chunks((tiling.shape[0], cols), 16)[0]))
    return rows, cols
