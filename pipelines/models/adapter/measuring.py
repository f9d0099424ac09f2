"""Latency, with models taking turns, and peak memory, in a process of its own.

As a program, it takes a model's name or store, a device and a batch, and prints the peak.
"""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from tilerank.cluster.peak import peak_resident_memory
from tilerank.errors import TilerankError
from tilerank.pipelines.models.adapter import hub
from tilerank.pipelines.models.adapter.batches import Batch, called
from tilerank.pipelines.models.adapter.folding import folded
from tilerank.pipelines.models.adapter.loading import channels_last, loaded
from tilerank.pipelines.models.adapter.surgery import parameter_bytes
from tilerank.pipelines.models.adapter.weight import Weight

TOKENS = 128
_ROUNDS = 7


def timed_batch(example: Any, size: int, length: int = TOKENS) -> Batch:
    """Make a batch of `size` copies of the first sample, with its tokens repeated to `length`."""
    if "input_ids" not in example:
        return {name: t[:1].repeat(size, *[1] * (t.ndim - 1)) for name, t in example.items()}
    tokens = example["input_ids"][0].repeat(length)[:length].repeat(size, 1)
    return {name: tokens for name in ("input_ids", "labels") if name in example}


def at_its_best(dense: nn.Module, batch: Batch) -> nn.Module:
    """Give the dense model the same speed-ups that a compressed one gets, for a fair comparison."""
    for parameter in dense.parameters():  # A checkpoint that is mapped leaves them unaligned.
        parameter.data = parameter.data.clone()
    return channels_last(folded(dense.eval(), batch)[0])


@torch.no_grad()
def latencies(models: Sequence[nn.Module], batch: Batch, seconds: float = 3) -> list[float]:
    """Time the models in turns on one batch, and return the median seconds of each."""
    times: list[list[float]] = [[] for _ in models]
    while len(times[0]) <= _ROUNDS or (sum(map(sum, times)) < seconds and len(times[0]) < 100):
        for model, found in zip(models, times, strict=True):
            start = time.perf_counter()
            called(model, batch)
            if next(model.parameters()).is_cuda:
                torch.cuda.synchronize()
            found.append(time.perf_counter() - start)
    return [statistics.median(found[1:]) for found in times]


def running_bytes(model: nn.Module) -> int:
    """The parameters, and the copies that integer kernels have made of them so far."""
    weights = (module for module in model.modules() if isinstance(module, Weight))
    return parameter_bytes(model) + sum(w.values.nbytes for w in weights if w.packed.forms)


def peak_memory(name: str, is_compressed: bool, device: str, batch: Batch) -> int:
    """Measure the peak memory of loading a model and running one batch, in a new process.

    That is resident memory, or on a GPU the memory allocated there.
    """
    assert isinstance(batch, dict)
    described = {
        n: t.tolist() if not t.is_floating_point() else [*t.shape] for n, t in batch.items()
    }
    request = json.dumps([name, is_compressed, device, described])
    command = [sys.executable, "-P", "-m", __name__]
    done = subprocess.run(command, input=request, capture_output=True, text=True)
    if done.returncode:
        problem = done.stderr.strip().rpartition("\n")[2] or "it was killed"
        raise TilerankError(f"Cannot measure the memory of {name}: {problem}. Check that it fits.")
    return int(done.stdout.split()[-1])


@torch.no_grad()
def _main() -> None:
    name, is_compressed, device, described = json.load(sys.stdin)
    batch = {
        key: torch.tensor(value) if isinstance(value[0], list) else torch.zeros(value)
        for key, value in described.items()
    }
    model = loaded(name) if is_compressed else channels_last(hub.model_of(name))
    called(model.to(device), batch)
    print(torch.cuda.max_memory_allocated() if device == "cuda" else peak_resident_memory())


if __name__ == "__main__":
    _main()
