"""Put nearby points next to each other, so that blocks of distant ones have low rank."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import xxhash

from tilerank.buffers import Array, allocate
from tilerank.storage.core.grid import as_slice
from tilerank.storage.core.source import ReadProfile, Source
from tilerank.storage.core.view import View, Window, read, resolved
from tilerank.units import round_up

_PIECE = 2**18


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


class Gathered(Source):
    """A window with its columns in another order. Any part of it takes whole rows to read."""

    def __init__(self, window: Window, order: Array) -> None:
        self.window, self.order, base = window, order, window.base
        self.shape, self.dtype, self.name = window.shape, window.dtype, base.name
        self.key, self.in_memory = (window, self.identity()), base.in_memory
        self.paths = base.paths
        grain, width = window.orient(base.profile.grain), self.shape[1]
        height = min(grain[0], 2048, self.shape[0])
        across = min(width, round_up(max(1, _PIECE // height), min(grain[1], 2048)))
        self.piece = height * max(1, _PIECE // (height * across)), across
        piece_bytes = self.piece[0] * across * self.dtype.itemsize
        self.profile = ReadProfile(
            grain=(grain[0], width),
            request=(self.piece[0], width),
            workspace=base.profile.workspace,
            overhead=base.profile.overhead + 2 * piece_bytes + 32 * width,
            retained=base.profile.retained,
            byte_seconds=base.profile.byte_seconds + 0.2e-9,
            unit=base.profile.unit,
        )

    def read_into(self, rows: range, cols: range, out: Array, workspace: Array) -> None:
        (height, width), wanted = self.piece, self.order[as_slice(cols)]
        positions = np.argsort(wanted)
        buffer = allocate(height * width * self.dtype.itemsize)
        cuts = np.searchsorted(wanted[positions], np.arange(width, self.shape[1], width))
        for number, places in enumerate(np.split(positions, cuts)):
            left = number * width
            for top in range(0, len(rows) if len(places) else 0, height):
                part = self.window[as_slice(rows[top : top + height]), left : left + width]
                piece = read(part, self.dtype, buffer, workspace)
                out[top : top + height, places] = piece[:, wanted[places] - left]

    def identity(self) -> str:
        return xxhash.xxh3_128_hexdigest(self.order.data)  # The job's own covers the window.

    def resolved(self, stored: Mapping[Source, Source]) -> Source:
        return Gathered(resolved(self.window, stored), self.order)


def reordered(window: Window, order: Array, store: Callable[[Window, str], Window]) -> Window:
    """Rows and columns in that order, by two passes through scratch: `store` plans each copy."""
    if window.transposed:
        return reordered(window.T, order, store).T
    columns = store(View.of(Gathered(window, order)), "order columns")
    return store(View.of(Gathered(columns.T, order)).T, "order rows")
