"""Tasks on Dask's threaded scheduler, in this process."""

import gc
import threading
import traceback
import uuid
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import dask.config
import dask.threaded
from dask.system import CPU_COUNT
from dask.task_spec import Task
from dask.typing import Key

from tilerank.cluster.budget import Limits, Resources, local_resources
from tilerank.cluster.executor import Batch, Observer
from tilerank.cluster.gpu.choice import runtime_memory, with_gpu
from tilerank.cluster.ulimits import affordable_cores, limits_explained


def local_cores() -> int:
    return min(int(dask.config.get("num_workers", None) or CPU_COUNT), affordable_cores())


class LocalExecutor:
    dashboard = None

    def resources(self, limits: Limits, waiting: object = None) -> Resources:
        """Return this process's resources.

        If `waiting` is given, as it is by a running job, there is a warning when the memory limit
        has to be lowered.
        """
        resources = local_resources(limits.memory, local_cores(), runtime_memory(), not waiting)
        return with_gpu(replace(resources, networked=limits.networked), limits, resources.cores)

    def run(self, batch: Batch, observer: Observer) -> None:
        run = _run_one if len(batch.items) == 1 and not batch.needs else _run_graph
        try:
            with limits_explained():
                run(batch, observer)
        except BaseException as error:
            if batch.gpu_memory:
                _drop_arrays(error)
            raise

    def showing(self, snapshot: object, is_named: bool) -> nullcontext[None]:
        return nullcontext()

    def peak_memory(self) -> None:
        return None

    def close(self) -> None:
        pass


def _run_one(batch: Batch, observer: Observer) -> None:
    """Run a lone task on a thread of its own, so that Ctrl-C stops it at a tick and not midway."""
    stopped, outcome = threading.Event(), Future[Any]()

    def work() -> None:
        try:
            outcome.set_result(batch.function(batch.items[0], partial(_tick, observer, stopped, 0)))
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=work, name="tilerank")
    try:
        thread.start()
        result = outcome.result()
    finally:
        stopped.set()
        if thread.is_alive():
            thread.join()
    observer.finished(0, result)


def _run_graph(batch: Batch, observer: Observer) -> None:
    def after_task(key: Key, result: Any, *_: object) -> None:
        if key in positions:
            observer.finished(positions[key], result)

    keys, graph = batch.keys(f"{batch.name}-{uuid.uuid4().hex}"), dict(batch.graph)
    positions, stopped = {key: position for position, key in enumerate(keys)}, threading.Event()
    for key, position in positions.items():
        item, tick = batch.items[position], partial(_tick, observer, stopped, position)
        graph[key] = Task(key, batch.function, item, tick, *batch.arguments(position))
    # Leaving the pool waits for its threads, so no task outlives the output's lock.
    with ThreadPoolExecutor(batch.concurrency, thread_name_prefix="tilerank") as pool:
        try:
            callbacks = [(None, None, None, after_task, None)]
            dask.threaded.get(graph, list(positions), pool=pool, callbacks=callbacks)
        finally:
            stopped.set()


def _tick(observer: Observer, stopped: threading.Event, position: int, fraction: float) -> None:
    if stopped.is_set():
        raise CancelledError
    observer.advanced(position, fraction)


def _drop_arrays(error: BaseException | None) -> None:
    """Free the variables of failed tasks, since a notebook keeps its last traceback."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
    gc.collect()  # The tasks that were stopped left their errors in cycles.
