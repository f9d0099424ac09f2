"""Is C the product of A and B? Freivalds' test: compare C X with A (B X) for a random, narrow X.

It takes four passes over the data in double precision, each an ordinary lazy product, so the
memory limit holds. Row i of the difference has about the size of the error in row i of C, and is
held against what rounding can explain:

    γ ‖|Aᵢ| |B X|‖ + u ‖Cᵢ X‖,    γ = (2√k + k / 256 + 4) ε / 2

with ε the machine epsilon of the accumulator, and u that of the stored dtype.
"""

import secrets
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import sqrt

import numpy as np

from tilerank.buffers import Array, DType
from tilerank.errors import DoesNotFitError, WrongProductError
from tilerank.pipelines.engine.options import Options, RunOptions
from tilerank.pipelines.matrix import Matrix
from tilerank.pipelines.opening import matmul
from tilerank.pipelines.product.arithmetic import carried_dtype
from tilerank.pipelines.product.mapped import mapped
from tilerank.pipelines.product.operation import Product
from tilerank.pipelines.random import random
from tilerank.storage.core.grid import as_slice, cut
from tilerank.storage.core.source import Source
from tilerank.storage.fs.paths import Place
from tilerank.storage.fs.temporary import temporary_folder

_PROBES = 8
_ROWS_AT_ONCE = 2**14
_WINDOW = 256
_SAMPLED_WINDOWS = 16
_MARGIN = 2
_DEVIATIONS = 2.4
"""With the margin, six standard deviations of a probe, as a multiple of its row's norm."""


def check_product(c: Matrix, a: Matrix, b: Matrix, options: RunOptions) -> float:
    """The largest error found, as a share of the bound. Raises if that passes 1."""
    expected = matmul(a, b).shape or (1,)
    a = Matrix(a._expression if a.ndim == 2 else a._expression.T, 2)
    b, (rows, cols) = Matrix(b._expression, 2), (a.shape[0], b._expression.shape[1])
    if c.shape not in (expected, (*expected, 1)):
        raise WrongProductError(
            f"The stored matrix has shape {c.shape}, but the product has {expected}. "
            "Check the operands, their order and their transposition."
        )
    c = Matrix(c._expression if c._expression.shape == (rows, cols) else c._expression.T, 2)
    if not c.nbytes:
        return 0.0
    quiet: RunOptions = {**options, "progress": None if options.get("progress") else False}
    with temporary_folder(Options.parse(**options).scratch) as folder:
        bounds = _Bounds.of(a, b, _made_as(c, np.result_type(a.dtype, b.dtype), quiet))
        a, b = _readable(a, folder / "a", quiet), _readable(b, folder / "b", quiet)
        test, spans = _Test(c, a, b, bounds, quiet), cut(range(rows), _ROWS_AT_ONCE)
        if bounds.stored.kind == "b":  # A logical product is not linear.
            return test.recompute(range(rows))
        x = _apply(_signs, random((cols, _PROBES), "float64", _seed()), test.work)
        bx = matmul(b, x, test.work).save(folder / "bx", **quiet)
        worst = max(test.probe(span, x, bx) for span in spans)
        if all(matrix.dtype.kind in "biu" for matrix in (a, b, c)):
            test.probe_exactly(spans, folder / "residues")
        return worst


def _made_as(c: Matrix, promoted: DType, options: RunOptions) -> DType:
    """The dtype that a result was rounded to. Text does not record it, but its values show it."""
    if not getattr(c._expression.base, "read_once", False):
        return c.dtype
    corner = c[:_WINDOW, :_WINDOW].compute(**options)
    narrower = {"f": ["f2", "f4"], "c": ["c8"]}.get(c.dtype.kind, [])
    with np.errstate(all="ignore"):
        for dtype in map(np.dtype, ["?"] if promoted.kind == "b" else narrower):
            if np.array_equal(corner.astype(dtype), corner, equal_nan=True):
                return dtype
    return c.dtype


