"""Is C the product of A and B? Freivalds' test: compare C X with A (B X) for a random, narrow X.

It takes four passes over the data in double precision, each an ordinary lazy product, so the
memory limit holds. Row i of the difference has about the size of the error in row i of C, and is
held against what rounding can explain:

    γ ‖|Aᵢ| |B X|‖ + u ‖Cᵢ X‖,    γ = (2√k + k / 256 + 4) ε / 2

with ε the machine epsilon of the accumulator, and u that of the stored dtype.
"""

import secrets
from collections.abc import Callable
from math import sqrt

import numpy as np

from tilerank.buffers import Array, DType
from tilerank.errors import WrongProductError
from tilerank.pipelines.job import temporary_folder
from tilerank.pipelines.mapped import mapped
from tilerank.pipelines.matrix import Matrix, matmul
from tilerank.pipelines.options import Options, RunOptions
from tilerank.pipelines.product.arithmetic import carried_dtype
from tilerank.pipelines.random import random
from tilerank.storage.grid import as_slice, cut
from tilerank.storage.source import Source

_PROBES = 8
_ROWS_AT_ONCE = 2**14
_WINDOW = 256
_SAMPLED_WINDOWS = 16
_MARGIN = 2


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
        a, b = (
            m if _is_plain(m) else m.save(folder / name, **quiet)
            for m, name in ((a, "a"), (b, "b"))
        )
        test = _Test(c, a, b, quiet)
        if c.dtype.kind == "b":  # A logical product is not linear.
            return test.recompute(range(rows))
        x = _apply(_signs, random((cols, _PROBES), "float64", secrets.randbits(64)), test.work)
        bx = matmul(b, x, test.work).save(folder / "bx", **quiet)
        return max(test.probe(span, x, bx) for span in cut(range(rows), _ROWS_AT_ONCE))


def _is_plain(matrix: Matrix) -> bool:
    base = matrix._expression.base
    return isinstance(base, Source) and not base.read_once


def _signs(values: Array) -> Array:
    """Symmetric about zero and never near it, so that no column escapes the probe."""
    signed: Array = np.where(values.real < 0.5, values.real - 1.25, values.real + 0.25)
    return signed


def _apply(function: Callable[[Array], Array], matrix: Matrix, dtype: DType) -> Matrix:
    base = matrix._expression.base
    assert isinstance(base, Source)
    return Matrix(mapped(matrix._expression.over(base), function, dtype, dtype), 2)


class _Test:
    def __init__(self, c: Matrix, a: Matrix, b: Matrix, options: RunOptions) -> None:
        self.c, self.a, self.b, self.options = c, a, b, options
        self.work: DType = np.result_type(a.dtype, b.dtype, c.dtype, np.float64)
        # Text is read as float64 whatever it was computed in; that cannot be finer than the
        # operands' own accumulator, though a wider stored dtype may have been.
        promoted = np.result_type(a.dtype, b.dtype)
        from_text = getattr(c._expression.base, "read_once", False)
        stored = promoted if from_text and promoted.kind in "fc" else c.dtype
        rounded = stored.kind in "fc"
        accumulator = carried_dtype([a.dtype, b.dtype], stored) if rounded else self.work
        inner = a.shape[1]
        self.gamma = (2 * sqrt(inner) + inner / 256 + 4) * float(np.finfo(accumulator).eps) / 2
        self.gamma += sqrt(c.shape[1]) * float(np.finfo(self.work).eps)  # The probe's own.
        self.unit = float(np.finfo(stored).eps) / 2 if rounded else 0.0
        self.underflow = 0.0
        if rounded:
            self.underflow = float(np.finfo(stored).smallest_subnormal)
            self.underflow += inner * float(np.finfo(accumulator).smallest_subnormal)

    def probe(self, rows: range, x: Matrix, bx: Matrix) -> float:
        a = self.a[as_slice(rows)]
        found = self._product(self.c[as_slice(rows)], x)
        wanted = self._product(a, bx)
        scale = self._product(_apply(np.abs, a, self.work), _apply(np.abs, bx, self.work))
        with np.errstate(all="ignore"):
            bound = self.gamma * _size(scale) + self.unit * _size(found)
            bound += self.underflow * sqrt(self.c.shape[1])
            errors = _share(_size(found - wanted), _MARGIN * bound)
        # NaN or infinity in an operand spreads over the probe and hides everything else.
        blind = ~np.isfinite(wanted).all(axis=1)
        errors[blind] = 0
        worst = self._judge(errors, rows)
        return max(worst, self.recompute([rows[i] for i in np.flatnonzero(blind)]))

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
            if found.dtype.kind == "b":
                errors = np.where(found == (wanted != 0), 0, np.inf)
            else:
                scale = self._product(_apply(np.abs, a, self.work), _apply(np.abs, b, self.work))
                with np.errstate(all="ignore"):
                    bound = self.gamma * scale.real + self.unit * np.abs(wanted) + self.underflow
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
            raise WrongProductError(
                f"The stored matrix is not the product of these operands: row {rows[wrong[0]]} "
                f"differs by {errors[wrong[0]]:.3g} times what rounding could explain. Check the "
                "operands, their order and their transposition, or compute it again."
            )
        return float(errors.max())


def _size(probes: Array) -> Array:
    sizes: Array = np.abs(probes).max(axis=1)
    return sizes


def _share(error: Array, bound: Array) -> Array:
    return np.where(error == 0, 0, np.nan_to_num(error / bound, nan=np.inf, posinf=np.inf))
