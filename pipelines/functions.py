"""The functions of lazy matrices that are not methods."""

from collections.abc import Iterable
from typing import Any, Unpack

from tilerank.buffers import Array
from tilerank.errors import ArgumentError
from tilerank.pipelines.algebra import broadcasting
from tilerank.pipelines.algebra.joining import concatenated
from tilerank.pipelines.algebra.together import computed_together
from tilerank.pipelines.engine.options import Options, RunOptions
from tilerank.pipelines.engine.signatures import lazy_call, runs
from tilerank.pipelines.matrix import Matrix
from tilerank.pipelines.operands import lazy


@lazy_call
def where(condition: Any, x: Any, y: Any) -> Matrix:
    """Choose between two matrices, entry by entry.

    Parameters
    ----------
    condition, x, y
        Each is a number, or anything that `open` takes. They broadcast as in NumPy.

    Returns
    -------
    Matrix
        The lazy matrix of `x` where `condition` is true, and of `y` elsewhere.

    Examples
    --------
    >>> A = tr.open([1.0, np.nan, 3.0])
    >>> tr.where(np.isnan(A), 0, A).compute()
    array([1., 0., 3.])
    """
    return Matrix._of(broadcasting.where(condition, x, y))


@lazy_call
def concatenate(parts: Iterable[Any], axis: int = 0) -> Matrix:
    """Join matrices along an axis.

    Parameters
    ----------
    parts
        A list of anything that `open` takes. Parts that have the same labels along the other axis,
        in another order, are matched by name.
    axis
        0 puts them below each other, and 1 side by side.

    Returns
    -------
    Matrix
        The lazy result.

    Examples
    --------
    >>> tr.concatenate([np.ones((2, 3)), tr.random((5, 3))]).shape
    (7, 3)
    """
    if isinstance(parts, str | Matrix) or not isinstance(parts, Iterable):
        raise ArgumentError("The parts must be in a list. Write tr.concatenate([a, b]).")
    return Matrix._of(concatenated([*map(lazy, parts)], axis))


@runs
def compute(*matrices: Any, **options: Unpack[RunOptions]) -> tuple[Array, ...]:
    """Compute several lazy matrices in one job, which shares their passes over the data.

    Parameters
    ----------
    *matrices
        The lazy matrices.
    **options
        `memory` and the other options of `Matrix.compute`.

    Returns
    -------
    tuple of ndarray
        Their values, which are themselves outside the memory limit.

    Examples
    --------
    >>> A = tr.open([[1, 2], [3, 4]])
    >>> tr.compute(A.sum(axis=0), A.max(axis=1))
    (array([4, 6]), array([2, 4]))
    """
    parsed = Options.parse(**options)
    given = [lazy(matrix, parsed) for matrix in matrices]
    arrays = computed_together([each._expression for each in given], parsed) if given else []
    return tuple(a.reshape(each.shape)[()] for a, each in zip(arrays, given, strict=True))
