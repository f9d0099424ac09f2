"""Accumulating products on cuBLAS, in the current stream.

CuPy's own `matmul` overwrites its output and rounds half-precision sums, and `cupy.cublas.gemm`
copies windows. The raw binding has none of these faults, and chooses TF32 for each call.
"""

import cupy
import numpy as np
from cupy_backends.cuda.libs import cublas

from tilerank.cluster.device import Resident

_TYPE = {"f": 0, "d": 1, "e": 2, "F": 4, "D": 5}
"""`cudaDataType`, by NumPy's character."""
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_TF32, _ANY_ALGORITHM = 68, 70, 77, -1
_PLAIN, _TRANSPOSED, _LOWER = 0, 1, 0
_PREFIX = {"f": "s", "d": "d", "F": "c", "D": "z"}
_ONE = {code: np.ones(1, code) for code in _PREFIX}
_ZERO = {code: np.zeros(1, code) for code in _PREFIX}


def gemm(a: Resident, b: Resident, c: Resident, tf32: bool, adds: bool = True) -> None:
    """C (m × n) += A (m × k) B (k × n). Half-precision A and B go with a single-precision C."""
    (m, k), n = a.shape, b.shape[1]
    assert (b.shape, c.shape) == ((k, n), (m, n))
    assert a.dtype == b.dtype
    assert c.dtype == np.result_type(a.dtype, np.float32)
    assert adds or k
    if not (m and n and k):
        return
    beta = (_ONE if adds else _ZERO)[c.dtype.char].ctypes.data
    single = _COMPUTE_TF32 if tf32 and a.dtype == c.dtype else _COMPUTE_32F
    compute, one = single if c.dtype.char in "fF" else _COMPUTE_64F, _ONE[c.dtype.char].ctypes.data
    # cuBLAS is column-major, so it sees a row-major C as Cᵀ, and computes Cᵀ += Bᵀ Aᵀ.
    (op_b, ld_b), (op_a, ld_a), kind = _operand(b), _operand(a), _TYPE[a.dtype.char]
    cublas.gemmEx(
        *(cupy.cuda.device.get_cublas_handle(), op_b, op_a, n, m, k),
        *(one, b.data.ptr, kind, ld_b, a.data.ptr, kind, ld_a),
        *(beta, c.data.ptr, _TYPE[c.dtype.char], _pitch(c), compute, _ANY_ALGORITHM),
    )


def syrk(b: Resident, c: Resident, tf32: bool) -> None:
    """At least the upper triangle of C (n × n) += Bᵀ B."""
    k, n = b.shape
    if b.dtype != c.dtype or tf32:  # Tensor cores have no such routine.
        gemm(b.T, b, c, tf32)
    elif n and k:
        (op, ld), one = _operand(b), _ONE[c.dtype.char].ctypes.data
        handle, routine = cupy.cuda.device.get_cublas_handle(), f"{_PREFIX[c.dtype.char]}syrk"
        getattr(cublas, routine)(
            handle, _LOWER, op, n, k, one, b.data.ptr, ld, one, c.data.ptr, _pitch(c)
        )


def _operand(matrix: Resident) -> tuple[int, int]:
    """The flag and leading dimension that make cuBLAS see this matrix's transpose."""
    if matrix.flags.c_contiguous:
        return _PLAIN, matrix.shape[1]
    assert matrix.flags.f_contiguous
    return _TRANSPOSED, matrix.shape[0]


def _pitch(c: Resident) -> int:
    assert c.shape[1] == 1 or c.strides[1] == c.itemsize
    return int(max(c.strides[0] // c.itemsize, c.shape[1]))
