"""The lazy `Matrix`, and the two ways to get one: opening and multiplying."""

from __future__ import annotations

import logging
import operator
import os
from collections.abc import Callable
from dataclasses import replace
from math import prod
from typing import Any, Unpack

import numpy as np
from numpy.typing import DTypeLike

from tilerank.buffers import Array, DType
from tilerank.cluster.progress import Progress
from tilerank.errors import ArgumentError, DTypeError, IndexingError, ShapeError
from tilerank.pipelines.describing import described
from tilerank.pipelines.engine.dask_operand import DaskSource
from tilerank.pipelines.engine.expression import Expression, Product, labels, nesting
from tilerank.pipelines.engine.options import Options, RunOptions
from tilerank.pipelines.engine.plan import Plan
from tilerank.pipelines.engine.report import Report
from tilerank.pipelines.engine.results import Job
from tilerank.pipelines.engine.stage import Target
from tilerank.pipelines.factored.tiling import is_factored
from tilerank.pipelines.product.arithmetic import result_dtype
from tilerank.storage.commit.destination import Destination
from tilerank.storage.core.arrays import array_window, unmasked
from tilerank.storage.core.source import numeric_dtype
from tilerank.storage.core.view import View
from tilerank.storage.formats.opening import open_location, open_path, open_zarr
from tilerank.storage.formats.reading import (
    Reading,
    ReadOptions,
    advising_open,
    with_advice_to_open,
)
from tilerank.storage.fs.paths import Location, StorageOptions
from tilerank.storage.fs.remote.url import Url
from tilerank.units import format_shape, format_size


class Matrix:
    """A matrix or vector that is read or computed only when a result is asked for.

    Get one from `tilerank.open`, `tilerank.random` or `@`. The methods that run work take the
    options `memory`, `device`, `gpu_memory`, `tf32`, `algorithm`, `progress`, `scratch` and
    `storage_options`.
    """

    __array_ufunc__ = None  # Makes `ndarray @ matrix` ours, and lazy.

    def __init__(self, expression: Expression, ndim: int, report: Report | None = None) -> None:
        self._expression = expression  # A vector is one column, and a scalar 1 × 1.
        self._ndim = ndim
        self.report = report
        """What the job did, on a matrix that `save` or `convert` returned."""

    @property
    def ndim(self) -> int:
        return self._ndim

    @property
    def shape(self) -> tuple[int, ...]:
        return self._expression.shape[: self.ndim]

    @property
    def dtype(self) -> DType:
        return self._expression.dtype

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
        return matmul(self, other)

    def __rmatmul__(self, other: Any) -> Matrix:
        return matmul(other, self)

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
        job = Job(self._expression, Target(self.dtype, "memory"), Options.parse(**options))
        values: Array = job.compute().reshape(self.shape)[()]
        return values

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
        if not isinstance(base := self._expression.base, Product):
            return f"from {base.name}"
        return f"a lazy {base.metric.name} matrix" if base.metric else "a lazy product"

    def _job(
        self,
        destination: Destination | None,
        options: RunOptions,
        keeps_labels: bool = True,
        **changes: Any,
    ) -> Job:
        """`changes` are to the target."""
        target = Target(
            self.dtype, destination.format if destination else "zarr", max(1, self.ndim)
        )
        parsed = Options.parse(**options)
        job = Job(self._expression, replace(target, **changes), parsed, destination, keeps_labels)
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


