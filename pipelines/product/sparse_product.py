"""A product of two sparse matrices that is so empty itself that it is computed as its entries."""

from collections.abc import Iterator
from math import prod

import numpy as np

from tilerank.buffers import Array, DType, pieces
from tilerank.pipelines.engine import rates
from tilerank.pipelines.engine.casting import cast, does_not_fit
from tilerank.pipelines.engine.expression import Expression, sources
from tilerank.pipelines.engine.planner import Planner
from tilerank.pipelines.product.operation import Product, halves
from tilerank.pipelines.product.source import ProductSource
from tilerank.storage.core.grid import as_slice
from tilerank.storage.core.source import Source
from tilerank.storage.core.view import View, Window, load
from tilerank.storage.sparse import band
from tilerank.storage.sparse.band import Band
from tilerank.storage.sparse.listed import Listed
from tilerank.storage.sparse.selected import selected
from tilerank.storage.sparse.source import Sparse, bands, likely_entries, most_entries

_FULLEST = 1 / 200
_SMALLEST = 2**22
"""Below so many positions, dense tiles are quick enough."""


def stays_sparse(left: Expression, right: Expression) -> bool:
    """Tell whether a large product would be sparse, if the operands' entries were spread evenly."""
    if not (left.base.is_sparse and right.base.is_sparse):
        return False
    fill = left.shape[1] * _density(left) * _density(right)
    return left.shape[0] * right.shape[1] >= _SMALLEST and 0 < fill < _FULLEST


def _density(view: Expression) -> float:
    """Return the density of the fullest sparse source. An unknown one, as of a dask array, is 1."""

    def share(source: Source) -> float:
        if isinstance(source, Listed):
            return max(1, source.batches * source.batch_size) / max(1, prod(source.shape))
        return (
            max(1, source.entries) / max(1, prod(source.shape)) if isinstance(source, Sparse) else 1
        )

    return max((share(source) for source in sources(view) if source.is_sparse), default=1)


class SparseProduct(Product):
    """A lazy product that is read as sparse.

    Into a dense result, it is written as any product is.
    """

    is_sparse = True

    def read(self, view: Expression, planner: Planner) -> Window:
        if not (planner.driver and view.size):
            return super().read(view, planner)
        left, right = (planner.by_rows(planner.read(side)) for side in halves(view))
        return View.of(_Entries(left, right, self.dtype))


class _Entries(Sparse):
    """A sparse source of a product's entries.

    Each group of the left operand's rows takes a pass over the rows of the right operand that it
    meets.
    """

    def __init__(self, left: Window, right: Window, dtype: DType) -> None:
        self.children, self.shape = (left, right), (left.shape[0], right.shape[1])
        self.dtype, self.name, self.key = dtype, "the product", object()
        self.work = np.result_type(left.dtype, right.dtype, np.float64)
        length = max(1.0, likely_entries(right) / right.shape[0])
        self.group = max(1, int(band.SIZE / length))
        memory = band.SIZE * (160 + 8 * self.work.itemsize) + left.base.profile.memory
        memory += min(side.base.profile.memory for side in (left, right))
        self.describe_over(
            [left, right], int(4 * (likely_entries(left) * length + band.SIZE)), memory
        )
        self.entry_seconds += rates.SORT_SECONDS

    def identity(self) -> str:
        return f"sparse product {self.dtype}"

    def bands(self, rows: range, cols: range) -> Iterator[Band]:
        left, right = self.children[0][as_slice(rows), :], self.children[1][:, as_slice(cols)]
        most = _magnitude(left) * _magnitude(right) * min(left.shape[1], most_entries(left))
        if not most < (2**53 if self.dtype.kind in "iu" else np.inf):
            yield from self._by_dense_tiles(left, right)
            return
        done = 0
        for each in bands(left):
            for first, last in band.row_groups(each.indptr, self.group):
                top, done, low = max(done, each.top + first), each.top + last, 0
                while low < (done - top) * len(cols):  # A row that goes on is taken whole.
                    keys, sums, low = self._next_entries(left[top:done, :], right, low)
                    i, j = np.divmod(keys[sums != 0], len(cols))
                    yield from band.from_sorted(i + top, j, self._rounded(sums[sums != 0]))

    def _next_entries(self, left: Window, right: Window, low: int) -> tuple[Array, Array, int]:
        """Compute up to a band of entries from row-major position `low`.

        Return their positions, their values, and the position at which to go on.
        """
        keys, sums, width = np.empty(0, np.int64), np.empty(0, self.work), right.shape[1]
        high = left.shape[0] * width
        for starts, factors, begins, lengths, b in self._row_pairs(left, right):
            lengths = lengths * ((starts < high) & (starts + width > low))
            ends = np.append(0, lengths.cumsum())
            for first, last in band.row_groups(ends, band.SIZE):
                some = slice(first, last)
                at = np.repeat(begins[some] - ends[some], lengths[some])
                at += np.arange(ends[first], ends[last])
                places = np.repeat(starts[some], lengths[some]) + b.indices[at]
                terms = np.repeat(factors[some], lengths[some]) * b.data[at]
                wanted = (places >= low) & (places < high)
                more = np.append(keys, places[wanted]), np.append(sums, terms[wanted])
                keys, sums = band.summed(*more, self.name, "stable")
                if len(keys) > band.SIZE:
                    high, keys, sums = int(keys[band.SIZE]), keys[: band.SIZE], sums[: band.SIZE]
        return keys, sums, high

    def _row_pairs(
        self, left: Window, right: Window
    ) -> Iterator[tuple[Array, Array, Array, Array, Band]]:
        """Pair entries of the left operand with the rows of the right operand that they multiply.

        Each item holds the row-major position of each entry's row in the product, the entry's
        value, the start and length of its row on the right, and the band that holds those rows.
        """
        for a in bands(left):
            order = np.argsort(a.indices, kind="stable")
            used, inner = np.unique(a.indices[order], return_inverse=True)
            starts, factors = a.rows[order] * right.shape[1], a.data[order].astype(self.work)
            for b in bands(selected(right, used)):
                own = slice(*inner.searchsorted([b.top, b.stop]))
                met = inner[own] - b.top
                yield starts[own], factors[own], b.indptr[met], np.diff(b.indptr)[met], b

    def _rounded(self, sums: Array) -> Array:
        if not np.isfinite(sums).all():
            raise does_not_fit("A value of the product", self.work)
        return sums.astype(bool) if self.dtype.kind == "b" else cast(sums[None], self.dtype).ravel()

    def _by_dense_tiles(self, left: Window, right: Window) -> Iterator[Band]:
        """Compute the entries from dense tiles.

        This serves NaN and infinity, which fill whole rows and columns, and integers past 2⁵³.
        """
        dense = View.of(ProductSource(left, right, self.dtype, None))
        for down, across in pieces(dense.shape, band.SIZE):
            i, j = np.nonzero(values := load(dense[down, across]))
            yield from band.from_sorted(i + down.start, j + across.start, values[i, j])


def _magnitude(window: Window) -> float:
    sizes = (
        abs(each.data.astype(np.result_type(each.data, float))).max() for each in bands(window)
    )
    return float(np.max([0, *sizes]))
