"""Elementwise steps that run on each tile of another stage, before the tile is written."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from tilerank.buffers import Array, DType, Shape, allocate
from tilerank.pipelines.algebra.fused import Fused
from tilerank.pipelines.engine.stage import (
    DeviceTile,
    Epilogue,
    Kernel,
    Operand,
    Stage,
    Target,
    Task,
    Tile,
)
from tilerank.storage.commit.parts import Part
from tilerank.storage.core.grid import as_slice
from tilerank.storage.core.node import substituted
from tilerank.storage.core.source import ReadProfile, Source
from tilerank.storage.core.view import View, Window, load, read_into
from tilerank.units import count


class TilePlaceholder(Source):
    """A source that stands for the stage's own product. A task fills in only its own tile."""

    def __init__(
        self, shape: Shape, dtype: DType, tile: Array | None = None, corner: Shape = (0, 0)
    ) -> None:
        self.shape, self.dtype, self.tile, self.corner = shape, dtype, tile, corner
        self.name, self.key = "the product", object()
        self.profile = ReadProfile(
            (1, 1), (1, max(1, shape[1])), request_seconds=0, amplification=0
        )

    def borrow(self, rows: range, cols: range) -> Array:
        assert self.tile is not None
        return self.tile[rows.start - self.corner[0] :, cols.start - self.corner[1] :][
            : len(rows), : len(cols)
        ]

    def read_into(self, rows: range, cols: range, out: Array, workspace: Array) -> None:
        out[...] = self.borrow(rows, cols)

    def identity(self) -> str:
        return "the stage's own tile"


def epilogue(steps: Fused, placeholder: TilePlaceholder, target: Target) -> Epilogue:
    def fused(stage: Stage) -> Stage:
        note = f"{count(len(steps.program), 'elementwise step')} on each tile as it is finished"
        read = steps.profile.amplification * View.of(steps).size * steps.dtype.itemsize
        return replace(
            stage,
            kernel=Followed(stage.kernel, len(stage.operands), partial(_finished, placeholder)),
            operands=(*stage.operands, Operand(View.of(steps))),
            target=target,
            cost=replace(stage.cost, read=stage.cost.read + int(read)),
            notes=[*stage.notes, note],
        )

    return Epilogue(fused, steps.profile.memory, steps.symmetric)


@dataclass(frozen=True)
class Followed:
    """A kernel that runs `kernel` on the first `own` operands, and then `finish` on its tile.

    `finish` is called for each piece of the tile. It receives the piece's values, the same piece of
    the next operand, and the whole of any further operands.
    """

    kernel: Kernel
    own: int
    finish: Callable[..., Array]

    def __call__(self, task: Task) -> Array | DeviceTile:
        found = self.kernel(replace(task, operands=task.operands[: self.own], out=None))
        assert not isinstance(found, Part)
        window, whole = task.operands[self.own], [*map(load, task.operands[self.own + 1 :])]
        if not callable(found):
            return self.finish(found, window, *whole)

        @contextmanager
        def lend(piece: Tile) -> Iterator[Array]:
            with found(piece) as values:
                yield self.finish(
                    values, window[as_slice(piece.rows), as_slice(piece.cols)], *whole
                )

        return lend


def _finished(placeholder: TilePlaceholder, values: Array, steps: Window) -> Array:
    """Run the steps on a tile in place. Each result overwrites the first bytes of its own entry."""
    tile = TilePlaceholder(
        placeholder.shape, values.dtype, values, (steps.rows.start, steps.cols.start)
    )
    out = values[..., None].view(steps.dtype)[..., 0]
    read_into(substituted(steps, {placeholder: tile}), out, allocate(steps.base.profile.workspace))
    return out
