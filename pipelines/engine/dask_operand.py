"""Arbitrary dask arrays as operands. Their graph runs once, and its blocks are stored."""

import copy
from dataclasses import replace
from math import isnan, prod
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from tilerank.buffers import Array, DType, Shape
from tilerank.cluster.budget import Resources
from tilerank.errors import DTypeError, ShapeError
from tilerank.pipelines.engine.copying import Copy
from tilerank.pipelines.engine.costs import NoRoomError
from tilerank.pipelines.engine.stage import Cost, Operand, Schedule, Stage, Target, Tiling
from tilerank.storage.core.arrays import array_window
from tilerank.storage.core.grid import as_slice, preferred_chunks
from tilerank.storage.core.source import ReadProfile, Source, matrix_shape, numeric_dtype
from tilerank.storage.core.view import Window
from tilerank.storage.formats.opening import zarr_path
from tilerank.storage.fs.paths import Place
from tilerank.storage.sparse.arrays import sparse_window
from tilerank.units import MiB, round_up

READERS: WeakValueDictionary[str, Any] = WeakValueDictionary()
"""The tasks that `to_dask` has made, by the name of their layer. Each has `paths`."""


class DaskSource(Source):
    read_once = True

    def __init__(self, array: Any) -> None:
        self.name, self.key = "the dask array", array.name
        if any(map(isnan, array.shape)):
            raise ShapeError(
                "The dask array's shape is unknown. Call .compute_chunk_sizes() first."
            )
        self.shape = matrix_shape(array.shape, self.name)
        self.dtype = numeric_dtype(array.dtype, "The dtype of the dask array")
        self.array = array if array.ndim == 2 else array[:, None]
        self.profile = ReadProfile((1, 1), (1, 1))
        self.paths, self.is_sparse = paths_read_by(array), _is_sparse(array._meta)

    def for_tasks(self) -> Source:
        """Tasks are given blocks, so the graph does not travel inside each of them."""
        twin = copy.copy(self)
        twin.array = None
        return twin

    def read_into(self, rows: range, cols: range, out: Array, workspace: Array) -> None:
        raise AssertionError("a dask array was read without being staged")

    def identity(self) -> None:
        return None


def paths_read_by(array: Any) -> tuple[Place, ...]:
    """What `da.from_zarr`, `da.from_array` and `to_dask` put in the graph. Tasks can hide more."""
    paths: list[Place | None] = []
    for name, layer in getattr(array.__dask_graph__(), "layers", {}).items():
        paths += READERS[name].paths if name in READERS else []
        inlined = [value for value, _ in getattr(layer, "indices", ())]
        for held in layer.values() if name.startswith("original-") else inlined:
            value = getattr(held, "value", held)
            if type(value).__module__.startswith("zarr."):
                paths.append(zarr_path(value))
            elif isinstance(value, np.memmap) and value.filename:
                paths.append(Path(value.filename).resolve())
    return tuple(filter(None, paths))


def _is_sparse(block: Any) -> bool:
    """Whether it is one of SciPy's sparse arrays, or one that converts to them."""
    return hasattr(block, "tocsr")


def sliced(array: Any, window: Window) -> Any:
    """The part of a dask array that a window of it stands for."""
    part = array[as_slice(window.rows), as_slice(window.cols)]
    return part.T if window.transposed else part


def block_window(block: Any, shape: Shape, dtype: DType) -> Window:
    """A computed block as an operand."""
    name = "a block of the dask array"
    if _is_sparse(block):
        window = sparse_window(block.tocsr(), name)
    else:
        window = array_window(np.asanyarray(block), name)
    if window.shape != shape:
        raise ShapeError(
            f"A block of the dask array has shape {window.shape}, but its chunks declare {shape}. "
            "Correct the chunks= of the step that makes it."
        )
    if not np.can_cast(window.dtype, dtype, "same_kind"):
        raise DTypeError(
            f"A block of the dask array is {window.dtype}, but the array declares {dtype}. "
            "Correct the dtype= of the step that makes it."
        )
    return window


def plan_dask_copy(name: str, window: Window, target: Target, resources: Resources) -> Stage:
    """Tiles follow the array's own blocks, so that each needs only a few of them."""
    assert isinstance(window.base, DaskSource)
    shape, itemsize = window.shape, max(window.dtype.itemsize, target.dtype.itemsize)
    block = [max(1, side) for side in sliced(window.base.array, window).chunksize]
    while prod(block) * itemsize < MiB and (axes := [i for i in (0, 1) if block[i] < shape[i]]):
        axis = min(axes, key=block.__getitem__)
        block[axis] = min(shape[axis], 2 * block[axis])
    chunks = target.chunks or preferred_chunks((block[0], block[1]), itemsize)
    tile = [round_up(side, chunk) for side, chunk in zip(block, chunks, strict=True)]
    while True:
        memory = resources.cores * (itemsize * (2 * prod(tile) + prod(chunks)) + 2 * MiB) + 2 * MiB
        if memory <= resources.budget:
            break
        if tuple(tile) == chunks:
            raise NoRoomError
        axis = max((0, 1), key=lambda i: tile[i] // chunks[i])
        tile[axis] = round_up(tile[axis] // 2, chunks[axis])
    return Stage(
        name,
        Copy(target.dtype),
        (Operand(window),),
        replace(target, chunks=chunks),
        Tiling(shape, (tile[0], tile[1]), chunks),
        Schedule(resources.cores),
        Cost(memory, 0, 0.0),
        None,
        ["runs the dask array's own graph, which is outside the memory limit"],
    )
