"""Starting worker processes on this machine, and reaching a scheduler that is already there."""

import logging
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from html import escape
from pathlib import Path
from typing import Any

import dask.config
from distributed import Client, Nanny, Scheduler, Security, SpecCluster
from distributed.deploy.cluster import Cluster

from tilerank.cluster import ulimits
from tilerank.cluster.budget import addressable, checked_device, default_limit
from tilerank.cluster.gpu import card
from tilerank.cluster.local import local_cores
from tilerank.cluster.remote.dashboard import page_link
from tilerank.cluster.remote.guard import REMEDY, check_main_guard, imported_script
from tilerank.cluster.remote.worker import IDLE
from tilerank.cluster.sizes import parse_size
from tilerank.cluster.streams import occupy_closed_descriptors, say
from tilerank.errors import ArgumentError, ClusterError, DeviceError, TilerankError
from tilerank.units import MiB, format_size, whole_number

LOOPBACK = "127.0.0.1"
_SMALLEST_WORKER = 224 * MiB
_ADDRESSES = 256 * MiB
"""The address space that Dask's threads and the dashboard map."""
_CONNECT_SECONDS = 10
_PRELOAD = "tilerank.cluster.remote.worker"

Spec = dict[str, Any]


class OwningClient(Client):
    """A client that closes its cluster when it is closed."""

    _owned: Any = None

    def _repr_html_(self) -> str:
        """Dask's card, under a link to the page of tilerank's jobs."""
        link = escape(page_link(self) or "")
        ours = f'<p><b>tilerank jobs:</b> <a href="{link}" target="_blank">{link}</a></p>'
        return f"{ours * bool(link)}{Client._repr_html_(self)}"

    def close(self, *arguments: Any, **options: Any) -> Any:
        cluster, self._owned = self._owned, None
        try:
            return Client.close(self, *arguments, **options)
        finally:
            if cluster is not None:
                cluster.close()


class ProcessCluster(SpecCluster):
    def __init__(self, count: int, worker: Callable[[int], Spec], scheduler: Spec) -> None:
        self._numbered = worker
        workers = {number: worker(number) for number in range(count)}
        SpecCluster.__init__(self, workers, scheduler, worker(0), silence_logs=logging.ERROR)

    def new_worker_spec(self) -> dict[int, Spec]:
        """Give a worker that `scale` or `adapt` adds the lowest free number, and that GPU."""
        number = min(set(range(len(self.worker_spec) + 1)) - self.worker_spec.keys())
        return {number: self._numbered(number)}

    def _update_worker_status(self, op: str, msg: Any) -> None:
        """Nannies restart their workers. `SpecCluster` would close one for good if its worker was
        away 15 seconds after a death, even on its way back from a second."""
        Cluster._update_worker_status(self, op, msg)


