"""What the runner asks of whatever runs its tasks."""

import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from dask.task_spec import Task, TaskRef
from dask.typing import Key

from tilerank.cluster.budget import Limits, Resources

Tick = Callable[[float], None]
"""A task calls this with each further fraction of its work. It raises if the job has stopped."""


def ignore_ticks(fraction: float) -> None:
    pass


@dataclass(frozen=True)
class Batch:
    """Independent tasks: `function(item, tick)` for each item, started in their order."""

    name: str
    function: Callable[..., Any]
    items: Sequence[Any]
    concurrency: int
    """Tasks at once on each worker, where the executor has that choice."""
    needs: Sequence[Key] = ()
    """If given, the key in `graph` whose value each task takes as a third argument."""
    graph: Mapping[Key, Any] = field(default_factory=dict)
    paths: Sequence[str] = ()
    """Files and folders that every worker must see."""

    def as_graph(self, ticks: Callable[[int], Tick]) -> tuple[dict[Key, Any], dict[Key, int]]:
        """The Dask graph, and the position of the item behind each of its outputs."""
        name, total = f"{self.name}-{uuid.uuid4().hex}", len(self.items)
        graph, positions = dict(self.graph), {}
        for position, item in enumerate(self.items):
            # Dask starts otherwise equal tasks in descending order of their keys, as text.
            key: Key = (name, f"{total - position:0{len(str(total))}}")
            needs = [TaskRef(self.needs[position])] if self.needs else []
            graph[key] = Task(key, self.function, item, ticks(position), *needs)
            positions[key] = position
        return graph, positions


class Observer(Protocol):
    def advanced(self, position: int, fraction: float) -> None:
        """Called from any thread."""

    def finished(self, position: int, result: Any) -> None:
        """Called on the thread that called `run`."""


class Executor(Protocol):
    def resources(self, limits: Limits) -> Resources: ...

    def run(self, batch: Batch, observer: Observer) -> None:
        """Run every task, or stop the others and raise the first failure."""
