"""From an expression to the stages that compute it under a memory limit. No I/O."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product as combinations
from pathlib import PurePath

from tilerank.buffers import DType
from tilerank.cluster.budget import Resources
from tilerank.pipelines.engine import costs
from tilerank.pipelines.engine.copying import plan_copy
from tilerank.pipelines.engine.dask_operand import DaskSource, plan_dask_copy
from tilerank.pipelines.engine.expression import Expression, Product
from tilerank.pipelines.engine.plan import Plan
from tilerank.pipelines.engine.stage import PartStage, Pending, Stage, Target
from tilerank.pipelines.factored.tiling import is_factored, plan_factored
from tilerank.pipelines.product import chain as chains
from tilerank.pipelines.product.arithmetic import carried_dtype
from tilerank.pipelines.product.cpu_tiling import CpuGemmTiler
from tilerank.pipelines.product.gpu_tiling import GpuGemmTiler
from tilerank.pipelines.product.metric import Metric
from tilerank.pipelines.product.source import ProductSource
from tilerank.pipelines.product.summing import plan_sum
from tilerank.pipelines.product.tiling import plan_product
from tilerank.pipelines.similarity.colours import MapSource, plan_map
from tilerank.storage.core.source import Source
from tilerank.storage.core.view import Base, View, Window
from tilerank.units import KiB

_TRAVELS_IN_TASKS = 256 * KiB


@dataclass
class Planner:
    workers: Resources
    driver: Resources | None
    stages: list[Stage | PartStage] = field(default_factory=list)
    stored: dict[tuple[chains.Chain, DType], Window] = field(default_factory=dict)
    """Intermediates by what they hold, so that none is made twice."""
    peak: int = 0
    held: int = 0
    """By the calling process, beside any stage."""

    def plan(self, subject: str) -> Plan:
        return Plan(tuple(self.stages), self.workers, self.peak, subject)

    def readable(self, expression: Expression) -> Window:
        """A window that tasks can read, for stages that pass over it about once.

        A product that is much larger than its operands is computed as it is read.
        """
        if isinstance(expression.base, Product):
            inner = chains.last_product(chains.factors(expression))[1][0].shape[0]
            if 4 * inner * sum(expression.shape) <= expression.size:
                return View.of(self.lazy_product(expression))
        return self._operand((expression,), expression.dtype)

    def lazy_product(self, expression: Expression) -> ProductSource:
        """A product, over operands that tasks can read."""
        assert isinstance(expression.base, Product)
        sides = chains.last_product(chains.factors(expression))
        left, right = (self._operand(side, expression.dtype) for side in sides)
        return ProductSource(left, right, expression.dtype, expression.base.metric)

    def staged(self, window: Window, name: str | None = None) -> Window:
        """A copy in scratch, in square chunks."""
        stage = self._staging(window)
        return self._add(replace(stage, name=name, notes=()) if name else stage)

    def finish(self, expression: Expression, target: Target) -> Window:
        """Add the stages that put an expression into a target."""
        base = expression.base
        if isinstance(base, Product) and target.dtype == base.dtype and not target.is_file:
            return self._multiply(chains.factors(expression), target, base.metric)
        if isinstance(base, Product) or (isinstance(base, DaskSource) and target.is_file):
            expression = self._store((expression,), expression.dtype)
        assert isinstance(expression.base, Source)
        name = "export" if target.is_file else "read" if target.kind == "memory" else "write"
        window = self._prepared(expression.over(expression.base))
        for stage in self._cheapest_copy(name, window, target):
            result = self._add(stage)
        return result

    def _cheapest_copy(self, name: str, window: Window, target: Target) -> list[Stage]:
        """Straight, or by way of scratch where the two layouts are at odds."""
        options: list[list[Stage]] = []
        is_against = window.base.sequential and (window.transposed or window.rows.step < 0)
        if not (is_against and self.driver):
            with suppress(costs.NoRoomError):
                options.append([self._copy(name, window, target)])
        once = window.size * window.dtype.itemsize
        is_wasteful = not options or options[0][0].cost.read > 2 * once
        if is_wasteful and self.driver and not isinstance(window.base, Pending | DaskSource):
            with suppress(costs.NoRoomError):
                own, turned = _as_stored(window)
                copy = self._staging(own)
                staged = turned(View.of(copy.outputs[0]))
                options.append([copy, self._copy(name, staged, target, copy)])
        if not options:
            raise costs.NoRoomError
        return min(options, key=_seconds)

    def _prepared(self, window: Window) -> Window:
        """With what its source passes over many times, such as a list of entries, in scratch."""
        base, ingredient = window.base, window.base.ingredient
        if not (self.driver and ingredient and ingredient.read_once and all(ingredient.shape)):
            return window
        stored = self._store((View.of(ingredient),), ingredient.dtype)
        return window.over(base.resolved({ingredient: stored.base}))

    def _multiply(
        self, chain: chains.Chain, target: Target, metric: Metric | None = None
    ) -> Window:
        left, right = (self._operand(side, target.dtype) for side in chains.last_product(chain))
        *staging, product = self._cheapest_layouts(left, right, target, metric)
        for stage in staging:
            self.stored[(stage.operands[0].window,), stage.target.dtype] = self._add(stage)
        result = self._add(product)
        if len(product.outputs) == 1:
            return result
        return self._add(plan_sum([*map(View.of, product.outputs)], target, self.free()))

    def _operand(self, chain: chains.Chain, result: DType) -> Window:
        """A window that tasks can read."""
        if len(chain) > 1:
            return self._store(chain, carried_dtype([factor.dtype for factor in chain], result))
        base = chain[0].base
        if isinstance(base, Product) or base.read_once or self._stays_here(base):
            return self._store(chain, base.dtype)
        return self._find(chain, base.dtype) or chain[0].over(base)

    def _find(self, chain: chains.Chain, dtype: DType) -> Window | None:
        flipped = self.stored.get((chains.transposed(chain), dtype))
        return flipped.T if flipped else self.stored.get((chain, dtype))

    def _store(self, chain: chains.Chain, dtype: DType) -> Window:
        if found := self._find(chain, dtype):
            return found
        first = chain[0]
        if len(chain) > 1:
            window = self._multiply(chain, Target(dtype))
        elif (stored := _as_stored(first))[0] != first:
            return stored[1](self._store((stored[0],), dtype))
        elif isinstance(first.base, Product):
            window = self.finish(first, Target(dtype))
        else:
            window = self._add(self._staging(self._prepared(first.over(first.base))))
        self.stored[chain, dtype] = window
        return window

    def _cheapest_layouts(
        self, left: Window, right: Window, target: Target, metric: Metric | None
    ) -> list[Stage]:
        """The product, after copies of those operands whose layout makes a copy worth its cost."""
        plan = partial(plan_product, GpuGemmTiler if self.workers.gpu else CpuGemmTiler, metric)
        by_factors = not metric and (is_factored(left) or is_factored(right))
        attempt = partial(self._try, plan_factored if by_factors else plan, left, right, target)
        direct = attempt({})
        once = sum(side.size * side.dtype.itemsize for side in (left, right))
        if direct and (self.driver is None or direct[0].cost.read <= 1.1 * once):
            return direct
        copies: dict[Window, Stage] = {}
        for window in {side.T if side.transposed else side: None for side in (left, right)}:
            if by_factors and is_factored(window):
                continue
            try:
                copy = self._staging(window, *copies.values())
            except costs.NoRoomError:
                continue
            if not direct or copy.cost.seconds < _seconds(direct) / 2:
                copies[window] = copy
        options = [direct]
        for wanted in list(combinations((False, True), repeat=len(copies)))[1:]:
            some = {w: copies[w] for w, take in zip(copies, wanted, strict=True) if take}
            options.append(attempt(some))
        if not any(options):
            raise costs.NoRoomError
        return min(filter(None, options), key=_seconds)

    def _try(
        self,
        plan: Callable[[Window, Window, Target, Resources], Stage],
        left: Window,
        right: Window,
        target: Target,
        copies: dict[Window, Stage],
    ) -> list[Stage] | None:
        def staged(window: Window) -> Window:
            if window.transposed:
                return staged(window.T).T
            return View.of(copies[window].outputs[0]) if window in copies else window

        resources = self.free(False, *copies.values())
        try:
            product = plan(staged(left), staged(right), target, resources)
        except costs.NoRoomError:
            return None
        return [*copies.values(), product]

    def _staging(self, window: Window, *planned: Stage) -> Stage:
        name = f"stage {PurePath(window.base.name).name}"
        stage = self._copy(name, window, Target(window.dtype), *planned)
        reason = "its layout would be slow to read in panels"
        if window.base.read_once:
            reason = "it is slow to read, so it is read once"
        elif self._stays_here(window.base):
            reason = "workers cannot read this process's memory"
        return replace(stage, notes=stage.notes or (f"copied to scratch: {reason}",))

    def _copy(self, name: str, window: Window, target: Target, *planned: Stage) -> Stage:
        if isinstance(window.base, DaskSource):
            return plan_dask_copy(name, window, target, self.free())
        on_driver = target.is_file or window.base.sequential or self._stays_here(window.base)
        plan = plan_map if isinstance(window.base, MapSource) else plan_copy
        stage = plan(name, window, target, self.free(on_driver, *planned))
        return replace(stage, schedule=replace(stage.schedule, on_driver=on_driver))

    def _stays_here(self, source: Source) -> bool:
        if not (self.driver and self.workers.remote and source.in_memory):
            return False
        size = source.shape[0] * source.shape[1] * source.dtype.itemsize
        return size > _TRAVELS_IN_TASKS or bool(source.profile.overhead)

    def free(self, on_driver: bool = False, *planned: Stage) -> Resources:
        """What is left after the stages so far, and after `planned` ones."""
        resources = self.driver if on_driver and self.driver else self.workers
        # Products reuse what products left behind, and copies what copies did.
        spent = [stage.cost for stage in (*self.stages, *planned)]
        kept = max((cost.retained for cost in spent if cost.flops), default=0)
        kept += max((cost.retained for cost in spent if not cost.flops), default=0)
        return replace(resources, kept=kept + self.held * (not resources.remote))

    def reserve(self, size: int) -> None:
        """Count what the calling process holds once the stages so far have run."""
        if size > (here := self.free(on_driver=True)).budget:
            raise costs.NoRoomError
        self.peak = max(self.peak, here.baseline + here.kept + size)

    def include(self, stage: Stage | PartStage) -> None:
        resources = self.free(stage.schedule.on_driver)
        self.peak = max(self.peak, resources.baseline + resources.kept + stage.cost.memory)
        self.stages.append(stage)

    def _add(self, stage: Stage) -> Window:
        self.include(stage)
        return View.of(stage.outputs[0])


def _as_stored(view: View[Base]) -> tuple[View[Base], Callable[[Window], Window]]:
    """The view in the order in which it is read fastest, and what turns a copy of that back."""
    is_backwards = isinstance(view.base, Source) and view.base.sequential and view.rows.step < 0
    rows = slice(None, None, -1 if is_backwards else 1), slice(None)
    if view.transposed:
        return view.T[rows], lambda copy: copy[rows].T
    return view[rows], lambda copy: copy[rows]


def _seconds(stages: list[Stage]) -> float:
    return sum(stage.cost.seconds for stage in stages)
