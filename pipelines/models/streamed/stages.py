"""The stages that run on workers, a piece to a task: its errors, and then its rounding."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilerank.buffers import Shape
from tilerank.pipelines.compression.tiling import SOLVER_NUMBERS
from tilerank.pipelines.engine import costs
from tilerank.pipelines.engine.planner import Planner
from tilerank.pipelines.engine.stage import Kernel, Operand, Stage, Task, Tile
from tilerank.pipelines.models.bundles import Bundles, bundle
from tilerank.pipelines.models.streamed.budget import RowPiece
from tilerank.pipelines.models.streamed.metrics import FLOAT, ErrorMetric
from tilerank.pipelines.models.streamed.rounding import Rounding
from tilerank.storage.commit.parts import Part
from tilerank.storage.core.view import load
from tilerank.units import MiB


@dataclass(frozen=True)
class PieceKernel:
    """The kernel that rounds a piece as `chosen`.

    Without `chosen`, it gives the error of every choice, and the importance of each row.
    """

    pieces: Sequence[RowPiece]
    statistics: Bundles
    survey: Bundles | None = None
    chosen: Mapping[int, Shape] | None = None

    def __call__(self, task: Task) -> Part:
        number = task.tile.rows.start
        position = number - self.pieces[0].number
        piece, window = self.pieces[position], task.operands[position]
        metric = ErrorMetric(self.statistics, piece.layer)
        rows = self.survey[f"rows/{number}"] if self.survey else metric.rows()[piece.span]
        rounding = Rounding(np.ascontiguousarray(load(window, FLOAT)), rows, metric, task.device)
        if self.chosen is None:
            return bundle({f"errors/{number}": rounding.errors(), f"rows/{number}": rows})
        return bundle({f"bytes/{number}": rounding.piece(*self.chosen[number], task.tick).data})


def plan_pieces(
    pieces: Sequence[RowPiece],
    panel: int,
    planner: Planner,
    name: str,
    kernel: Kernel,
    signature: object,
) -> Stage:
    """Plan a stage with a task for each piece. The largest pieces come first."""
    resources, entries = planner.free(), max(piece.window.size for piece in pieces)
    side = min(panel, max(piece.shape[1] for piece in pieces))
    # The piece, and either its SVD in double precision or a panel's root and columns.
    held = (
        max(28 * entries, 16 * entries + 4 * side**2) + costs.request_memory(resources) + 24 * MiB
    )
    price = costs.Price(len(pieces), len(pieces), held, on_card=24 * entries + 8 * SOLVER_NUMBERS)
    best = costs.choose(resources, costs.single_threaded(resources), lambda _: price)
    order = sorted(pieces, key=lambda piece: -piece.window.size)
    tiles = tuple(Tile(range(p.number, p.number + 1), range(p.window.size)) for p in order)
    cost, first = replace(best.cost, read=sum(4 * piece.window.size for piece in pieces)), order[0]
    stage = Stage.of_parts(
        name, kernel, first.window, tiles, first.shape, best.placed(resources), cost, signature
    )
    return replace(stage, operands=tuple(Operand(piece.window, None) for piece in pieces))
