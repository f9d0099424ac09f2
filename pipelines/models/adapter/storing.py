"""Add a compressed model's layers and tensors to the draft of its store."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tilerank.buffers import Array
from tilerank.cluster.cpu import CPU
from tilerank.errors import DoesNotFitError
from tilerank.pipelines.models.adapter.assembly import as_factors
from tilerank.pipelines.models.adapter.layers import CompressedModule
from tilerank.pipelines.models.forms import Layer
from tilerank.storage.stores.bllr.grid import BlockGrid
from tilerank.storage.stores.bllr.network import Draft
from tilerank.storage.stores.bllr.records import Terms


def raw(tensor: Tensor) -> Array:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()


def add_layer(
    draft: Draft, layer: Layer, module: CompressedModule, dtype: torch.dtype, error: float
) -> dict[str, Any]:
    """Add a layer's floating-point factors as BLLR records, and return its description.

    Factors in int8 are left to `add_tensors`.
    """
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
    """Add each tensor in its dtype, once however many names it has, and return their table."""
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


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
