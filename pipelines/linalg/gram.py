"""Aᵀ conj(A Q), for a tall A and a few columns Q, from one read of A."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

import numpy as np

from tilerank.buffers import Array, DType, allocate, empty
from tilerank.pipelines.engine import costs, rates
from tilerank.pipelines.engine.expression import Expression
from tilerank.pipelines.engine.operation import Operation
from tilerank.pipelines.engine.planner import Planner
from tilerank.pipelines.engine.stage import Operand, Stage, Target, Task
from tilerank.pipelines.linalg.sweep import Sweep
from tilerank.pipelines.matrix import Matrix
from tilerank.pipelines.product.sparse_kernel import add_product, offset_vectors
from tilerank.pipelines.product.summing import plan_sum
from tilerank.storage.core.grid import as_slice, cut
from tilerank.storage.core.view import View, Window, cover, read, read_into
from tilerank.storage.sparse import band
from tilerank.storage.sparse.mapped import sparse_part
from tilerank.storage.sparse.source import bands, is_by_rows, likely_entries, sparse
from tilerank.units import KiB

_PIECE = 2**20
_LONGEST_SUM = 2**17
"""The rows of a sparse matrix that one task adds up, one after another."""


class Gram(Operation):
    is_heavy, name = True, "a Gram product"

    def __init__(self, a: Expression, q: Expression) -> None:
        super().__init__(q.shape, q.dtype, (a, q))

    def write(self, view: Expression, target: Target, planner: Planner) -> Window:
        a, q = map(planner.read, self.children)
        if not (stage := _in_one_read(a, q, planner)):
            matrix = Matrix(a, 2)
            return planner.finish((matrix.T @ (matrix @ Matrix(q, 2)).conj())._expression, target)
        planner.add(stage)
        return planner.add(plan_sum([*map(View.of, stage.outputs)], target, planner.free()))


def _in_one_read(a: Window, q: Window, planner: Planner) -> Stage | None:
    """Plan a stage that reads A once.

    Return None if A is compressed, if it is sparse and stored by columns, or if no panel of whole
    rows fits.
    """
    (rows, cols), width, dtype, entries = a.shape, q.shape[1], q.dtype, sparse_part(a)
    if hasattr(a.base, "plan_product") or (entries and not is_by_rows(entries)):
        return None
    size, flops = dtype.itemsize, (16 if dtype.kind == "c" else 4) * width
    held = 2 * q.size * size + 64 * KiB, (cols + 2 * width) * size
    seconds = flops * cols * np.finfo(dtype).bits / 32 / rates.CORE_FLOPS
    sweep = Sweep(
        *("gram", a, [Operand(q, None)], partial(_Dense, dtype), q.shape, dtype, held),
        *(flops * cols, seconds, (1, rows), held),
    )
    if entries:
        each, longest = likely_entries(entries) / rows, max(_LONGEST_SUM, 4 * cols)
        # Joining a divided row holds one more band, which may be longer by a row.
        fixed = 3 * q.size * size + (band.SIZE + 2 * cols) * (8 + 2 * size)
        fixed += 2 * min(rows, longest) * size
        sweep = replace(
            sweep,
            kernel=partial(_Sparse, dtype),
            memory=(fixed, 3 * width * size),
            flops=flops * each,
            seconds=each * (width * size / rates.SPARSE_FLOPS + sparse(entries).entry_seconds),
            lengths=(1, longest),
            on_card=None,
            entries=entries,
        )
    with suppress(costs.NoRoomError):
        if (stage := sweep.stage(planner)).cost.read < 1.5 * costs.read_once(entries or a)[0] + 1:
            return stage
    return None


@dataclass(frozen=True)
class _Dense:
    """The kernel for a dense A.

    It holds a panel as separate pieces, since a chunk is read fastest into a buffer of its own.
    """

    dtype: DType
    height: int

    def __call__(self, task: Task) -> Array:
        a, device, size = task.operands[0].T, task.device, self.dtype.itemsize
        q = device.upload(_row_major(task.operands[1], self.dtype))
        total = device.zeros(q.shape, self.dtype)
        buffer = allocate(min(self.height, a.shape[0]) * a.shape[1] * size)
        workspace = allocate(a.base.profile.workspace)

        def add(panel: Window) -> None:
            places, pieces = cover(panel, _PIECE), []
            starts = accumulate((panel[place].size * size for place in places), initial=0)
            image = device.zeros((panel.shape[0], q.shape[1]), self.dtype)
            for (rows, cols), start in zip(places, starts, strict=False):
                values = read(panel[rows, cols], self.dtype, buffer[start:], workspace)
                pieces.append(device.upload(values))
                device.gemm(pieces[-1], q[cols], image[rows])
            image = image.conj() if self.dtype.kind == "c" else image
            for (rows, cols), piece in zip(places, pieces, strict=True):
                device.gemm(piece.T, image[rows], total[cols])

        for span in cut(range(a.shape[0]), self.height):
            add(a[as_slice(span), :])
            task.tick(len(span) / a.shape[0])
        return device.download(total)


@dataclass(frozen=True)
class _Sparse:
    """The kernel for A = S + u vᵀ, where S is sparse and the optional second term centres it."""

    dtype: DType
    height: int

    def __call__(self, task: Task) -> Array:
        a, q = task.operands[0].T, _row_major(task.operands[1], self.dtype)
        entries, total = sparse_part(a), np.zeros_like(q)
        assert entries is not None
        share, is_centred = 1 / max(1.0, likely_entries(entries)), entries != a
        if is_centred:
            u, v = offset_vectors(a, self.dtype)
            shift, weighted, unmet = v @ q, 0, (abs(u) ** 2).sum(dtype=float)
        for whole in band.whole_rows(bands(entries)):
            for span in cut(range(whole.stop - whole.top), self.height):
                part = whole.part(span.start, span.stop)
                add_product(part, q, image := np.zeros((len(span), q.shape[1]), self.dtype))
                if is_centred:  # Both terms see the same rounded image, so its error cancels.
                    image += (own := u[part.top : part.stop])[:, None] * shift
                    weighted += (own @ image.conj()).astype(np.result_type(shift, float))
                    unmet -= (abs(own) ** 2).sum(dtype=float)
                add_product(part, image.conj(), total, transposed=True)
            task.tick(len(whole.data) * share)
        if is_centred:
            total += v[:, None] * (weighted + unmet * shift.conj()).astype(self.dtype)
        return total


def _row_major(window: Window, dtype: DType) -> Array:
    read_into(window, values := empty(window.shape, dtype), allocate(window.base.profile.workspace))
    return values
