"""The two plainest ways to get a matrix: opening and multiplying."""

from __future__ import annotations

import os
from typing import Any, Unpack, cast

from numpy.typing import DTypeLike

from tilerank.cluster.progress import Progress
from tilerank.pipelines.bllr import BLLR
from tilerank.pipelines.engine.options import Options
from tilerank.pipelines.engine.signatures import lazy_call, takes
from tilerank.pipelines.factored.tiling import Factors
from tilerank.pipelines.linalg.factor import BlockCholesky, Cholesky
from tilerank.pipelines.linalg.results import stored_result
from tilerank.pipelines.matrix import Matrix
from tilerank.pipelines.operands import Lazy, lazy, multiplied, opened
from tilerank.storage.formats.reading import (
    Reading,
    ReadOptions,
)
from tilerank.storage.fs.failures import storage_errors
from tilerank.storage.fs.paths import Location, StorageOptions, folder_at, is_pipe, locate
from tilerank.storage.fs.remote.url import Url
from tilerank.storage.stores.cholesky import LowerTriangle
from tilerank.storage.stores.group import DECOMPOSITIONS, Group, kind_of


@lazy_call
@takes(ReadOptions)
def open(
    source: Any,
    *,
    key: str | None = None,
    dtype: DTypeLike | None = None,
    progress: bool | None = None,
    scratch: Location | None = None,
    storage_options: StorageOptions = None,
    **reading: Unpack[ReadOptions],
) -> Matrix:
    """Open a file, a store or another library's array as a lazy matrix.

    Only metadata is read, except that a text is scanned once.

    Parameters
    ----------
    source
        A path or URL, whose format is recognised by its content: Zarr, .npy, HDF5, AnnData,
        Parquet, PLINK, CSV and more. A folder, a glob or a list of files is joined by rows. It may
        also be an array or table of NumPy, SciPy, pandas, xarray, PyTorch, h5py, Arrow or Dask.
    key
        The name of an array in a container that has several.
    dtype
        The type of the values in raw binary.
    progress
        Whether to show the scan of a text, and what was detected.
    scratch
        The folder to which a pipe is copied.
    storage_options
        fsspec's options for a URL.
    **reading
        `delimiter`, `header`, `index`, `columns` and the other options for reading.

    Returns
    -------
    Matrix
        A store of factors gives a `BLLR`, and what a function of `linalg` has stored opens as that
        function returned it.

    Raises
    ------
    FormatError
        If the file is malformed or ambiguous. The message names the option that settles it.

    Examples
    --------
    >>> from pathlib import Path
    >>> _ = Path("prices.csv").write_text("shop,tea,milk\\nNorth,2.5,1\\nSouth,3,1.2\\n")
    >>> A = tr.open("prices.csv")
    >>> A.shape, A.row_labels
    ((2, 2), ['North', 'South'])
    """
    how = Reading.parse(key, dtype, Progress(progress).brief.stage, reading)
    options = Options.parse(progress=progress, scratch=scratch, storage_options=storage_options)
    if key is None and (found := decomposition(source, options)):
        return cast(Matrix, found)
    return _matrix(opened(source, how, options))


def decomposition(source: Any, options: Options) -> Any:
    """The result of svd, pca or eigh that is stored there, if one is."""
    if not isinstance(source, str | os.PathLike | Url) or is_pipe(source):
        return None
    with storage_errors(f"read {(place := locate(source, options.storage_options))}"):
        kind = kind_of(folder_at(place))
        return stored_result(Group(place)) if kind in DECOMPOSITIONS else None


def operand(source: Any, options: Options | None = None) -> Matrix:
    """For a call that takes no options for reading."""
    return _matrix(lazy(source, options))


def _matrix(found: Lazy) -> Matrix:
    if isinstance(found, Matrix):
        return found
    window = found._expression
    if isinstance(window.base, LowerTriangle):
        return Cholesky(window, 2)
    if not isinstance(base := window.base, Factors):
        return Matrix._of(found)
    return (BlockCholesky if base.store.header.cholesky else BLLR)(window.over(base))


@lazy_call
def matmul(a: Any, b: Any, dtype: DTypeLike | None = None, *, labels: bool = False) -> Matrix:
    """Multiply two matrices, as `a @ b` does.

    Parameters
    ----------
    a, b
        Anything that `open` takes. One of one dimension is a vector, as in NumPy.
    dtype
        The type of the result. By default the operands are promoted as in NumPy.
    labels
        Whether the result has the labels of the rows of `a` and of the columns of `b`.

    Returns
    -------
    Matrix
        The lazy product.

    Examples
    --------
    >>> tr.matmul([[1, 2], [3, 4]], [1, 1], dtype="float32").compute()
    array([3., 7.], dtype=float32)
    """
    return Matrix._of(multiplied(a, b, dtype, bool(labels)))
