"""`tilerank.doctor`: what a process has to compute with, and whether that computes rightly."""

import asyncio
import platform
import socket
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module, metadata
from typing import Any

import psutil
from threadpoolctl import threadpool_info

from tilerank.cluster.budget import addressable, default_limit
from tilerank.cluster.checks import run_checks
from tilerank.cluster.cpu import CPU
from tilerank.cluster.gpu import card
from tilerank.cluster.local import local_cores
from tilerank.cluster.remote.versions import poll_versions
from tilerank.cluster.selection import active_client
from tilerank.errors import DeviceError
from tilerank.findings import Findings
from tilerank.units import format_size

_PACKAGES = ("tilerank", "numpy", "scipy", "dask", "distributed", "zarr", "fsspec", "s3fs")


@dataclass(frozen=True, repr=False)
class Diagnosis(Findings):
    processes: dict[str, dict[str, Any]]
    """The findings for "local", and for each worker by its address."""

    @property
    def ok(self) -> bool:
        return not any(found["problems"] for found in self.processes.values())

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, "processes": self.processes}

    def __repr__(self) -> str:
        lines = []
        for name, found in self.processes.items():
            rows = _rows(found) if "host" in found else []
            rows += [("PROBLEM", problem) for problem in found["problems"]]
            lines += [name, *(f"  {label:<9} {value}" for label, value in rows)]
        return "\n".join(lines)


def doctor() -> Diagnosis:
    """Examine this process and each worker of the active Dask client, and check their arithmetic.

    Returns
    -------
    Diagnosis
        It prints the BLAS, cores, memory, GPU and versions of each. `ok` says whether all passed.

    Examples
    --------
    >>> tr.doctor().ok
    True
    """
    client, processes = active_client(), {"local": _examine(None)}
    if client:
        ours, alike, others = poll_versions(client)
        answers = client.run(_on_worker, workers=alike, on_error="return") if alike else {}
        for address, found in sorted((answers | others).items()):
            problem = repr(found)
            if isinstance(found, str):
                problem = f"it has tilerank {found}, not {ours}"
            elif address in others and isinstance(found, ImportError):
                problem = "tilerank is not installed"
            processes[address] = found if isinstance(found, dict) else {"problems": [problem]}
    return Diagnosis(processes)


async def _on_worker(dask_worker: Any) -> dict[str, Any]:
    return await asyncio.to_thread(_examine, dask_worker)


def _examine(worker: Any) -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(ImportError):
            versions[name] = metadata.version(name)
    limit = addressable((worker and worker.memory_manager.memory_limit) or default_limit(), 1, 0)
    checks, gpu, no_gpu = {"cpu": run_checks(CPU)}, None, None
    try:
        count = card.count_gpus()
        checks["gpu"], cupy = run_checks(card.CHECKING), import_module("cupy")
        runtime = cupy.cuda.runtime
        versions |= {"cupy": cupy.__version__, "cuda": _dotted(runtime.runtimeGetVersion())}
        versions |= {"driver": _dotted(runtime.driverGetVersion())}
        gpu = {**vars(card.describe_gpu()), "visible": count}
    except (DeviceError, RuntimeError) as error:
        no_gpu = str(error)
    libraries = (found for found in threadpool_info() if found["user_api"] == "blas")
    traits = ("internal_api", "version", "architecture")
    return {
        "host": socket.gethostname(),
        "cores": worker.state.nthreads if worker else local_cores(),
        "memory_limit": limit,
        "memory_available": psutil.virtual_memory().available,
        "blas": sorted({" ".join(str(found.get(t) or "") for t in traits) for found in libraries}),
        "gpu": gpu,
        "no_gpu": no_gpu,
        "versions": versions,
        "checks": checks,
        "problems": [
            f"{name} on the {device.upper()}: {problem}"
            for device, results in checks.items()
            for name, problem in results.items()
            if problem
        ],
    }


def _dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def _rows(found: dict[str, Any]) -> list[tuple[str, object]]:
    gpu = found["gpu"] and (
        "{name}, ".format(**found["gpu"])
        + f"{format_size(found['gpu']['free'])} free of {format_size(found['gpu']['total'])}"
        + f"; {found['gpu']['visible']} visible"
    )
    passed = (
        f"{sum(not problem for problem in results.values())} of {len(results)} pass on the "
        f"{device.upper()}"
        for device, results in found["checks"].items()
    )
    limit, available = format_size(found["memory_limit"]), format_size(found["memory_available"])
    return [
        ("host", found["host"]),
        ("cores", found["cores"]),
        ("memory", f"a limit of {limit}, with {available} available"),
        ("BLAS", "; ".join(found["blas"]) or "unknown"),
        ("GPU", gpu or f"none: {found['no_gpu']}"),
        ("versions", ", ".join(" ".join(pair) for pair in found["versions"].items())),
        ("checks", ", ".join(passed)),
    ]
