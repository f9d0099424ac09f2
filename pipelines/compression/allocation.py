"""Take one offer for each block: the fewest bytes for an error, or the least error for some bytes.

At a price μ, each block takes the offer with the least of (what is minimised + μ · what is
limited). The lowest price that keeps the limit is optimal up to one block's step, and a last pass
spends what that step leaves over. Offers are passed over in batches, never held all at once.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from math import log2, sqrt

import numpy as np

from tilerank.buffers import Array
from tilerank.pipelines.compression.offers import OFFER

Tables = Callable[[], Iterable[Array]]
"""Gives the offers anew for each pass. Those of a block are consecutive, and in one table."""

_BATCH = 2**14
_PRICES = 9
_PASSES = 6
_EXTREME = 330.0
"""The base-2 logarithm of a price beyond any trade of bytes for squared relative error."""


@dataclass(frozen=True)
class Outcome:
    taken: Array
    """One offer for each block."""
    size: float
    error: float
    """Relative to the norm, as is `bound`."""
    bound: float
    magnitude: float
    """The base-2 logarithm of the norm."""
    exhausted: bool
    """Whether every block took the best that it offered, and the limit was still not reached."""


def allocate(tables: Tables, tolerance: float | None = None, size: float | None = None) -> Outcome:
    """With neither limit, each block's last offer. If no choice keeps the limit, the nearest."""
    market = _Market(tables, limit_bytes=size is not None)
    limit = size if size is not None else np.inf if tolerance is None else tolerance**2
    low, high = -_EXTREME, _EXTREME
    least, most = market.totals(np.array([high, low]))
    if most <= limit:
        high = low
    for _ in range(_PASSES if least <= limit < most else 0):
        prices = np.linspace(low, high, _PRICES)
        first = 1 + int(np.count_nonzero(market.totals(prices[1:-1]) > limit))
        low, high = prices[first - 1], prices[first]
    taken = market.choose(low, high, limit)
    error, bound = (sqrt(market.relative(taken, field).sum()) for field in ("error", "bound"))
    total = float(taken["size"].sum())
    return Outcome(taken, total, error, bound, market.magnitude, bool(most <= limit))


class _Market:
    def __init__(self, tables: Tables, limit_bytes: bool) -> None:
        self.tables, self.limit_bytes = tables, limit_bytes
        self.only: Array | None = None
        firsts = [batch[_starts(batch)][["scale", "norm"]] for batch in self._batches()]
        scales, norms = (np.concatenate([f[name] for f in firsts]) for name in ("scale", "norm"))
        self.scale = int(scales[norms > 0].max()) if norms.any() else 0
        self.norm = float(np.ldexp(norms, 2 * (scales.astype(int) - self.scale)).sum())
        self.magnitude = self.scale + log2(self.norm) / 2 if self.norm else -np.inf

    def relative(self, offers: Array, field: str) -> Array:
        values = np.ldexp(offers[field], 2 * (offers["scale"].astype(int) - self.scale))
        shares: Array = values / (self.norm or np.inf)
        return shares

    def totals(self, prices: Array) -> Array:
        """Of what is limited, at each price."""
        totals = np.zeros(len(prices))
        for batch in self._batches():
            starts, (minimised, limited) = _starts(batch), self._terms(batch)
            totals += [limited[_cheapest(minimised, limited, p, starts)].sum() for p in prices]
        return totals

    def choose(self, low: float, high: float, limit: float) -> Array:
        """The offers at the high price, improved first where the low price would differ."""
        slack, picks = limit - self.totals(np.array([high]))[0], []
        for batch in self._batches():
            starts, (minimised, limited) = _starts(batch), self._terms(batch)
            picked, eager = (_cheapest(minimised, limited, p, starts) for p in (high, low))
            slack = _improve(minimised, limited, starts, picked, picked != eager, slack)
            picks.append(picked)
        taken = []
        for batch, picked in zip(self._batches(), picks, strict=True):
            everywhere = np.ones(len(picked), bool)
            slack = _improve(*self._terms(batch), _starts(batch), picked, everywhere, slack)
            taken.append(batch[picked])
        return np.concatenate(taken)

    def _terms(self, batch: Array) -> tuple[Array, Array]:
        """What is minimised, and what is limited."""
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
                yield _joined(waiting)
                waiting, rows, several = [], 0, True
            waiting.append(table)
            rows += len(table)
        yield (last := _joined(waiting))
        self.only = None if several else last


def _joined(tables: list[Array]) -> Array:
    return np.frombuffer(b"".join(table.tobytes() for table in tables), OFFER)


def _starts(batch: Array) -> Array:
    return np.flatnonzero(np.diff(batch["block"], prepend=-1))


def _cheapest(minimised: Array, limited: Array, price: float, starts: Array) -> Array:
    """The position of each block's cheapest offer; of equals, the first."""
    cost = minimised + 2.0**price * limited
    least = np.repeat(np.minimum.reduceat(cost, starts), np.diff(starts, append=len(cost)))
    positions = np.flatnonzero(cost == least)
    return positions[positions.searchsorted(starts)]


def _improve(
    minimised: Array, limited: Array, starts: Array, picked: Array, where: Array, slack: float
) -> float:
    """Move blocks to better offers, the largest gain first, while the slack lasts."""
    lengths = np.diff(starts, append=len(limited))
    current = np.repeat(picked, lengths)
    gains = np.where(limited - limited[current] <= slack, minimised[current] - minimised, 0)
    best = np.maximum.reduceat(gains, starts) * where
    for block in np.argsort(-best, kind="stable")[: np.count_nonzero(best > 0)]:
        span = slice(starts[block], starts[block] + lengths[block])
        extra = limited[span] - limited[picked[block]]
        choice = int(np.argmin(np.where(extra <= slack, minimised[span], np.inf)))
        picked[block], slack = span.start + choice, slack - extra[choice]
    return slack
