"""Sizes, shapes and counts: round them, check them and format them."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from tilerank.errors import ArgumentError

KiB, MiB, GiB = 2**10, 2**20, 2**30


def format_size(size: float) -> str:
    return _scaled(size, 1024, ["B", "KiB", "MiB", "GiB", "TiB", "PiB"])


def format_flops(flops: float) -> str:
    return _scaled(flops, 1000, ["FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP", "PFLOP", "EFLOP"])


def format_shape(shape: Sequence[int]) -> str:
    return " × ".join(f"{length:,}" for length in shape) or "scalar"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('ss') else 's'}"


def format_table(rows: list[list[str]], pad: Callable[[str, int], str] = str.ljust) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(pad, row, widths)).rstrip() for row in rows]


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
