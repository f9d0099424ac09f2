"""The planner's vocabulary: a stage makes a matrix, or parts, a tile in each task."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from math import prod
from typing import Literal, Protocol

from tilerank.buffers import Array, DType, Shape, copy_into, empty
from tilerank.cluster.cpu import CPU
from tilerank.cluster.device import Device, Processor
from tilerank.cluster.executor import Tick
from tilerank.sharing import share
from tilerank.storage.commit.parts import Part
from tilerank.storage.core.grid import as_slice, cut, grid_shape
from tilerank.storage.core.source import Source
from tilerank.storage.core.view import Window, resolved
from tilerank.storage.stores.manifest import Layout
from tilerank.storage.stores.native import Block, native_profile


@dataclass(frozen=True)
class Target:
    """Where a stage's tiles go, as far as planning cares."""

    dtype: DType
    kind: Literal["zarr", "npy", "text", "picture", "memory"] = "zarr"
    ndim: int = 2
    chunks: Shape | None = None
    """None leaves them to the planner."""
    codec: str | None = None
    scale: tuple[float, float] | None = None
    """Of a picture: the values of black and white."""

    @property
    def is_file(self) -> bool:
        return self.kind in ("npy", "text", "picture")

    @property
    def in_whole_rows(self) -> bool:
        return self.kind in ("text", "picture")

    @property
    def can_mirror(self) -> bool:
        """Whether the transpose of a tile is whole chunks too."""
        return not self.chunks or self.chunks[0] == self.chunks[1]


@dataclass(frozen=True, slots=True)
class Tile:
    rows: range
    cols: range
    part: int = 0
    """Which part of a split inner dimension."""
    symmetry: Literal["none", "diagonal", "mirrored"] = "none"

    @property
    def work(self) -> float:
        return len(self.rows) * len(self.cols) * (0.5 if self.symmetry == "diagonal" else 1)

    def blocks(self, values: Array) -> Iterator[Block]:
        """Where the tile's values belong."""
        yield self.rows.start, self.cols.start, values
        if self.symmetry == "mirrored":
            yield self.cols.start, self.rows.start, values.T


