"""A store of factors as a matrix: windows of the approximation, in the user's order."""

from dataclasses import dataclass

import numpy as np

from tilerank.buffers import Array, scale
from tilerank.caching import cached_property
from tilerank.errors import DoesNotFitError
from tilerank.storage.core.source import ReadProfile, Source
from tilerank.storage.fs.paths import Place
from tilerank.storage.stores.bllr.records import Terms, parts
from tilerank.storage.stores.bllr.store import Block, FactorStore

Index = Array | slice


@dataclass(frozen=True)
class Selection:
    """Where some rows, or some columns, lie among the blocks."""

    blocks: Array
    """The block that each row or column lies in."""
    offsets: Array
    """The position of each row or column inside its block."""
    touched: Array
    """For each block, whether any of the rows or columns lies in it."""

    def groups(self) -> dict[int, tuple[Index, Index]]:
        """Map each touched block to the offsets in it, and their positions in the selection."""
        order = np.argsort(self.blocks, kind="stable")
        found, starts = np.unique(self.blocks[order], return_index=True)
        return {
            int(block): (_simplified(self.offsets[positions]), _simplified(positions))
            for block, positions in zip(found, np.split(order, starts[1:]), strict=True)
        }


class FactorSource(Source):
    def __init__(
        self, store: FactorStore, paths: tuple[Place, ...], reordered: bool = True
    ) -> None:
        """Unless `reordered`, rows and columns stay in the order of the store."""
        self.store, self.paths = store, paths
        self.orders = store.orders if reordered else (None, None)
        self.shape, self.dtype, self.symmetric = store.grid.shape, store.dtype, store.symmetric
        self.name, self.key = str(store.folder), (str(store.folder), store.header.digest, reordered)
        # A window of a reordered matrix has entries in nearly every block.
        (rows, cols), reordered = store.grid.block, self.orders[0] is not None
        seconds = store.nbytes * 1e-9 + store.grid.blocks * 60e-6
        self.profile = ReadProfile(
            grain=(1, 1),
            request=self.shape if reordered else (rows, self.shape[1]),
            overhead=store.reader_memory
            + min(rows * cols, 2**18) * 32 * parts(self.dtype)
            + 64 * min(sum(self.shape), 2**18),
            request_seconds=seconds / (1 if reordered else 4 * store.grid.counts[0]),
            byte_seconds=1e-9,
            unit=f"a block of {self.name}",
        )

    def identity(self) -> str:
        self.store.check_unchanged()
        return self.store.header.digest

    @cached_property
    def _positions(self) -> list[Array | None]:
        return [None if order is None else np.argsort(order) for order in self.orders]

    def select(self, axis: int, span: range) -> Selection:
        grid, positions = self.store.grid, self._positions[axis]
        edges = np.array(grid.col_edges if axis else grid.row_edges)
        stored = np.arange(span.start, span.stop, span.step)
        stored = stored if positions is None else positions[stored]
        blocks = np.searchsorted(edges, stored, "right") - 1
        return Selection(
            blocks, stored - edges[blocks], np.bincount(blocks, minlength=len(edges) - 1) > 0
        )

    def read_into(self, rows: range, cols: range, out: Array, workspace: Array) -> None:
        down, across = self.select(0, rows), self.select(1, cols)
        row_groups, col_groups = down.groups(), across.groups()
        needed = self.store.needed(down.touched[:, None] & across.touched)
        out.fill(0)
        try:
            with np.errstate(over="raise"):
                for block in self.store.blocks(needed, np.result_type(self.dtype, np.float64)):
                    i, j = block.i, block.j
                    if i in row_groups and j in col_groups:
                        _evaluate(block, row_groups[i], col_groups[j], out)
                    if self.symmetric and i != j and j in row_groups and i in col_groups:
                        _evaluate(block, col_groups[i], row_groups[j], out.T)
        except FloatingPointError:
            raise DoesNotFitError(
                f"A value of {self.name} does not fit {out.dtype}, since the original lay within "
                "the error of the largest one. Convert it to a wider dtype."
            ) from None


def _evaluate(
    block: Block, rows: tuple[Index, Index], cols: tuple[Index, Index], out: Array
) -> None:
    """Write a part of a block to `out`, computed in double precision and rounded once."""
    if isinstance(terms := block.values, Terms):
        left, right = terms.u[:, rows[0]].T * terms.s, terms.v[:, cols[0]]
    else:
        left, right = terms[rows[0]], None
    places = np.arange(len(out))[rows[1]] if isinstance(rows[1], slice) else rows[1]
    step = max(1, 2**18 // (left if right is None else right).shape[1])
    for top in range(0, len(left), step):
        strip = left[top : top + step]
        values = np.array(strip[:, cols[0]], order="C") if right is None else strip @ right
        down = _simplified(places[top : top + step])
        both = isinstance(down, np.ndarray) and isinstance(cols[1], np.ndarray)
        out[np.c_[down] if both else down, cols[1]] = scale(values, block.exponent)


def _simplified(indices: Array) -> Index:
    """Return a slice if the indices are consecutive, and otherwise the indices."""
    first, last = int(indices[0]), int(indices[-1])
    consecutive = last - first == len(indices) - 1 and (np.diff(indices) == 1).all()
    return slice(first, last + 1) if consecutive else indices
