"""Block Lanczos with full reorthogonalisation and thick restarts. Arrays in, arrays out.

The caller multiplies `block` by the Hermitian operator G, and hands that to `advance`. With the
basis V and H = Vᴴ G V, all of G V − V H lies in the last block, so residuals cost no product.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy.linalg

from tilerank.buffers import Array, DType, pieces
from tilerank.units import MiB, round_up

_OVERSAMPLING = 10
_ORDERS: dict[str, Callable[[Array], Array]] = {
    "largest": np.negative,
    "smallest": np.positive,
    "magnitude": lambda x: -abs(x),
}
WHICH = tuple(_ORDERS)


@dataclass(frozen=True)
class Basis:
    """The sizes of a Krylov basis: the `length` of a vector, the vectors in a `block`, and the
    `most` vectors that are held before a restart."""

    length: int
    block: int
    most: int
    dtype: DType

    @staticmethod
    def choices(length: int, k: int, dtype: DType) -> list["Basis"]:
        """List bases from the largest, which needs the fewest passes, to the smallest that
        works."""
        block = round_up(k + _OVERSAMPLING, 8)
        if length <= 4 * block:  # One pass then gives all of G.
            return [Basis(length, length, length, dtype)]
        counts = max(12, 512 // block), 12, 8, 6, 4, 3
        lengths = (length if length < (n + 1) * block else n * block for n in counts)
        return [Basis(length, block, most, dtype) for most in dict.fromkeys(lengths)]

    @property
    def held(self) -> int:
        """The bytes that the driver holds while a pass runs."""
        vectors = self.length * (self.most + 2 * self.block) * self.dtype.itemsize
        return vectors + self.most**2 * _wide(self.dtype).itemsize + 2 * MiB

    @property
    def working(self) -> int:
        """The further bytes that `advance` needs."""
        vectors = 4 * self.length * self.block * self.dtype.itemsize
        return vectors + 8 * self.most**2 * _wide(self.dtype).itemsize + 4 * MiB


class Krylov:
    """The state of a block Lanczos iteration.

    If `squared`, G is Aᴴ A, and the values and residuals are those of A's singular triplets.
    """

    values: Array
    vectors: Array
    """The Ritz vectors, which are set once the iteration has converged."""
    residuals: Array
    zero: float
    """A singular value below this cannot be told from zero."""
    converged = passes = restarts = passes_near_target = 0

    def __init__(
        self, sizes: Basis, k: int, tol: tuple[float, float], seed: int, which: str, squared: bool
    ) -> None:
        """`tol` is the range that the tolerance is chosen from."""
        self.sizes, self.k, self.range, self.which, self.squared = sizes, k, tol, which, squared
        self.rng, self.eps = np.random.default_rng(seed), float(np.finfo(sizes.dtype).eps)
        self.basis = np.empty((sizes.length, sizes.most), sizes.dtype, "F")
        self.projected = np.zeros((sizes.most, sizes.most), _wide(sizes.dtype))
        self.weights, self.unit, self.new = np.zeros(sizes.most), 0.0, slice(0, 0)
        self._append(0, self._orthonormal(self._random(sizes.block), 0))

    @property
    def block(self) -> Array:
        return self.basis[:, self.new]

    def advance(self, image: Array) -> bool:
        """Take in G times the block, which is destroyed. Returns whether the k pairs are found."""
        new, used, sizes, k = self.new, self.new.stop, self.sizes, self.k
        self.passes += 1
        self.unit = self.unit or float(abs(image).max()) or 1.0
        image /= self.unit
        h, own = self.projected[:used, :used], self._project(image, used)
        h[:, new], h[new] = own, own.conj().T
        h[new, new] = (own[new] + own[new].conj().T) / 2
        self.weights[new] = abs(h.diagonal()[new])
        values, y = _graded_eigh(h, self.squared * (1e-2 if self.eps < 1e-10 else 1e-10))
        order = np.argsort(_ORDERS[self.which](values), kind="stable")
        values, y = values[order], y[:, order]
        # By magnitude, the best value at the other end of the spectrum may yet overtake the k-th.
        rivals = np.flatnonzero((values[k:] * values[k - 1] < 0) & (self.which == "magnitude")) + k
        watched = y[new][:, [*range(k), *rivals[:1]]].astype(sizes.dtype)
        residuals = np.linalg.norm(image @ watched, axis=0) * (used < sizes.length)
        has_stalled = self._test_convergence(values, residuals[:k], abs(y[:, :k]) ** 2)
        reach = abs(values[rivals[:1]]) + 2 * residuals[k:] * (residuals[k:] > self.target[-1])
        self.converged -= self.converged == k and bool((reach > abs(values[k - 1])).any())
        # One block alone cannot tell a flat spectrum from one with a few outliers.
        if self.converged == k and (self.passes > 1 or used == sizes.length):
            self.vectors = self._rotate(y[:, :k]).copy("F")
            del self.basis
            return True
        if self.squared and has_stalled and self.converged < k:
            # Products of vectors that mix large and small values have buried the small ones in
            # rounding. Those of the Ritz vectors will not, so all is computed anew from them.
            self.restarts += 1
            self._append(0, self._orthonormal(self._rotate(y[:, : sizes.block]), 0))
            return False
        following = self._orthonormal(image[:, : sizes.length - used], used)
        if used + following.shape[1] > sizes.most:
            used = sizes.most // sizes.block // 2 * sizes.block
            self._rotate(y[:, :used])
            h[:used, :used] = np.diag(values[:used])
            self.weights[:used] = self.weights[: len(y)] @ abs(y[:, :used]) ** 2
        self._append(used, following)
        return False

    def _test_convergence(self, values: Array, residuals: Array, shares: Array) -> bool:
        """Set the k wanted values and their residuals, and count those that have converged.

        `shares` holds the squared coordinates of their Ritz vectors in the basis. Returns whether
        rounding alone keeps some from converging, so that a larger basis could not help.
        """
        unit = self.unit**0.5 if self.squared else self.unit
        values = np.sqrt(values.clip(0)) if self.squared else values
        largest, wanted = abs(values).max() or 1.0, values[: self.k]
        rounding, floor, zero = self._rounding_levels(values, largest, unit)
        noise = np.full(self.k, rounding)
        if self.squared:
            residuals = residuals / np.maximum(wanted, zero)
            noise *= np.sqrt(self.weights[: len(shares)] @ shares) / np.maximum(wanted, zero)
            wanted = np.where(wanted > zero, wanted, 0)
        # scikit-learn's seven power iterations leave a residual of about this ratio to the 15th.
        ratio = values[: self.k + _OVERSAMPLING][-1] / (abs(values[self.k - 1]) + floor)
        self.tol = float(np.clip(min(1, abs(ratio)) ** 15 / 10, *self.range))
        enough = np.maximum(self.tol * abs(wanted), floor)
        # Rounding is often far below its bound, so that is accepted only little by little.
        accepted = min(floor, rounding / 64 * 1.5 ** min(self.passes_near_target, 200))
        is_zero = self.squared & (wanted == 0)
        self.target = np.where(is_zero, floor, np.maximum(self.tol * abs(wanted), accepted))
        self.passes_near_target += bool((residuals <= enough).all())
        self.values, self.residuals = wanted * unit, np.hypot(residuals, noise) * unit
        self.converged = int(((residuals <= self.target) & (noise <= enough)).sum())
        self.zero, self.largest = float(zero * unit), float(largest * unit)
        return bool((residuals <= np.maximum(enough, noise)).all() and (noise > enough).any())

    def _rounding_levels(
        self, values: Array, largest: float, unit: float
    ) -> tuple[float, float, float]:
        """Return the rounding error of one product, the smallest residual that can be demanded,
        and the size below which a singular value counts as zero."""
        smallest = float(np.finfo(self.sizes.dtype).smallest_subnormal) / unit * (unit < 1)
        rounding = max(self.eps * largest, smallest * self.sizes.length**0.5)
        # Many large values round worse than one, and so do sums that restarts cannot improve.
        growth = max(1.0, np.linalg.norm(values) / largest) * 4.0 ** max(0, self.restarts - 3)
        zero = (2 if self.eps > 1e-10 else 16) * rounding * growth**0.5
        return rounding, 8 * rounding * growth, zero

    def _append(self, used: int, block: Array) -> None:
        self.new = slice(used, used + block.shape[1])
        self.basis[:, self.new] = block

    def _rotate(self, y: Array) -> Array:
        """Put V Y at the front of the basis."""
        y = y.astype(self.sizes.dtype)
        for rows, _ in pieces((self.sizes.length, 1), 1024):
            self.basis[rows, : y.shape[1]] = self.basis[rows, : len(y)] @ y
        return self.basis[:, : y.shape[1]]

    def _project(self, block: Array, used: int) -> Array:
        """Take out what lies in the basis, and return its coordinates."""
        overlap: Array = (block.conj().T @ self.basis[:, :used]).conj().T
        block -= self.basis[:, :used] @ overlap
        return overlap

    def _orthonormal(self, block: Array, used: int) -> Array:
        """Orthonormalise a block against the basis.

        Random directions replace any that it has lost.
        """
        while True:
            block = scipy.linalg.qr(block, mode="economic", check_finite=False)[0]
            if np.linalg.norm(self._project(block, used)) ** 2 < self.eps:
                return block
            block += self._random(block.shape[1]) * (self.eps / len(block) ** 0.5)

    def _random(self, columns: int) -> Array:
        real = np.finfo(self.sizes.dtype).dtype
        found = self.rng.standard_normal((self.sizes.length, columns), real)
        return found.astype(self.sizes.dtype, copy=False)


def _wide(dtype: DType) -> DType:
    return np.result_type(dtype, np.float64)


def _graded_eigh(h: Array, share: float) -> tuple[Array, Array]:
    """Solve a Hermitian eigenproblem, and then solve it again within the eigenvectors whose values
    are below `share` times the largest.

    The larger values then leave an error of only ε / √share in the square roots of the small ones.
    """
    values, vectors = scipy.linalg.eigh(h, driver="evd")
    if (is_small := abs(values) < share * abs(values).max()).any():
        small = vectors[:, is_small]
        values[is_small], turn = _graded_eigh(small.conj().T @ h @ small, share)
        vectors[:, is_small] = small @ turn
    return values, vectors
