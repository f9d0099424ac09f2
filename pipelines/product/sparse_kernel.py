"""One tile of a product with a sparse operand. Its values are those of the dense product.

SciPy's compiled loops are called directly, since only so do they add to an existing result.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilerank.buffers import Array, DType, allocate, carve, pieces
from tilerank.cluster.cpu import CPU
from tilerank.pipelines.engine.stage import Task
from tilerank.pipelines.product import integers
from tilerank.pipelines.product.kernel import Accumulation, Multiply
from tilerank.pipelines.product.mapped import mapped
from tilerank.pipelines.product.panels import Watch
from tilerank.storage.core.arrays import array_window
from tilerank.storage.core.grid import as_slice, cut
from tilerank.storage.core.view import Window, load, read_into
from tilerank.storage.sparse import band
from tilerank.storage.sparse.band import Band
from tilerank.storage.sparse.mapped import Offset, sparse_part
from tilerank.storage.sparse.selected import selected
from tilerank.storage.sparse.source import Sparse, bands, likely_entries
from tilerank.units import ceil_div


def add_product(a: Band, x: Array, y: Array, transposed: bool = False) -> None:
    """Y += A X, or Aᵀ X, for the band's own rows. X and Y are contiguous, and of one dtype."""
    from scipy.sparse import _sparsetools

    assert x.flags.c_contiguous
    assert y.flags.c_contiguous
    assert len(x if transposed else y) == a.stop - a.top
    arrays = a.indptr.astype(a.indices.dtype), a.indices, a.data.astype(y.dtype, copy=False)
    name, columns = "csc_matvec" if transposed else "csr_matvec", y.shape[1]
    sizes = (len(y), len(x), columns)[: 2 + (columns > 1)]
    getattr(_sparsetools, name + "s" * (columns > 1))(*sizes, *arrays, x.ravel(), y.ravel())


def offset_vectors(window: Window, dtype: DType) -> list[Array]:
    """Return u and v for a window of an `Offset`, which is S + u vᵀ."""
    by_row = (vector := window.base.children[2]).shape[0] > 1
    if vector.size > 1:
        vector = vector[as_slice(window.rows), :] if by_row else vector[:, as_slice(window.cols)]
    axis = int(by_row == window.transposed)
    sides = [np.broadcast_to(np.ones(1, dtype), length) for length in window.shape]
    sides[axis] = np.broadcast_to(load(vector, dtype).ravel(), window.shape[axis])
    return sides


def pair_memory(work: DType) -> int:
    """Return the bytes for multiplying two bands: each in two forms, and a strip of their
    product."""
    return band.SIZE * (64 + 6 * work.itemsize)


@dataclass(frozen=True)
class SparseMultiply(Multiply):
    """The kernel of a product with a sparse operand, which always runs on the CPU.

    A dense operand is held `depth` terms at a time.
    """

    def begin(self, task: Task) -> Accumulation:
        left, right = task.operands
        return SparseAccumulation(self, left, right, CPU, task.tick, None)


