"""What an error E in a weight costs: Σᵢ gᵢ Eᵢ C Eᵢᵀ, over its rows i.

For a linear layer, C is the second moment of its inputs, and g the Fisher information of each
output. For an embedding, C is that of the gradients at its output, and g follows each token's use.
A wide C is kept as square panels along its diagonal.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import count, takewhile

import numpy as np

from tilerank.buffers import Array, empty, pieces
from tilerank.cluster import lapack
from tilerank.errors import NotFiniteError
from tilerank.pipelines.models.bundles import Bundles
from tilerank.storage.core.grid import as_slice, cut
from tilerank.units import ceil_div

FLOAT = np.dtype("f4")
_DAMPING = 0.01


def panels(columns: int, widest: int) -> list[slice]:
    return [*map(as_slice, cut(range(columns), ceil_div(columns, ceil_div(columns, widest))))]


def factored_panels(name: str, moments: list[Array], tokens: int) -> dict[str, Array]:
    """Factor the panels of C, which are overwritten and removed from the list.

    Each gives the order in which to round its columns, the largest inputs first, and in that order
    the upper triangular U with C = U Uᵀ.

    Each input is damped by its own size, so that an outlying one does not drown the others, and the
    more so the fewer tokens there were.
    """
    found, diagonals = dict[str, Array](), np.concatenate([panel.diagonal() for panel in moments])
    if not np.isfinite(diagonals).all():
        raise NotFiniteError(f"The inputs of {name} are NaN or infinite. Check the model.")
    floor = np.median(diagonals) / 10 or diagonals.mean() / 1000 or 1.0
    for number in range(len(moments)):
        panel = moments.pop(0)
        order, damping = np.argsort(-panel.diagonal()), _DAMPING + len(panel) / tokens / 4
        flipped, back = empty((len(panel), len(panel)), panel.dtype), order[::-1]
        for _ in range(4):
            for rows, _ in pieces(panel.shape, max(2**18, len(panel))):
                flipped[rows] = panel[back[rows]][:, back]
            flipped.ravel()[:: len(panel) + 1] += damping * (flipped.diagonal() + floor)
            if lapack.potrf(flipped) == len(panel):
                break
            damping *= 10
        panel[...] = flipped[::-1, ::-1]
        found |= {f"{name}/{number}/order": order, f"{name}/{number}/root": panel}
        found[f"{name}/{number}/pivots"] = panel.diagonal()[np.argsort(order)]
    return found


@dataclass(frozen=True)
class ErrorMetric:
    """Reads one weight's g and C from a bundle of statistics."""

    statistics: Bundles
    name: str

    @staticmethod
    def arrays(name: str, owner: str, rows: Array) -> Mapping[str, Array]:
        """Name a layer's arrays. Layers with the same inputs keep one C, under their `owner`."""
        return {f"{name}/owner": np.frombuffer(owner.encode(), np.uint8), f"{name}/rows": rows}

    def rows(self) -> Array:
        return self.statistics[f"{self.name}/rows"]

    def pivots(self) -> Array:
        """What the error of each column is multiplied by, once later ones have made up for it."""
        return np.concatenate([self.statistics[f"{panel}/pivots"] for panel in self._panels()])

    def roots(self) -> Iterator[tuple[Array, Array]]:
        """Yield each panel's order of columns, and its U, whose lower triangle is to be ignored."""
        start = 0
        for panel in self._panels():
            order = self.statistics[f"{panel}/order"]
            yield start + order, self.statistics[f"{panel}/root"]
            start += len(order)

    def _panels(self) -> Iterator[str]:
        owner = self.statistics[f"{self.name}/owner"].tobytes().decode()
        names = (f"{owner}/{number}" for number in count())
        return takewhile(lambda name: f"{name}/order" in self.statistics, names)
