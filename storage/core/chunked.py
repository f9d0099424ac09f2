"""Windows of a matrix that is produced a chunk at a time."""

from abc import abstractmethod

from tilerank.buffers import Array, Shape
from tilerank.storage.core.grid import overlaps
from tilerank.storage.core.source import Source


class ChunkedSource(Source):
    chunks: Shape

    @abstractmethod
    def fill(self, i: int, j: int, rows: range, cols: range, out: Array, workspace: Array) -> None:
        """Fill `out` with the given rows and columns of one chunk."""

    def read_into(self, rows: range, cols: range, out: Array, workspace: Array) -> None:
        for i, inner_rows, down in overlaps(rows, self.chunks[0]):
            for j, inner_cols, across in overlaps(cols, self.chunks[1]):
                self.fill(i, j, inner_rows, inner_cols, out[down, across], workspace)
