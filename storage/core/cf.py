"""Packed and missing values, decoded as the CF conventions of netCDF and xarray say."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilerank.buffers import Array, DType, pieces
from tilerank.errors import DoesNotFitError, FormatError
from tilerank.storage.core.source import Source

ATTRIBUTES = "_FillValue", "missing_value", "scale_factor", "add_offset", "_Unsigned"
_AS_STORED = "pass decode=False (--no-decode) for the values as they are stored"
_DEFAULT_FILLS = {
    **{"i2": -32767, "i4": -2147483647, "i8": -9223372036854775806},
    **{"u2": 65535, "u4": 4294967295, "u8": 18446744073709551614},
    **dict.fromkeys(("f4", "f8"), 9.969209968386869e36),
}
"""What netCDF leaves where nothing was written. For bytes, its default is an ordinary value."""


@dataclass(frozen=True)
class Decoding:
    """value = stored × scale + offset, unless the stored value is one of the missing."""

    stored: DType
    meant: DType
    """The stored type, with the sign that `_Unsigned` gives it."""
    dtype: DType
    missing: tuple[Any, ...]
    scale: float
    offset: float
    doubtful: int | None = None
    """netCDF's default fill among integers, which xarray writes and reads as a number."""

    @staticmethod
    def of(
        attributes: Mapping[str, Any], stored: DType, name: str, is_netcdf: bool = False
    ) -> Decoding | None:
        """The decoding that a variable's attributes call for, or None if they call for none."""
        if stored.kind == "b":
            return None
        numbers = {a: _numbers(attributes[a]) for a in ATTRIBUTES[:4] if a in attributes}
        packing = {a: numbers.pop(a) for a in ("scale_factor", "add_offset") if a in numbers}
        for attribute, values in packing.items():
            if values.size != 1 or not np.isfinite(values[0]) or values.dtype.kind == "c":
                raise FormatError(
                    f"The {attribute} of {name} is not one finite number. Correct it, or "
                    f"{_AS_STORED}."
                )
        scale = float(packing.get("scale_factor", [1])[0])
        offset = float(packing.get("add_offset", [0])[0])
        is_packed, meant = (scale, offset) != (1, 0), _signed(stored, attributes.get("_Unsigned"))
        missing = _as_stored(
            [v for values in numbers.values() for v in values.tolist()], stored, meant
        )
        is_float = stored.kind == "f" or is_packed or missing
        doubtful = None
        if is_netcdf and is_float and not len(numbers.get("_FillValue", ())) and meant == stored:
            default = _as_stored(filter(None, [_DEFAULT_FILLS.get(stored.str[1:])]), stored, meant)
            doubtful = min(default - missing, default=None) if stored.kind in "iu" else None
            missing |= default
        dtype = np.result_type(meant, "f4") if missing and meant.kind in "iu" else meant
        if is_packed:  # As in xarray, single precision needs a scale_factor of that type.
            is_single = "scale_factor" in packing and all(v.dtype == "f4" for v in packing.values())
            dtype = np.result_type(meant, "f4" if is_single else "f8")
        if not (is_packed or missing or meant != stored):
            return None
        markers = tuple(sorted(missing, key=str))
        return Decoding(stored, meant, dtype, markers, scale, offset, doubtful)

    def __str__(self) -> str:
        steps = [f"as {self.meant}"] * (self.meant != self.stored)
        steps += [f"times {self.scale:.7g}"] * (self.scale != 1)
        steps += [f"plus {self.offset:.7g}"] * (self.offset != 0)
        steps += [f"{value:.7g} as NaN" for value in self.missing]
        return f"decoded {self.stored} by its CF attributes ({', '.join(steps)})"

    def __call__(self, values: Array, name: str) -> Array:
        """Decode stored values, perhaps in place. They may come in any dtype that holds them."""
        values = values if self.dtype.kind == "c" else values.real
        if self.meant != self.stored:
            values = values.astype(self.stored).view(self.meant)
        values = values.astype(self.dtype, copy=False)
        for value in self.missing:
            np.copyto(values, np.nan, where=values == self.dtype.type(value))
        is_packed = (self.scale, self.offset) != (1, 0)
        is_long = self.stored.kind in "iu" and self.stored.itemsize == 8
        try:
            if is_long and self.missing and not is_packed and (abs(values) >= 2**53).any():
                raise FloatingPointError
            if is_packed:
                with np.errstate(all="ignore", over="raise"):
                    values *= self.scale
                    values += self.offset
        except FloatingPointError:
            raise DoesNotFitError(
                f"A decoded value of {name} does not fit {self.dtype}. To decode it yourself, "
                f"{_AS_STORED}."
            ) from None
        return values


