"""The planner's vocabulary: a stage makes a matrix, or parts, a tile in each task."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass, field, fields, replace
from math import prod
from typing import Any, Literal, cast
from uuid import uuid4

from tilerank.buffers import Array, DType, Shape, copy_into, empty
from tilerank.caching import cached_property
from tilerank.cluster.cpu import CPU
from tilerank.cluster.device import Device, Processor
from tilerank.cluster.executor import Tick
from tilerank.sharing import share
from tilerank.storage.commit.checkpoints import Checkpoint
from tilerank.storage.commit.parts import Part
from tilerank.storage.core.grid import as_slice, cut, grid_shape
from tilerank.storage.core.node import nodes, substituted
from tilerank.storage.core.source import Source
from tilerank.storage.core.view import Window
from tilerank.storage.stores.manifest import Layout
from tilerank.storage.stores.native import Block, native_profile


@dataclass(frozen=True)
class Target:
    """Where a stage's tiles go, as far as planning cares."""

    dtype: DType
    kind: Literal["zarr", "npy", "text", "parquet", "picture", "memory", "parts"] = "zarr"
    """Parts are scratch objects, one for each task, of sizes that no plan can know."""
    ndim: int = 2
    chunks: Shape | None = None
    """None leaves them to the planner."""
    codec: str | None = None
    scale: tuple[float, float] | None = None
    """Of a picture: the values of black and white."""
    epilogue: Epilogue | None = None

    @property
    def is_file(self) -> bool:
        return self.kind in ("npy", "text", "parquet", "picture")

    @property
    def in_whole_rows(self) -> bool:
        return self.kind in ("text", "parquet", "picture")

    @property
    def can_mirror(self) -> bool:
        """Whether the transpose of a tile is whole chunks too."""
        is_square = not self.chunks or self.chunks[0] == self.chunks[1]
        return is_square and (not self.epilogue or self.epilogue.symmetric)


