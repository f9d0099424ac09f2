"""The process that runs a job, described so that another can tell whether it still lives."""

import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil


def this_process() -> dict[str, Any]:
    return {"host": socket.gethostname(), "system": _system(), "pid": os.getpid()}


def is_dead(process: dict[str, Any]) -> bool:
    """Tell whether a process is known to have ended, which can be seen only on its own system."""
    if (process.get("host"), process.get("system")) != (socket.gethostname(), _system()):
        return False
    try:
        return psutil.Process(int(process["pid"])).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
    except (psutil.Error, KeyError, TypeError, ValueError):
        return False


def _system() -> str:
    """Identify the boot and the PID namespace, since containers may share a host name."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')}"
    return ""
