"""`tilerank.similarity`: the lazy matrix of a metric between rows."""

import os
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tilerank.errors import ArgumentError, DTypeError, ShapeError
from tilerank.pipelines.engine.expression import Expression
from tilerank.pipelines.engine.options import Options
from tilerank.pipelines.engine.signatures import lazy_call
from tilerank.pipelines.matrix import Matrix
from tilerank.pipelines.opening import operand
from tilerank.pipelines.product.operation import Product
from tilerank.pipelines.similarity.metrics import METRICS, metric_name
from tilerank.storage.core.source import numeric_dtype
from tilerank.storage.core.view import View
from tilerank.units import count


@lazy_call
def similarity(
    X: Any, Y: Any = None, metric: str = "cosine", *, dtype: DTypeLike | None = None
) -> Matrix:
    """Compare each row of X with each row of Y.

    Parameters
    ----------
    X, Y
        Anything that `open` takes, with a row for each item. By default Y is X.
    metric
        "cosine", "dot", "correlation", "covariance" or "euclidean".
    dtype
        By default float32 for operands of half or single precision, and otherwise float64.

    Returns
    -------
    Matrix
        The lazy matrix of scores, with the labels of the rows on both axes.

    Examples
    --------
    >>> X = [[0.0, 0.0], [3.0, 4.0], [3.0, 5.0]]
    >>> tr.similarity(X, metric="euclidean")[1].compute().round(6)
    array([5., 0., 1.])
    """
    row_metric, x = METRICS[name := metric_name(metric)], _rows(operand(X), "X")
    y = x if Y is None or Y is X else _rows(operand(_checked(Y)), "Y")
    if x.shape[1] != y.shape[1]:
        raise ShapeError(
            f"The rows of X have {count(x.shape[1], 'value')}, and those of Y {y.shape[1]:,}. "
            "Rows are compared with rows: give both the same width, or transpose them with .T "
            "(--transpose)."
        )
    if x.shape[1] < (least := 2 if row_metric and row_metric.centred else 1):
        raise ShapeError(
            f"Rows of {count(x.shape[1], 'value')} have no {name}: that takes {least} or more. "
            "To compare columns, transpose with .T (--transpose)."
        )
    is_single = all(side.dtype.kind == "f" and side.dtype.itemsize <= 4 for side in (x, y))
    result = np.dtype("f4" if is_single else "f8") if dtype is None else numeric_dtype(dtype)
    if result.kind != "f":
        raise DTypeError(f"Scores cannot be {result}. Use float16, float32 or float64.")
    return Matrix(View.of(Product(x, y.T, result, True, row_metric, True)), 2)


def opened_similarity(X: Any, Y: Any, metric: str, options: Options) -> tuple[Expression, str]:
    """Return the lazy scores and the metric's name, opening any paths with the caller's options."""
    name = metric_name(metric)
    x = operand(X, options=options)
    y = None if Y is None or Y is X else operand(_checked(Y), options=options)
    return similarity(x, y, name)._expression, name


def _checked(Y: Any) -> Any:
    if isinstance(Y, int) or (isinstance(Y, str) and Y in METRICS and not os.path.exists(Y)):
        name = "k" if isinstance(Y, int) else "metric"
        raise ArgumentError(f"The second argument is Y, a matrix. Write {name}={Y!r}.")
    return Y


def _rows(matrix: Matrix, name: str) -> Expression:
    if not matrix.ndim:
        raise ShapeError(f"{name} is a scalar, so it has no rows. Give a matrix or a vector.")
    if matrix.dtype.kind == "c":
        raise DTypeError(
            f"{name} is complex, and the metrics are for real rows. Put the real and imaginary "
            "parts side by side, or multiply with @."
        )
    return matrix._expression if matrix.ndim == 2 else matrix._expression.T
