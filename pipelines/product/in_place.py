"""A short product of arrays in memory is one call of BLAS, where they lie. It needs no search."""

import numpy as np

from tilerank.cluster.blas import PACKED_DEPTH
from tilerank.cluster.budget import Resources
from tilerank.pipelines.engine import rates
from tilerank.pipelines.engine.stage import Cost, Operand, Schedule, Stage, Target, Tiling
from tilerank.pipelines.product.arithmetic import Arithmetic
from tilerank.pipelines.product.kernel import Multiply
from tilerank.pipelines.product.panels import Panels, lent
from tilerank.storage.core.view import Window
from tilerank.units import MiB

LONGEST = 0.5
"""The longest such product in nominal seconds, since it shows no progress and ignores Ctrl-C."""


def plan_in_place(
    left: Window, right: Window, target: Target, resources: Resources
) -> Stage | None:
    (m, inner), n, dtype, cores = left.shape, right.shape[1], target.dtype, resources.cores
    is_here = not (resources.remote or resources.gpu or resources.task_per_core)
    if not (is_here and target.kind == "memory" and dtype.char in "fdFD" and m * inner * n):
        return None
    if target.epilogue or resources.strassen or any(lent(s, dtype) is None for s in (left, right)):
        return None
    arithmetic, triangle = Arithmetic(dtype, dtype), left == right.T and m > 1
    flops = arithmetic.flops * inner * (m * (m + 1) // 2 if triangle else m * n)
    read = (left.size + right.size) * dtype.itemsize
    seconds = flops * np.finfo(dtype).bits / 32 / rates.CORE_FLOPS / cores
    seconds += read * rates.SHARED_STORAGE_SECONDS
    packed = min(inner, PACKED_DEPTH) * dtype.itemsize * (m + n)
    packed = min(packed, 32 * MiB * cores) + 3 * MiB * cores
    # The result is counted too, for a receiver that is not an array.
    memory = m * n * dtype.itemsize + packed + 4 * MiB
    if seconds > LONGEST or memory > resources.budget:
        return None
    return Stage(
        "multiply",
        Multiply(arithmetic, Panels(m, inner, n, read_ahead=False)),
        (Operand(left, (True, False)), Operand(right, (False, True))),
        target,
        Tiling((m, n), (m, n), (m, n), (range(inner),), triangle),
        Schedule(threads=cores, in_order=True),
        Cost(memory, read, seconds, flops, packed),
        "multiply",
        ["one call of BLAS, on the arrays where they lie"],
    )
