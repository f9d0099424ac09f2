"""C += A B by Winograd's form of Strassen's method: seven half-sized products for eight.

Each of the seven has an accumulator of its own, so a step adds only quadrants of its panels, and
the accumulators are combined once, at the end. Four are C's own quadrants, which makes 7/4 of C's
memory in all. With a second level, each of the seven is computed in the same way.

The sums add each row and column to the one half a panel away, so the smaller of the two takes on
the rounding errors of the larger. From the first step in which they are far apart, the rest of the
product is computed in the usual way.
"""

from functools import partial

import numpy as np

from tilerank.buffers import Array, allocate, carve_like
from tilerank.cluster.cpu import CPU

_APART = 4
"""The largest ratio of the norms of two lines that are added."""


class Winograd:
    """An accumulator for C, which starts as zeros and holds the sum only after `finish`.

    No step may be deeper than `depth`.
    """

    def __init__(self, c: Array, depth: int, levels: int = 1) -> None:
        self.c, (self.rows, self.cols) = c, (side // 2 * 2 for side in c.shape)
        c11, c12, c21, c22 = _quadrants(c[: self.rows, : self.cols])
        p1, p6, p7 = (CPU.zeros(c11.shape, c.dtype) for _ in range(3))
        self.products: tuple[Array, ...] = p1, c11, c12, c21, c22, p6, p7
        self.inner = [Winograd(p, depth // 2, levels - 1) for p in self.products if levels > 1]
        self.is_finished = np.zeros((1, 1), bool)
        nested = (array for each in self.inner for array in each.state[1:])
        self.state: tuple[Array, ...] = c, p1, p6, p7, self.is_finished, *nested
        """The arrays that a checkpoint saves, which start as zeros.

        They are the whole state as long as each step's depth can be halved at every level.
        """
        self.spares = [allocate(side * (depth // 2) * c.itemsize) for side in c11.shape]
        self.remainders: list[tuple[Array, Array]] = []

    def add(self, a: Array, b: Array) -> None:
        """Add A B to the sum. An odd row, column or term is multiplied in the usual way."""
        c, rows, cols, inner = self.c, self.rows, self.cols, len(b) // 2 * 2
        even = a[:rows, :inner], b[:inner, :cols]
        if self.is_finished or not _balanced(*even):
            self.finish()
            CPU.gemm(a, b, c)
            return
        with np.errstate():  # It restores the size, whose default has NumPy copy each quadrant.
            np.setbufsize(256)
            self._add_even(*even)
        CPU.gemm(a[rows:], b, c[rows:])
        CPU.gemm(a[:rows], b[:, cols:], c[:rows, cols:])
        if inner < len(b):
            self.remainders.append((a[:rows, inner:].copy(), b[inner:, :cols].copy()))

    def finish(self) -> None:
        """C11 = P1 + P2, C12 = U + P5 + P3, C21 = U + P7 + P4 and C22 = U + P7 + P5.

        U is P1 + P6. P2 to P5 lie in C's quadrants, and P4 has the opposite of its usual sign.
        """
        if self.is_finished:
            return
        for each in self.inner:
            each.finish()
        for rows in zip(*self.products, strict=True):  # Whole quadrants would be copied.
            p1, c11, c12, c21, c22, p6, p7 = rows
            c11 += p1
            p6 += p1
            p7 += p6
            c12 += p6
            c12 += c22
            c21 += p7
            c22 += p7
        for a, b in self.remainders:
            CPU.gemm(a, b, self.c[: self.rows, : self.cols])
        self.is_finished.fill(True)

    def _add_even(self, a: Array, b: Array) -> None:
        adders = [each.add for each in self.inner] or [
            partial(CPU.gemm, c=p) for p in self.products
        ]
        p1, p2, p3, p4, p5, p6, p7 = adders
        (a11, a12, a21, a22), (b11, b12, b21, b22) = _quadrants(a), _quadrants(b)
        s, t = map(carve_like, self.spares, (a11, b11))
        p1(a11, b11)
        p2(a12, b21)
        p7(np.subtract(a11, a21, out=s), np.subtract(b22, b12, out=t))
        p5(np.add(a21, a22, out=s), np.subtract(b12, b11, out=t))
        p6(np.subtract(s, a11, out=s), np.subtract(b22, t, out=t))
        p3(np.subtract(a12, s, out=s), b22)
        p4(a22, np.subtract(b21, t, out=t))


def _balanced(a: Array, b: Array) -> bool:
    """Tell whether the rows and columns that the method adds have similar norms.

    They do not if one is zero or not finite, or its norm is out of range.
    """
    with np.errstate(all="ignore"):
        (rows, a_inner), (b_inner, cols) = _norms(a), _norms(b)
        ratios = np.concatenate([lines[0] / lines[1] for lines in (rows, cols)])
        usual, mixed = np.vdot(a_inner, b_inner), a_inner.sum(axis=0) @ b_inner.sum(axis=0)
        is_even = ((ratios <= _APART) & (ratios >= 1 / _APART)).all()
        return bool(is_even and 0 < mixed <= 2 * _APART * usual < np.inf)


def _norms(matrix: Array) -> list[Array]:
    """Return the norms of the rows and of the columns, each with its first half above its
    second."""
    parts = (matrix.real, matrix.imag) if matrix.dtype.kind == "c" else (matrix,)
    squares = (sum(np.einsum(f"ij,ij->{kept}", part, part) for part in parts) for kept in "ij")
    return [np.sqrt(lines, dtype=np.float64).reshape(2, -1) for lines in squares]


def _quadrants(matrix: Array) -> list[Array]:
    return [quadrant for half in np.vsplit(matrix, 2) for quadrant in np.hsplit(half, 2)]
