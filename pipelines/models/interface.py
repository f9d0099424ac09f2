"""The public calls for models. They import PyTorch only once they are called."""

from __future__ import annotations

import os
from collections.abc import Iterable
from numbers import Real
from typing import TYPE_CHECKING, Any, Unpack

from tilerank.errors import ArgumentError
from tilerank.pipelines.engine.options import Options, RunOptions
from tilerank.pipelines.engine.signatures import runs
from tilerank.pipelines.models.forms import ModelRequest
from tilerank.pipelines.models.report import ModelReport
from tilerank.storage.fs.paths import Location, StorageOptions
from tilerank.units import whole_number

if TYPE_CHECKING:
    from tilerank.pipelines.models.evaluate import Evaluation


@runs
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
    """Store a network with its weights compressed. It needs no labels and no training.

    A causal language model that is given by name or folder is read one block at a time, within
    `memory`. The model itself is left unchanged.

    Parameters
    ----------
    model
        A `torch.nn.Module`, a Hugging Face name or a folder.
    dest, overwrite
        A path such as net.bllr, and whether to replace what is there.
    calibration
        Typical inputs: a text file, a folder of images, or an iterable of tensors or of keyword
        dictionaries.
    bits
        For a language model, the budget for each parameter, such as 5.5. Each weight becomes
        low-rank factors plus a quantized residual. It excludes the next four arguments.
    reduce
        The share of the parameters' bytes to remove by rank. By default it is 0.3.
    reduce_flops
        The share of the layers' arithmetic to remove. By default it is a little more.
    blocks
        The number of blocks along each side of a weight. By default it is measured.
    int8
        Whether to round the weights and factors to 8 bits as well.
    processor
        The tokenizer or image processor to store. By default it is the model's own.
    **options
        `memory` and the other options of `Matrix.compute`.

    Returns
    -------
    Report
        It adds the sizes, each layer's rank, and how far the answers have changed.

    Raises
    ------
    UnreachableError
        With the budget that can be met.
    MissingPackageError
        If PyTorch is not installed.

    Examples
    --------
    >>> import torch
    >>> inputs = [torch.randn(100, 8) @ torch.eye(8, 256) for _ in range(10)]
    >>> report = tr.compress_model(torch.nn.Linear(256, 256), "net.bllr", calibration=inputs)
    >>> report.reduction >= 0.3
    True
    """
    from tilerank.pipelines.models.compress import compress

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
    return compress(model, dest, calibration, bits, request, processor, overwrite, parsed)


def load_model(
    path: Location,
    model: Any = None,
    *,
    device: str | None = None,
    gpu_memory: int | str | None = None,
    storage_options: StorageOptions = None,
) -> Any:
    """Load a compressed network for inference, without forming the weights that were replaced.

    Parameters
    ----------
    path
        The store that `compress_model` wrote.
    model
        An instance to fill, which is changed in place. A model of transformers needs none.
    device
        "cpu", "gpu" or "auto". By default it is the CPU, or "auto" if `gpu_memory` is given.
    gpu_memory
        A model whose tensors exceed this is refused.
    storage_options
        fsspec's options for a URL.

    Returns
    -------
    torch.nn.Module
        Use it as you would the original.

    Examples
    --------
    >>> import torch
    >>> inputs = [torch.randn(100, 8) @ torch.eye(8, 256) for _ in range(10)]
    >>> report = tr.compress_model(torch.nn.Linear(256, 256), "net.bllr", calibration=inputs)
    >>> tr.load_model("net.bllr", torch.nn.Linear(256, 256))(inputs[0]).shape
    torch.Size([100, 256])
    """
    from tilerank.pipelines.models.adapter.loading import loaded

    return loaded(path, model, device, gpu_memory, storage_options)


def evaluate_model(
    path: Location,
    data: str | os.PathLike[str],
    *,
    original: str | os.PathLike[str] | None = None,
    samples: int | None = None,
    device: str = "auto",
    progress: bool | None = None,
) -> Evaluation:
    """Compare a compressed model of transformers with its original.

    Parameters
    ----------
    path
        The store that `compress_model` wrote.
    data
        A text file, a table or a folder of images, with or without labels.
    original
        A Hugging Face name or a folder. By default it is the one that was compressed.
    samples
        How many lines, rows or images to take from the start. By default all are taken.
    device
        "cpu", "gpu" or "auto".
    progress
        Whether to show progress.

    Returns
    -------
    Evaluation
        It prints the bytes, memory, latency and score of both, and how often they agree.

    Examples
    --------
    >>> from pathlib import Path
    >>> _ = Path("text.txt").write_text("A small test.\\nAnd one more line.\\n")
    >>> name = "sentence-transformers/all-MiniLM-L6-v2"
    >>> report = tr.compress_model(name, "mini.bllr", reduce=0, int8=True)
    >>> found = tr.evaluate_model("mini.bllr", "text.txt")
    >>> found.compressed.bytes < found.original.bytes / 3
    True
    """
    from tilerank.pipelines.models.evaluate import evaluated

    return evaluated(path, data, original, samples, device, progress)


def _share(value: Any, name: str) -> float:
    if not isinstance(value, Real) or isinstance(value, bool) or not 0 <= float(value) <= 1:
        raise ArgumentError(f"{name}={value!r} cannot be used. Give a share, such as 0.3 for 30%.")
    return float(value)