def _readable(matrix: Matrix, place: Place, options: RunOptions) -> Matrix:
    """The operand as a plain source, no more rounded than it was inside the product."""
    view, base = matrix._expression, matrix._expression.base
    if isinstance(base, Source) and not base.read_once:
        return matrix
    if isinstance(base, Product) and not base.rounded and base.dtype.kind != "b":
        carried = carried_dtype([base.left.dtype, base.right.dtype], base.dtype)
        view = view.over(Product(base.left, base.right, carried, False))
    return Matrix(view, 2).save(place, **options)


@dataclass(frozen=True)
class _Bounds:
    stored: DType
    gamma: float = 0.0
    unit: float = 0.0
    underflow: float = 0.0

    @staticmethod
    def of(a: Matrix, b: Matrix, stored: DType) -> "_Bounds":
        inner, rounded = a.shape[1], stored.kind in "fc"
        sums = np.finfo(carried_dtype([a.dtype, b.dtype], stored) if rounded else np.float64)
        gamma = (2 * sqrt(inner) + inner / 256 + 4) * float(sums.eps) / 2
        gamma += sqrt(b.shape[1]) * float(np.finfo(np.float64).eps)  # The probe's own rounding.
        if not rounded:
            return _Bounds(stored, gamma)
        result = np.finfo(stored)
        underflow = float(result.smallest_subnormal) + inner * float(sums.smallest_subnormal)
        return _Bounds(stored, gamma, float(result.eps) / 2, underflow)


def _seed() -> int:
    return secrets.randbits(64)


def _signs(values: Array) -> Array:
    """Symmetric about zero and never near it, so that no column escapes the probe."""
    signed: Array = np.where(values.real < 0.5, values.real - 1.25, values.real + 0.25)
    return signed


def _squared(values: Array) -> Array:
    return np.square(np.abs(values))


def _apply(function: Callable[[Array], Array], matrix: Matrix, dtype: DType) -> Matrix:
    base = matrix._expression.base
    assert isinstance(base, Source)
    return Matrix(mapped(matrix._expression.over(base), function, dtype, dtype), 2)


def _modulo(matrix: Matrix, prime: int) -> Matrix:
    wide = np.dtype("u8" if matrix.dtype.kind == "u" else "i8")
    return _apply(partial(_remainder, prime), matrix, wide)


def _remainder(prime: int, values: Array) -> Array:
    return values % prime


