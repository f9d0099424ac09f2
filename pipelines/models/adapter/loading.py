"""Load a stored network onto a device, as `load_model` describes."""

from typing import Any

import torch
from torch import nn

from tilerank.cluster.budget import checked_device
from tilerank.cluster.sizes import parse_size
from tilerank.errors import ArgumentError, DeviceError, MemoryLimitError
from tilerank.pipelines.models.adapter import hub
from tilerank.pipelines.models.adapter.storing import filled, memory_needed
from tilerank.storage.formats.opening import open_network
from tilerank.storage.fs.paths import Location, StorageOptions, locate
from tilerank.units import MiB, ceil_div, format_size


def loaded(
    path: Location,
    model: nn.Module | None = None,
    device: str | None = None,
    gpu_memory: int | str | None = None,
    storage_options: StorageOptions = None,
) -> nn.Module:
    if model is not None and not isinstance(model, nn.Module):
        raise ArgumentError("model is not a torch.nn.Module. Pass an instance, not its class.")
    store = open_network(locate(path, storage_options))
    place = _device(device, gpu_memory, memory_needed(store.fields))
    is_ours = model is None
    model = hub.skeleton(store.fields, store.files(), str(store.place)) if model is None else model
    model = filled(model, store.network(), place)
    hub.guarded(model)
    return channels_last(model) if is_ours else model


def channels_last(model: Any) -> nn.Module:
    """The layout in which convolutions are fastest."""
    result: nn.Module = nn.Module.to(model, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return result


def torch_device(device: str) -> str:
    checked_device(device)
    if device != "cpu" and torch.cuda.is_available():
        return "cuda"
    if device == "gpu":
        raise DeviceError("PyTorch finds no GPU. Install a CUDA build of it, or use device='cpu'.")
    return "cpu"


def _device(device: str | None, gpu_memory: int | str | None, needed: int) -> str:
    limit = None if gpu_memory is None else parse_size(gpu_memory, "gpu_memory")
    if limit is not None and needed > limit and device != "cpu":
        raise _refusal(needed, f"gpu_memory is {format_size(limit)}")
    place = torch_device(device or ("cpu" if limit is None else "auto"))
    if place == "cuda":
        free = (
            torch.cuda.mem_get_info()[0]
            + torch.cuda.memory_reserved()
            - torch.cuda.memory_allocated()
        )
        if needed > free:
            raise _refusal(needed, f"the GPU has {format_size(free)} free")
    return place


def _refusal(needed: int, limit: str) -> MemoryLimitError:
    return MemoryLimitError(
        f"The model's tensors need {ceil_div(needed, MiB)}MiB, and {limit}. Allow that and more "
        "for activations, compress it further, or use device='cpu'."
    )
