"""A tile's accumulators as the state of a checkpoint, moved in pieces and never copied whole."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

from tilerank.buffers import Array, pieces
from tilerank.cluster.device import Device, Resident
from tilerank.cluster.executor import Tick
from tilerank.pipelines.product.panels import Panels
from tilerank.units import MiB

_PIECE = 4 * MiB


def piece_entries(panels: Panels, itemsize: int) -> int:
    return min(panels.piece or _PIECE, _PIECE // itemsize)


class Accumulators:
    def __init__(
        self, arrays: Sequence[Resident], meaning: str, panels: Panels, device: Device, tick: Tick
    ) -> None:
        size = piece_entries(panels, arrays[0].dtype.itemsize)
        self.arrays, self.device, self.tick = arrays, device, tick
        self.meaning, self.threads = meaning, panels.movers
        self.pieces = [(array, piece) for array in arrays for piece in pieces(array.shape, size)]

    def __len__(self) -> int:
        return len(self.pieces)

    def reading(self, piece: int) -> AbstractContextManager[Array]:
        return self.device.reading(self._piece(piece))

    def filling(self, piece: int) -> AbstractContextManager[Array]:
        return self.device.filling(self._piece(piece))

    def _piece(self, number: int) -> Resident:
        self.tick(0)  # A job that has stopped moves no more.
        array, piece = self.pieces[number]
        return array[piece]
