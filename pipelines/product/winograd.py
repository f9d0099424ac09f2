"""C += A B by Winograd's form of Strassen's method: seven half-sized products for eight.

Each of the seven has an accumulator of its own, so a step adds only halves of its panels, and the
accumulators are combined once, at the end. Four are C's own quadrants, which makes (7/4)^levels of
C's memory in all.
"""

import numpy as np

from tilerank.buffers import Array, allocate, carve, is_column_major
from tilerank.cluster.cpu import CPU


class Winograd:
    """C starts as zeros, and holds the sum only after `finish`. No step is deeper than `depth`."""

    def __init__(self, c: Array, depth: int, levels: int) -> None:
        self.c, self.unit = c, 2**levels
        self.rows, self.cols = (side // self.unit * self.unit for side in c.shape)
        spare = [
            [allocate((side >> level) * (depth >> level) * c.itemsize) for side in c.shape]
            for level in range(1, levels + 1)
        ]
        self.core = _Level(c[: self.rows, : self.cols], spare)
        self.remainders: list[tuple[Array, Array]] = []

    def add(self, a: Array, b: Array) -> None:
        """What does not divide evenly is multiplied in the usual way."""
        c, rows, cols, inner = self.c, self.rows, self.cols, len(b) // self.unit * self.unit
        self.core.add(a[:rows, :inner], b[:inner, :cols])
        CPU.gemm(a[rows:], b, c[rows:])
        CPU.gemm(a[:rows], b[:, cols:], c[:rows, cols:])
        if inner < len(b):
            self.remainders.append((a[:rows, inner:].copy(), b[inner:, :cols].copy()))

    def finish(self) -> None:
        self.core.finish()
        for a, b in self.remainders:
            CPU.gemm(a, b, self.core.c)


class _Level:
    def __init__(self, c: Array, spare: list[list[Array]]) -> None:
        """`spare` has, for each level from here down, room for a sum of A's and one of B's."""
        self.c, self.spare, self.products = c, spare, list[_Level]()
        if spare:
            c11, c12, c21, c22 = _quadrants(c)
            p1, p6, p7 = (CPU.zeros(c11.shape, c.dtype) for _ in range(3))
            self.products = [_Level(p, spare[1:]) for p in (p1, c11, c12, c21, c22, p6, p7)]

    def add(self, a: Array, b: Array) -> None:
        if not self.products:
            CPU.gemm(a, b, self.c)
            return
        p1, p2, p3, p4, p5, p6, p7 = self.products
        (a11, a12, a21, a22), (b11, b12, b21, b22) = _quadrants(a), _quadrants(b)
        s, t = map(_like, (a11, b11), self.spare[0])
        p1.add(a11, b11)
        p2.add(a12, b21)
        p7.add(np.subtract(a11, a21, out=s), np.subtract(b22, b12, out=t))
        p5.add(np.add(a21, a22, out=s), np.subtract(b12, b11, out=t))
        p6.add(np.subtract(s, a11, out=s), np.subtract(b22, t, out=t))
        p3.add(np.subtract(a12, s, out=s), b22)
        p4.add(a22, np.subtract(b21, t, out=t))

    def finish(self) -> None:
        for product in self.products:
            product.finish()
        if self.products:
            p1, c11, c12, c21, c22, p6, p7 = (product.c for product in self.products)
            for total, term in [
                (c11, p1),
                (p6, p1),
                (p7, p6),
                (c12, p6),
                (c12, c22),
                (c21, p7),
                (c22, p7),
            ]:
                for row, more in zip(
                    total, term, strict=True
                ):  # NumPy would copy a quadrant whole.
                    row += more


def _quadrants(matrix: Array) -> list[Array]:
    return [quadrant for half in np.vsplit(matrix, 2) for quadrant in np.hsplit(half, 2)]


def _like(matrix: Array, buffer: Array) -> Array:
    if is_column_major(matrix):
        return carve(buffer, matrix.shape[::-1], matrix.dtype).T
    return carve(buffer, matrix.shape, matrix.dtype)
