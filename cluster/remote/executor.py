"""The same tasks on the workers of a `distributed.Client`."""

import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from queue import SimpleQueue
from typing import Any
from weakref import WeakSet

import cloudpickle
from distributed import Client, KilledWorker
from distributed.scheduler import NoWorkerError

from tilerank.cluster.budget import Limits, Resources
from tilerank.cluster.executor import Batch, Observer
from tilerank.cluster.remote import worker_resources
from tilerank.cluster.remote.batch_plugin import abandoned_plugins, batch_plugin
from tilerank.cluster.remote.submission import POLL, BatchSubmission
from tilerank.cluster.remote.worker import (
    CORE,
    CORES,
    GPU_MEMORY,
    IDLE,
    MEMORY,
    TOPIC,
    Assignment,
    host_and_pid,
)
from tilerank.errors import ClusterError, TilerankError

_WITHDRAWAL_SECONDS = 5

_inboxes: dict[str, SimpleQueue[Any]] = {}
_subscribed: WeakSet[Client] = WeakSet()


class ClientExecutor:
    def __init__(self, client: Client) -> None:
        self.client, self.limits = client, Limits()
        self.planned: Resources | None = None
        self.stamp: Callable[[Any], str | None] = cache(lambda source: source.stamp())

    @property
    def dashboard(self) -> str | None:
        with suppress(Exception):  # A scheduler may have none.
            return str(self.client.dashboard_link)
        return None

    def resources(self, limits: Limits, waiting: Callable[[str], None]) -> Resources:
        self.limits = limits
        with self._connected():
            for name in self.client.run_on_scheduler(abandoned_plugins()):
                self._withdraw(name)
            while not (found := worker_resources.cluster_resources(self.client, limits)):
                self._await_a_worker(waiting)
        self.planned = found
        return found

    def _await_a_worker(self, waiting: Callable[[str], None]) -> None:
        """An adaptive cluster starts none until there is a task."""
        bait, start = (
            self.client.submit(os.getpid, key=f"tilerank-await-{uuid.uuid4().hex}"),
            time.monotonic(),
        )
        while not bait.done():
            waiting("waiting for a Dask worker" if time.monotonic() - start > 1 else "")
            time.sleep(POLL / 4)
        bait.result()
        self._bait = bait  # While it holds this result, the worker is not the first to be retired.

    def run(self, batch: Batch, observer: Observer) -> None:
        name = f"{batch.name}-{uuid.uuid4().hex}@{self.client.id}"
        with self._connected(), self._assigned(name, batch) as inbox:
            submission = BatchSubmission(self.client, name, batch, self._claim(batch), inbox)
            try:
                submission.follow(observer, self._window(batch))
            finally:
                submission.abandon()

    def _claim(self, batch: Batch) -> dict[str, int]:
        """The tasks of a user's own graph have unknown needs, and wait in Dask's queue instead."""
        if batch.needs or self.planned is None:
            return {}
        beyond_idle = max(0, self.planned.baseline - IDLE)  # Such as CUDA's libraries.
        claim = {MEMORY: batch.memory + beyond_idle // batch.concurrency}
        if batch.gpu_memory:
            claim[GPU_MEMORY] = batch.gpu_memory
        if batch.concurrency < self.planned.cores and not self.planned.task_per_core:
            claim[CORES] = self.planned.cores * CORE // batch.concurrency
        return claim

    def _window(self, batch: Batch) -> int:
        """Large results would pile up on the workers if they came faster than they are fetched."""
        if batch.bulky and not batch.needs and self.planned:
            return 2 * batch.concurrency * (self.planned.present or 1)
        return len(batch.items)

    @contextmanager
    def _assigned(self, name: str, batch: Batch) -> Iterator[SimpleQueue[Any]]:
        client, inbox = self.client, _inboxes.setdefault(name, SimpleQueue())
        if client not in _subscribed:
            client.subscribe_topic(TOPIC, _deliver)
            _subscribed.add(client)
        stamps = {source: stamp for source in batch.unchecked if (stamp := self.stamp(source))}
        assignment = Assignment(name, replace(batch, graph={}), self.limits, host_and_pid(), stamps)
        plugin = batch_plugin(name, TOPIC, version("tilerank"), cloudpickle.dumps(assignment))
        try:
            for attempts_left in range(8, -1, -1):
                try:
                    client.register_plugin(plugin, name)
                    break
                except OSError:  # A worker was leaving.
                    if not attempts_left or client.status != "running":
                        raise
                    time.sleep(2 * POLL)
            yield inbox
        finally:
            del _inboxes[name]
            if client.status == "running":
                self._withdraw(name)

    def _withdraw(self, name: str) -> None:
        """Dask waits for every worker's answer, and one of them may be hanging."""

        def unregister() -> None:
            with suppress(Exception):  # A worker was leaving, or another driver was quicker.
                self.client.unregister_worker_plugin(name)

        (thread := threading.Thread(target=unregister, daemon=True)).start()
        thread.join(_WITHDRAWAL_SECONDS)

    @contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            yield
        except TilerankError:
            raise
        except (KilledWorker, NoWorkerError) as error:
            raise ClusterError(
                f"The Dask cluster cannot finish a task: {error} Check the workers' logs, then run "
                "the same command again: it resumes."
            ) from None
        except Exception as error:
            if self.client.status == "running" and not isinstance(error, CancelledError):
                raise
            raise ClusterError(
                "The Dask scheduler was lost or restarted, or the job's tasks were cancelled "
                "there. Start a cluster, and run the same command again: it resumes."
            ) from error


def _deliver(event: tuple[float, Any]) -> None:
    if isinstance(news := event[1], dict) and (inbox := _inboxes.get(news.get("batch", ""))):
        inbox.put(news)
