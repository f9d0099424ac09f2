"""Computing with factors, against the matrix that the specification rebuilds from them."""

import pickle
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.linalg import cg, gmres, svds

import tilerank as tr
from support import covariance, rebuild, relative_error, sample, small_tiles, smooth, stages
from tilerank.errors import DoesNotFitError, IndexingError, ShapeError
from tilerank.pipelines.factored import eager
from tilerank.storage.stores.bllr.source import FactorSource

POINTS, COVARIANCE = covariance(230)
WAVE = np.exp(3j * np.arange(230) / 230)
KINDS = {
    "rectangular": (smooth(230, 170), {}),
    "single": (smooth(170, 230).astype("f4"), {"block": (30, 64)}),
    "half": (smooth(230, 230).astype("f2"), {}),
    "integer": (np.add.outer(np.arange(230), np.arange(100)).astype("i2"), {}),
    "complex": (smooth(230, 230) * WAVE, {}),
    "symmetric": (COVARIANCE, {"points": POINTS}),
    "symmetric rank": (COVARIANCE * (WAVE[:, None] + WAVE), {"tol": None, "rank": 4}),
    "reordered": (COVARIANCE * WAVE.real, {"points": POINTS}),
    "cross": (tr.kernel_matrix(POINTS)[:90, 60:].T, {}),
    "huge": (smooth(230, 170) * 1e300, {}),
    "tiny": ((smooth(230, 170) * 1e-30).astype("f4"), {}),
}


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder = tmp_path_factory.mktemp("factors")
    return {
        name: (
            tr.compress(w, folder / name, **{"tol": 1e-3, "block": 32, **more}),
            rebuild(folder / name),
        )
        for name, (w, more) in KINDS.items()
    }


@pytest.fixture(params=KINDS)
def pair(stores, request):
    return stores[request.param]


def assert_close(found, wanted, dtype):
    assert (found.shape, found.dtype) == (wanted.shape, dtype)
    assert relative_error(found, wanted) <= (1 if dtype == "f2" else 32) * np.finfo(dtype).eps


def streamed():
    return mock.patch.object(eager, "resident_memory", return_value=2**60)


@pytest.mark.parametrize("dtype", ["float16", "float64", "complex64", "int8"])
@pytest.mark.parametrize("columns", [(), (3,), (300,)])
def test_every_way_to_multiply(pair, dtype, columns):
    factors, w = pair
    x, y = (sample((n, *columns), dtype) for n in w.shape[::-1])
    result = np.result_type(factors.dtype, dtype)
    with mock.patch.object(FactorSource, "read_into", side_effect=AssertionError("W was formed")):
        assert_close(factors.apply(x), w @ x, result)
        assert_close(factors.T.apply(y), w.T @ y, result)
        assert_close((y.T @ factors).compute(), y.T @ w, result)
        with streamed():
            assert_close(tr.open(factors.report.path).apply(x), w @ x, result)


def test_values_transposes_and_dask(pair, here):
    factors, w = pair
    assert_close(factors.compute(), w, factors.dtype)
    wide = np.result_type(factors.dtype, "f8")
    x = sample((w.shape[1], 40))
    with small_tiles(48):
        assert_close(tr.convert(factors.T, "w.zarr", dtype=wide).compute(), w.T, wide)
        assert_close((factors @ x).to_dask().compute(), w @ x, wide)
        assert_close((factors @ x).save("y.zarr").compute(), w @ x, wide)


slices = st.builds(
    slice, *[st.none() | st.integers(-240, 240)] * 2, st.sampled_from([1, 1, 3, -1, -50])
)


@given(st.sampled_from(["rectangular", "symmetric", "symmetric rank", "cross"]), slices, slices)
def test_windows_and_their_products(stores, name, rows, cols):
    factors, w = stores[name]
    window, wanted = factors[rows, cols], w[rows, cols]
    x, y = sample((wanted.shape[1], 2)), sample((2, wanted.shape[0]))
    for found, exact in ((window, wanted), (window @ x, wanted @ x), (y @ window, y @ wanted)):
        np.testing.assert_allclose(found.compute(), exact, rtol=0, atol=1e-13)


