"""CUDA's runtime over host memory. A stream's work runs as late as CUDA would be allowed to.

CuPy's compiled modules call the runtime through a table of C functions, which they copy when they
are imported. So the table's entries are replaced before that.
"""

import ctypes
import itertools
import os
import threading
from collections import Counter, deque
from ctypes import c_int, c_size_t, c_ssize_t, c_void_p, py_object

import numpy as np
from cupy_backends.cuda.api import runtime as table

TOTAL = 2**30
lock = threading.RLock()
on_card, pinned, streams, events = {}, {}, {}, {}
counts = Counter()
"""Of calls, bytes and handles, and the peaks of the card's and the pinned memory."""
faults = []
"""What failed in a call from C, which cannot raise."""
_handles, _callbacks, _NOTHING = itertools.count(1), [], py_object


def held():
    return sum(map(len, on_card.copy().values()))


class Queue:
    def __init__(self):
        self.waiting, self.queued, self.done = deque(), 0, 0

    def push(self, work):
        with lock:
            self.waiting.append(work)
            self.queued += 1

    def run(self, position=None):
        with lock, np.errstate(all="ignore"):
            while self.done < (self.queued if position is None else position):
                self.done += 1
                self.waiting.popleft()()


def queue(stream):
    assert stream in streams, "work on the default stream"
    return streams[stream]


def located(regions, pointer, shape, strides, dtype):
    """The array at a raw address, which must lie wholly in one of the regions."""
    for start, region in regions.copy().items():
        if start <= pointer < start + len(region):
            return np.ndarray(shape, dtype, region, pointer - start, strides)
    raise AssertionError(f"not {'device' if regions is on_card else 'pinned'} memory")


def _at(pointer, size):
    return np.frombuffer((ctypes.c_char * size).from_address(pointer), np.uint8)


def _takes(result, *arguments):
    def declare(function):
        _callbacks.append((function, ctypes.PYFUNCTYPE(result, *arguments)))
        return function

    return declare


def _answers(name, answer, result, *arguments):
    def function(*_):
        return answer() if callable(answer) else answer

    function.__name__ = name
    _takes(result, *arguments)(function)


_answers("getDevice", 0, c_int)
_answers("driverGetVersion", 13000, c_int)
_answers("runtimeGetVersion", 13000, c_int)
_answers("streamIsCapturing", 0, c_int, c_ssize_t)
_answers("setDevice", None, _NOTHING, c_int)
_answers("eventCreateWithFlags", _handles.__next__, c_ssize_t, c_int)
_answers("eventDestroy", None, _NOTHING, c_ssize_t)
_answers("getDeviceProperties", {"name": b"Host"}, py_object, c_int)
_answers("memGetInfo", lambda: (TOTAL - held(), TOTAL), py_object)
_answers("deviceGetPCIBusId", os.environ.get("CUDA_VISIBLE_DEVICES", "0")[:1], py_object, c_int)


@_takes(c_int, c_int, c_int)
def deviceGetAttribute(attribute, device):
    return 9 * (attribute == table.cudaDevAttrComputeCapabilityMajor)


@_takes(c_int)
def getDeviceCount():
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES", "0")) in ("", "-1"):
        raise table.CUDARuntimeError(100)  # No device.
    return len(visible.split(","))


@_takes(c_ssize_t, c_size_t)
def malloc(size):
    region = np.empty(size, np.uint8)
    region[: 2**22] = 0xFF  # NaN, for whoever reads it unwritten.
    on_card[region.ctypes.data] = region
    counts["allocations"] += 1
    counts["peak"] = max(counts["peak"], held())
    return region.ctypes.data


@_takes(_NOTHING, c_ssize_t)
def free(pointer):
    del on_card[pointer]


@_takes(_NOTHING, c_ssize_t, c_size_t, c_int)
def hostRegister(pointer, size, flags):
    pinned[pointer] = _at(pointer, size)
    counts["pinned peak"] = max(counts["pinned peak"], sum(map(len, pinned.copy().values())))


@_takes(_NOTHING, c_ssize_t)
def hostUnregister(pointer):
    del pinned[pointer]


@_takes(c_ssize_t, c_int, c_int)
def streamCreateWithPriority(flags, priority):
    assert flags == table.streamNonBlocking, "a blocking stream would overlap with nothing"
    streams[handle := next(_handles)] = Queue()
    counts["streams"] += 1
    return handle


@_takes(_NOTHING, c_ssize_t)
def streamDestroy(stream):
    assert not streams.pop(stream).waiting


@_takes(_NOTHING, c_ssize_t)
def streamSynchronize(stream):
    counts["synchronisations"] += 1
    queue(stream).run()


@_takes(_NOTHING, c_ssize_t, c_ssize_t)
def eventRecord(event, stream):
    events[event] = queue(stream), queue(stream).queued


@_takes(_NOTHING, c_ssize_t)
def eventSynchronize(event):
    if event in events:
        counts["synchronisations"] += 1
        Queue.run(*events[event])


@_takes(_NOTHING, c_ssize_t, c_ssize_t)
def streamWaitEvent(stream, event):
    mark = events[event]
    queue(stream).push(lambda: Queue.run(*mark))


@_takes(_NOTHING, c_ssize_t, c_int, c_size_t, c_ssize_t)
def memsetAsync(pointer, value, size, stream):
    region = located(on_card, pointer, size, None, np.uint8)
    queue(stream).push(lambda: region.fill(value))


@_takes(_NOTHING, c_ssize_t, c_ssize_t, c_size_t, c_int, c_ssize_t)
def memcpyAsync(target, source, size, kind, stream):
    memcpy2DAsync(target, size, source, size, size, 1, kind, stream)


@_takes(_NOTHING, *[c_ssize_t, c_size_t] * 2, c_size_t, c_size_t, c_int, c_ssize_t)
def memcpy2DAsync(target, target_pitch, source, source_pitch, width, height, kind, stream):
    assert width <= min(target_pitch, source_pitch)
    is_up = {table.memcpyHostToDevice: True, table.memcpyDeviceToHost: False}[kind]
    card, host = ((target, target_pitch), (source, source_pitch))[:: 1 if is_up else -1]
    there = located(on_card, card[0], (height, width), (card[1], 1), np.uint8)
    region = _at(host[0], (height - 1) * host[1] + width)
    here = np.ndarray((height, width), np.uint8, region, 0, (host[1], 1))
    pins = [start for start, each in pinned.copy().items() if 0 <= host[0] - start < len(each)]

    def copy():
        assert all(map(pinned.__contains__, pins)), "a buffer was unpinned before its copy"
        np.copyto(*((there, here) if is_up else (here, there)))

    counts["uploaded" if is_up else "downloaded"] += here.size
    queue(stream).push(copy)


def install():
    api = ctypes.PyDLL(None)
    api.PyCapsule_GetName.argtypes, api.PyCapsule_GetName.restype = [py_object], c_void_p
    api.PyCapsule_New.argtypes, api.PyCapsule_New.restype = [c_void_p] * 3, py_object
    for function, kind in _callbacks:
        old, callback = table.__pyx_capi__[function.__name__], kind(_noting(function))
        for immortal in (old, callback):  # Arrays are still freed while Python exits.
            api.Py_IncRef(py_object(immortal))
        address = ctypes.cast(callback, c_void_p)
        capsule = api.PyCapsule_New(address, api.PyCapsule_GetName(old), None)
        table.__pyx_capi__[function.__name__] = capsule
        setattr(table, function.__name__, function)


def _noting(function):
    def called(*arguments):
        try:
            return function(*arguments)
        except Exception as error:
            faults.append(error)
            return 0

    return called
