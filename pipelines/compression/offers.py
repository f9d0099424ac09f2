"""The ways in which one block could be stored, each with its size and its measured error.

Errors are measured on the bytes that would be stored, against the block itself. Whatever offers
are taken later, the error of the whole is then known without another look at the matrix.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import frexp, ldexp, sqrt
from typing import Any

import numpy as np

from tilerank.buffers import Array, DType, Shape, copy_into, mirrored, real_view, scale
from tilerank.cluster.device import Device
from tilerank.pipelines.compression.goal import Aim
from tilerank.pipelines.compression.svd import (
    EPSILON,
    MARGIN,
    Decomposer,
    Decomposition,
    squared_norm,
)
from tilerank.storage.bllr import records
from tilerank.storage.bllr.records import COLUMNS, DENSE, EXPONENT, ORIGINAL, WIDTHS, Terms

OFFER = np.dtype(
    [
        ("block", "<i8"),  # Its position in the grid, row by row.
        ("entry", "<i2", COLUMNS),  # Of the index.
        ("scale", "<i2"),  # The next three are squares, in units of 4 to this power.
        ("norm", "<f8"),
        ("error", "<f8"),
        ("bound", "<f8"),  # The error, with all that evaluating the factors could add.
        ("size", "<i8"),  # The offer is this many bytes from the start of a record.
        ("part", "<i4", 2),  # The record's place in scratch, and its checksum.
        ("start", "<i8"),
        ("length", "<i8"),
        ("checksum", "<u8"),
    ],
    align=True,
)

_ROUNDING = {width: 0.18 * (float(np.finfo(f"f{width}").eps) / 2) ** 2 for width in WIDTHS}
"""The mean squared relative error of rounding to each width. It guides; it proves nothing."""
_NOTHING = np.empty(0, np.uint8)


class NotFiniteBlockError(Exception):
    pass


def normalised(raw: Array, out: Array, triangle: bool) -> tuple[int, float]:
    """Copy a block to double precision, scaled so that no square overflows or underflows.

    Returns the power of two that it was divided by, and its squared norm after that.
    """
    copy_into(out, raw)
    norm = squared_norm(out)
    if triangle and np.isfinite(out).all():
        norm = squared_norm(mirrored(out))
    if 1e-100 < norm < 1e100:
        return 0, norm
    largest = _largest(out)
    if not np.isfinite(largest):
        raise NotFiniteBlockError
    exponent = frexp(largest)[1]
    return exponent, squared_norm(scale(out, -exponent))


@dataclass
class Block:
    raw: Array
    values: Array
    """A buffer of the same shape in double precision, as is `spare`."""
    spare: Array
    triangle: bool
    """Whether it lies on the diagonal of a symmetric matrix."""
    device: Device[Any]

    def __post_init__(self) -> None:
        self.exponent, self.norm = normalised(self.raw, self.values, self.triangle)
        self.dtype: DType = self.raw.dtype
        self.shape: Shape = self.raw.shape[0], self.raw.shape[1]
        self.numbers = int(records.dense_numbers(*self.shape, self.triangle))

    def offers(self, aim: Aim | None, position: Shape) -> Iterator[tuple[Array, Array]]:
        """Records, each with a table of the offers that are starts of it."""
        if aim is None or aim.rank is None:
            yield _NOTHING, self._table([0], [self.norm], exact=True)
        if aim is None:
            return
        rng = np.random.default_rng([aim.seed, *position])
        decomposer = Decomposer(self.values, self.norm, self.spare, rng, self.device)
        if aim.rank is not None:
            yield self._fixed_rank(decomposer, min(aim.rank, *self.shape), aim.width)
            return
        per_entry = 2.0 ** min(2 * (aim.level - self.exponent), 900)
        share, ceiling = per_entry * self.raw.size, (per_entry or 5e-324) * aim.reach
        if self.norm <= share / MARGIN:
            return
        widths = self._dense_widths(aim.width, ceiling)
        enough = next((w for w in widths if self._rounding(w) <= share), widths[-1])
        dense = int(records.dense_bytes(self.numbers, self.dtype, enough))
        width = self._own_width() if enough == ORIGINAL else enough
        most = dense // records.term_bytes(*self.shape, self.dtype, aim.width or width)
        smallest = float("inf")
        if found := decomposer.to_accuracy(share, ceiling, most):
            found = decomposer.symmetrised(found) if self.triangle else found
            record, table = self._low_rank(found, share, aim.width, 2 * dense)
            yield record, table
            smallest = table["size"][table["bound"] <= share].min(initial=2**62)
        for width in widths:
            if records.dense_bytes(self.numbers, self.dtype, width) >= smallest:
                break
            record, table = self._dense(width)
            yield record, table
            if table["bound"][0] <= share / MARGIN:
                break

    def _own_width(self) -> int:
        return max(2, self.dtype.itemsize // records.parts(self.dtype))

    def _rounding(self, width: int) -> float:
        return _ROUNDING.get(width, 0.0) * self.norm

    def _dense_widths(self, fixed: int | None, ceiling: float) -> list[int]:
        """From the narrowest that could be of use."""
        own = self._own_width()
        if fixed:
            return [ORIGINAL if fixed == own and self.dtype.kind in "fc" else fixed]
        # Values that came from a narrower type, or are small integers, round without error.
        exact = [w for w in (2, 4) if w < own and self._first_row_fits(w)]
        narrower = [w for w in (2, 4) if w < own and (w in exact or self._rounding(w) <= ceiling)]
        return [*narrower, ORIGINAL]

    def _first_row_fits(self, width: int) -> bool:
        row = real_view(self.values)[0, :8]
        return bool((row.astype(f"f{width}") == row).all())

    def _fixed_rank(
        self, decomposer: Decomposer, rank: int, width: int | None
    ) -> tuple[Array, Array]:
        found = decomposer.to_rank(rank)
        found = decomposer.symmetrised(found) if self.triangle else found
        # The matrix's own rounding is as good as factors need be.
        error = max(found.errors()[rank], 200 * self._rounding(max(4, self._own_width())))
        error = error if self.dtype.kind in "fc" else found.errors()[rank]
        terms = Terms(*(array[:rank] for array in found.terms))
        record, table = self._rounded(terms, _counts(terms.s, error / 80, width))
        return record, table[-1:]

    def _low_rank(
        self, found: Decomposition, share: float, width: int | None, most_bytes: int
    ) -> tuple[Array, Array]:
        errors = found.errors()
        rank = max(1, int(np.count_nonzero(errors[:-1] > share / MARGIN)))
        allowance = max(share - errors[rank], share / 10) / 3
        narrowest = records.term_bytes(*self.shape, self.dtype, width or 2)
        terms = Terms(
            *(array[: max(1, min(rank, most_bytes // narrowest))] for array in found.terms)
        )
        return self._rounded(terms, _counts(terms.s, allowance, width))

    def _rounded(self, terms: Terms, counts: tuple[int, ...]) -> tuple[Array, Array]:
        """The record, and the error of every start of it.

        With E the error of all the terms, leaving out the terms T makes it ‖E‖² + 2⟨E, T⟩ + ‖T‖².
        All three are as small as the error itself, so nothing cancels.
        """
        record = records.encode_terms(terms, counts)
        u, s, v = records.decode_terms(record, counts, self.raw.shape, self.values.dtype)
        u *= -s[:, None]
        np.copyto(rest := self.spare, self.values)
        self.device.gemm(u.T, v, rest)
        crossed = np.einsum("ij,ij->i", u.conj() @ rest, v.conj()).real
        products = ((u.conj() @ u.T) * (v.conj() @ v.T)).real
        added = 2 * (np.triu(products).sum(axis=1) - crossed) - products.diagonal()
        errors = np.append(added[:0:-1].cumsum()[::-1], 0.0) + squared_norm(rest)
        widths = np.repeat(WIDTHS, counts)
        sizes = records.term_bytes(*self.shape, self.dtype, widths).cumsum()
        table = self._table(sizes, np.maximum(errors, 0))
        table["entry"][:, :DENSE] = (widths[:, None] == WIDTHS).cumsum(axis=0)
        table["entry"][:, EXPONENT] = self.exponent
        return record, table

    def _dense(self, width: int) -> tuple[Array, Array]:
        if width == ORIGINAL:
            record, error, exponent = records.encode_dense(self.raw, width, self.triangle), 0.0, 0
        else:
            # The largest value goes just under the top of half precision.
            shift = frexp(_largest(self.values))[1] - 15
            np.copyto(rest := self.spare, self.values)
            record = records.encode_dense(scale(rest, -shift), width, self.triangle)
            rest -= records.decode_dense(
                record, width, self.triangle, rest.shape, self.dtype, rest.dtype
            )
            error, exponent = ldexp(squared_norm(rest), 2 * shift), self.exponent + shift
        table = self._table([len(record)], [error], exact=width == ORIGINAL)
        table["entry"][:, DENSE], table["entry"][:, EXPONENT] = width, exponent
        return record, table

    def _table(self, sizes: Any, errors: Any, exact: bool = False) -> Array:
        table = np.zeros(len(sizes), OFFER)
        table["scale"], table["norm"], table["size"] = self.exponent, self.norm, sizes
        table["error"] = table["bound"] = errors
        if not exact:  # Two sums of the terms in double precision: ours, and the user's.
            rounding = (3 + sqrt(len(sizes))) * EPSILON * sqrt(self.norm)
            underflow = ldexp(sqrt(self.raw.size) * len(sizes), -1074 - self.exponent)
            table["bound"] = np.square(np.sqrt(table["error"]) + (rounding + underflow))
        return table


def _counts(s: Array, allowance: float, fixed: int | None) -> tuple[int, ...]:
    """How many terms take each width, if each narrower type may add about `allowance`."""
    if fixed:
        return tuple(len(s) * (width == fixed) for width in WIDTHS)
    tails = 2 * np.square(s)[::-1].cumsum()
    halves, singles = tails.searchsorted(
        [allowance / _ROUNDING[2], allowance / _ROUNDING[4]], "right"
    )
    return len(s) - int(singles), int(singles - halves), int(halves)


def _largest(values: Array) -> float:
    """NaN if there is any."""
    return float(np.maximum(real_view(values).max(), -real_view(values).min()))
