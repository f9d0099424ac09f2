"""The frozen, printable plan of a job."""

from dataclasses import dataclass
from math import prod
from typing import Any

from tilerank.cards.pages import plan_card
from tilerank.cluster.budget import Resources
from tilerank.pipelines.engine.stage import Stage
from tilerank.storage.formats.text.write import longest_value
from tilerank.units import count, format_flops, format_shape, format_size


@dataclass(frozen=True, repr=False)
class Plan:
    """What a job will do. Print it for the stages and the reasons behind them.

    Examples
    --------
    >>> A = tr.random((1000, 1000))
    >>> (A @ A).plan().flops
    2000000000
    """

    _stages: tuple[Stage, ...]
    _resources: Resources
    peak_memory: int
    """The most bytes that count towards the limit at any time, on any one worker."""
    _subject: str

    @property
    def memory_limit(self) -> int:
        """The limit of each worker, in bytes."""
        return self._resources.limit

    @property
    def device(self) -> str:
        """Where the arithmetic is done: "cpu" or "gpu", as a string."""
        return "gpu" if self.peak_gpu_memory else "cpu"

    @property
    def peak_gpu_memory(self) -> int:
        """The most bytes on any one GPU."""
        schedules = (stage.schedule for stage in self._stages)
        return max((each.tasks * each.processor.memory for each in schedules), default=0)

    @property
    def tasks(self) -> int:
        """The number of tasks in all stages."""
        return sum(len(stage.tiling) for stage in self._stages)

    @property
    def flops(self) -> int:
        """The floating-point operations of all stages."""
        return sum(stage.cost.flops for stage in self._stages)

    @property
    def bytes_read(self) -> int:
        """The bytes read before compression, counting a chunk each time that it is read."""
        return sum(stage.cost.read for stage in self._stages)

    @property
    def bytes_written(self) -> int:
        """The bytes written, with intermediate matrices. For text it is an upper bound."""
        return sum(map(bytes_written, self._stages))

    def to_dict(self) -> dict[str, Any]:
        """Give the plan in types that JSON can hold.

        Returns
        -------
        dict
            The totals by name, and the `stages`, whose keys may change.

        Examples
        --------
        >>> tr.random((100, 100)).plan(memory="1GiB").to_dict()["memory_limit"]
        1073741824
        """
        totals = ("memory_limit", "peak_memory", "tasks", "flops", "bytes_read", "bytes_written")
        on_card = {"device": self.device, "peak_gpu_memory": self.peak_gpu_memory}
        stages = [
            {
                "name": stage.name,
                "shape": stage.shape,
                "dtype": stage.target.dtype.name,
                "tile": stage.tile,
                "tasks": len(stage.tiling),
                "tasks_at_once": stage.schedule.tasks,
                "blas_threads": stage.schedule.threads,
                "notes": tuple(stage.notes),
            }
            for stage in self._stages
        ]
        return {**{name: getattr(self, name) for name in totals}, **on_card, "stages": stages}

    def _repr_html_(self) -> str:
        return plan_card(self)

    @property
    def _title(self) -> str:
        resources = self._resources
        where, gpu = count(resources.cores, "core"), self.peak_gpu_memory and resources.gpu
        if gpu:
            where += f" and a GPU ({gpu.name})"
        if resources.remote:
            where = f"{count(resources.present or resources.workers, 'worker')} of {where}"
        return f"Plan for {self._subject}, on {where}"

    def _at_once(self, stage: Stage) -> str:
        workers, tasks = self._resources.present or self._resources.workers, stage.schedule.tasks
        if not self._resources.remote:
            return f"{tasks} at once"
        if stage.schedule.on_driver:
            return f"{tasks} at once in this process"
        return f"{min(tasks * workers, len(stage.tiling)):,} at once (up to {tasks} on each worker)"

    def __repr__(self) -> str:
        resources, lines = self._resources, [self._title]
        gpu = self.peak_gpu_memory and resources.gpu
        for number, stage in enumerate(self._stages, 1):
            lines.append(
                f"  {number}. {stage.name}: {count(len(stage.tiling), 'task')}, tiles of "
                f"{format_shape(stage.tile)}, {self._at_once(stage)}"
            )
            lines += [f"       {note}" for note in stage.notes]
        lines.append(
            f"  peak memory  {format_size(self.peak_memory)} of {format_size(resources.limit)}"
            + " on each worker" * resources.remote
            + ", as planned"
        )
        if gpu:
            lines.append(
                f"  on the GPU   {format_size(self.peak_gpu_memory)} of {format_size(gpu.limit)}"
            )
        lines += [
            f"  read         {format_size(self.bytes_read)}",
            f"  written      {format_size(self.bytes_written)}",
            f"  flops        {format_flops(self.flops)}",
        ]
        return "\n".join(filter(None, [*lines, resources.note]))


def bytes_written(stage: Stage) -> int:
    kind, dtype = stage.target.kind, stage.target.dtype
    if kind == "zarr":
        return stage.layout.stored_bytes * len(stage.tiling.inner)
    entry = (
        longest_value(dtype)
        if kind == "text"
        else {"npy": dtype.itemsize, "parquet": dtype.itemsize, "picture": 1}.get(kind, 0)
    )
    return prod(stage.shape) * entry