@dataclass(frozen=True)
class Epilogue:
    """Further work on each finished tile, before it is written."""

    fused: Callable[[Stage], Stage]
    """It gives the stage that does this work too."""
    memory: int
    symmetric: bool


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
    listed: tuple[Tile, ...] | None = None
    """The tiles, if they form no grid."""

    def __iter__(self) -> Iterator[Tile]:
        """The longest tasks come first, so that workers finish together."""
        if self.listed is not None:
            yield from self.listed
            return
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
        if self.listed is not None:
            return len(self.listed)
        grid = grid_shape(self.shape, self.tile)
        return len(self.inner) * (grid[0] * (grid[0] + 1) // 2 if self.triangle else prod(grid))


@dataclass(frozen=True)
class Operand:
    window: Window
    tiled: tuple[bool, bool] | None = (True, True)
    """Whether its rows follow a tile's rows, and its columns the tile's columns. An axis that does
    not is the inner dimension. With None, every task is given all of it."""
    cell: Shape | None = None
    """The part of it that a tile stands for, if it has a grid of its own."""

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Operand, (self.window.over(self.window.base.for_tasks()), self.tiled, self.cell)

    def for_tile(self, tile: Tile, inner: range) -> Window:
        if self.tiled is None:
            return self.window
        rows = tile.rows if self.tiled[0] else inner
        cols = tile.cols if self.tiled[1] else inner
        if self.cell:
            (height, width), i, j = self.cell, rows.start // len(rows), cols.start // len(cols)
            return self.window[i * height : (i + 1) * height, j * width : (j + 1) * width]
        return self.window[as_slice(rows), as_slice(cols)]


@dataclass(frozen=True)
class Task:
    """What a kernel is given."""

    operands: Sequence[Window]
    """The windows that the tile depends on."""
    tile: Tile
    device: Device
    tick: Tick
    checkpoint: Checkpoint | None = None
    """Only in a job that can resume. It serves one sum over the inner dimension."""
    out: Array | None = None
    """The tile's place in a result in memory. A kernel that fills and returns it saves a copy."""
    inner: range = range(0)
    """Its part of the inner dimension."""

    @property
    def diagonal(self) -> bool:
        """Whether the tile is its own transpose."""
        return self.tile.symmetry == "diagonal"

    def share(self, share: float) -> Tick:
        """The tick for a step that is this share of the task's work."""
        return lambda fraction: self.tick(fraction * share)


DeviceTile = Callable[[Tile], AbstractContextManager[Array]]
"""A tile that stays on its device. Any thread may borrow a piece, counted from its corner."""

Kernel = Callable[[Task], Array | DeviceTile | Part]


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
    checkpoints: int = 0
    """The most bytes of scratch that they take, on all workers together."""


@dataclass(frozen=True, eq=False)
class Stage:
    name: str
    kernel: Kernel
    operands: tuple[Operand, ...]
    target: Target
    tiling: Tiling
    schedule: Schedule
    cost: Cost
    signature: object
    """All that decides its values, besides its operands, its layout and the tiles of parts."""
    notes: list[str] = field(default_factory=list)
    extent: Shape | None = None
    """The entries that the largest task covers, if tiles are counted in other units."""
    takes_entries: bool = False
    """Whether its kernel reads sparse operands as such."""

    @staticmethod
    def of_parts(
        name: str,
        kernel: Kernel,
        window: Window,
        tiles: Tiling | tuple[Tile, ...],
        extent: Shape,
        schedule: Schedule,
        cost: Cost,
        signature: object,
        notes: Iterable[str] = (),
    ) -> Stage:
        """Its tiles are in the kernel's own units, so each task is given the whole window."""
        if not isinstance(tiles, Tiling):
            tiles = Tiling(window.shape, extent, extent, listed=tiles)
        operands, target = (Operand(window, None),), Target(window.dtype, "parts")
        return Stage(
            name, kernel, operands, target, tiles, schedule, cost, signature, [*notes], extent
        )

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Stage, tuple(getattr(self, each.name) for each in fields(self))  # Without caches.

    @property
    def layout(self) -> Layout:
        tiling, target = self.tiling, self.target
        return Layout(tiling.shape, target.dtype, tiling.chunks, target.ndim, target.codec)

    @property
    def tile(self) -> Shape:
        (height, width), (rows, cols) = self.tiling.tile, self.tiling.shape
        return self.extent or (min(height, rows), min(width, cols))

    @property
    def shape(self) -> Shape:
        return self.operands[0].window.shape if self.extent else self.tiling.shape

    @property
    def triangle(self) -> bool:
        return self.tiling.triangle

    @cached_property
    def outputs(self) -> list[Pending]:
        return [Pending(self) for _ in self.tiling.inner]

    @cached_property
    def sources(self) -> list[Source]:
        """All that its tasks read, each after its children."""
        return cast(list[Source], nodes(operand.window for operand in self.operands))

    def reading(self, others: Mapping[Source, Source]) -> Stage:
        """The stage, with those sources in place of the ones that they stand for."""
        operands = (replace(o, window=substituted(o.window, others)) for o in self.operands)
        return replace(self, operands=tuple(operands)) if others else self

    @contextmanager
    def computed(
        self,
        tile: Tile,
        tick: Tick,
        *given: Window,
        checkpoint: Checkpoint | None = None,
        out: Array | None = None,
    ) -> Iterator[Array | Part | list[Iterable[Block]]]:
        """What the kernel made, or streams of its blocks that threads may consume side by side.

        `given` replaces the operands' windows, if Dask has computed those.
        """
        inner, schedule = self.tiling.inner[tile.part], self.schedule
        windows = given or [operand.for_tile(tile, inner) for operand in self.operands]
        with schedule.processor.task(schedule.threads) as device, ExitStack() as stack:
            values = self.kernel(task := Task(windows, tile, device, tick, checkpoint, out, inner))
            if callable(values):
                shape, piece = (len(tile.rows), len(tile.cols)), schedule.piece
                pieces = iter(list(Tiling(shape, piece, piece, triangle=task.diagonal)))
                streams = (_borrowed(values, tile, pieces) for _ in range(schedule.movers))
                yield [stack.enter_context(closing(stream)) for stream in streams]
                del values  # The next task needs its memory on the device.
                return
        yield values

    def compute(self, tile: Tile, tick: Tick, *given: Window) -> Any:
        """The tile as one array, or the summary of its part."""
        with self.computed(tile, tick, *given) as values:
            if isinstance(values, Part):
                return values.summary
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


class Pending(Source):
    """The output of an earlier stage. The runner puts the stored matrix in its place."""

    def __init__(self, stage: Stage) -> None:
        self.shape, self.dtype = stage.tiling.shape, stage.target.dtype
        self.name, self.key = "an intermediate", uuid4().int
        self.profile = native_profile(stage.layout, self.name)

    def read_into(self, rows: range, cols: range, out: Array, workspace: Array) -> None:
        raise AssertionError("an intermediate was read before its stage had run")

    def identity(self) -> None:
        return None
