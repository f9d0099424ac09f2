"""The order in which a task reads its operands, one step ahead of BLAS.

For each slab of the inner dimension, the panel of one operand is held while the other streams
past it in strips. Only the held panel spans the tile, so nearly all memory goes to the
accumulator, and a larger accumulator is what saves reads.
"""

from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import cycle
from typing import Any, NamedTuple

from tilerank.buffers import Array, DType, allocate
from tilerank.cluster.device import Device
from tilerank.storage.grid import as_slice, cut
from tilerank.storage.view import Window, read


@dataclass(frozen=True)
class Panels:
    """One step multiplies rows × depth by depth × cols."""

    rows: int
    depth: int
    cols: int
    read_ahead: bool


class Step(NamedTuple):
    rows: slice
    cols: slice
    a: Array
    b: Array
    share: float
    """Of the tile's work."""


def steps(
    left: Window | None, right: Window, panels: Panels, dtype: DType, device: Device[Any]
) -> Generator[Step, None, None]:
    """The steps of `left @ right`, or without `left` of `right.T @ right`.

    A step's panels are valid until the next step is asked for.
    """
    in_order = _read_steps(left, right, panels, dtype, device)
    if not panels.read_ahead:
        yield from in_order
        return
    with ThreadPoolExecutor(1, thread_name_prefix="tilerank-read") as reader:
        step = next(in_order, None)
        while step is not None:
            following = reader.submit(next, in_order, None)
            yield step
            step = following.result()


def _read_steps(
    left: Window | None, right: Window, panels: Panels, dtype: DType, device: Device[Any]
) -> Iterator[Step]:
    (inner, width), windows = right.shape, [right, left or right]
    workspace = allocate(max(window.base.profile.workspace for window in windows))

    def reader(across: int) -> _Reader:
        size = across * min(panels.depth, inner) * dtype.itemsize
        buffers = [device.panel_buffer(size) for _ in range(1 + panels.read_ahead)]
        return _Reader(buffers, dtype, workspace)

    slabs, everything = map(as_slice, cut(range(inner), panels.depth)), slice(None)
    read_right = reader(min(panels.cols, width))
    if left is None:
        for slab in slabs:
            b = read_right(right[slab, :])
            yield Step(everything, everything, b.T, b, len(b) / inner)
        return
    height = left.shape[0]
    read_left = reader(min(panels.rows, height))
    for slab in slabs:
        for rows in map(as_slice, cut(range(height), panels.rows)):
            a = read_left(left[rows, slab])
            for cols in map(as_slice, cut(range(width), panels.cols)):
                b = read_right(right[slab, cols])
                yield Step(rows, cols, a, b, a.size * b.shape[1] / (height * inner * width))


class _Reader:
    """Fills its buffers in turn, unless it already holds the panel that is asked for."""

    def __init__(self, buffers: list[Array], dtype: DType, workspace: Array) -> None:
        self.buffers, self.dtype, self.workspace = cycle(buffers), dtype, workspace
        self.held: tuple[Window, Array] | None = None

    def __call__(self, window: Window) -> Array:
        if self.held is None or self.held[0] != window:
            self.held = window, read(window, self.dtype, next(self.buffers), self.workspace)
        return self.held[1]
