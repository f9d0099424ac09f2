"""Put nearby points next to each other, so that blocks of distant ones have low rank."""

from collections.abc import Callable, Sequence
from math import log2

import numpy as np

from tilerank.buffers import Array
from tilerank.storage.core.gathered import gathered
from tilerank.storage.core.view import Window
from tilerank.units import ceil_div


def cluster_order(points: Array, edges: Sequence[int]) -> Array:
    """Split the points along their longest extent, again and again, at the edges of blocks.

    The first half of a split takes a power of two of blocks, so the order serves blocks that are
    two, four or eight times as large equally well.
    """
    order: Array = np.arange(len(points), dtype=np.int32 if len(points) < 2**31 else np.int64)
    pending = [(0, len(edges) - 1)]
    while pending:
        first, last = pending.pop()
        if last - first > 1:
            members = order[edges[first] : edges[last]]
            coordinates = np.ascontiguousarray(points[members].T)
            axis = np.argmax(coordinates.max(axis=1) / 2 - coordinates.min(axis=1) / 2)
            members[:] = members[np.argsort(coordinates[axis], kind="stable")]
            middle = first + (1 << ((last - first - 1).bit_length() - 1))
            pending += [(first, middle), (middle, last)]
    return order


def even_sides(size: int) -> list[int]:
    """Return the side of a block that suits proxy points, then smaller ones for tight limits.

    Each makes about a power of two of blocks, which are then boxes of like shape.
    """
    halvings = max(0, round(log2(size / np.clip(32 * size**0.28, 64, 2048))))
    smallest = ceil_div(size, 2 ** (halvings + 2))
    return [smallest * 4, smallest * 2, smallest] if halvings else [size]


def reordered(window: Window, order: Array, store: Callable[[Window, str], Window]) -> Window:
    """Put the rows and the columns in that order, by two copies that `store` plans in scratch."""
    if window.transposed:
        return reordered(window.T, order, store).T
    columns = store(gathered(window.T, order).T, "order columns")
    return store(gathered(columns, order), "order rows")
