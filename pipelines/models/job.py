"""A model's compression from start to commit: calibrate, survey, try out, factor, assemble, pack.

The steps that run the model are tasks of this process. The others go wherever the workers are.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from tilerank.buffers import Array
from tilerank.cluster.executor import Tick
from tilerank.pipelines.compression.packing import check_room_to_pack
from tilerank.pipelines.engine import rates
from tilerank.pipelines.engine.costs import NoRoomError
from tilerank.pipelines.engine.expression import digest
from tilerank.pipelines.engine.job import JobContext
from tilerank.pipelines.engine.planner import Planner
from tilerank.pipelines.engine.stage import Kernel
from tilerank.pipelines.models import stages
from tilerank.pipelines.models.budget import Budget, Curves
from tilerank.pipelines.models.bundles import Bundles
from tilerank.pipelines.models.driver import DriverStep, plan_on_driver, steps_kernel
from tilerank.pipelines.models.forms import Choice, Layer
from tilerank.pipelines.models.packing import PIECE, packed, store_arrays
from tilerank.storage.core.view import Window
from tilerank.storage.fs.paths import Place

if TYPE_CHECKING:
    from tilerank.pipelines.models.adapter.prepared_model import PreparedModel

_TRUST = 1000.0
"""The largest factor by which a trial may correct a layer's errors, relative to the median."""


@dataclass
class ModelCompression:
    prepared: PreparedModel
    budget: Budget
    job: JobContext
    window: Window
    """A digest of the model and the data, which stands for them as the stages' operand."""
    groups: list[list[Layer]]
    """Groups of layers whose statistics fit in memory together. Each takes a pass over the data."""

    @staticmethod
    def plan(
        prepared: PreparedModel,
        budget: Budget,
        job: JobContext,
        window: Window,
        destination: Place,
    ) -> ModelCompression:
        def attempt(planner: Planner) -> ModelCompression:
            check_room_to_pack(budget.total, PIECE, planner.free())
            if budget.layers:
                stages.schedule_layers(budget.layers, planner.free())
            groups = _grouped(budget.layers, planner.free(on_driver=True).budget)
            return ModelCompression(prepared, budget, job, window, groups)

        return job.plan(attempt, destination, budget.total * rates.MODEL_SECONDS)

    def produce(self) -> Place:
        """Compress the model, and return the finished store, which is still in the workspace."""
        prepared, layers, chosen, factors = self.prepared, self.budget.layers, {}, None
        if layers:
            steps = [partial(prepared.statistics, group) for group in self.groups]
            names = [[layer.name for layer in group] for group in self.groups]
            memory = max(map(stages.statistics_bytes, self.groups))
            statistics = self._on_driver("calibrate", steps, names, memory)
            choices = self.budget.spend(self._curves(statistics))
            chosen = {layer: c for layer, c in zip(layers, choices, strict=True) if c}
        if chosen:
            kernel = stages.Factoring([*chosen], statistics, [*chosen.values()])
            factors = self._on_workers("factor", kernel, [*chosen], (statistics.identity, chosen))
        step = partial(self._assemble, chosen, factors)
        return packed([self._on_driver("assemble", [step], factors and factors.identity)], self.job)

    def _curves(self, statistics: Bundles) -> list[Curves]:
        layers, blocks = self.budget.layers, self.budget.request.blocks
        kernel = stages.ErrorCurves(layers, statistics, blocks)
        survey = self._on_workers("survey", kernel, layers, statistics.identity)
        errors = partial(stages.errors_in, survey)
        trials = [(layer, form) for layer in layers for form in stages.trial_forms(layer, blocks)]
        ratios = np.ones(len(trials))
        if self.prepared.tried:
            step = partial(self.prepared.effects, trials, survey)
            found = self._on_driver("try out", [step], survey.identity)["effects"]
            expected = np.array([errors(*t)[stages.trial_rank(*t)[0]] for t in trials])
            if (known := (found > 0) & (expected > 0)).any():
                ratios[known] = found[known] / expected[known]
                ratios[known] = np.clip(
                    ratios[known] / np.median(ratios[known]), 1 / _TRUST, _TRUST
                )
        # A trial is noisy, so it counts half. On images it is the estimate that is far off.
        ratios **= [1 if layer.kernel else 0.5 for layer, _ in trials]
        scales = {(layer, form.split): r for (layer, form), r in zip(trials, ratios, strict=True)}
        return [
            {f: errors(layer, f) * scales.get((layer, f.split), 1) for f in layer.forms(blocks)}
            for layer in layers
        ]

    def _assemble(
        self, chosen: Mapping[Layer, Choice], factors: Bundles | None, tick: Tick
    ) -> dict[str, Array]:
        return store_arrays(*self.prepared.assembled(chosen, factors, tick), self.prepared.files)

    def _on_workers(
        self, name: str, kernel: Kernel, layers: Sequence[Layer], basis: object
    ) -> Bundles:
        planner, signature = self.job.planner, digest(name, basis)
        stage = stages.plan_layers(layers, self.window, planner, name, kernel, signature)
        return Bundles(self.job.keep(stage))

    def _on_driver(
        self, name: str, steps: Sequence[DriverStep], basis: object, memory: int = 0
    ) -> Bundles:
        numbers, kernel, signature = range(len(steps)), steps_kernel(steps), digest(name, basis)
        stage = plan_on_driver(
            numbers, self.window, memory, self.job.planner, name, kernel, signature
        )
        return Bundles(self.job.keep(stage))


def _grouped(layers: Sequence[Layer], room: int) -> list[list[Layer]]:
    groups: list[list[Layer]] = []
    for layer in layers:
        if stages.statistics_bytes([layer]) > room:
            raise NoRoomError
        if not groups or stages.statistics_bytes([*groups[-1], layer]) > room:
            groups.append([])
        groups[-1].append(layer)
    return groups
