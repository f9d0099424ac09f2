"""What opening a path gives, and which of a container's arrays that is."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tilerank.errors import FormatError
from tilerank.storage.reading import listed
from tilerank.storage.source import Source
from tilerank.storage.view import View, Window


@dataclass(frozen=True)
class Opened:
    window: Window
    ndim: int
    format: str
    chunks: tuple[int, ...] | None = None


def oriented(source: Source, column_major: bool) -> Window:
    return View.of(source).T if column_major else View.of(source)


def chosen(container: str, shapes: Mapping[str, Sequence[int]], key: str | None) -> str:
    """The array of that name, or else the only one, or else the only matrix among vectors.

    `container` reads "X is a Zarr group".
    """
    if key is None:
        matrices = [name for name, shape in shapes.items() if sum(n > 1 for n in shape) > 1]
        if len(only := matrices or list(shapes)) == 1:
            return only[0]
    elif found := [name for name in (key, key.strip("/")) if name in shapes]:
        return found[0]
    names = sorted(shapes, key=lambda name: (not key or key not in name, len(shapes[name]) != 2))
    raise FormatError(
        f"{container}{f' without the array {key!r}' if key else ''}. Its arrays: "
        f"{listed(names, 40)}. Add one of these names to the path, or give it as key= (--key)."
    )
