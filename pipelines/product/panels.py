"""The order in which a task reads its operands, one step ahead of the arithmetic.

For each slab of the inner dimension, the panel of one operand is held while the other streams
past it in strips. Only the held panel spans the tile, so nearly all memory goes to the
accumulator, and a larger accumulator is what saves reads.

Panels lie in the device's memory. For a GPU, several threads fill them in small pieces.
"""

from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import cycle, product
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np

from tilerank.buffers import Array, DType, allocate, carve
from tilerank.cluster import blas
from tilerank.cluster.device import Device, Resident
from tilerank.pipelines.engine.copying import generate_into, is_generated
from tilerank.sharing import share
from tilerank.storage.core.grid import as_slice, cut
from tilerank.storage.core.view import Window, cover, read_into

Watch = Callable[[bool, Array], None]
"""A function that is told whether each piece that is read is of the right operand, and its
values."""


@dataclass(frozen=True)
class Panels:
    """One step multiplies rows × depth by depth × cols."""

    rows: int
    depth: int
    cols: int
    read_ahead: bool
    piece: int = 0
    """The most entries that are read at once, or 0 for a whole panel."""
    movers: int = 1
    """The number of threads that read pieces."""
    run: int = 0
    """If not 0, the depth in which the longer operand is read, while the other's panel is held."""
    runs_left: bool = True
    """Whether the operand that is read in runs is the left one."""


class PanelStep(NamedTuple):
    rows: slice
    cols: slice
    a: Resident
    b: Resident
    share: float
    """This step's fraction of the tile's work."""
    terms: int
    """If the step ends a slab, the terms that every entry has by then, and otherwise 0."""
    is_final: bool = False
    """Whether its part of the tile needs no further step."""
    generating: Sequence[Callable[[], None]] = ()
    """Calls that compute panels on the device. Only the task's own thread may make them."""

    def begun(self) -> "PanelStep":
        for generate in self.generating:
            generate()
        return self


def lent(window: Window, dtype: DType) -> Array | None:
    """Return the window's own memory if BLAS can multiply it without a copy, and otherwise None."""
    values = window.base.borrow(window.rows, window.cols) if window.dtype == dtype else None
    if values is None or not blas.can_address(values):
        return None
    return values.T if window.transposed else values


def steps(
    left: Window | None,
    right: Window,
    panels: Panels,
    dtype: DType,
    device: Device,
    watch: Watch | None = None,
) -> Generator[PanelStep, None, None]:
    """The steps of `left @ right`, or without `left` of `right.T @ right`.

    A step's panels are valid for the arithmetic that is asked for before the next step.
    """
    in_order = _PanelReader(left, right, panels, dtype, device, watch).steps()
    if not panels.read_ahead:
        for ready in in_order:
            device.fence()
            yield ready.begun()
            device.fence()
        return
    with ThreadPoolExecutor(1, thread_name_prefix="tilerank-read") as reader:
        step = next(in_order, None)
        while step is not None:
            device.fence()  # This step's copies, and the last one's arithmetic.
            following = reader.submit(next, in_order, None)
            yield step.begun()
            step = following.result()


@dataclass
class _OperandBuffers:
    buffers: Iterator[Resident]
    is_right: bool
    window: Window | None = None
    panel: Resident = None


class _PanelReader:
    def __init__(
        self,
        left: Window | None,
        right: Window,
        panels: Panels,
        dtype: DType,
        device: Device,
        watch: Watch | None,
    ) -> None:
        self.left, self.right, self.panels, self.dtype = left, right, panels, dtype
        self.device, self.watch = device, watch
        self.b = self._side(min(panels.cols, right.shape[1]), True)
        self.a = self._side(min(panels.rows, left.shape[0]) if left else 0, False)
        self.moves: list[Callable[[], None]] = []
        self.generating: list[Callable[[], None]] = []
        self.workspaces: SimpleQueue[Array] = SimpleQueue()
        for _ in range(panels.movers):
            needs = (window.base.profile.workspace for window in (right, left or right))
            self.workspaces.put(allocate(max(needs)))
        device.fence()  # Earlier arithmetic may still be using the memory of the buffers.

    def _side(self, across: int, is_right: bool) -> _OperandBuffers:
        depth = (is_right != self.panels.runs_left and self.panels.run) or self.panels.depth
        size = across * min(depth, self.right.shape[0]) * self.dtype.itemsize
        # A generator expression would hold `self`, and that cycle would keep the buffers alive.
        buffers = map(self.device.allocate, [size] * (1 + self.panels.read_ahead))
        # Only the task's thread may allocate on a GPU. The CPU may never need them.
        return _OperandBuffers(cycle(buffers if self.device.xp is np else list(buffers)), is_right)

    def steps(self) -> Iterator[PanelStep]:
        for step in self._unread_steps():
            moves, self.moves = self.moves, []
            generating, self.generating = self.generating, []
            share(lambda move: move(), moves, self.panels.movers)
            yield step._replace(generating=generating)

    def _unread_steps(self) -> Iterator[PanelStep]:
        left, right, panels, everything = self.left, self.right, self.panels, slice(None)
        inner, width = right.shape
        for slab in map(as_slice, cut(range(inner), panels.depth)):
            if left is None:
                b = self._panel(self.b, right[slab, :])
                yield PanelStep(everything, everything, b.T, b, len(b) / inner, slab.stop)
                continue
            height = left.shape[0]
            strips = cut(range(height), panels.rows), cut(range(width), panels.cols)
            runs = cut(range(slab.stop - slab.start), panels.run or panels.depth)
            for rows, cols, run in product(*(map(as_slice, each) for each in (*strips, runs))):
                a, b = left[rows, slab], right[slab, cols]
                if panels.runs_left:
                    a, b = self._panel(self.a, a[:, run]), self._panel(self.b, b)[run]
                else:
                    a, b = self._panel(self.a, a)[:, run], self._panel(self.b, b[run, :])
                work = a.size * len(range(width)[cols]) / (height * inner * width)
                terms = slab.start + run.stop
                is_last = (rows.stop, cols.stop, terms) == (height, width, slab.stop)
                yield PanelStep(rows, cols, a, b, work, terms * is_last, terms == inner)

    def _panel(self, side: _OperandBuffers, window: Window) -> Resident:
        """Return the panel for a window.

        Unless it is already held or can be used without a copy, it takes the side's next buffer,
        and the reads that fill it are queued.
        """
        if side.window == window:
            return side.panel
        stored, is_gpu = window.T if window.transposed else window, self.device.xp is not np
        if is_gpu or (panel := lent(stored, self.dtype)) is None or self.watch:
            panel = carve(next(side.buffers), stored.shape, self.dtype)
            if is_gpu and is_generated(stored):
                self.generating.append(partial(generate_into, stored, panel, self.device))
            else:
                for piece in cover(stored, self.panels.piece or stored.size):
                    move = partial(self._move, stored[piece], panel[piece], side.is_right)
                    self.moves.append(move)
        side.window, side.panel = window, panel.T if window.transposed else panel
        return side.panel

    def _move(self, source: Window, place: Resident, is_right: bool) -> None:
        workspace = self.workspaces.get()
        try:
            with self.device.filling(place) as host:
                read_into(source, host, workspace)
                if self.watch:
                    self.watch(is_right, host)
        finally:
            self.workspaces.put(workspace)
