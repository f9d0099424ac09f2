"""Sizes, shapes and counts: rounding them, and how users write and read them."""

import operator
import re
from collections.abc import Sequence
from numbers import Real
from typing import Any

from tilerank.errors import ArgumentError

KiB, MiB, GiB = 2**10, 2**20, 2**30

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*(?:([kmgtp])(i?))?b?", re.IGNORECASE)


def parse_size(size: int | str, name: str = "memory") -> int:
    """Bytes in a number or a string. As in Dask, "2GiB" is binary and "2GB" or "2G" decimal."""
    value = 0.0
    if isinstance(size, str):
        if match := _SIZE.fullmatch(size.strip()):
            number, prefix, binary = match.groups()
            power = "kmgtp".index(prefix.lower()) + 1 if prefix else 0
            value = float(number) * (1024 if binary else 1000) ** power
    elif isinstance(size, Real) and not isinstance(size, bool):
        value = float(size)
    if not 1 <= value < 2**63:
        raise ArgumentError(
            f"{name}={size!r} is not a size. Give a positive number of bytes, "
            "or a string such as '512MiB' or '2GiB'."
        )
    return int(value)


def format_size(size: float) -> str:
    return _scaled(size, 1024, ["B", "KiB", "MiB", "GiB", "TiB", "PiB"])


def format_flops(flops: float) -> str:
    return _scaled(flops, 1000, ["FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP", "PFLOP", "EFLOP"])


def format_shape(shape: Sequence[int]) -> str:
    return " × ".join(f"{length:,}" for length in shape) or "scalar"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _scaled(value: float, base: int, units: list[str]) -> str:
    while value >= base and len(units) > 1:
        value, units = value / base, units[1:]
    digits = f"{value:.0f}" if value >= 100 else f"{value:.3g}"
    return f"{digits} {units[0]}"


def ceil_div(length: int, size: int) -> int:
    return -(-length // size)


def round_up(length: int, multiple: int) -> int:
    return ceil_div(length, multiple) * multiple


def whole_number(value: Any, name: str, least: int = 1) -> int:
    try:
        if not isinstance(value, bool) and operator.index(value) >= least:
            return operator.index(value)
    except TypeError:
        pass
    raise ArgumentError(f"{name}={value!r} cannot be used. Give a whole number from {least} up.")
