"""The executor that runs batches on the workers of a `distributed.Client`."""

import os
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cache, partial
from queue import SimpleQueue
from typing import Any
from weakref import WeakSet, finalize

import cloudpickle
from distributed import Client, KilledWorker
from distributed.scheduler import NoWorkerError

from tilerank.cluster.budget import Limits, Resources
from tilerank.cluster.executor import Batch, Observer, Snapshot
from tilerank.cluster.peak import peak_resident_memory
from tilerank.cluster.remote import worker_resources
from tilerank.cluster.remote.background import in_background
from tilerank.cluster.remote.batch_plugin import abandoned_plugins, batch_plugin, delivery_function
from tilerank.cluster.remote.dashboard import page_link, shown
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
        self._idle_plugins: list[str] = []  # One, unless batches have run at the same time.
        # The collector may run on the client's own thread, where waiting would block the answer.
        finalize(self, _withdraw, client, self._idle_plugins, 0).atexit = False

    @property
    def dashboard(self) -> str | None:
        return page_link(self.client)

    def showing(
        self, snapshot: Callable[[], Snapshot], is_named: bool
    ) -> AbstractContextManager[None]:
        return shown(self.client, snapshot, is_named) if self.dashboard else nullcontext()

    def peak_memory(self) -> int | None:
        ask = partial(self.client.run, peak_resident_memory, on_error="ignore")
        answers = in_background(self.client, ask, _WITHDRAWAL_SECONDS / 5)
        return max((answers.result() or {}).values(), default=None) if answers.done() else None

    def resources(self, limits: Limits, waiting: Callable[[str], None]) -> Resources:
        self.limits = limits
        with self._connected():
            abandoned = self.client.run_on_scheduler(abandoned_plugins())
            _withdraw(self.client, abandoned, _WITHDRAWAL_SECONDS)
            while not (found := worker_resources.cluster_resources(self.client, limits)):
                self._await_a_worker(waiting)
        self.planned = found
        return found

    def _await_a_worker(self, waiting: Callable[[str], None]) -> None:
        """Submit a trivial task and wait, since an adaptive cluster starts workers on demand."""
        probe, start = (
            self.client.submit(os.getpid, key=f"await-tilerank-{uuid.uuid4().hex}"),
            time.monotonic(),
        )
        while not probe.done():
            waiting("waiting for a Dask worker" if time.monotonic() - start > 1 else "")
            time.sleep(POLL / 4)
        probe.result()
        self._probe = probe  # A worker that holds a result is not the first to be retired.

    def run(self, batch: Batch, observer: Observer) -> None:
        name = f"{batch.name}-{uuid.uuid4().hex}"
        with self._connected(), self._inbox(name) as inbox, self._plugin() as plugin:
            self._publish(plugin, name, batch)
            claim = self._claim(batch)
            submission = BatchSubmission(self.client, plugin, name, batch, claim, inbox)
            try:
                submission.follow(observer, self._window(batch))
            finally:
                submission.abandon()
        if submission.attempts.total() > len(batch.items):
            self.close()  # The first attempt of a resubmitted task may still be running.

    def close(self) -> None:
        _withdraw(self.client, self._idle_plugins, _WITHDRAWAL_SECONDS)

    def _claim(self, batch: Batch) -> dict[str, int]:
        """Return the resources that each task claims: none in a user's graph of unknown needs."""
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
        """Return how many tasks to submit ahead, so that large results do not pile up."""
        if batch.bulky and not batch.needs and self.planned:
            return 2 * batch.concurrency * (self.planned.present or 1)
        return len(batch.items)

    @contextmanager
    def _inbox(self, name: str) -> Iterator[SimpleQueue[Any]]:
        """Yield the queue that receives the workers' news of a batch."""
        if self.client not in _subscribed:
            self.client.subscribe_topic(TOPIC, _deliver)
            _subscribed.add(self.client)
        try:
            yield _inboxes.setdefault(name, SimpleQueue())
        finally:
            del _inboxes[name]

    @contextmanager
    def _plugin(self) -> Iterator[str]:
        """Yield the name of a registered plugin, which is kept for the next batch on success."""
        kept = ""
        with suppress(IndexError):
            kept = self._idle_plugins.pop()
        name = kept or f"tilerank-{uuid.uuid4().hex}@{self.client.id}"
        try:
            if not kept:
                self._broadcast(self.client.register_plugin, batch_plugin(name, TOPIC), name)
            yield name
        except BaseException:
            _withdraw(self.client, [name], _WITHDRAWAL_SECONDS)
            raise
        self._idle_plugins.append(name)

    def _publish(self, plugin: str, name: str, batch: Batch) -> None:
        """Leave the batch with the scheduler, and send it to every worker to check."""
        stamps = {source: stamp for source in batch.unchecked if (stamp := self.stamp(source))}
        assignment = Assignment(name, replace(batch, graph={}), self.limits, host_and_pid(), stamps)
        self.client.set_metadata(plugin, sent := (name, cloudpickle.dumps(assignment)))
        self._broadcast(self.client.run, delivery_function(plugin), sent)

    def _broadcast(self, send: Callable[..., object], *arguments: object) -> None:
        for attempts_left in range(8, -1, -1):
            try:
                send(*arguments)
                return
            except OSError:  # A worker was leaving.
                if not attempts_left or self.client.status != "running":
                    raise
                time.sleep(2 * POLL)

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


def _withdraw(client: Client, plugins: list[str], seconds: float) -> None:
    """Unregister the plugins, which stops their tasks, and empty the list.

    Dask waits for every worker's answer, and one may be hanging, so this waits only `seconds`.
    """

    def forget(name: str, dask_scheduler: Any) -> None:
        dask_scheduler.task_metadata.pop(name, None)

    async def unregister(name: str) -> None:
        await client.run_on_scheduler(forget, name)
        await client.unregister_worker_plugin(name)

    while plugins and client.status == "running":
        in_background(client, partial(unregister, plugins.pop()), seconds)


def _deliver(event: tuple[float, Any]) -> None:
    if isinstance(news := event[1], dict) and (inbox := _inboxes.get(news.get("batch", ""))):
        inbox.put(news)
