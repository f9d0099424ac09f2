"""`tilerank.linalg`: linear algebra beyond the product."""

from typing import Any

from tilerank.pipelines.algebra import statistics
from tilerank.pipelines.cholesky.cholesky import cholesky
from tilerank.pipelines.linalg.eigh import eigh
from tilerank.pipelines.linalg.lstsq import lstsq
from tilerank.pipelines.linalg.pca import pca
from tilerank.pipelines.linalg.svd import svd
from tilerank.pipelines.matrix import Matrix
from tilerank.pipelines.operands import lazy

__all__ = ["cholesky", "eigh", "lstsq", "norm", "pca", "svd"]


def norm(x: Any, ord: Any = None, axis: statistics.Axis = None, keepdims: bool = False) -> Matrix:
    """The lazy norm of anything that `open` takes, or of its rows or columns, as in NumPy.

    By default it is the Euclidean or Frobenius norm. A vector takes any number as `ord`, and a
    matrix "fro", ±1 or ±inf.
    """
    return Matrix.of(statistics.norm(lazy(x), ord, axis, keepdims))
