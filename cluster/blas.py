"""Accumulating products on SciPy's BLAS, with the GIL released.

`scipy.linalg.blas` holds the GIL for the whole call, which would stop the thread that reads
ahead, and it copies any operand that is a window of a larger array. `scipy.linalg.cython_blas`
exports the same routines as C function pointers, and `ctypes` calls those with neither fault.
"""

import ctypes
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from tilerank.buffers import Array
from tilerank.cluster.ulimits import affordable_cores

affordable_cores()  # Under a low limit, loading SciPy's OpenBLAS would hang.
_LIBRARIES = [import_module(f"scipy.linalg.cython_{name}") for name in ("blas", "lapack")]

PACKED_DEPTH = 448
"""The most terms of a product that OpenBLAS copies into its own buffers at a time."""

_PREFIX = {"f": "s", "d": "d", "F": "c", "D": "z"}
_ONE = {code: np.ones(1, code).tobytes() for code in _PREFIX}
_LARGEST = 2**31 - 1
"""The largest dimension that every BLAS accepts."""


def gemm(a: Array, b: Array, c: Array, adds: bool = True) -> None:
    """C (m × n) += A (m × k) B (k × n), in 2mnk flops. C is row-major; A and B either order.

    Unless it `adds`, what C held is ignored.
    """
    (m, k), n = a.shape, b.shape[1]
    assert b.shape == (k, n)
    assert c.shape == (m, n)
    assert a.dtype == b.dtype == c.dtype
    if not adds and min(m, n, k) <= 1:  # Some builds of `gemv` would keep its NaN.
        c.fill(0)
    if not (m and n and k):
        return
    if n == 1:
        _gemv(a, b[:, 0], c[:, 0])
    elif m == 1:
        _gemv(b.T, a[0], c[0])
    else:
        # BLAS is column-major, so it sees a row-major C as Cᵀ, and computes Cᵀ += Bᵀ Aᵀ.
        (op_b, ld_b), (op_a, ld_a), one = _operand(b.T), _operand(a.T), _ONE[c.dtype.char]
        beta = one if adds else bytes(len(one))
        call("gemm", c, op_b, op_a, n, m, k, one, b, ld_b, a, ld_a, beta, c, _result_stride(c))


def syrk(b: Array, c: Array) -> None:
    """The upper triangle of C (n × n) += Bᵀ B, for B (k × n), in n²k flops."""
    k, n = b.shape
    assert c.shape == (n, n)
    assert b.dtype == c.dtype
    if n == 1:
        gemm(b.T, b, c)
    elif n and k:
        (op, ld), one = _operand(b.T), _ONE[c.dtype.char]
        call("syrk", c, b"L", op, n, k, one, b, ld, one, c, _result_stride(c))


def can_address(matrix: Array) -> bool:
    """Tell whether BLAS can use the matrix without a copy."""
    with suppress(ValueError):
        is_whole = not any(stride % matrix.itemsize or stride < 0 for stride in matrix.strides)
        return is_whole and matrix.flags.aligned and _operand(matrix)[1] <= _LARGEST
    return False


def _gemv(a: Array, x: Array, y: Array) -> None:
    """y += A x."""
    (op, ld), one = _operand(a), _ONE[y.dtype.char]
    rows, cols = a.shape if op == b"N" else a.shape[::-1]
    step_x, step_y = (v.strides[0] // v.itemsize if len(v) > 1 else 1 for v in (x, y))
    assert min(step_x, step_y) > 0
    call("gemv", y, op, rows, cols, one, a, ld, x, step_x, one, y, step_y)


def _operand(matrix: Array) -> tuple[bytes, int]:
    """The transposition flag and leading dimension that make BLAS see this matrix."""
    if matrix.shape[0] == 1 and matrix.flags.c_contiguous:
        return b"T", matrix.shape[1]  # One dot product, rather than a column for each term.
    for op, stored in ((b"N", matrix), (b"T", matrix.T)):
        (rows, cols), (down, across) = stored.shape, stored.strides
        leading = across // stored.itemsize if cols > 1 else rows
        if (rows == 1 or down == stored.itemsize) and leading >= rows:
            return op, leading
    raise ValueError(f"BLAS cannot address strides {matrix.strides} of shape {matrix.shape}")


def _result_stride(c: Array) -> int:
    op, leading = _operand(c.T)
    assert op == b"N"
    assert c.flags.writeable
    return leading


def call(name: str, result: Array, *arguments: bytes | int | Array) -> None:
    """Call the BLAS or LAPACK routine for the dtype of `result`, with Fortran's arguments."""
    pointers: list[Any] = []
    for value in arguments:
        if isinstance(value, int):
            assert value <= _LARGEST
            # On a little-endian machine this serves 32-bit and 64-bit BLAS integers alike.
            pointers.append(ctypes.byref(ctypes.c_int64(value)))
        else:
            pointers.append(value if isinstance(value, bytes) else value.ctypes.data)
    _routine(_PREFIX[result.dtype.char] + name, len(arguments))(*pointers)


@cache
def _routine(name: str, arguments: int) -> Callable[..., None]:
    capsule = next(each.__pyx_capi__[name] for each in _LIBRARIES if name in each.__pyx_capi__)
    api = ctypes.pythonapi
    get_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", api))
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", api)
    )
    signature = get_name(capsule)
    assert signature.count(b"*") == arguments, f"unexpected signature of {name}: {signature}"
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * arguments)(get_pointer(capsule, signature))
