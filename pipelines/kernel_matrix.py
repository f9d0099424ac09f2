"""Matrices of a function of pairs of points, evaluated only where they are read."""

from __future__ import annotations

import os
import reprlib
from collections.abc import Callable
from contextlib import suppress
from math import frexp
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tilerank.buffers import Array
from tilerank.errors import ArgumentError, DTypeError, NotFiniteError, RefusedError, ShapeError
from tilerank.pipelines.engine.expression import paths
from tilerank.pipelines.engine.signatures import lazy_call
from tilerank.pipelines.kernels.functions import Kernel
from tilerank.pipelines.kernels.source import KernelSource
from tilerank.pipelines.matrix import Matrix
from tilerank.pipelines.opening import open, operand
from tilerank.storage.core.arrays import unmasked
from tilerank.storage.core.source import numeric_dtype
from tilerank.storage.core.view import View


@lazy_call
def kernel_matrix(
    points: Any,
    kernel: str | Callable[..., ArrayLike] = "exponential",
    *,
    length_scale: float | ArrayLike = 1.0,
    nu: float | None = None,
    variance: float = 1.0,
    nugget: float | ArrayLike = 0.0,
    other: Any = None,
    dtype: DTypeLike = "float64",
) -> Matrix:
    """The lazy matrix of a kernel at every pair of points, such as a covariance matrix.

    Parameters
    ----------
    points
        A row of coordinates for each point: an array, a table or a path.
    kernel, length_scale, nu
        With r the Euclidean distance in units of `length_scale`, which may differ by coordinate,
        "exponential" is exp(−r), "gaussian" is exp(−r²/2), and "matern" has smoothness `nu`, 1.5
        by default. A function takes an array of r, or two arrays of points, and returns the values.
    variance
        It multiplies the kernel.
    nugget
        The variance of the noise, which is added to the diagonal: one number, or one for each
        point.
    other
        The points of the columns, if they are not those of the rows. There is then no nugget.
    dtype
        A floating-point type.

    Returns
    -------
    Matrix
        It is lazy, and only the entries that are read are evaluated.

    Examples
    --------
    >>> tr.kernel_matrix([0.0, 0.0], variance=2, nugget=[0.5, 1]).compute()
    array([[2.5, 2. ],
           [2. , 3. ]])
    """
    given = [
        operand(each) if isinstance(each, str | os.PathLike) else each
        for each in ([points] if other is None else [points, other])
    ]
    sets, stored = [as_points(each) for each in given], numeric_dtype(dtype)
    (count, dimensions), columns = sets[0].shape, sets[-1].shape[1]
    if stored.kind not in "fc":
        raise DTypeError(f"A kernel matrix cannot be {stored}. Use a floating-point dtype.")
    if dimensions != columns:
        raise ShapeError(
            f"The points have {dimensions} coordinates, and the other points {columns}. Give "
            "both with a row for each point, even if there is only one."
        )
    scales = _numbers(length_scale, "length_scale")
    if scales.shape not in ((), (dimensions,)) or not (scales > 0).all():
        raise ArgumentError(
            f"length_scale={length_scale!r} cannot be used. Give a positive number, or one for "
            f"each of the {dimensions} coordinates."
        )
    if (factor := _numbers(variance, "variance")).ndim or factor <= 0:
        raise ArgumentError(f"variance={variance!r} cannot be used. Give one positive number.")
    noise = as_nugget(nugget, count)
    if other is not None and noise.any():
        raise ArgumentError(
            "A nugget is the noise of each measurement, which two sets of points do not share. "
            "With other=, omit it."
        )
    # A power of two is exact, and keeps squared distances in range whatever the units.
    unit, exponent = frexp(float(scales.min()))
    with np.errstate(over="ignore"):
        scaled = np.ldexp(np.concatenate(sets) / (scales / scales.min()), -exponent)
    if not np.isfinite(scaled).all():
        raise ArgumentError("The points overflow in units of length_scale. Give a larger one.")
    parsed = Kernel.parse(kernel, nu, unit, float(factor))
    source = KernelSource(scaled, parsed, np.pad(noise, (0, len(scaled) - count)), stored)
    for each in given:
        with suppress(RefusedError):  # Such as a data frame, which has no file.
            source.made_from += tuple(paths(open(each)._expression))
    if other is not None:
        source = source.selected(source.rows[:count], source.cols[count:])
        source.name = f"a kernel between {count:,} and {len(sets[1]):,} points"
    return Matrix(View.of(source), 2)


def as_nugget(nugget: Any, count: int) -> Array:
    """One number for each of `count` points."""
    values = _numbers(nugget, "nugget")
    if values.shape not in ((), (count,), (count, 1)):
        raise ArgumentError(
            f"The nugget has shape {values.shape}. Give one number, or one for each of the "
            f"{count:,} rows."
        )
    return np.broadcast_to(values.ravel(), count)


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
        raise ArgumentError(f"{name}={reprlib.repr(value)} cannot be used. Give finite numbers.")
    return array.astype(np.float64)
