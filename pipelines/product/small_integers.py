"""Exact products of integers of one byte in single precision, where possible two to a float.

By Cauchy and Schwarz, no partial sum of a row of A with a column of B exceeds the product of their
norms, in whatever order BLAS adds. Up to 2²⁴, single precision is therefore exact. Below 2¹¹, one
row plus 2¹² times the next gives both of their sums in one float, for half the arithmetic. Without
negative values the sums need no sign, and may reach 2¹².
"""

from collections.abc import Iterator
from math import sqrt

import numpy as np

from tilerank.buffers import Array, allocate, carve, carve_like, is_column_major, pieces
from tilerank.cluster import blas
from tilerank.storage.core.grid import as_slice, cut
from tilerank.units import MiB, ceil_div

DEEPEST = 2048
"""The greatest depth of a panel."""
MEMORY = 14 * MiB
_ROWS, _COLS = 1024, 1024
"""The most rows and columns in one call of BLAS."""
_SHIFT = 2**12
_SHALLOWEST = 256
"""With fewer terms than this, taking the sums apart costs what sharing saves."""
_CACHED = 2**17
_SINGLE = np.dtype("f4")


class SmallIntegers:
    """An exact multiplier of small integers.

    The panels are float32, and C is float32 or float64.
    """

    def __init__(self) -> None:
        self.shared, self.sums = (allocate(4 * _ROWS * side) for side in (DEEPEST, _COLS))

    def add(self, a: Array, b: Array, c: Array, is_upper: bool = False) -> None:
        """C += A B, or if `is_upper`, at least on and above its diagonal."""
        first, a_is_signed = found = _measured(a)
        second, b_is_signed = found if is_upper else _measured(b.T)
        bound, is_signed, half = first * second, a_is_signed or b_is_signed, len(b) // 2
        limit = _SHIFT / 2 if is_signed else _SHIFT
        if limit <= bound < limit * (half // _SHALLOWEST * 2) or bound > 2**24:
            self.add(a[:, :half], b[:half], c, is_upper)
            self.add(a[:, half:], b[half:], c, is_upper)
            return
        each = 2 if bound < limit and len(b) >= _SHALLOWEST else 1
        for band in cut(range(len(a)), _ROWS * each):
            left = self._paired(a[as_slice(band)]) if each == 2 else a[as_slice(band)]
            for down, across in _rectangles(band, c.shape[1], is_upper):
                some = left[(down.start - band.start) // each :][: ceil_div(len(down), each)]
                out = c[as_slice(down), as_slice(across)]
                sums = carve(self.sums, (len(some), len(across)), _SINGLE)
                blas.gemm(some, b[:, as_slice(across)], sums, adds=False)
                if each == 2:
                    _move_high_sums(sums[: len(out) // 2], out[1::2], is_signed)
                out[::each] += sums

    def _paired(self, rows: Array) -> Array:
        """Return each even row plus 2¹² times the next."""
        low, high = rows[::2], rows[1::2]
        paired = carve_like(self.shared, rows[: len(low)])
        paired[len(high) :] = low[len(high) :]
        for piece in _cached_pieces(rows, high.shape):
            both = np.multiply(high[piece], _SHIFT, out=paired[: len(high)][piece])
            both += low[: len(high)][piece]
        return paired


def _rectangles(rows: range, width: int, is_upper: bool) -> Iterator[tuple[range, range]]:
    """Cover some rows of C, or their part of its upper triangle. Each starts at an even row."""
    if is_upper and len(rows) > _ROWS // 4:
        middle = len(rows) // 4 * 2
        yield from _rectangles(rows[:middle], rows[middle], is_upper)
        yield from ((rows[:middle], cols) for cols in cut(range(rows[middle], width), _COLS))
        yield from _rectangles(rows[middle:], width, is_upper)
    else:
        yield from ((rows, cols) for cols in cut(range(rows.start * is_upper, width), _COLS))


def _move_high_sums(sums: Array, out: Array, is_signed: bool) -> None:
    """Add the odd rows' sums to `out`, and leave the even rows' in `sums`."""
    for band, _ in pieces(sums.shape, _CACHED // 2):
        high = sums[band] * (1 / _SHIFT)
        (np.rint if is_signed else np.floor)(high, out=high)
        out[band] += high
        sums[band] -= np.multiply(high, _SHIFT, out=high)


def _measured(rows: Array) -> tuple[float, bool]:
    """Return a bound on the rows' norms, and whether any value is negative."""
    squares, is_signed = np.zeros(len(rows), _SINGLE), False
    for down, across in _cached_pieces(rows, rows.shape):
        piece = rows[down, across]
        squares[down] += np.einsum("ij,ij->i", piece, piece)
        is_signed = is_signed or bool(piece.min() < 0)
    return 1.001 * sqrt(squares.max()), is_signed


def _cached_pieces(like: Array, shape: tuple[int, ...]) -> Iterator[tuple[slice, slice]]:
    """Cover a shape with pieces that fit the cache, in the order in which `like` lies."""
    if is_column_major(like):
        return ((down, across) for across, down in pieces(shape[::-1], _CACHED))
    return pieces(shape, _CACHED)
