"""From an updated block S to the record of R⁻ᴴ S, where Rᵀ is the factor of its diagonal block."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilerank.buffers import Array
from tilerank.cluster import lapack
from tilerank.cluster.device import Device, Resident
from tilerank.pipelines.cholesky.updates import Sum
from tilerank.pipelines.compression.rank_candidates import term_widths
from tilerank.pipelines.compression.svd import tails
from tilerank.storage.stores.bllr import records
from tilerank.storage.stores.bllr.records import WIDTHS, Terms

_TRUNCATION, _ROUNDING = 0.7, 0.2
"""Their shares of a block's allowance. The second is for each narrow type."""
_TEST_COLUMNS = 4


class Rounded(NamedTuple):
    record: bytes
    entry: tuple[int, ...]
    """Its numbers of terms of each width, and its width if it is dense."""
    error: float = 0.0
    """The square of what it leaves of S, in the Frobenius norm."""


def sketched(
    sums: Sequence[Sum], goal: float, guess: int, rng: np.random.Generator, device: Device
) -> tuple[Terms, float] | None:
    """The SVD of a sum, and its estimated squared error, unless the rank is too high to pay.

    In a QR decomposition of the sketch, each column shows what those before it have missed.
    """
    pairs = [[device.upload(side) for side in each] for each in sums if len(each.left)]
    shape, width = (sums[0].left.shape[1], sums[0].right.shape[1]), guess + 2 * _TEST_COLUMNS
    sketches: list[Resident] = []
    while 2 * (total := width + sum(each.shape[1] for each in sketches)) <= min(shape):
        vectors = device.upload(rng.uniform(-(3**0.5), 3**0.5, (shape[1], width)))
        sketches.append(sum(left.T.dot(right.dot(vectors)) for left, right in pairs))
        basis, triangle = device.xp.linalg.qr(device.xp.hstack(sketches))
        missed = device.download(triangle[-_TEST_COLUMNS:, -_TEST_COLUMNS:])
        if (residual := float(np.square(missed).sum()) / _TEST_COLUMNS) <= goal**2:
            rows: Resident = sum(left.dot(basis).T.dot(right) for left, right in pairs)
            u, s, v = (device.download(each[0]) for each in device.svd(rows[None]))
            return Terms(u.T @ device.download(basis).T, s, v), residual / _TEST_COLUMNS
        width = max(8, total // 2)
    return None


def rounded(
    terms: Terms, residual: float, pivots: Array, allowance: float
) -> tuple[Rounded, Sum] | None:
    """The fewest terms that keep the allowance, if they are smaller than the dense block.

    With the record comes the part of S that it stands for. The error neglects cross terms.
    """
    errors = tails(np.square(terms.s)[None])[0] + residual
    rank = int(np.count_nonzero(errors > (_TRUNCATION * allowance) ** 2))
    shape = terms.u.shape[1], terms.v.shape[1]
    if rank == len(errors) or rank * sum(shape) >= shape[0] * shape[1]:
        return None
    u, s, v = (each[:rank] for each in terms)
    if not rank:
        return Rounded(b"", (0, 0, 0, 0), errors[0]), Sum(u, v)
    lapack.substitute(pivots, solved := np.conj(u.T, order="C"), transposed=False)
    lengths = np.linalg.norm(solved, axis=0)
    # Multiplying by the diagonal block again amplifies the rounding of the solved vectors.
    gains = np.hypot(lengths * np.linalg.norm(pivots.T.ravel()) / len(pivots) ** 0.5, 1) / 2**0.5
    budget = np.full(1, (_ROUNDING * allowance) ** 2)
    widths = term_widths((s * gains)[None], np.full(1, rank), budget, None)
    stack = Terms((solved / lengths).T.conj()[None], (s * lengths)[None], v[None])
    (record,), kept = records.encode_terms(stack, widths)
    product = Sum(kept.u[0] @ pivots.T.conj() * kept.s.T, kept.v[0])
    changes = product.left - u * s[:, None], (product.right - v) * s[:, None]
    error = errors[rank] + sum(np.vdot(change, change).real for change in changes)
    counts = (int(np.count_nonzero(widths == width)) for width in WIDTHS)
    return Rounded(record, (*counts, 0), error), product


def stored_dense(block: Array, width: int, triangle: bool) -> tuple[Rounded, Array]:
    """The record, and the values as it holds them."""
    data, dtype = records.encode_dense(block, width, triangle), block.dtype
    kept = records.decode_dense(data, width, triangle, (len(block), len(block.T)), dtype, dtype)
    return Rounded(data.tobytes(), (0, 0, 0, width)), kept