def test_two_stores_and_chains(stores):
    (f, v), (g, w) = stores["symmetric"], stores["rectangular"]
    assert_close((f @ g).compute(), v @ w, "f8")
    assert_close((g.T @ f @ g).compute(), w.T @ v @ w, "f8")
    assert_close(f.apply(g), v @ w, "f8")
    assert_close(f.apply([1] * 230), v.sum(axis=1), "f8")


def test_a_wide_matrix_splits_its_inner_dimension_to_fit(here):
    w = tr.random((4, 2), "f8", 1) @ tr.random((2, 1_500_000), "f8", 2)
    factors, x = tr.compress(w, "f", tol=1e-9, block=(4, 50_000)), sample(1_500_000)
    assert stages((factors @ x).plan(memory="64MiB"))[-1]["name"] == "sum"
    assert relative_error(factors.apply(x, memory="64MiB"), (w @ x).compute()) < 1e-8


def test_each_block_alone(pair):
    factors, w = pair
    for matrix, values in ((factors, w), (factors.T, w.T)):
        for i, j in np.ndindex(matrix.ranks.shape):
            u, s, vt = matrix.block(i, j)
            assert len(s) == matrix.ranks[i, j]
            assert (np.diff(s) <= 0).all()
            assert relative_error((u * s) @ vt, values[np.ix_(*matrix.block_indices(i, j))]) < 1e-14
    with pytest.raises(IndexingError, match="grid"):
        factors.block(99, 0)


def test_apply_holds_the_factors_between_calls(here):
    factors, x = tr.compress(smooth(200, 200), "f", tol=1e-6), sample(200)
    first = factors.apply(x)
    copy = pickle.loads(pickle.dumps(factors))
    assert np.array_equal(copy.apply(x), first)
    with mock.patch("os.preadv", side_effect=AssertionError("the store was read again")):
        assert np.array_equal(factors.apply(x), first)
        assert np.isclose(x @ factors.T.apply(x), x @ first)


def test_bad_operands_and_overflow(stores):
    factors, w = stores["huge"]
    with pytest.raises(ShapeError, match="inner dimensions"):
        factors.apply(np.ones(171))
    assert factors.apply(np.ones((170, 0))).shape == (230, 0)
    subnormal = sample(170) * 1e-320
    assert_close(factors.apply(subnormal), w @ subnormal, "f8")
    assert_close((factors @ subnormal).compute(), w @ subnormal, "f8")
    x = np.ones((170, 2))
    x[3, 0] = np.nan
    for multiply in (factors.apply, lambda x: (factors @ x).compute()):
        with pytest.raises(DoesNotFitError):
            multiply(np.full(170, 1e10))
        assert np.isnan(multiply(x)[3, 0])
        assert_close(multiply(x)[:, 1], w.sum(axis=1), "f8")


def test_scipys_solvers(stores, here):
    kernel = tr.kernel_matrix(POINTS, length_scale=0.1, nugget=0.1)
    operator, b = tr.compress(kernel, "f", tol=1e-9, block=32).as_linear_operator(), sample(230)
    exact = np.linalg.solve(COVARIANCE + 0.1 * np.eye(230), b)
    for solve in (cg, gmres):
        x, failed = solve(operator, b, rtol=1e-10)
        assert not failed
        assert relative_error(x, exact) < 1e-6
    for name in ("rectangular", "complex", "half"):
        factors, w = stores[name]
        found = svds(factors.as_linear_operator(), 3, return_singular_vectors=False)
        np.testing.assert_allclose(np.sort(found), np.linalg.svdvals(w)[2::-1], rtol=1e-4)
