"""Finding this process's GPU: the first that `CUDA_VISIBLE_DEVICES` lets it see."""

import os
import threading
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from tilerank.cluster.checks import failures
from tilerank.cluster.gpu.processor import Gpu
from tilerank.errors import DeviceError
from tilerank.units import GiB, KiB, MiB

NO_CUPY = "CuPy is not installed. Install cupy-cuda12x or cupy-cuda13x"
RUNTIME = GiB
"""Host memory that CuPy, the driver, cuBLAS and cuSOLVER hold once they have run."""
CHECKING = Gpu(memory=64 * MiB, limit=256 * MiB, piece=64 * KiB, buffers=2)

_lock = threading.Lock()
_verdict: list[str] = []
"""Once CUDA has started: why the GPU is refused, or an empty string."""


def _refuse_after_fork() -> None:
    global _lock
    if _verdict == [""] or _lock.locked():
        _verdict[:] = [
            "CUDA does not work in a process that was forked after it started. Start processes "
            "with multiprocessing's 'spawn' method"
        ]
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_refuse_after_fork)


@dataclass(frozen=True)
class GpuInfo:
    name: str
    bus: str
    """The PCI address, which tells the GPUs of one host apart."""
    total: int
    free: int


@cache
def has_cupy() -> bool:
    return find_spec("cupy") is not None


def may_exist() -> bool:
    """Tell whether there may be a GPU, without importing CuPy."""
    return has_cupy() and os.environ.get("CUDA_VISIBLE_DEVICES") != ""


def is_started() -> bool:
    return bool(_verdict)


def count_gpus() -> int:
    """Return the number of visible GPUs, or raise an error that says why there is none."""
    if not has_cupy():
        raise DeviceError(NO_CUPY)
    try:
        if count := int(import_module("cupy").cuda.runtime.getDeviceCount()):
            return count
        problem = "no device is visible"
    except Exception as error:  # A missing driver or library fails in many ways.
        problem = str(error).strip()
    raise DeviceError(f"CuPy finds no GPU ({problem}). Check nvidia-smi and CUDA_VISIBLE_DEVICES")


def working_gpu() -> GpuInfo:
    """Describe the GPU, or raise. The first call starts CUDA and checks every kernel."""
    with _lock:
        if not _verdict:
            count_gpus()
            _verdict.append(_examine())
    if _verdict[0]:
        raise DeviceError(_verdict[0])
    return describe_gpu()


def describe_gpu() -> GpuInfo:
    name, bus = _identity()
    cuda: Any = import_module("cupy").cuda
    with cuda.Device(0):
        free, total = cuda.runtime.memGetInfo()
    return GpuInfo(name, bus, total, free)


@cache
def _identity() -> tuple[str, str]:
    cuda: Any = import_module("cupy").cuda
    return cuda.runtime.getDeviceProperties(0)["name"].decode(), cuda.Device(0).pci_bus_id


def _examine() -> str:
    if failed := failures(CHECKING):
        name, problem = next(iter(failed.items()))
        return f"the GPU fails the check of {name}: {problem}. Run `tilerank doctor`"
    return ""
