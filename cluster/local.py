"""Tasks on Dask's threaded scheduler, in this process."""

import gc
import threading
import traceback
import uuid
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import dask.config
import dask.threaded
from dask.system import CPU_COUNT
from dask.task_spec import Task
from dask.typing import Key

from tilerank.cluster.budget import Limits, Resources, local_resources
from tilerank.cluster.executor import Batch, Observer, Tick
from tilerank.cluster.gpu.choice import runtime_memory, with_gpu
from tilerank.cluster.ulimits import affordable_cores, limits_explained


def local_cores() -> int:
    return min(int(dask.config.get("num_workers", None) or CPU_COUNT), affordable_cores())


class LocalExecutor:
    dashboard = None

    def resources(self, limits: Limits, waiting: object = None) -> Resources:
        """Only a job passes `waiting`, and only a job is warned that its limit is lowered."""
        resources = local_resources(limits.memory, local_cores(), runtime_memory(), not waiting)
        return with_gpu(replace(resources, networked=limits.networked), limits, resources.cores)

    def run(self, batch: Batch, observer: Observer) -> None:
        try:
            with limits_explained():
                self._run(batch, observer)
        except BaseException as error:
            if batch.gpu_memory:
                _drop_arrays(error)
            raise

    def _run(self, batch: Batch, observer: Observer) -> None:
        stopped = threading.Event()

        def ticks(position: int) -> Tick:
            def tick(fraction: float) -> None:
                if stopped.is_set():
                    raise CancelledError
                observer.advanced(position, fraction)

            return tick

        def after_task(key: Key, result: Any, *_: object) -> None:
            if key in positions:
                observer.finished(positions[key], result)

        keys, graph = batch.keys(f"{batch.name}-{uuid.uuid4().hex}"), dict(batch.graph)
        positions = {key: position for position, key in enumerate(keys)}
        for key, position in positions.items():
            item, needs = batch.items[position], batch.arguments(position)
            graph[key] = Task(key, batch.function, item, ticks(position), *needs)
        # Leaving the pool waits for its threads, so no task outlives the output's lock.
        with ThreadPoolExecutor(batch.concurrency, thread_name_prefix="tilerank") as pool:
            try:
                callbacks = [(None, None, None, after_task, None)]
                dask.threaded.get(graph, list(positions), pool=pool, callbacks=callbacks)
            finally:
                stopped.set()


def _drop_arrays(error: BaseException | None) -> None:
    """Free the variables of failed tasks, since a notebook keeps its last traceback."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
    gc.collect()  # The tasks that were stopped left their errors in cycles.
