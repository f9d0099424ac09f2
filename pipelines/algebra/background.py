"""What elementwise steps make of the zeros of sparse operands, as far as is known without data.

It decides only how a result is computed. The values of the vectors are looked at when it runs.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilerank.buffers import Array, Shape
from tilerank.errors import TilerankError
from tilerank.pipelines.algebra.steps import Cast, Step
from tilerank.pipelines.engine.expression import Expression

_CENTRING = (
    np.add,
    np.subtract,
    np.multiply,
    np.divide,
    np.negative,
    np.isnan,
    np.isfinite,
    np.where,
)
"""The steps of centring, scaling and imputing. Others might make a zero dwarf the entries."""


@dataclass(frozen=True)
class Background:
    value: Array
    """The result where no sparse operand has an entry, taking every broadcast value to be 2."""
    axis: int | None = None
    """The axis along which the vectors lie, up to the nearest sparse operands."""
    is_centring: bool = True

    @property
    def is_zero(self) -> bool:
        return not self.value.any()


def background(view: Expression) -> Background | None:
    """Return the value that an expression has between its stored entries, or None if it is
    dense."""
    found: Background | None = getattr(view.base, "background", None)
    if found is None:
        return Background(np.zeros((1, 1), view.dtype)) if view.base.is_sparse else None
    return found if found.axis is None else replace(found, axis=found.axis ^ view.transposed)


def after(step: Step, operands: Sequence[Expression], shape: Shape) -> Background | None:
    values, axes = [], set[int | None]()
    is_centring = step.function in _CENTRING or isinstance(step.function, Cast)
    if not any(each.shape == shape and background(each) for each in operands) or shape == (1, 1):
        return None
    for each in operands:
        if each.shape != shape:
            values.append(np.full((1, 1), 2).astype(each.dtype))
            axes.add(None if each.size == 1 else int(each.shape[0] == 1))
        elif (own := background(each)) is None:
            return None
        else:
            values.append(own.value)
            axes.add(None if own.is_zero else own.axis)
            is_centring &= own.is_zero or own.is_centring
    if step.function is np.divide and step.arguments[1] is None and operands[-1].shape == shape:
        is_centring = False
    try:
        with np.errstate(all="ignore"):
            value = step(values)
    except TilerankError:
        return None
    axis, *others = axes - {None} or [None]
    return None if others else Background(value, axis, is_centring)
