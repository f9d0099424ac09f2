"""A language model's compression, one segment at a time: survey, allocate, fit, judge, pack.

The survey runs a little text forwards and then backwards, and measures the error of each choice for
every piece. Each block is then fitted to what the compressed blocks before it put out. Activations
wait in scratch, and a step asks for its inputs only if an earlier run has not left its result.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from tilerank.buffers import Array, Shape
from tilerank.cluster.executor import Tick
from tilerank.cluster.progress import Progress
from tilerank.pipelines.compression.packing import check_room_to_pack
from tilerank.pipelines.engine.costs import NoRoomError
from tilerank.pipelines.engine.expression import digest
from tilerank.pipelines.engine.job import JobContext
from tilerank.pipelines.engine.planner import Planner
from tilerank.pipelines.engine.stage import Kernel, Stage
from tilerank.pipelines.models.adapter.passes import Passes
from tilerank.pipelines.models.adapter.quantized import PackedPiece
from tilerank.pipelines.models.adapter.segments import FRONT, Fitted
from tilerank.pipelines.models.bundles import Bundles, Step, in_turn, packed, plan_here
from tilerank.pipelines.models.streamed.budget import PIECE, BitBudget, Rows
from tilerank.pipelines.models.streamed.description import Description
from tilerank.pipelines.models.streamed.stages import PieceKernel, plan_pieces
from tilerank.storage.commit.workspace import check_space
from tilerank.storage.core.view import View, Window
from tilerank.storage.fs.paths import Place
from tilerank.storage.stores.bllr.quantized import Piece

_PANELS = (16384, 8192, 4096, 2048, 1024, 512)
_UNBOUND = in_turn(())


@dataclass
class StreamedCompression:
    passes: Passes
    description: Description
    budget: BitBudget
    job: JobContext
    window: Window
    """It stands for the model and the data, of which it holds the digest."""
    panel: int = 0
    kept: dict[tuple[str, int], tuple[Stage, Bundles]] = field(default_factory=dict)
    chosen: Mapping[int, Shape] = field(default_factory=dict)
    held: dict[str, list[PackedPiece]] = field(default_factory=dict)
    """The fitted layers that the running stage has decoded."""

    def attempt(self, planner: Planner) -> "StreamedCompression":
        """Covariances get the widest panels that fit."""
        check_room_to_pack(self.budget.total, 2 * PIECE, planner.free())
        for self.panel in _PANELS:
            try:
                planner.reserve(self.passes.memory(self.panel))
                plan_pieces("", _UNBOUND, self.budget.pieces, self.panel, planner.free(), None)
            except NoRoomError:
                continue
            return self
        raise NoRoomError

    def produce(self) -> Place:
        """Returns the finished store, still inside the workspace."""
        job, tail = self.job, self.passes.segments.tail
        self._check_space()
        shown, job.runner.progress = job.runner.progress, Progress(False)  # One bar for each pass.
        with shown.stage("survey", tail + 1, 0, " blocks") as advance:
            for segment in reversed(range(FRONT, tail)):
                self._survey(segment)
                self._release(
                    ("gradients", segment + 1 if segment + 1 < tail else -2), ("dense", segment - 1)
                )
                advance(1)
        surveys = (self._survey(k) for k in range(FRONT, tail) for _ in self._pieces(k))
        errors = [survey[f"errors/{number}"] for number, survey in enumerate(surveys)]
        (chosen, expected), (_, without) = (
            self.budget.spend(errors, ranks) for ranks in (True, False)
        )
        self.chosen = dict(enumerate(chosen))
        with shown.stage("fit", tail + 1, 0, " blocks") as advance:
            for segment in range(FRONT, tail):
                self._fit(segment)
                self._release(("moments", segment), ("gradients", segment), ("hidden", segment - 2))
                advance(1)
        job.runner.progress = shown.brief
        fitted = [self._fit(segment) for segment in range(FRONT, tail)]
        step = partial(self._finish, 1 - expected / without if without else 0.0)
        # Its corner is that of no piece.
        last = self._here(
            "judge",
            tail,
            1,
            lambda: [step(self._hidden(tail - 1))],
            self._history(tail),
            len(chosen),
        )
        job.scratch.sweep()  # Of an earlier run's activations, which this one had no need of.
        return packed([*fitted, last], self.job)

    def _check_space(self) -> None:
        """For the pieces, their copy in the store, and every block's surveyed activations."""
        passes, workspace = self.passes, self.job.workspace
        assert workspace
        tokens = (passes.segments.tail + 3) * sum(batch.numel() for batch in passes.surveyed)
        tokens += 3 * sum(batch.numel() for batch in passes.fitting + passes.aside)
        size = 4 * tokens * passes.width + 2 * passes.memory(self.panel) + self.budget.total
        places = (workspace.folder("space", is_result).path for is_result in (False, True))
        sizes: dict[Place, int] = {}
        for place, more in zip(places, (size, self.budget.total), strict=True):
            sizes[place] = sizes.get(place, 0) + more
        if not self.job.scratch.earlier:
            check_space(sizes)

    def _dense(self, segment: int) -> Bundles:
        """The dense model's activations after that segment, for the surveyed text."""
        batches = self.passes.surveyed

        def steps() -> list[Step]:
            inputs = self._dense(segment - 1) if segment > FRONT else None
            return [
                partial(self.passes.advanced, segment, b, k, inputs, {})
                for k, b in enumerate(batches)
            ]

        return self._here("dense", segment, len(batches), steps)

    def _gradients(self, segment: int) -> Bundles:
        def steps() -> list[Step]:
            tail = self.passes.segments.tail
            later = self._gradients(segment + 1) if segment < tail else None
            inputs = self._dense(segment - 1) if segment > FRONT else None
            ends = self._gradients(tail) if segment == FRONT else None
            return [partial(self.passes.gradients, segment, inputs, later, ends, self.panel)]

        # Both ends must have the same panels, whatever the limit when each ran.
        is_end = segment in (FRONT, self.passes.segments.tail)
        return self._here("gradients", segment, 1, steps, self.panel * is_end)

    def _survey(self, segment: int) -> Bundles:
        pieces = self._pieces(segment)
        return self._on_workers(
            "survey", segment, lambda: PieceKernel(pieces, self._gradients(segment))
        )

    def _hidden(self, segment: int) -> Bundles:
        """The activations after that segment: of all the text in the compressed model, and then of
        that which is set aside in the dense one."""
        passes = self.passes
        batches, ours = [*passes.fitting, *passes.aside * 2], len(passes.fitting + passes.aside)

        def steps() -> list[Step]:
            inputs, fitted = (
                self._hidden(segment - 1) if segment > FRONT else None,
                self._fitted(segment),
            )
            return [
                partial(passes.advanced, segment, batch, k, inputs, fitted if k < ours else {})
                for k, batch in enumerate(batches)
            ]

        return self._here("hidden", segment, len(batches), steps, self._history(segment + 1))

    def _moments(self, block: int) -> Bundles:
        def steps() -> list[Step]:
            return [partial(self.passes.moments, block, self._hidden(block - 1), self.panel)]

        return self._here("moments", block, 1, steps, (self._history(block), self.panel))

    def _fit(self, segment: int) -> Bundles:
        """The ends are fitted first, to the dense model's statistics."""
        pieces = self._pieces(segment)
        chosen = {piece.number: self.chosen[piece.number] for piece in pieces}

        def kernel() -> Kernel:
            statistics = self._gradients(FRONT) if segment == FRONT else self._moments(segment)
            return PieceKernel(pieces, statistics, self._survey(segment), chosen)

        return self._on_workers("fit", segment, kernel, chosen)

    def _fitted(self, segment: int) -> Fitted:
        """A block's pieces are decoded once. Those of the ends are too large to hold."""
        stored = self._fit(segment)

        def decoded(name: str) -> Iterator[PackedPiece]:
            for piece in (piece for piece in self._pieces(segment) if piece.layer == name):
                data = stored[f"bytes/{piece.number}"]
                yield PackedPiece(Piece.of(data, piece.shape, *self.chosen[piece.number]))

        def held(name: str) -> list[PackedPiece]:
            if name not in self.held:
                self.held[name] = list(decoded(name))
            return self.held[name]

        names = {piece.layer for piece in self._pieces(segment)}
        return {name: partial(decoded if segment == FRONT else held, name) for name in names}

    def _finish(self, rank_gain: float, outputs: Bundles) -> Step:
        def step(tick: Tick) -> Mapping[str, Array]:
            agreement = self.passes.judged(outputs, len(self.passes.fitting), fitted, tick)
            return self.description.arrays(self.chosen, agreement.facts(), rank_gain)

        fitted = self._fitted(FRONT)
        return step

    def _pieces(self, segment: int) -> Sequence[Rows]:
        return self.description.pieces[segment]

    def _history(self, segment: int) -> str:
        """The very bytes of all that is fitted before that segment."""
        return digest([self._fit(k).identity for k in range(FRONT, segment)])

    def _here(
        self,
        name: str,
        segment: int,
        count: int,
        steps: Callable[[], Sequence[Step]],
        basis: object = None,
        first: int = 0,
    ) -> Bundles:
        def planned(kernel: Kernel) -> Stage:
            memory, signature = self.passes.memory(self.panel), (name, segment, basis)
            return plan_here(
                self._title(name, segment),
                kernel,
                range(first, first + count),
                self.window,
                self.job,
                memory,
                signature,
            )

        return self._obtained((name, segment), planned, lambda: in_turn(steps(), first))

    def _on_workers(
        self, name: str, segment: int, kernel: Callable[[], Kernel], basis: object = None
    ) -> Bundles:
        def planned(bound: Kernel) -> Stage:
            title, resources = self._title(name, segment), self.job.planner.free()
            return plan_pieces(
                title, bound, self._pieces(segment), self.panel, resources, (name, segment, basis)
            )

        return self._obtained((name, segment), planned, kernel)

    def _obtained(
        self, key: tuple[str, int], planned: Callable[[Kernel], Stage], kernel: Callable[[], Kernel]
    ) -> Bundles:
        if key not in self.kept:
            stage = planned(_UNBOUND)
            stage = stage if self.job.is_kept(stage) else planned(kernel())
            self.kept[key] = stage, Bundles(self.job.keep(stage))
            self.held.clear()
        return self.kept[key][1]

    def _release(self, *keys: tuple[str, int]) -> None:
        for key in filter(self.kept.__contains__, keys):
            self.job.release(View.of(self.kept.pop(key)[0].outputs[0]))

    def _title(self, name: str, segment: int) -> str:
        tail = self.passes.segments.tail
        return f"{name} " + (f"block {segment + 1} of {tail}" if 0 <= segment < tail else "ends")
