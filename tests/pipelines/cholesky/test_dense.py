"""The factor against LAPACK's, and against its backward error bound."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse as sp
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import tilerank as tr
from support import covariance, interrupted_after, names, sample, small_tiles
from tilerank import errors

pytestmark = pytest.mark.usefixtures("here")


def factored(k, **options):
    """In many narrow columns."""
    with small_tiles(16):
        return tr.linalg.cholesky(k, "k.chol", **options)


def definite(n, dtype="f8", condition=100.0):
    q = np.linalg.qr(sample((n, n), np.result_type(dtype, "f8")))[0]
    return ((q * np.geomspace(1, 1 / condition, n)) @ q.conj().T).astype(dtype)


def assert_factor(factor, k):
    """|K − L Lᴴ| ≤ (n + 1) ε |L| |Lᴴ|, and a solve is backward stable."""
    lower, y = factor.compute().astype("c16"), sample((len(k), 3), factor.dtype)
    bound = (len(k) + 2) * np.finfo(factor.dtype).eps * (abs(lower) @ abs(lower).T)
    assert not np.triu(lower, 1).any()
    assert (np.tril(abs(lower @ lower.conj().T - k)) <= bound).all()
    x = factor.solve(y)
    assert (x.dtype, x.shape) == (factor.dtype, y.shape)
    assert (abs(k @ x.astype("c16") - y) <= 3 * bound @ abs(x)).all()


@settings(max_examples=12)
@given(st.integers(1, 70), st.sampled_from(["f4", "f8", "c8", "c16"]))
def test_any_size_and_type(n, dtype):
    factor = factored(k := definite(n, dtype), overwrite=True)
    assert_factor(factor, k)
    assert factor.logdet == pytest.approx(np.linalg.slogdet(k.astype("c16"))[1], rel=1e-5, abs=1e-6)


def test_wide_columns_and_a_high_condition_number():
    k = definite(270, condition=1e13)
    assert_factor(factored(k), k)
    assert zarr.open_group("k.chol")["below-0"].shape == (238, 32)


@pytest.mark.parametrize("kind", ["kernel", "bllr", "lazy", "sparse", "integers"])
def test_every_kind_of_operand(kind):
    points, dense = covariance(50)
    given = {
        "kernel": lambda: tr.kernel_matrix(points, length_scale=0.1),
        "bllr": lambda: tr.compress(dense, "f.bllr", tol=1e-6, block=20, points=points),
        "lazy": lambda: tr.open(dense) @ tr.open(dense).T + np.eye(50),
        "sparse": lambda: tr.open(sp.coo_array(dense * (dense > 0.3) + 9 * np.eye(50))),
        "integers": lambda: tr.open((dense * 9 + 100 * np.eye(50)).astype("i1")),
    }[kind]()
    assert_allclose(factored(given), np.linalg.cholesky(given.compute()), atol=1e-12)


def test_the_store_opens_again_as_a_matrix_with_labels():
    k, named = definite(40), [f"p{n}" for n in range(40)]
    factored(pd.DataFrame(k, named, named))
    factor, exact, y = tr.open("k.chol"), np.linalg.cholesky(k), sample((40, 100))
    assert factor.row_labels == factor.column_labels == named
    assert_allclose(factor[3:37:5, ::-3], exact[3:37:5, ::-3], atol=1e-13)
    assert_allclose(factor @ factor.T, k, atol=1e-13)
    assert_allclose(factor.solve(y[:, 0]), np.linalg.solve(k, y[:, 0]))
    assert_allclose(factor.solve(y * 1j), np.linalg.solve(k, y * 1j))
    for dest in ("x.zarr", "x.csv"):
        stored = factor.solve(tr.open(y) + 1, dest=dest)
        assert_allclose(stored, np.linalg.solve(k, y + 1))
        assert stored.row_labels == named
    assert_allclose(zarr.open_group("k.chol")["diagonal-1"][:], exact[16:32, 16:32], atol=1e-13)
    assert (tr.info("k.chol").shape, tr.verify("k.chol").checksums) == ((40, 40), 6)
    Path("k.chol/below-0/c/1/0").write_bytes(b"damaged")
    with pytest.raises(errors.DamagedError):
        factor.solve(y)
    assert not tr.info("k.chol").complete


@pytest.mark.parametrize("dtype", ["f4", "c16"])
def test_samples_have_the_covariance(dtype):
    factor = factored(k := definite(6, dtype))
    draws = factor.sample(100_000, seed=0)
    assert (draws.shape, draws.dtype) == ((6, 100_000), dtype)
    assert_allclose(draws @ draws.conj().T / 100_000, k, atol=0.01)
    assert np.array_equal(factor.sample(3, seed=1), factor.sample(3, seed=1))
    assert not np.array_equal(factor.sample(3, seed=1), factor.sample(3, seed=2))


@pytest.mark.parametrize("tiles", [1, 4, 9])
def test_an_interrupted_job_resumes(tiles, caplog):
    np.save("k.npy", k := definite(80))
    with interrupted_after(tiles + 6):
        factored("k.npy")
    with pytest.raises(errors.IncompleteError):
        tr.open("k.chol")
    assert_factor(factor := factored("k.npy"), k)
    assert factor.report.tasks_resumed >= tiles
    assert not caplog.text


def test_a_matrix_that_is_not_positive_definite_is_refused_with_the_pivot():
    k = definite(60)
    k[41, 41] = -1
    pivot = k[41, 41] - k[41, :41] @ np.linalg.solve(k[:41, :41], k[41, :41])
    with pytest.raises(
        errors.NotPositiveDefiniteError, match=f"row 41, counting from 0, is {pivot:.3g}"
    ):
        factored(k)
    repeated = [*range(37), 5, 38]
    with pytest.raises(errors.NotPositiveDefiniteError, match="row 37"):
        factored(k[repeated][:, repeated])
    assert not names()


def test_right_hand_sides_are_checked():
    factor = factored(np.eye(3))
    with pytest.raises(errors.ShapeError, match="3 rows"):
        factor.solve(np.ones(4))
    with pytest.raises(errors.NotFiniteError, match="y holds nan at row 1"):
        factor.solve([0, np.nan, 0])


def test_the_public_lund_a(shared_matrices):
    dense = scipy.io.mmread(path := shared_matrices / "lund_a.mtx").toarray()
    assert_factor(factored(path), dense)
