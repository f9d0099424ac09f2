from collections import deque

import numpy as np
import pytest

import tilerank as tr
from support import sample
from tilerank.pipelines.matrix import Matrix

A, X = sample((7, 5)), sample(5)
BOUNDED = [
    *(np.sum, np.mean, np.var, np.nanstd, np.amax, np.nanmin, np.argmax, np.any, np.ptp),
    *(np.count_nonzero, np.average, np.diag, np.diagonal, np.trace, np.linalg.norm, np.size),
    *(np.linalg.vector_norm, np.linalg.matrix_norm, lambda a: np.size(a=a)),
    *(np.shape, np.real, np.imag, np.zeros_like, np.iscomplexobj),
    lambda a: np.std(a, 0, ddof=1, keepdims=True),
    lambda a: np.sum(a, axis=1, dtype="float32", out=None),
    lambda a: np.linalg.norm(a, 1, axis=1),
    lambda a: np.dot(a, X),
    lambda a: np.dot(X, a.T),
    lambda a: np.dot(a, 2),
    lambda a: np.inner(a, A),
    lambda a: np.vdot(a, A),
    lambda a: np.diag(a, -2),
    lambda a: np.clip(a, -1, 0.5),
    lambda a: np.where(A > 0, a, 0),
    lambda a: np.take(a, [2, 0, 1], axis=1),
    lambda a: np.concatenate([a, A]),
    lambda a: np.allclose(a, A + 1e-12),
    lambda a: np.array_equal(a, A.T),
]
OTHERS = [
    *(np.cumsum, np.median, np.transpose, np.sort, np.ravel, np.round, np.linalg.pinv),
    lambda a: np.linalg.norm(a, 2),
    lambda a: np.diag(a[0]),
    lambda a: np.sum(a, where=A > 0),
    lambda a: np.vstack([a, a]),
    lambda a: np.stack(deque([a, a])),
    lambda a: np.where(a > 0, "x", "y") == "x",
    lambda a: np.dot(a, np.ones((2, 5, 3))),
    lambda a: np.where(a > 0),
    lambda a: np.concatenate([a, a], axis=None),
]


@pytest.mark.parametrize("function", BOUNDED + OTHERS)
def test_a_function_gives_numpys_value(function, monkeypatch):
    if function in BOUNDED:
        monkeypatch.setattr(Matrix, "__array__", None)  # It must not load the matrix.
    found, wanted = function(tr.open(A)), function(A)
    assert type(found) is type(wanted) or function is np.count_nonzero
    np.testing.assert_allclose(found, wanted, 1e-6, strict=True)
