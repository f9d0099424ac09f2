"""cuBLAS over raw column-major addresses. Its signatures are checked against CuPy's binding."""

import sys
from ctypes import string_at

import cupy_backends.cuda.libs
import numpy as np

from on_host import runtime

_TYPES = {0: "f4", 1: "f8", 2: "f2", 4: "c8", 5: "c16"}
_COMPUTES = {"f4": (68, 77), "c8": (68, 77), "f8": (70,), "c16": (70,)}
CUBLAS_COMPUTE_32F, CUBLAS_COMPUTE_32F_PEDANTIC, CUBLAS_COMPUTE_32F_FAST_TF32 = 68, 69, 77
CUBLAS_COMPUTE_64F, CUBLAS_COMPUTE_64F_PEDANTIC = 70, 71
CUBLAS_GEMM_DEFAULT, CUBLAS_GEMM_DEFAULT_TENSOR_OP = -1, 99


def install():
    cupy_backends.cuda.libs.cublas = sys.modules[__name__]
    sys.modules["cupy_backends.cuda.libs.cublas"] = sys.modules[__name__]


def create():
    runtime.counts["handles"] += 1
    return 1


def destroy(handle):
    pass


def push(work):
    runtime.queue(sys.modules["cupy"].cuda.get_current_stream().ptr).push(work)


def _matrix(pointer, transposed, shape, leading, dtype):
    rows, cols = shape[::-1] if transposed else shape
    assert leading >= rows
    size = np.dtype(dtype).itemsize
    found = runtime.located(runtime.on_card, pointer, (rows, cols), (size, size * leading), dtype)
    return found.T if transposed else found


def _scalar(pointer, dtype):
    return np.frombuffer(string_at(pointer, np.dtype(dtype).itemsize), dtype)[0]


def _tf32(values):
    bits = np.ascontiguousarray(values).view("u4")
    return ((bits + 0x1000) & 0xFFFFE000).view(values.dtype)


def gemmEx(
    handle, transa, transb, m, n, k, alpha, A, Atype, lda, B, Btype, ldb, beta, C, Ctype, ldc,
    computeType, algo,
):  # fmt: skip
    dtype = _TYPES[Ctype]
    assert Atype == Btype
    assert Atype == Ctype or (Atype, Ctype, computeType) == (2, 0, 68)
    assert computeType in _COMPUTES[dtype]
    adds = _scalar(beta, dtype)
    assert (_scalar(alpha, dtype), adds) in [(1, 0), (1, 1)]
    a = _matrix(A, transa, (m, k), lda, _TYPES[Atype])
    b = _matrix(B, transb, (k, n), ldb, _TYPES[Btype])
    c = _matrix(C, False, (m, n), ldc, dtype)
    widened = _tf32 if computeType == 77 else lambda values: values.astype(dtype)
    runtime.counts["gemm", _TYPES[Atype], computeType] += 1
    push(lambda: np.add(c if adds else 0, widened(a) @ widened(b), out=c))


def _syrk(dtype):
    def syrk(handle, uplo, trans, n, k, alpha, A, lda, beta, C, ldc):
        assert (_scalar(alpha, dtype), _scalar(beta, dtype)) == (1, 1)
        a, c = _matrix(A, trans, (n, k), lda, dtype), _matrix(C, False, (n, n), ldc, dtype)
        triangle = np.triu if uplo else np.tril
        runtime.counts["syrk", dtype] += 1
        push(lambda: np.add(c, triangle(a @ a.T), out=c))

    return syrk


ssyrk, dsyrk, csyrk, zsyrk = map(_syrk, ("f4", "f8", "c8", "c16"))
