"""Copy a matrix to another format, dtype or chunk shape."""

import operator
from collections.abc import Sequence
from math import prod
from typing import Any, Unpack

from numpy.typing import DTypeLike

from tilerank.buffers import Shape
from tilerank.errors import ArgumentError, DTypeError
from tilerank.pipelines.matrix import Matrix, open
from tilerank.pipelines.options import RunOptions
from tilerank.storage.destination import Destination
from tilerank.storage.grid import grid_shape
from tilerank.storage.paths import Location
from tilerank.storage.source import numeric_dtype

_MOST_CHUNKS = 10_000_000


def convert(
    source: Any,
    dest: Location,
    *,
    key: str | None = None,
    dtype: DTypeLike | None = None,
    chunks: Sequence[int] | None = None,
    overwrite: bool = False,
    **options: Unpack[RunOptions],
) -> Matrix:
    """Stream anything that `open` takes to Zarr, .npy or text, and return the stored matrix.

    With `dtype`, floats may be rounded to narrower floats; any other change of value is an error.
    """
    access = options.get("storage_options")
    destination, matrix = (
        Destination.at(dest, access),
        open(source, key=key, storage_options=access),
    )
    stored = matrix.dtype if dtype is None else numeric_dtype(dtype)
    if matrix.dtype.kind == "c" and stored.kind != "c":
        raise DTypeError(f"{stored} would lose the imaginary parts. Use a complex dtype.")
    if chunks is not None and destination.format != "zarr":
        raise ArgumentError(f"{destination.path} is not Zarr, so it has no chunks. Omit them.")
    fixed = None if chunks is None else _chunk_shape(chunks, matrix)
    return matrix._save(destination, overwrite, options, stored, fixed)


def _chunk_shape(chunks: Sequence[int], matrix: Matrix) -> Shape:
    try:
        sides = [operator.index(side) for side in chunks]
    except TypeError:
        sides = []
    if len(sides) != max(1, matrix.ndim) or min(sides) < 1:
        raise ArgumentError(
            f"chunks={chunks!r} does not suit shape {matrix.shape}. Give one positive whole number "
            "for each dimension."
        )
    shape = matrix._expression.shape
    rows, cols = (max(1, min(pair)) for pair in zip([*sides, 1], shape, strict=False))
    if (files := prod(grid_shape(shape, (rows, cols)))) > _MOST_CHUNKS:
        raise ArgumentError(
            f"chunks={chunks!r} would make {files:,} files; the limit is {_MOST_CHUNKS:,}. "
            "Use larger chunks."
        )
    return rows, cols
