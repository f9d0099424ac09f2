"""Factors W′ of a weight W that keep ‖G^½ (W − W′) C^½‖ small.

C is the covariance of the layer's inputs and G that of the gradients at its outputs, so the square
of this norm estimates how far the network's answers move. For one block the optimum is a truncated
SVD. Several blocks, or a split convolution, are first decomposed as if they were independent, and
then fitted together by conjugate gradients.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.linalg

from tilerank.buffers import Array
from tilerank.caching import cached_property
from tilerank.cluster.device import Device
from tilerank.pipelines.compression.svd import Decomposer, Decomposition
from tilerank.pipelines.models.forms import Form, Layer

_ROUNDS, _STEPS = 4, 3
"""The rounds of fitting each factor in turn, and the steps of conjugate gradients in a fit."""


class BlockFactors(NamedTuple):
    """Block (i, j) is `up[i, j] @ down[i, j].T`."""

    up: Array
    down: Array

    def matrix(self, shape: tuple[int, int]) -> Array:
        return _joined(self.up @ self.down.mT)[: shape[0], : shape[1]]


@dataclass(frozen=True)
class Objective:
    """A weight with its metrics G and C, which are positive definite. A vector is a diagonal."""

    layer: Layer
    weight: Array
    outputs: Array
    inputs: Array
    device: Device

    def weighed(self, matrix: Array) -> Array:
        """Return G M C for a matrix M."""
        return _times(self.inputs, _times(self.outputs, matrix, self.device).T, self.device).T

    def error(self, factors: BlockFactors, form: Form) -> float:
        rest = self.rest(factors, form)
        return float(np.einsum("ij,ij->", rest, self.weighed(rest), dtype=float))

    def rest(self, factors: BlockFactors, form: Form) -> Array:
        """Return W − W′."""
        matrix = factors.matrix(self.layer.shape(form.split))
        rest: Array = self.weight - self.layer.restored(matrix, form.split)
        return rest


@dataclass
class Fit:
    """Finds the factors of one weight in one form."""

    objective: Objective
    form: Form

    def errors(self) -> Array:
        """Return the error at each rank from 0, supposing that the blocks are independent."""
        errors: Array = np.sum([_tails(found) for _, found in self._blocks.values()], axis=0)
        return errors

    @property
    def is_exact(self) -> bool:
        """Whether the blocks are independent, so that truncating each is optimal."""
        diagonal = self.objective.outputs.ndim == self.objective.inputs.ndim == 1
        return diagonal or self.form == Form()

    def truncated(self, rank: int) -> BlockFactors:
        count, (rows, cols) = self.form.blocks, self.objective.layer.block(self.form)
        factors = BlockFactors(
            *(np.empty((count, count, side, rank), "f4") for side in (rows, cols))
        )
        long, short = factors if self._is_tall else factors[::-1]
        for (i, j), (whitened, found) in self._blocks.items():
            basis = found.terms.v[0, :rank].T
            root = self._roots[j if self._is_tall else i]
            long[i, j], short[i, j] = whitened @ basis.astype("f4"), _solved(root, basis)
        return factors

    def fitted(self, rank: int, tick: Callable[[], None]) -> BlockFactors:
        """Improve the truncated factors by alternating least squares, under the whole metrics."""
        factors, objective = self.truncated(rank), self.objective
        if not self.is_exact:
            residual = self._weighed(objective.rest(factors, self.form))
            for _ in range(_ROUNDS):
                for side in (0, 1):
                    self._improve(factors, side, residual)
                    tick()
        return _balanced(factors)

    @property
    def _is_tall(self) -> bool:
        rows, cols = self.objective.layer.block(self.form)
        return rows >= cols

    @cached_property
    def _metrics(self) -> list[list[Array]]:
        """The diagonal blocks of G for the rows of blocks, and those of C for the columns."""
        layer, outputs, inputs = self.objective.layer, self.objective.outputs, self.objective.inputs
        if self.form.split and layer.kernel:
            width, side = layer.kernel[1], layer.shape(True)[1]
            if inputs.ndim == 1:
                inputs = inputs.reshape(side, width).mean(axis=1)
            else:
                inputs = np.einsum("ikjk->ij", inputs.reshape(side, width, side, width)) / width
            repeats = np.eye(width, dtype="f4") if outputs.ndim == 2 else np.ones(width, "f4")
            outputs = np.kron(outputs, repeats)
        sides = zip((outputs, inputs), layer.block(self.form), strict=True)
        return [
            [_diagonal_block(metric, k * size, size) for k in range(self.form.blocks)]
            for metric, size in sides
        ]

    @cached_property
    def _roots(self) -> list[Array]:
        """The Cholesky factors of the metrics on the blocks' shorter side."""
        metrics = (metric.astype(float) for metric in self._metrics[self._is_tall])
        return [np.linalg.cholesky(m) if m.ndim == 2 else np.sqrt(m) for m in metrics]

    @cached_property
    def _blocks(self) -> dict[tuple[int, int], tuple[Array, Decomposition]]:
        """For each block, W L and the decomposition of (W L)ᵀ G (W L), where C = L Lᵀ.

        A wide block is transposed first, and G and C change places.
        """
        objective, found = self.objective, {}
        blocks, device = self._cut(objective.weight), objective.device
        for i, j in np.ndindex(blocks.shape[:2]):
            block, long, short = (blocks[i, j], i, j) if self._is_tall else (blocks[i, j].T, j, i)
            whitened = _times(self._roots[short].T.astype("f4"), block.T, device).T
            weighed = _times(self._metrics[not self._is_tall][long], whitened, device)
            gram = _times(whitened.T, weighed, device).astype(float)[None]
            decomposer = Decomposer(device.upload(gram), np.zeros(1), (), (), device)
            found[i, j] = whitened, decomposer.exact(np.zeros(1, int))
        return found

    def _cut(self, matrix: Array) -> Array:
        layer, count = self.objective.layer, self.form.blocks
        matrix, (rows, cols) = layer.arranged(matrix, self.form.split), layer.block(self.form)
        if any(lacking := np.subtract((count * rows, count * cols), matrix.shape)):
            matrix = np.pad(matrix, [(0, lacking[0]), (0, lacking[1])])
        return matrix.reshape(count, rows, count, cols).transpose(0, 2, 1, 3)

    def _weighed(self, matrix: Array) -> Array:
        return self._cut(self.objective.weighed(matrix))

    @cached_property
    def _inverses(self) -> list[list[Array]]:
        return [[_inverse(metric) for metric in metrics] for metrics in self._metrics]

    def _improve(self, factors: BlockFactors, side: int, residual: Array) -> None:
        """Update one factor by conjugate gradients, and with it the residual G (W − W′) C.

        Both change in place. The preconditioner treats the blocks as independent.
        """
        layer, split, device = self.objective.layer, self.form.split, self.objective.device
        fixed = factors[1 - side]
        grams = fixed.mT @ _blockwise(self._metrics[1 - side], fixed, 1 - side, device)
        grams = np.reshape([_inverse(g) for row in grams for g in row], grams.shape)
        direction, before = np.zeros_like(factors[side]), np.inf
        for _ in range(_STEPS):
            gradient = (residual.mT if side else residual) @ fixed
            step = _blockwise(self._inverses[side], gradient, side, device) @ grams
            if not (size := _dot(gradient, step)) > 0:
                return
            direction, before = step + size / before * direction, size
            change = BlockFactors(fixed, direction) if side else BlockFactors(direction, fixed)
            effect = self._weighed(layer.restored(change.matrix(layer.shape(split)), split))
            if not (curvature := _dot((effect.mT if side else effect) @ fixed, direction)) > 0:
                return
            length = _dot(gradient, direction) / curvature
            factors[side][...] += length * direction
            residual -= length * effect


