"""Sparse rows that are measured in one pass, and then centred and scaled without being filled."""

import numpy as np

from tilerank.buffers import Array, DType
from tilerank.pipelines.algebra.centring import standardised
from tilerank.pipelines.algebra.reducers import Fold, Moments, Norm, Reducer
from tilerank.pipelines.algebra.sparse_states import States, grouped
from tilerank.pipelines.engine.casting import does_not_fit
from tilerank.storage.core.view import Window
from tilerank.storage.sparse.selected import selected
from tilerank.storage.sparse.source import bands


class SparseRows:
    """The sparse counterpart of `DenseRows`. `window` has the rows that are to be multiplied."""

    def __init__(self, raw: Window, work: DType, centred: bool, scaled: bool) -> None:
        self.raw, (height, width) = raw, raw.shape
        self.stored = stored = raw.T if raw.transposed else raw
        reducers: list[Reducer] = [
            Fold(np.maximum, np.dtype(float)),
            Fold(np.minimum, np.dtype(float)),
        ]
        reducers.append(Moments(False, 0.0) if centred else Norm())
        largest, least, *state = self._reduced(reducers)
        shift = np.zeros(height)
        if centred:
            shift = np.where(largest == least, largest, Moments(False, None).result(state))
            state = [np.sqrt(Moments(False, 0.0).result(state) * width) * (largest != least)]
        self.norms = np.where(np.isfinite(largest) & np.isfinite(least), state[0], np.nan)
        if np.isinf(self.norms).any():
            raise does_not_fit(f"The spread of a row of {raw.base.name}", work)
        self.squares, self.window = self.norms**2, raw
        if centred or scaled:
            scale = self.norms if scaled else np.where(np.isnan(self.norms), np.nan, 1)
            scale = scale if centred else np.where(scale == 0, 1, scale)
            is_exact = np.abs(shift) * np.sqrt(width) > 2 * self.norms  # Most entries are stored.
            vectors = (v[None] if raw.transposed else v[:, None] for v in (shift, scale, is_exact))
            forwards = tuple(slice(None, None, s.step // abs(s.step)) for s in stored.spans)
            vectors = (v[forwards] for v in vectors)
            window = standardised(stored[forwards], *vectors, work)[forwards]  # type: ignore[arg-type, call-arg, index]
            self.window = window.T if raw.transposed else window

    def _reduced(self, reducers: list[Reducer]) -> list[Array]:
        (height, width), found = self.raw.shape, []
        for reducer in reducers:
            parts = len(reducer.of(np.ones((1, 1)), 0, np.positive))
            found.append(States(reducer, list(np.zeros((parts, height))), np.positive))
        for each in bands(self.stored):
            groups = grouped(each, self.stored.shape[1], int(self.raw.transposed))
            for states in found:
                states.add(*groups)
        for states in found:
            states.finish(width, np.zeros(1))
        return [part for states in found for part in states.state]


def touched_columns(sides: list[tuple[Window, Array]]) -> Array:
    """The columns in which those rows of sparse windows have entries."""
    found = np.empty(0, np.int64)
    for window, rows in sides:
        chosen = selected(window, rows)
        for each in bands(chosen.T if chosen.transposed else chosen):
            found = np.union1d(found, each.rows if chosen.transposed else each.indices)
    return found
