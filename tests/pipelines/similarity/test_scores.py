import dask.array as da
import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

import tilerank as tr
from scores import METRICS, assert_scores, exact
from support import relative_error, run, sample, small_tiles, stages
from tilerank.errors import ArgumentError, DoesNotFitError, DTypeError, ShapeError
from tilerank.pipelines.product.cpu_tiling import CpuGemmTiler
from tilerank.pipelines.similarity import rows

pytestmark = pytest.mark.usefixtures("here")


@pytest.fixture(params=["whole rows", "slabs"])
def panels(request, monkeypatch):
    if request.param == "slabs":
        monkeypatch.setattr(CpuGemmTiler, "_sides", lambda *_: np.array([7]))
        monkeypatch.setattr(rows, "MEASURED", 11)


@given(
    st.sampled_from(METRICS),
    st.sampled_from(["f2", "f4", "f8", "i1", "u8"]),
    st.tuples(st.integers(1, 70), st.integers(0, 50), st.integers(12, 40)),
    st.sampled_from("CF"),
    st.sampled_from([1, -1, 2]),
)
def test_every_metric_beside_scipy_and_scikit_learn(metric, dtype, sizes, order, step):
    (m, n, width), both = sizes, np.s_[::step, ::step]
    x = np.asarray(sample((m, width), dtype), order=order)
    x[:, 0], x[:, 2] = 3, 1  # No row is constant.
    y = sample((n, x[both].shape[1]), "f4", 1) if n else None
    with small_tiles():
        found = tr.similarity(tr.open(x)[both], y, metric).compute()
    assert found.dtype == ("f4" if dtype in ("f2", "f4") else "f8")
    assert_scores(found, x[both], y, metric)
    assert n or np.array_equal(found, found.T)


@pytest.mark.parametrize("metric", METRICS)
def test_stored_lazy_and_windowed_forms_agree(metric, panels):
    x, y = sample((90, 30), "f4") + 2, sample((40, 30), "f4", 1)
    zarr.create_array("x", data=x.T, chunks=(8, 50))
    np.savetxt("y.txt", y)
    with small_tiles():
        own = tr.similarity(tr.open("x").T, metric=metric)
        assert "one triangle" in str(own.plan())
        whole = own.save("s").compute()
        assert_scores(whole, x, None, metric)
        assert np.array_equal(whole, whole.T)
        assert np.allclose(own[5:70:3, ::-1].T.compute(), whole[5:70:3, ::-1].T, atol=1e-4)
        assert np.allclose((own @ x).compute(), whole @ x, rtol=1e-4, atol=1e-2)
        lazy = tr.similarity(da.from_array(x, 20), y, metric)
        assert_scores(lazy.to_dask().compute(), x, y, metric)
        assert_scores(
            tr.similarity(tr.open(x) @ np.eye(30), "y.txt", metric).compute(), x, y, metric
        )


@pytest.mark.parametrize(("dtype", "mean"), [("f4", 1e6), ("f8", 1e14)])
@pytest.mark.parametrize("metric", ["correlation", "covariance", "euclidean"])
def test_a_large_mean_costs_no_accuracy(metric, dtype, mean, panels):
    x = (sample((60, 50)) + mean).astype(dtype)
    assert_scores(tr.similarity(x, metric=metric).compute(), x - x.dtype.type(mean), None, metric)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("width", [1, 3, 40, 700])
def test_nearly_equal_rows_keep_their_distances(dtype, width):
    """Clusters within clusters, lone twins, and exact copies."""
    rng = np.random.default_rng(0)
    x = sum(
        s * sample((n, width), seed=n)[rng.integers(n, size=700)] for s, n in [(1e3, 3), (1, 7)]
    )
    x = np.vstack([x + 1e-3 * sample(x.shape), x[:80], 1e3 * sample((50, width))]).astype(dtype)
    y = x[::-2] * x.dtype.type(1 + 1e-6)
    for other in (None, y):
        assert_scores(tr.similarity(x, other, "euclidean").compute(), x, other, "euclidean")


