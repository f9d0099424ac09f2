"""Copy a matrix to another format, dtype or chunk shape."""

from typing import Any, Unpack

from numpy.typing import DTypeLike

from tilerank.errors import DTypeError
from tilerank.pipelines.engine.options import Options, RunOptions, SaveOptions
from tilerank.pipelines.engine.results import Saving
from tilerank.pipelines.engine.signatures import takes
from tilerank.pipelines.matrix import Matrix
from tilerank.pipelines.opening import open
from tilerank.storage.commit.destination import Destination
from tilerank.storage.core.source import numeric_dtype
from tilerank.storage.formats.reading import ReadOptions
from tilerank.storage.fs.paths import Location


class ConvertOptions(SaveOptions, ReadOptions, total=False):
    pass


@takes(SaveOptions, RunOptions, ReadOptions)
def convert(
    source: Any,
    dest: Location,
    *,
    key: str | None = None,
    dtype: DTypeLike | None = None,
    labels: bool = True,
    sparse: bool = False,
    overwrite: bool = False,
    **options: Unpack[ConvertOptions],
) -> Matrix:
    """Copy a matrix to Zarr, .npy, Parquet or text, under the memory limit.

    Parameters
    ----------
    source, key
        As for `open`.
    dest, sparse, overwrite
        As for `Matrix.save`.
    dtype
        The type of the copy, and with `shape` also that of the raw values. Floats may be rounded
        to narrower floats. Any other change of a value is an error.
    labels
        Whether to keep the names of the rows and columns.
    **options
        `chunks`, `codec`, `memory` and the other options of `Matrix.save` and of `open`.

    Returns
    -------
    Matrix
        The copy, with the job's `report`.

    Examples
    --------
    >>> np.savetxt("A.txt", np.eye(4))
    >>> tr.convert("A.txt", "A.zarr", dtype="float32", chunks=(2, 2)).dtype
    dtype('float32')
    """
    dest = "" if dest is None else dest
    matrix, job = conversion(source, dest, key, dtype, labels, sparse, **options)
    return matrix._save(job, overwrite)


def conversion(
    source: Any,
    dest: Location | None,
    key: str | None = None,
    dtype: DTypeLike | None = None,
    labels: bool = True,
    sparse: bool = False,
    **options: Unpack[ConvertOptions],
) -> tuple[Matrix, Saving]:
    """The opened source, and the job that would copy it. Without `dest`, to a Zarr store."""
    running: Any = dict(options)
    reading = {name: running.pop(name) for name in ReadOptions.__annotations__ if name in running}
    parsed = Options.for_saving(True, **running)
    if destination := None if dest is None else Destination.at(dest, parsed.storage_options):
        parsed.chunking.check(destination)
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
    return matrix, matrix._job(destination, running, bool(labels), bool(sparse), dtype=stored)
