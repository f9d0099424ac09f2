"""The NumPy device."""

import ctypes
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from tilerank.buffers import Array, DType, Shape, allocate, empty, pieces
from tilerank.cluster import blas, lapack, ulimits
from tilerank.cluster.device import Device, Found
from tilerank.units import MiB

_LARGEST_BUFFER = 128 * MiB
"""The size of OpenBLAS's buffer in a default build. NumPy's and SciPy's take a quarter of it."""
_TRIM_SECONDS = 0.005
"""How long tasks run between trims. A trim walks the whole heap, and brief tasks free little."""


class Cpu:
    """The CPU is both a `Processor` and a `Device`. It works in host memory and copies nothing."""

    memory, xp = 0, np

    def __reduce__(self) -> str:
        return "CPU"

    def run(self, work: Callable[[], Found]) -> Found:
        return work()

    @contextmanager
    def task(self, threads: int) -> Iterator[Device]:
        # Kernels look for overflow themselves, and NaN is a value like any other.
        with blas_threads.limited(threads), np.errstate(all="ignore"):
            start = time.monotonic()
            try:
                yield self
            finally:
                _return_freed_memory(time.monotonic() - start)

    def allocate(self, nbytes: int) -> Array:
        return allocate(nbytes)

    def empty(self, shape: Shape, dtype: DType) -> Array:
        return empty(shape, dtype)

    def zeros(self, shape: Shape, dtype: DType) -> Array:
        matrix = empty(shape, dtype)
        matrix.fill(0)
        return matrix

    def upload(self, array: Array) -> Array:
        return array

    spare = download = upload

    def filling(self, window: Array) -> AbstractContextManager[Array]:
        return nullcontext(window)

    reading = filling

    def fence(self) -> None:
        pass

    def turn(self) -> AbstractContextManager[None]:
        return nullcontext()

    def gemm(self, a: Array, b: Array, c: Array, adds: bool = True) -> None:
        blas.gemm(a, b, c, adds)

    def syrk(self, b: Array, c: Array) -> None:
        blas.syrk(b, c)

    def surely_finite(self, matrix: Array) -> bool:
        if min(matrix.shape) > 64 and matrix.dtype.char in "fd" and blas.can_address(matrix):
            sums = np.empty((len(matrix), 1), matrix.dtype)  # BLAS adds five times as fast.
            blas.gemm(matrix, np.ones((matrix.shape[1], 1), matrix.dtype), sums, adds=False)
            matrix = sums
        return all(np.isfinite(matrix[piece]).all() for piece in pieces(matrix.shape))

    def squared_norms(self, stack: Array) -> Array:
        rows = stack.reshape(len(stack), -1)
        norms: Array = np.vecdot(rows, rows).real
        return norms

    def orthonormal(self, stack: Array) -> Array:
        return np.linalg.qr(stack)[0]

    def update_qr(self, top: Array, rows: Array) -> None:
        lapack.tpqrt(top, rows)

    def svd(self, stack: Array) -> tuple[Array, Array, Array]:
        if stack.shape[1] < stack.shape[2]:  # LAPACK is faster on tall matrices.
            v, s, u = self.svd(stack.mT)
            return u.mT, s, v.mT
        try:
            u, s, v = np.linalg.svd(stack, full_matrices=False)
        except np.linalg.LinAlgError:  # Divide and conquer fails on a few matrices.
            import scipy.linalg  # Not before `blas` has checked the limits.

            each = [scipy.linalg.svd(one, False, lapack_driver="gesvd") for one in stack]
            u, s, v = map(np.stack, zip(*each, strict=True))
        return u, s, v


class _BlasThreads:
    """The thread count is global to a process: the first task sets it and the last restores it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._tasks: set[object] = set()
        self._original: list[int] = []

    @contextmanager
    def limited(self, threads: int) -> Iterator[None]:
        with self._lock:
            if not self._tasks:
                self._original = self._original or [each.num_threads for each in _libraries()]
                _set_threads([threads] * len(self._original))
            self._tasks.add(task := object())
        try:
            yield
        finally:
            with self._lock:
                self._tasks.discard(task)
                if self._original and not self._tasks:
                    _set_threads(self._original)
                    self._original = []

    def forget_tasks(self) -> None:
        """Forget the parent's tasks in a forked child, whose own first task restores the count."""
        self._lock, self._tasks = threading.Lock(), set()


CPU = Cpu()
blas_threads = _BlasThreads()
os.register_at_fork(after_in_child=blas_threads.forget_tasks)
_libc = ctypes.CDLL(None)
_untrimmed_seconds = 0.0


@cache
def reserve_blas_buffers(cores: int) -> None:
    """Make OpenBLAS map now what that many callers need. It keeps the buffers for later calls, and
    would hang or end the process if it found the address space full in the middle of a job."""
    for library in (each.dynlib for each in _libraries()):
        if hasattr(library, "blas_memory_alloc"):
            library.blas_memory_alloc.restype, buffers = ctypes.c_void_p, []
            try:
                for later in reversed(range(cores)):
                    needed = _LARGEST_BUFFER + later * _LARGEST_BUFFER // 2
                    ulimits.require("BLAS's buffers", ulimits.address_limits(), needed, needed)
                    buffers.append(ctypes.c_void_p(library.blas_memory_alloc(0)))
            finally:
                for buffer in buffers:
                    library.blas_memory_free(buffer)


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


def _return_freed_memory(seconds: float) -> None:
    """Trim `malloc`'s arenas, in which the decoders' memory would add up over the threads."""
    global _untrimmed_seconds
    _untrimmed_seconds += seconds
    if _untrimmed_seconds >= _TRIM_SECONDS:
        _untrimmed_seconds = 0.0
        trim_heap()


def trim_heap() -> None:
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)
