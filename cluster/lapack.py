"""Triangular factors and solves, in place and with the GIL released, as in `blas.py`."""

import numpy as np

from tilerank.buffers import Array
from tilerank.cluster.blas import call

REFLECTORS = 32
"""How many Householder reflections are applied at once."""


def potrf(a: Array) -> int:
    """A = L Lᴴ in the lower triangle of A, in n³/3 flops.

    Returns the number of leading pivots that are positive.
    """
    info = np.zeros(1, np.int64)
    call("potrf", a, _half(a), len(a), a, len(a), info)
    return int(info[0]) - 1 if info[0] else len(a)


def trsm(lower: Array, b: Array) -> None:
    """B (m × n) = B L⁻ᴴ, in mn² flops. Both are row-major."""
    assert lower.flags.c_contiguous
    assert b.flags.c_contiguous
    (m, n), one = b.shape, np.ones(1, b.dtype)
    call("trsm", b, b"L", b"U", b"C", b"N", n, m, one, lower, n, b, n)


def substitute(lower: Array, b: Array, transposed: bool) -> None:
    """B (n × m) = L⁻¹ B, or L⁻ᵀ B. B is row-major."""
    assert b.flags.c_contiguous
    (n, m), one, half = b.shape, np.ones(1, b.dtype), _half(lower)
    turn = b"T" if transposed == (half == b"U") else b"N"
    if m == 1:
        call("trsv", b, half, b"N" if turn == b"T" else b"T", b"N", n, lower, n, b, 1)
    else:
        call("trsm", b, b"R", half, turn, b"N", m, n, one, lower, n, b, m)


def _half(lower: Array) -> bytes:
    """Return the `uplo` flag that selects the lower triangle of a matrix in either memory order."""
    assert lower.flags.forc
    return b"U" if lower.flags.c_contiguous else b"L"


def tpqrt(top: Array, rows: Array) -> None:
    """Take h more rows into the factor of a QR decomposition, in 2hn(n + 2p) flops.

    `top` is [R, Qᴴ B], of n × (n + p). `rows` is [A, B], and is destroyed. Both are column-major.
    """
    assert top.flags.f_contiguous
    assert rows.flags.f_contiguous
    (n, width), h, info = top.shape, len(rows), np.zeros(1, np.int64)
    size = min(n, REFLECTORS)
    t, work = np.empty((2, size * width), top.dtype)
    call("tpqrt", top, h, n, 0, size, top, n, rows, h, t, size, work, info)
    if width > n:
        how = b"L", b"C" if top.dtype.kind == "c" else b"T", h, width - n, n, 0, size
        call("tpmqrt", top, *how, rows, h, t, size, top[:, n:], n, rows[:, n:], h, work, info)