@pytest.mark.parametrize(("dtype", "power"), [("f4", 100), ("f4", -110), ("f8", 900), ("f8", -900)])
def test_values_whose_squares_are_out_of_range(dtype, power, panels):
    x = sample((40, 20), dtype)
    for metric in ("cosine", "correlation", "euclidean"):
        found = tr.similarity(np.ldexp(x, power), metric=metric).compute()
        assert_scores(np.ldexp(found, -power * (metric == "euclidean")), x, None, metric)


@pytest.mark.parametrize("metric", ["dot", "covariance", "euclidean"])
def test_a_score_that_overflows_is_an_error(metric):
    x = np.float32([[3e38, 0, 0], [-3e38, 3e38, 0]])
    for call in (
        lambda: tr.similarity(x, metric=metric).compute(),
        lambda: tr.top_k(x, None, 1, metric),
    ):
        with pytest.raises(DoesNotFitError, match="float64"):
            call()
    assert np.isfinite(tr.similarity(x, metric=metric, dtype="f8").compute()).all()


@pytest.mark.parametrize("other", [None, "copy"])
def test_zero_constant_and_missing_rows(other, panels):
    x = sample((6, 21), "f4")
    x[1], x[2], x[3, 15], x[4, 0] = 0, 0.1, np.nan, np.inf
    found = {m: tr.similarity(x, other and x.copy(), m).compute() for m in METRICS[1:]}
    for metric, scores in found.items():
        lost = np.isin(np.arange(6), [1, 2, 3, 4] if metric == "correlation" else [3, 4])
        assert np.array_equal(np.isnan(scores), lost[:, None] | lost)
        assert_scores(scores[np.ix_([0, 5], [0, 5])], x[[0, 5]], None, metric)
    assert not found["cosine"][1, [0, 1, 2, 5]].any()
    assert not found["covariance"][1:3, [0, 1, 2, 5]].any()
    assert not found["euclidean"].diagonal()[[0, 1, 2, 5]].any()


def test_cosines_stay_within_one_and_the_diagonal_is_exact():
    x = np.repeat(sample((30, 100), "f4"), 3, axis=0)
    for metric in ("cosine", "correlation"):
        found = tr.similarity(x, metric=metric).compute()
        assert found.max() == found.diagonal().min() == 1


def test_it_is_compressed_without_being_stored():
    points = np.sort(sample((1200, 1)), axis=0) @ [[1.0, 2.0]]
    factors = tr.compress(tr.similarity(points, metric="euclidean"), "f", tol=1e-6)
    assert factors.symmetric
    assert "euclidean" not in [stage["name"] for stage in stages(factors.report.plan)]
    assert relative_error(factors.compute(), cdist(points, points)) <= 1e-6
    dense = factors.compute()
    assert_scores(tr.similarity(factors[:50], factors).compute(), dense[:50], dense, "cosine")


def test_refusals():
    x = sample((4, 3))
    for error, message, call in [
        (ShapeError, "3 values, and those of Y 4", lambda: tr.similarity(x, x.T)),
        (ArgumentError, "cosine, correlation", lambda: tr.similarity(x, metric="manhattan")),
        (ShapeError, "2 or more", lambda: tr.similarity(x[:, :1], metric="covariance")),
        (DTypeError, "complex", lambda: tr.similarity(x * 1j)),
        (DTypeError, "int32", lambda: tr.similarity(x, dtype="i4")),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert tr.similarity(x[:0], x).compute().shape == (0, 4)
    assert tr.similarity(x[0], x).shape == (1, 4)


def test_gene_expression_with_its_labels(shared_matrices):
    source = tr.open(path := shared_matrices / "tissue_gene_expression.csv")
    run("similarity", path, "-o", "genes.csv", "--metric", "correlation", "--transpose")
    found = tr.open("genes.csv")
    assert np.allclose(found.compute(), np.corrcoef(source.compute().T), rtol=0, atol=1e-14)
    assert found.row_labels == found.column_labels == source.column_labels


@pytest.mark.parametrize("name", ["glove_50d.txt", "word2vec_300d.txt"])
def test_embeddings(shared_matrices, name):
    words = tr.open(shared_matrices / name)
    found = tr.similarity(words, words[3:9])
    assert np.allclose(found.compute(), exact(words, words[3:9], "cosine"), rtol=0, atol=1e-14)
    assert found.T[1:].row_labels == words.row_labels[4:9]
