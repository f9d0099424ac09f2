"""Solutions against residuals on the dense matrix."""

import re
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import tilerank as tr
from support import covariance, names, relative_error, sample
from tilerank import errors
from tilerank.pipelines.linalg import refinement

pytestmark = pytest.mark.usefixtures("here")


def residuals(k, x, y):
    return np.linalg.norm(k @ x - y, axis=0) / np.linalg.norm(y, axis=0)


@pytest.mark.parametrize("kernel", ["exponential", "gaussian"])
def test_a_factor_that_is_opened_again_keeps_its_points(kernel):
    points, y = covariance(700)[0], sample((700, 3))
    about = {"length_scale": [0.1, 0.3], "variance": 2, "nugget": 0.01 + points[:, 0]}
    tr.linalg.cholesky(k := tr.kernel_matrix(points, kernel, **about), "k.chol", tol=1e-3)
    factor = tr.open("k.chol")
    found = residuals(k.compute(), factor.solve(y, rtol=1e-11), y)
    assert found.max() <= 1e-11
    assert found.max() <= factor.solve_report.residual <= 1e-11
    assert residuals(k.compute(), factor.solve(y, rtol=np.inf), y).min() > 1e-7


def test_it_finds_a_stored_matrix_only_while_that_is_unchanged():
    np.save("k.npy", k := covariance(200)[1])
    tr.linalg.cholesky("k.npy", "k.chol", tol=1e-4, block=32)
    y = sample(200)
    assert residuals(k, tr.open("k.chol").solve(y), y) <= 1e-8
    np.save("k.npy", 2 * k)
    with pytest.raises(errors.ArgumentError, match="matrix="):
        tr.open("k.chol").solve(y)
    assert residuals(k, tr.open("k.chol").solve(y, matrix=k), y) <= 1e-8
    with pytest.raises(errors.ShapeError):
        tr.open("k.chol").solve(y, matrix=k[1:, 1:])
    with pytest.raises(errors.NotPositiveDefiniteError):
        tr.open("k.chol").solve(y, matrix=-k)
    with pytest.raises(errors.ConvergenceError, match="100 steps"):
        tr.open("k.chol").solve(y, matrix=np.diag(np.geomspace(1, 1e-9, 200)))


def test_it_names_the_residual_that_rounding_allows():
    k, y = tr.kernel_matrix(covariance(600)[0], "gaussian", nugget=1e-9), sample(600)
    factor = tr.linalg.cholesky(k, "k.chol", tol=1e-6)
    with pytest.raises(errors.ConvergenceError, match="rounding allows") as refusal:
        factor.solve(y)
    rtol = float(re.search(r"Pass rtol=(\S+)", str(refusal.value))[1])
    assert residuals(k.compute(), factor.solve(y, rtol=rtol), y) <= rtol <= 1e-4


def test_a_dense_factor_in_single_precision_is_refined_on_request():
    k, y = covariance(100)[1].astype("f4"), sample(100, "f4")
    factor = tr.linalg.cholesky(k, "k.chol")
    assert factor.solve(y).dtype == "f4"
    assert residuals(k, factor.solve(y, rtol=1e-12), y) <= 1e-12


def test_columns_of_every_size_and_kind():
    k = tr.kernel_matrix(covariance(300)[0], nugget=0.01)
    factor, y = tr.linalg.cholesky(k, "k.chol", tol=1e-4), sample((300, 4), "c16")
    y *= [1e-250, 0, 1, 1e250]
    found = k.compute() @ factor.solve(y)
    assert not found[:, 1].any()
    assert all(relative_error(found[:, j], y[:, j]) <= 1e-8 for j in (0, 2, 3))
    assert factor.solve(y[:, :0]).shape == (300, 0)
    assert residuals(k.compute(), factor.solve(np.ones(300, "i1")), np.ones(300)) <= 1e-8
    with pytest.raises(errors.NotFiniteError, match="y holds nan at row 0"):
        factor.solve(np.full(300, np.nan))
    with pytest.raises(errors.DoesNotFitError):
        factor.solve(sample(300) * 4e307)


@pytest.mark.parametrize("arrays", [9, 500])
def test_a_stored_solution_in_one_batch_or_several(arrays):
    named, k, y = [f"p{n}" for n in range(200)], covariance(200)[1], sample((200, 150))
    factor = tr.linalg.cholesky(pd.DataFrame(k, named, named), "k.chol", tol=1e-4, block=64)
    with patch.object(refinement, "_ARRAYS", arrays):
        stored = factor.solve(y, dest="x.csv", memory="200MiB")
    assert residuals(k, stored.compute(), y).max() <= 1e-8
    assert (stored.row_labels, names()) == (named, ["k.chol", "x.csv"])
    assert "measured" in repr(stored.report)


@pytest.mark.parametrize(("accuracy", "is_estimated"), [(1e-14, True), (1e-5, False)])
def test_many_points_use_skeletons_unless_exact_rows_disagree(accuracy, is_estimated):
    points, y = np.random.default_rng(0).random(5000), sample((5000, 2))
    k = tr.kernel_matrix(points, "gaussian", length_scale=0.1, variance=2, nugget=0.1)
    factor = tr.linalg.cholesky(k, "k.chol", tol=1e-6, nugget=0.1)
    with patch.multiple(refinement, _SKELETONS_FROM=0, FINEST=accuracy):
        x = factor.solve(y)
    assert factor.solve_report.estimated == is_estimated
    assert residuals(k.compute() + 0.1 * np.eye(5000), x, y).max() <= 1e-8


def test_kriging_in_a_few_lines():
    points, new = covariance(500)[0], covariance(40, 1)[0]
    about, y = {"length_scale": 0.2, "variance": 2}, np.sin(9 * points[:, 0])
    k = tr.kernel_matrix(points, "matern", nugget=0.01, **about)
    factor = tr.linalg.cholesky(k, "k.chol", tol=1e-6)
    cross = tr.kernel_matrix(new, "matern", other=points, **about)
    weights = np.linalg.solve(k.compute(), cross.compute().T)
    assert_allclose(cross @ factor.solve(y), y @ weights, atol=1e-7)
    variance = 2 - (cross.T * factor.solve(cross.T)).sum(axis=0)
    assert_allclose(variance, 2 - (cross.compute().T * weights).sum(axis=0), rtol=1e-5)
