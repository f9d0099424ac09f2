"""`compress_model` for a causal language model, which is read one block at a time."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import xxhash

from tilerank.errors import (
    ArgumentError,
    DiskSpaceError,
    FormatError,
    InputChangedError,
    MemoryLimitError,
)
from tilerank.pipelines.engine import rates
from tilerank.pipelines.engine.expression import digest
from tilerank.pipelines.engine.job import JobContext
from tilerank.pipelines.engine.options import Options
from tilerank.pipelines.engine.planner import Planner
from tilerank.pipelines.engine.resuming import commit
from tilerank.pipelines.models.adapter import hub
from tilerank.pipelines.models.adapter.batches import Batch
from tilerank.pipelines.models.adapter.checkpoint import ModelCheckpoint, NotStreamableError
from tilerank.pipelines.models.adapter.examples import batches_of, is_causal
from tilerank.pipelines.models.adapter.passes import Passes
from tilerank.pipelines.models.adapter.segments import Segments
from tilerank.pipelines.models.adapter.streamed_model import StreamedModel
from tilerank.pipelines.models.forms import ModelRequest
from tilerank.pipelines.models.report import ModelReport, model_report
from tilerank.pipelines.models.samples import Samples
from tilerank.pipelines.models.streamed.by_rank import RankCompression
from tilerank.pipelines.models.streamed.description import Description, tokenizer_bytes
from tilerank.pipelines.models.streamed.job import BitCompression
from tilerank.storage.commit.destination import Destination
from tilerank.storage.commit.workspace import Record
from tilerank.storage.core.arrays import array_window
from tilerank.storage.core.view import Window
from tilerank.storage.fs.paths import Place, stored_size
from tilerank.storage.fs.temporary import temporary_folder
from tilerank.storage.stores.bllr.network import NetworkStore
from tilerank.units import MiB

_SMALL = 64 * MiB


@dataclass
class Streaming:
    """The arguments of a streamed compression, and the two ways to run it."""

    destination: Destination
    overwrite: bool
    options: Options
    data: Samples | list[Batch] | None
    processor: Any
    files: dict[str, bytes] = field(init=False)
    batches: list[Batch] = field(init=False)
    stamps: list[int] = field(init=False)
    """The shards' modification times. Like the two fields above, it is set once the model opens."""

    def to_bits(self, model: Any, bits: float) -> ModelReport:
        if not self.data:
            raise ArgumentError(
                "bits= (--bits) fits the weights to typical text. Pass calibration= "
                "(--calibration)."
            )
        with self._opened(model) as checkpoint:
            description = Description(segments := Segments(checkpoint), bits, self.files)
            (budget := description.budget()).check()
            passes, description.about, job, window = self._started(segments, False)
            title = f"a {type(checkpoint.model).__name__} at {bits:g} bits a parameter"
            walk = BitCompression(passes, job, window, description, budget)
            report = self._run(walk, Record(digest("bits", bits), [budget.total], "uint8"), title)
        stored = stored_size(self.destination.path) - tokenizer_bytes(self.files)
        return replace(report, bytes_stored=stored)

    def by_rank(self, name: Any, request: ModelRequest) -> ModelReport:
        """Compress by rank or to int8, or raise `NotStreamableError` before doing any work."""
        with ExitStack() as stack:
            try:
                checkpoint = stack.enter_context(self._opened(name))
                passes, about, job, window = self._started(
                    Segments(checkpoint), bool(request.reduce or request.reduce_flops)
                )
            except NotStreamableError:
                raise
            except (ArgumentError, FormatError, MemoryLimitError) as error:
                raise NotStreamableError(str(error).partition(". ")[0]) from None
            model = StreamedModel(passes, request, self.files, about)
            walk = RankCompression(passes, job, window, model, budget := model.budget())
            asked = Record(digest("streamed", budget.request), [model.nbytes, 1], "uint8")
            try:
                return self._run(walk, asked, f"the factors of a {type(checkpoint.model).__name__}")
            except (MemoryLimitError, DiskSpaceError) as error:
                # Only a run that is streamed by rank records a shape of two dimensions.
                earlier = job.workspace and job.workspace.record
                if walk.kept or (earlier and earlier.shape == asked.shape):
                    raise
                raise NotStreamableError(str(error)) from None

    @contextmanager
    def _opened(self, model: Any) -> Iterator[ModelCheckpoint]:
        with ExitStack() as stack:
            if hasattr(model, "modules"):  # A model in memory is streamed from a copy in scratch.
                if not (hub.architecture(model := hub.model_of(model)) and is_causal(model)):
                    raise NotStreamableError(
                        f"this {type(model).__name__} is not one of transformers'"
                    )
                folder = stack.enter_context(temporary_folder(self.options.scratch))
                with hub.quiet():
                    model.save_pretrained(folder)
                checkpoint = ModelCheckpoint(str(folder))
                checkpoint.model.name_or_path = model.name_or_path
            else:
                checkpoint = ModelCheckpoint(model)
            module = checkpoint.model
            processor = hub.processor_of(module) if self.processor is None else self.processor
            self.files = hub.files_of(module, processor)
            self.batches = batches_of(self.data, module, processor)
            del processor
            yield checkpoint

    def _started(
        self, segments: Segments, surveys_all: bool
    ) -> tuple[Passes, dict[str, Any], JobContext, Window]:
        """Read the small tensors, and check all values."""
        checkpoint = segments.checkpoint
        if (held := checkpoint.other_bytes()) > _SMALL:

            def attempt(planner: Planner) -> Planner:
                planner.reserve(2 * held)
                return planner

            advice = " Weights that are in no linear layer, such as experts, are held whole."
            JobContext(self.options).plan(attempt, advice=advice)
        self.stamps = [path.stat().st_mtime_ns for path in checkpoint.shards]
        about = hub.description(checkpoint.model, checkpoint.digest())
        checkpoint.fill()
        passes = Passes(segments, self.batches, surveys_all)
        tokens = [batch.tolist() for batch in passes.fitting + passes.aside]
        identity = xxhash.xxh3_128_digest(ascii([about, self.files, tokens]).encode())
        window = array_window(np.frombuffer(identity, np.uint8), "the model")
        return passes, about, JobContext(self.options, window), window

    def _run(
        self, walk: BitCompression | RankCompression, asked: Record, title: str
    ) -> ModelReport:
        job, checkpoint, path = walk.job, walk.passes.segments.checkpoint, self.destination.path

        def produce() -> Place:
            made = walk.produce()
            if self.stamps != [shard.stat().st_mtime_ns for shard in checkpoint.shards]:
                raise InputChangedError(f"{checkpoint.name} changed during the job. Run it again.")
            return made

        def prepare() -> Callable[[], Place]:
            job.plan(walk.attempt, path, walk.budget.total * rates.MODEL_SECONDS)
            return produce

        ran = commit(job, self.destination, self.overwrite, asked, prepare)
        report = job.report(path, job.planner.plan(title), ran)
        return model_report(report, NetworkStore(path).fields["report"])
