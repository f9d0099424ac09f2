"""Matrices of a function of pairs of points, evaluated only where they are read."""

from __future__ import annotations

import copy
import inspect
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from math import frexp, lgamma, log, sqrt
from typing import Any

import numpy as np
import xxhash
from numpy.typing import ArrayLike, DTypeLike

from tilerank.buffers import Array, DType, pieces
from tilerank.errors import ArgumentError, DTypeError, NotFiniteError, RefusedError, ShapeError
from tilerank.pipelines.engine.casting import cast
from tilerank.pipelines.engine.expression import paths
from tilerank.pipelines.matrix import Matrix
from tilerank.pipelines.opening import open, operand
from tilerank.storage.core.arrays import unmasked
from tilerank.storage.core.grid import as_slice
from tilerank.storage.core.source import ReadProfile, Source, numeric_dtype
from tilerank.storage.core.view import View
from tilerank.units import MiB

_NAMES = ("exponential", "gaussian", "matern")
_SMOOTHEST = 50
_CELL = 2**16


def kernel_matrix(
    points: Any,
    kernel: str | Callable[..., ArrayLike] = "exponential",
    *,
    length_scale: float | ArrayLike = 1.0,
    nu: float | None = None,
    nugget: float = 0.0,
    dtype: DTypeLike = "float64",
) -> Matrix:
    """The lazy matrix of a kernel at every pair of points, with `nugget` added to its diagonal.

    With r the Euclidean distance in units of `length_scale`, which may differ by coordinate,
    "exponential" is exp(−r), "gaussian" is exp(−r²/2), and "matern" has smoothness `nu`, 1.5 by
    default. A function takes an array of r, or two arrays of points and returns their matrix.
    """
    points = operand(points) if isinstance(points, str | os.PathLike) else points
    coordinates, stored = as_points(points), numeric_dtype(dtype)
    if stored.kind not in "fc":
        raise DTypeError(f"A kernel matrix cannot be {stored}. Use a floating-point dtype.")
    scales = _numbers(length_scale, "length_scale")
    if scales.shape not in ((), coordinates.shape[1:]) or not (scales > 0).all():
        raise ArgumentError(
            f"length_scale={length_scale!r} cannot be used. Give a positive number, or one for "
            f"each of the {coordinates.shape[1]} coordinates."
        )
    if _numbers(nugget, "nugget").ndim:
        raise ArgumentError("The nugget is one number for the whole diagonal. Give one.")
    # A power of two is exact, and keeps squared distances in range whatever the units.
    unit, exponent = frexp(float(scales.min()))
    with np.errstate(over="ignore"):
        scaled = np.ldexp(coordinates / (scales / scales.min()), -exponent)
    if not np.isfinite(scaled).all():
        raise ArgumentError("The points overflow in units of length_scale. Give a larger one.")
    source = KernelSource(scaled, _Kernel.parse(kernel, nu), unit, float(nugget), stored)
    with suppress(RefusedError):  # Such as a data frame, which has no file.
        source.made_from = tuple(paths(open(points)._expression))
    return Matrix(View.of(source), 2)


def as_points(points: Any) -> Array:
    """A copy with one row of coordinates for each point."""
    unmasked(points, "the points")
    try:
        if np.iscomplexobj(points := np.asarray(points)):
            raise TypeError
        array = np.array(points, np.float64, order="C")
    except (TypeError, ValueError):
        raise DTypeError(
            "The points are not an array of real numbers. Give their coordinates."
        ) from None
    array = array[:, None] if array.ndim == 1 else array
    if array.ndim != 2 or not array.shape[1]:
        raise ShapeError(f"The points have shape {array.shape}. Give one row for each point.")
    if not (finite := np.isfinite(array).all(axis=1)).all():
        raise NotFiniteError(
            f"Point {np.argmin(finite)} (counting from 0) has a coordinate that is NaN or "
            "infinite. Remove or mend it."
        )
    return array


def _numbers(value: Any, name: str) -> Array:
    array = np.asarray(unmasked(value, name))
    if array.dtype.kind not in "iuf" or not np.isfinite(array).all():
        raise ArgumentError(f"{name}={value!r} cannot be used. Give a finite number.")
    return array.astype(np.float64)


