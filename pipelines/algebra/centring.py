"""Steps such as (S − mean) / deviation, as a sparse matrix and an offset that products keep apart.

The offset is what the steps make of zero, and the sparse matrix is what they add to that.
"""

from collections.abc import Sequence

import numpy as np

from tilerank.buffers import Array, DType, Shape
from tilerank.pipelines.algebra.fused import Fused
from tilerank.pipelines.algebra.program import Program
from tilerank.pipelines.algebra.steps import Cast, Step
from tilerank.storage.core.arrays import array_window
from tilerank.storage.core.view import View, Window
from tilerank.storage.sparse.mapped import Offset, SparseMap


def with_offset(
    shape: Shape,
    operands: list[Window],
    program: Program,
    dtype: DType,
    offset: Window | None = None,
) -> Window:
    """Express the program's result as a sparse matrix plus an offset vector.

    By default the offset is the program's value at zero. In rows or columns where it is not, the
    sparse part stores every entry.
    """
    offset = offset or _of_zero(shape, operands, program, dtype)
    first, result = program.inputs, program.outputs[0] + 1
    steps = [(step, tuple(k + (k >= first) for k in slots)) for step, slots in program.steps]
    steps.append((Step.of(np.subtract, [dtype, dtype], None), (result, first)))
    rest = Program(first + 1, steps, [first + len(steps)])
    entries = SparseMap(shape, [*operands, offset], rest, dtype)
    return View.of(Offset(View.of(Fused(shape, operands, program)), View.of(entries), offset))


def standardised(
    window: Window, shift: Array, scale: Array, is_exact: Array, dtype: DType
) -> Window:
    """Return (S − shift) / scale, for a sparse S that is stored by rows and vectors that broadcast.

    Where `is_exact`, the offset is zero and every entry is stored, so that a large shift cancels
    before a product sums it.
    """
    wide = np.result_type(window.dtype, shift)
    steps: Sequence[tuple[Step, tuple[int, ...]]] = [
        (Step.of(np.subtract, [window.dtype, shift.dtype], None), (0, 1)),
        (Step.of(np.divide, [wide, scale.dtype], None), (3, 2)),
        (Step.of(Cast(dtype), [wide], None), (4,)),
    ]
    with np.errstate(all="ignore"):
        offset = ((0 - shift) / scale).astype(dtype)
    offset[is_exact | ~np.isfinite(offset)] = 0
    operands, program = [window, array_window(shift), array_window(scale)], Program(3, steps, [5])
    if offset.any() and (scale == 1).all() and not is_exact.any():
        # The sparse part is then S itself.
        dense = View.of(Fused(window.shape, operands, program))
        return View.of(Offset(dense, window, array_window(offset)))
    if not offset.any():
        return View.of(SparseMap(window.shape, operands, program, dtype))
    return with_offset(window.shape, operands, program, dtype, array_window(offset))


def _of_zero(shape: Shape, operands: list[Window], program: Program, dtype: DType) -> Window:
    """Return the program's value at the sparse zeros as a vector, with 0 where it is not finite."""
    zeros = [array_window(np.zeros((1, 1), o.dtype)) if o.shape == shape else o for o in operands]
    result, end = program.outputs[0], program.inputs + len(program)
    steps = [
        *program.steps,
        (Step.of(np.isfinite, [dtype], None), (result,)),
        (Step.of(np.where, [np.dtype(bool), dtype, 0], None), (end, result)),
    ]
    extent = max((each.shape for each in zeros), key=sum)
    return View.of(Fused(extent, zeros, Program(program.inputs, steps, [end + 1])))
