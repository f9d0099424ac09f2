"""A language model's compression by rank or to int8: survey, allocate, factor, judge, pack.

Its statistics, forms and fits are those of a model in memory.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from math import prod

from tilerank.buffers import Array
from tilerank.caching import cached_property
from tilerank.cluster.executor import Tick
from tilerank.pipelines.compression.packing import check_room_to_pack
from tilerank.pipelines.engine.costs import NoRoomError
from tilerank.pipelines.engine.expression import digest
from tilerank.pipelines.engine.planner import Planner
from tilerank.pipelines.engine.stage import Kernel
from tilerank.pipelines.models import stages
from tilerank.pipelines.models.adapter.segments import FRONT, StandIns
from tilerank.pipelines.models.adapter.streamed_model import StreamedModel
from tilerank.pipelines.models.budget import Budget
from tilerank.pipelines.models.bundles import Bundles
from tilerank.pipelines.models.driver import DriverStep
from tilerank.pipelines.models.forms import Choice, Layer
from tilerank.pipelines.models.packing import PIECE
from tilerank.pipelines.models.streamed.walk import StreamedJob
from tilerank.storage.fs.paths import Place

_LONGEST_METRICS = (2**15, Layer.longest_metric)


@dataclass
class RankCompression(StreamedJob):
    model: StreamedModel
    budget: Budget
    longest: int = 0
    """The widest covariance that is kept whole within the blocks."""
    chosen: Mapping[Layer, Choice] = field(default_factory=dict)

    def attempt(self, planner: Planner) -> "RankCompression":
        check_room_to_pack(self.budget.total, PIECE, planner.free())
        for self.longest in _LONGEST_METRICS:
            self.memory = max(map(self._held, range(FRONT, self.tail)))
            with suppress(NoRoomError):
                planner.reserve(self.memory)
                if layers := [x for k in range(FRONT, self.tail) for x in self._layers(k)]:
                    stages.schedule_layers(layers, planner.free())
                return self
        raise NoRoomError

    def produce(self) -> Place:
        segments, blocks, curves = range(FRONT, self.tail), self.budget.request.blocks, {}
        statistics = sum(stages.statistics_bytes([x]) for k in segments for x in self._layers(k))
        self.check_space(statistics, self.budget.total)
        for segment in self.each("survey", [k for k in segments[::-1] if self._layers(k)]):
            survey = self._survey(segment)
            for layer in self._layers(segment):
                forms = layer.forms(blocks)
                curves[layer.name] = {form: stages.errors_in(survey, layer, form) for form in forms}
        if layers := self.budget.layers:
            choices = self.budget.spend([curves[layer.name] for layer in layers])
            self.chosen = {layer: c for layer, c in zip(layers, choices, strict=True) if c}
        for segment in self.each("fit", segments):
            self._assembled(segment)
            self.release(statistics=segment, factor=segment, dense=segment - 1)
        for segment in self.each("judge", range(self.tail + 1)):
            self._inputs(segment)
            self.release(hidden=segment - 2)
        parts = [self._assembled(segment) for segment in segments]
        with self.job.phase("judge ends", 0, ""):
            last = self.on_driver(
                "judge",
                self.tail,
                partial(self._finishing, parts),
                self._history,
                self._corner(self.tail),
            )
        return self.store([*parts, last])

    def _layers(self, segment: int) -> list[Layer]:
        """Return the segment's layers that could be factored."""
        layers = [layer for layer in self.model.within(segment) if layer in self.budget.layers]
        return [x if segment == FRONT else replace(x, longest_metric=self.longest) for x in layers]

    def _held(self, segment: int) -> int:
        """Return the bytes of a step: the segment's weights, statistics or factors, and a batch."""
        passes, layers = self.passes, self._layers(segment)
        sizes = [prod(layer.shape()) for layer in self.model.within(segment)]
        # Factors are made orthogonal in double precision before they are stored.
        held = 8 * sum(sizes) + 24 * max(sizes) if layers else 5 * sum(sizes)
        held = max(held, stages.statistics_bytes(layers))
        return held + (passes.predicting if segment == FRONT else passes.running) + passes.always

    def _users(self, segment: int) -> Sequence[int]:
        """The segments that run this one's layers on the calibration text."""
        return [segment, *[self.tail] * (segment == FRONT)] if self.passes.surveyed else []

    def _statistics(self, segment: int) -> Bundles:
        layers = self._layers(segment) if segment < self.tail else []

        def steps() -> list[DriverStep]:
            runs = {
                k: (self.dense_inputs(k), self._statistics(k + 1) if k < self.tail else None)
                for k in self._users(segment)
            }
            return [partial(self.model.statistics, segment, layers, runs)]

        return self.on_driver("statistics", segment, steps, [*map(stages.metric_bytes, layers)])

    def _survey(self, segment: int) -> Bundles:
        layers, blocks = self._layers(segment), self.budget.request.blocks
        kernel = partial(stages.ErrorCurves, layers, blocks=blocks)
        return self._per_layer("survey", segment, layers, kernel)

    def _assembled(self, segment: int) -> Bundles:
        named = {layer.name: choice for layer, choice in self.chosen.items()}
        layers = [layer for layer in self._layers(segment) if layer.name in named]
        choices = [named[layer.name] for layer in layers]

        def steps() -> list[DriverStep]:
            kernel = partial(stages.Factoring, layers, choices=choices)
            factors = (
                self._per_layer("factor", segment, layers, kernel, choices) if layers else None
            )
            runs = {
                k: self.dense_inputs(k) for k in self._users(segment) if self.budget.request.int8
            }
            return [partial(self.model.assembled, segment, self.chosen, factors, runs)]

        basis = [layer.name for layer in layers], choices
        return self.on_driver("fit", segment, steps, basis, self._corner(segment))

    def _inputs(self, segment: int) -> Bundles | None:
        """Return a segment's inputs for the text set aside, in the compressed and dense model."""
        if segment == FRONT or not (aside := self.passes.aside):
            return None
        given = partial(self._inputs, segment - 1), partial(self._stand_ins, segment - 1)
        return self.forward("hidden", segment - 1, aside, aside, *given, self._history)

    def _stand_ins(self, segment: int) -> StandIns:
        return self.model.stand_ins(segment, self._assembled(segment))

    def _finishing(self, parts: Sequence[Bundles]) -> list[DriverStep]:
        def step(tick: Tick) -> Mapping[str, Array]:
            found = self.passes.judged(outputs, 0, self._stand_ins(FRONT), tick)
            return self.model.finished(self.chosen, parts, found)

        outputs = self._inputs(self.tail)
        return [step]

    @cached_property
    def _history(self) -> str:
        """A digest of the stored bytes of all the segments."""
        return digest([self._assembled(k).identity for k in range(FRONT, self.tail)])

    def _corner(self, segment: int) -> range:
        """Number the segment's tile, since bundles that are packed together need distinct tiles."""
        return range(segment + 1, segment + 2)

    def _per_layer(
        self,
        name: str,
        segment: int,
        layers: Sequence[Layer],
        kernel: Callable[[Bundles], Kernel],
        basis: object = None,
    ) -> Bundles:
        """Run a task for each layer. `kernel` is given the statistics of the segment."""
        plan = partial(stages.plan_layers, layers, self.window)
        basis = [layer.name for layer in layers], basis
        return self.result_of(name, segment, plan, lambda: kernel(self._statistics(segment)), basis)
