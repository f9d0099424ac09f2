"""Stored Cholesky factors, dense and block low-rank."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, Unpack

import numpy as np

from tilerank.buffers import Array
from tilerank.caching import cached_property
from tilerank.cards.pages import factors_card
from tilerank.errors import ArgumentError, ShapeError, TilerankError
from tilerank.pipelines.engine.expression import Expression, fingerprint, paths
from tilerank.pipelines.engine.operation import Operation
from tilerank.pipelines.engine.options import Options, RunOptions, SaveOptions
from tilerank.pipelines.engine.planner import Planner
from tilerank.pipelines.engine.results import allocated
from tilerank.pipelines.engine.signatures import runs, saves
from tilerank.pipelines.kernels.functions import Kernel
from tilerank.pipelines.kernels.source import KernelSource
from tilerank.pipelines.linalg.checks import matrix_operand, real_number, right_hand_side
from tilerank.pipelines.linalg.refinement import Refinement, SolveReport, System
from tilerank.pipelines.linalg.substitution import Substitution
from tilerank.pipelines.matrix import Matrix
from tilerank.storage.commit.destination import Destination
from tilerank.storage.core.grid import as_slice
from tilerank.storage.core.spooled import SpooledRows
from tilerank.storage.core.view import View, Window, load
from tilerank.storage.fs.failures import storage_errors
from tilerank.storage.fs.paths import Location
from tilerank.storage.stores.bllr.source import FactorSource
from tilerank.units import format_shape, format_size, whole_number


class Cholesky(Matrix):
    """A factor L with K = L Lᴴ. Get one from `linalg.cholesky` or `open`.

    SciPy's iterative solvers take it as their preconditioner, as in `cg(A, y, M=L)`.
    """

    solve_report: SolveReport | None = None
    """The steps and the residual of the last solve that was refined."""
    _matrix: Matrix | None = None
    _rtol = np.inf

    @saves
    def solve(
        self,
        y: Any,
        *,
        rtol: float | None = None,
        matrix: Any = None,
        dest: Location | None = None,
        overwrite: bool = False,
        **options: Unpack[SaveOptions],
    ) -> Any:
        """Find the x with K x = y.

        Parameters
        ----------
        y
            Anything that `open` takes: a vector, or a matrix with a column for each system.
        rtol
            Each column is refined, in double precision, until ‖K x − y‖ ≤ rtol ‖y‖ on K itself.
            With infinity the factor alone is used. That is the default for a dense factor, and
            for a block low-rank one it is 1e-8.
        matrix
            K as it was given to `cholesky`, if a factor that was opened cannot find it.
        dest, overwrite
            As for `Matrix.save`.
        **options
            `chunks`, `codec`, `memory` and the other options of `Matrix.save`.

        Returns
        -------
        x
            An ndarray, or with `dest` the stored matrix.

        Raises
        ------
        ConvergenceError
            With the residual that rounding allows, if that is more than `rtol`.

        Examples
        --------
        >>> L = tr.linalg.cholesky([[4.0, 2.0], [2.0, 10.0]], "K.chol")
        >>> L.solve([6.0, 12.0])
        array([1., 1.])
        """
        parsed = Options.for_saving(dest is not None, **options)
        right = right_hand_side(y, len(self), parsed)
        direct = Substitution(self._expression, right._expression)
        if (rtol := self._rtol if rtol is None else rtol) == np.inf:
            return Matrix(View.of(direct), right.ndim)._delivered(dest, overwrite, options)
        rtol, dtype = real_number(rtol, "rtol", 1e-16, np.inf), np.result_type(direct.dtype, float)
        system = self._system(matrix, parsed)
        job = Refinement(system, right, rtol, np.result_type(dtype, system.matrix.dtype), parsed)
        if dest is not None:
            return self._saved(job, direct, right.ndim, dest, overwrite, options)
        values = allocated(Matrix(right._expression, 2).astype(job.dtype)._expression)
        self.solve_report = job.solve(lambda span, x: np.copyto(values[:, span], x))
        return values.reshape(right.shape)

    def matvec(self, y: Array) -> Array:
        """Solve with the factor alone. SciPy calls this when it is given L as a preconditioner.

        Parameters
        ----------
        y
            A vector.

        Returns
        -------
        ndarray
            (L Lᴴ)⁻¹ y.

        Examples
        --------
        >>> L = tr.linalg.cholesky([[4.0, 2.0], [2.0, 10.0]], "K.chol")
        >>> L.matvec(np.array([6.0, 12.0]))
        array([1., 1.])
        """
        x: Array = self.solve(y, rtol=np.inf, progress=False)
        return x

    rmatvec = matvec

    @cached_property
    def logdet(self) -> float:
        """The natural logarithm of K's determinant."""
        return 2 * float(np.log(self.diagonal()._values().real, dtype=float).sum())

    @runs
    def sample(
        self, n: int = 1, *, seed: int | None = None, **options: Unpack[RunOptions]
    ) -> Array:
        """Draw from the normal distribution with mean 0 and covariance K.

        Parameters
        ----------
        n
            How many draws.
        seed
            A whole number, for draws that can be repeated.
        **options
            `memory` and the other options of `Matrix.compute`.

        Returns
        -------
        ndarray
            It has a column for each draw.

        Examples
        --------
        >>> L = tr.linalg.cholesky([[4.0, 2.0], [2.0, 10.0]], "K.chol")
        >>> L.sample(3, seed=0).shape
        (2, 3)
        """
        rng = np.random.default_rng(None if seed is None else whole_number(seed, "seed", 0))
        parts = 2 if self.dtype.kind == "c" else 1
        shape = whole_number(n, "n", 0), len(self) * parts
        white = rng.standard_normal(shape, np.finfo(self.dtype).dtype).view(self.dtype)
        white /= parts**0.5
        return (self @ white.T).compute(**options)

    def __repr__(self) -> str:
        return f"<tilerank Cholesky factor {format_shape(self.shape)} {self.dtype}, {self._origin}>"

    def _system(self, given: Any, options: Options) -> System:
        matrix = self._matrix if given is None else matrix_operand(given, options)
        if matrix is None:
            raise ArgumentError(
                "Refining a solution takes K as it was given to cholesky, which this factor cannot "
                "find. Pass it as matrix= (--matrix), or pass rtol=inf (--rtol inf) to solve with "
                "the factor alone."
            )
        if matrix.shape != self.shape:
            raise ShapeError(
                f"The matrix has shape {matrix.shape}, and the factor {self.shape}. Give the "
                "matrix that was factored."
            )
        return System(matrix, np.zeros(len(self)), self, 0, np.arange(len(self)), 0)

    def _saved(
        self,
        job: Refinement,
        direct: Substitution,
        ndim: int,
        dest: Location,
        overwrite: bool,
        options: SaveOptions,
    ) -> Matrix:
        destination = Destination.at(dest, options.get("storage_options"))
        destination.check_apart_from(paths(*job.inputs), job.options.scratch)
        destination.check_replaceable(overwrite)
        Matrix(View.of(direct), ndim)._job(destination, options)  # It checks the options.
        places = job.options.scratch, *destination.path.parents
        folder = next((p for p in places if isinstance(p, Path) and p.is_dir()), None)
        with (
            storage_errors(f"write a scratch file for {destination.path}"),
            TemporaryFile(dir=folder) as file,
        ):
            columns = SpooledRows(file, direct.shape[::-1], job.dtype)
            self.solve_report = report = job.solve(lambda _, x: columns.append(x.T))
            whole = _Named(View.of(columns).T, direct)
            saved = Matrix(View.of(whole), ndim).save(dest, overwrite=overwrite, **options)
        saved.report = replace(report, path=saved.report.path if saved.report else "")
        return saved