def open(
    source: Any,
    *,
    key: str | None = None,
    dtype: DTypeLike | None = None,
    progress: bool | None = None,
    scratch: Location | None = None,
    storage_options: StorageOptions = None,
    **reading: Unpack[ReadOptions],
) -> Matrix:
    """A lazy matrix over a path or URL, an ndarray, a memmap, a Zarr array or a dask array.

    A file's format is recognised by its content: Zarr, .npy, .npz, HDF5, safetensors, Parquet,
    Matrix Market or text. `key` names an array in a container. Only metadata is read, except that
    text is scanned once, and a pipe is copied to `scratch`. `storage_options` are fsspec's.

    Packed and missing values in netCDF and Zarr are decoded by their CF attributes, unless
    `decode=False`.

    For tables, `delimiter`, `decimal`, `header`, `index`, `columns`, `skip`, `skip_footer`,
    `empty_rows` and `encoding` override what is detected. Raw binary takes `shape` and `dtype`, and
    perhaps `order` and `offset`.
    """
    how = Reading.parse(key, dtype, Progress(progress).brief.stage, reading)
    options = Options.parse(progress=progress, scratch=scratch, storage_options=storage_options)
    return _open(source, how, options)


def operand(source: Any, options: Options | None = None) -> Matrix:
    """Open it for a call that takes no options for reading, so that its advice names `open`."""
    options = options or Options.parse()
    how = Reading(meter=Progress(options.progress).brief.stage)
    with advising_open():
        return _open(source, how, options, with_advice_to_open)


def _open(
    source: Any, how: Reading, options: Options, worded: Callable[[str], str] = str
) -> Matrix:
    library = type(source).__module__.partition(".")[0]
    if isinstance(source, str | os.PathLike | Url):
        opened = open_location(source, how, options.storage_options, options.scratch)
        if is_factored(opened.window):
            from tilerank.pipelines.bllr import BLLR

            return BLLR(opened.window)
        if opened.window.base.omits:
            logging.getLogger("tilerank").warning(worded(opened.window.base.note))
        elif opened.window.base.note and options.progress:
            Progress(True).say(opened.window.base.note)
        return Matrix(opened.window, opened.ndim)
    plain = Reading(decode=how.decode or library != "zarr", meter=how.meter)
    if name := next((n for n in vars(plain) if getattr(how, n) != getattr(plain, n)), None):
        raise ArgumentError(f"{name}= applies only to a path. Omit it.")
    if isinstance(source, Matrix):
        return source
    if isinstance(source, list | tuple):
        unmasked(source, "the list")
        try:
            source = np.array(source)
        except ValueError:
            raise ShapeError("The list's rows differ in length. Give them one length.") from None
    if isinstance(source, np.ndarray | np.generic | int | float | complex):
        return Matrix(array_window(np.asanyarray(source)), np.ndim(source))
    if library == "zarr" and hasattr(source, "shape"):
        opened = open_zarr(source, how)
        return Matrix(opened.window, opened.ndim)
    if library.startswith("dask") and hasattr(source, "rechunk"):
        return Matrix(View.of(DaskSource(source)), source.ndim)
    raise DTypeError(
        f"A {type(source).__name__} cannot be used as a matrix. Give a path, an ndarray, a Zarr "
        "array or a dask array."
    )


def matmul(a: Any, b: Any, dtype: DTypeLike | None = None) -> Matrix:
    """The lazy product `a @ b` of anything that `open` takes. `dtype` is the result's."""
    left, right = operand(a), operand(b)
    if not (left.ndim and right.ndim):
        raise ShapeError("A scalar is not an operand of a matrix product. Give a vector or matrix.")
    if left.shape[-1] != right.shape[0]:
        raise ShapeError(
            f"Cannot multiply shapes {left.shape} and {right.shape}: the inner dimensions "
            f"{left.shape[-1]} and {right.shape[0]} do not match. Check the order of the operands, "
            "or transpose one with .T (--transpose-a, --transpose-b)."
        )
    first, second = left._expression if left.ndim == 2 else left._expression.T, right._expression
    asked = None if dtype is None else numeric_dtype(dtype)
    result = result_dtype(left.dtype, right.dtype, asked)
    product = View.of(Product(first, second, result, asked is not None, nesting(first, second)))
    return Matrix(product if left.ndim == 2 else product.T, left.ndim + right.ndim - 2)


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
