"""The fast path of `BLLR.apply`: factors that are held in memory from one call to the next."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tilerank.buffers import Array, DType
from tilerank.cluster.budget import Limits
from tilerank.cluster.cpu import CPU, blas_threads
from tilerank.cluster.device import Device, Found
from tilerank.cluster.gpu.processor import Gpu
from tilerank.cluster.local import LocalExecutor, local_cores
from tilerank.pipelines.engine import rates
from tilerank.pipelines.factored import scaling
from tilerank.pipelines.factored.resident import ResidentFactors, column_memory, resident_memory
from tilerank.pipelines.product.arithmetic import carried_dtype
from tilerank.storage.core.grid import as_slice, cut
from tilerank.storage.stores.bllr.store import FactorStore
from tilerank.units import KiB, MiB, ceil_div

_SLAB = 256
"""The most columns at a time: enough for BLAS to run at its best, few enough for the cache."""
_THREAD_WORK = 2**22
"""Multiply-adds that make one more thread worth waking."""
_CALLS = 100
"""How many products a solver is assumed to make, over which the start of a GPU must pay."""
_BLAS = 8 * MiB
_SLACK = 16 * KiB


@dataclass
class _LoadedFactors:
    stacked: ResidentFactors
    limits: Limits
    gpu: Gpu | None
    """The GPU that holds the factors, if any, limited to the memory that they leave."""
    lease: object = None

    def share(self, memory: int) -> Gpu | None:
        """Return the GPU with at least that much memory reserved, which the next call reuses."""
        if self.gpu and memory > self.gpu.memory:
            self.gpu, self.lease = replace(self.gpu, memory=memory), None
            self.lease = self.gpu.kept()
        return self.gpu


class FactorCache:
    """Keeps a store's factors in memory between products. A matrix and its transpose share one."""

    def __init__(self, store: FactorStore) -> None:
        self._store, self._lock = store, threading.Lock()
        self._held: _LoadedFactors | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return FactorCache, (self._store,)

    def multiply(self, x: Array, transposed: bool, limits: Limits) -> Array | None:
        """F x or Fᵀ x, or None if the factors do not fit the memory limit."""
        store, result = self._store, np.result_type(self._store.dtype, x.dtype)
        work = carried_dtype([store.dtype, x.dtype], result)
        dtype, column = scaling.factor_dtype(store, work), column_memory(store, work)
        with self._lock:
            held, room = self._held, column
            if not (held and held.stacked.dtype == dtype and held.limits == limits):
                held = None  # Drop the old factors before the new ones are loaded.
                held, room = self._load(dtype, limits, column)
            elif x.shape[1] > 1:
                room = LocalExecutor().resources(Limits(limits.memory)).budget - _BLAS
            if held is None:
                return None
            room, columns = min(room, held.gpu.limit // 2) if held.gpu else room, x.shape[1]
            slab = ceil_div(columns, ceil_div(columns, max(1, min(_SLAB, room // column))) or 1)
            gpu = held.share(slab * column + _slack(store) if held.gpu else 0)
        out = np.empty((store.grid.shape[transposed], columns), result)
        worthwhile = 1 + held.stacked.numbers * (4 + slab) // _THREAD_WORK
        segments, threads = min(store.grid.counts), min(local_cores(), worthwhile)
        # With few blocks, each product is large enough for BLAS's own threads.
        ours = threads if segments >= 2 * threads and not gpu else 1
        stacked = held.stacked

        def compute(device: Device) -> None:
            for span in map(as_slice, cut(range(columns), slab or 1)):
                y = place = out[:, span]
                if work != result:
                    y = np.empty(place.shape, work)
                stacked.multiply(x[:, span], y, transposed, device, ours)
                if (y := scaling.finished(y, x[:, span], stacked.shift, result)) is not place:
                    place[...] = y

        _computed(compute, gpu, threads // ours)
        return out

    def _load(self, dtype: DType, limits: Limits, column: int) -> tuple[_LoadedFactors | None, int]:
        """Load the factors onto the device if they fit, and return the host memory left as well."""
        store, held = self._store, self._held
        seconds = _CALLS * int(store.numbers.sum()) * rates.ARITHMETIC_SECONDS
        resources_of = partial(LocalExecutor().resources, replace(limits, seconds=seconds))
        if held and held.stacked.dtype == dtype and not held.gpu:
            resources = resources_of()
            if not resources.gpu:
                held.limits = limits
                return held, resources.budget - _BLAS
        self._held = held = None
        resources, size = resources_of(), resident_memory(store, dtype)
        room, gpu, left = resources.budget - _BLAS - store.reader_memory, resources.gpu, None
        if gpu:
            size += 4 * int(store.numbers.max()) * dtype.itemsize + _SLACK
            left = replace(gpu, limit=gpu.limit - size)
            room -= 16 * int(store.terms.sum())
        else:
            room -= size
        if room < column or (left and left.limit < 2 * (column + _slack(store))):
            return None, 0
        loading = Gpu(min(size, gpu.limit), gpu.limit) if gpu else None
        stacked = _computed(partial(ResidentFactors, store, dtype), loading, 1)
        self._held = _LoadedFactors(stacked, limits, Gpu(0, left.limit) if left else None)
        return self._held, room


def _slack(store: FactorStore) -> int:
    """Return the bytes that a GPU's pool may waste, since it rounds each array up to 512."""
    return 512 * sum(store.grid.counts) + _SLACK


def _computed(work: Callable[[Device], Found], gpu: Gpu | None, threads: int) -> Found:
    def on_card(share: Gpu) -> Found:
        with share.task(threads) as device:
            return work(device)

    if gpu:
        return gpu.run(partial(on_card, gpu))
    # Unlike a task, this leaves `malloc` its memory for the next call.
    with blas_threads.limited(threads), np.errstate(all="ignore"):
        return work(CPU)
