"""A compressed module as a network's bytes, and the module that those bytes make."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tilerank.buffers import Array
from tilerank.cluster.cpu import CPU
from tilerank.errors import ArgumentError, DoesNotFitError
from tilerank.pipelines.models.adapter.assembly import as_factors, as_weights, stand_in
from tilerank.pipelines.models.adapter.layers import Compressed, replacement_class
from tilerank.pipelines.models.adapter.quantized import PackedPiece, QuantizedWeight, loaded_bytes
from tilerank.pipelines.models.adapter.surgery import for_inference, replaced, slots
from tilerank.pipelines.models.adapter.weight import Weight
from tilerank.pipelines.models.forms import Layer
from tilerank.storage.stores.bllr.grid import BlockGrid
from tilerank.storage.stores.bllr.network import Draft, Network
from tilerank.storage.stores.bllr.records import Terms
from tilerank.units import round_up


def raw(tensor: Tensor) -> Array:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()


def add_layer(
    draft: Draft, layer: Layer, module: Compressed, dtype: torch.dtype, error: float
) -> dict[str, Any]:
    """Floating-point factors become BLLR records. Those in int8 are stored as other tensors are."""
    about = {"shape": list(module.dense_shape), "dtype": _name(dtype), "blocks": module.blocks}
    about |= {"split": module.split, "rank": None, "matrix": None}
    if len(module.weights) == 1:
        return about
    up, down = as_factors(module)
    if module.weights[0].scale is not None:
        return about | {"rank": up.shape[3]}
    grid, blocks = BlockGrid.regular(layer.shape(module.split), (up.shape[2], down.shape[2])), {}
    for i, j in np.ndindex(grid.counts):
        rows, cols = grid.block_shape(i, j)
        (q, r), (p, t) = np.linalg.qr(up[i, j, :rows]), np.linalg.qr(down[i, j, :cols])
        u, s, v = (factor[0] for factor in CPU.svd((r @ t.T)[None]))
        blocks[i, j] = Terms(u.T @ q.T, s, v @ p.T)
    matrix = draft.add_matrix(grid, blocks, dtype.itemsize, error)
    return about | {"rank": up.shape[3], "matrix": matrix}


def add_tensors(
    draft: Draft, tensors: Mapping[str, tuple[Tensor, torch.dtype]]
) -> list[dict[str, Any]]:
    """Each in its dtype, and once however many names it has."""
    names = defaultdict(list)
    for name, (tensor, _) in tensors.items():
        names[tensor].append(name)
    table = []
    for tensor, aliases in names.items():
        stored = tensor.to(dtype := tensors[aliases[0]][1])
        if dtype != tensor.dtype and (stored.isinf() & tensor.isfinite()).any():
            raise DoesNotFitError(f"{aliases[0]} no longer fits {_name(dtype)}. Use model.float().")
        about = {"names": aliases, "dtype": _name(dtype), "shape": list(tensor.shape)}
        table.append(about | {"start": draft.add(raw(stored))})
    return table


def memory_needed(fields: Mapping[str, Any]) -> int:
    """By all tensors, each rounded up as PyTorch's allocator for GPUs does."""
    sizes = [int(np.prod(t["shape"])) * _dtype(t).itemsize for t in fields["tensors"]]
    for layer in (layer for layer in fields["layers"] if layer["matrix"]):
        each = layer["blocks"] ** 2 * layer["rank"] * _dtype(layer).itemsize
        sizes += [each * layer["matrix"][name][1] for name in ("row_edges", "column_edges")]
    for layer in fields["layers"]:
        for rows, bits, rank, _ in layer.get("pieces", ()):  # Each has seven tensors.
            sizes.append(loaded_bytes((rows, layer["inputs"]), bits, rank) + 6 * 512)
    return sum(round_up(size, 512) for size in sizes)


def filled(model: nn.Module, network: Network, device: torch.device | str) -> nn.Module:
    """The skeleton with the stored layers and tensors in place of its own."""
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
    """Before anything is changed."""
    ours = {name: list(p.shape) for name, p in model.named_parameters(remove_duplicate=False)}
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


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _dtype(about: Mapping[str, Any]) -> torch.dtype:
    dtype = getattr(torch, about["dtype"])
    assert isinstance(dtype, torch.dtype)
    return dtype