def local_cluster(
    workers: int | None = None,
    memory: int | str | None = None,
    *,
    threads: int | None = None,
    device: str = "auto",
    gpu_memory: int | str | None = None,
    host: str = LOOPBACK,
    dashboard_address: str | None = None,
    quiet: bool = False,
) -> Client:
    """Start worker processes on this machine, with a dashboard. Later calls run on them.

    In a script, call it under `if __name__ == "__main__":`, since workers import the script.

    Parameters
    ----------
    workers
        How many. By default there is one for each GPU, or else up to four.
    memory, gpu_memory
        The limits of each worker, as bytes or strings such as "2GiB".
    threads
        The threads of each worker. By default the cores are shared out.
    device
        "auto" gives each GPU a worker, "gpu" insists on that, and "cpu" uses none.
    host, dashboard_address
        Where the cluster and the dashboard listen. By default both are on loopback.
    quiet
        Whether to keep from printing the dashboard's address.

    Returns
    -------
    distributed.Client
        It is active, and closing it stops the workers.

    Examples
    --------
    >>> with tr.local_cluster(workers=1, memory="512MiB", quiet=True):
    ...     tr.matmul([[1, 2], [3, 4]], [1, 1]).compute()
    array([3, 7])
    """
    checked_device(device)
    gpus = [] if device == "cpu" else _visible_gpus(required=device == "gpu")
    count = (
        (len(gpus) or min(4, local_cores()))
        if workers is None
        else whole_number(workers, "workers", 0)
    )
    if device == "gpu" and count > len(gpus):
        raise DeviceError(
            f"There are {len(gpus)} GPUs for {count} workers, and each GPU takes one. Ask for "
            "fewer workers."
        )
    for_cuda = 2 * card.RUNTIME * bool(gpus)
    usual = max(512 * MiB, 2 * default_limit() // max(1, count)) + for_cuda
    limit = usual if memory is None else parse_size(memory)
    if limit < _SMALLEST_WORKER:
        raise ArgumentError(
            f"A Dask worker cannot run in {format_size(limit)}: it holds half of that when idle. "
            "Give each 256MiB or more."
        )
    shared = max(1 + bool(gpus), local_cores() // max(1, count))
    options: dict[str, Any] = {
        "nthreads": shared if threads is None else whole_number(threads, "threads", 1)
    }
    _check_limits(count, options["nthreads"])
    limit = addressable(limit, options["nthreads"], IDLE, wanted=0 if memory is None else limit)
    protocol = "tls" if Security().require_encryption else "tcp"
    options |= {"memory_limit": limit, "protocol": protocol}
    options["preload"] = [*dask.config.get("distributed.worker.preload"), _PRELOAD]
    gpu_offer = {} if gpu_memory is None else {"gpu_memory": parse_size(gpu_memory, "gpu_memory")}

    def worker(number: int) -> Spec:
        mine = gpus[number : number + 1]
        settings: dict[str, Any] = {"host": host, "dashboard_address": f"{LOOPBACK}:0"}
        settings |= {"env": {"CUDA_VISIBLE_DEVICES": "".join(mine)}, "silence_logs": logging.ERROR}
        settings |= {"resources": {"GPU": 1, **gpu_offer} if mine else None}
        return {"cls": Nanny, "options": options | settings}

    listening = {"host": host, "port": 0, "dashboard": True, "protocol": protocol}
    listening["dashboard_address"] = dashboard_address or default_dashboard()
    check_main_guard()
    scheduler = {"cls": Scheduler, "options": listening}
    return start(lambda: ProcessCluster(count, worker, scheduler), quiet, ready=count)


def start(make: Callable[[], Any], quiet: bool, ready: int = 0) -> Client:
    """A client that owns the cluster which `make` starts."""
    _check_limits()
    cluster = None
    try:
        with _environment_kept():
            cluster = make()
            client = OwningClient(cluster)  # type: ignore[no-untyped-call]
            client._owned = cluster
            if ready:
                client.wait_for_workers(ready, timeout=120)
    except BaseException as error:
        if cluster is not None:
            with suppress(Exception):
                cluster.close()
        if isinstance(error, TilerankError) or not isinstance(error, Exception):
            raise
        if explanation := ulimits.explained(error):
            raise explanation from None
        root: BaseException = error
        while root.__cause__ and not isinstance(root.__cause__, KeyError):  # That says only a key.
            root = root.__cause__
        problem = str(root).strip() or type(root).__name__
        is_rerun = "Nanny" in f"{error} {root}" and imported_script()
        hint = REMEDY if is_rerun else "Check its options, and any message of its workers."
        raise ClusterError(
            f"The Dask cluster did not start: {problem.rstrip('.')}. {hint}"
        ) from None
    return _announced(client, quiet)


def connect(scheduler: str, quiet: bool) -> Client:
    """`scheduler` is an address, or the file that a scheduler wrote."""
    _check_limits()
    where = {"address": scheduler}
    if "://" not in scheduler and (":" not in scheduler or Path(scheduler).exists()):
        where, deadline = {"scheduler_file": scheduler}, time.monotonic() + _CONNECT_SECONDS / 2
        while not Path(scheduler).is_file():  # Dask would wait for ever.
            if time.monotonic() > deadline:
                raise ClusterError(
                    f"There is no scheduler file {scheduler}. Give the file that `dask scheduler "
                    "--scheduler-file` wrote, or an address such as tcp://host:8786."
                )
            time.sleep(0.2)
    try:
        return _announced(Client(**where, timeout=_CONNECT_SECONDS), quiet)
    except Exception as error:  # Bad addresses, files and certificates fail in many ways.
        problem = str(error.__cause__ or error).rstrip(".") or type(error).__name__
        raise ClusterError(
            f"Cannot reach the Dask scheduler at {scheduler}: {problem}. Check that it is running, "
            "its address, and Dask's TLS settings if it uses them."
        ) from None


def default_dashboard() -> str:
    """Dask's usual port, if it is free. Without a host, Dask would listen on every interface."""
    with socket.socket() as probe, suppress(OSError):
        probe.bind((LOOPBACK, 8787))
        return f"{LOOPBACK}:8787"
    return f"{LOOPBACK}:0"


def _check_limits(workers: int = 0, threads: int = 0) -> None:
    """Refuse limits on threads, files or address space under which Dask would hang or fail."""
    occupy_closed_descriptors()
    if workers and not os.stat(".").st_nlink:
        raise ClusterError(
            "The working folder has been deleted, and worker processes start in it. Change to a "
            "folder that exists."
        )
    ulimits.affordable_cores()
    purpose = f"{workers} Dask worker{'s' * (workers > 1)}" if workers else "a Dask cluster"
    each = 10 + threads * ulimits.THREADS_PER_CORE
    ulimits.require(purpose, ulimits.file_limits(), 24 + 20 * workers)
    ulimits.require(purpose, ulimits.thread_limits(), 16 + each * workers)
    ulimits.require(purpose, ulimits.address_limits(), _ADDRESSES + ulimits.address_per_core())


def _announced(client: Client, quiet: bool) -> Client:
    if (link := page_link(client)) and not quiet:
        say(f"Dashboard: {link}")
    return client


@contextmanager
def _environment_kept() -> Iterator[None]:
    """Restore the environment, in which a nanny sets variables that limit BLAS to one thread."""
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def _visible_gpus(required: bool) -> list[str]:
    """List the GPUs from another process, so that this one need not load CUDA's libraries."""
    problem = card.NO_CUPY
    if card.has_cupy():
        script = "import cupy; print(cupy.cuda.runtime.getDeviceCount())"
        done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
        if not done.returncode and (count := int(done.stdout.split()[-1])):
            named = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
            return named[:count] if all(named) else list(map(str, range(count)))
        problem = "CuPy finds no GPU. Run `tilerank doctor`"
    if required:
        raise DeviceError(f"Cannot start GPU workers: {problem}, or use device='cpu'.")
    return []
