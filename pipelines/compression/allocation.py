"""Take one offer for each block: the fewest bytes for an error, or the least error for some bytes.

At a price μ, each block takes the offer with the least of (what is minimised + μ · what is
limited). The lowest price that keeps the limit is optimal up to one block's step, and last passes
spend what that step leaves over. Offers are passed over in batches, never held all at once.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from math import fsum, log2, sqrt

import numpy as np

from tilerank.buffers import Array
from tilerank.pipelines.compression.candidate_table import OFFER, joined

Tables = Callable[[], Iterable[Array]]
"""A function that yields the offers anew for each pass. A block's are adjacent, in one table."""

_BATCH = 2**14
_PRICES = 9
_PASSES = 6
_SPENDING_PASSES = 2
_EXTREME = 330.0
"""The base-2 logarithm of a price beyond any trade of bytes for squared relative error."""


@dataclass(frozen=True)
class Allocation:
    """The offers that were taken, with their total size and error."""

    taken: Array
    """One offer for each block, in the order of the grid."""
    size: float
    error: float
    """The error relative to the matrix's norm. `bound` is relative too."""
    bound: float
    magnitude: float
    """The base-2 logarithm of the norm."""
    exhausted: bool
    """Whether every block took the best that it offered, and the limit was still not reached."""


def allocate(
    tables: Tables, tolerance: float | None = None, size: float | None = None
) -> Allocation:
    """Take one offer for each block, within a relative tolerance or within a size in bytes.

    With neither limit, the smallest offers are taken. If no choice keeps the limit, the nearest is.
    """
    allocator = RankAllocator(tables, limit_bytes=size is not None)
    limit = size if size is not None else np.inf if tolerance is None else tolerance**2
    low, high = -_EXTREME, _EXTREME
    least, most = allocator.totals(np.array([high, low]))
    if most <= limit:
        high = low
    for _ in range(_PASSES if least <= limit < most else 0):
        prices = np.linspace(low, high, _PRICES)
        first = 1 + int(np.count_nonzero(allocator.totals(prices[1:-1]) > limit))
        low, high = prices[first - 1], prices[first]
    taken = allocator.choose(low, high, limit)
    error, bound = (sqrt(allocator.relative(taken, field).sum()) for field in ("error", "bound"))
    total = float(taken["size"].sum())
    return Allocation(taken, total, error, bound, allocator.magnitude, bool(most <= limit))


def least_error(groups: Array, errors: Array, sizes: Array, limit: float) -> Array:
    """Take one option from each group, for the least total error within a limit on their sizes.

    The options of a group are consecutive. Returns the positions of those that were taken.
    """
    table = np.zeros(len(groups), OFFER)
    table["block"], table["error"], table["size"], table["norm"] = groups, errors, sizes, 1
    table["start"] = range(len(table))
    return allocate(lambda: [table], size=limit).taken["start"]


class RankAllocator:
    """Passes over the offers to find what the blocks would take at a given price.

    Prices are given as base-2 logarithms.
    """

    def __init__(self, tables: Tables, limit_bytes: bool) -> None:
        self.tables, self.limit_bytes = tables, limit_bytes
        self.only: Array | None = None
        firsts = joined([batch[_starts(batch)] for batch in self._batches()])
        scales, norms = firsts["scale"], firsts["norm"]
        self.scale = int(scales[norms > 0].max()) if norms.any() else 0
        self.norm = fsum(np.ldexp(norms, 2 * (scales.astype(int) - self.scale)))
        self.magnitude = self.scale + log2(self.norm) / 2 if self.norm else -np.inf

    def relative(self, offers: Array, field: str) -> Array:
        """Return a squared error of each offer, as a share of the matrix's squared norm."""
        values = np.ldexp(offers[field], 2 * (offers["scale"].astype(int) - self.scale))
        shares: Array = values / (self.norm or np.inf)
        return shares

    def totals(self, prices: Array) -> Array:
        """Return the total of the limited quantity that the blocks would take at each price."""
        totals = np.zeros(len(prices))
        for batch in self._batches():
            starts, (minimised, limited) = _starts(batch), self._terms(batch)
            totals += [limited[_cheapest(minimised, limited, p, starts)].sum() for p in prices]
        return totals

    def choose(self, low: float, high: float, limit: float) -> Array:
        """Take the offers at the high price, and spend what they leave of the limit.

        It goes first to the offers at the low price, and then to any that are better.
        """
        taken = self._at(high)
        taken = self._improved(taken, self._at(low), limit)
        for _ in range(_SPENDING_PASSES):
            taken = self._improved(taken, self._affordable(taken, limit), limit)
        return taken[np.argsort(taken["block"])]

    def _at(self, price: float) -> Array:
        return joined([b[_cheapest(*self._terms(b), price, _starts(b))] for b in self._batches()])

    def _affordable(self, taken: Array, limit: float) -> Array:
        """Find each block's best offer, supposing that it alone got all that is left over."""
        used = self._terms(taken)[1]
        most, found, first = used + max(0, limit - fsum(used)), [], 0
        for batch in self._batches():
            starts, (minimised, limited) = _starts(batch), self._terms(batch)
            allowed = np.repeat(
                most[first : first + len(starts)], np.diff(starts, append=len(batch))
            )
            found.append(batch[_least(np.where(limited <= allowed, minimised, np.inf), starts)])
            first += len(starts)
        return joined(found)

    def _improved(self, taken: Array, better: Array, limit: float) -> Array:
        """Swap in the better offers that fit the limit, starting with the largest gain.

        The result does not depend on the order in which the blocks came.
        """
        (old, used), (new, wanted) = self._terms(taken), self._terms(better)
        slack, taken = limit - fsum(used), taken.copy()
        for k in np.lexsort((taken["block"], new - old))[: np.count_nonzero(new < old)].tolist():
            if (extra := wanted[k] - used[k]) <= slack:
                taken[k], slack = better[k], slack - extra
        return taken

    def _terms(self, batch: Array) -> tuple[Array, Array]:
        """Return, for each offer, the quantity that is minimised and the one that is limited."""
        sizes = batch["size"].astype(float)
        if self.limit_bytes:
            return self.relative(batch, "error"), sizes
        return sizes, self.relative(batch, "bound")

    def _batches(self) -> Iterator[Array]:
        if self.only is not None:
            yield self.only
            return
        waiting: list[Array] = []
        rows, several = 0, False
        for table in self.tables():
            if rows >= _BATCH:
                yield joined(waiting)
                waiting, rows, several = [], 0, True
            waiting.append(table)
            rows += len(table)
        yield (last := joined(waiting))
        self.only = None if several else last


def _starts(batch: Array) -> Array:
    return np.flatnonzero(np.diff(batch["block"], prepend=-1))


def _cheapest(minimised: Array, limited: Array, price: float, starts: Array) -> Array:
    """The position of each block's cheapest offer; of equals, the first."""
    return _least(minimised + 2.0**price * limited, starts)


def _least(cost: Array, starts: Array) -> Array:
    least = np.repeat(np.minimum.reduceat(cost, starts), np.diff(starts, append=len(cost)))
    positions = np.flatnonzero(cost == least)
    return positions[positions.searchsorted(starts)]
