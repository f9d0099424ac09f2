"""How a matrix is cut into blocks."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tilerank.buffers import Array, Shape
from tilerank.caching import cached_property


@dataclass(frozen=True)
class BlockGrid:
    row_edges: tuple[int, ...]
    """The first row of each row of blocks, and then the number of rows."""
    col_edges: tuple[int, ...]

    @staticmethod
    def regular(shape: Shape, block: Shape) -> BlockGrid:
        rows, cols = ((*range(0, n, side), n) for n, side in zip(shape, block, strict=True))
        return BlockGrid(rows, cols)

    @staticmethod
    def even(shape: Shape, counts: Shape) -> BlockGrid:
        rows, cols = (
            tuple(n * i // count for i in range(count + 1))
            for n, count in zip(shape, counts, strict=True)
        )
        return BlockGrid(rows, cols)

    @property
    def shape(self) -> Shape:
        """The shape of the matrix."""
        return self.row_edges[-1], self.col_edges[-1]

    @property
    def counts(self) -> Shape:
        return len(self.row_edges) - 1, len(self.col_edges) - 1

    @property
    def blocks(self) -> int:
        return self.counts[0] * self.counts[1]

    @property
    def is_square(self) -> bool:
        return self.row_edges == self.col_edges

    @cached_property
    def block(self) -> Shape:
        """The greatest height and the greatest width of a block."""
        heights, widths = self.sides
        return int(heights.max()), int(widths.max())

    @property
    def sides(self) -> tuple[Array, Array]:
        """The heights as a column and the widths as a row, to broadcast over the grid."""
        return np.diff(self.row_edges)[:, None], np.diff(self.col_edges)[None, :]

    def span(self, rows: range, cols: range) -> tuple[slice, slice]:
        """Return the matrix's rows and columns that a rectangle of blocks covers."""
        down = slice(self.row_edges[rows.start], self.row_edges[rows.stop])
        return down, slice(self.col_edges[cols.start], self.col_edges[cols.stop])

    def block_shape(self, i: int, j: int) -> Shape:
        return self.row_edges[i + 1] - self.row_edges[i], self.col_edges[j + 1] - self.col_edges[j]
