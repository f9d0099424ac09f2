"""What a block low-rank Cholesky factorization achieved."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tilerank.buffers import Shape
from tilerank.pipelines.compression.report import ESTIMATED
from tilerank.pipelines.engine.report import Report
from tilerank.pipelines.linalg.factor import BlockCholesky
from tilerank.units import format_shape, format_size


@dataclass(frozen=True, repr=False, eq=False)
class CholeskyReport(Report):
    error: float
    """‖K − L Lᴴ‖ / ‖K‖ in the Frobenius norm."""
    estimated: bool
    """Whether that is an estimate, since far blocks came from proxy points, or measured."""
    logdet: float
    logdet_error: float
    """An estimate, from the error and the smallest eigenvalue."""
    bytes_after: int
    blocks: int
    block_shape: Shape
    median_rank: float
    largest_rank: int
    """Of the blocks below the diagonal."""

    @property
    def _results(self) -> dict[str, Any]:
        how = ESTIMATED if self.estimated else "measured"
        return {
            "error": f"{self.error:.3g}, {how}",
            "logdet": f"{self.logdet:.12g}, with an error estimated at {self.logdet_error:.1g}",
            "size": format_size(self.bytes_after),
            "blocks": f"{self.blocks:,} × {self.blocks:,} of {format_shape(self.block_shape)}",
            "ranks": f"median {self.median_rank:,g}, most {self.largest_rank:,}",
        }


def cholesky_report(report: Report, factor: BlockCholesky) -> CholeskyReport:
    store, ranks = factor._store, factor.ranks
    below = ranks[np.tril_indices(len(ranks), -1)] if len(ranks) > 1 else np.zeros(1)
    return CholeskyReport(
        **vars(report),
        error=factor.error,
        estimated=store.header.estimated,
        logdet=factor.logdet,
        logdet_error=factor.logdet_error,
        bytes_after=factor.nbytes,
        blocks=len(ranks),
        block_shape=store.grid.block,
        median_rank=float(np.median(below)),
        largest_rank=int(below.max()),
    )
