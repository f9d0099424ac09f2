"""The worker plugin that brings a job's batches to every worker, those that join later too.

The driver sends each batch to the workers that are present. It also leaves the latest one in the
scheduler's metadata, under the plugin's name, where a worker that joins finds it.

The plugin and the other functions here are made inside functions, so that they are pickled by
value. The scheduler then needs no tilerank, and a worker that lacks it can still say so.
"""

import asyncio
import pickle
from collections.abc import Awaitable, Callable
from importlib import metadata
from typing import Any

from distributed import WorkerPlugin, get_worker


def batch_plugin(name: str, topic: str) -> WorkerPlugin:
    ours = metadata.version("tilerank")

    class BatchPlugin(WorkerPlugin):
        version = batch = problem = ""
        assignment: Any = None

        async def setup(self, worker: Any) -> None:
            self.lock = asyncio.Lock()
            await self.receive(worker, None)

        async def receive(self, worker: Any, sent: tuple[str, bytes] | None) -> None:
            async with self.lock:
                current = sent or await worker.scheduler.get_metadata(keys=[name], default=None)
                if not current or current[0] == self.batch:
                    return
                self.teardown(worker)
                self.batch, news = current[0], {"batch": current[0]}
                try:
                    if not await self.begin(worker, current[1]):
                        return
                except Exception as error:
                    self.problem = news["problem"] = (
                        f"The Dask worker at {worker.address} cannot import {error.name}. Install "
                        "tilerank on each worker, with whatever the operands need."
                        if isinstance(error, ImportError)
                        else str(error)
                    )
                await worker.scheduler.log_event(topic=topic, msg=news)

        async def begin(self, worker: Any, pickled: bytes) -> bool:
            """Check and accept a batch, and return whether the worker's offer has changed."""
            self.version = self.version or metadata.version("tilerank")
            if self.version != ours:
                raise RuntimeError(
                    f"The Dask worker at {worker.address} has tilerank {self.version}, and the "
                    f"driver has {ours}. Install the same version on each."
                )
            arrived = pickle.loads(pickled)
            is_new, self.assignment = await arrived.begin(worker), arrived
            return bool(is_new)

        def teardown(self, worker: Any) -> None:
            if self.assignment:
                self.assignment.stopped = True
            self.assignment, self.problem = None, ""

    return BatchPlugin()


def delivery_function(name: str) -> Callable[..., Awaitable[None]]:
    async def tilerank_deliver(sent: tuple[str, bytes], dask_worker: Any) -> None:
        if plugin := dask_worker.plugins.get(name):  # Or it is joining, and will fetch by itself.
            await plugin.receive(dask_worker, sent)

    return tilerank_deliver


def task_function(name: str, batch: str) -> Callable[..., Any]:
    def tilerank_task(position: int, *needs: Any) -> Any:
        plugin: Any = get_worker().plugins.get(name)
        assignment = plugin and plugin.assignment
        if not assignment or assignment.name != batch:
            raise RuntimeError(getattr(plugin, "problem", "") or "The job has been withdrawn.")
        return assignment.run(position, *needs)

    return tilerank_task


def unrunnable_keys() -> Callable[..., list[Any]]:
    """Make a function for the scheduler that lists the tasks for which no worker had room."""
    return lambda dask_scheduler: [task.key for task in dask_scheduler.unrunnable]


def abandoned_plugins() -> Callable[..., list[str]]:
    """Make a function for the scheduler that lists the plugins whose driver is gone."""
    return lambda dask_scheduler: [
        name
        for name in dask_scheduler.worker_plugins
        if name.startswith("tilerank-") and name.partition("@")[2] not in dask_scheduler.clients
    ]
