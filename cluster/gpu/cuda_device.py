"""The `Device` of one task on a GPU: a stream for arithmetic, and one for copies."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from math import prod

import cupy
import numpy as np

from tilerank.buffers import Array, DType, Shape, carve
from tilerank.cluster.cpu import CPU
from tilerank.cluster.device import Resident
from tilerank.cluster.gpu import blas
from tilerank.cluster.gpu.pinned import Ring

_TO_DEVICE, _TO_HOST = 1, 2
_SENDING = 2**20
_SMALL_CORE = 128
"""Up to this side, LAPACK decomposes a square several times faster than cuSOLVER."""


class CudaDevice:
    xp = cupy

    def __init__(self, ring: Ring, turn: threading.Lock, tf32: bool) -> None:
        self.ring, self.lock, self.tf32 = ring, turn, tf32
        self.arithmetic = cupy.cuda.Stream(non_blocking=True)
        self.copies = cupy.cuda.Stream(non_blocking=True)
        self._forget_uploads()

    def finish(self) -> None:
        self.copies.synchronize()
        self.arithmetic.synchronize()
        self._forget_uploads()

    def allocate(self, nbytes: int) -> Resident:
        return cupy.empty(nbytes, np.uint8)

    def empty(self, shape: Shape, dtype: DType) -> Resident:
        return cupy.empty(shape, dtype)

    def zeros(self, shape: Shape, dtype: DType) -> Resident:
        return cupy.zeros(shape, dtype)

    def spare(self, array: Array) -> Resident:
        return cupy.empty(array.shape, array.dtype)

    def upload(self, array: Array) -> Resident:
        if array.ndim == 2 and array.flags.f_contiguous and not array.flags.c_contiguous:
            return self.upload(array.T).T
        # `set` may return before it has read its source, and keeps no hold on that. So a small one
        # is copied, and kept until the stream is next waited for.
        resident, is_small = self.spare(array), self.sending_bytes + array.nbytes <= _SENDING
        self.sending.append(np.array(array, order="C", copy=is_small or None))
        self.sending_bytes += array.nbytes
        resident.set(self.sending[-1])
        if not is_small:
            self.arithmetic.synchronize()
            self._forget_uploads()
        return resident

    def download(self, array: Resident) -> Array:
        values: Array = array.get()
        if values.size:  # The copy has waited for the stream.
            self._forget_uploads()
        return values

    def _forget_uploads(self) -> None:
        self.sending: list[Array] = []
        self.sending_bytes = 0

    @contextmanager
    def filling(self, window: Resident) -> Iterator[Array]:
        with self.ring.borrowed() as (buffer, copied):
            host = carve(buffer, window.shape, window.dtype)
            yield host
            self._copy(window, host, _TO_DEVICE)
            copied.record(self.copies)

    @contextmanager
    def reading(self, window: Resident) -> Iterator[Array]:
        with self.ring.borrowed() as (buffer, copied):
            host = carve(buffer, window.shape, window.dtype)
            self._copy(window, host, _TO_HOST)
            copied.record(self.copies)
            copied.synchronize()
            yield host

    def _copy(self, window: Resident, host: Array, direction: int) -> None:
        runtime, stream = cupy.cuda.runtime, self.copies.ptr
        ends = 1 if direction == _TO_DEVICE else -1
        if window.flags.c_contiguous:  # Row by row, a narrow matrix would crawl.
            target, source = (window.data.ptr, host.ctypes.data)[::ends]
            runtime.memcpyAsync(target, source, host.nbytes, direction, stream)
            return
        rows, width = len(host), host[0].nbytes
        into, out_of = ((window.data.ptr, window.strides[0]), (host.ctypes.data, width))[::ends]
        runtime.memcpy2DAsync(*into, *out_of, width, rows, direction, stream)

    def fence(self) -> None:
        copied, computed = self.copies.record(), self.arithmetic.record()
        self.arithmetic.wait_event(copied)
        self.copies.wait_event(computed)

    @contextmanager
    def turn(self) -> Iterator[None]:
        try:
            with self.lock:
                yield
        finally:  # Before the panels are dropped. The next task is already reading its own.
            self.finish()

    def gemm(self, a: Resident, b: Resident, c: Resident, adds: bool = True) -> None:
        blas.gemm(a, b, c, self.tf32, adds)

    def syrk(self, b: Resident, c: Resident) -> None:
        blas.syrk(b, c, self.tf32)

    def surely_finite(self, matrix: Resident) -> bool:
        """Test finiteness from row sums, which avoids a full-size temporary."""
        sums = self.zeros((len(matrix), 1), matrix.dtype)
        self.gemm(matrix, self.upload(np.ones((matrix.shape[1], 1), matrix.dtype)), sums)
        return bool(np.isfinite(self.download(sums)).all())

    def squared_norms(self, stack: Resident) -> Array:
        rows = cupy.ascontiguousarray(stack).reshape(len(stack), 1, prod(stack.shape[1:]))
        rows = rows.view(np.finfo(stack.dtype).dtype)
        return self.download(rows @ rows.reshape(len(stack), -1, 1)).ravel()

    def orthonormal(self, stack: Resident) -> Resident:
        return cupy.linalg.qr(stack)[0]

    def update_qr(self, top: Array, rows: Array) -> None:
        n = len(top)
        q, r = cupy.linalg.qr(self.upload(np.vstack([top[:, :n], rows[:, :n]])))
        if top.shape[1] > n:
            b = self.upload(np.vstack([top[:, n:], rows[:, n:]]))
            top[:, n:] = self.download(q.conj().T @ b)
        top[:, :n] = self.download(r)

    def svd(self, stack: Resident) -> tuple[Resident, Resident, Resident]:
        """Use QR and the SVD of R, since cuSOLVER's SVD takes a millisecond even when thin."""
        if stack.shape[1] < stack.shape[2]:
            v, s, u = self.svd(stack.mT)
            return u.mT, s, v.mT
        q, core = cupy.linalg.qr(stack)
        u, s, v = self._decomposed(core)
        return q @ u, s, v

    def _decomposed(self, squares: Resident) -> list[Resident]:
        if squares.shape[1] > _SMALL_CORE:
            jacobi = import_module("cupyx.cusolver").gesvdj
            with suppress(np.linalg.LinAlgError):  # It did not converge.
                each = [jacobi(square, full_matrices=False) for square in squares]
                u, s, v = map(cupy.stack, zip(*each, strict=True))
                return [u, s, v.conj().mT]
        return [self.upload(factor) for factor in CPU.svd(self.download(squares))]
