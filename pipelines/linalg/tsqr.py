"""R and Qᴴ B from A = Q R, for a tall A, by Householder reflections in double precision.

Each task takes its rows into a triangle, a panel at a time. The triangles, stacked, are the rows of
the next round (Demmel, Grigori, Hoemmen and Langou 2012).
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from tilerank.buffers import Array, DType, allocate, carve, copy_into
from tilerank.cluster.lapack import REFLECTORS
from tilerank.pipelines.engine import rates
from tilerank.pipelines.engine.expression import Expression
from tilerank.pipelines.engine.operation import Operation
from tilerank.pipelines.engine.planner import Planner
from tilerank.pipelines.engine.stage import Operand, Task
from tilerank.pipelines.linalg.checks import check_finite
from tilerank.pipelines.linalg.staging import in_panels
from tilerank.pipelines.linalg.sweep import Sweep
from tilerank.storage.core.grid import as_slice, cut
from tilerank.storage.core.stacked import stacked
from tilerank.storage.core.view import View, Window, read
from tilerank.units import MiB

_CACHED = 1024
"""The rows that the CPU reflects at once, or more if they are short."""


class Triangle(Operation):
    is_heavy, name = True, "a QR decomposition"

    def __init__(self, a: Expression, b: Expression) -> None:
        dtype = np.result_type(a.dtype, b.dtype, np.float64)
        super().__init__((a.shape[1], a.shape[1] + b.shape[1]), dtype, (a, b))

    def read(self, view: Expression, planner: Planner) -> Window:
        a, b = (in_panels(side, planner) for side in self.children)
        (n, width), size = self.shape, self.dtype.itemsize
        flops = (8 if self.dtype.kind == "c" else 2) * n * (2 * width - n)
        step = 2**16 if planner.workers.gpu else max(_CACHED, 2**16 // width)
        while True:
            held = (n + 2 * REFLECTORS) * width * size, width * (size + a.dtype.itemsize + 1)
            on_card = 5 * held[0] + MiB // 16, 5 * width * size
            sweep = Sweep(
                *("qr", a, [Operand(b, (False, True))], partial(_Reflect, self.dtype, step)),
                *(self.shape, self.dtype, on_card if planner.workers.gpu else held, flops),
                *(4 * flops / rates.CORE_FLOPS, (2 * n, max(2 * n, a.shape[0])), on_card),
            )
            planner.add(stage := sweep.stage(planner))
            if len(stage.outputs) == 1:
                return view.over(stage.outputs[0])
            both = stacked([*map(View.of, stage.outputs)], self.dtype)
            a, b = both[:, :n], both[:, n:]


@dataclass(frozen=True)
class _Reflect:
    dtype: DType
    step: int
    height: int

    def __call__(self, task: Task) -> Array:
        sides, size = {"A": task.operands[0].T, "b": task.operands[1]}, self.dtype.itemsize
        (rows, n), width = sides["A"].shape, len(task.tile.cols)
        top, height = np.zeros((n, width), self.dtype, "F"), min(self.height, rows)
        buffers = {k: allocate(height * s.shape[1] * s.dtype.itemsize) for k, s in sides.items()}
        workspace = allocate(max(side.base.profile.workspace for side in sides.values()))
        reflected = allocate(min(height, self.step) * width * size)
        for span in cut(range(rows), height):
            a, b = (
                read(side[as_slice(span), :], side.dtype, buffers[name], workspace)
                for name, side in sides.items()
            )
            for part in map(as_slice, cut(range(len(span)), self.step)):
                panel = carve(reflected, (width, len(a[part])), self.dtype).T
                for name, values, place in ("A", a, panel[:, :n]), ("b", b, panel[:, n:]):
                    check_finite(values[part], name, task.inner.start + span[part].start)
                    copy_into(place, values[part])
                task.device.update_qr(top, panel)
                task.tick(len(panel) / rows)
        return top
