"""Which executor and device a call runs on."""

import sys
from contextlib import suppress
from typing import Any

from tilerank.cluster.budget import Resources
from tilerank.cluster.cpu import Cpu
from tilerank.cluster.device import Device
from tilerank.cluster.executor import Executor
from tilerank.cluster.local import LocalExecutor
from tilerank.errors import ArgumentError, DeviceError


def active_executor() -> Executor:
    """The active `distributed.Client`, whoever made it, or else local threads."""
    if "distributed" not in sys.modules:  # Then there is no client, and no need to import it.
        return LocalExecutor()
    from distributed import default_client, get_worker

    from tilerank.cluster.remote import ClientExecutor

    with suppress(ValueError):
        get_worker()  # Inside a task, waiting for other tasks could wait for ever.
        return LocalExecutor()
    try:
        return ClientExecutor(default_client())
    except ValueError:
        return LocalExecutor()


def resources_of(executor: Executor, limit: int | None) -> tuple[Resources, Resources]:
    """Of each worker, and of the calling process."""
    workers = executor.resources(limit)
    return workers, LocalExecutor().resources(workers.limit) if workers.remote else workers


def select_device(name: str) -> Device[Any]:
    if name == "gpu":
        raise DeviceError("This release cannot compute on a GPU. Use device='cpu' or 'auto'.")
    if name not in ("auto", "cpu"):
        raise ArgumentError(f"device={name!r} is unknown. Use 'auto', 'cpu' or 'gpu'.")
    return Cpu()