@dataclass(frozen=True)
class _Kernel:
    nu: float | None = None
    """Of a Matérn kernel. The exponential has 1/2, and the Gaussian is the limit at infinity."""
    function: Callable[..., ArrayLike] | None = None
    takes_points: bool = False

    @staticmethod
    def parse(kernel: Any, nu: Any) -> _Kernel:
        name = kernel.lower().replace("é", "e") if isinstance(kernel, str) else None
        if name not in _NAMES and not callable(kernel):
            raise ArgumentError(
                f"kernel={kernel!r} is unknown. Use {', '.join(_NAMES)} or a function."
            )
        if nu is not None and name != "matern":
            raise ArgumentError("Only the Matérn kernel has a smoothness. Omit nu.")
        if name is None:
            return _Kernel(None, kernel, _takes_points(kernel))
        nu = {"exponential": 0.5, "gaussian": np.inf}.get(name, 1.5 if nu is None else nu)
        if not (isinstance(nu, int | float | np.number) and (0 < nu <= _SMOOTHEST or nu == np.inf)):
            raise ArgumentError(
                f"nu={nu!r} cannot be used. Give a number above 0 and up to {_SMOOTHEST}; smoother "
                "than that, use the Gaussian kernel."
            )
        return _Kernel(float(nu))

    def __call__(self, x: Array, y: Array, unit: float, out: Array | None) -> Array:
        """The values, in `out` if that saves a copy."""
        from scipy.spatial.distance import cdist

        if self.function is not None:
            given = (x / unit, y / unit) if self.takes_points else (cdist(x, y) / unit,)
            values = np.asarray(unmasked(self.function(*given), "the kernel's values"))
            if values.shape != (len(x), len(y)):
                raise ShapeError(
                    f"The kernel returned shape {values.shape} for {len(x)} × {len(y)} pairs. It "
                    "must take an array of distances, or two arrays with a point in each row, and "
                    "return a value for each pair."
                )
            return values
        r: Array = cdist(x, y, "sqeuclidean" if self.nu == np.inf else "euclidean", out=out)
        assert self.nu is not None
        np.multiply(r, -0.5 / unit**2 if self.nu == np.inf else -sqrt(2 * self.nu) / unit, out=r)
        if self.nu in (0.5, np.inf):
            np.exp(r, out=r)
            return r
        return _matern(np.minimum(-r, 2000), self.nu)


def _matern(z: Array, nu: float) -> Array:
    if nu in (1.5, 2.5):
        closed: Array = (1 + z + (nu == 2.5) * z * z / 3) * np.exp(-z)
        return closed
    from scipy.special import kve

    bessel = kve(nu, z)
    values: Array = bessel * np.exp(nu * np.log(z) - z + (1 - nu) * log(2) - lgamma(nu))
    # The Bessel function overflows only where the kernel is within rounding of its parabola.
    values[~np.isfinite(bessel)] = 1 - np.square(z[~np.isfinite(bessel)]) / (4 * max(1, nu - 1))
    return values


def _takes_points(function: Callable[..., Any]) -> bool:
    """Whether it has a second argument that is required, or None by default as in scikit-learn."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return False
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    if isinstance(function, np.ufunc) or len(positional) < 2:
        return False
    return positional[1].default is None or positional[1].default is inspect.Parameter.empty


class KernelSource(Source):
    def __init__(
        self, points: Array, kernel: _Kernel, unit: float, nugget: float, dtype: DType
    ) -> None:
        self.points, self.kernel, self.unit, self.nugget = points, kernel, unit, nugget
        self.shape, self.dtype = (len(points), len(points)), dtype
        self.rows = self.cols = np.arange(len(points))
        """The point behind each row, and behind each column."""
        self.name, self.key = f"a kernel at {len(points):,} points", object()
        self.symmetric = not kernel.takes_points
        # SciPy's distances are imported at the first read.
        overhead = 24 * MiB + 2 * 256 * points[:1].nbytes
        self.profile = ReadProfile((1, 1), (256, 256), overhead=overhead, byte_seconds=0.6e-9)

    def selected(self, rows: Array, cols: Array) -> KernelSource:
        """The matrix of these rows and columns."""
        other = copy.copy(self)
        other.rows, other.cols, other.shape, other.key = (
            rows,
            cols,
            (len(rows), len(cols)),
            object(),
        )
        other.symmetric = self.symmetric and np.array_equal(rows, cols)
        return other

    def identity(self) -> str | None:
        if self.kernel.function is not None:
            return None
        hashes = [
            xxhash.xxh3_128_hexdigest(a.tobytes()) for a in (self.points, self.rows, self.cols)
        ]
        return f"kernel:{hashes}:{self.kernel.nu}:{self.unit}:{self.nugget}:{self.dtype.name}"

    def read_into(self, rows: range, cols: range, out: Array, workspace: Array) -> None:
        down, across = self.rows[as_slice(rows)], self.cols[as_slice(cols)]
        width = max(256, _CELL // len(down))
        for left in range(0, len(across), width):
            j = across[left : left + width]
            y = self.points[j]
            for strip, _ in pieces((len(down), len(j)), max(_CELL, len(j))):
                i = down[strip]
                place = out[strip, left : left + width]
                direct = place.flags.c_contiguous and place.dtype == self.dtype == np.float64
                values = self.kernel(self.points[i], y, self.unit, place if direct else None)
                if values.dtype.kind == "c" != self.dtype.kind:
                    raise DTypeError("The kernel returned complex values. Give dtype='complex128'.")
                if self.nugget and np.intersect1d(i, j, assume_unique=True).size:
                    values = values + self.nugget * (i[:, None] == j)
                if values.dtype != self.dtype:
                    values = cast(
                        np.array(values, np.result_type(values, float), order="C"), self.dtype
                    )
                if values is not place:
                    place[...] = values
