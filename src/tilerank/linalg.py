"""`tilerank.linalg`: linear algebra beyond the product."""

from typing import Any

from tilerank.pipelines.algebra import statistics
from tilerank.pipelines.cholesky.cholesky import cholesky
from tilerank.pipelines.engine.signatures import lazy_call
from tilerank.pipelines.linalg.eigh import eigh
from tilerank.pipelines.linalg.lstsq import lstsq
from tilerank.pipelines.linalg.pca import pca
from tilerank.pipelines.linalg.svd import svd
from tilerank.pipelines.matrix import Matrix
from tilerank.pipelines.operands import lazy

__all__ = ["cholesky", "eigh", "lstsq", "norm", "pca", "svd"]


@lazy_call
def norm(x: Any, ord: Any = None, axis: statistics.Axis = None, keepdims: bool = False) -> Matrix:
    """Take the norm of a matrix or vector, or of each row or column, as NumPy does.

    Parameters
    ----------
    x
        Anything that `open` takes.
    ord
        By default the Euclidean or Frobenius norm. A vector takes any number, and a matrix "fro",
        ±1 or ±inf.
    axis, keepdims
        As for `Matrix.sum`.

    Returns
    -------
    Matrix
        The lazy result.

    Examples
    --------
    >>> tr.linalg.norm([[3.0, 4.0], [0.0, 1.0]], axis=1).compute()
    array([5., 1.])
    """
    return Matrix._of(statistics.norm(lazy(x), ord, axis, keepdims))


def __dir__() -> list[str]:
    return __all__
