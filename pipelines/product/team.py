"""All cores on one tile: they share each step, and rows are written while later ones are summed.

Each calls BLAS on one thread, since BLAS's own threads would spin while the others read and write.
"""

import threading
from collections.abc import Callable
from itertools import product

from tilerank.buffers import Array, Shape
from tilerank.cluster import blas
from tilerank.pipelines.engine.stage import Tile
from tilerank.sharing import share
from tilerank.storage.core.grid import as_slice, cut
from tilerank.units import ceil_div


def shared_gemm(a: Array, b: Array, c: Array, adds: bool, threads: int) -> None:
    """Compute C += A B, or C = A B, with a nearly square part of C for each thread."""
    rows, cols = c.shape
    grids = ((down, threads // down) for down in range(threads, 0, -1) if not threads % down)
    grid = min(grids, key=lambda grid: rows / grid[0] + cols / grid[1])
    cuts = (
        map(as_slice, cut(range(n), ceil_div(n, k))) for n, k in zip(c.shape, grid, strict=True)
    )
    share(lambda at: blas.gemm(a[at[0]], b[:, at[1]], c[at], adds), list(product(*cuts)), threads)


class TileProgress:
    """How much of a tile has been summed.

    The first thread that asks for a piece sums the whole tile, and the others wait only for their
    own pieces.
    """

    def __init__(self) -> None:
        self.first, self.changed = threading.Lock(), threading.Condition()
        self.reach: Shape = 0, 0
        self.error: BaseException | None = None

    def reached(self, rows: int, cols: int) -> None:
        """Announce that the tile's first `rows` × `cols` sums are complete."""
        with self.changed:
            self.reach = rows, cols
            self.changed.notify_all()

    def wait_for(self, piece: Tile, summing: Callable[[], object]) -> None:
        """Wait until a piece is complete.

        The first caller runs `summing`, which is not kept, since that would make a cycle in which
        the tile outlived its task.
        """

        def is_ready() -> bool:
            return piece.rows.stop <= self.reach[0] and piece.cols.stop <= self.reach[1]

        if self.first.acquire(blocking=False):
            try:
                summing()
            except BaseException as error:
                self.error = error
                self.reached(0, 0)
        with self.changed:
            self.changed.wait_for(lambda: self.error or is_ready())
        if self.error:
            raise self.error
