"""Exact products of integers of one byte in single precision, where possible two to a float.

By Cauchy and Schwarz, no partial sum of a row of A with a column of B exceeds the product of their
norms, in whatever order BLAS adds. Up to 2²⁴, single precision is therefore exact. Below 2¹¹, one
row plus 2¹² times another gives both of their sums in one float, for half the arithmetic.
"""

from math import sqrt

import numpy as np

from tilerank.buffers import Array, allocate, carve, is_column_major, pieces
from tilerank.cluster import blas
from tilerank.storage.core.grid import as_slice, cut
from tilerank.units import MiB

DEEPEST = 2048
"""The greatest depth of a panel."""
MEMORY = 14 * MiB
_ROWS, _COLS = 1024, 1024
"""The most rows and columns in one call of BLAS."""
_SHIFT = 2**12
_SHALLOWEST = 256
"""With fewer terms than this, taking the sums apart costs what sharing saves."""
_SINGLE = np.dtype("f4")


class SmallIntegers:
    """An exact multiplier of small integers.

    The panels are float32, and C is float32 or float64.
    """

    def __init__(self) -> None:
        self.shared, self.sums = (allocate(4 * _ROWS * side) for side in (DEEPEST, _COLS))

    def add(self, a: Array, b: Array, c: Array, is_upper: bool = False) -> None:
        """C += A B, or if `is_upper`, at least on and above its diagonal."""
        rows = _largest_norm(a)
        bound, half = rows * (rows if is_upper else _largest_norm(b.T)), len(b) // 2
        would_share = _SHIFT / 2 <= bound < _SHIFT / 2 * (half // _SHALLOWEST * 2)
        if would_share or bound > 2**24:
            self.add(a[:, :half], b[:half], c, is_upper)
            self.add(a[:, half:], b[half:], c, is_upper)
        else:
            shares = bound < _SHIFT / 2 and len(b) >= _SHALLOWEST
            (self._triangle if is_upper else self._rectangle)(a, b, c, shares)

    def _triangle(self, a: Array, b: Array, c: Array, shares: bool) -> None:
        if len(c) <= _ROWS // 4:
            self._rectangle(a, b, c, shares)
            return
        top, rest = slice(len(c) // 2), slice(len(c) // 2, None)
        self._rectangle(a[top], b[:, rest], c[top, rest], shares)
        for span in (top, rest):
            self._triangle(a[span], b[:, span], c[span, span], shares)

    def _rectangle(self, a: Array, b: Array, c: Array, shares: bool) -> None:
        for rows in map(as_slice, cut(range(len(a)), _ROWS * (1 + shares))):
            left, pairs = a[rows], len(a[rows]) // 2 * shares
            if pairs:  # The last rows go into the first.
                low, high = left[:-pairs], left[-pairs:]
                shape = low.shape[:: -1 if is_column_major(a) else 1]
                left = carve(self.shared, shape, _SINGLE)
                left = left.T if is_column_major(a) else left
                np.multiply(high, _SHIFT, out=left[:pairs])
                left[:pairs] += low[:pairs]
                left[pairs:] = low[pairs:]
            for cols in map(as_slice, cut(range(b.shape[1]), _COLS)):
                out = c[rows, cols]
                sums = carve(self.sums, (len(left), out.shape[1]), _SINGLE)
                blas.gemm(left, b[:, cols], sums, adds=False)
                for band, _ in pieces((pairs, out.shape[1]), 2**16):
                    both = sums[:pairs][band]
                    upper = np.rint(both * (1 / _SHIFT))
                    out[len(left) :][band] += upper
                    both -= np.multiply(upper, _SHIFT, out=upper)
                out[: len(left)] += sums


def _largest_norm(rows: Array) -> float:
    """Return the largest norm of any row, with a margin for its own rounding."""
    return 1.001 * sqrt(np.einsum("ij,ij->i", rows, rows).max())
