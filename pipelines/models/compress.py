"""Choose how a model is compressed, and drive the compression of one that is in memory."""

import logging
import os
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from tilerank.cluster.budget import whole_process
from tilerank.cluster.streams import warn
from tilerank.errors import DiskSpaceError, MemoryLimitError
from tilerank.pipelines.engine.expression import digest
from tilerank.pipelines.engine.job import JobContext
from tilerank.pipelines.engine.options import Options
from tilerank.pipelines.engine.resuming import commit
from tilerank.pipelines.linalg.checks import real_number
from tilerank.pipelines.models.adapter import hub
from tilerank.pipelines.models.adapter.batches import Batch, gathered
from tilerank.pipelines.models.adapter.checkpoint import NotStreamableError
from tilerank.pipelines.models.adapter.examples import batches_of
from tilerank.pipelines.models.adapter.prepared_model import PreparedModel
from tilerank.pipelines.models.adapter.surgery import with_gradients
from tilerank.pipelines.models.forms import ModelRequest
from tilerank.pipelines.models.job import ModelCompression
from tilerank.pipelines.models.report import UNCALIBRATED, ModelReport, model_report
from tilerank.pipelines.models.samples import Samples
from tilerank.pipelines.models.streamed.compress import Streaming
from tilerank.storage.commit.destination import Destination
from tilerank.storage.commit.workspace import Record
from tilerank.storage.core.arrays import array_window
from tilerank.storage.fs.paths import Location, locate
from tilerank.storage.stores.bllr.network import NetworkStore


@with_gradients
def compress(
    model: Any,
    dest: Location,
    calibration: Any,
    bits: float | None,
    request: ModelRequest,
    processor: Any,
    overwrite: bool,
    parsed: Options,
) -> ModelReport:
    """With `bits` the model is streamed. Without, it is streamed if it can be, or else loaded."""
    destination = Destination.of_factors(dest, parsed.storage_options)
    named = (x for x in (model, calibration) if isinstance(x, str | os.PathLike))
    destination.check_apart_from([locate(x) for x in named if Path(x).exists()], parsed.scratch)
    if isinstance(calibration, str | os.PathLike):
        data: Samples | list[Batch] | None = Samples.read(calibration)
    else:
        data = None if calibration is None else gathered(calibration)
    streaming, notes = Streaming(destination, overwrite, parsed, data, processor), []
    if bits is not None:
        return streaming.to_bits(model, real_number(bits, "bits", 0, 64, ", such as 5.5"))
    if (request.reduce or request.reduce_flops) and not data:
        warn(UNCALIBRATED, stacklevel=4)
    if isinstance(model, str | os.PathLike):
        try:
            return streaming.by_rank(model, request)
        except NotStreamableError as error:
            notes.append(
                "The whole model was loaded, and it and its activations were outside the memory "
                f"limit. It was not streamed: {' '.join(error.args).rstrip('.')}."
            )
            if isinstance(error.__context__, MemoryLimitError | DiskSpaceError):
                logging.getLogger("tilerank").warning(f"Loading the whole model. {error.args[0]}")
    module = hub.model_of(model)
    processor = hub.processor_of(module) if processor is None else processor
    batches = batches_of(data, module, processor)
    prepared = PreparedModel(module, batches, request, hub.files_of(module, processor))
    budget = prepared.budget()
    window = array_window(np.frombuffer(prepared.identity(), np.uint8), "the model")
    job, asked = (
        JobContext(parsed, window),
        Record(digest(budget.request), [prepared.nbytes], "uint8"),
    )
    planned = cache(lambda: ModelCompression.plan(prepared, budget, job, window, destination.path))
    with whole_process(False):  # The model is outside the limit.
        ran = commit(job, destination, overwrite, asked, lambda: planned().produce)
        plan = job.planner.plan(f"the factors of a {type(module).__name__}")
    job.notes += notes
    facts = NetworkStore(destination.path).fields["report"]
    return model_report(job.report(destination.path, plan, ran), facts)
