"""Changes of dtype that never wrap, truncate or overflow without an error."""

from typing import Any

import numpy as np

from tilerank.buffers import Array, DType, as_bytes, carve, empty, pieces
from tilerank.errors import DoesNotFitError

_WIDER = {"float16": "float32", "complex64": "complex128"}


def does_not_fit(value: Any, dtype: DType) -> DoesNotFitError:
    if dtype.name in ("float64", "complex128"):
        return DoesNotFitError(f"{value} is too large for {dtype}. Scale the operands down.")
    wider = "int64" if dtype.kind in "biu" and dtype.itemsize < 8 else "float64"
    wider = _WIDER.get(dtype.name, wider)
    return DoesNotFitError(
        f"{value} does not fit {dtype}. Ask for a wider dtype, such as dtype='{wider}' "
        f"(--dtype {wider})."
    )


def cast(values: Array, dtype: DType) -> Array:
    """`values` as `dtype`. It takes over their memory if it can, so they must not be used again.

    Floats may be rounded to narrower floats. Every other value must stay what it was.
    """
    if values.dtype == dtype:
        return values
    if not values.flags.c_contiguous and values.flags.f_contiguous:
        return cast(values.T, dtype).T
    rows, cols = values.shape
    # Going from front to back, narrower values overwrite only what has been converted.
    in_place = dtype.itemsize <= values.itemsize and values.flags.c_contiguous
    out = carve(as_bytes(values), (rows, cols), dtype) if in_place else empty((rows, cols), dtype)
    with np.errstate(all="ignore"):
        for piece in pieces(values.shape):
            out[piece] = _checked(values[piece], dtype)
    return out


def _checked(values: Array, dtype: DType) -> Array:
    result = values.astype(dtype)
    if dtype.kind in "biu":
        limits = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        for extreme in (values.min().item(), values.max().item()):  # Python compares exactly.
            if not limits[0] <= extreme <= limits[1]:
                raise does_not_fit(f"The value {extreme}", dtype)
        if values.dtype.kind == "f" and (fraction := values != np.rint(values)).any():
            raise DoesNotFitError(
                f"The value {values[fraction][0]} is not an integer, so it cannot be {dtype}. "
                "Ask for a floating-point dtype."
            )
    elif values.dtype.kind in "iu":
        # The largest integers round up to one past their type, where casting back is undefined.
        wide = result.real.astype(np.float64)
        past = np.isinf(wide) | (wide >= float(np.iinfo(values.dtype).max + 1))
        if (wrong := past | (wide.astype(values.dtype) != values)).any():
            raise DoesNotFitError(
                f"The integer {values[wrong][0]} has no exact {dtype} value. Ask for a wider "
                "dtype, or leave it an integer."
            )
    elif _might_overflow(values, dtype) and (wrong := np.isinf(result) & np.isfinite(values)).any():
        raise does_not_fit(f"The value {values[wrong][0]}", dtype)
    return result


def _might_overflow(values: Array, dtype: DType) -> bool:
    """Two fast reductions that spare the slow test on half precision. NaN fails them."""
    largest = float(np.finfo(dtype).max)
    if values.dtype.kind == "c":
        return True
    return not -largest <= float(values.min()) <= float(values.max()) <= largest
