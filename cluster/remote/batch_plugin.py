"""The plugin that brings a batch to every worker, those that join later too.

It and the other functions here are made inside functions, so that they are pickled by value. The
scheduler then needs no tilerank, and a worker that lacks it can still say so.
"""

from collections.abc import Callable
from typing import Any

from distributed import WorkerPlugin


def batch_plugin(name: str, topic: str, version: str, assignment: bytes) -> WorkerPlugin:
    class BatchPlugin(WorkerPlugin):
        ready: Any = None

        async def setup(self, worker: Any) -> None:
            import pickle
            from importlib import metadata

            try:
                if (theirs := metadata.version("tilerank")) != version:
                    raise RuntimeError(
                        f"The Dask worker at {worker.address} has tilerank {theirs}, and the "
                        f"driver has {version}. Install the same version on each."
                    )
                arrived = pickle.loads(assignment)
                is_new, self.ready = await arrived.begin(worker), arrived
                if is_new:
                    await worker.scheduler.log_event(topic=topic, msg={"batch": name})
            except Exception as error:
                problem = str(error)
                if isinstance(error, ImportError):
                    problem = (
                        f"The Dask worker at {worker.address} cannot import {error.name}. Install "
                        "tilerank on each worker, with whatever the operands need."
                    )
                self.problem = problem
                await worker.scheduler.log_event(
                    topic=topic, msg={"batch": name, "problem": problem}
                )

        def teardown(self, worker: Any) -> None:
            if self.ready:
                self.ready.stopped = True

    return BatchPlugin()


def task_function(name: str) -> Callable[..., Any]:
    def tilerank_task(position: int, *needs: Any) -> Any:
        from distributed import get_worker

        plugin: Any = get_worker().plugins.get(name)
        if plugin is None or plugin.ready is None:
            raise RuntimeError(getattr(plugin, "problem", "The job has been withdrawn."))
        return plugin.ready.run(position, *needs)

    return tilerank_task


def unrunnable_keys() -> Callable[..., list[Any]]:
    """For the scheduler: the tasks that no worker had room for."""
    return lambda dask_scheduler: [task.key for task in dask_scheduler.unrunnable]


def abandoned_plugins() -> Callable[..., list[str]]:
    """For the scheduler: the batches whose driver is gone."""

    def find(dask_scheduler: Any) -> list[str]:
        ours = (name for name in dask_scheduler.worker_plugins if name.startswith("tilerank-"))
        return [name for name in ours if name.partition("@")[2] not in dask_scheduler.clients]

    return find
