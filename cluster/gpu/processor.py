"""The `Processor` of a stage that computes on a GPU."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context

from tilerank.cluster.cpu import CPU
from tilerank.cluster.device import Device, Found
from tilerank.cluster.gpu.share import GpuShare

THREADS = 4
"""The number of threads in a process that may call cuBLAS and cuSOLVER.

CuPy gives each its own handles, which take a few hundred MB of GPU memory outside any pool.
"""

_callers: ThreadPoolExecutor


def _renew_callers() -> None:
    """Make a new thread pool, since a forked child has none of its parent's threads."""
    global _callers
    _callers = ThreadPoolExecutor(THREADS, thread_name_prefix="tilerank-gpu")


_renew_callers()
os.register_at_fork(after_in_child=_renew_callers)


class Gpu(GpuShare):
    def run(self, work: Callable[[], Found]) -> Found:
        if not self.calls_libraries:
            return work()
        return _callers.submit(copy_context().run, work).result()

    @contextmanager
    def task(self, threads: int) -> Iterator[Device]:
        from tilerank.cluster.gpu.context import task_device  # It imports CuPy.

        with CPU.task(threads), task_device(self) as device:
            yield device

    def kept(self) -> object:
        """Return an object that keeps this share's memory pool and streams open while it lives."""
        from tilerank.cluster.gpu.context import ContextLease

        return ContextLease(self)
