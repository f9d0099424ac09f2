"""Load a stored network onto a device, as `load_model` describes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from tilerank.cluster.budget import checked_device
from tilerank.cluster.sizes import parse_size
from tilerank.errors import ArgumentError, DeviceError, MemoryLimitError
from tilerank.pipelines.models.adapter import hub
from tilerank.pipelines.models.adapter.assembly import as_weights, stand_in
from tilerank.pipelines.models.adapter.layers import replacement_class
from tilerank.pipelines.models.adapter.quantized import PackedPiece, QuantizedWeight, loaded_bytes
from tilerank.pipelines.models.adapter.surgery import (
    for_inference,
    parameter_shapes,
    replaced,
    slots,
)
from tilerank.pipelines.models.adapter.weight import Weight
from tilerank.storage.formats.opening import open_network
from tilerank.storage.fs.paths import Location, StorageOptions, locate
from tilerank.storage.stores.bllr.network import Network
from tilerank.units import MiB, ceil_div, format_size, round_up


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
    hub.disable_saving(model)
    return channels_last(model) if is_ours else model


def channels_last(model: Any) -> nn.Module:
    """Convert the model to the memory layout in which convolutions are fastest."""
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


def memory_needed(fields: Mapping[str, Any]) -> int:
    """Return the bytes of all the stored tensors, each rounded up as PyTorch does on a GPU."""
    sizes = [int(np.prod(t["shape"])) * _dtype(t).itemsize for t in fields["tensors"]]
    for layer in (layer for layer in fields["layers"] if layer["matrix"]):
        each = layer["blocks"] ** 2 * layer["rank"] * _dtype(layer).itemsize
        sizes += [each * layer["matrix"][name][1] for name in ("row_edges", "column_edges")]
    for layer in fields["layers"]:
        for rows, bits, rank, _ in layer.get("pieces", ()):  # Each has seven tensors.
            sizes.append(loaded_bytes((rows, layer["inputs"]), bits, rank, _dtype(layer)) + 6 * 512)
    return sum(round_up(size, 512) for size in sizes)


def filled(model: nn.Module, network: Network, device: torch.device | str) -> nn.Module:
    """Put the stored layers and tensors in place of the model's own, and return the model."""
    fields = network.fields
    _check_skeleton(model, fields)
    for name in fields["folded"]:
        replaced(model, model.get_submodule(name), nn.Identity())
    for layer in fields["layers"]:
        weights = _weights(network, layer, device)
        for module in [model.get_submodule(name) for name in layer["modules"]]:
            model = replaced(model, module, stand_in(module, weights, None, layer["split"]))
    for about in fields["tensors"]:
        dtype, shape = _dtype(about), about["shape"]
        data = torch.from_numpy(network.read(about["start"], int(np.prod(shape)) * dtype.itemsize))
        tensor = data.view(dtype).view(shape) if len(data) else torch.empty(shape, dtype=dtype)
        tensor = tensor.to(device, copy=bool(tensor.data_ptr() % 64))  # Kernels want it aligned.
        parameter = nn.Parameter(tensor, tensor.is_floating_point())
        for name in about["names"]:
            prefix, _, key = name.rpartition(".")
            owner = model.get_submodule(prefix)
            setattr(owner, key, parameter if key in owner._parameters else tensor)
    return for_inference(model)


def _weights(
    network: Network, layer: Mapping[str, Any], device: torch.device | str
) -> list[Weight]:
    if "pieces" in layer:
        pieces = (PackedPiece(piece).to(device) for piece in network.pieces(layer))
        return [QuantizedWeight(pieces, layer["inputs"], _dtype(layer)).to(device)]
    count, rank = layer["blocks"], layer["rank"]
    if not layer["matrix"]:
        return [Weight(torch.empty(0), count) for _ in range(1 + bool(rank))]
    sides = (layer["matrix"][name][1] for name in ("row_edges", "column_edges"))
    up, down = (
        torch.zeros(count, count, side, rank, dtype=_dtype(layer), device="cpu") for side in sides
    )
    for (i, j), terms in network.blocks(layer).items():
        for factor, vectors in ((up, terms.u), (down, terms.v)):
            vectors *= np.sqrt(terms.s)[:, None]
            factor[i, j, : vectors.shape[1], : len(vectors)] = torch.from_numpy(vectors.T)
    return as_weights(up.to(device), down.to(device), layer["shape"][2:], layer["split"])


def _check_skeleton(model: nn.Module, fields: Mapping[str, Any]) -> None:
    """Refuse a model that does not match the store, before anything in it is changed."""
    ours = parameter_shapes(model)
    for name in sorted(ours.keys() | fields["parameters"].keys()):
        if (found := ours.get(name)) != (wanted := fields["parameters"].get(name)):
            raise ArgumentError(
                f"The model does not match the store: its {name} is {found or 'absent'}, and the "
                f"stored one {wanted or 'absent'}. Pass as model= a new instance, made as "
                "the original was."
            )
    changed = [name for layer in fields["layers"] for name in layer["modules"]]
    for name in changed:
        if not replacement_class(model.get_submodule(name)):
            raise ArgumentError(f"The model's {name} is not of the kind that was compressed.")
    stored = {name for about in fields["tensors"] for name in about["names"]}
    for name, holder, key in slots(model):
        is_lacking = holder[key] is not None and holder[key].is_meta and name not in stored
        if (
            is_lacking
            and name not in ours
            and name.rpartition(".")[0] not in (*fields["folded"], *changed)
        ):
            raise ArgumentError(
                f"The store has no values for {name}. Pass as model= an instance that has its own, "
                "or use the release of the model's library that it was compressed with."
            )


def _dtype(about: Mapping[str, Any]) -> torch.dtype:
    dtype = getattr(torch, about["dtype"])
    assert isinstance(dtype, torch.dtype)
    return dtype