class SparseAccumulation(Accumulation):
    def accumulate(
        self, left: Window, right: Window, diagonal: bool = False, watch: Watch | None = None
    ) -> Array:
        if isinstance(left.base, Offset):  # (S + u vᵀ) B = S B + u (vᵀ B)
            return self._with_offset(left, right)
        if isinstance(right.base, Offset) or (sparse_part(right) and not sparse_part(left)):
            return self.accumulate(right.T, left.T, False, watch).T
        if not sparse_part(left):
            return Accumulation.accumulate(replace(self, out=None), left, right, False, watch)  # type: ignore[no-any-return]
        total, finite = CPU.zeros((left.shape[0], right.shape[1]), self.work), [True, True]

        def look(is_right: bool, values: Array) -> None:
            if watch and values.size:
                watch(is_right, values)
            elif sparse_part(left if is_right else right):
                finite[is_right] &= bool(np.isfinite(values).all())

        if total.size:
            (self._by_sparse if sparse_part(right) else self._by_dense)(left, right, total, look)
        if not finite[1]:
            self._propagate_nan(left, right, total)
        if not finite[0]:
            self._propagate_nan(right.T, left.T, total.T)
        return total

    @property
    def work(self) -> DType:
        return self.kernel.arithmetic.work

    def _by_dense(self, left: Window, right: Window, total: Array, look: Watch) -> None:
        (inner, width), share = right.shape, 1 / max(1.0, likely_entries(left))
        buffer = allocate(min(inner, self.kernel.panels.depth) * width * self.work.itemsize)
        workspace = allocate(right.base.profile.workspace)
        for slab in cut(range(inner), self.kernel.panels.depth):
            x, part = carve(buffer, (len(slab), width), self.work), left[:, as_slice(slab)]
            read_into(right[as_slice(slab), :], x, workspace)
            for piece in pieces(x.shape):
                look(True, x[piece])
            for each in bands(part.T if left.transposed else part):
                if self.kernel.arithmetic.guarded:
                    look(False, each.data.astype(self.work))
                own = slice(each.top, each.stop)
                terms, sums = (x[own], total) if left.transposed else (x, total[own])
                add_product(each, terms, sums, left.transposed)
                self.tick(len(each.data) * share)

    def _by_sparse(self, left: Window, right: Window, total: Array, look: Watch) -> None:
        from scipy.sparse import _sparsetools

        width, share = total.shape[1], 1 / max(1.0, likely_entries(right))
        for part, cols, b in self._right_blocks(left, right):
            look(True, b.data)
            for rows, inner, a in _blocks(part, self.work):
                look(False, a.data)
                a, own = a.tocsr(), b[inner] if a.shape[1] < b.shape[0] else b
                for strip in map(
                    as_slice, cut(range(a.shape[0]), 2 * band.SIZE // b.shape[1] or 1)
                ):
                    c = (a[strip] if strip.stop - strip.start < a.shape[0] else a) @ own
                    arrays = c.indptr, c.indices + cols.start, c.data, total[rows][strip].ravel()
                    _sparsetools.csr_todense(c.shape[0], width, *arrays)
                    self.tick(0)
            self.tick(len(b.data) * share)
        for _, _, a in _blocks(left, self.work) if self.work.kind == left.dtype.kind else ():
            look(False, a.data)  # Even a value that meets no other may meet an absent zero.

    def _right_blocks(self, left: Window, right: Window) -> Iterator[tuple[Window, slice, Any]]:
        """Each block of the right operand by rows, with the columns of the left that it meets."""
        for inner, cols, b in _blocks(right, self.work):
            if b.shape[0] <= 2 * band.SIZE:
                yield left[:, inner], cols, b.tocsr()
                continue
            used, places = np.unique(b.indices, return_inverse=True)  # Most of its rows are empty.
            b = type(b)((b.data, places, b.indptr), (len(used), b.shape[1]))
            yield selected(left.T, used).T, cols, b.tocsr()

    def _propagate_nan(self, left: Window, right: Window, total: Array) -> None:
        """Write NaN wherever an absent zero of the left operand meets NaN or infinity in the
        right."""
        quiet = self._quiet()
        present = mapped(left, lambda values: values != 0, self.work, self.work)
        odd = mapped(right, lambda values: ~np.isfinite(values), self.work, self.work)
        ones = array_window(np.broadcast_to(np.ones(1, self.work), (1, left.shape[1])))
        for rows, cols in pieces(total.shape, ceil_div(total.size, 4)):
            met = quiet.accumulate(present[rows, :], odd[:, cols]).real
            every = quiet.accumulate(ones, odd[:, cols]).real
            total[rows, cols][met < every] = np.nan * (1 + 1j if self.work.kind == "c" else 1)

    def _with_offset(self, left: Window, right: Window) -> Array:
        sides, entries = offset_vectors(left, self.work), sparse_part(left)
        assert entries is not None
        row = self._quiet().accumulate(array_window(sides[1][None]), right)
        total = self.accumulate(entries, right)
        for down, across in pieces(total.shape):
            total[down, across] += sides[0][down, None] * row[:, across]
        return total

    def _quiet(self) -> "SparseAccumulation":
        return SparseAccumulation(
            self.kernel, self.left, self.right, CPU, lambda _: self.tick(0), None
        )

    def finite_rows(self, window: Window) -> Array:
        if not (part := sparse_part(window)):
            return super().finite_rows(window)
        flags = np.ones(window.shape[0], bool)
        for each in bands(part.T if part.transposed else part):
            flags[(each.indices if part.transposed else each.rows)[~np.isfinite(each.data)]] = False
        return flags

    def magnitude(self, window: Window) -> int:
        if not isinstance(window.base, Sparse):
            return super().magnitude(window)
        stored = bands(window.T if window.transposed else window)
        return max((integers.magnitude(b.data.astype(self.work)) for b in stored), default=0)


def _blocks(window: Window, dtype: DType) -> Iterator[tuple[slice, slice, Any]]:
    """Each band as a SciPy array, with the rows and the columns of the window that it covers."""
    stored = window.T if window.transposed else window
    for each in bands(stored):
        block = each.matrix(stored.shape[1], dtype)
        own, every = slice(each.top, each.stop), slice(0, stored.shape[1])
        yield (every, own, block.T) if window.transposed else (own, every, block)
