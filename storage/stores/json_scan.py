"""Finding the members of a JSON object without parsing it or holding it in memory."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tilerank.units import KiB

_BLOCK = 256 * KiB
"""The bytes that are scanned at once."""
_NAME = re.compile(rb'\s*"([^"\\]*(?:\\.[^"\\]*)*)"\s*:')
_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1


def json_members(read: Callable[[range], bytes], span: range) -> Iterator[tuple[str, range]]:
    """Yield the name and the value's byte range of each member of the object in `span`."""
    depth, quoted, escaped, name, start = 0, False, False, None, 0
    for offset in span[::_BLOCK]:
        data = read(range(offset, span.stop)[: _BLOCK + 4 * KiB])
        text = (b"\\" * escaped + data[:_BLOCK]).replace(b"\\\\", b"  ").replace(b'\\"', b"  ")
        codes = np.frombuffer(text[escaped:], np.uint8)
        inside = np.logical_xor.accumulate(codes == ord('"')) ^ quoted
        steps = _STEPS[codes] * ~inside
        depths = depth + steps.cumsum(dtype=np.int32)
        begins = (depths == 1) & ((steps > 0) | ((codes == ord(",")) & ~inside))
        for at in np.flatnonzero(begins | ((depths == 0) & (steps < 0))).tolist():
            if name is not None:
                yield name, range(start, offset + at)
            found = _NAME.match(data, at + 1)
            name, start = (found[1].decode(), offset + found.end()) if found else (None, 0)
        depth, quoted, escaped = int(depths[-1]), bool(inside[-1]), text.endswith(b"\\")
    if depth or quoted:
        raise ValueError("it is cut short")


def read_member(read: Callable[[range], bytes], span: range, name: str) -> Any:
    """Parse one small member of the JSON object in a span, or return None if it has none."""
    value = next((value for found, value in json_members(read, span) if found == name), None)
    return None if value is None else json.loads(read(value[:_BLOCK]))
