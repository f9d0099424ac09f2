"""Round the factors of a stack of blocks, and offer every truncation and the dense forms.

Errors are measured on the values that would be stored, against the block itself. Whatever offers
are taken later, the error of the whole is then known without another look at the matrix.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import frexp, ldexp, prod, sqrt
from typing import Any

import numpy as np

from tilerank.buffers import Array, DType, Shape, mirrored, real_view, scale
from tilerank.caching import cached_property
from tilerank.cluster import lapack
from tilerank.cluster.cpu import CPU
from tilerank.cluster.device import Device, Resident
from tilerank.pipelines.compression.candidate_table import OFFER, CandidateTable
from tilerank.pipelines.compression.goal import Aim
from tilerank.pipelines.compression.svd import (
    EPSILON,
    MARGIN,
    Decomposer,
    Decomposition,
    remainder,
    tails,
)
from tilerank.storage.stores.bllr import records
from tilerank.storage.stores.bllr.records import DENSE, EXPONENT, ORIGINAL, WIDTHS

ROUNDING = {width: 0.18 * (float(np.finfo(f"f{width}").eps) / 2) ** 2 for width in WIDTHS}
"""The mean squared relative error of rounding to each width. It is a guide, and not a bound."""


@dataclass
class Stack:
    """Blocks of one shape, which are decomposed together and add their offers to a table.

    A block's norm in `norms` is not finite only if one of its values is not.
    """

    raw: Array
    numbers: Array
    """Their positions in the grid, row by row."""
    buffers: Sequence[Array]
    """Three stacks of the same shape, in double precision."""
    triangle: bool
    """Whether they lie on the diagonal of a symmetric matrix."""
    weight: int
    """How often each block counts: twice if it also stands for its mirror image, or else once."""
    candidates: CandidateTable
    device: Device
    resident: Resident = None
    """The blocks in double precision, if a GPU has made them. `raw` is then filled on demand."""

    def __post_init__(self) -> None:
        self.shape: Shape = self.raw.shape[1], self.raw.shape[2]
        self.dtype: DType = self.raw.dtype
        self.own_width = max(2, self.dtype.itemsize // records.parts(self.dtype))
        self.exponents = np.zeros(len(self.raw), int)
        self.values, *self.spares = self.buffers
        self.absent: set[int] = set()
        if self.resident is not None:
            self.norms = self.device.squared_norms(self.resident)
            if _is_moderate(self.norms).all():
                self.values, self.absent = self.raw, set(range(len(self.raw)))
                return
            self.raw[...], self.resident = self.device.download(self.resident), None
        if self.dtype == self.values.dtype and not self.triangle:
            self.norms = CPU.squared_norms(self.raw)
            if _is_moderate(self.norms).all():
                self.values = self.raw
                return
        self.values[...] = self.raw
        for block in self.values if self.triangle and np.isfinite(self.values).all() else ():
            mirrored(block)
        # A power of two keeps squares from overflowing and underflowing.
        for k in np.flatnonzero(~_is_moderate(CPU.squared_norms(self.values))):
            self.exponents[k] = frexp(_largest(self.values[k]))[1]
            scale(self.values[k], -self.exponents.item(k))
        self.norms = CPU.squared_norms(self.values)

    def offer(self, aim: Aim | None) -> None:
        """Add the blocks' offers. Without an aim, only that of rank 0 is added, for its norm."""
        if aim is None or aim.rank is None:
            nothing = self._table(np.arange(len(self.raw)), 0, self.norms[:, None], exact=True)
            self.candidates.add(nothing, [b""] * len(nothing))
        if aim is None:
            return
        seeds = [(aim.seed, number) for number in self.numbers.tolist()]
        device = self.device
        self.resident = device.upload(self.values) if self.resident is None else self.resident
        self.rooms = [device.spare(spare) for spare in self.spares]
        decomposer = Decomposer(self.resident, self.norms, self.rooms, seeds, device)
        if aim.rank is None:
            self._for_level(decomposer, aim)
            return
        rank = min(aim.rank, *self.shape)
        for found in decomposer.to_rank(rank):
            found = decomposer.symmetrised(found) if self.triangle else found
            errors = found.errors()[:, rank]
            if self.dtype.kind in "fc":  # Factors need be no finer than the matrix's own rounding.
                own = ROUNDING[max(4, self.own_width)] * self.norms[found.which]
                errors = np.maximum(errors, 200 * own)
            widths = term_widths(found.terms.s, np.full(len(errors), rank), errors / 80, aim.width)
            table, stored = self._rounded(found, widths)
            self.candidates.add(table[:, rank - 1 : rank], stored)

    def _fetch(self, k: int) -> None:
        """Download block k, if only the GPU has it so far."""
        if k in self.absent:
            self.absent.remove(k)
            self.raw[k] = self.device.download(self.resident[k])

    def _for_level(self, decomposer: Decomposer, aim: Aim) -> None:
        per_entry = np.exp2(np.clip(2 * (aim.level - self.exponents), -900, 900))
        shares, ceilings = per_entry * prod(self.shape), per_entry * aim.reach
        which = np.flatnonzero(self.norms > shares / MARGIN)
        if not len(which):
            return
        hopeful = which[[not self._has_full_rank(k, ceilings[k]) for k in which.tolist()]]
        smallest = self._offer_low_rank(decomposer, aim, hopeful, shares, ceilings)
        for k in which.tolist():
            if smallest[k] > self._entries:  # Otherwise no dense form could be smaller.
                self._offer_dense(k, aim.width, shares[k], ceilings[k], smallest[k])

    def _has_full_rank(self, k: int, ceiling: float) -> bool:
        """Whether half of a diagonal block's eigenvalues are sure to exceed the ceiling together.

        Cholesky's method shows that many times faster than a search for its rank would.
        """
        is_worth_testing = self.triangle and self.dtype.kind != "c" and self.shape[0] > 128
        if not (is_worth_testing and ceiling < self.norms[k]):
            return False
        self._fetch(k)
        np.copyto(shifted := self.spares[0][k], self.values[k])
        shifted.ravel()[:: len(shifted) + 1] -= sqrt(2 * ceiling / len(shifted))
        return lapack.potrf(shifted) == len(shifted)

    def _offer_low_rank(
        self, decomposer: Decomposer, aim: Aim, which: Array, shares: Array, ceilings: Array
    ) -> Array:
        """Add the low-rank offers, and return each block's smallest size that keeps its share."""
        # Past the rank `most`, a block is smaller dense, in the narrowest type that serves.
        enough = np.full(len(shares), aim.width or self.own_width)
        for width in (w for w in (4, 2) if w < self.own_width and not aim.width):
            enough[ROUNDING[width] * self.norms <= shares] = width
        dense = records.dense_bytes(self._entries, self.dtype, enough)
        most = dense // records.term_bytes(*self.shape, self.dtype, enough)
        smallest = np.full(len(shares), np.inf)
        for found in decomposer.to_accuracy(which, shares, ceilings, most) if len(which) else ():
            found = decomposer.symmetrised(found) if self.triangle else found
            at, errors = found.which, found.errors()
            ranks = np.count_nonzero(errors[:, :-1] > shares[at, None] / MARGIN, axis=1)
            left = errors[np.arange(len(at)), ranks]
            allowances = np.maximum(shares[at] - left, shares[at] / 10) / 3
            widths = term_widths(found.terms.s, np.maximum(1, ranks), allowances, aim.width)
            sizes = records.term_bytes(*self.shape, self.dtype, widths).cumsum(axis=1)
            widths[:, 1:] *= sizes[:, 1:] <= 2 * dense[at, None]
            table, stored = self._rounded(found, widths)
            self.candidates.add(table, stored, widths > 0)
            good = (table["bound"] <= self.weight * shares[at, None]) & (widths > 0)
            smallest[at] = np.where(good, table["size"], np.inf).min(axis=1)
            for widest in (4, 2) if aim.narrower and not aim.width else ():
                if (wider := widths[:, 0] > widest).any():
                    capped = np.minimum(widths[wider], widest)
                    self.candidates.add(*self._rounded(found.only(wider), capped), capped > 0)
        return smallest

    def _offer_dense(
        self, k: int, fixed: int | None, share: float, ceiling: float, smallest: float
    ) -> None:
        """Offer block k in ever wider types, until one is good enough or low rank is smaller."""
        self._fetch(k)
        for width in self._dense_widths(k, fixed, ceiling):
            if records.dense_bytes(self._entries, self.dtype, width) >= smallest:
                break
            if self._dense(k, width) <= share / MARGIN:
                break

    @cached_property
    def _entries(self) -> int:
        return int(records.dense_numbers(*self.shape, self.triangle))

    def _dense_widths(self, k: int, fixed: int | None, ceiling: float) -> list[int]:
        """List the widths in which block k could be worth storing dense, the narrowest first."""
        if fixed:
            return [ORIGINAL if fixed == self.own_width and self.dtype.kind in "fc" else fixed]
        # Values that came from a narrower type, or are small integers, round without error.
        few = real_view(self.values[k])[0, :8]
        narrower = [
            width
            for width in (2, 4)
            if ROUNDING[width] * self.norms[k] <= ceiling or (few.astype(f"f{width}") == few).all()
        ]
        return [*(width for width in narrower if width < self.own_width), ORIGINAL]

    def _rounded(self, found: Decomposition, widths: Array) -> tuple[Array, list[bytes]]:
        """Round the terms, and return an offer for each rank of each block, and the records."""
        stored, errors = self._encoded(found, widths)
        sizes = records.term_bytes(*self.shape, self.dtype, widths).cumsum(axis=1)
        table = self._table(found.which, sizes, errors)
        table["entry"][..., :DENSE] = (widths[..., None] == WIDTHS).cumsum(axis=1)
        table["entry"][..., EXPONENT] = self.exponents[found.which, None]
        return table, stored

    def _encoded(self, found: Decomposition, widths: Array) -> tuple[list[bytes], Array]:
        """Return the records, and the errors of keeping 1, 2, ... or all of their terms.

        With E the error of all the terms, leaving out the terms T makes it ‖E‖² + 2⟨E, T⟩ + ‖T‖².
        All three are as small as the error itself, so nothing cancels.
        """
        stored, (u, s, v) = records.encode_terms(found.terms, widths)
        device = self.device
        u, v = device.upload(u * s[..., None]), device.upload(v)
        rest = remainder(self.resident, found.which, u.mT, v, self.rooms[0], device.xp)
        crossed = device.download((v.conj() * (u.conj() @ rest)).sum(axis=2)).real
        products = device.download((u.conj() @ u.mT) * (v.conj() @ v.mT)).real
        added = 2 * (np.triu(products).sum(axis=2) + crossed) - products.diagonal(0, 1, 2)
        return stored, np.maximum(0, tails(added)[:, 1:] + device.squared_norms(rest)[:, None])

    def _dense(self, k: int, width: int) -> float:
        """Offer block k dense in that width, and return the bound on its squared error."""
        if width == ORIGINAL:
            record = records.encode_dense(self.raw[k], width, self.triangle)
            error = 0.0
            exponent = 0
        else:
            # The largest value goes just under the top of half precision.
            shift = frexp(_largest(self.values[k]))[1] - 15
            np.copyto(rest := self.spares[0][0], self.values[k])
            record = records.encode_dense(scale(rest, -shift), width, self.triangle)
            kept = records.decode_dense(
                record, width, self.triangle, self.shape, self.dtype, rest.dtype
            )
            rest -= mirrored(kept) if self.triangle else kept
            error = ldexp(CPU.squared_norms(rest[None])[0], 2 * shift)
            exponent = self.exponents[k] + shift
        table = self._table(np.array([k]), len(record), np.array([[error]]), width == ORIGINAL)
        table["entry"][..., DENSE], table["entry"][..., EXPONENT] = width, exponent
        self.candidates.add(table, [record.tobytes()])
        return float(table["bound"].item()) / self.weight

    def _table(self, which: Array, sizes: Any, errors: Array, exact: bool = False) -> Array:
        table, bounds = np.zeros(errors.shape, OFFER), errors
        norms, exponents = self.norms[which, None], self.exponents[which, None]
        if not exact:  # The terms are summed twice in double precision: by us, and by the user.
            terms = np.arange(1, errors.shape[1] + 1)
            rounding = (3 + np.sqrt(terms)) * EPSILON * np.sqrt(norms)
            underflow = np.ldexp(sqrt(prod(self.shape)) * terms, -1074 - exponents)
            bounds = np.square(np.sqrt(errors) + rounding + underflow)
        table["block"], table["scale"], table["size"] = self.numbers[which, None], exponents, sizes
        for name, values in (("norm", norms), ("error", errors), ("bound", bounds)):
            table[name] = self.weight * values
        return table


def term_widths(s: Array, ranks: Array, allowances: Array, fixed: int | None) -> Array:
    """Choose the bytes of each term's float type, or 0 for the terms past the rank.

    Rounding to each narrower type may add a squared error of about the block's allowance.
    """
    kept = np.arange(s.shape[1]) < ranks[:, None]
    exposed, widths = 2 * tails(np.square(s) * kept)[:, :-1], np.full(s.shape, fixed or 8)
    for width in () if fixed else (4, 2):
        widths[ROUNDING[width] * exposed <= allowances[:, None]] = width
    widths[~kept] = 0
    return widths


def _is_moderate(norms: Array) -> Array:
    return (norms > 1e-100) & (norms < 1e100)


def _largest(values: Array) -> float:
    return float(max(real_view(values).max(), -real_view(values).min()))
