"""A width and a rank for every piece of every weight, under a budget of bits."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

import numpy as np

from tilerank.buffers import Array, Shape
from tilerank.errors import UnreachableError
from tilerank.pipelines.compression.allocation import least_error
from tilerank.pipelines.models.streamed.rounding import choices
from tilerank.storage.core.grid import as_slice, cut
from tilerank.storage.core.view import Window
from tilerank.storage.stores.bllr.quantized import BITS, GROUP, layout
from tilerank.units import ceil_div, round_up

PIECE = 2**22
"""About the most entries of a piece. Pieces let common and rare tokens have different widths."""
_RANK_HANDICAP = 1.02
"""Factors take time when decoding, so they must gain at least this much."""


class RowPiece(NamedTuple):
    """Consecutive rows of a weight, which one task fits."""

    number: int
    layer: str
    span: slice
    window: Window

    @property
    def shape(self) -> Shape:
        return self.window.shape


def cut_into_pieces(layer: str, window: Window, first: int) -> list[RowPiece]:
    height = round_up(ceil_div(window.shape[0], ceil_div(window.size, PIECE)), GROUP)
    spans = map(as_slice, cut(range(window.shape[0]), height))
    return [
        RowPiece(number, layer, span, window[span, :]) for number, span in enumerate(spans, first)
    ]


@dataclass(frozen=True)
class BitBudget:
    bits: float
    parameters: int
    pieces: Sequence[RowPiece]
    fixed: int
    """An upper bound on the bytes of the store outside the pieces."""

    @property
    def total(self) -> int:
        return int(self.bits * self.parameters / 8)

    def check(self) -> None:
        least = self.fixed + sum(layout(piece.shape, BITS[0], 0).itemsize for piece in self.pieces)
        if least > self.total:
            raise UnreachableError(
                f"bits={self.bits:g} cannot be reached. With {BITS[0]} bits for every weight, the "
                f"store takes {ceil(800 * least / self.parameters) / 100:g} bits a parameter. Ask "
                "for at least that."
            )

    def spend(self, errors: Sequence[Array], with_ranks: bool = True) -> tuple[list[Shape], float]:
        """Choose each piece's width and rank, and return those and the sum of their errors."""
        offers = [
            (piece.number, bits, rank, layout(piece.shape, bits, rank).itemsize, error)
            for piece, own in zip(self.pieces, errors, strict=True)
            for (bits, rank), error in zip(choices(piece.shape), own, strict=True)
            if with_ranks or not rank
        ]
        numbers, widths, ranks, sizes, costs = np.array(offers).T
        scaled = costs / (costs.max() or 1) * np.where(ranks, _RANK_HANDICAP, 1)
        taken = least_error(numbers, scaled, sizes, self.total - self.fixed)
        return [(int(widths[k]), int(ranks[k])) for k in taken], float(costs[taken].sum())
