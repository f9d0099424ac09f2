"""An element-wise function of a source, applied as panels stream."""

from collections.abc import Callable, Sequence

from tilerank.buffers import Array, DType, pieces
from tilerank.storage.core.source import Source
from tilerank.storage.core.view import View, Window
from tilerank.storage.sparse.mapped import SparseMap
from tilerank.storage.sparse.source import Sparse


class Mapped(Source):
    """A source that reads another as `via`, and overwrites the values with a function of them."""

    def __init__(
        self, source: Source, function: Callable[[Array], Array], via: DType, dtype: DType
    ) -> None:
        assert via.itemsize == dtype.itemsize
        self.source, self.function, self.via, self.dtype = source, function, via, dtype
        self.shape, self.profile, self.name = source.shape, source.profile, source.name
        self.in_memory, self.read_once = source.in_memory, source.read_once
        self.key, self.paths = (source, function, via), source.paths

    def read_into(self, rows: range, cols: range, out: Array, workspace: Array) -> None:
        assert out.itemsize == self.via.itemsize
        values = out.view(self.via)
        self.source.read_into(rows, cols, values, workspace)
        for piece in pieces(out.shape):
            out[piece] = self.function(values[piece])

    def identity(self) -> None:
        self.source.identity()


def mapped(window: Window, function: Callable[[Array], Array], via: DType, dtype: DType) -> Window:
    """Apply a function to a window as it is read. For a sparse window, it must map zero to zero."""
    if isinstance(base := window.base, Sparse):

        def of_entries(values: Sequence[Array]) -> Array:
            return function(values[0].astype(via)).astype(dtype)

        return window.over(SparseMap(base.shape, [View.of(base)], of_entries, dtype))
    return window.over(Mapped(window.base, function, via, dtype))
