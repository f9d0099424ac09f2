"""Eigenpairs against LAPACK's."""

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp

import tilerank as tr
from support import covariance, names, sample
from tilerank import errors

SPECTRA = {
    "repeated": np.repeat([9.0, 4, 1, -2], [3, 40, 600, 57]),
    "indefinite": np.linspace(-3, 2, 700) ** 3,
    "negative": -1 - np.sqrt(np.arange(700.0)),
    "zero": np.zeros(700),
    "rank 2": np.append([1.0, -5], np.zeros(698)),
}
ORDERS = {"largest": np.negative, "smallest": np.positive, "magnitude": lambda w: -abs(w)}


def hermitian(values, dtype):
    q = np.linalg.qr(sample((len(values),) * 2, np.result_type(dtype, "f8")))[0]
    return ((q * values) @ q.conj().T).astype(dtype)


def assert_pairs(found, k_matrix, k, which="largest"):
    w, v = map(np.asarray, found)
    wide, eps = k_matrix.astype(np.result_type(k_matrix, "f8")), np.finfo(v.dtype).eps
    exact, tol = np.linalg.eigvalsh(wide), found.report.tol
    rounding, exact = 50 * eps * np.linalg.norm(exact), exact[np.argsort(ORDERS[which](exact))][:k]
    assert (w.dtype, v.shape) == (v.real.dtype, (len(wide), k))
    assert (abs(w - exact) <= tol * abs(exact) + rounding).all()
    assert abs(v.conj().T @ v - np.eye(k)).max() < 100 * eps
    assert (np.linalg.norm(wide @ v - v * w, axis=0) <= 1.5 * tol * abs(w) + rounding).all()


@pytest.mark.parametrize(
    ("which", "dtype"), [("largest", "f4"), ("smallest", "c16"), ("magnitude", "f8")]
)
@pytest.mark.parametrize("spectrum", SPECTRA)
def test_spectra(spectrum, which, dtype):
    k_matrix = hermitian(SPECTRA[spectrum], dtype)
    assert_pairs(tr.linalg.eigh(k_matrix, 8, which=which), k_matrix, 8, which)


@pytest.mark.parametrize("kind", ["kernel", "bllr", "gram", "sparse", "integers"])
def test_every_kind_of_operand(here, kind):
    points, dense = covariance(300)
    given = {
        "kernel": lambda: tr.kernel_matrix(points, length_scale=0.1),
        "bllr": lambda: tr.compress(dense, "f.bllr", tol=1e-6, block=64, points=points),
        "gram": lambda: tr.open(dense) @ tr.open(dense).T,
        "sparse": lambda: tr.open(sp.csr_array(dense * (dense > 0.3))),
        "integers": lambda: tr.open((dense * 100).astype("i1")),
    }[kind]()
    found = tr.linalg.eigh(given, 5, dest="out.zarr")
    assert_pairs(found, given.compute(), 5)
    assert np.array_equal(tr.open("out.zarr").V, tr.open("out.zarr", key="V"))


@pytest.mark.parametrize("which", ["LA", "SA"])
def test_the_public_lund_a(shared_matrices, which):
    dense = scipy.io.mmread(path := shared_matrices / "lund_a.mtx").toarray()
    order = "largest" if which == "LA" else "smallest"
    assert_pairs(tr.linalg.eigh(path, 6, which=which), dense, 6, order)


@pytest.mark.parametrize("function", [tr.linalg.eigh, tr.linalg.cholesky])
@pytest.mark.parametrize("form", [np.asarray, sp.csr_array])
def test_asymmetry_beyond_rounding_is_refused(here, function, form):
    arguments = {"dest": "out", **({"k": 2} if function is tr.linalg.eigh else {})}
    dense = covariance(200)[1]
    dense[150, 20] += 1e-8
    with pytest.raises(errors.NotSymmetricError, match=r"K\[20, 150\] is .* K\[150, 20\] is"):
        function(form(dense), **arguments)
    dense[150, 20] = np.nan
    with pytest.raises(errors.NotFiniteError, match="row 150, column 20"):
        function(form(dense), **arguments)
    with pytest.raises(errors.NotSymmetricError, match="Hermitian"):
        function(form(covariance(20)[1] * (1 + 1j)), **arguments)
    with pytest.raises(errors.ShapeError, match="not square"):
        function(form(dense[1:]), **arguments)
    assert not names()
    dense[150, 20] = dense[20, 150] + 1e-14
    assert function(form(dense), **arguments).report.path.exists()


def test_an_iteration_that_does_not_converge_says_how_far_it_came():
    with pytest.raises(errors.ConvergenceError, match=r"After 3 passes, 0 of 4 .* residual is"):
        tr.linalg.eigh(hermitian(np.linspace(0, 1, 300), "f8"), 4, max_passes=3)
    with pytest.raises(errors.ArgumentError, match="'smallest'"):
        tr.linalg.eigh(np.eye(3), 1, which="SM")


def test_a_lone_value_does_not_hide_the_other_end():
    k_matrix = np.diag(np.append(1, np.linspace(-1.002, 0, 799)))
    assert tr.linalg.eigh(k_matrix, 1, which="magnitude").w == pytest.approx(-1.002)


def test_single_precision_beside_huge_values():
    k_matrix = np.diag(np.r_[-0.01, np.linspace(0.01, 1, 699), np.full(100, 1e4)]).astype("f4")
    assert tr.linalg.eigh(k_matrix, 1, which="smallest").w == pytest.approx(-0.01, abs=2e-3)
    noise = sample((800, 800))
    k_matrix = (1000 + (noise + noise.T) / 40).astype("f4")
    exact = np.linalg.eigvalsh(k_matrix.astype("f8"))[:-4:-1]
    assert np.allclose(tr.linalg.eigh(k_matrix, 3).w, exact, rtol=0.02)


def test_asymmetry_is_measured_in_each_rows_own_units():
    k_matrix = np.diag([1e8, 1, 1]).astype("f4")
    k_matrix[1, 2] = 0.9
    with pytest.raises(errors.NotSymmetricError, match=r"K\[1, 2\] is 0.9,"):
        tr.linalg.eigh(k_matrix, 1)
