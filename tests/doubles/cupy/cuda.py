"""Memory, streams and the runtime. Queued work runs only when something waits for it."""

import ctypes
import os
import threading
import weakref
from collections import deque
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np

TOTAL = int(os.environ.get("CUPY_DOUBLE_MEMORY", 2**30))
lock, local = threading.RLock(), threading.local()
on_device, pinned, streams = {}, {}, weakref.WeakValueDictionary()
counts = SimpleNamespace(used=0, held=0, peak=0, pinned_peak=0, calls=set())


class OutOfMemoryError(MemoryError):
    pass


class CUDARuntimeError(RuntimeError):
    pass


class Allocation:
    """As in CuPy, it refers weakly to its pool, and is lost for good if it outlives that."""

    def __init__(self, pool, size):
        self.size = 0
        rounded = -(-size // 512) * 512
        with lock:
            if pool.limit and pool.used + rounded > pool.limit:
                raise OutOfMemoryError(f"{size} bytes, with {pool.used} of {pool.limit} in use")
            self.pool, self.size = weakref.ref(pool), rounded
            self.bytes = np.full(size, 0xFF, np.uint8)  # NaN, for whoever reads it unwritten.
            self.ptr = self.bytes.ctypes.data
            on_device[self.ptr] = self.bytes
            pool.used += rounded
            pool.resize(max(pool.held, pool.used))
            counts.used += rounded
            counts.peak = max(counts.peak, counts.used)

    def __del__(self):
        if self.size:
            with lock:
                if pool := self.pool():
                    pool.used -= self.size
                counts.used -= self.size
                del on_device[self.ptr]


class MemoryPool:
    """It holds one block of the card, which it cannot give back while any part is in use."""

    def __init__(self):
        self.limit = self.used = self.held = 0

    def set_limit(self, size=None):
        self.limit = size

    def malloc(self, size):
        return Allocation(self, size)

    def resize(self, size):
        counts.held += size - self.held
        self.held = size

    def free_all_blocks(self):
        with lock:
            if not self.used:
                self.resize(0)


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id=-1):
        self.bytes, self.owner = on_device[ptr][:size], owner


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.bytes = mem, mem.bytes[offset:]


@contextmanager
def using_allocator(allocator=None):
    before, local.allocator = getattr(local, "allocator", None), allocator
    try:
        yield
    finally:
        local.allocator = before


def alloc(size):
    assert getattr(local, "allocator", None), "an allocation outside any pool with a limit"
    return local.allocator(size)


class Stream:
    def __init__(self, null=False, non_blocking=False):
        assert non_blocking, "a blocking stream would overlap with nothing"
        self.queue, self.queued, self.done, self.ptr = deque(), 0, 0, id(self)
        streams[self.ptr] = self

    def __enter__(self):
        self.outer, local.stream = getattr(local, "stream", None), self
        return self

    def __exit__(self, *details):
        local.stream = self.outer

    def push(self, work):
        with lock:
            self.queue.append(work)
            self.queued += 1

    def run_until(self, position):
        with lock, np.errstate(all="ignore"):
            while self.done < position:
                self.done += 1
                self.queue.popleft()()

    def synchronize(self):
        self.run_until(self.queued)

    def record(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        stream, position = event.mark
        self.push(lambda: stream.run_until(position))


class Event:
    def __init__(self, block=False, disable_timing=False):
        self.mark = None

    def record(self, stream=None):
        self.mark = stream, stream.queued

    def synchronize(self):
        if self.mark:
            self.mark[0].run_until(self.mark[1])


def current_stream():
    assert getattr(local, "stream", None), "work on the default stream"
    return local.stream


class Device:
    pci_bus_id = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]

    def __init__(self, device=None):
        assert device == 0

    def __enter__(self):
        return self

    def __exit__(self, *details):
        pass


def located(regions, pointer, shape, strides, dtype):
    """The array at a raw address, which must lie wholly in one of the regions."""
    with lock:
        for start, region in regions.copy().items():
            if start <= pointer < start + len(region):
                return np.ndarray(shape, dtype, region, pointer - start, strides)
    raise CUDARuntimeError(f"not {'device' if regions is on_device else 'pinned'} memory")


class runtime:
    @staticmethod
    def getDeviceCount():
        if (visible := os.environ.get("CUDA_VISIBLE_DEVICES", "0")) in ("", "-1"):
            raise CUDARuntimeError("cudaErrorNoDevice: no CUDA-capable device is detected")
        return len(visible.split(","))

    @staticmethod
    def getDeviceProperties(device):
        return {"name": b"Double"}

    @staticmethod
    def memGetInfo():
        return TOTAL - counts.used, TOTAL

    @staticmethod
    def runtimeGetVersion():
        return 13000

    @staticmethod
    def driverGetVersion():
        return 13000

    @staticmethod
    def hostRegister(ptr, size, flags):
        with lock:
            pinned[ptr] = np.frombuffer((ctypes.c_char * size).from_address(ptr), np.uint8)
            counts.pinned_peak = max(counts.pinned_peak, sum(map(len, pinned.values())))

    @staticmethod
    def hostUnregister(ptr):
        with lock:
            del pinned[ptr]

    @staticmethod
    def memcpyAsync(dst, src, size, kind, stream):
        runtime.memcpy2DAsync(dst, size, src, size, size, 1, kind, stream)

    @staticmethod
    def memcpy2DAsync(dst, dpitch, src, spitch, width, height, kind, stream):
        assert width <= min(dpitch, spitch)
        into, out_of = {1: (on_device, pinned), 2: (pinned, on_device)}[kind]
        target = located(into, dst, (height, width), (dpitch, 1), np.uint8)
        source = located(out_of, src, (height, width), (spitch, 1), np.uint8)

        def copy():
            located(pinned, src if kind == 1 else dst, (1,), (1,), np.uint8)  # It still is.
            target[...] = source

        streams[stream].push(copy)


device = SimpleNamespace(get_cublas_handle=lambda: 1)
memory = SimpleNamespace(OutOfMemoryError=OutOfMemoryError)
