"""The interface between the runner and the executors that run its tasks."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

from dask.task_spec import TaskRef
from dask.typing import Key

from tilerank.cluster.budget import Limits, Resources

Tick = Callable[[float], None]
"""A task calls this with each further fraction of its work. It raises if the job has stopped."""

Snapshot = dict[str, Any]
"""A job's progress, as JSON's types, in the form that `remote/dashboard.html` draws."""


def ignore_ticks(fraction: float) -> None:
    pass


class Visible(Protocol):
    def exists(self) -> bool: ...


class Stamped(Protocol):
    def stamp(self) -> str | None:
        """Return a text that is equal on all hosts that see the same content, or else None."""


@dataclass(frozen=True)
class Batch:
    """Independent tasks: `function(item, tick)` for each item, started in their order."""

    name: str
    function: Callable[..., Any]
    items: Sequence[Any]
    concurrency: int
    """Tasks at once on each worker, where the executor has that choice."""
    memory: int = 0
    """Bytes of host memory that each task holds."""
    gpu_memory: int = 0
    bulky: bool = False
    """Whether results are large."""
    needs: Sequence[Key] = ()
    """If given, the key in `graph` whose value each task takes as a third argument."""
    graph: Mapping[Key, Any] = field(default_factory=dict)
    paths: Sequence[Visible] = ()
    """Files and folders that every worker must see."""
    unchecked: Sequence[Stamped] = ()
    """The paths that have no checksums, whose stamps each worker compares with the driver's."""

    def keys(self, name: str) -> list[Key]:
        """Return keys that count down, since Dask starts equal tasks in descending key order."""
        total = len(self.items)
        return [(name, f"{total - position:0{len(str(total))}}") for position in range(total)]

    def arguments(self, position: int) -> list[TaskRef]:
        return [TaskRef(self.needs[position])] if self.needs else []


class Observer(Protocol):
    """Each method raises if the job should stop."""

    def advanced(self, position: int, fraction: float) -> None:
        """Record a further fraction of a task's work. Any thread may call this."""

    def finished(self, position: int, result: Any) -> None:
        """Receive a task's result, on the thread that called `run`."""

    @property
    def waiting(self) -> Callable[[str], None]:
        """A function that is told what the tasks are waiting for, or an empty string."""


class Executor(Protocol):
    @property
    def dashboard(self) -> str | None: ...

    def resources(self, limits: Limits, waiting: Callable[[str], None]) -> Resources: ...

    def run(self, batch: Batch, observer: Observer) -> None:
        """Run every task, or stop the others and raise the first failure."""

    def showing(
        self, snapshot: Callable[[], Snapshot], is_named: bool
    ) -> AbstractContextManager[None]:
        """Within this context, any dashboard shows the job."""

    def peak_memory(self) -> int | None:
        """The highest resident memory that any worker process has had, if there are such."""

    def close(self) -> None:
        """Release what the job holds on the workers. The executor may be used again afterwards."""
