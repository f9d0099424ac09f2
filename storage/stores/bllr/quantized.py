"""Some rows of a weight as low-rank factors plus a quantized residual (docs/format.md).

The residual is a level, times its row's scale, times its column's spread. Each group of a row has
evenly spaced levels of its own. From 5 bits up they are integers, so widening to int8 is exact.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tilerank.buffers import Array, DType, Shape, as_bytes
from tilerank.units import ceil_div

GROUP = 64
BITS = (2, 3, 4, 5, 6, 8)
OCTAVE = 16
"""A scale or a spread is one byte, which counts this many steps to each factor of two."""


def layout(shape: Shape, bits: int, rank: int) -> DType:
    """Return the structured dtype of a stored piece, whose rows are padded to whole groups."""
    rows, groups = shape[0], ceil_div(shape[1], GROUP)
    return np.dtype(
        [
            ("unit", "<f4"),
            ("terms", "<f4", (rank,)),
            ("up", "i1", (rows, rank)),
            ("down", "i1", (rank, groups * GROUP)),
            ("scales", "u1", (rows,)),
            ("spreads", "u1", (groups * GROUP,)),
            ("middles", "i1", (rows, groups * (bits < 8))),
            ("steps", "u1", (rows, groups * (bits < 8))),
            ("planes", "u1", (bits, rows, groups * GROUP // 8)),
        ]
    )


def levels(codes: Array, middles: Array, steps: Array, bits: int) -> Array:
    """Decode codes to float32 levels. `middles` and `steps` broadcast against the codes."""
    values: Array = codes - np.float32(2 ** (bits - 1))
    if bits < 8:
        values *= steps * np.float32(2.0**-bits)
        values += middles
    if 4 < bits < 8:
        np.clip(np.rint(values, out=values), -127, 127, out=values)
    return values


def powers(exponents: Array) -> Array:
    """Decode the bytes of scales or spreads to the float32 factors that they stand for."""
    values: Array = np.exp2(exponents / -OCTAVE).astype("f4")
    return values


@dataclass(frozen=True)
class Piece:
    record: Array
    """An array of one item, whose dtype is the piece's `layout`."""

    @staticmethod
    def of(data: Array, shape: Shape, bits: int, rank: int) -> Piece:
        return Piece(data.view(layout(shape, bits, rank)))

    @staticmethod
    def made(codes: Array, bits: int, **fields: Array) -> Piece:
        record = np.zeros(1, layout((len(codes), len(codes.T)), bits, len(fields["terms"])))
        for bit, plane in enumerate(record["planes"][0]):
            plane[...] = np.packbits(codes & (1 << bit), axis=1)
        for name, values in fields.items():
            record[name][0] = values
        return Piece(record)

    def __getitem__(self, field: str) -> Array:
        values: Array = self.record[field][0]
        return values

    @property
    def data(self) -> Array:
        return as_bytes(self.record)

    @property
    def bits(self) -> int:
        return len(self["planes"])

    def codes(self) -> Array:
        codes = np.unpackbits(self["planes"][-1], axis=1)
        for plane in self["planes"][-2::-1]:
            codes += codes
            codes += np.unpackbits(plane, axis=1)
        return codes

    def levels(self) -> Array:
        codes = self.codes()
        groups = codes.reshape(len(codes), -1, GROUP)
        found = levels(groups, self["middles"][..., None], self["steps"][..., None], self.bits)
        return found.reshape(codes.shape)
