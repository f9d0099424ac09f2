"""The dense K = L Lᴴ, left-looking, in n³/3 flops.

A block column is K's own less a product of the columns to its left. That is an ordinary product,
whose tiles are factored or solved as they are finished, so each entry is written once.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from tilerank.buffers import Array, DType, allocate
from tilerank.cluster import lapack
from tilerank.errors import NotPositiveDefiniteError
from tilerank.pipelines.algebra.epilogue import Followed
from tilerank.pipelines.cholesky.pivots import factor_or_breakdown
from tilerank.pipelines.engine.groups import publish_group
from tilerank.pipelines.engine.operation import labels
from tilerank.pipelines.engine.planner import Planner
from tilerank.pipelines.engine.stage import Epilogue, Operand, Stage, Target
from tilerank.pipelines.linalg.checks import check_hermitian, probe_vectors, probes
from tilerank.pipelines.linalg.job import LinalgJob
from tilerank.pipelines.linalg.staging import in_blocks
from tilerank.pipelines.matrix import Matrix
from tilerank.storage.core import grid
from tilerank.storage.core.view import View, Window, cover, read
from tilerank.storage.fs.paths import Place
from tilerank.storage.stores.cholesky import LowerTriangle, member_name

_PIECE = 2**20
_WIDEST = 8
"""The widest block column, in chunks. The solves, which run on the host, grow with the width."""


class DenseCholeskyJob(LinalgJob):
    def attempt(self, planner: Planner) -> Window:
        """Choose the width of the block columns, and check that every step fits in memory.

        Wider columns are read fewer times, but each task holds one square of that width.
        """
        size, free = len(self.matrix), planner.free()
        self.side = grid.chunk_edge(size, self.dtype.itemsize)
        most = min(size / 6, (max(0, free.budget) / free.cores / self.dtype.itemsize / 8) ** 0.5)
        self.width = self.side * int(np.clip(most // self.side, 1, _WIDEST))
        window = in_blocks(planner.readable(self.inputs[0]), planner, (self.width, self.width))
        with self.rehearsal(planner) as trial:
            self.planned(trial, probes(matrix := Matrix(window, 2), probe_vectors(matrix)))
            self._columns(window, trial)
        return window

    def produce(self, window: Window) -> Place:
        self.run(window)
        check_hermitian(Matrix(window, 2), self.compute)
        stages, named = (
            self._columns(window, self.planner),
            [labels(self.inputs[0], a) for a in (0, 1)],
        )
        return publish_group(self, stages, {**self.about, "shape": window.shape}, named)

    def _columns(self, window: Window, planner: Planner) -> dict[str, Stage]:
        size, blocks, stages = window.shape[0], list[Window](), dict[str, Stage]()
        for number, span in enumerate(columns := grid.cut(range(size), self.width), 1):
            own, below = grid.as_slice(span), slice(span.stop, size)
            done = Matrix(View.of(LowerTriangle(size, self.dtype, blocks)), 2)
            for rows in (own, below)[: 1 + (span.stop < size)]:
                name, entries = f"column {number} of {len(columns)}", window[rows, own]
                pivots = blocks[-1:] if rows is below else []
                chunks = self.side if pivots else len(span), len(span)
                target = Target(self.dtype, chunks=chunks)
                after = _epilogue(name, entries, pivots, span.start, self.side, self.dtype)
                update = done[rows] @ done[own].conj().T
                planner.forget()
                blocks.append(planner.finish(update._expression, replace(target, epilogue=after)))
                stages[member_name(len(stages))] = planner.stages[-1]
        return stages


def _epilogue(
    name: str, entries: Window, pivots: list[Window], start: int, side: int, dtype: DType
) -> Epilogue:
    """Make the epilogue that turns the tiles of an update into tiles of L.

    `pivots` holds the factor of the diagonal block, and is empty for that block itself. Each tile
    spans the whole width of the column.
    """
    (rows, width), size = entries.shape, dtype.itemsize
    flops = rows * width**2 * (4 if dtype.kind == "c" else 1) // (1 if pivots else 3)

    def fused(stage: Stage) -> Stage:
        finish = _solved if pivots else partial(_factored, start)
        cost = stage.cost
        return replace(
            stage,
            name=name,
            kernel=Followed(stage.kernel, len(stage.operands), finish),
            operands=(*stage.operands, Operand(entries), *(Operand(p, None) for p in pivots)),
            target=Target(dtype),
            tiling=replace(stage.tiling, chunks=(side, side)),
            cost=replace(cost, flops=cost.flops + flops, read=cost.read + entries.size * size),
            signature=("cholesky", stage.signature),
        )

    held = min(entries.size, _PIECE) * size + entries.base.profile.memory
    return Epilogue(fused, held + width**2 * size * len(pivots) + side**2 * size, not pivots)


def _remainder(update: Array, entries: Window) -> Array:
    """Subtract the update from K's entries, reading those a piece at a time."""
    values = np.ascontiguousarray(update)
    buffer = allocate(min(entries.size, _PIECE) * values.itemsize)
    workspace = allocate(entries.base.profile.workspace)
    for piece in cover(entries, _PIECE):
        own = read(entries[piece], values.dtype, buffer, workspace)
        np.subtract(own, values[piece], out=values[piece])
    return values


def _solved(update: Array, entries: Window, pivots: Array) -> Array:
    lapack.trsm(pivots, values := _remainder(update, entries))
    return values


def _factored(start: int, update: Array, entries: Window) -> Array:
    """Factor the diagonal block that begins at row `start`, or raise if K is not definite."""
    taken = update.diagonal().real.copy()
    values = _remainder(update, entries)
    if breakdown := factor_or_breakdown(values, values.diagonal().real + taken):
        row, pivot = breakdown
        raise NotPositiveDefiniteError(
            f"K is not positive definite: the pivot of row {start + row:,}, counting from 0, is "
            f"{pivot:.3g}"
            + ", which is within rounding of zero" * (pivot > 0)
            + ". Remove rows that repeat others, or add a nugget to the diagonal"
            + "; or give K in double precision" * (np.finfo(values.dtype).bits == 32)
            + ". The smallest eigenvalue says how much is lacking: eigh(K, 1, which='smallest')."
        )
    for row in range(len(values)):
        values[row, row + 1 :] = 0
    return values
