"""Fields to numbers. Arrow converts the ordinary ones where they lie, and `words` the rest."""

import cmath
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tilerank.buffers import Array, DType
from tilerank.storage.formats.text import words

_INTEGER = r"^-?[0-9]{1,18}$"
_FRACTION = r"^[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?$"
_EXPONENTS = bytes.maketrans(b"dD", b"ee")
_REMEMBERED = 64


class FieldError(Exception):
    """A field cannot be converted. The arguments are its number and the reason."""


def parsed(data: bytes, starts: Array, ends: Array, dtype: DType, decimal: bytes | None) -> Array:
    data = data.translate(words.SWAPPED) if decimal == b"," else data
    values, rest = np.empty(len(starts), dtype), np.ones(len(starts), bool)
    if dtype.kind != "c" and len(starts):
        values, rest = _ordinary(data, starts, ends, dtype)
    known: dict[bytes, Any] = {}
    for number in map(int, np.flatnonzero(rest)):
        field = data[starts[number] : ends[number]]
        if (found := known.get(field)) is None:
            found = _exactly(field, dtype, number)
            if len(known) < _REMEMBERED:
                known[field] = found
        values[number] = found
    return values


def _ordinary(data: bytes, starts: Array, ends: Array, dtype: DType) -> tuple[Array, Array]:
    """Convert fields with Arrow. Return the values, and a mask of the fields left to parse."""
    is_float = dtype.kind == "f"
    if is_float and (b"D" in data or b"d" in data):
        data = data.translate(_EXPONENTS)
    offsets = np.empty(2 * len(starts) + 1, np.int32)
    offsets[:-1:2], offsets[1::2], offsets[-1] = starts, ends, ends[-1]
    is_empty = starts == ends
    chosen, values = ~is_empty, None
    if is_float or not (b"x" in data or b"X" in data):  # Arrow takes hexadecimal integers.
        with suppress(pa.ArrowInvalid):
            values = _cast(_strings(data, offsets, chosen), dtype)
    if values is None:
        pattern = _FRACTION if is_float else _INTEGER.replace("-?", "-?" * (dtype.kind == "i"))
        chosen = matching(_strings(data, offsets, chosen), pattern)[::2] & chosen
        values = _cast(_strings(data, offsets, chosen), dtype)
    if not is_float:
        return values, ~chosen
    values[is_empty] = np.nan
    if (large := chosen & (np.abs(values) >= 2**53)).any():  # Perhaps rounded, or overflowed.
        whole = matching(_strings(data, offsets, large), r"^[-+]?[0-9]+$")[::2]
        chosen &= ~(large & (whole | np.isinf(values)))
    return values, ~(chosen | is_empty)


def _strings(data: bytes, offsets: Array, chosen: Array) -> Any:
    """View the fields as an Arrow array without copying. The gaps between them are nulls."""
    valid = np.zeros(len(offsets) - 1, bool)
    valid[::2] = chosen
    buffers = np.packbits(valid, bitorder="little"), offsets, data
    return pa.Array.from_buffers(pa.binary(), len(valid), list(map(pa.py_buffer, buffers)))


def _cast(strings: Any, dtype: DType) -> Array:
    """Convert strings to numbers, avoiding `to_numpy`, which imports pandas."""
    found = pc.cast(strings, pa.from_numpy_dtype(dtype), memory_pool=pa.system_memory_pool())
    return np.frombuffer(found.buffers()[1], dtype, len(found))[::2].copy()


def matching(strings: Any, pattern: str) -> Array:
    found = pc.match_substring_regex(strings, pattern, memory_pool=pa.system_memory_pool())
    bits = np.frombuffer(found.buffers()[1], np.uint8)
    return np.unpackbits(bits, count=len(found), bitorder="little").view(bool)


def _exactly(field: bytes, dtype: DType, number: int) -> Any:
    found, rounding = words.value(field), "Write it with a decimal point to have it rounded."
    if found is None or (isinstance(found, complex) and dtype.kind != "c"):
        raise FieldError(number, "is not a number. Correct it, or write NA for a missing value.")
    if dtype.kind in "iu":
        if not isinstance(found, int):
            raise FieldError(
                number, "is not an integer, as this file's values must be. Correct it."
            )
        if not np.iinfo(dtype).min <= found <= np.iinfo(dtype).max:
            raise FieldError(number, f"does not fit {dtype}. {rounding}")
    elif isinstance(found, int):
        if found.bit_length() > 1023 or float(found) != found:
            problem = "is an integer that float64 would round, among fractions or missing values"
            raise FieldError(number, f"{problem}. {rounding}")
    elif cmath.isinf(found) and b"inf" not in field.lower():
        raise FieldError(number, "is too large for float64. Rescale the matrix, or write inf.")
    return found
