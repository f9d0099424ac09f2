"""From an updated block S to the record of R⁻ᴴ S, where Rᵀ is the factor of its diagonal block."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np

from tilerank.buffers import Array
from tilerank.cluster import lapack
from tilerank.cluster.cpu import CPU
from tilerank.cluster.device import Device, Resident
from tilerank.pipelines.cholesky.updates import TermSum
from tilerank.pipelines.compression.rank_candidates import ROUNDING, term_widths
from tilerank.pipelines.compression.svd import Decomposition
from tilerank.storage.stores.bllr import records
from tilerank.storage.stores.bllr.records import WIDTHS, Terms

_TRUNCATION, _ROUNDING = 0.7, 0.2
"""The shares of a block's allowance for truncating it, and for rounding to each narrow type."""
_TEST_COLUMNS = 4

Chain = Sequence[Array]
"""A list of matrices that stands for their product."""


class RoundedBlock(NamedTuple):
    """A block of the factor as it will be stored."""

    record: bytes
    entry: tuple[int, ...]
    """Its numbers of terms of each width, and its width if it is dense."""
    error: float = 0.0
    """The squared Frobenius norm of the part of S that the record misses."""


def sketched(
    blocks: Sequence[Sequence[Chain]], goal: float, width: int, seed: Sequence[int], device: Device
) -> Iterator[Decomposition]:
    """Yield randomized SVDs of blocks of one shape, each given as a sum of products.

    Errors are estimates: in a QR decomposition of a sketch, each column shows what those before it
    have missed. A block is left out if its rank is too high to save space.
    """
    xp, rng, which = device.xp, np.random.default_rng(seed), np.arange(len(blocks))
    sums = [[[*map(device.upload, chain)] for chain in block] for block in blocks]
    shape = len(blocks[0][0][0]), blocks[0][0][-1].shape[1]
    sketches = xp.empty((len(blocks), 0, shape[0]))

    def times(rows: Resident, chains: Iterable[Iterable[Resident]]) -> Resident:
        return reduce(xp.add, (reduce(lambda x, y: x.dot(y), chain, rows) for chain in chains))

    while len(which) and 2 * (sketches.shape[1] + width) <= min(shape):
        vectors = device.upload(rng.uniform(-(3**0.5), 3**0.5, (width, shape[1])))
        more = [times(vectors, ((m.T for m in chain[::-1]) for chain in sums[k])) for k in which]
        sketches = xp.concatenate([sketches, xp.stack(more)], axis=1)
        bases, triangles = xp.linalg.qr(sketches.mT)
        missed = device.download(triangles[:, -_TEST_COLUMNS:, -_TEST_COLUMNS:])
        residuals = np.square(missed).sum(axis=(1, 2)) / _TEST_COLUMNS
        if (is_done := residuals <= goal**2).any():
            bases, done = bases[np.flatnonzero(is_done)].mT, which[is_done]
            rows = [times(basis, sums[k]) for k, basis in zip(done, bases, strict=True)]
            u, s, v = device.svd(xp.stack(rows))
            terms = Terms(*map(device.download, (u.mT @ bases, s, v)))
            yield Decomposition(done, terms, residuals[is_done] / _TEST_COLUMNS)
        which, sketches = which[~is_done], sketches[np.flatnonzero(~is_done)]
        width = max(width, sketches.shape[1] // 2)


@dataclass
class Truncation:
    """Truncates, solves and rounds the blocks below one diagonal block."""

    pivots: Array
    """The Cholesky factor of the diagonal block."""
    allowance: float

    def __post_init__(self) -> None:
        self.gain = np.linalg.norm(self.pivots.T.ravel()) / len(self.pivots) ** 0.5
        """How much the factor amplifies the rounding error of a solved vector."""

    def low_rank(self, found: Decomposition) -> Iterator[tuple[int, RoundedBlock, TermSum]]:
        """Keep the fewest terms within the allowance, for each block where that beats dense.

        Yields the block's position, its record, and the part of S that the record stands for. The
        record's error neglects cross terms.
        """
        errors, (_, most, rows), cols = found.errors(), found.terms.u.shape, found.terms.v.shape[2]
        ranks = np.count_nonzero(errors > (_TRUNCATION * self.allowance) ** 2, axis=1)
        pays = (ranks <= most) & (ranks * (rows + cols) < rows * cols)
        if not pays.any():
            return
        ranks, errors = ranks[pays], errors[pays, ranks[pays]]
        u, s, v = (each[pays, : max(1, ranks.max())] for each in found.terms)
        s *= np.arange(s.shape[1]) < ranks[:, None]
        solved = self._solved(u.reshape(-1, rows).T).T.reshape(u.shape)
        lengths = np.linalg.norm(solved, axis=2)
        budgets = np.full(len(s), (_ROUNDING * self.allowance) ** 2)
        widths = term_widths(s * np.hypot(lengths * self.gain, 1) / 2**0.5, ranks, budgets, None)
        stored, kept = records.encode_terms(
            Terms(solved / lengths[..., None], s * lengths, v), widths
        )
        lefts = (kept.u.reshape(-1, rows) @ self.pivots.T.conj()).reshape(u.shape)
        lefts *= kept.s[..., None]
        errors += CPU.squared_norms(lefts - u * s[..., None])
        errors += CPU.squared_norms((kept.v - v) * s[..., None])
        counts = (widths[..., None] == WIDTHS).sum(axis=1).tolist()
        for k, position in enumerate(found.which[pays].tolist()):
            yield (
                position,
                RoundedBlock(stored[k], (*counts[k], 0), errors[k]),
                TermSum(lefts[k], kept.v[k]),
            )

    def dense(self, values: Array) -> RoundedBlock:
        """Solve and round a block without truncating it. The values are overwritten."""
        solved = self._solved(values)
        rounding = ROUNDING[4] * CPU.squared_norms(solved[None]).item() * self.gain**2
        record, kept = stored_dense(solved, 4 if rounding <= self.allowance**2 / 4 else 8, False)
        values -= np.matmul(self.pivots.conj(), kept, out=solved)
        return record._replace(error=CPU.squared_norms(values[None]).item())

    def _solved(self, columns: Array) -> Array:
        lapack.substitute(self.pivots, solved := np.conj(columns, order="C"), transposed=False)
        return solved.conj()


def stored_dense(block: Array, width: int, triangle: bool) -> tuple[RoundedBlock, Array]:
    """Encode a dense block, and return its record and its values after rounding."""
    data, dtype = records.encode_dense(block, width, triangle), block.dtype
    kept = records.decode_dense(data, width, triangle, (len(block), len(block.T)), dtype, dtype)
    return RoundedBlock(data.tobytes(), (0, 0, 0, width)), kept
