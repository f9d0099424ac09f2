"""The `Processor` of a stage that computes on a GPU."""

from collections.abc import Iterator
from contextlib import contextmanager

from tilerank.cluster.cpu import CPU
from tilerank.cluster.device import Device
from tilerank.cluster.gpu.share import GpuShare


class Gpu(GpuShare):
    @contextmanager
    def task(self, threads: int) -> Iterator[Device]:
        from tilerank.cluster.gpu.context import task_device  # It imports CuPy.

        with CPU.task(threads), task_device(self) as device:
            yield device
