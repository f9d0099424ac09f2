"""The same tasks on the workers of a `distributed.Client`."""

import os
import socket
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from importlib.metadata import version
from typing import Any

from distributed import Client, KilledWorker, as_completed

from tilerank.cluster.budget import Resources, default_limit, process_baseline
from tilerank.cluster.executor import Batch, Observer, ignore_ticks
from tilerank.errors import ClusterError
from tilerank.units import MiB

_SHARE = 0.7
"""Workers spill at 70% of their limit, pause at 80% and are killed at 95%."""
_PATIENCE = 60
_LOOKS = (0, 0.5, 1, 2)
"""Seconds before each look for a path. A network file system may show a new folder late."""


class ClientExecutor:
    def __init__(self, client: Client) -> None:
        self.client = client

    def resources(self, limits) -> Resources:
        limit = limits.memory
        """Every task may land on any worker, so the one with least memory per thread counts."""
        processes = defaultdict(list)
        for process, worker in self._probe().values():
            ours = process == _process()  # Then the limit is on what the call adds.
            processes[process].append(replace(worker, baseline=0) if ours else worker)
        found = []
        for workers in processes.values():  # Workers that share a process share its limit.
            own = min(worker.limit for worker in workers)
            cores = sum(worker.cores for worker in workers)
            found.append(replace(workers[0], limit=min(own, limit or own), cores=cores))
        tightest = min(found, key=lambda worker: worker.budget / worker.cores)
        threads = sum(worker.cores for worker in found)
        return replace(tightest, workers=max(1, threads // tightest.cores))

    def _probe(self) -> dict[str, tuple[tuple[str, int], Resources]]:
        try:
            self.client.wait_for_workers(1, timeout=_PATIENCE)
            self._check_versions()
            return dict(self.client.run(_describe_worker))
        except TimeoutError:
            problem = f"has had no workers for {_PATIENCE} seconds. Start some"
        except ImportError as error:
            problem = f"has a worker that cannot import {error.name}. Install tilerank on each"
        raise ClusterError(f"The Dask cluster {problem}, or close the client to run locally.")

    def _check_versions(self) -> None:
        """With a function of the standard library, which any release's worker can run."""
        ours = version("tilerank")
        for address, theirs in self.client.run(version, "tilerank").items():
            if theirs != ours:
                raise ClusterError(
                    f"The Dask worker at {address} has tilerank {theirs}, and this process has "
                    f"{ours}. Install the same version on each."
                )

    def _check_paths(self, paths: Sequence[str]) -> None:
        """Or a chunk that a worker cannot see would pass for a lost one, or for the fill value."""
        for pause in _LOOKS:
            time.sleep(pause)
            answers = self.client.run(_unseen, paths, on_error="ignore")  # A worker may be leaving.
            if not any(answers.values()):
                return
        address, (path, *_) = next(item for item in answers.items() if item[1])
        raise ClusterError(
            f"The Dask worker at {address} cannot see {path}. Put the inputs, the output and "
            "scratch= (--scratch) on a file system that every worker has at the same path."
        )

    def run(self, batch: Batch, observer: Observer) -> None:
        self._check_paths(batch.paths)
        graph, positions = batch.as_graph(lambda position: ignore_ticks)
        futures = self.client.get(graph, list(positions), sync=False)
        try:
            for future in as_completed(futures, loop=self.client.loop):
                observer.finished(positions[future.key], future.result())
                future.release()  # Or finished tiles would pile up on the workers.
        except (KilledWorker, CancelledError) as error:
            raise ClusterError(
                f"The Dask cluster lost a task: {error}. Check the workers' logs, then run the "
                "same command again: it resumes."
            ) from error
        finally:
            with suppress(Exception):  # The scheduler may be what failed.
                self.client.cancel(futures)


def _unseen(paths: Sequence[str]) -> list[str]:
    return [path for path in paths if not os.path.exists(path)]


def _process() -> tuple[str, int]:
    return socket.gethostname(), os.getpid()


def _describe_worker(dask_worker: Any) -> tuple[tuple[str, int], Resources]:
    import_module("tilerank.cluster.cpu")  # BLAS is part of the baseline.
    return _process(), Resources(
        limit=dask_worker.memory_manager.memory_limit or default_limit(),
        cores=dask_worker.state.nthreads,
        baseline=process_baseline(128 * MiB),
        share=_SHARE,
        task_per_core=True,
        remote=True,
    )
