"""Elementwise steps that run on each tile of another stage, before the tile is written."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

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
from tilerank.storage.core.view import View, Window, read_into
from tilerank.units import count


class Hole(Source):
    """The operand that the stage computes. A task knows only its own tile of it."""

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


def epilogue(steps: Fused, hole: Hole, target: Target) -> Epilogue:
    def fused(stage: Stage) -> Stage:
        note = f"{count(len(steps.program), 'elementwise step')} on each tile as it is finished"
        read = steps.profile.amplification * View.of(steps).size * steps.dtype.itemsize
        return replace(
            stage,
            kernel=_Followed(stage.kernel, hole),
            operands=(*stage.operands, Operand(View.of(steps))),
            target=target,
            cost=replace(stage.cost, read=stage.cost.read + int(read)),
            notes=[*stage.notes, note],
        )

    return Epilogue(fused, steps.profile.memory, steps.symmetric)


@dataclass(frozen=True)
class _Followed:
    """The task's last operand is the steps."""

    kernel: Kernel
    hole: Hole

    def __call__(self, task: Task) -> Array | DeviceTile:
        *own, steps = task.operands
        found = self.kernel(replace(task, operands=own))
        assert not isinstance(found, Part)
        if not callable(found):
            return self._finished(steps, found)

        @contextmanager
        def lend(piece: Tile) -> Iterator[Array]:
            with found(piece) as values:
                yield self._finished(steps[as_slice(piece.rows), as_slice(piece.cols)], values)

        return lend

    def _finished(self, steps: Window, values: Array) -> Array:
        """Each result takes the first bytes of the entry that it is made from."""
        tile = Hole(self.hole.shape, values.dtype, values, (steps.rows.start, steps.cols.start))
        out = values[..., None].view(steps.dtype)[..., 0]
        workspace = allocate(steps.base.profile.workspace)
        read_into(substituted(steps, {self.hole: tile}), out, workspace)
        return out
