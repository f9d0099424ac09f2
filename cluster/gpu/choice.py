"""Whether a process computes on its GPU, and under which limit."""

import logging
import sys
from dataclasses import replace
from functools import cache

from tilerank.cluster.budget import Accelerator, Limits, Resources
from tilerank.cluster.gpu import card
from tilerank.errors import DeviceError, MemoryLimitError
from tilerank.units import MiB, ceil_div, format_size

_LEAST_BUDGET = 128 * MiB
_START = 3.0
"""Seconds to import CuPy, start CUDA and check the kernels."""
_IMPORT = 256 * MiB
DEFAULT_SHARE = 0.8
"""The part of free GPU memory to use. The rest is for CUDA's handles and other programs."""
_MOST_SHARE = 0.97


def runtime_memory() -> int:
    return card.RUNTIME if card.is_started() else 0


def with_gpu(resources: Resources, limits: Limits, cores: int) -> Resources:
    """Add this process's GPU to the resources, if one is wanted and works.

    The given `resources` must already count `runtime_memory`.
    """
    if limits.device == "cpu" or (limits.device == "auto" and not card.may_exist()):
        return resources
    if limits.device == "auto" and not card.is_started() and limits.seconds < _START * cores:
        return replace(
            resources, note="No GPU was used: the job is too small to repay starting CUDA."
        )
    starting = card.RUNTIME - runtime_memory()
    lacking = starting + _LEAST_BUDGET - resources.budget if starting and card.has_cupy() else 0
    if lacking > 0:
        least = ceil_div(int(resources.limit + (lacking + 64 * MiB) / resources.share), MiB)
        problem = (
            f"CUDA's libraries take {format_size(starting)} of host memory, which does not fit "
            f"a limit of {format_size(resources.limit)}. Allow {least}MiB or more (--memory)"
        )
        if limits.device == "gpu":
            raise MemoryLimitError(f"Cannot compute on a GPU: {problem}, or use device='cpu'.")
        return replace(resources, note=f"No GPU was used: {problem}.")
    importing = _IMPORT * (card.has_cupy() and "cupy" not in sys.modules)
    try:
        found = card.working_gpu()
    except DeviceError as error:
        if limits.device == "gpu":
            raise DeviceError(
                f"Cannot compute on a GPU: {error}, or use device='cpu' (--device cpu)."
            ) from None
        note = f"No GPU was used: {error}."
        if card.is_started():  # It is there, and faulty.
            _warn_once(note)
        return replace(
            _with_baseline(resources, starting if card.is_started() else importing), note=note
        )
    free = found.free
    limit = min(limits.gpu_memory or int(DEFAULT_SHARE * free), int(_MOST_SHARE * free))
    gpu = Accelerator(found.name, max(1, limit), cores, limits.tf32, found.bus, free)
    return replace(_with_baseline(resources, starting), gpu=gpu)


def _with_baseline(resources: Resources, size: int) -> Resources:
    return replace(resources, baseline=resources.baseline + size)


@cache
def _warn_once(note: str) -> None:
    logging.getLogger("tilerank").warning(note)
