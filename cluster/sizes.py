"""Parse the memory sizes that users give."""

import re
from contextlib import suppress
from numbers import Real

from tilerank.errors import ArgumentError

_SIZE = re.compile(r"(\d{1,20}(\.\d{0,20})?|\.\d{1,20})\s*[a-zA-Z]*")
"""Dask alone would also accept "", "MB", "1e3" and "1 5GB"."""


def parse_size(size: int | str, name: str = "memory") -> int:
    """Return a size in bytes. As in Dask, "2GiB" is binary, and "2GB" or "2G" is decimal."""
    value = float(size) if isinstance(size, Real) and not isinstance(size, bool) else 0
    if isinstance(size, str) and _SIZE.fullmatch(size.strip()):
        from dask.utils import parse_bytes

        with suppress(ValueError):
            value = parse_bytes(size.strip())
    if not 1 <= value < 2**63:
        raise ArgumentError(
            f"{name}={size!r} is not a size. Give a positive number of bytes, "
            "or a string such as '512MiB' or '2GiB'."
        )
    return int(value)
