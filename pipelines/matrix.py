"""The lazy `Matrix`."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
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
from tilerank.pipelines.describing import described, preview
from tilerank.pipelines.engine.expression import Expression
from tilerank.pipelines.engine.operation import Operation, labels
from tilerank.pipelines.engine.options import Options, RunOptions, SaveOptions
from tilerank.pipelines.engine.plan import Plan
from tilerank.pipelines.engine.report import Report
from tilerank.pipelines.engine.results import Saving, computed
from tilerank.pipelines.engine.signatures import runs, saves
from tilerank.pipelines.engine.sparse_results import SparseSaving, computed_csr
from tilerank.pipelines.engine.stage import Target
from tilerank.pipelines.operands import Lazy
from tilerank.pipelines.product.operation import Product
from tilerank.storage.commit.destination import Destination, Format
from tilerank.storage.core.arrays import array_window, unmasked
from tilerank.storage.core.view import labelled
from tilerank.storage.formats.opening import open_path
from tilerank.storage.formats.reading import Reading
from tilerank.storage.formats.shards import is_location
from tilerank.storage.fs.paths import Location
from tilerank.units import format_shape, format_size, format_table, whole_number


class Matrix(Algebra["Matrix"]):
    """A matrix or vector that is read or computed only when a result is asked for.

    Get one from `tilerank.open` or `tilerank.random`, or from others by `@`, indexing, and NumPy's
    operators and ufuncs. All of those are lazy. `compute` and `save` do the work.

    Examples
    --------
    >>> A = tr.open([[1.0, 2.0], [3.0, 4.0]])
    >>> (np.sqrt(A @ A.T)[0] > 3).compute(memory="256MiB")
    array([False,  True])
    """

    _formats: tuple[Format, ...] = ("zarr", "npy", "text", "parquet")

    def __init__(self, expression: Expression, ndim: int, report: Report | None = None) -> None:
        super().__init__(expression, ndim)
        self.report = report
        """What the job did, on a matrix that `save` or `convert` returned."""

    @staticmethod
    def _of(lazy: Lazy) -> Matrix:
        return Matrix(lazy._expression, lazy.ndim)

    @staticmethod
    def _in_memory(values: Array, *names: list[str] | None) -> Matrix:
        """An array with these labels of its rows and columns."""
        rows, cols = (partial(iter, each) if each else None for each in names)
        return Matrix(labelled(array_window(values, "memory"), rows, cols), values.ndim)

    @property
    def size(self) -> int:
        """The number of entries."""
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
        """The names that its file gives the columns."""
        return self._labels(1)

    def _labels(self, axis: int) -> list[str] | None:
        found = labels(self._expression, axis) if axis < self.ndim else None
        return None if found is None else list(found)

    @property
    def T(self) -> Matrix:
        """The lazy transpose."""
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

    @saves
    def plan(
        self, dest: Location | None = None, *, sparse: bool = False, **options: Unpack[SaveOptions]
    ) -> Plan:
        """Work out what `save` would do, without reading any values.

        Parameters
        ----------
        dest
            The output, whose format matters to the plan. By default it is a Zarr store.
        sparse
            As for `save`.
        **options
            `chunks`, `codec`, `memory` and the other options of `Matrix.save`.

        Returns
        -------
        Plan
            Print it for the stages, the tiles and the memory.

        Examples
        --------
        >>> A = tr.random((100_000, 100_000))
        >>> (A @ A).plan(memory="1GiB").peak_memory <= 2**30
        True
        """
        storage = options.get("storage_options")
        place = None if dest is None else Destination.at(dest, storage, self._formats)
        return self._job(place, options, sparse=sparse).plan

    @runs
    def compute(self, **options: Unpack[RunOptions]) -> Array:
        """Compute the values, and bring them into memory.

        Parameters
        ----------
        **options
            `memory`, `device`, `gpu_memory`, `tf32`, `algorithm`, `progress`, `scratch` and
            `storage_options`.

        Returns
        -------
        ndarray
            It is itself outside the memory limit. Use `save` for a result that is too large.

        Raises
        ------
        MemoryLimitError
            Before any work, with the smallest limit that would do.

        Examples
        --------
        >>> (tr.open([[1, 2], [3, 4]]) @ [1, 1]).compute(memory="256MiB")
        array([3, 7])
        """
        values = computed(self._expression, Options.parse(**options))
        return cast(Array, values.reshape(self.shape)[()])

    @saves
    def save(
        self,
        dest: Location,
        *,
        overwrite: bool = False,
        sparse: bool = False,
        **options: Unpack[SaveOptions],
    ) -> Matrix:
        """Compute the values, and store them whole or not at all.

        If the job is interrupted, the same call resumes it.

        Parameters
        ----------
        dest
            A path or URL. The suffix chooses .npy, .parquet or text (.txt, .csv, .tsv, .dat), and
            any other means Zarr.
        overwrite
            Whether to replace an existing result. It stays in place until the new one is complete.
        sparse
            Whether to store only the nonzeros, as a Zarr group in CSR form that AnnData reads.
        **options
            `chunks` and `codec` for a Zarr result, and `memory` and the other options of `compute`.

        Returns
        -------
        Matrix
            The stored matrix, with the job's `report`.

        Raises
        ------
        OutputExistsError, MemoryLimitError, DiskSpaceError
            Before any work.

        Examples
        --------
        >>> A = tr.random((300, 200))
        >>> (A @ A.T).save("C.zarr", memory="256MiB", codec="zstd").shape
        (300, 300)
        """
        destination = Destination.at(dest, options.get("storage_options"))
        return self._save(self._job(destination, options, sparse=sparse), overwrite)

    @runs
    def head(self, n: int = 5, **options: Unpack[RunOptions]) -> Matrix:
        """Read or compute the first rows, to look at them.

        Parameters
        ----------
        n
            How many rows.
        **options
            `memory` and the other options of `compute`.

        Returns
        -------
        Matrix
            Those rows in memory, with their labels. It shows its values when it is displayed.

        Examples
        --------
        >>> (tr.open([[1, 2], [3, 4], [5, 6]]) * 10).head(2)
        <tilerank.Matrix 2 × 2 int64, 32 B, from memory>
            0   1
        0  10  20
        1  30  40
        """
        top = self[: whole_number(n, "n", 0)] if self.ndim else self
        values = np.atleast_1d(top.compute(**options))
        return Matrix._in_memory(values, top.row_labels, top.column_labels)

    @runs
    def to_scipy(self, **options: Unpack[RunOptions]) -> Any:
        """Compute the nonzeros, and bring them into memory.

        Parameters
        ----------
        **options
            `memory` and the other options of `compute`.

        Returns
        -------
        scipy.sparse.csr_array
            It is itself outside the memory limit.

        Examples
        --------
        >>> tr.open(np.eye(3)).to_scipy().nnz
        3
        """
        rows = self._expression if self.ndim == 2 else self._expression.T
        found = computed_csr(rows, Options.parse(**options))
        if self.ndim == 1:
            return type(found)((found.data, found.indices, found.indptr), self.shape)
        return found

    @runs
    def to_pandas(self, **options: Unpack[RunOptions]) -> Any:
        """Compute the values, and give them to pandas with their labels.

        Parameters
        ----------
        **options
            `memory` and the other options of `compute`.

        Returns
        -------
        DataFrame or Series
            It is itself outside the memory limit.

        Examples
        --------
        >>> tr.open([[1, 2], [3, 4]]).to_pandas()
           0  1
        0  1  2
        1  3  4
        """
        pandas, values = _library("pandas"), np.atleast_1d(self.compute(**options))
        if self.ndim < 2:
            return pandas.Series(values, self.row_labels, copy=False)
        return pandas.DataFrame(values, self.row_labels, self.column_labels, copy=False)

    @runs
    def to_xarray(self, **options: Unpack[RunOptions]) -> Any:
        """Give the matrix to xarray, still lazy.

        Parameters
        ----------
        **options
            `memory` and the other options of `compute`.

        Returns
        -------
        DataArray
            It lies over `to_dask()`, and has the labels along "row" and "column".

        Examples
        --------
        >>> tr.random((3, 2)).to_xarray().dims
        ('row', 'column')
        """
        named = {"row": self.row_labels, "column": self.column_labels}
        coordinates = {axis: found for axis, found in named.items() if found is not None}
        xarray, axes = _library("xarray"), list(named)[: self.ndim]
        return xarray.DataArray(self.to_dask(**options), coordinates, axes).rename(None)

    @runs
    def to_dask(self, **options: Unpack[RunOptions]) -> Any:
        """Give the matrix to Dask, still lazy.

        Parameters
        ----------
        **options
            `memory` and the other options of `compute`.

        Returns
        -------
        dask.array.Array
            It has one block for each tile. `memory` sizes the tiles, but does not bound how many
            finished blocks Dask keeps.

        Examples
        --------
        >>> int(tr.open([[1, 2], [3, 4]]).to_dask().sum().compute())
        10
        """
        from tilerank.pipelines.engine.graph import as_dask_array

        array = as_dask_array(self._expression, Options.parse(**options))
        return array if self.ndim == 2 else array[:, 0] if self.ndim else array[0, 0]

    @runs
    def as_linear_operator(self, **options: Unpack[RunOptions]) -> Any:
        """Give the matrix to SciPy's iterative solvers.

        Parameters
        ----------
        **options
            `memory` and the other options of `compute`.

        Returns
        -------
        scipy.sparse.linalg.LinearOperator
            Each of its products is a job with these options.

        Examples
        --------
        >>> from scipy.sparse.linalg import cg
        >>> cg(tr.open(np.diag([2.0, 4.0])).as_linear_operator(), [2.0, 8.0])[0]
        array([1., 2.])
        """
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
        line = f"<tilerank.Matrix {format_shape(self.shape)} {self.dtype}, {size}, {self._origin}>"
        return "\n".join([line, *format_table(preview(self._expression, self.ndim), str.rjust)])

    def _repr_html_(self) -> str:
        return described(self._expression, self.ndim, self._origin, self.report)

    @property
    def _origin(self) -> str:
        base = self._expression.base
        return base.name if isinstance(base, Operation) else f"from {base.name}"

    def _delivered(self, dest: Location | None, overwrite: bool, options: SaveOptions) -> Any:
        """The values, or with `dest` the stored matrix."""
        if dest is not None:
            return self.save(dest, overwrite=overwrite, **options)
        return computed(self._expression, Options.for_saving(False, **options)).reshape(self.shape)

    def _job(
        self,
        destination: Destination | None,
        options: SaveOptions,
        keeps_labels: bool = True,
        sparse: bool = False,
        **changes: Any,
    ) -> Saving:
        """The `changes` override the fields of `Target`."""
        target = Target(
            self.dtype, destination.format if destination else "zarr", max(1, self.ndim)
        )
        parsed = Options.for_saving(True, **options)
        if sparse and (target.kind != "zarr" or self.ndim != 2 or parsed.chunking.sides):
            raise ArgumentError(
                "sparse=True (--sparse) stores a matrix as a Zarr group, in chunks of its own. "
                "Use a suffix such as .zarr, omit chunks=, and make a vector a column: v[:, None]."
            )
        target = parsed.chunking.applied(replace(target, **changes), self._expression.shape)
        kind = SparseSaving if sparse else Saving
        job = kind(self._expression, target, parsed, destination, keeps_labels)
        if destination:
            job.check(destination)
        return job

    def _save(self, job: Saving, overwrite: bool) -> Matrix:
        destination = job.destination
        assert destination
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
