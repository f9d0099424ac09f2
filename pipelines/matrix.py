"""The lazy `Matrix`."""

from __future__ import annotations

import operator
from dataclasses import replace
from math import prod
from typing import Any, Unpack, cast

import numpy as np
from numpy.typing import DTypeLike

from tilerank.buffers import Array
from tilerank.errors import ArgumentError, DTypeError, IndexingError
from tilerank.pipelines.describing import described
from tilerank.pipelines.engine.expression import Expression
from tilerank.pipelines.engine.operation import Operation, labels
from tilerank.pipelines.engine.options import Options, RunOptions
from tilerank.pipelines.engine.plan import Plan
from tilerank.pipelines.engine.report import Report
from tilerank.pipelines.engine.results import Saving, computed
from tilerank.pipelines.engine.stage import Target
from tilerank.pipelines.operands import Lazy, multiplied
from tilerank.storage.commit.destination import Destination
from tilerank.storage.formats.opening import open_path
from tilerank.storage.formats.reading import (
    Reading,
)
from tilerank.storage.fs.paths import Location
from tilerank.units import format_shape, format_size


class Matrix(Lazy):
    """A matrix or vector that is read or computed only when a result is asked for.

    Get one from `tilerank.open`, `tilerank.random` or `@`. The methods that run work take the
    options `memory`, `device`, `gpu_memory`, `tf32`, `algorithm`, `progress`, `scratch` and
    `storage_options`.
    """

    __array_ufunc__ = None  # Makes `ndarray @ matrix` ours, and lazy.

    def __init__(self, expression: Expression, ndim: int, report: Report | None = None) -> None:
        super().__init__(expression, ndim)
        self.report = report
        """What the job did, on a matrix that `save` or `convert` returned."""

    @staticmethod
    def of(lazy: Lazy) -> Matrix:
        return Matrix(lazy._expression, lazy.ndim)

    @property
    def nbytes(self) -> int:
        """The size that it would have in memory."""
        return prod(self.shape) * self.dtype.itemsize

    @property
    def row_labels(self) -> list[str] | None:
        """The names that its file gives the rows, or a vector's entries. `@` keeps none."""
        return self._labels(0)

    @property
    def column_labels(self) -> list[str] | None:
        return self._labels(1)

    def _labels(self, axis: int) -> list[str] | None:
        found = labels(self._expression, axis) if axis < self.ndim else None
        return None if found is None else list(found)

    @property
    def T(self) -> Matrix:
        return Matrix(self._expression.T, 2) if self.ndim == 2 else self

    def __len__(self) -> int:
        if not self.ndim:
            raise DTypeError("A scalar has no length. Call .compute() for its value.")
        return self.shape[0]

    def __bool__(self) -> bool:
        if not self.ndim:
            raise ArgumentError("A lazy scalar has no truth value yet. Call .compute().")
        return True

    def __matmul__(self, other: Any) -> Matrix:
        return Matrix.of(multiplied(self, other))

    def __rmatmul__(self, other: Any) -> Matrix:
        return Matrix.of(multiplied(other, self))

    def __getitem__(self, index: Any) -> Matrix:
        """Slices and integers, as in NumPy. Only the work that the window needs is ever done."""
        indices = _one_per_axis(index, self.ndim)
        rows, cols, *_ = [*map(_as_slice, indices, self.shape), slice(None), slice(None)]
        kept = [isinstance(item, slice) for item in indices]
        window = self._expression[rows, cols]
        return Matrix(window.T if kept == [False, True] else window, sum(kept))

    def plan(self, dest: Location | None = None, **options: Unpack[RunOptions]) -> Plan:
        """What `save(dest)` would do. Without `dest`, for a Zarr store. Reads no data."""
        return self._job(
            None if dest is None else Destination.at(dest, options.get("storage_options")), options
        ).plan

    def compute(self, **options: Unpack[RunOptions]) -> Array:
        """The values as an ndarray, which is itself outside the memory limit."""
        (values,) = computed([self._expression], Options.parse(**options))
        return cast(Array, values.reshape(self.shape)[()])

    def save(
        self, dest: Location, *, overwrite: bool = False, **options: Unpack[RunOptions]
    ) -> Matrix:
        """Store the values, whole or not at all, and return the stored matrix with its `.report`.

        The suffix of `dest` chooses .npy or text (.txt, .csv, .tsv, .dat); any other means Zarr.
        If the job is interrupted, the same call resumes it.
        """
        return self._save(Destination.at(dest, options.get("storage_options")), overwrite, options)

    def to_dask(self, **options: Unpack[RunOptions]) -> Any:
        """A lazy `dask.array.Array` with one block for each tile.

        `memory` sizes the tiles. What becomes of finished blocks is up to the caller.
        """
        from tilerank.pipelines.engine.graph import as_dask_array

        array = as_dask_array(self._expression, Options.parse(**options))
        return array if self.ndim == 2 else array[:, 0] if self.ndim else array[0, 0]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ArgumentError("A lazy matrix has no memory to share. Call .compute().")
        return np.asarray(self.compute(), dtype)

    def __repr__(self) -> str:
        size = format_size(self.nbytes)
        return f"<tilerank.Matrix {format_shape(self.shape)} {self.dtype}, {size}, {self._origin}>"

    def _repr_html_(self) -> str:
        return described(self._expression, self.ndim, self._origin, self.report)

    @property
    def _origin(self) -> str:
        base = self._expression.base
        return base.name if isinstance(base, Operation) else f"from {base.name}"

    def _job(
        self,
        destination: Destination | None,
        options: RunOptions,
        keeps_labels: bool = True,
        **changes: Any,
    ) -> Saving:
        """`changes` are to the target."""
        target = Target(
            self.dtype, destination.format if destination else "zarr", max(1, self.ndim)
        )
        parsed = Options.parse(**options)
        job = Saving(
            self._expression, replace(target, **changes), parsed, destination, keeps_labels
        )
        if destination:
            job.check(destination)
        return job

    def _save(
        self, destination: Destination, overwrite: bool, options: RunOptions, **changes: Any
    ) -> Matrix:
        job = self._job(destination, options, **changes)
        report, reading = job.save(overwrite), Reading()
        if destination.format == "text":
            index, header = (job.labels(axis) is not None for axis in (0, 1))
            reading = Reading(None, destination.delimiter, ".", header, index)
        stored = open_path(destination.path, reading)
        return Matrix(stored.window, min(stored.ndim, max(1, self.ndim)), report)


def _one_per_axis(index: Any, ndim: int) -> list[Any]:
    items = list(index) if isinstance(index, tuple) else [index]
    gaps = [position for position, item in enumerate(items) if item is Ellipsis]
    if len(gaps) > 1 or len(items) - len(gaps) > ndim:
        raise IndexingError(f"Too many indices for {ndim} dimensions. Give one for each.")
    at = gaps[0] if gaps else len(items)
    return [*items[:at], *[slice(None)] * (ndim - len(items) + len(gaps)), *items[at + 1 :]]


def _as_slice(item: Any, length: int) -> slice:
    try:
        if isinstance(item, slice):
            item.indices(length)
            return item
        if isinstance(item, bool | np.bool_):
            raise TypeError
        position = range(length)[operator.index(item)]
    except IndexError:
        raise IndexingError(f"Index {item} is out of range for length {length}.") from None
    except (TypeError, ValueError):
        raise IndexingError(
            f"Cannot index with this {type(item).__name__}. Use integers, and slices of integers "
            "with a step other than zero; for anything else, index the result of .to_dask()."
        ) from None
    return slice(position, position + 1)
