"""The memory pool, pinned buffers and compute lock that a stage's tasks share in one process.

The first task sets them up and the last releases them, so an idle process holds no GPU memory.
"""

import os
import threading
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from queue import LifoQueue

import cupy
import cupyx

from tilerank.cluster.gpu.cuda_device import CudaDevice
from tilerank.cluster.gpu.pinned import Ring
from tilerank.cluster.gpu.pool import Pool
from tilerank.cluster.gpu.share import GpuShare
from tilerank.errors import DeviceError, MemoryLimitError
from tilerank.units import format_size

_GRAIN = 512
"""The pool rounds every size up to a multiple of this."""


class GpuContext:
    def __init__(self, share: GpuShare) -> None:
        self.pool, self.ring = Pool(share.limit), Ring(share.piece, share.buffers)
        self.devices: LifoQueue[CudaDevice] = LifoQueue()
        turn = threading.Lock()
        for _ in range(share.tasks):
            self.devices.put(CudaDevice(self.ring, turn, share.tf32))

    @contextmanager
    def device(self, memory: int) -> Iterator[CudaDevice]:
        device = self.devices.get()
        try:
            with (
                device.arithmetic,
                cupy.cuda.using_allocator(self.pool.malloc),
                cupyx.errstate(linalg="raise"),
            ):
                # The pool keeps this block for the stream, and cuts the task's arrays from it.
                # Blocks of the sizes that earlier tasks needed would add up instead.
                self.pool.malloc(memory - memory % _GRAIN)
                try:
                    yield device
                finally:
                    device.finish()
        finally:
            self.devices.put(device)

    def close(self) -> None:
        self.ring.close()
        self.pool.close()


_lock = threading.RLock()  # The collector may end a lease at any moment.
_contexts: dict[GpuShare, GpuContext] = {}
_users: Counter[GpuShare] = Counter()


def _forget_contexts() -> None:
    """A forked child runs none of its parent's tasks, and must not wait for their devices."""
    global _lock, _contexts, _users
    _lock, _contexts, _users = threading.RLock(), {}, Counter()


os.register_at_fork(after_in_child=_forget_contexts)


def _enter(share: GpuShare) -> GpuContext:
    with _lock, cupy.cuda.Device(0):
        context = _contexts[share] = _contexts.get(share) or GpuContext(share)
        _users[share] += 1
        return context


def _leave(share: GpuShare, context: GpuContext) -> None:
    with _lock:
        if _contexts.get(share) is context:  # Or it was a parent's, before a fork.
            _users[share] -= 1
            if not _users[share]:
                del _users[share]
                with cupy.cuda.Device(0):
                    _contexts.pop(share).close()


@contextmanager
def task_device(share: GpuShare) -> Iterator[CudaDevice]:
    with _explained(share), cupy.cuda.Device(0):
        context = _enter(share)
        try:
            with context.device(share.memory) as device:
                yield device
        finally:
            _leave(share, context)


class ContextLease:
    """While this object lives, the share's `GpuContext` stays open, as if a task were using it."""

    def __init__(self, share: GpuShare) -> None:
        weakref.finalize(self, _leave, share, _enter(share)).atexit = False


@contextmanager
def _explained(share: GpuShare) -> Iterator[None]:
    try:
        yield
    except cupy.cuda.memory.OutOfMemoryError as error:
        raise MemoryLimitError(
            f"The GPU ran out of memory under a limit of {format_size(share.limit)} ({error}). If "
            "another program has taken some, pass a lower gpu_memory= (--gpu-memory)."
        ) from None
    except RuntimeError as error:
        if not type(error).__module__.startswith("cupy"):
            raise
        raise DeviceError(
            f"The GPU failed: {error}. Run `tilerank doctor`, or use device='cpu' (--device cpu)."
        ) from error
