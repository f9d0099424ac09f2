"""cuBLAS over raw column-major addresses, and cuSOLVER."""

from contextlib import contextmanager
from ctypes import string_at

import numpy as np

from cupy import cuda
from cupy.arrays import empty

_TYPES = {0: "f4", 1: "f8", 2: "f2", 4: "c8", 5: "c16"}
_COMPUTES = {"f4": (68, 77), "c8": (68, 77), "f8": (70,), "c16": (70,)}


def _matrix(pointer, transposed, shape, leading, dtype):
    rows, cols = shape[::-1] if transposed else shape
    assert leading >= rows
    size = np.dtype(dtype).itemsize
    found = cuda.located(cuda.on_device, pointer, (rows, cols), (size, size * leading), dtype)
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
    assert (_scalar(alpha, dtype), _scalar(beta, dtype)) == (1, 1)
    a = _matrix(A, transa, (m, k), lda, _TYPES[Atype])
    b = _matrix(B, transb, (k, n), ldb, _TYPES[Btype])
    c = _matrix(C, False, (m, n), ldc, dtype)
    widened = _tf32 if computeType == 77 else lambda values: values.astype(dtype)
    cuda.counts.calls.add(("gemm", _TYPES[Atype], computeType))
    cuda.current_stream().push(lambda: np.add(c, widened(a) @ widened(b), out=c))


def _syrk(dtype):
    def syrk(handle, uplo, trans, n, k, alpha, A, lda, beta, C, ldc):
        assert (_scalar(alpha, dtype), _scalar(beta, dtype)) == (1, 1)
        a, c = _matrix(A, trans, (n, k), lda, dtype), _matrix(C, False, (n, n), ldc, dtype)
        triangle = np.triu if uplo else np.tril
        cuda.counts.calls.add(("syrk", dtype))
        cuda.current_stream().push(lambda: np.add(c, triangle(a @ a.T), out=c))

    return syrk


ssyrk, dsyrk, csyrk, zsyrk = map(_syrk, ("f4", "f8", "c8", "c16"))


@contextmanager
def errstate(*, linalg=None):
    before, cuda.local.linalg = getattr(cuda.local, "linalg", None), linalg
    try:
        yield
    finally:
        cuda.local.linalg = before


def _solved(name, a, function):
    assert getattr(cuda.local, "linalg", None) == "raise", "a failure would pass in silence"
    assert a.dtype.char in "fdFD"
    cuda.counts.calls.add((name,))
    _copy, results = empty(a.shape, a.dtype), []
    for values in function(a.get()):
        results.append(empty(values.shape, values.dtype))
        results[-1].set(np.ascontiguousarray(values))
    return results


def qr(a):
    return _solved("qr", a, np.linalg.qr)


def gesvdj(a, full_matrices=True):
    def decomposed(values):
        u, s, v = np.linalg.svd(values, full_matrices)
        return u, s, v.conj().T

    assert a.ndim == 2
    return _solved("gesvdj", a, decomposed)
