"""Adding up the partial products of a split inner dimension."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilerank.buffers import Array, DType, pieces
from tilerank.cluster.budget import Resources
from tilerank.cluster.executor import Tick
from tilerank.pipelines.engine.casting import cast, does_not_fit
from tilerank.pipelines.engine.copying import plan_elementwise
from tilerank.pipelines.engine.stage import Stage, Target, Task
from tilerank.pipelines.product.integers import unwrapped
from tilerank.storage.core.view import Window, load


@dataclass(frozen=True)
class Sum:
    dtype: DType

    def __call__(self, task: Task) -> Array:
        operands, tick = task.operands, task.tick
        total = _added(operands, _wide(self.dtype), tick)
        if self.dtype.kind not in "iu":
            return cast(total, self.dtype)
        wrapped = _added(operands, operands[0].dtype, lambda _: tick(0))
        out = np.empty(total.shape, self.dtype)
        for piece in pieces(out.shape):
            out[piece] = unwrapped(wrapped[piece], total[piece], self.dtype)
        return out


def _wide(dtype: DType) -> DType:
    return dtype if dtype.kind == "b" else np.result_type(dtype, np.float64)


def _added(parts: Sequence[Window], dtype: DType, tick: Tick) -> Array:
    total = load(parts[0], dtype)
    for part in parts[1:]:
        try:
            with np.errstate(over="raise"):
                total += load(part, dtype)
        except FloatingPointError:
            raise does_not_fit("A value of the product", dtype) from None
        tick(1 / len(parts))
    return total


def plan_sum(parts: Sequence[Window], target: Target, resources: Resources) -> Stage:
    entry = (3 if target.dtype.kind in "iu" else 2) * _wide(target.dtype).itemsize
    return plan_elementwise("sum", Sum(target.dtype), parts, entry, target, resources)
