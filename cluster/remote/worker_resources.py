"""Ask a cluster's workers what they have, and derive the resources that a plan may count on."""

import math
from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any

from distributed import Client

from tilerank.cluster.budget import Limits, Resources
from tilerank.cluster.gpu.choice import DEFAULT_SHARE
from tilerank.cluster.remote.versions import poll_versions
from tilerank.cluster.remote.worker import Process, describe, host_and_pid
from tilerank.errors import ClusterError, TilerankError

_UNBOUNDED = 8
"""Workers to plan for, where a cluster may grow without limit."""


def cluster_resources(client: Client, limits: Limits) -> Resources | None:
    """Return the resources of the client's workers, or None if no worker answered."""
    present = _check_versions(client)
    if not present:
        return None
    asked: dict[str, Any] = {"workers": present, "on_error": "return"}
    answers = client.run(describe, limits, host_and_pid(), **asked).values()
    workers = [answer for answer in answers if isinstance(answer, tuple)]
    errors = [answer for answer in answers if isinstance(answer, Exception)]
    for error in errors:
        if isinstance(error, TilerankError):  # It has no GPU, and others may.
            if not workers:
                raise error
        elif not isinstance(error, OSError):  # Then it was leaving.
            raise ClusterError(f"A Dask worker cannot run tilerank: {error!r}. Install it anew.")
    return combined(workers, _expected(client), bool(errors)) if workers else None


def _check_versions(client: Client) -> list[str]:
    """Return the workers that answered, or raise if one has another version or none."""
    ours, present, others = poll_versions(client)
    for address, theirs in others.items():
        if isinstance(theirs, ImportError):
            raise ClusterError(
                f"The Dask worker at {address} cannot import tilerank. Install tilerank on each "
                "worker, or close the client to run locally."
            )
        if isinstance(theirs, str):
            raise ClusterError(
                f"The Dask worker at {address} has tilerank {theirs}, and this process has "
                f"{ours}. Install the same version on each."
            )
    return present


def combined(workers: list[tuple[Process, Resources]], expected: int, partial: bool) -> Resources:
    """Plan for the worker with least memory per thread, since a task may land on any worker.

    If any worker has a GPU, the arithmetic is planned for those that do.
    """
    everyone, hosts = len(workers), Counter(host for (host, _), _ in workers)
    workers = [worker for worker in workers if worker[1].gpu] or workers
    processes = defaultdict(list)
    for process, worker in workers:
        processes[process].append(worker)
    found = [  # Workers that share a process share its limit.
        replace(group[0], limit=min(w.limit for w in group), cores=sum(w.cores for w in group))
        for group in processes.values()
    ]
    tightest = min(found, key=lambda worker: worker.budget / worker.cores)
    alike = len(found) == len(workers) and len({(w.limit, w.cores) for w in found}) == 1
    count = max(1, sum(worker.cores for worker in found) // tightest.cores)
    if tightest.gpu:
        sharers = Counter((host, w.gpu.bus) for (host, _), w in workers if w.gpu)
        gpus = [(w.gpu, host) for (host, _), w in workers if w.gpu]
        limit = min(
            gpu.limit
            if (n := sharers[host, gpu.bus]) == 1
            else min(gpu.limit, int(DEFAULT_SHARE * gpu.free / n))
            for gpu, host in gpus
        )
        cores = min(max(1, gpu.cores // hosts[host]) for gpu, host in gpus)
        tightest, count = (
            replace(tightest, gpu=replace(tightest.gpu, limit=limit, cores=cores)),
            len(found),
        )
    # More may come, so even a single worker gets a plan that another could share.
    coming = 0 if partial else max(0, expected - everyone)
    planned = max(count + coming, 1 if tightest.gpu else 2)
    return replace(tightest, workers=planned, present=len(workers), task_per_core=not alike)


def _expected(client: Client) -> int:
    """Workers that the cluster has asked for, or may ask for."""
    cluster = client.cluster
    most = getattr(getattr(cluster, "_adaptive", None), "maximum", 0)
    return max(len(getattr(cluster, "plan", ())), _UNBOUNDED if math.isinf(most) else int(most))
