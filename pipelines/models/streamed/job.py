"""A language model's compression to a budget of bits: survey, allocate, fit, judge, pack.

The survey runs a little text forwards and then backwards, and measures the error of each choice for
every piece. Each block is then fitted to what the compressed blocks before it put out.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tilerank.buffers import Array, Shape
from tilerank.cluster.executor import Tick
from tilerank.pipelines.compression.packing import check_room_to_pack
from tilerank.pipelines.engine.costs import NoRoomError
from tilerank.pipelines.engine.expression import digest
from tilerank.pipelines.engine.planner import Planner
from tilerank.pipelines.engine.stage import Kernel
from tilerank.pipelines.models.adapter import moments
from tilerank.pipelines.models.adapter.quantized import PackedPiece, in_place_of
from tilerank.pipelines.models.adapter.segments import FRONT, StandIns
from tilerank.pipelines.models.bundles import Bundles
from tilerank.pipelines.models.driver import DriverStep
from tilerank.pipelines.models.streamed.budget import PIECE, BitBudget, RowPiece
from tilerank.pipelines.models.streamed.description import Description
from tilerank.pipelines.models.streamed.stages import PieceKernel, plan_pieces
from tilerank.pipelines.models.streamed.walk import PLACEHOLDER, StreamedJob
from tilerank.storage.fs.paths import Place
from tilerank.storage.stores.bllr.quantized import Piece

_PANELS = (16384, 8192, 4096, 2048, 1024, 512)


@dataclass
class BitCompression(StreamedJob):
    description: Description
    budget: BitBudget
    panel: int = 0
    chosen: Mapping[int, Shape] = field(default_factory=dict)

    def attempt(self, planner: Planner) -> "BitCompression":
        """Choose the widest panels of a covariance that fit in memory."""
        check_room_to_pack(self.budget.total, 2 * PIECE, planner.free())
        for self.panel in _PANELS:
            self.memory = moments.memory(self.passes, self.panel)
            with suppress(NoRoomError):
                planner.reserve(self.memory)
                plan_pieces(self.budget.pieces, self.panel, planner, "", PLACEHOLDER, None)
                return self
        raise NoRoomError

    def produce(self) -> Place:
        segments = range(FRONT, tail := self.tail)
        self.check_space(2 * self.memory, self.budget.total)
        for segment in self.each("survey", segments[::-1]):
            self._survey(segment)
            self.release(dense=segment - 1)
            if segment + 1 < tail:
                self.release(gradients=segment + 1)
        surveys = (self._survey(k) for k in segments for _ in self._pieces(k))
        errors = [survey[f"errors/{number}"] for number, survey in enumerate(surveys)]
        chosen, expected = self.budget.spend(errors)
        without = self.budget.spend(errors, with_ranks=False)[1]
        self.chosen = dict(enumerate(chosen))
        for segment in self.each("fit", segments):
            self._fit(segment)
            self.release(moments=segment, gradients=segment, hidden=segment - 2)
        steps = partial(self._finishing, 1 - expected / without if without else 0.0)
        corner = range(len(chosen), len(chosen) + 1)  # No piece has this tile.
        for _ in self.each("judge", [tail]):
            last = self.on_driver("judge", tail, steps, self._history(tail), corner)
        return self.store([*map(self._fit, segments), last])

    def _gradients(self, segment: int) -> Bundles:
        def steps() -> list[DriverStep]:
            later = self._gradients(segment + 1) if segment < self.tail else None
            ends = self._gradients(self.tail) if segment == FRONT else None
            given = segment, self.dense_inputs(segment), later, ends, self.panel
            return [partial(moments.with_gradients, self.passes, *given)]

        # Both ends must have the same panels, whatever the limit when each ran.
        return self.on_driver(
            "gradients", segment, steps, self.panel * (segment in (FRONT, self.tail))
        )

    def _survey(self, segment: int) -> Bundles:
        pieces = self._pieces(segment)
        plan = partial(plan_pieces, pieces, self.panel)
        return self.result_of(
            "survey", segment, plan, lambda: PieceKernel(pieces, self._gradients(segment))
        )

    def _inputs(self, segment: int) -> Bundles | None:
        """Return the activations before that segment.

        They are those of all the text in the compressed model, and then those of the text that is
        set aside in the dense one.
        """
        if segment == FRONT:
            return None
        passes, last = self.passes, segment - 1
        batches = passes.fitting + passes.aside, passes.aside
        given = partial(self._inputs, last), partial(self._stand_ins, last)
        return self.forward("hidden", last, *batches, *given, self._history(segment))

    def _moments(self, block: int) -> Bundles:
        def steps() -> list[DriverStep]:
            return [partial(moments.of_inputs, self.passes, block, self._inputs(block), self.panel)]

        return self.on_driver("moments", block, steps, (self._history(block), self.panel))

    def _fit(self, segment: int) -> Bundles:
        """Round a segment's pieces. The ends come first, and use the dense model's statistics."""
        pieces = self._pieces(segment)
        chosen = {piece.number: self.chosen[piece.number] for piece in pieces}

        def kernel() -> Kernel:
            statistics = self._gradients(FRONT) if segment == FRONT else self._moments(segment)
            return PieceKernel(pieces, statistics, self._survey(segment), chosen)

        return self.result_of(
            "fit", segment, partial(plan_pieces, pieces, self.panel), kernel, chosen
        )

    def _stand_ins(self, segment: int) -> StandIns:
        """Return functions that run a segment's layers from their rounded pieces.

        A block's pieces are decoded once. Those of the ends are too large to hold.
        """
        stored = self._fit(segment)

        def decoded(name: str) -> Iterator[PackedPiece]:
            for piece in (piece for piece in self._pieces(segment) if piece.layer == name):
                data = stored[f"bytes/{piece.number}"]
                yield PackedPiece(Piece.of(data, piece.shape, *self.chosen[piece.number]))

        def held(name: str) -> Any:
            if name not in self.held:
                self.held[name] = list(decoded(name))
            return self.held[name]

        pieces = decoded if segment == FRONT else held
        return {
            name: partial(in_place_of, module, partial(pieces, weight.name))
            for weight in self.passes.segments.weights[segment]
            for name, module in weight.modules.items()
        }

    def _finishing(self, rank_gain: float) -> list[DriverStep]:
        def step(tick: Tick) -> Mapping[str, Array]:
            agreement = self.passes.judged(outputs, len(self.passes.fitting), stand_ins, tick)
            return self.description.arrays(self.chosen, agreement.facts(), rank_gain)

        outputs, stand_ins = self._inputs(self.tail), self._stand_ins(FRONT)
        return [step]

    def _pieces(self, segment: int) -> Sequence[RowPiece]:
        return self.description.pieces[segment]

    def _history(self, segment: int) -> str:
        """Return a digest of the stored bytes of all that is fitted before that segment."""
        return digest([self._fit(k).identity for k in range(FRONT, segment)])
