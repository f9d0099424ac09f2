"""What a compression achieved, and by which means."""

from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from tilerank.buffers import Array, Shape
from tilerank.pipelines.engine.report import Report
from tilerank.storage.fs.paths import Place, stored_size
from tilerank.storage.stores.bllr.store import FactorStore
from tilerank.units import count, format_shape, format_size

ESTIMATED = "estimated, since far blocks came from proxy points"
_SHOWN = 16
"""The longest side of a rank grid that is printed."""


@dataclass(frozen=True, repr=False, eq=False)
class CompressionReport(Report):
    error: float
    """Of the stored factors, relative, in the Frobenius norm."""
    bytes_before: int
    bytes_after: int
    """On disk, index and metadata included."""
    ratio_from_rank: float
    ratio_from_types: float
    ratio_from_symmetry: float
    """The product of these three is `ratio`, but for the index and metadata."""
    block_shape: Shape
    ranks: Array
    estimated: bool = False
    """Whether the error is an estimate, since far blocks came from proxy points, or measured."""

    @property
    def ratio(self) -> float:
        return self.bytes_before / self.bytes_after

    def to_dict(self) -> dict[str, Any]:
        return {**super().to_dict(), "ratio": self.ratio, "ranks": self.ranks.tolist()}

    @property
    def _results(self) -> dict[str, str]:
        ranks, shares = self.ranks, [f"{self.ratio_from_rank:.3g}× from rank"]
        shares.append(f"{self.ratio_from_types:.3g}× from narrower types")
        if self.ratio_from_symmetry > 1:
            shares.append(f"{self.ratio_from_symmetry:.3g}× from symmetry")
        sizes = f"{format_size(self.bytes_before)} to {format_size(self.bytes_after)}"
        change = f"{self.ratio:.3g}× smaller" if self.ratio > 1 else "no smaller"
        return {
            "error": f"{self.error:.3g}" + f", {ESTIMATED}" * self.estimated,
            "size": f"{sizes}, {change}",
            "": ", ".join(shares) if ranks.any() else "every block is zero",
            "blocks": f"{format_shape(ranks.shape)} of {format_shape(self.block_shape)}, "
            f"{count(int((ranks == 0).sum()), 'zero block')}",
            "ranks": f"least {ranks.min():,}, median {np.median(ranks):,g}, most {ranks.max():,}",
        }

    def _details(self) -> list[str]:
        lines, ranks = super()._details(), self.ranks
        if max(ranks.shape) <= _SHOWN:
            width, end = len(str(ranks.max())), len(self._results)
            lines[end:end] = [" " * 10 + " ".join(f"{k:{width}}" for k in row) for row in ranks]
        return lines


def compression_report(report: Report, store: FactorStore, place: Place) -> CompressionReport:
    itemsize, entries = store.header.dtype.itemsize, prod(store.grid.shape)
    numbers = store.numbers + store.terms
    whole = stored = int(numbers.sum())
    if store.symmetric:
        sides = store.grid.sides[0].ravel()
        whole += int(np.triu(numbers, 1).sum())
        stored -= int((sides * (sides - 1) // 2)[store.dense.diagonal()].sum())
    before, after, notes = entries * itemsize, stored_size(place), list(report.notes)
    if whole > 0.98 * entries:
        how = " by rank" * (after < before)
        notes.append(f"The matrix did not compress{how}: its blocks do not have low rank.")
    elif after >= before:
        notes.append("The matrix did not compress: the metadata outweighs what was saved.")
    return CompressionReport(
        **{**vars(report), "notes": tuple(notes)},
        error=store.header.error,
        bytes_before=before,
        bytes_after=after,
        ratio_from_rank=entries / max(1, whole),
        ratio_from_types=stored * itemsize / store.nbytes if stored else 1.0,
        ratio_from_symmetry=whole / stored if stored else 1.0,
        block_shape=store.grid.block,
        ranks=store.ranks,
        estimated=store.header.estimated,
    )
