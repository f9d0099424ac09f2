"""The two plainest ways to get a matrix: opening and multiplying."""

from __future__ import annotations

import os
from typing import Any, Unpack, cast

from numpy.typing import DTypeLike

from tilerank.cluster.progress import Progress
from tilerank.pipelines.bllr import BLLR
from tilerank.pipelines.engine.options import Options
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
    """A lazy matrix over a path or URL, or an array or table of another library, dense or sparse.

    A file's format is recognised by its content; docs/files.md lists them. A folder, a glob or a
    list of files is their concatenation by rows. `key` names an array in a container, and
    `flatten=True` reads one of more dimensions as its first axis by the rest. Only metadata is
    read, except that text is scanned once, and a pipe is copied to `scratch`. `storage_options`
    are fsspec's.

    Packed and missing values in netCDF and Zarr are decoded by their CF attributes, unless
    `decode=False`.

    For tables, `delimiter`, `decimal`, `header`, `index`, `columns`, `skip`, `skip_footer`,
    `empty_rows` and `encoding` override what is detected. Raw binary takes `shape` and `dtype`, and
    perhaps `order` and `offset`.

    What a function of `linalg` has stored opens as that function returned it.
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
        return Matrix.of(found)
    return (BlockCholesky if base.store.header.cholesky else BLLR)(window.over(base))


def matmul(a: Any, b: Any, dtype: DTypeLike | None = None, *, labels: bool = False) -> Matrix:
    """The lazy product `a @ b` of anything that `open` takes. `dtype` is the result's.

    With `labels`, it takes those of the rows of `a` and of the columns of `b`.
    """
    return Matrix.of(multiplied(a, b, dtype, bool(labels)))
