"""The built-in kernels, and the calling of a user's own."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from math import lgamma, log, sqrt
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tilerank.buffers import Array
from tilerank.cluster.device import Resident
from tilerank.errors import ArgumentError, ShapeError
from tilerank.storage.core.arrays import unmasked

NAMES = ("exponential", "gaussian", "matern")
_SMOOTHEST = 50


@dataclass(frozen=True)
class Kernel:
    unit: float
    """The length scale, in the units of the points that it is given."""
    variance: float
    nu: float | None = None
    """The Matérn smoothness: 1/2 if exponential, infinite if Gaussian, None for a function."""
    function: Callable[..., ArrayLike] | None = None
    takes_points: bool = False

    @staticmethod
    def parse(kernel: Any, nu: Any, unit: float, variance: float) -> Kernel:
        name = kernel.lower().replace("é", "e") if isinstance(kernel, str) else None
        if name not in NAMES and not callable(kernel):
            raise ArgumentError(
                f"kernel={kernel!r} is unknown. Use {', '.join(NAMES)} or a function."
            )
        if nu is not None and name != "matern":
            raise ArgumentError("Only the Matérn kernel has a smoothness. Omit nu.")
        if name is None:
            return Kernel(unit, variance, None, kernel, _takes_points(kernel))
        nu = {"exponential": 0.5, "gaussian": np.inf}.get(name, 1.5 if nu is None else nu)
        if not (isinstance(nu, int | float | np.number) and (0 < nu <= _SMOOTHEST or nu == np.inf)):
            raise ArgumentError(
                f"nu={nu!r} cannot be used. Give a number above 0 and up to {_SMOOTHEST}; smoother "
                "than that, use the Gaussian kernel."
            )
        return Kernel(unit, variance, float(nu))

    def __call__(self, x: Array, y: Array, out: Array | None = None) -> Array:
        """The value at every pair of points, in `out` if that saves a copy."""
        if self.nu is None:
            values = self._called(x, y)
            return values if self.variance == 1 else values * self.variance
        values = self.correlation(x, y, out)
        return values if self.variance == 1 else np.multiply(values, self.variance, out=values)

    def correlation(self, x: Array, y: Array, out: Array | None = None) -> Array:
        """The values of a built-in kernel before they are multiplied by the variance."""
        from scipy.spatial.distance import cdist

        return self._of_squares(cdist(x, y, "sqeuclidean", out=out))

    @property
    def has_closed_form(self) -> bool:
        return self.nu in (0.5, 1.5, 2.5, np.inf)

    def correlation_on_gpu(self, x: Resident, y: Resident) -> Resident:
        """Compute `correlation` on a GPU, for a kernel that `has_closed_form`.

        NumPy's ufuncs pass CuPy's arrays on to CuPy.
        """
        squares = np.square(x[:, :1] - y[:, 0])
        for axis in range(1, x.shape[1]):
            gaps = x[:, axis : axis + 1] - y[:, axis]
            squares += np.square(gaps, out=gaps)
        return self._of_squares(squares)

    def _of_squares(self, r: Array) -> Array:
        assert self.nu is not None
        if self.nu == np.inf:
            r *= -0.5 / self.unit**2
        else:  # NumPy's square root is faster than SciPy's.
            np.multiply(np.sqrt(r, out=r), -sqrt(2 * self.nu) / self.unit, out=r)
        if self.nu not in (0.5, np.inf):
            return _matern(np.maximum(r, -2000, out=r), self.nu)
        np.exp(r, out=r)
        return r

    def _called(self, x: Array, y: Array) -> Array:
        from scipy.spatial.distance import cdist

        assert self.function is not None
        unit = self.unit
        given = (x / unit, y / unit) if self.takes_points else (cdist(x, y) / unit,)
        values = np.asarray(unmasked(self.function(*given), "the kernel's values"))
        if values.shape != (len(x), len(y)):
            raise ShapeError(
                f"The kernel returned shape {values.shape} for {len(x)} × {len(y)} pairs. It "
                "must take an array of distances, or two arrays with a point in each row, and "
                "return a value for each pair."
            )
        return values


def _matern(exponent: Array, nu: float) -> Array:
    """Evaluate the Matérn correlation from −r √(2 nu), which may be overwritten."""
    if nu in (1.5, 2.5):
        polynomial = 1 - exponent if nu == 1.5 else exponent / 3
        if nu == 2.5:  # By Horner's rule, in place.
            polynomial -= 1
            polynomial *= exponent
            polynomial += 1
        np.multiply(np.exp(exponent, out=exponent), polynomial, out=exponent)
        return exponent
    from scipy.special import kve

    bessel = kve(nu, z := -exponent)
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
