"""Which of a container's members is the matrix."""

from collections.abc import Collection, Mapping, Sequence
from math import inf, prod
from typing import NamedTuple

from tilerank.errors import FormatError
from tilerank.storage.formats.reading import listed
from tilerank.storage.formats.spool import shown

_SPARSE_PARTS = ("indptr", "indices", "data"), ("row", "col", "data")


class Unreadable(NamedTuple):
    """A member that may be the matrix, in a form that cannot be read."""

    problem: str
    """What the member is, and the remedy, worded to follow "X is"."""
    size: float = inf
    """How many numbers it holds. An array with at least as many may be chosen in its place."""


UNKNOWN_SHAPE = 2, 2
"""Stands for the shape of a member that has not been read, and makes it count as a matrix."""
RECORDS = "a table of records. Load it into a pandas.DataFrame, and save that with to_parquet"
SPARSE = Unreadable(
    "a sparse matrix that does not state its layout and shape. Load it with the library that "
    "wrote it, and save it with scipy.sparse.save_npz"
)
MATLAB_CELLS = (
    "one of MATLAB's cells, structures, tables or objects. Save the matrix in it as a variable of "
    "its own"
)


def chosen(
    path: object,
    kind: str,
    shapes: Mapping[str, Sequence[int]],
    key: str | None,
    unreadable: Mapping[str, Unreadable] | None = None,
) -> str:
    """Return the name of the array for `key`, or else of the only array or the only matrix.

    Raises if there is no clear choice, or if a larger unreadable member may be the matrix. `kind`
    names the container in messages, as in "a Zarr group".
    """
    for name in () if key is None else (key, key.strip("/")):
        if name in shapes:
            return name
    others, shapes = dict(unreadable or {}), dict(shapes)
    for prefix in _sparse_prefixes(shapes):
        others[prefix.rstrip("/._")] = SPARSE
        for name in [name for name in shapes if name.startswith(prefix)]:
            if prefix.endswith("/") or name[len(prefix) :] in ("shape", *sum(_SPARSE_PARTS, ())):
                del shapes[name]
    rival = key and key.strip("/")
    if key is None:
        matrices = [name for name, shape in shapes.items() if sum(n > 1 for n in shape) > 1]
        only = matrices or list(shapes)
        size = max((prod(shapes[name]) for name in only), default=0)
        rival = next((name for name in others if others[name].size > size), None)
        if rival is None and len(only) == 1:
            return only[0]
    names = sorted(shapes, key=lambda name: (not key or key not in name, len(shapes[name]) != 2))
    choice = "Check that it is the file you meant."
    if names:
        way = f"add its name to the path, as in {path}/{listed(names[:1])}, or give it"
        way = way if shown(path) == str(path) else "give its name"  # A pipe has no members.
        choice = f"{listed(names, 40)}. To read one, {way} as key= (--key)."
    if rival in others:
        subject = f"{path}/{listed([str(rival)])}" if rival else path
        more = f" The other arrays: {choice}" if names else ""
        raise FormatError(f"{subject} is {others[str(rival)].problem}.{more}")
    lacking = f" without the array {key!r}" if key else "" if names else " with no numeric array"
    raise FormatError(f"{path} is {kind}{lacking}. {'Its arrays: ' * bool(names)}{choice}")


def _sparse_prefixes(shapes: Mapping[str, Sequence[int]]) -> Collection[str]:
    """Return the name prefixes under which the three vectors of a sparse matrix are stored."""
    vectors = {name for name, shape in shapes.items() if len(shape) == 1}
    return {
        prefix: None
        for parts in _SPARSE_PARTS
        for prefix in (name.removesuffix(parts[0]) for name in shapes if name.endswith(parts[0]))
        if all(prefix + part in vectors for part in parts)
    }
