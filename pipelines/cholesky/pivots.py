"""Factor a diagonal block, and find the first pivot that shows K not to be positive definite."""

import numpy as np

from tilerank.buffers import Array
from tilerank.cluster import lapack


def factor_or_breakdown(block: Array, entries: Array) -> tuple[int, float] | None:
    """Factor the block's lower triangle in place. If that fails, return the row and its pivot.

    `entries` is K's own diagonal, before any update. A pivot fails if it is not positive, or is so
    small beside its entry that it could be a rounding error.
    """
    positive, roots = lapack.potrf(block), block.diagonal().real
    least = 4 * np.finfo(block.dtype).eps * entries
    is_sound = (np.arange(len(block)) < positive) & (roots**2 > least)
    if is_sound.all():
        return None
    row = int(is_sound.argmin())
    # Where LAPACK stops, it leaves the pivot itself in place of its square root.
    return row, roots.item(row) ** (2 if row < positive else 1)
