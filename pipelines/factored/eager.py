"""The fast path of `BLLR.apply`: factors that are held in memory from one call to the next."""

import threading
from typing import Any

import numpy as np

from tilerank.buffers import Array
from tilerank.cluster.cpu import blas_threads
from tilerank.cluster.local import LocalExecutor, local_cores
from tilerank.pipelines.factored import scaling
from tilerank.pipelines.factored.resident import Resident, column_memory, resident_memory
from tilerank.pipelines.options import Options
from tilerank.pipelines.product.arithmetic import carried_dtype
from tilerank.storage.bllr.store import FactorStore
from tilerank.storage.grid import as_slice, ceil_div, cut
from tilerank.units import MiB

_SLAB = 256
"""Columns at a time: enough for BLAS to run at its best, few enough to stay in the cache."""
_THREAD_WORK = 2**22
"""Multiply-adds that make one more thread worth waking."""
_BLAS = 8 * MiB


class Holder:
    """A matrix and its transpose share one."""

    def __init__(self, store: FactorStore) -> None:
        self._store, self._lock = store, threading.Lock()
        self._resident: Resident | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Holder, (self._store,)

    def multiply(self, x: Array, transposed: bool, options: Options) -> Array | None:
        """F x or Fᵀ x, or None if the factors do not fit the memory limit."""
        store, result = self._store, np.result_type(self._store.dtype, x.dtype)
        work = carried_dtype([store.dtype, x.dtype], result)
        dtype, column = scaling.factor_dtype(store, work), column_memory(store, work)
        with self._lock:
            resident = self._resident
            room = column
            if resident is None or resident.dtype != dtype or x.shape[1] > 1:
                room = LocalExecutor().resources(options.memory).budget - _BLAS
            if resident is None or resident.dtype != dtype:
                room -= resident_memory(store, dtype) + store.reader_memory
                if room < column:
                    return None
                self._resident = resident = None  # Or both would be held for a moment.
                self._resident = resident = Resident(store, dtype)
        columns = x.shape[1]
        slab = ceil_div(columns, ceil_div(columns, max(1, min(_SLAB, room // column))) or 1)
        out = np.empty((store.grid.shape[transposed], columns), result)
        worthwhile = 1 + resident.numbers * (4 + slab) // _THREAD_WORK
        segments, threads = min(store.grid.counts), min(local_cores(), worthwhile)
        # With few blocks, each product is large enough for BLAS's own threads.
        ours = threads if segments >= 2 * threads else 1
        with blas_threads.limited(threads // ours), np.errstate(all="ignore"):
            for span in map(as_slice, cut(range(columns), slab or 1)):
                y = place = out[:, span]
                if work != result:
                    y = np.empty(place.shape, work)
                resident.multiply(x[:, span], y, transposed, ours)
                if (y := scaling.finished(y, x[:, span], resident.shift, result)) is not place:
                    place[...] = y
        return out
