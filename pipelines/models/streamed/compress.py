"""`compress_model` with `bits=`."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import xxhash

from tilerank.errors import ArgumentError, InputChangedError
from tilerank.pipelines.engine.expression import digest
from tilerank.pipelines.engine.job import JobContext
from tilerank.pipelines.engine.options import Options
from tilerank.pipelines.engine.resuming import commit
from tilerank.pipelines.models.adapter import hub
from tilerank.pipelines.models.adapter.batches import gathered
from tilerank.pipelines.models.adapter.checkpoint import Checkpoint, not_streamable
from tilerank.pipelines.models.adapter.examples import calibration_batches, is_causal
from tilerank.pipelines.models.adapter.passes import Passes
from tilerank.pipelines.models.adapter.segments import Segments
from tilerank.pipelines.models.report import ModelReport, model_report
from tilerank.pipelines.models.samples import Samples
from tilerank.pipelines.models.streamed.description import Description, tokenizer_bytes
from tilerank.pipelines.models.streamed.job import StreamedCompression
from tilerank.storage.commit.destination import Destination
from tilerank.storage.commit.workspace import Record
from tilerank.storage.core.arrays import array_window
from tilerank.storage.fs.paths import stored_size
from tilerank.storage.fs.temporary import temporary_folder
from tilerank.storage.stores.bllr.network import NetworkStore


def compress_to_bits(
    model: Any,
    destination: Destination,
    bits: float,
    data: Any,
    processor: Any,
    overwrite: bool,
    options: Options,
) -> ModelReport:
    if data is None:
        raise ArgumentError(
            "bits= (--bits) fits the weights to typical text. Pass calibration= (--calibration)."
        )
    with ExitStack() as stack:
        if hasattr(model, "modules"):  # A model in memory is streamed from a copy in scratch.
            if not (hub.architecture(model := hub.model_of(model)) and is_causal(model)):
                raise not_streamable(f"this {type(model).__name__}", "is not one of transformers'")
            folder = stack.enter_context(temporary_folder(options.scratch))
            with hub.quiet():
                model.save_pretrained(folder)
            checkpoint = Checkpoint(str(folder))
            checkpoint.model.name_or_path = model.name_or_path
        else:
            checkpoint = Checkpoint(model)
        return _compress(checkpoint, destination, bits, data, processor, overwrite, options)


def _compress(
    checkpoint: Checkpoint,
    destination: Destination,
    bits: float,
    data: Any,
    processor: Any,
    overwrite: bool,
    options: Options,
) -> ModelReport:
    module, segments = checkpoint.model, Segments(checkpoint)
    processor = hub.processor_of(module) if processor is None else processor
    description = Description(segments, bits, files := hub.files_of(module, processor))
    (budget := description.budget()).check()
    if isinstance(data, Samples):
        data = calibration_batches(data, module, processor)
    del processor
    stamps = [path.stat().st_mtime_ns for path in checkpoint.shards]
    description.about = hub.description(module, checkpoint.digest())
    checkpoint.fill()
    passes = Passes(segments, gathered(data))
    tokens = [batch.tolist() for batch in passes.fitting + passes.aside]
    identity = xxhash.xxh3_128_digest(ascii([description.about, files, tokens]).encode())
    window = array_window(np.frombuffer(identity, np.uint8), "the model")
    job, asked = JobContext(options, window), Record(digest("bits", bits), [budget.total], "uint8")
    compression = StreamedCompression(passes, description, budget, job, window)

    def produce() -> Any:
        made = compression.produce()
        if stamps != [path.stat().st_mtime_ns for path in checkpoint.shards]:
            raise InputChangedError(f"{checkpoint.name} changed during the job. Run it again.")
        return made

    def prepare() -> Any:
        job.plan(compression.attempt, destination.path, computes=True)
        return produce

    ran = commit(job, destination, overwrite, asked, prepare)
    plan = job.planner.plan(f"a {type(module).__name__} at {bits:g} bits a parameter")
    facts = NetworkStore(destination.path).fields["report"]
    report = model_report(job.report(destination.path, plan, ran), facts)
    return replace(report, bytes_stored=stored_size(destination.path) - tokenizer_bytes(files))
