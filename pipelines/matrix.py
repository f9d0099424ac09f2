"""The lazy `Matrix`."""

from __future__ import annotations

from dataclasses import replace
from importlib import import_module
from typing import Any, Unpack, cast

import numpy as np
from numpy.typing import DTypeLike

from tilerank.buffers import Array
from tilerank.cluster.streams import warn
from tilerank.errors import (
    ArgumentError,
    DoesNotFitError,
    DTypeError,
    MissingPackageError,
    ShapeError,
)
from tilerank.pipelines.algebra.broadcasting import elementwise
from tilerank.pipelines.algebra.methods import Algebra
from tilerank.pipelines.describing import described
from tilerank.pipelines.engine.expression import Expression
from tilerank.pipelines.engine.operation import Operation, labels
from tilerank.pipelines.engine.options import Options, RunOptions
from tilerank.pipelines.engine.plan import Plan
from tilerank.pipelines.engine.report import Report
from tilerank.pipelines.engine.results import Saving, computed
from tilerank.pipelines.engine.sparse_results import SparseSaving, computed_csr
from tilerank.pipelines.engine.stage import Target
from tilerank.pipelines.operands import Lazy
from tilerank.pipelines.product.operation import Product
from tilerank.storage.commit.destination import Destination
from tilerank.storage.core.arrays import unmasked
from tilerank.storage.formats.opening import open_path
from tilerank.storage.formats.reading import Reading
from tilerank.storage.formats.shards import is_location
from tilerank.storage.fs.paths import Location
from tilerank.units import format_shape, format_size