class _Named(Operation):
    """A matrix with the labels that another operation has."""

    def __init__(self, values: Expression, like: Operation) -> None:
        super().__init__(values.shape, values.dtype, (values,))
        self.name, self.named = like.name, like.named

    def read(self, view: Expression, planner: Planner) -> Window:
        return planner.read(self.children[0][as_slice(view.rows), as_slice(view.cols)])


class BlockCholesky(Cholesky):
    """A block low-rank factor. It is triangular in the order of its blocks, and is presented with
    rows and columns in K's own order."""

    _rtol = 1e-8

    def __init__(self, window: Window) -> None:
        super().__init__(window, 2)
        assert isinstance(window.base, FactorSource)
        self._window, self._store = window, window.base.store
        self._facts = dict(self._store.header.cholesky or {})
        self.logdet = self._facts["logdet"]

    @property
    def error(self) -> float:
        """‖K − L Lᴴ‖ / ‖K‖ in the Frobenius norm."""
        return self._store.header.error

    @property
    def logdet_error(self) -> float:
        """An estimate of how far `logdet` may lie from that of K itself."""
        ratio: float = self.error * (self._facts["norm"] / self._facts["least_eigenvalue"])
        return ratio / 10 + ratio * ratio / 2

    @property
    def nbytes(self) -> int:
        """The size of the stored blocks."""
        return self._store.nbytes

    @property
    def ranks(self) -> Array:
        """The rank of each block: 0 if it is zero, and its shorter side if it is dense."""
        return self._store.ranks.T

    def __repr__(self) -> str:
        return (
            f"<tilerank block low-rank Cholesky factor {format_shape(self.shape)} {self.dtype}, "
            f"{format_size(self.nbytes)}, error {self.error:.3g}, {self._origin}>"
        )

    def _repr_html_(self) -> str:
        return factors_card(self._window, self.report)

    def _system(self, given: Any, options: Options) -> System:
        if given is None and self._matrix is None:
            self._matrix = self._found(options)
        system, store = super()._system(given, options), self._store
        if "nugget" in store.members:
            system = replace(system, nugget=load(View.of(store.members["nugget"]))[:, 0])
        if store.orders[0] is not None:
            system = replace(system, order=store.orders[0], side=store.grid.block[0])
        return replace(system, norm=self._facts["norm"]) if given is None else system

    def _found(self, options: Options) -> Matrix | None:
        """Rebuild K from the stored points, or open its path if that still holds the same
        matrix."""
        if "kernel" in self._facts:
            unit, variance, nu, dtype = self._facts["kernel"]
            values = load(View.of(self._store.members["points"]))
            kernel = Kernel(unit, variance, float(nu))
            source = KernelSource(values[:, :-1].copy(), kernel, values[:, -1], np.dtype(dtype))
            return Matrix(View.of(source), 2)
        with suppress(KeyError, TilerankError):
            matrix = matrix_operand(Path(self._facts["path"]), options)
            if fingerprint(matrix._expression, {}) == self._facts["fingerprint"]:
                return matrix
        return None
