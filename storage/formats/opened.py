"""What opening a path gives."""

from dataclasses import dataclass

from tilerank.storage.core.gathered import in_c_order
from tilerank.storage.core.source import Source
from tilerank.storage.core.view import View, Window


@dataclass(frozen=True)
class Opened:
    window: Window
    ndim: int
    format: str
    chunks: tuple[int, ...] | None = None


def oriented(source: Source, column_major: bool, shape: tuple[int, ...] = ()) -> Window:
    """Return a source's window, transposed if the data is column-major.

    `shape` is the array's, before it was flattened.
    """
    if column_major and len(shape) > 2 and all(shape):
        return in_c_order(source, shape)
    return View.of(source).T if column_major else View.of(source)