def _tails(found: Decomposition) -> Array:
    """Return the error at each rank, from a Gram matrix's singular values, which are squares."""
    errors: Array = found._replace(terms=found.terms._replace(s=np.sqrt(found.terms.s))).errors()[0]
    return errors


def _times(metric: Array, matrix: Array, device: Device) -> Array:
    if metric.ndim == 1:
        scaled: Array = metric[:, None] * matrix
        return scaled
    return device.download(device.upload(metric) @ device.upload(matrix))


def _blockwise(metrics: list[Array], stack: Array, side: int, device: Device) -> Array:
    result = np.empty_like(stack)
    for place in np.ndindex(stack.shape[:2]):
        result[place] = _times(metrics[place[side]], stack[place], device)
    return result


def _diagonal_block(metric: Array, start: int, size: int) -> Array:
    block = metric[(slice(start, start + size),) * metric.ndim]
    if len(block) == size:
        return block
    padding = np.full(size - len(block), np.abs(block).max())
    if metric.ndim == 1:
        return np.concatenate([block, padding])
    return np.asarray(scipy.linalg.block_diag(block, *padding), metric.dtype)


def _solved(root: Array, basis: Array) -> Array:
    """Return L⁻ᵀ V, for a root L that is triangular or a diagonal."""
    solved: Array = (
        basis / root[:, None]
        if root.ndim == 1
        else scipy.linalg.solve_triangular(root, basis, trans="T", lower=True)
    )
    return solved


def _inverse(metric: Array) -> Array:
    """Invert a metric with slight damping, since a factor may have columns of zeros."""
    if metric.ndim == 1:
        return 1 / metric
    diagonal = metric.diagonal().astype(float)
    damped = metric + np.diag(1e-4 * diagonal + (1e-9 * diagonal.max() or 1))
    return np.linalg.inv(damped).astype("f4")


def _dot(one: Array, other: Array) -> float:
    return float(np.einsum("ijkl,ijkl->", one, other, dtype=float))


def _joined(blocks: Array) -> Array:
    down, across, rows, cols = blocks.shape
    return blocks.transpose(0, 2, 1, 3).reshape(down * rows, across * cols)


def _balanced(factors: BlockFactors) -> BlockFactors:
    """Rescale the factors so that the two vectors of each term have equal norms."""
    up, down = (np.linalg.norm(f, axis=2, keepdims=True) for f in factors)
    ratio = np.sqrt(np.divide(down, up, out=np.ones_like(up), where=(up > 0) & (down > 0)))
    return BlockFactors(factors.up * ratio, factors.down / ratio)
