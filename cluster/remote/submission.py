"""Submit the tasks of one batch to a cluster, and collect their results."""

import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from dask.task_spec import Task
from distributed import Client, Future, KilledWorker

from tilerank.cluster.executor import Batch, Observer
from tilerank.cluster.remote.background import in_background
from tilerank.cluster.remote.batch_plugin import task_function, unrunnable_keys
from tilerank.cluster.remote.worker import Raised
from tilerank.errors import ClusterError

POLL = 0.25
_QUIET = 5.0
"""Seconds without news before asking whether any worker could run a task."""
_RESUBMISSIONS = 1
"""How often a task that Dask has given up on is resubmitted while no other task finishes."""


class BatchSubmission:
    def __init__(
        self,
        client: Client,
        plugin: str,
        name: str,
        batch: Batch,
        claim: dict[str, int],
        inbox: SimpleQueue[Any],
    ) -> None:
        """`inbox` gets the workers' news of this batch."""
        self.client, self.batch, self.claim, self.inbox = client, batch, claim, inbox
        self.function, self.keys = task_function(plugin, name), batch.keys(name)
        self.pending: dict[Future[Any], int] = {}
        self.attempts, self.deaths = Counter[int](), Counter[int]()
        self.fetchers = ThreadPoolExecutor(4, thread_name_prefix="tilerank-fetch")
        self.name, self.uncounted, self.counted_at = name, list[int](), time.monotonic()
        self.tokens: list[object] = []

    def follow(self, observer: Observer, window: int) -> None:
        """At most `window` tasks are submitted and not yet collected."""
        heard, lacking, total = time.monotonic(), "", len(self.keys)
        while self.pending or len(self.attempts) < total:
            self._submit(list(range(len(self.attempts), total)[: window - len(self.pending)]))
            self._count()
            observer.waiting(lacking)
            try:
                news = self.inbox.get(timeout=POLL)
            except Empty:
                if self.client.status != "running":
                    raise CancelledError from None
                if time.monotonic() - heard > _QUIET:
                    heard, lacking = time.monotonic(), self._lacking()
                continue
            heard, lacking = time.monotonic(), ""
            if isinstance(news, tuple):
                self._collect(news[0], news[1].result, observer)
            elif "problem" in news:
                raise ClusterError(news["problem"])
            elif "fraction" in news:
                observer.advanced(news["position"], news["fraction"])
            else:
                self._wake()

    def abandon(self) -> None:
        self.fetchers.shutdown(wait=False, cancel_futures=True)
        self.tokens = []
        if self.pending and self.client.status == "running":
            with suppress(Exception):  # The scheduler may be what failed.
                self.client.cancel(list(self.pending))

    def _submit(self, positions: list[int]) -> None:
        if not positions:
            return
        graph, keys = dict(self.batch.graph), {}
        for position in positions:
            key: Any = self.keys[position]
            key += (self.attempts[position],) if position in self.attempts else ()
            self.attempts[position] += 1
            graph[key] = Task(key, self.function, position, *self.batch.arguments(position))
            keys[key] = position
        for future in self.client.get(graph, list(keys), sync=False, resources=self.claim or None):
            self.pending[future] = keys[future.key]
            future.add_done_callback(self._fetch)

    def _fetch(self, future: "Future[Any]") -> None:
        """Fetch a result on another thread. If it is lost with its worker, the fetch waits until
        it is computed again, which may need this thread to call `_wake`."""
        with suppress(RuntimeError):  # The submission is over.
            fetching = self.fetchers.submit(future.result)
            fetching.add_done_callback(lambda outcome: self.inbox.put((future, outcome)))

    def _collect(
        self, future: "Future[Any]", outcome: Callable[[], Any], observer: Observer
    ) -> None:
        if future not in self.pending:
            return
        try:
            result = outcome()
        except KilledWorker:
            # Dask blames a death on every task that waited there, not just on those that ran.
            self.deaths[self.pending[future]] += 1
            if self.deaths[self.pending[future]] > _RESUBMISSIONS:
                raise
            self._again([future])
            return
        except RuntimeError as error:
            if type(error) is RuntimeError and str(error).startswith("The Dask worker"):
                raise ClusterError(str(error)) from None
            raise
        if isinstance(result, Raised):
            raise result.error
        self.deaths.clear()
        self.uncounted.append(position := self.pending.pop(future))
        observer.finished(position, result)
        future.release()

    def _count(self) -> None:
        """Scatter an empty value under the name of each finished task, for Dask's progress panel.

        The task itself is released, or Dask would run it again if its worker died. A scattered
        value is only lost.
        """
        if self.uncounted and time.monotonic() > self.counted_at + POLL:
            values, tokens = {f"{self.name}-{n}": 0 for n in self.uncounted}, self.tokens
            self.uncounted, self.counted_at = [], time.monotonic()

            async def scatter() -> None:
                tokens.append(await self.client.scatter(values, direct=False))

            in_background(self.client, scatter)

    def _again(self, futures: list["Future[Any]"]) -> None:
        positions = sorted(self.pending.pop(future) for future in futures)
        self.client.cancel(futures)
        self._submit(positions)

    def _wake(self) -> None:
        """Resubmit the unrunnable tasks. Dask reconsiders them only when a worker joins, which is
        before that worker has offered its resources."""
        unrunnable = set(self.client.run_on_scheduler(unrunnable_keys()))
        if futures := [future for future in self.pending if future.key in unrunnable]:
            self._again(futures)

    def _lacking(self) -> str:
        workers = self.client.scheduler_info(n_workers=-1).get("workers", {}).values()
        for offer in (worker["resources"] for worker in workers):
            if all(offer.get(name, 0) >= amount for name, amount in self.claim.items()):
                self._wake()
                return ""
        owned: Any = getattr(self.client, "_owned", None)
        asked, is_fixed = getattr(owned, "worker_spec", None), not getattr(owned, "_adaptive", None)
        if asked and is_fixed and not owned.workers:  # Nobody else would start more.
            raise ClusterError(
                "All of the cluster's workers have ended, perhaps at the queue's time limit. Run "
                "the same command again: it resumes."
            )
        return "waiting for a Dask worker" + " with room for a task" * bool(workers)
