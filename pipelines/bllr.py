"""A matrix that is stored as block low-rank factors."""

from __future__ import annotations

import operator
from typing import Any, Unpack

import numpy as np

from tilerank.buffers import Array, Shape, scale
from tilerank.cards.pages import factors_card
from tilerank.errors import IndexingError
from tilerank.pipelines.engine.options import Options, RunOptions
from tilerank.pipelines.engine.report import Report
from tilerank.pipelines.engine.signatures import runs
from tilerank.pipelines.factored.eager import FactorCache
from tilerank.pipelines.matrix import Matrix
from tilerank.storage.core.source import numeric_dtype
from tilerank.storage.core.view import Window
from tilerank.storage.stores.bllr.records import Terms
from tilerank.storage.stores.bllr.source import FactorSource
from tilerank.units import format_shape, format_size


class BLLR(Matrix):
    """A `Matrix` whose blocks are each zero, a product U Σ Vᵀ, or dense.

    Get one from `tilerank.compress` or `tilerank.open`. Products with it never form the matrix.

    Examples
    --------
    >>> F = tr.compress(np.ones((8, 8)), "F.bllr", rank=1, block=4)
    >>> F.ranks.tolist()
    [[1, 1], [1, 1]]
    """

    def __init__(
        self, window: Window, report: Report | None = None, cache: FactorCache | None = None
    ) -> None:
        super().__init__(window, 2, report)
        assert isinstance(window.base, FactorSource)
        self._window, self._store = window, window.base.store
        self._cache = cache or FactorCache(self._store)

    @property
    def T(self) -> BLLR:
        """The transpose, which shares the factors."""
        return BLLR(self._window.T, None, self._cache)

    @property
    def error(self) -> float:
        """‖W − W′‖ / ‖W‖ in the Frobenius norm, as measured, or with `proxy` estimated."""
        return self._store.header.error

    @property
    def nbytes(self) -> int:
        """The size of the stored factors."""
        return self._store.nbytes

    @property
    def ranks(self) -> Array:
        """The rank of each block: 0 if it is zero, and its shorter side if it is dense."""
        return self._store.ranks.T if self._window.transposed else self._store.ranks

    @property
    def block_shape(self) -> Shape:
        """The shape of the largest block."""
        return self._window.orient(self._store.grid.block)

    @property
    def symmetric(self) -> bool:
        """Whether one triangle is stored."""
        return self._store.symmetric

    def block_indices(self, i: int, j: int) -> tuple[Array, Array]:
        """Find the part of the matrix that one block covers.

        Parameters
        ----------
        i, j
            The block's position in the grid.

        Returns
        -------
        rows, columns
            Arrays of indices. They are not consecutive if the matrix was reordered.

        Examples
        --------
        >>> F = tr.compress(np.ones((8, 8)), "F.bllr", rank=1, block=4)
        >>> F.block_indices(0, 1)
        (array([0, 1, 2, 3]), array([4, 5, 6, 7]))
        """
        i, j = self._stored_position(i, j)
        spans = self._store.grid.span(range(i, i + 1), range(j, j + 1))
        rows, cols = (
            np.arange(span.start, span.stop) if order is None else order[span].astype(np.intp)
            for span, order in zip(spans, self._store.orders, strict=True)
        )
        return (cols, rows) if self._window.transposed else (rows, cols)

    def block(self, i: int, j: int) -> tuple[Array, Array, Array]:
        """Read the factors of one block. One that is stored dense is decomposed now.

        Parameters
        ----------
        i, j
            The block's position in the grid.

        Returns
        -------
        U, s, Vt
            Arrays in double precision. The block is `(U * s) @ Vt`.

        Examples
        --------
        >>> F = tr.compress(np.ones((8, 8)), "F.bllr", rank=1, block=4)
        >>> F.block(0, 1)[1].round(3)
        array([4.])
        """
        (i, j), store = self._stored_position(i, j), self._store
        flipped = self._window.transposed
        if store.symmetric and i > j:
            i, j, flipped = j, i, not flipped
        (block,) = store.blocks([np.array([i, j])], np.result_type(self.dtype, np.float64))
        if isinstance(block.values, Terms):
            u, s, v = block.values.u.T, block.values.s, block.values.v
        else:
            u, s, v = np.linalg.svd(block.values, full_matrices=False)
        scale(s, block.exponent)
        return (v.T, s, u.T) if flipped else (u, s, v)

    @runs
    def apply(self, x: Any, **options: Unpack[RunOptions]) -> Array:
        """Multiply an array by the factors. This is the fast way to do so many times.

        Factors that fit the memory limit stay in memory for the next call. Others are streamed.

        Parameters
        ----------
        x
            A vector or a matrix.
        **options
            `memory` and the other options of `Matrix.compute`.

        Returns
        -------
        ndarray
            The product `F @ x`.

        Examples
        --------
        >>> F = tr.compress(np.ones((8, 8)), "F.bllr", rank=1, block=4)
        >>> F.apply(np.ones(8)).round(3)
        array([8., 8., 8., 8., 8., 8., 8., 8.])
        """
        x = np.asarray(x) if isinstance(x, np.matrix) else x
        if type(x) is np.ndarray and x.ndim in (1, 2) and len(x) == self.shape[1]:
            numeric_dtype(x.dtype, "The dtype of the array")
            columns, parsed = x if x.ndim == 2 else x[:, None], Options.parse(**options)
            y = self._cache.multiply(columns, self._window.transposed, parsed.limits)
            if y is not None:
                return y if x.ndim == 2 else y[:, 0]
        return super()._apply(x, **options)

    _apply = apply

    def __repr__(self) -> str:
        return (
            f"<tilerank.BLLR {format_shape(self.shape)} {self.dtype}, {format_size(self.nbytes)} "
            f"of factors, error {self.error:.3g}, from {self._window.base.name}>"
        )

    def _repr_html_(self) -> str:
        return factors_card(self._window, self.report)

    def _stored_position(self, i: int, j: int) -> Shape:
        down, across = self._window.orient(self._store.grid.counts)
        try:
            position = range(down)[operator.index(i)], range(across)[operator.index(j)]
        except (IndexError, TypeError):
            raise IndexingError(
                f"There is no block ({i!r}, {j!r}). Give a position in the grid of "
                f"{format_shape((down, across))} blocks."
            ) from None
        return self._window.orient(position)
