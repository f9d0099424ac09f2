"""Compression by proxy points, checked on every entry."""

import numpy as np
import pytest

import tilerank as tr
from support import covariance, rebuild, relative_error
from tilerank import errors

pytestmark = pytest.mark.usefixtures("here")


def sphere(n):
    points = np.random.default_rng(0).standard_normal((n, 3))
    return points / np.linalg.norm(points, axis=1, keepdims=True)


@pytest.mark.parametrize(
    ("points", "about", "tol"),
    [
        (covariance(2500)[0], {"length_scale": 0.1, "nugget": 0.01}, 1e-6),
        (covariance(2500)[0] ** 5, {"kernel": "matern", "length_scale": [0.01, 0.1]}, 1e-4),
        (
            covariance(2500)[0],
            {"kernel": "gaussian", "length_scale": 0.02, "variance": 1e200},
            1e-8,
        ),
        (covariance(2500)[0], {"other": covariance(1700, 1)[0] + 0.5}, 1e-6),
        (
            covariance(2000, 1)[0],
            {"kernel": "gaussian", "length_scale": 0.4, "other": covariance(1500)[0] + [1.5, 0.7]},
            1e-9,
        ),
        (np.arange(2500.0) // 400, {"kernel": "matern", "nu": 2.5}, 1e-10),
        (sphere(2500), {"kernel": "matern"}, 1e-3),
    ],
)
def test_the_tolerance_holds(points, about, tol):
    k = tr.kernel_matrix(points, **about)
    factors = tr.compress(k, "f.bllr", tol=tol, proxy=True, block=160)
    assert relative_error(rebuild("f.bllr"), k.compute()) <= tol
    assert "estimated" in repr(factors.report)
    assert "estimated" in repr(tr.info("f.bllr"))
    assert factors.nbytes <= 1.1 * tr.compress(k, "g.bllr", tol=tol, block=160).nbytes


@pytest.mark.parametrize("symmetry", [True, False])
def test_a_transposed_window(symmetry):
    k = tr.kernel_matrix(covariance(2000)[0], nugget=0.5)[::-1, 100:].T
    factors = tr.compress(k, "f.bllr", tol=1e-4, proxy=True, block=128, symmetry=symmetry)
    assert factors.report.estimated
    assert relative_error(factors.compute(), k.compute()) <= 1e-4


def test_other_matrices_are_evaluated_whole():
    k = tr.kernel_matrix(covariance(600)[0], lambda r: np.maximum(0, 1 - 2 * r) ** 2)
    report = tr.compress(k, "f.bllr", tol=1e-4, proxy=True).report
    assert not report.estimated
    assert "Every entry was evaluated" in repr(report)
    with pytest.raises(errors.ArgumentError, match="tol="):
        tr.compress(k, "g.bllr", rank=3, proxy=True)
