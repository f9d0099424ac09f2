"""SciPy's sparse arrays and matrices as sources, and the other layouts that it saves."""

from typing import Any

import numpy as np

from tilerank.buffers import DType, Shape
from tilerank.storage.core.arrays import array_window
from tilerank.storage.core.grid import as_slice
from tilerank.storage.core.source import matrix_shape
from tilerank.storage.core.view import View, Window, load
from tilerank.storage.fs.paths import Place
from tilerank.storage.sparse.compressed import compressed, invalid, stated_shape
from tilerank.storage.sparse.listed import Coordinates, Triplets


def sparse_window(matrix: Any, name: str = "the sparse array") -> Window:
    """Wrap a SciPy sparse array. CSR, CSC and COO are read in place, and others become CSR."""
    if len(matrix.shape) != 2:
        matrix = matrix.tocoo().reshape(matrix_shape(matrix.shape, name))
    if matrix.format == "coo":
        vectors = [array_window(v, name) for v in (matrix.row, matrix.col, matrix.data)]
        return View.of(Coordinates(stated_shape(matrix.shape, name), vectors, name))
    matrix = matrix if matrix.format in ("csr", "csc") else matrix.tocsr()
    vectors = [array_window(v, name) for v in (matrix.indptr, matrix.indices, matrix.data)]
    return compressed(matrix.shape, vectors, name, (), matrix.format == "csc")


def no_entries(shape: Shape, dtype: DType) -> Window:
    offsets, none = np.broadcast_to(0, shape[0] + 1), np.empty(0, int)
    return compressed(shape, [*map(array_window, (offsets, none, none.astype(dtype)))], "", ())


class Diagonals(Coordinates):
    """A matrix in DIA form: a vector of offsets, and diagonals of one length laid end to end."""

    def lay_out(self) -> None:
        offsets, data = self.children
        if data.size % max(1, offsets.size) or (data.size and not offsets.size):
            raise invalid(self.name, "its diagonals and offsets differ in number")
        self.spread(data.size)

    def batch(self, number: int) -> Triplets:
        (offsets, data), span = self.children, self.stretch(number)
        diagonal, j = np.divmod(np.arange(span.start, span.stop), data.size // offsets.size)
        i = j - load(offsets, np.dtype(np.int64))[diagonal, 0]
        inside = (i >= 0) & (i < self.shape[0]) & (j < self.shape[1])
        return i[inside], j[inside], load(data[as_slice(span), :])[inside, 0]


class Blocks(Coordinates):
    """A matrix in BSR form: CSR's offsets and indices, and the blocks laid end to end."""

    def __init__(
        self, shape: Shape, vectors: list[Window], name: str, paths: tuple[Place, ...], block: Any
    ) -> None:
        if 0 in (block := stated_shape(block, name)):
            raise invalid(name, "its blocks are empty")
        self.block: Shape = block
        super().__init__(shape, vectors, name, paths)

    def lay_out(self) -> None:
        self.spread(self.children[-1].size)

    def batch(self, number: int) -> Triplets:
        indptr, indices, data = self.children
        span, (height, width) = self.stretch(number), self.block
        offsets = load(indptr, np.dtype(np.int64))[:, 0]
        is_whole = indices.size * height * width == data.size and len(offsets)
        if (
            not is_whole
            or offsets[0]
            or offsets[-1] != indices.size
            or (np.diff(offsets) < 0).any()
        ):
            raise invalid(self.name, "its offsets fall, or do not match its blocks")
        block, inside = np.divmod(np.arange(span.start, span.stop), height * width)
        columns = load(indices[block[0] : block[-1] + 1, :], np.dtype(np.int64))
        i = (offsets.searchsorted(block, "right") - 1) * height + inside // width
        j = columns[block - block[0], 0] * width + inside % width
        return self.checked(i, 0), self.checked(j, 1), load(data[as_slice(span), :])[:, 0]
