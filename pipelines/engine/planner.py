"""From an expression to the stages that compute it under a memory limit. No I/O.

The planner knows sources and copies. Every operation lowers itself, through `read` and `write`.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import Any, Protocol, cast

from tilerank.cluster.budget import Resources
from tilerank.pipelines.engine import costs
from tilerank.pipelines.engine.copying import plan_copy
from tilerank.pipelines.engine.counting import plan_count
from tilerank.pipelines.engine.dask_operand import DaskSource, plan_dask_copy
from tilerank.pipelines.engine.expression import Expression
from tilerank.pipelines.engine.plan import Plan
from tilerank.pipelines.engine.sorting import LARGEST, plan_sort
from tilerank.pipelines.engine.stage import Pending, Stage, Target
from tilerank.storage.core.grid import as_slice
from tilerank.storage.core.node import Base, Node, View, nodes
from tilerank.storage.core.source import Source
from tilerank.storage.core.view import Window
from tilerank.storage.sparse.source import Sparse, is_by_rows
from tilerank.units import KiB

DEEPEST = 100
"""Of nested operations that are planned in one recursion, as `Operation.nesting` counts them."""
_TRAVELS_IN_TASKS = 256 * KiB


class _Lowered(Protocol):
    def read(self, view: Expression, planner: Planner) -> Window: ...
    def write(self, view: Expression, target: Target, planner: Planner) -> Window: ...
    def nesting(self, child: Expression) -> int: ...


@dataclass
class Planner:
    workers: Resources
    driver: Resources | None
    """The calling process. It is None for a graph that the caller will run, where an intermediate
    would be held in memory, and so is made only if there is no other way."""
    stages: list[Stage] = field(default_factory=list)
    stored: dict[Expression, Window] = field(default_factory=dict)
    """Intermediates by what they hold, so that none is made twice."""
    known: dict[Hashable, Any] = field(default_factory=dict)
    """Whatever else has been worked out, under keys that each operation chooses for itself."""
    parents: dict[Node, set[Node | None]] = field(default_factory=dict)
    """What uses each node. None stands for the caller."""
    peak: int = 0
    held: int = 0
    """By the calling process, beside any stage."""
    retained: tuple[int, int] = 0, 0
    """What copies have left with `malloc`, and products with BLAS. Each kind reuses its own."""

    def plan(self, subject: str) -> Plan:
        return Plan(tuple(self.stages), self.workers, self.peak, subject)

    def fork(self) -> Planner:
        """A copy, on which to try out further stages."""
        return Planner(*map(copy.copy, vars(self).values()))

    def forget(self) -> None:
        """Later expressions cannot count on the intermediates so far, which may be deleted."""
        self.stored, self.known, self.parents = {}, {}, {}

    def survey(self, *expressions: Expression) -> None:
        """Note what the expressions share, and store parts of those that nest too deep."""
        fresh = [node for node in nodes(expressions, Source) if node not in self.parents]
        self.parents.update((node, set()) for node in fresh)
        fresh = [node for node in fresh if not isinstance(node, Source)]
        for parent, children in [(None, expressions), *((n, n.children) for n in fresh)]:
            for child in children:
                self.parents[child.base].add(parent)
        depths: dict[Node, int] = {}
        for node in fresh:
            nested = [child for child in node.children if child.base in depths]
            nesting = cast(_Lowered, node).nesting
            depths[node] = max((depths[c.base] + nesting(c) for c in nested), default=0)
            if depths[node] > DEEPEST:
                shared = [c.base for c in nested if len(self.parents[c.base]) > 1]
                for each in (*shared, node):
                    self.store(View.of(each), "the expression nests too deep for one pass")
                    depths.pop(each, None)

    def finish(self, expression: Expression, target: Target) -> Window:
        """Add the stages that put a result into a target."""
        self.survey(expression)
        if len(self.parents[expression.base]) > 1 and not isinstance(expression.base, Source):
            return self.copy(self.read(expression), target)
        return self.write(expression, target)

    def readable(self, expression: Expression) -> Window:
        """A window that tasks can read, for stages that pass over it about once."""
        self.survey(expression)
        return self.read(expression)

    def evaluate(self, expression: Expression) -> Window:
        """An intermediate that holds it, for a job that goes on from there."""
        self.survey(expression)
        return self.store(expression)

    def find(self, view: Expression) -> Window | None:
        """The intermediate that holds the view, if one is planned."""
        if view.transposed:
            return (found := self.find(view.T)) and found.T
        whole = self.stored.get(View.of(view.base))
        return whole[as_slice(view.rows), as_slice(view.cols)] if whole else self.stored.get(view)

    def read(self, view: Expression) -> Window:
        if found := self.find(view):
            return found
        if isinstance(base := view.base, Source):
            if self._keeps_sparse(base):
                return self._prepared(view.over(base))
            return self.store(view) if base.read_once or self._stays_here(base) else view.over(base)
        if view.transposed:
            return self.read(view.T).T
        if view not in self.known:
            self.known[view] = cast(_Lowered, base).read(view, self)
        return cast(Window, self.known[view])

    def write(self, view: Expression, target: Target) -> Window:
        if found := self.find(view):
            return self.copy(found, target)
        if not isinstance(base := view.base, Source):
            return cast(_Lowered, base).write(view, target, self)
        if isinstance(base, DaskSource) and target.is_file:
            return self.copy(self.store(view), target)
        return self.copy(self._prepared(view.over(base)), target)

    def store(self, view: Expression, reason: str = "") -> Window:
        """The view in scratch. The plan shows the `reason`."""
        own, turned = _as_stored(view)
        if found := self.find(own):
            return turned(found)
        if isinstance(own.base, Source):
            self.stored[own] = self.add(self.staging(self._prepared(own.over(own.base))))
        else:
            self.stored[own] = self.write(own, Target(own.dtype))
            if reason:
                self.stages[-1].notes.append(f"{own.base.name} is stored: {reason}")
        return turned(self.stored[own])

    def copy(self, window: Window, target: Target) -> Window:
        """Straight, or by way of scratch where the two layouts are at odds."""
        name = "export" if target.is_file else "read" if target.kind == "memory" else "write"
        options: list[list[Stage]] = []
        is_against = window.base.sequential and (window.transposed or window.rows.step < 0)
        if not (is_against and self.driver):
            with suppress(costs.NoRoomError):
                options.append([self._copy(name, window, target)])
        is_wasteful = not options or options[0][0].cost.read > 2 * costs.read_once(window)[0]
        if is_wasteful and self.driver and not isinstance(window.base, Pending | DaskSource):
            with suppress(costs.NoRoomError):
                own, turned = _as_stored(window)
                first = self.staging(own)
                staged = turned(View.of(first.outputs[0]))
                options.append([first, self._copy(name, staged, target, first)])
        if not options:
            raise costs.NoRoomError
        return [self.add(stage) for stage in min(options, key=seconds)][-1]

    def staged(self, window: Window, name: str | None = None) -> Window:
        """A copy in scratch, in square chunks."""
        stage = self.staging(window)
        return self.add(replace(stage, name=name, notes=[]) if name else stage)

    def staging(self, window: Window, *planned: Stage) -> Stage:
        """The stage that would make that copy."""
        name = f"copy {PurePath(window.base.name).name}"
        stage = self._copy(name, window, Target(window.dtype), *planned)
        reason = "its layout would be slow to read in panels"
        if window.base.read_once:
            reason = "it is slow to read, so it is read once"
        elif self._stays_here(window.base):
            reason = "workers cannot read this process's memory"
        elif window.base.children:
            reason = "computing it for every panel would cost more"
        return replace(stage, notes=stage.notes or [f"copied to scratch: {reason}"])

    def by_rows(self, window: Window) -> Window:
        """A readable window as a sparse one that yields its entries in row-major order."""
        if is_by_rows(window):
            return window
        if (key := (plan_sort, window)) not in self.known:
            if isinstance(window.base, Sparse):
                down, across = (slice(None, None, -1 if s.step < 0 else 1) for s in window.spans)
                own = window[down, across].T if window.transposed else window[down, across]
                counting, counted = plan_count(own, self.free())
                self.add(counting)
                window = (View.of(counted).T if window.transposed else View.of(counted))[
                    down, across
                ]
            here = window.base.sequential or self._stays_here(window.base)
            sorting, self.known[key] = plan_sort(window, self.free(here), here)
            self.add(sorting)
        return cast(Window, self.known[key])

    def _keeps_sparse(self, source: Source) -> bool:
        can_sort = self.driver and 0 < source.shape[0] * source.shape[1] < LARGEST
        return source.is_sparse and bool(can_sort or isinstance(source, Sparse))

    def _prepared(self, window: Window) -> Window:
        """With what its source passes over many times, such as a list of entries, in scratch."""
        source = window.base
        is_opened = source.read_once or source.is_sparse  # The planner's own sources are prepared.
        if self.driver and is_opened and source.children:
            source = source.with_children(self.read(c) if c.size else c for c in source.children)
        if isinstance(source, Sparse) or not self._keeps_sparse(source):
            return window.over(source)
        return window.over(self.by_rows(View.of(source)).base)

    def _copy(self, name: str, window: Window, target: Target, *planned: Stage) -> Stage:
        if isinstance(window.base, DaskSource):
            return plan_dask_copy(name, window, target, self.free())
        on_driver = target.is_file or window.base.sequential or self._stays_here(window.base)
        stage = plan_copy(name, window, target, self.free(on_driver, *planned))
        return replace(stage, schedule=replace(stage.schedule, on_driver=on_driver))

    def _stays_here(self, source: Source) -> bool:
        if not (self.driver and self.workers.remote and source.in_memory) or source.children:
            return False
        size = source.shape[0] * source.shape[1] * source.dtype.itemsize
        return size > _TRAVELS_IN_TASKS or bool(source.profile.overhead)

    def free(self, on_driver: bool = False, *planned: Stage) -> Resources:
        """What is left after the stages so far, and after `planned` ones."""
        resources = self.driver if on_driver and self.driver else self.workers
        kept = sum(self._retained_after(*planned))
        return replace(resources, kept=kept + self.held * (not resources.remote))

    def _retained_after(self, *stages: Stage) -> tuple[int, int]:
        kept = list(self.retained)
        for cost in (stage.cost for stage in stages):
            kept[bool(cost.flops)] = max(kept[bool(cost.flops)], cost.retained)
        return kept[0], kept[1]

    def reserve(self, size: int) -> None:
        """Count what the calling process holds once the stages so far have run."""
        if size > (here := self.free(on_driver=True)).budget:
            raise costs.NoRoomError
        self.peak = max(self.peak, here.baseline + here.kept + size)

    def add(self, stage: Stage) -> Window:
        """Returns its first output."""
        if epilogue := stage.target.epilogue:
            stage = epilogue.fused(stage)
        if not stage.takes_entries and any(isinstance(s, Sparse) for s in stage.sources):
            stage.notes.append("a sparse operand is densified, a panel at a time")
        resources = self.free(stage.schedule.on_driver)
        self.peak = max(self.peak, resources.baseline + resources.kept + stage.cost.memory)
        self.retained = self._retained_after(stage)
        self.stages.append(stage)
        return View.of(stage.outputs[0])


def _as_stored(view: View[Base]) -> tuple[View[Base], Callable[[Window], Window]]:
    """The view in the order in which it is read fastest, and what turns a copy of that back."""
    is_backwards = isinstance(view.base, Source) and view.base.sequential and view.rows.step < 0
    rows = slice(None, None, -1 if is_backwards else 1), slice(None)
    if view.transposed:
        return view.T[rows], lambda copy: copy[rows].T
    return view[rows], lambda copy: copy[rows]


def seconds(stages: list[Stage]) -> float:
    return sum(stage.cost.seconds for stage in stages)
