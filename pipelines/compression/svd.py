"""Truncated singular value decompositions of one block, in double precision.

The randomized ones find an orthonormal Q with W = Q B + R, and decompose the small B. They form
the residual R, so its norm is known and not estimated. Truncating Q B to any rank leaves a squared
error within ‖R‖² of the best possible, which tells when power iterations can be left out.

Errors and norms here are squares of Frobenius norms.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tilerank.buffers import Array
from tilerank.cluster.device import Device
from tilerank.storage.bllr.records import Terms

EPSILON = float(np.finfo(np.float64).eps)
MARGIN = 16
"""A block is resolved to this fraction of its share of the error, so that ranks can be traded."""

_STEP = 16
_ALWAYS_EXACT = 32
_MOST_ITERATIONS = 30


class Decomposition(NamedTuple):
    terms: Terms
    residual: float

    def errors(self) -> Array:
        """Of keeping 0, 1, ... or all of the terms."""
        tails: Array = np.append(np.square(self.terms.s)[::-1].cumsum()[::-1], 0.0)
        return tails + self.residual


def squared_norm(a: Array) -> float:
    return float(np.vdot(a, a).real)


@dataclass
class Decomposer:
    block: Array
    norm: float
    spare: Array
    """Of the block's shape, to be overwritten."""
    rng: np.random.Generator
    device: Device[Any]

    def exact(self) -> Decomposition:
        u, s, v = self.device.svd(self.block)
        return Decomposition(Terms(u.T, s, v), 0.0)

    def to_accuracy(self, share: float, ceiling: float, most: int) -> Decomposition | None:
        """Terms down to an error well under `share`.

        None if no rank near `most`, past which a dense block is smaller, could reach `ceiling`.
        """
        side = min(self.block.shape)
        if side <= _ALWAYS_EXACT:
            return self.exact()
        goal, most = max(share / MARGIN, self._floor), min(most + _STEP // 2, side)
        np.copyto(residual := self.spare, self.block)
        q, b, left = self.block[:, :0], self.block[:0], self.norm
        while True:
            step, before = min(max(_STEP, len(b) // 2), most - len(b)), left
            sketch = residual @ self._gaussian(step)
            if len(b):
                sketch -= q @ (q.conj().T @ sketch)
            basis = self.device.orthonormal(sketch)
            rows = basis.conj().T @ residual
            self.device.gemm(-basis, rows, residual)
            q, b = (np.hstack([q, basis]), np.vstack([b, rows])) if len(b) else (basis, rows)
            left = squared_norm(residual)
            if left <= goal:
                return self._decomposed(q, b, left)
            if left <= 0.7 * share and 8 * left > before and 3 * len(b) <= side:
                # So slow a decay would take many more columns; sharpen these instead.
                return self._iterated(self._decomposed(q, b, left), len(b))
            if len(b) >= most:
                hoped = left * min(1, left / before) ** ((min(side, 2 * most) - most) / step)
                return self.exact() if hoped <= ceiling else None
            if left <= ceiling and 2 * len(b) >= side:
                return self.exact()

    def to_rank(self, rank: int) -> Decomposition:
        """At least `rank` terms, of which the first `rank` are nearly the best."""
        size = rank + max(10, rank // 4)
        if 3 * size > min(self.block.shape):
            return self.exact()
        return self._iterated(self._projected(self._gaussian(size)), rank)

    def symmetrised(self, found: Decomposition) -> Decomposition:
        """For a block that equals its transpose, terms that each do, and are no worse."""
        terms = found.terms
        q = self.device.orthonormal(np.vstack([terms.u, terms.v]).T)
        core = q.conj().T @ self.block @ q.conj()
        if core.dtype.kind == "c":  # Takagi's factorization, from a real eigenproblem.
            real, imaginary, size = core.real, core.imag, len(core)
            values, vectors = np.linalg.eigh(np.block([[real, imaginary], [imaginary, -real]]))
            values, vectors = values[size:], vectors[:size, size:] + 1j * vectors[size:, size:]
        else:
            values, vectors = np.linalg.eigh(core)
        order = np.argsort(-np.abs(values), kind="stable")
        u, values = vectors[:, order].T @ q.T, values[order]
        v = np.where(values[:, None] < 0, -u, u)
        return Decomposition(Terms(u, np.abs(values), v), found.residual)

    @property
    def _floor(self) -> float:
        return (8 * EPSILON) ** 2 * self.norm

    def _gaussian(self, columns: int) -> Array:
        return self.rng.standard_normal((self.block.shape[1], columns))

    def _decomposed(self, q: Array, b: Array, residual: float) -> Decomposition:
        u, s, v = self.device.svd(b)
        return Decomposition(Terms(u.T @ q.T, s, v), residual)

    def _projected(self, directions: Array) -> Decomposition:
        q = self.device.orthonormal(self.block @ directions)
        b = q.conj().T @ self.block
        np.copyto(self.spare, self.block)
        self.device.gemm(-q, b, self.spare)
        return self._decomposed(q, b, squared_norm(self.spare))

    def _iterated(self, found: Decomposition, rank: int) -> Decomposition:
        """Power iterations, each from orthonormal vectors, until the error at `rank` settles."""
        error = found.errors()[rank]
        for _ in range(_MOST_ITERATIONS):
            if error <= self._floor or 50 * found.residual <= error:
                break
            found, before = self._projected(found.terms.v.conj().T), error
            error = found.errors()[rank]
            if error > (0.997 if rank < len(found.terms.s) else 0.95) * before:
                break
        return found
