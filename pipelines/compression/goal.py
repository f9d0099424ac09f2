"""What the user asks of a compression, and what one pass over the blocks aims at."""

from __future__ import annotations

from dataclasses import dataclass
from math import floor, isfinite
from numbers import Real
from typing import Any, Literal

from tilerank.errors import ArgumentError
from tilerank.units import whole_number

SMALLEST_TOLERANCE = 1e-30


@dataclass(frozen=True)
class Goal:
    """The tolerance, rank or ratio that the user asked for."""

    kind: Literal["tol", "rank", "ratio"]
    value: float

    @staticmethod
    def parse(tol: Any, rank: Any, ratio: Any) -> Goal | None:
        if sum(value is not None for value in (tol, rank, ratio)) > 1:
            raise ArgumentError("Give only one of tol, rank and ratio (--tol, --rank, --ratio).")
        if rank is not None:
            return Goal("rank", whole_number(rank, "rank"))
        if tol is not None:
            if not SMALLEST_TOLERANCE <= _real(tol) < 1:
                raise ArgumentError(
                    f"tol={tol!r} is not a relative error. Give a number from "
                    f"{SMALLEST_TOLERANCE} to below 1, such as 1e-6."
                )
            return Goal("tol", float(tol))
        if ratio is not None and not 1 <= _real(ratio) < float("inf"):
            raise ArgumentError(
                f"ratio={ratio!r} is not a compression ratio. Give how many times smaller the "
                "store should be, from 1 up, such as 4."
            )
        return None if ratio is None else Goal("ratio", float(ratio))

    def __str__(self) -> str:
        return f"{self.kind}={self.value:g}"


@dataclass(frozen=True)
class Aim:
    """The accuracy, or the rank, for which one pass over the blocks prepares its offers."""

    level: float = 0.0
    """The base-2 logarithm of the error that an entry may have, on average."""
    reach: float = float("inf")
    """The largest squared error of a block that is worth offering, in multiples of an entry's."""
    narrower: bool = False
    """Whether to offer the factors in narrower types as well, in case the level proves too low."""
    rank: int | None = None
    """A fixed rank for every block. If it is given, the level is ignored."""
    width: int | None = None
    """The bytes of the float type, if the user fixed it."""
    seed: int = 0


def coarse(level: float) -> float:
    """Round down to an eighth, so that the last bits of a sum never change a rerun's aim."""
    return floor(8 * level) / 8 if isfinite(level) else 0.0


def _real(value: Any) -> float:
    return float(value) if isinstance(value, Real) and not isinstance(value, bool) else float("nan")
