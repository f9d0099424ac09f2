"""Principal components against scikit-learn's, from its exact solver."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from sklearn.decomposition import PCA
from sklearn.preprocessing import StandardScaler

import tilerank as tr
from support import sample, small_tiles, stages
from tilerank import errors


def counts(shape):
    """With a constant column, an empty one, and one that is far from zero."""
    rng = np.random.default_rng(0)
    rates = np.exp(sample((shape[0], 3)) @ sample((3, shape[1]), seed=1) / 2 - 2)
    values = rng.poisson(rates).astype(float)
    values[:, 1], values[:, 2], values[:, 3] = 0.1, 0, 1e6 + values[:, 3]
    values[5:40, 4:] = 0
    return values


def assert_like_scikit_learn(found, a, scale, error):
    a = a.astype("f8")
    standard = StandardScaler(with_std=scale).fit_transform(a)
    exact = PCA(len(found.components), svd_solver="full").fit(standard)
    assert_allclose(found.explained_variance, exact.explained_variance_, rtol=error)
    assert_allclose(found.explained_variance_ratio, exact.explained_variance_ratio_, rtol=error)
    assert_allclose(found.mean, a.mean(axis=0))
    assert_allclose(found.components, exact.components_, atol=100 * error)
    scores = exact.transform(standard)
    assert_allclose(found.scores, scores, atol=100 * error * abs(scores).max())


@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("shape", [(400, 150), (120, 300)])
@pytest.mark.parametrize("form", [np.asarray, sp.csr_array, sp.csc_array, sp.coo_array])
def test_conventions(form, shape, scale):
    a = counts(shape)
    with small_tiles(64):
        found = tr.linalg.pca(form(a), 4, scale=scale)
    assert_like_scikit_learn(found, a, scale, 1e-9)
    assert_allclose(found.transform(form(a[:50])), found.scores[:50], atol=1e-6)
    assert_allclose(found.transform(a[0]), found.scores[0], atol=1e-6)
    if form is not np.asarray:
        passes = [stage for stage in stages(found.report.plan) if stage["name"] == "gram"]
        assert "densified" not in str(passes)
        assert bool(passes) == ((form is sp.csc_array) == (shape[0] < shape[1]))


@pytest.mark.parametrize("form", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("scale", [False, True])
def test_an_offset_costs_no_digits(form, scale):
    a = (sample((500, 3)) @ sample((3, 150), seed=1) + sample((500, 150)) + 1e5).astype("f4")
    found = tr.linalg.pca(form(a), 3, scale=scale, tol=1e-6)
    assert found.scores.dtype == found.explained_variance.dtype == np.float32
    assert_like_scikit_learn(found, a, scale, 2e-6)
    assert abs(found.scores.compute().mean(axis=0, dtype=float)).max() < 1e-5
    assert_allclose(found.transform(a), found.scores, atol=1e-4)


def test_complex_rows():
    a = sample((200, 120), "c16") * 0.9 ** np.arange(120) + 3j
    for form in (np.asarray, lambda values: sp.csr_array(values * (values.real > 0))):
        found, dense = tr.linalg.pca(form(a), 3), tr.open(form(a)).compute()
        s = np.linalg.svd(centred := dense - dense.mean(axis=0), compute_uv=False)
        assert_allclose(found.explained_variance, s[:3] ** 2 / 199)
        assert_allclose(found.scores, centred @ found.components.compute().conj().T, atol=1e-10)
        assert_allclose(found.transform(dense), found.scores, atol=1e-10)


def test_a_constant_matrix_has_no_variance():
    found = tr.linalg.pca(np.full((30, 8), 0.1), 2, scale=True)
    assert not np.any([found.explained_variance, found.explained_variance_ratio])
    assert not found.scores.compute().any()
    assert_allclose(found.components @ found.components.T, np.eye(2), atol=1e-14)


@pytest.mark.parametrize("dest", [None, "out.zarr"])
def test_labels_and_opening_again(here, dest, caplog):
    frame = pd.DataFrame(sample((6, 4)), list("abcdef"), list("wxyz"))
    found = tr.linalg.pca(frame, 2, dest=dest)
    for each in [found, *([tr.open(dest)] if dest else [])]:
        assert_like_scikit_learn(each, frame.to_numpy(), False, 1e-12)
        assert each.components.to_pandas().shape == (2, 4)
        assert (each.scores.row_labels, each.scores.column_labels) == ([*"abcdef"], ["PC1", "PC2"])
        assert each.components.column_labels == list("wxyz")
        assert each.transform(frame[2:]).row_labels == list("cdef")
        assert "2 components" in repr(each)
    assert not caplog.text
    found.transform(frame[list("xwyz")]).compute()
    assert "labels" in caplog.text
    with pytest.raises(errors.ShapeError, match="4 columns"):
        found.transform(frame.T)


def test_pictures(here):
    frame = pd.DataFrame(sample((6, 4)), ["$a", *"bcdef"])
    found = tr.linalg.pca(frame, 3, dest="out.zarr")
    scree, scores = tr.plot("out.zarr", "both.png").axes
    assert_allclose(scree.lines[0].get_ydata(), found.explained_variance_ratio)
    assert_allclose(scores.collections[0].get_offsets(), found.scores[:, :2])
    assert len(scores.texts) == 6
    assert tr.plot(tr.linalg.pca(frame, 1), kind="scores").axes[0].get_xlabel() == "row"
    triplets = tr.linalg.svd(frame, 3)
    assert_allclose(tr.plot(triplets).axes[0].lines[0].get_ydata(), triplets.s)
    with pytest.raises(errors.ArgumentError, match="Use scree"):
        tr.plot(triplets, kind="scores")


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_sparse_categories_have_one_component_fewer(dtype):
    a = np.eye(8, dtype=dtype)[np.random.default_rng(0).integers(8, size=20_000)]
    found = tr.linalg.pca(sp.csr_array(a), 8)
    assert_allclose(found.explained_variance, np.linalg.eigvalsh(np.cov(a.T))[::-1], atol=1e-6)
    assert found.explained_variance[-1] == 0
    assert found.report.passes < 8


def test_variances_that_float64_cannot_hold_are_refused():
    for size in (1e-200, 1e200):
        with pytest.raises(errors.DoesNotFitError, match="Scale the"):
            tr.linalg.pca(sample((9, 3)) * size, 1)
