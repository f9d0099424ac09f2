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
    """Known only on the same system. Elsewhere, only its silence tells."""
    if (process.get("host"), process.get("system")) != (socket.gethostname(), _system()):
        return False
    try:
        return psutil.Process(int(process["pid"])).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
    except (psutil.Error, KeyError, TypeError, ValueError):
        return False


def _system() -> str:
    """Containers may share a host name, and not their process numbers."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')}"
    return ""
