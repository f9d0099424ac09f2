"""Truncated singular value decompositions of a stack of blocks, in double precision.

The randomized ones find an orthonormal Q with W = Q B + R, and decompose the small B. The norm of
R is computed, not estimated. Truncating Q B to any rank leaves a squared error within ‖R‖² of the
best possible, which tells when power iterations can be left out.

Blocks go through each step together, since threads that make many short calls spend their time
waiting for the GIL. No block's result depends on the others. Errors and norms here are squares
of Frobenius norms, with one value for each block.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tilerank.buffers import Array
from tilerank.cluster.device import Device, Resident
from tilerank.storage.stores.bllr.records import Terms
from tilerank.units import ceil_div

EPSILON = float(np.finfo(np.float64).eps)
MARGIN = 16
"""A block is resolved to this fraction of its share of the error, so that ranks can be traded."""

_STEP = 12
_ALWAYS_EXACT = 32
_MOST_ITERATIONS = 30


class Decomposition(NamedTuple):
    which: Array
    """The blocks' positions in the stack."""
    terms: Terms
    residual: Array

    def errors(self) -> Array:
        """Return each block's error if it keeps 0, 1, ... or all of the terms."""
        errors: Array = tails(np.square(self.terms.s)) + self.residual[:, None]
        return errors

    def only(self, keep: Array) -> Decomposition:
        terms = Terms(*(array[keep] for array in self.terms))
        return Decomposition(self.which[keep], terms, self.residual[keep])


class _RangeBasis(NamedTuple):
    """What is known of some blocks so far: W = Q B + R."""

    which: Array
    q: Resident
    b: Resident
    residual: Array
    before: Array
    """The residual before the last step."""

    def only(self, keep: Array) -> _RangeBasis:
        keep = np.flatnonzero(keep) if keep.dtype == bool else keep  # A GPU would wait for a mask.
        return _RangeBasis(*(array[keep] for array in self))


def tails(values: Array) -> Array:
    """For each row, the sums from each position on, and then zero."""
    sums = np.zeros((len(values), values.shape[1] + 1))
    np.cumsum(values[:, ::-1], axis=1, out=sums[:, -2::-1])
    return sums


def remainder(
    stack: Resident, which: Array, left: Resident, right: Resident, buffer: Resident, xp: Any = np
) -> Resident:
    """`stack[which] - left @ right`, in the buffer."""
    out = xp.matmul(left, right, out=buffer[: len(which)])
    if len(which) == len(stack):
        xp.subtract(stack, out, out=out)
    else:
        for slot, position in enumerate(which.tolist()):
            xp.subtract(stack[position], out[slot], out=out[slot])
    return out


def _gathered(stack: Resident, keep: Array, buffer: Resident) -> Resident:
    """`stack[keep]` in the buffer, which may be the stack itself if `keep` ascends."""
    for slot, position in enumerate(keep.tolist()):
        if slot != position or buffer is not stack:
            buffer[slot] = stack[position]
    return buffer[: len(keep)]


