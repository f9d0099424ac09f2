"""Concatenation as NumPy defines it: its axes, and the shapes that may be joined."""

from collections.abc import Sequence

from tilerank.errors import ShapeError
from tilerank.pipelines.algebra.concatenation import joined
from tilerank.pipelines.algebra.statistics import checked_axis
from tilerank.pipelines.operands import Lazy


def concatenated(parts: Sequence[Lazy], axis: int = 0, by_name: bool = True) -> Lazy:
    if not parts or not all(part.ndim == parts[0].ndim > 0 for part in parts):
        raise ShapeError(
            f"Cannot concatenate shapes {[part.shape for part in parts]}. Give matrices alone or "
            "vectors alone; v[None] makes a vector a row, and v[:, None] a column."
        )
    axis = checked_axis(axis, parts[0].ndim)
    views = [part._expression.T if axis else part._expression for part in parts]
    if odd := next(
        (p for p, v in zip(parts, views, strict=True) if v.shape[1] != views[0].shape[1]), None
    ):
        raise ShapeError(
            f"Cannot concatenate shapes {parts[0].shape} and {odd.shape} along axis {axis}: the "
            "other axis must have one length. Check axis=, or transpose a part with .T."
        )
    whole = joined(views, by_name)
    return Lazy(whole.T if axis else whole, parts[0].ndim)
