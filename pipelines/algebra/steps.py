"""One elementwise step: NumPy's values, except that an integer never wraps."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from tilerank.buffers import Array, DType
from tilerank.caching import cached_property
from tilerank.cluster.device import Device, Resident
from tilerank.errors import ArgumentError, DoesNotFitError, DTypeError
from tilerank.pipelines.engine import rates
from tilerank.storage.core.source import numeric_dtype

_ESTIMATES: dict[Any, Callable[..., Any]] = {
    **{f: f for f in (np.add, np.subtract, np.multiply, np.negative, np.absolute, np.square)},
    np.power: np.float_power,
    np.floor_divide: lambda a, b: np.where(b == 0, 0, a / b),
    np.left_shift: lambda a, b: a * np.exp2(np.minimum(b, 128)),
}
"""The functions whose integers can wrap, each with what estimates it from floats."""
_CORNERS = {np.add: int.__add__, np.subtract: int.__sub__, np.multiply: int.__mul__}
_COSTLY = ("exp", "log", "sin", "cos", "tan", "power", "hypot", "cbrt", "remainder", "mod")
_UNLIKE_ON_GPU = ("floor_divide", "remainder", "sign")


@dataclass(frozen=True)
class Step:
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    """The function's arguments, with None in the place of each operand."""
    dtype: DType
    output: int | None = None
    """Which output is taken, if the function has several."""
    loop: tuple[DType, ...] = ()
    """The dtype to give each argument on a GPU, if CuPy's values are known to be NumPy's."""

    @staticmethod
    def of(function: Callable[..., Any], arguments: Sequence[Any], output: int | None) -> Step:
        """Make a step and find its dtype. Among the `arguments`, a dtype stands for an operand."""
        constants = tuple(None if isinstance(each, np.dtype) else each for each in arguments)
        step = Step(function, constants, np.dtype(bool), output)
        dtypes = [each for each in arguments if isinstance(each, np.dtype)]
        try:
            with np.errstate(all="ignore"):
                found = step._values(step.filled([np.empty((0, 0), each) for each in dtypes]))
        except OverflowError as error:
            raise DoesNotFitError(f"{error}. Widen the matrix first, with .astype().") from None
        except TypeError:
            raise DTypeError(
                f"{step.name} is not defined for {' and '.join(map(str, dtypes))}. Convert the "
                "operands first, with .astype()."
            ) from None
        step = replace(step, dtype=numeric_dtype(found.dtype, f"The result of {step.name}"))
        return replace(step, loop=step._loop(arguments))

    @property
    def name(self) -> str:
        return self.function.__name__

    @cached_property
    def is_numpys(self) -> bool:
        return isinstance(self.function, Cast) or getattr(np, self.name, None) is self.function

    @property
    def is_known(self) -> bool:
        """Whether the function's name identifies it, in this process and in a later one."""
        special = getattr(sys.modules.get("scipy.special"), self.name, None)
        return self.is_numpys or special is self.function

    @cached_property
    def seconds(self) -> float:
        """The nominal time that the step takes for one entry."""
        if not self.is_numpys:
            return rates.SPECIAL_SECONDS
        is_costly = any(part in self.name for part in _COSTLY)
        return rates.TRANSCENDENTAL_SECONDS if is_costly else rates.ARITHMETIC_SECONDS

    def __repr__(self) -> str:
        return f"{self.is_numpys}:{self.name}{self.arguments!r}[{self.output}]"

    def __call__(self, operands: Sequence[Array]) -> Array:
        arguments = self.filled(operands)
        try:
            values = self._values(arguments)
        except ValueError as error:  # NumPy refuses an integer to a negative power.
            raise ArgumentError(f"{error} Convert the matrix first, with .astype(float).") from None
        if self.dtype.kind in "iu":
            self._check_wrapping(arguments, values)
        return values

    def runs_on(self, device: Device) -> bool:
        """Tell whether the device is a GPU that can compute this step."""
        is_known = isinstance(self.function, Cast) or hasattr(device.xp, self.name)
        return device.xp is not np and bool(self.loop) and is_known

    def on(self, device: Device, operands: Sequence[Resident]) -> Resident:
        placed = [
            dtype.type(value) if np.isscalar(value) else value.astype(dtype, copy=False)
            for value, dtype in zip(self.filled(operands), self.loop, strict=True)
        ]
        return (
            placed[0] if isinstance(self.function, Cast) else getattr(device.xp, self.name)(*placed)
        )

    def remark(self, operands: Sequence[Array], values: Array) -> str:
        """Return a warning if finite inputs gave NaN or infinity, or were divided by an integer
        zero."""
        if self.dtype.kind in "iu" and self.is_numpys:
            return f"{self.name} met an integer divisor of zero, for which NumPy gives 0."
        made = ~np.isfinite(values)
        for argument in self.filled(operands):
            made = made & (isinstance(argument, int) or np.isfinite(argument))
        return f"{self.name} produced NaN or infinity from finite inputs." * bool(made.any())

    def filled(self, operands: Sequence[Any]) -> list[Any]:
        remaining = iter(operands)
        return [next(remaining) if each is None else each for each in self.arguments]

    def _values(self, arguments: Sequence[Any]) -> Array:
        values: Array = self.function(*arguments)
        return values if self.output is None else values[self.output]

    def _loop(self, arguments: Sequence[Any]) -> tuple[DType, ...]:
        loop: tuple[DType, ...] = ()
        if isinstance(self.function, Cast):
            loop = (self.dtype,) * (arguments[0].kind != "c")
        elif self.function is np.where:
            loop = np.dtype(bool), self.dtype, self.dtype
        elif isinstance(self.function, np.ufunc) and self.is_numpys and self.output is None:
            # Python's own numbers are weak: they take the dtype of the other operands.
            given = (
                type(x) if type(x) in (int, float, complex) else np.result_type(x)
                for x in arguments
            )
            loop = self.function.resolve_dtypes((*given, None))[:-1]
        is_plain = all(each.char in "?fd" for each in loop) and self.name not in _UNLIKE_ON_GPU
        return loop * is_plain

    def _check_wrapping(self, arguments: Sequence[Any], values: Array) -> None:
        function = (
            np.floor_divide if self.function is np.divmod and not self.output else self.function
        )
        if function in _CORNERS:
            ends = [(int(np.min(each)), int(np.max(each))) for each in arguments]
            corners, limits = [_CORNERS[function](*c) for c in product(*ends)], np.iinfo(self.dtype)
            if limits.min <= min(corners) and max(corners) <= limits.max:
                return
        elif function not in (*_ESTIMATES, np.gcd, np.lcm):
            return
        with np.errstate(all="ignore"):
            floats = [np.asarray(each, np.float64) for each in arguments]
            if function in _ESTIMATES:
                estimate = _ESTIMATES[function](*floats)
            else:
                common = np.abs(np.gcd(*arguments).astype(np.float64))
                multiple = np.abs(floats[0] * floats[1]) / np.maximum(common, 1)
                estimate = common if function is np.gcd else multiple
            # What has wrapped is off by a multiple of the whole range.
            wrapped = np.abs(estimate - values) > 2.0 ** (8 * self.dtype.itemsize - 2)
        if wrapped.any():
            raise _too_large(
                f"{self.name} gives about {estimate[wrapped][0]:.6g}, which", self.dtype
            )


@dataclass(frozen=True)
class Cast:
    """The function behind `astype`.

    Floats are truncated to integers as in NumPy, but must lie within their range.
    """

    dtype: DType
    __name__ = "astype"

    def __call__(self, values: Array) -> Array:
        if values.size and self.dtype.kind in "iu" and not np.can_cast(values.dtype, self.dtype):
            limits = np.iinfo(self.dtype)
            for end in (values.min().item(), values.max().item()):  # Python compares exactly.
                if not limits.min - 1 < end < limits.max + 1:
                    raise _too_large(f"The value {end}", self.dtype)
        return values.astype(self.dtype)


def on_host(values: Resident, device: Device) -> Array:
    return values if isinstance(values, np.ndarray) else device.download(values)


def _too_large(subject: str, dtype: DType) -> DoesNotFitError:
    wider = "int64" if dtype.itemsize < 8 else "float64"
    return DoesNotFitError(
        f"{subject} does not fit {dtype}. Use a dtype that holds it, as with .astype('{wider}')."
    )