class Matrix(Algebra["Matrix"]):
    """A matrix or vector that is read or computed only when a result is asked for.

    Get one from `tilerank.open` or `tilerank.random`, or from others by `@`, indexing, and NumPy's
    operators and ufuncs. The methods that run work take the options `memory`, `device`,
    `gpu_memory`, `tf32`, `algorithm`, `progress`, `scratch` and `storage_options`.
    """

    def __init__(self, expression: Expression, ndim: int, report: Report | None = None) -> None:
        super().__init__(expression, ndim)
        self.report = report
        """What the job did, on a matrix that `save` or `convert` returned."""

    @staticmethod
    def of(lazy: Lazy) -> Matrix:
        return Matrix(lazy._expression, lazy.ndim)

    @property
    def size(self) -> int:
        return self._expression.size

    @property
    def nbytes(self) -> int:
        """The size that it would have in memory."""
        return self.size * self.dtype.itemsize

    @property
    def row_labels(self) -> list[str] | None:
        """The names that its file gives the rows, or a vector's entries."""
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
        base = self._expression.base
        is_new = isinstance(base, Operation) and not isinstance(base, Product)
        if self.ndim and self.dtype.kind == "b" and is_new:
            raise ArgumentError(
                "A lazy boolean matrix has no truth value. Call .all().compute() or "
                ".any().compute(), and combine masks with &, | and ~."
            )
        if not self.ndim:
            raise ArgumentError(
                "A lazy scalar has no truth value yet. Call .compute(), as in .all().compute()."
            )
        return True

    def __float__(self) -> float:
        return float(self._scalar())

    def __int__(self) -> int:
        return int(self._scalar())

    def __complex__(self) -> complex:
        return complex(self._scalar())

    def _scalar(self) -> Any:
        if self.ndim:
            raise DTypeError(f"A matrix of shape {self.shape} is no number. Reduce or index it.")
        return self._values().item()

    def _compared(self, ufunc: np.ufunc, a: Any, b: Any) -> Any:
        truth = (a is b) == (ufunc is np.equal)
        if is_location(a) or is_location(b):
            return NotImplemented
        try:
            return _Comparison(elementwise(ufunc, a, b), truth)
        except ShapeError as error:  # `A in [B, A]` must work whatever shape B has.
            return _Mismatch(error, truth)
        except (DTypeError, DoesNotFitError):
            return NotImplemented

    def plan(
        self, dest: Location | None = None, *, sparse: bool = False, **options: Unpack[RunOptions]
    ) -> Plan:
        """What `save(dest)` would do. Without `dest`, for a Zarr store. Reads no data."""
        place = None if dest is None else Destination.at(dest, options.get("storage_options"))
        return self._job(place, options, sparse=sparse).plan

    def compute(self, **options: Unpack[RunOptions]) -> Array:
        """The values as an ndarray, which is itself outside the memory limit."""
        values = computed(self._expression, Options.parse(**options))
        return cast(Array, values.reshape(self.shape)[()])

    def save(
        self,
        dest: Location,
        *,
        overwrite: bool = False,
        sparse: bool = False,
        **options: Unpack[RunOptions],
    ) -> Matrix:
        """Store the values, whole or not at all, and return the stored matrix with its `.report`.

        The suffix of `dest` chooses .npy, .parquet or text (.txt, .csv, .tsv, .dat); any other
        means Zarr. With `sparse`, that is a group with the vectors of CSR, which AnnData reads.
        If the job is interrupted, the same call resumes it.
        """
        destination = Destination.at(dest, options.get("storage_options"))
        return self._save(destination, overwrite, options, sparse=sparse)

    def to_scipy(self, **options: Unpack[RunOptions]) -> Any:
        """The entries as a `scipy.sparse.csr_array`, which is itself outside the memory limit."""
        rows = self._expression if self.ndim == 2 else self._expression.T
        found = computed_csr(rows, Options.parse(**options))
        if self.ndim == 1:
            return type(found)((found.data, found.indices, found.indptr), self.shape)
        return found

    def to_pandas(self, **options: Unpack[RunOptions]) -> Any:
        """The values and labels as a DataFrame, or a vector's as a Series."""
        pandas, values = _library("pandas"), np.atleast_1d(self.compute(**options))
        if self.ndim < 2:
            return pandas.Series(values, self.row_labels, copy=False)
        return pandas.DataFrame(values, self.row_labels, self.column_labels, copy=False)

    def to_xarray(self, **options: Unpack[RunOptions]) -> Any:
        """A lazy DataArray over `to_dask()`, with the labels along "row" and "column"."""
        named = {"row": self.row_labels, "column": self.column_labels}
        coordinates = {axis: found for axis, found in named.items() if found is not None}
        xarray, axes = _library("xarray"), list(named)[: self.ndim]
        return xarray.DataArray(self.to_dask(**options), coordinates, axes).rename(None)

    def to_dask(self, **options: Unpack[RunOptions]) -> Any:
        """A lazy `dask.array.Array` with one block for each tile.

        `memory` sizes the tiles. What becomes of finished blocks is up to the caller.
        """
        from tilerank.pipelines.engine.graph import as_dask_array

        array = as_dask_array(self._expression, Options.parse(**options))
        return array if self.ndim == 2 else array[:, 0] if self.ndim else array[0, 0]

    def as_linear_operator(self, **options: Unpack[RunOptions]) -> Any:
        """A `scipy.sparse.linalg.LinearOperator` whose products run with these options."""
        from scipy.sparse.linalg import LinearOperator

        quiet: RunOptions = {"progress": False, **options}
        dtype, transpose = np.result_type(self.dtype, np.float32), self.T
        Options.parse(**quiet)

        def widened(x: Array) -> Array:
            return np.asarray(unmasked(x, "the array"), np.result_type(x, dtype))

        def forward(x: Array) -> Array:
            return self._apply(widened(x), **quiet)

        def adjoint(x: Array) -> Array:
            return transpose._apply(widened(x).conj(), **quiet).conj()

        return LinearOperator(self.shape, forward, adjoint, forward, dtype, adjoint)

    def _apply(self, x: Any, **options: Unpack[RunOptions]) -> Array:
        return self.__matmul__(x).compute(**options)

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
        sparse: bool = False,
        **changes: Any,
    ) -> Saving:
        """The `changes` override the fields of `Target`."""
        target = Target(
            self.dtype, destination.format if destination else "zarr", max(1, self.ndim)
        )
        parsed = Options.parse(**options)
        if sparse and (target.kind != "zarr" or self.ndim != 2 or changes.get("chunks")):
            raise ArgumentError(
                "sparse=True (--sparse) stores a matrix as a Zarr group, in chunks of its own. "
                "Use a suffix such as .zarr, omit chunks=, and make a vector a column: v[:, None]."
            )
        job = (SparseSaving if sparse else Saving)(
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
        elif destination.format == "parquet" and job.labels(0) is None:
            reading = Reading(index=False)
        stored = open_path(destination.path, reading)
        return Matrix(stored.window, min(stored.ndim, max(1, self.ndim)), report)


def _library(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        raise MissingPackageError(f"This needs {name}. Install it: pip install {name}") from None


def _by_identity(truth: bool) -> bool:
    warn(
        "The truth value of == or != between matrices says only whether they are the same object. "
        "To compare their values, call .all().compute() on the result.",
        stacklevel=3,
    )
    return truth


class _Comparison(Matrix):
    """The result of `==` or `!=`, whose truth value is that of identity."""

    def __init__(self, values: Lazy, truth: bool) -> None:
        super().__init__(values._expression, values.ndim)
        self._truth = truth

    def __bool__(self) -> bool:
        return _by_identity(self._truth)


class _Mismatch(_Comparison):
    """The same for shapes that do not broadcast: any other use of it raises."""

    def __init__(self, error: ShapeError, truth: bool) -> None:
        self._error, self._truth = error, truth

    def __getattr__(self, name: str) -> Any:
        raise self._error if name in ("_expression", "_ndim") else AttributeError(name)