@dataclass(frozen=True)
class _Test:
    c: Matrix
    a: Matrix
    b: Matrix
    bounds: _Bounds
    options: RunOptions

    @property
    def work(self) -> DType:
        return np.result_type(self.a.dtype, self.b.dtype, self.c.dtype, np.float64)

    def probe_exactly(self, spans: list[range], place: Place) -> None:
        """The same test modulo a random prime, where the least error in an integer shows."""
        primes = [n for n in range(4099, 8192, 2) if all(n % d for d in range(3, 91, 2))]
        prime, x = secrets.choice(primes), random((self.c.shape[1], _PROBES), "i8", _seed())
        bx = matmul(_modulo(self.b, prime), x, "i8").save(place, **self.options)
        for rows in spans:
            found = matmul(_modulo(self.c[as_slice(rows)], prime), x, "i8")
            wanted = matmul(_modulo(self.a[as_slice(rows)], prime), _modulo(bx, prime), "i8")
            residues = (found.compute(**self.options) - wanted.compute(**self.options)) % prime
            self._judge(np.where(residues.any(axis=1), np.inf, 0), rows)

    def probe(self, rows: range, x: Matrix, bx: Matrix) -> float:
        a = self.a[as_slice(rows)]
        found = self._product(self.c[as_slice(rows)], x)
        wanted = self._product(a, bx)
        scale = self._product(_apply(np.abs, a, self.work), _apply(np.abs, bx, self.work))

        def shares(sizes: Array) -> Array:
            with np.errstate(all="ignore"):
                bound = self.bounds.gamma * _size(scale) + self.bounds.unit * sizes
                bound += self.bounds.underflow * sqrt(self.c.shape[1])
                return _share(_size(found - wanted), _MARGIN * bound)

        errors = shares(_size(found))
        if self.bounds.unit and (errors > 1).any():
            # In a few rows of every 100,000 all the probes come out small, and so does the bound.
            errors = shares(np.maximum(_size(found), _DEVIATIONS * self._norms(rows)))
        # NaN or infinity in an operand spreads over the probe and hides everything else.
        blind = ~np.isfinite(wanted).all(axis=1)
        errors[blind] = 0
        worst = self._judge(errors, rows)
        return max(worst, self.recompute([rows[i] for i in np.flatnonzero(blind)]))

    def _norms(self, rows: range) -> Array:
        """Of these rows of C, or 0 where that is not finite."""
        squares = _apply(_squared, self.c[as_slice(rows)], self.work)
        ones = _apply(np.ones_like, random((self.c.shape[1], 1), "float64"), self.work)
        try:
            sums = self._product(squares, ones)[:, 0].real
        except DoesNotFitError:
            return np.zeros(len(rows))
        return np.sqrt(np.where(np.isfinite(sums), sums, 0))

    def recompute(self, rows: range | list[int]) -> float:
        """Compare windows around some of these rows entry by entry."""
        height, width = self.c.shape
        bands = sorted({row // _WINDOW for row in rows})
        across, worst = cut(range(width), _WINDOW), 0.0
        total = len(bands) * len(across)
        for pick in np.random.default_rng().choice(total, min(total, _SAMPLED_WINDOWS), False):
            band, column = divmod(int(pick), len(across))
            span = range(height)[bands[band] * _WINDOW :][:_WINDOW]
            down, cols = as_slice(span), as_slice(across[column])
            a, b, found = self.a[down], self.b[:, cols], self.c[down, cols].compute(**self.options)
            wanted = self._product(a, b)
            if self.bounds.stored.kind == "b":
                errors = np.where(found == (wanted != 0), 0, np.inf)
            else:
                scale = self._product(_apply(np.abs, a, self.work), _apply(np.abs, b, self.work))
                with np.errstate(all="ignore"):
                    bound = (
                        self.bounds.gamma * scale.real
                        + self.bounds.unit * np.abs(wanted)
                        + self.bounds.underflow
                    )
                    errors = _share(np.abs(found - wanted), _MARGIN * bound)
                alike = (found == wanted) | (np.isnan(found) & np.isnan(wanted))
                if found.dtype.kind == "c":  # Which part is NaN depends on the order of the sum.
                    alike = ~np.isfinite(found)
                errors = np.where(np.isfinite(wanted), errors, np.where(alike, 0, np.inf))
            worst = max(worst, self._judge(errors.max(axis=1), span))
        return worst

    def _product(self, left: Matrix, right: Matrix) -> Array:
        return matmul(left, right, self.work).compute(**self.options)

    def _judge(self, errors: Array, rows: range) -> float:
        if (wrong := np.flatnonzero(errors > 1)).size:
            factor = errors[wrong[0]]
            how = f"{factor:.3g} times what" if np.isfinite(factor) else "more than"
            raise WrongProductError(
                f"The stored matrix is not the product of these operands: row {rows[wrong[0]]} "
                f"differs by {how} rounding could explain. Check the "
                "operands, their order and their transposition, or compute it again."
            )
        return float(errors.max())


def _size(probes: Array) -> Array:
    sizes: Array = np.abs(probes).max(axis=1)
    return sizes


def _share(error: Array, bound: Array) -> Array:
    return np.where(error == 0, 0, np.nan_to_num(error / bound, nan=np.inf, posinf=np.inf))