@dataclass
class Decomposer:
    """Decomposes a stack of blocks on a device. Only terms and norms come back to the host."""

    blocks: Resident
    norms: Array
    spares: Sequence[Resident]
    """Two stacks like the blocks, to be overwritten."""
    seeds: Sequence[Sequence[int]]
    device: Device

    def __post_init__(self) -> None:
        self.side = min(self.blocks.shape[1:])
        self.floors = (8 * EPSILON) ** 2 * self.norms
        self.streams = [np.random.PCG64(seed) for seed in self.seeds]

    def exact(self, which: Array) -> Decomposition:
        u, s, v = map(self.device.download, self.device.svd(self.blocks[which]))
        return Decomposition(which, Terms(u.mT, s, v), np.zeros(len(which)))

    def to_accuracy(
        self, which: Array, shares: Array, ceilings: Array, most: Array
    ) -> list[Decomposition]:
        """Decompose each block until its error is well under its share.

        A block is left out if no rank near `most`, past which it is smaller dense, could bring it
        under its ceiling.
        """
        if self.side <= _ALWAYS_EXACT:
            return [self.exact(which)]
        goals = np.maximum(shares / MARGIN, self.floors)
        most = np.minimum(most + _STEP // 2, self.side)
        rest, spares, norms = self.blocks, list(self.spares), self.norms[which]
        if len(which) < len(rest):
            rest = _gathered(rest, which, spares[1])
        known = _RangeBasis(which, rest[..., :0], rest[:, :0], norms, norms)
        resolved, slow, hard = [], [], []
        while len(known.which):  # `rest` holds the R of the blocks in `known`.
            rank = known.b.shape[1]
            step = min(max(_STEP, rank // 24 * 8), self.side - rank)
            known, basis, rows = self._widened(known, rest, step)
            short = np.flatnonzero(known.residual > goals[known.which])
            resolved.append(known.only(known.residual <= goals[known.which]))
            if not len(short):
                break
            # The others need their R, for an exact norm and for the next step.
            rest = remainder(rest, short, basis[short], rows[short], spares[0], self.device.xp)
            spares.reverse()
            known = known.only(short)._replace(residual=self.device.squared_norms(rest))
            at = known.which
            done = known.residual <= goals[at]
            flat = ~done & self._is_flat(known, shares[at])
            large, hopeful = self._prospects(known, step, most[at], ceilings[at])
            resolved.append(known.only(done))
            slow.append(known.only(flat))
            hard.append(at[large & hopeful & ~flat & ~done])
            going = np.flatnonzero(~(done | flat | large))
            known, rest = known.only(going), _gathered(rest, going, rest)
        found = [self._decomposed(*group[:4]) for group in resolved if len(group.which)]
        for group in (group for group in slow if len(group.which)):
            found += self._iterated(self._decomposed(*group[:4]), group.b.shape[1])
        return found + [self.exact(which) for which in hard if len(which)]

    def _is_flat(self, known: _RangeBasis, shares: Array) -> Array:
        """Tell which blocks would gain more from power iterations than from further columns.

        Those keep their share already, and their singular values decay slowly.
        """
        slow = (known.residual <= 0.7 * shares) & (8 * known.residual > known.before)
        flat: Array = slow & (3 * known.b.shape[1] <= self.side)
        return flat

    def _prospects(
        self, known: _RangeBasis, step: int, most: Array, ceilings: Array
    ) -> tuple[Array, Array]:
        """Tell which blocks should get no more columns, and which could yet reach their ceilings.

        The latter supposes that the last step's decay goes on to a rank of twice `most`.
        """
        rank, decay = known.b.shape[1], np.minimum(1, known.residual / known.before)
        steps = np.maximum(0, np.minimum(self.side, 2 * most) - rank) / step
        hopeful = known.residual * decay**steps <= ceilings
        return (rank >= most) | (hopeful & (2 * rank >= self.side)), hopeful

    def to_rank(self, rank: int) -> list[Decomposition]:
        """Find at least `rank` terms of each block. The first `rank` are nearly the best."""
        size, which = rank + max(10, rank // 4), np.arange(len(self.blocks))
        if 3 * size > self.side:
            return [self.exact(which)]
        return list(self._iterated(self._projected(which, self._random(which, size)), rank))

    def symmetrised(self, found: Decomposition) -> Decomposition:
        """Replace the terms of symmetric blocks by terms that are symmetric too, and no worse."""
        device, vectors = self.device, np.concatenate([found.terms.u, found.terms.v], axis=1)
        q = device.orthonormal(device.upload(vectors).mT)
        core, size = device.download(q.conj().mT @ self.blocks[found.which] @ q.conj()), q.shape[2]
        q = device.download(q)
        if core.dtype.kind == "c":  # Takagi's factorization, from a real eigenproblem.
            values, vectors = np.linalg.eigh(
                np.block([[core.real, core.imag], [core.imag, -core.real]])
            )
            values, vectors = (
                values[:, size:],
                vectors[:, :size, size:] + 1j * vectors[:, size:, size:],
            )
        else:
            values, vectors = np.linalg.eigh(core)
        order = np.argsort(-np.abs(values), axis=1, kind="stable")
        values = np.take_along_axis(values, order, 1)
        u = np.take_along_axis(vectors.mT @ q.mT, order[..., None], 1)
        return found._replace(
            terms=Terms(u, np.abs(values), np.where(values[..., None] < 0, -u, u))
        )

    def _random(self, which: Array, columns: int) -> Array:
        """Draw uniform test vectors, which work as well as Gaussian ones and cost a tenth."""
        size = self.blocks.shape[2] * columns
        bits = np.stack([self.streams[k].random_raw(ceil_div(size, 4)) for k in which])
        values: Array = bits.view(np.int16)[:, :size].reshape(len(which), -1, columns) + 0.5
        return values

    def _widened(
        self, known: _RangeBasis, rest: Resident, step: int
    ) -> tuple[_RangeBasis, Resident, Resident]:
        """Add columns that span most of R. The new residual is an upper bound, by Pythagoras."""
        sketch = rest @ self.device.upload(self._random(known.which, step))
        if known.b.shape[1]:
            sketch -= known.q @ (known.q.conj().mT @ sketch)
        basis = self.device.orthonormal(sketch)
        rows, before = basis.conj().mT @ rest, known.residual
        left = np.maximum(0, before - self.device.squared_norms(rows)) + 32 * EPSILON * before
        join = self.device.xp.concatenate
        q, b = join([known.q, basis], axis=2), join([known.b, rows], axis=1)
        return known._replace(q=q, b=b, residual=left, before=before), basis, rows

    def _decomposed(self, which: Array, q: Resident, b: Resident, residual: Array) -> Decomposition:
        u, s, v = self.device.svd(b)
        return Decomposition(
            which, Terms(*map(self.device.download, (u.mT @ q.mT, s, v))), residual
        )

    def _projected(self, which: Array, directions: Array) -> Decomposition:
        blocks = _gathered(self.blocks, which, self.spares[1])
        q = self.device.orthonormal(blocks @ self.device.upload(np.ascontiguousarray(directions)))
        b = q.conj().mT @ blocks
        rest = remainder(blocks, which, q, b, self.spares[0], self.device.xp)
        return self._decomposed(which, q, b, self.device.squared_norms(rest))

    def _iterated(self, found: Decomposition, rank: int) -> Iterator[Decomposition]:
        """Power iterations, each from orthonormal vectors, until the error at `rank` settles."""
        enough = 0.997 if rank < found.terms.s.shape[1] else 0.95
        before = np.full(len(found.which), np.inf)
        for iteration in range(_MOST_ITERATIONS + 1):
            error = found.errors()[:, rank]
            done = (error <= self.floors[found.which]) | (50 * found.residual <= error)
            done |= (error > enough * before) | (iteration == _MOST_ITERATIONS)
            if done.any():
                yield found.only(done)
            if done.all():
                return
            found = self._projected(found.which[~done], found.terms.v[~done].conj().mT)
            before = error[~done]