@dataclass(frozen=True)
class Tiling:
    shape: Shape
    tile: Shape
    chunks: Shape
    """Of the output. A tile is whole chunks, so no two tasks touch the same one."""
    inner: tuple[range, ...] = (range(0),)
    """The parts of the inner dimension. Each part has all the tiles, and an output of its own."""
    triangle: bool = False

    def __iter__(self) -> Iterator[Tile]:
        """The longest tasks come first, so that workers finish together."""
        (height, width), parts = self.tile, range(len(self.inner))
        every, cols = range(self.shape[0]), cut(range(self.shape[1]), width)
        rows = (every[top : top + height] for top in every[::height])
        if not self.triangle:
            yield from (Tile(r, c, part) for r in rows for c in cols for part in parts)
            return
        for i, r in enumerate(rows):
            yield from (Tile(r, c, part, "mirrored") for c in cols[i + 1 :] for part in parts)
        yield from (Tile(c, c, part, "diagonal") for c in cols for part in parts)

    def __len__(self) -> int:
        grid = grid_shape(self.shape, self.tile)
        return len(self.inner) * (grid[0] * (grid[0] + 1) // 2 if self.triangle else prod(grid))


@dataclass(frozen=True)
class Operand:
    window: Window
    tiled: tuple[bool, bool] = (True, True)
    """Whether its rows follow a tile's rows, and its columns the tile's columns.
    An axis that does not is the inner dimension."""

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Operand, (self.window.over(self.window.base.for_tasks()), self.tiled)

    def for_tile(self, tile: Tile, inner: range) -> Window:
        rows = tile.rows if self.tiled[0] else inner
        cols = tile.cols if self.tiled[1] else inner
        return self.window[as_slice(rows), as_slice(cols)]


DeviceTile = Callable[[Tile], AbstractContextManager[Array]]
"""A tile that stays on its device. Any thread may borrow a piece, counted from its corner."""


class Kernel(Protocol):
    def __call__(
        self, operands: Sequence[Window], diagonal: bool, device: Device, tick: Tick
    ) -> Array | DeviceTile:
        """One tile, from the windows of the operands that it depends on.

        `diagonal` says that the tile is its own transpose.
        """


@dataclass(frozen=True)
class Schedule:
    tasks: int = 1
    """At once, on each worker."""
    threads: int = 1
    """Of BLAS, in each task."""
    on_driver: bool = False
    """Whether the stage runs in the calling process even when there is a cluster."""
    processor: Processor = CPU
    movers: int = 1
    """Threads that fetch the pieces of a lent tile."""
    piece: Shape = (1, 1)
    in_order: bool = False
    """Whether the calling process runs one tile after another, for a stream that it reads or
    writes."""


@dataclass(frozen=True)
class Cost:
    memory: int
    """The most that one worker's tasks hold."""
    read: int
    seconds: float
    """Nominal: for comparing plans, not a forecast."""
    flops: int = 0
    retained: int = 0
    """The part of `memory` that BLAS or `malloc` may keep for the life of the process."""


@dataclass(frozen=True, eq=False)
class Stage:
    name: str
    kernel: Kernel
    operands: tuple[Operand, ...]
    target: Target
    tiling: Tiling
    schedule: Schedule
    cost: Cost
    notes: tuple[str, ...] = ()

    @property
    def layout(self) -> Layout:
        tiling, target = self.tiling, self.target
        return Layout(tiling.shape, target.dtype, tiling.chunks, target.ndim, target.codec)

    @property
    def tile(self) -> Shape:
        (height, width), (rows, cols) = self.tiling.tile, self.tiling.shape
        return min(height, rows), min(width, cols)

    @property
    def shape(self) -> Shape:
        return self.tiling.shape

    @property
    def triangle(self) -> bool:
        return self.tiling.triangle

    @property
    def outputs(self) -> list[Pending]:
        return [Pending(self, part) for part in range(len(self.tiling.inner))]

    def resolved(self, stored: Mapping[Source, Source]) -> Stage:
        """The stage, reading those sources in place of the ones that they stand for."""
        operands = (replace(o, window=resolved(o.window, stored)) for o in self.operands)
        return replace(self, operands=tuple(operands))

    @contextmanager
    def computed(
        self, tile: Tile, tick: Tick, *given: Window | None
    ) -> Iterator[Array | list[Iterable[Block]]]:
        """The tile's values, or streams of its blocks that threads may consume side by side.

        `given` replaces the windows of the operands that Dask has computed.
        """
        inner, schedule = self.tiling.inner[tile.part], self.schedule
        windows = [operand.for_tile(tile, inner) for operand in self.operands]
        for position, window in enumerate(given):
            windows[position] = window or windows[position]
        diagonal = tile.symmetry == "diagonal"
        with schedule.processor.task(schedule.threads) as device, ExitStack() as stack:
            values = self.kernel(windows, diagonal, device, tick)
            if callable(values):
                shape = len(tile.rows), len(tile.cols)
                pieces = iter(
                    list(Tiling(shape, schedule.piece, schedule.piece, triangle=diagonal))
                )
                streams = (_borrowed(values, tile, pieces) for _ in range(schedule.movers))
                yield [stack.enter_context(closing(stream)) for stream in streams]
                del values  # The next task needs its memory on the device.
                return
        yield values

    def compute(self, tile: Tile, tick: Tick, *given: Window | None) -> Array:
        """The tile as one array."""
        with self.computed(tile, tick, *given) as values:
            if not isinstance(values, list):
                return values
            whole = empty((len(tile.rows), len(tile.cols)), self.target.dtype)

            def place(blocks: Iterable[Block]) -> None:
                for top, left, block in blocks:
                    if top in tile.rows and left in tile.cols:  # Not its mirror image.
                        corner = whole[top - tile.rows.start :, left - tile.cols.start :]
                        copy_into(corner[: block.shape[0], : block.shape[1]], block)

            share(place, values, len(values))
            return whole


def _borrowed(lend: DeviceTile, tile: Tile, pieces: Iterator[Tile]) -> Generator[Block, None, None]:
    for piece in pieces:
        rows, cols = tile.rows[as_slice(piece.rows)], tile.cols[as_slice(piece.cols)]
        symmetry = piece.symmetry if tile.symmetry == "diagonal" else tile.symmetry
        with lend(piece) as values:
            yield from Tile(rows, cols, symmetry=symmetry).blocks(values)


class PartKernel(Protocol):
    def __call__(self, window: Window, tile: Tile, device: Device, tick: Tick) -> Part: ...


@dataclass(frozen=True, eq=False)
class PartStage:
    """A stage whose tasks read a window and yield parts, of sizes that no plan can know."""

    name: str
    kernel: PartKernel
    window: Window
    tiling: Tiling | tuple[Tile, ...]
    """In the kernel's own units."""
    tile: Shape
    """The largest, in entries."""
    schedule: Schedule
    cost: Cost
    notes: tuple[str, ...] = ()
    signature: object = None
    """All that decides its parts, besides the window and the tiles."""

    @property
    def shape(self) -> Shape:
        return self.window.shape

    @property
    def triangle(self) -> bool:
        return isinstance(self.tiling, Tiling) and self.tiling.triangle


class Pending(Source):
    """The output of an earlier stage. The runner puts the stored matrix in its place."""

    def __init__(self, stage: Stage, part: int) -> None:
        self.shape, self.dtype = stage.tiling.shape, stage.target.dtype
        self.name, self.key = "an intermediate", (id(stage), part)
        self.profile = native_profile(stage.layout, self.name)

    def read_into(self, rows: range, cols: range, out: Array, workspace: Array) -> None:
        raise AssertionError("an intermediate was read before its stage had run")

    def identity(self) -> None:
        return None