class Decoded(Source):
    """A source with a CF decoding applied in the caller's buffer, so at no cost in memory."""

    def __init__(self, source: Source, decoding: Decoding) -> None:
        self.source, self.decoding, self.dtype = source, decoding, decoding.dtype
        self.shape, self.profile, self.name = source.shape, source.profile, source.name
        self.key, self.paths, self.in_memory = (source, decoding), source.paths, source.in_memory
        self.note, self._doubtful = f"{source.name}: {decoding}", decoding.doubtful

    def read_into(self, rows: range, cols: range, out: Array, workspace: Array) -> None:
        self.source.read_into(rows, cols, out, workspace)
        for piece in pieces(out.shape):
            if (fill := self._doubtful) and (out[piece] == fill).any():
                self._doubtful = None
                logging.getLogger("tilerank").warning(
                    f"{self.name} holds {fill}, which is read as NaN because netCDF leaves it "
                    "where nothing was written. If it is a number, as xarray takes it, write the "
                    f"variable with another _FillValue, or {_AS_STORED}."
                )
            out[piece] = self.decoding(out[piece], self.name)

    def identity(self) -> str | None:
        return (found := self.source.identity()) and f"{found}:{self.decoding!r}"

    def absent(self) -> str:
        counted, _, fill = (note := self.source.absent()).rpartition(" the fill value ")
        with suppress(ValueError, OverflowError):
            value = self.decoding(np.array([fill]).astype(self.decoding.stored), self.name)[0]
            return f"{counted} {'NaN' if np.isnan(value) else value}, the decoded fill value"
        return note and f"{note}, which is then decoded"


def decoded(source: Source, attributes: Mapping[str, Any], is_netcdf: bool = False) -> Source:
    decoding = Decoding.of(attributes, source.dtype, source.name, is_netcdf)
    return Decoded(source, decoding) if decoding else source


def _numbers(value: Any) -> Array:
    """Return the numbers in an attribute, even those spelled as text, and nothing else of it."""
    with suppress(ValueError):
        if (values := np.ravel(value)).dtype.kind in "iufc":
            return values
    found = []
    for item in np.array(value, object).ravel():
        with suppress(TypeError, ValueError):
            found.append(float(item))
    return np.array(found)


def _signed(stored: DType, unsigned: Any) -> DType:
    word = "".join(np.ravel(unsigned).astype(str)).lower()
    kind = {"true": "u", "false": "i"}.get(word)
    return np.dtype(f"{kind}{stored.itemsize}") if kind and stored.kind in "iu" else stored


def _as_stored(values: Iterable[Any], stored: DType, meant: DType) -> set[Any]:
    """Convert values to the variable's type, leaving out NaN and any that it cannot hold."""
    found = set()
    for value in (value for value in values if value == value):
        for dtype in (stored, meant):
            with suppress(ArithmeticError, TypeError), np.errstate(over="raise"):
                if stored.kind in "fc" or value == int(value):
                    whole = int(value) if stored.kind in "iu" else value
                    found.add(np.array(whole, dtype).view(meant).item())
    return found
