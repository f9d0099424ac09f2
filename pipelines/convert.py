"""Copy a matrix to another format, dtype or chunk shape."""

import operator
from collections.abc import Sequence
from math import prod
from typing import Any, Unpack

from numpy.typing import DTypeLike

from tilerank.buffers import Shape
from tilerank.errors import ArgumentError, DTypeError
from tilerank.pipelines.engine.options import Options, RunOptions
from tilerank.pipelines.matrix import Matrix
from tilerank.pipelines.opening import open
from tilerank.storage.commit.destination import Destination
from tilerank.storage.core.grid import grid_shape
from tilerank.storage.core.source import numeric_dtype
from tilerank.storage.formats.reading import ReadOptions
from tilerank.storage.fs.paths import Location
from tilerank.storage.stores.codecs import checked

_MOST_CHUNKS = 10_000_000


class ConvertOptions(RunOptions, ReadOptions, total=False):
    pass


def convert(
    source: Any,
    dest: Location,
    *,
    key: str | None = None,
    dtype: DTypeLike | None = None,
    chunks: Sequence[int] | None = None,
    codec: str | None = None,
    labels: bool = True,
    sparse: bool = False,
    overwrite: bool = False,
    **options: Unpack[ConvertOptions],
) -> Matrix:
    """Stream anything that `open` takes to Zarr, .npy, Parquet or text, and return the copy.

    With `dtype`, floats may be rounded to narrower floats; any other change of value is an error.
    With `shape`, it is the type of the raw values. `codec` is "zstd", "blosc" or "gzip", for Zarr.
    `labels=False` leaves out the names of rows and columns. The options are those of `open` and
    of `Matrix.save`.
    """
    running: Any = dict(options)
    reading = {name: running.pop(name) for name in ReadOptions.__annotations__ if name in running}
    parsed, codec = Options.parse(**running), checked(codec)
    destination = Destination.at(dest, parsed.storage_options)
    if destination.format != "zarr" and (chunks is not None or codec):
        raise ArgumentError(
            f"{destination.path} is not Zarr, so it has no chunks and no codec. Omit them."
        )
    matrix = open(
        source,
        key=key,
        dtype=None if reading.get("shape") is None else dtype,
        progress=parsed.progress,
        scratch=parsed.scratch,
        storage_options=parsed.storage_options,
        **reading,
    )
    stored = matrix.dtype if dtype is None else numeric_dtype(dtype)
    if matrix.dtype.kind == "c" and stored.kind != "c":
        raise DTypeError(f"{stored} would lose the imaginary parts. Use a complex dtype.")
    fixed = None if chunks is None else _chunk_shape(chunks, matrix)
    return matrix._save(
        *(destination, overwrite, running),
        keeps_labels=bool(labels),
        sparse=bool(sparse),
        dtype=stored,
        chunks=fixed,
        codec=codec,
    )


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
