"""The colour scale of a heat map, which a few outliers do not take for themselves."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import AsinhNorm, Colormap, Normalize, SymLogNorm

from tilerank.buffers import Array
from tilerank.errors import ArgumentError

GREY = "#b0b0b0"
_NORMS = ("linear", "log", "symlog", "asinh")
_TAIL = 0.02
"""The share of the cells at either end that may be clipped."""


@dataclass(frozen=True)
class ColourScale:
    cmap: str | Colormap | None = None
    vmin: float | None = None
    vmax: float | None = None
    norm: str | Normalize | None = None

    def __post_init__(self) -> None:
        cmap, norm, ends = self.cmap, self.norm, [self.vmin, self.vmax]
        if not (cmap is None or isinstance(cmap, Colormap) or str(cmap) in colormaps):
            raise ArgumentError(
                f"cmap={cmap!r} is unknown. Use one of matplotlib's, such as viridis or RdBu_r."
            )
        if not (norm is None or isinstance(norm, Normalize) or norm in _NORMS):
            raise ArgumentError(f"norm={norm!r} is unknown. Use {', '.join(_NORMS)}.")
        given: list[Any] = [end for end in ends if end is not None]
        if given and isinstance(norm, Normalize):
            raise ArgumentError("A Normalize has limits of its own. Omit vmin and vmax.")
        least = 0 if norm == "log" else -np.inf
        are_numbers = all(isinstance(end, Real) for end in given)
        if not (are_numbers and (np.diff([least, *given, np.inf]) > 0).all()):
            raise ArgumentError(
                f"vmin={self.vmin!r} and vmax={self.vmax!r} cannot be used. Give finite numbers, "
                f"with vmin below vmax{' and both above zero' * (norm == 'log')}."
            )

    def fitted(self, values: Array, unit: float = 1) -> tuple[Array, dict[str, Any], str]:
        """The values to draw, matplotlib's options for them, and the ends that are clipped.

        The user's limits are divided by `unit`, as the values have been.
        """
        finite, is_log = values[np.isfinite(values)], self.norm == "log"
        if is_log and self.vmin is None and (finite < 0).any():
            raise ArgumentError(
                "A logarithmic scale has no place for negative values. Use norm='symlog' (--norm "
                "symlog), kind='max' for magnitudes, or a vmin= at which to clip them."
            )
        low, high = _usual(finite[finite > 0] if is_log else finite, self.norm)
        is_signed = min(-low, high) > 0.1 * max(-low, high)
        if is_signed:
            low, high = -max(-low, high), max(-low, high)
        low, high = (
            own if given is None else given / unit
            for own, given in ((low, self.vmin), (high, self.vmax))
        )
        if low >= high and self.vmin is not None:
            high = low + (abs(low) or 1)
        elif low >= high and self.vmax is not None:
            low = high - (abs(high) or 1) / 2
        options: dict[str, Any] = {"norm": self.norm or "linear", "vmin": low, "vmax": high}
        if self.norm in ("symlog", "asinh"):  # matplotlib's own linear range ignores the values.
            sizes, kind = (
                abs(finite[finite != 0]),
                SymLogNorm if self.norm == "symlog" else AsinhNorm,
            )
            options = {
                "norm": kind(float(np.median(sizes)) if len(sizes) else 1, vmin=low, vmax=high)
            }
        if isinstance(norm := self.norm, Normalize):
            norm.autoscale_None(finite)
            options, low, high = {"norm": norm}, norm.vmin or 0, norm.vmax or 0
        cmap = self.cmap or ("RdBu_r" if is_signed and low < 0 < high else "viridis")
        options["cmap"] = colormaps[cmap].with_extremes(bad=GREY) if isinstance(cmap, str) else cmap
        clipped = int((finite < low).any()) + 2 * int((finite > high).any())
        drawn = np.where(values <= 0, low / 2, values) if is_log else values  # Or zeros are grey.
        return drawn, options, ("neither", "min", "max", "both")[clipped]


def _usual(values: Array, norm: object) -> tuple[float, float]:
    """The range of the values, without a tail that would take over half of a linear scale."""
    if not len(values):
        return 0.1, 1.0
    least, most = float(values.min()), float(values.max())
    if norm not in (None, "linear") or least == most:
        return least, most
    low, high = _central(values)
    if low == high:  # Nearly all are alike, as in a sparse matrix, so the others set the scale.
        others = _central(values[values != low])
        low, high = min(low, *others), max(high, *others)
    span = high - low
    return low if low - least > span else least, high if most - high > span else most


def _central(values: Array) -> tuple[float, float]:
    ordered, tail = np.sort(values), max(int(_TAIL * len(values)), int(len(values) > 8))
    return float(ordered[tail]), float(ordered[-1 - tail])
