"""The functions of lazy matrices that are not methods."""

from collections.abc import Iterable
from typing import Any, Unpack

from tilerank.buffers import Array
from tilerank.errors import ArgumentError
from tilerank.pipelines.algebra import broadcasting
from tilerank.pipelines.algebra.joining import concatenated
from tilerank.pipelines.algebra.together import computed_together
from tilerank.pipelines.engine.options import Options, RunOptions
from tilerank.pipelines.matrix import Matrix
from tilerank.pipelines.operands import lazy


def where(condition: Any, x: Any, y: Any) -> Matrix:
    """The lazy matrix of `x` where `condition` is true, and of `y` elsewhere.

    Each is a number, or anything that `open` takes. They broadcast as in NumPy.
    """
    return Matrix.of(broadcasting.where(condition, x, y))


def concatenate(parts: Iterable[Any], axis: int = 0) -> Matrix:
    """The lazy matrix of several, each anything that `open` takes, joined along an axis.

    Parts that have the same labels along the other axis, in another order, are matched by name.
    """
    if isinstance(parts, str | Matrix) or not isinstance(parts, Iterable):
        raise ArgumentError("The parts must be in a list. Write tr.concatenate([a, b]).")
    return Matrix.of(concatenated([*map(lazy, parts)], axis))


def compute(*matrices: Any, **options: Unpack[RunOptions]) -> tuple[Array, ...]:
    """The values of several lazy matrices, from one job that shares their passes over the data.

    The options are those of `Matrix.compute`.
    """
    parsed = Options.parse(**options)
    given = [lazy(matrix, parsed) for matrix in matrices]
    arrays = computed_together([each._expression for each in given], parsed) if given else []
    return tuple(a.reshape(each.shape)[()] for a, each in zip(arrays, given, strict=True))
