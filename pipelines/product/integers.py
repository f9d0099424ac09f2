"""Exact products of integers too large for one pass in float64.

Each operand is split into limbs of w bits, A = Σ Aᵢ 2^(iw), with w so small that every
Aᵢ Bⱼ is exact in float64 BLAS. Horner's rule then combines Dₛ = Σ_{i+j=s} Aᵢ Bⱼ from the top.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from tilerank.buffers import Array, DType, empty, pieces
from tilerank.cluster.executor import Tick
from tilerank.pipelines.engine.casting import cast, does_not_fit
from tilerank.pipelines.product.mapped import mapped
from tilerank.storage.core.view import Window
from tilerank.units import ceil_div

_INT64, _UINT64, _FLOAT64 = np.dtype("i8"), np.dtype("u8"), np.dtype("f8")


class InexactError(Exception):
    """A sum might pass 2⁵³."""


def magnitude(panel: Array) -> int:
    return int(max(panel.max(), -panel.min()))


def multiply_in_limbs(
    left: Window,
    right: Window,
    largest: tuple[int, int],
    dtype: DType,
    multiply: Callable[[Window, Window], Array],
    tick: Tick,
) -> Array:
    width = (53 - (left.shape[1] - 1).bit_length()) // 2
    a, b = _limbs(left, largest[0], width), _limbs(right, largest[1], width)
    out = empty((left.shape[0], right.shape[1]), dtype)
    # Three arrays of eight bytes an entry live at once, so a quarter of the tile at a time fits.
    for rows, cols in pieces(out.shape, ceil_div(out.size, 4)):
        band = out[rows, cols]
        total, term = empty(band.shape, _INT64), empty(band.shape, _INT64)
        total.fill(0)
        for level in reversed(range(len(a) + len(b) - 1)):
            term.fill(0)
            for i in range(max(0, level - len(b) + 1), min(level + 1, len(a))):
                _add(term, multiply(a[i][rows, :], b[level - i][:, cols]))
            for piece in pieces(band.shape):
                estimate = total[piece] * 2.0**width + term[piece]
                total[piece] = (total[piece] << width) + term[piece]
                if level == 0:
                    band[piece] = unwrapped(total[piece], estimate, dtype)
                elif np.abs(estimate).max() > 2**62:  # The lower levels cannot bring that back.
                    raise does_not_fit("A value of the product", dtype)
        tick(band.size / out.size)
    return out


def unwrapped(wrapped: Array, estimate: Array, dtype: DType) -> Array:
    """Integers from their values modulo 2⁶⁴ and estimates that are off by far less than that."""
    values = wrapped.view(_UINT64 if dtype.kind == "u" else _INT64)
    if (beyond := np.abs(values - estimate) > 2**62).any():
        raise does_not_fit(f"A value of about {estimate[beyond][0]:.6g}", dtype)
    return cast(values, dtype)


def _add(term: Array, exact: Array) -> None:
    for piece in pieces(term.shape):
        term[piece] += exact[piece].astype(_INT64)


def _limbs(window: Window, largest: int, width: int) -> list[Window]:
    count = max(1, ceil_div(min(64, largest.bit_length()), width))
    via = _UINT64 if window.dtype.kind == "u" else _INT64
    return [
        mapped(window, partial(_limb, i * width, None if i == count - 1 else width), via, _FLOAT64)
        for i in range(count)
    ]


def _limb(shift: int, width: int | None, values: Array) -> Array:
    """Extract one limb. The top limb has a `width` of None, and keeps the sign."""
    return values >> shift if width is None else (values >> shift) & (2**width - 1)
