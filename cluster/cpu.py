"""The NumPy device."""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import scipy.linalg
from threadpoolctl import ThreadpoolController

from tilerank.buffers import Array, DType, Shape, allocate, empty
from tilerank.cluster import blas


class Cpu:
    name = "cpu"

    @contextmanager
    def task(self, threads: int) -> Iterator[None]:
        # Kernels look for overflow themselves, and NaN is a value like any other.
        with blas_threads.limited(threads), np.errstate(all="ignore"):
            try:
                yield
            finally:
                _return_freed_memory()

    def panel_buffer(self, nbytes: int) -> Array:
        return allocate(nbytes)

    def zeros(self, shape: Shape, dtype: DType) -> Array:
        matrix = empty(shape, dtype)
        matrix.fill(0)
        return matrix

    def window(self, matrix: Array, rows: slice, cols: slice) -> Array:
        return matrix[rows, cols]

    def upload(self, panel: Array) -> Array:
        return panel

    def download(self, matrix: Array) -> Array:
        return matrix

    def gemm(self, a: Array, b: Array, c: Array) -> None:
        blas.gemm(a, b, c)

    def syrk(self, b: Array, c: Array) -> None:
        blas.syrk(b, c)

    def orthonormal(self, a: Array) -> Array:
        return np.linalg.qr(a)[0]

    def svd(self, a: Array) -> tuple[Array, Array, Array]:
        if a.shape[1] < a.shape[2]:  # LAPACK is faster on tall matrices.
            v, s, u = self.svd(a.mT)
            return u.mT, s, v.mT
        try:
            u, s, v = np.linalg.svd(a, full_matrices=False)
        except np.linalg.LinAlgError:  # Divide and conquer fails on a few matrices.
            each = [scipy.linalg.svd(one, False, lapack_driver="gesvd") for one in a]
            u, s, v = map(np.stack, zip(*each, strict=True))
        return u, s, v


class _BlasThreads:
    """The thread count is global to a process: the first task sets it and the last restores it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._tasks = 0
        self._original: list[int] = []

    @contextmanager
    def limited(self, threads: int) -> Iterator[None]:
        with self._lock:
            if not self._tasks:
                self._original = [library.num_threads for library in _libraries()]
                _set_threads([threads] * len(self._original))
            self._tasks += 1
        try:
            yield
        finally:
            with self._lock:
                self._tasks -= 1
                if not self._tasks:
                    _set_threads(self._original)


blas_threads = _BlasThreads()
_libc = ctypes.CDLL(None)


@cache
def _libraries() -> Any:
    return ThreadpoolController().select(user_api="blas").lib_controllers


def _set_threads(counts: list[int]) -> None:
    for library, count in zip(_libraries(), counts, strict=True):
        # From 3.8, threadpoolctl ignores every thread but the first that set OpenBLAS's count.
        release = getattr(library, "clear_controlling_thread", lambda force: None)
        release(force=True)
        library.set_num_threads(count)
        release(force=True)


def _return_freed_memory() -> None:
    """Decoders allocate with `malloc`, whose arenas would otherwise add up over the threads."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)
