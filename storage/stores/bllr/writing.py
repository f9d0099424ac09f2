"""Finishing a store whose factors are written, and estimating the size of its other parts."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from tilerank.buffers import Array, DType
from tilerank.storage.fs.folder import LocalFolder
from tilerank.storage.fs.remote.url import Url
from tilerank.storage.stores.bllr.grid import BlockGrid
from tilerank.storage.stores.bllr.header import FACTORS, INDEX, ORDERS
from tilerank.storage.stores.bllr.records import COLUMNS
from tilerank.storage.stores.group import write_group
from tilerank.storage.stores.manifest import CRC_BYTES, Layout, Manifest
from tilerank.storage.stores.native import write_chunks
from tilerank.units import MiB, ceil_div

Orders = tuple[Array, Array] | None

_CHUNK = MiB


def member_layout(rows: int, cols: int, dtype: DType) -> Layout:
    """Lay out an array in chunks of equal length, since Zarr stores the last at full size."""
    chunks = max(1, ceil_div(rows * cols * dtype.itemsize, _CHUNK))
    return Layout((rows, cols), dtype, (max(1, ceil_div(rows, chunks)), cols), min(cols, 2))


def finish(
    folder: LocalFolder | Url,
    fields: Mapping[str, Any],
    factors: Manifest,
    index: Array,
    orders: Orders,
    **more: Array,
) -> None:
    """Add the small arrays and the metadata. Zarr sees no group until the last put."""
    manifests = {FACTORS: factors}
    for name, values in (_small_arrays(index, orders) | more).items():
        layout = member_layout(len(values), values.shape[1], values.dtype)
        (folder / name).create()
        receipt = write_chunks(folder / name, layout, [(0, 0, values)])
        manifests[name] = Manifest(layout, np.array(receipt, np.uint64)[:, 2:])
    write_group(folder, fields, manifests)


def overhead(grid: BlockGrid, orders: Orders, factors: int) -> int:
    """Return the most bytes that a store takes in addition to `factors` bytes of factors."""
    index = np.broadcast_to(np.int16(0), (grid.blocks, COLUMNS))
    layouts = [member_layout(factors, 1, np.dtype("u1"))]
    layouts += [
        member_layout(len(values), values.shape[1], values.dtype)
        for values in _small_arrays(index, orders).values()
    ]
    total = 420 + len(json.dumps([grid.row_edges, grid.col_edges], separators=(",", ":")))
    for layout in layouts:
        row = layout.shape[1] * layout.dtype.itemsize
        total += layout.shape[0] * row + layout.grid[0] * (row + CRC_BYTES + 8)
        total += len(json.dumps(layout.metadata(), indent=2)) + 280
    return total - factors


def _small_arrays(index: Array, orders: Orders) -> dict[str, Array]:
    arrays = {INDEX: index}
    for name, order in zip(ORDERS, orders or (), strict=False):
        arrays[name] = order[:, None]
    return arrays
