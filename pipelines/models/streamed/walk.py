"""Stages that go through a model segment by segment, with the activations waiting in scratch.

A stage asks for its inputs only if an earlier run has not left its result.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tilerank.pipelines.engine.job import JobContext
from tilerank.pipelines.engine.planner import Planner
from tilerank.pipelines.engine.stage import Kernel, Stage
from tilerank.pipelines.models.adapter.passes import Passes
from tilerank.pipelines.models.adapter.segments import FRONT, StandIns
from tilerank.pipelines.models.bundles import Bundles
from tilerank.pipelines.models.driver import DriverStep, plan_on_driver, steps_kernel
from tilerank.pipelines.models.packing import packed
from tilerank.storage.commit.workspace import check_space
from tilerank.storage.core.view import View, Window
from tilerank.storage.fs.paths import Place

PLACEHOLDER = steps_kernel(())
"""A kernel that never runs, with which a stage is planned before its inputs exist."""


@dataclass
class StreamedJob:
    """The base of both streamed compressions. It runs each stage when its result is first wanted.

    A stage's `basis` is all that decides its result, besides its name, its segment and `window`.
    """

    passes: Passes
    job: JobContext
    window: Window
    """A digest of the model and the data, which stands for them as the stages' operand."""
    memory: int = field(default=0, init=False)
    """The most that a step in this process holds."""
    kept: dict[tuple[str, int], tuple[Stage, Bundles]] = field(default_factory=dict, init=False)
    held: dict[str, Any] = field(default_factory=dict, init=False)
    """What the running stage has decoded."""

    @property
    def tail(self) -> int:
        return self.passes.segments.tail

    def check_space(self, statistics: int, stored: int) -> None:
        """Check the disk for the statistics, the store and a copy of it, and the activations."""
        passes, workspace = self.passes, self.job.workspace
        assert workspace
        tokens = (self.tail + 3) * sum(batch.numel() for batch in passes.surveyed)
        tokens += 3 * sum(batch.numel() for batch in passes.fitting + passes.aside)
        sizes = Counter({workspace.folder("space", True).path: stored})
        sizes[workspace.folder("space", False).path] += (
            4 * tokens * passes.width + statistics + stored
        )
        if not self.job.scratch.earlier:
            check_space(sizes)

    def each(self, name: str, segments: Sequence[int]) -> Iterator[int]:
        """Yield the segments, and show one progress bar for them all."""
        with self.job.phase(name, len(segments), " blocks") as advance:
            for segment in segments:
                yield segment
                advance(1)

    def dense_inputs(self, segment: int) -> Bundles | None:
        """The dense model's activations before that segment, for the surveyed text."""
        if segment == FRONT:
            return None
        batches = self.passes.surveyed
        return self.forward(
            "dense", segment - 1, [], batches, lambda: self.dense_inputs(segment - 1)
        )

    def forward(
        self,
        name: str,
        segment: int,
        compressed: Sequence[Any],
        dense: Sequence[Any],
        inputs: Callable[[], Bundles | None],
        stand_ins: Callable[[], StandIns] = dict,
        basis: object = None,
    ) -> Bundles:
        """Run a segment on the `compressed` batches with stand-ins, then on the `dense` without."""

        def steps() -> list[DriverStep]:
            before, ours = inputs(), stand_ins()
            return [
                partial(
                    self.passes.advanced, segment, b, k, before, ours if k < len(compressed) else {}
                )
                for k, b in enumerate([*compressed, *dense])
            ]

        return self.on_driver(name, segment, steps, basis, range(len(compressed) + len(dense)))

    def on_driver(
        self,
        name: str,
        segment: int,
        steps: Callable[[], Sequence[DriverStep]],
        basis: object = None,
        numbers: range = range(1),
    ) -> Bundles:
        """Return the result of steps that run in this process, one for each of the `numbers`."""
        plan = partial(plan_on_driver, numbers, self.window, self.memory)
        return self.result_of(
            name, segment, plan, lambda: steps_kernel(steps(), numbers.start), basis
        )

    def result_of(
        self,
        name: str,
        segment: int,
        plan: Callable[[Planner, str, Kernel, object], Stage],
        kernel: Callable[[], Kernel],
        basis: object = None,
    ) -> Bundles:
        """Return a stage's result, running the stage unless this run or an earlier one has.

        `plan` takes the planner, a title, a kernel and a signature. `kernel` is called only if
        tasks remain, since making the kernel runs the stages that it reads.
        """
        if (name, segment) not in self.kept:
            where = f"block {segment + 1} of {self.tail}" if 0 <= segment < self.tail else "ends"
            planner, title, signature = self.job.planner, f"{name} {where}", (name, segment, basis)
            stage = plan(planner, title, PLACEHOLDER, signature)
            if not self.job.is_kept(stage):
                stage = plan(planner, title, kernel(), signature)
            self.kept[name, segment] = stage, Bundles(self.job.keep(stage))
            self.held.clear()
        return self.kept[name, segment][1]

    def release(self, **segments: int) -> None:
        """Delete stages' results. Each keyword is a stage's name, and its value the segment."""
        for key in filter(self.kept.__contains__, segments.items()):
            self.job.release(View.of(self.kept.pop(key)[0].outputs[0]))

    def store(self, results: Sequence[Bundles]) -> Place:
        """Pack the results, and return the finished store, which is still in the workspace."""
        self.job.scratch.sweep()  # Delete an earlier run's activations that were not needed.
        return packed(results, self.job)
