"""`tilerank.compress_model`."""

import logging
import os
from collections.abc import Iterable
from functools import cache
from numbers import Real
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from tilerank.cluster.budget import whole_process
from tilerank.cluster.streams import warn
from tilerank.errors import ArgumentError, DiskSpaceError, MemoryLimitError
from tilerank.pipelines.engine.expression import digest
from tilerank.pipelines.engine.job import JobContext
from tilerank.pipelines.engine.options import Options, RunOptions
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
from tilerank.units import whole_number


@with_gradients
def compress_model(
    model: Any,
    dest: Location,
    *,
    calibration: Iterable[Any] | str | os.PathLike[str] | None = None,
    bits: float | None = None,
    reduce: float | None = None,
    reduce_flops: float | None = None,
    blocks: int | None = None,
    int8: bool = False,
    processor: Any = None,
    overwrite: bool = False,
    **options: Unpack[RunOptions],
) -> ModelReport:
    """Store a network with its weights as block low-rank factors. The model is left unchanged.

    `model` is a `torch.nn.Module`, a Hugging Face name or a folder. `calibration` is an iterable of
    tensors or keyword dictionaries, a text file or a folder of images; no labels are used.

    A causal language model that is given by name or folder is read one block at a time, within
    `memory`. For such a model, `bits` is a budget for each parameter, such as 5.5: each weight
    becomes factors plus a quantized residual.

    Otherwise `reduce`, by default 0.3, is the share of all parameter bytes to remove by rank, and
    `reduce_flops` that of the layers' arithmetic, by default a little more. `blocks` forces a grid
    of that many blocks a side. `int8` then rounds the weights to 8 bits.

    `processor` is the tokenizer or image processor to store, by default the model's own.
    """
    if bits is not None and (int8 or (reduce, reduce_flops, blocks) != (None,) * 3):
        raise ArgumentError(
            "bits= (--bits) chooses ranks and widths itself, so it conflicts with reduce, "
            "reduce_flops, blocks and int8. Give one or the other."
        )
    reduce = 0.3 if reduce is None else reduce
    flops = reduce if reduce_flops is None else reduce_flops
    request = ModelRequest(
        _share(reduce, "reduce"),
        _share(flops, "reduce_flops"),
        None if blocks is None else whole_number(blocks, "blocks"),
        bool(int8),
        reduce_flops is None,
    )
    parsed = Options.parse(**options)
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
        warn(UNCALIBRATED, stacklevel=3)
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


def _share(value: Any, name: str) -> float:
    if not isinstance(value, Real) or isinstance(value, bool) or not 0 <= float(value) <= 1:
        raise ArgumentError(f"{name}={value!r} cannot be used. Give a share, such as 0.3 for 30%.")
    return float(value)
