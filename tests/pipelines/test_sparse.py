"""Sparse operands against NumPy on their dense form, in bands so small that every row meets one."""

from unittest import mock

import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st

import tilerank as tr
from support import DTYPES, assert_product, sample, small_tiles, stages
from tilerank import errors
from tilerank.pipelines.engine import rates, sorting
from tilerank.pipelines.product import sparse_product
from tilerank.storage.sparse import band

LAYOUTS = ["csr", "csc", "coo", "shuffled", "lil", "dia", "bsr"]
quick = settings(max_examples=max(40, settings().max_examples // 4))


@pytest.fixture(autouse=True)
def small_bands():
    """BLAS is made to seem slow, or it would be chosen for matrices this small."""
    with (
        mock.patch.object(band, "SIZE", 16),
        mock.patch.object(sorting, "STRETCH", 4),
        mock.patch.object(rates, "CORE_FLOPS", 1e3),
        small_tiles(8),
    ):
        yield


def uneven(shape, dtype="float64", seed=0):
    """Mostly zeros, with an empty stretch of rows, a full row and a full column."""
    rng = np.random.default_rng(seed)
    kept = rng.random(shape) < 0.15
    kept[shape[0] // 4 : shape[0] // 2] = False
    if min(shape) and seed % 2:
        kept[rng.integers(shape[0])] = kept[:, rng.integers(shape[1])] = True
    return np.where(kept, sample(shape, dtype, seed), 0).astype(dtype)


def laid_out(dense, layout):
    if layout != "shuffled":
        return sp.coo_array(dense).asformat(layout)
    rng, s = np.random.default_rng(0), sp.csr_array(dense)
    rows = np.repeat(np.arange(len(dense)), np.diff(s.indptr))
    order = np.lexsort((rng.random(2 * s.nnz), np.tile(rows, 2)))
    data, indices = np.append(s.data, np.zeros_like(s.data))[order], np.tile(s.indices, 2)[order]
    return sp.csr_array((data, indices, 2 * s.indptr), s.shape)


@st.composite
def operands(draw, dtypes=("float64",), least=1):
    """A window of a sparse matrix, and the same of its dense form."""
    shape, seed = (
        (draw(st.integers(least, 40)), draw(st.integers(least, 40))),
        draw(st.integers(0, 99)),
    )
    dense = uneven(shape, draw(st.sampled_from(dtypes)), seed)
    S = tr.open(laid_out(dense, draw(st.sampled_from(LAYOUTS))))
    cuts = st.sampled_from(
        [slice(None)] * 3 + [slice(None, None, -1), slice(None, None, 3), slice(-9, None)]
    )
    window = draw(cuts), draw(cuts)
    return (S[window].T, dense[window].T) if draw(st.booleans()) else (S[window], dense[window])


def notes(matrix):
    return " ".join(note for stage in stages(matrix.plan()) for note in stage["notes"])


SCIPY_DTYPES = [name for name in DTYPES if name != "float16"]


@given(operands(SCIPY_DTYPES, least=0))
def test_values_come_back_dense_and_sparse(pair):
    S, dense = pair
    assert np.array_equal(S.compute(), dense)
    found = S.to_scipy()
    assert isinstance(found, sp.csr_array)
    assert found.dtype == dense.dtype
    assert found.has_canonical_format
    assert np.array_equal(found.toarray(), dense)


@quick
@given(operands(["float32", "float64", "complex128", "int64", "int16", "bool"]), st.integers(1, 20))
def test_products(pair, columns):
    S, dense = pair
    x, y = (sample((n, columns), dense.dtype, 1) for n in dense.shape[::-1])
    assert_product((S @ x).compute(), dense, x)
    assert_product((y.T @ S).compute(), y.T, dense)
    assert_product((S @ x[:, 0]).compute(), dense, x[:, 0])
    assert_product((S.T @ S).compute(), dense.T, dense)
    other = uneven((dense.shape[1], columns), dense.dtype, 3)
    assert_product((S @ sp.csc_array(other)).compute(), dense, other)


@quick
@given(operands(["float64", "int16"]), st.sampled_from([None, 0, 1]))
def test_reductions(pair, axis):
    S, dense = pair
    names = ["sum", "mean", "var", "min", "max", "argmin", "argmax", "any", "all"]
    found = tr.compute(*(getattr(S, n)(axis=axis) for n in names), tr.linalg.norm(S, axis=axis))
    wanted = [*(getattr(dense, n)(axis=axis) for n in names), np.linalg.norm(dense, axis=axis)]
    for name, ours, theirs in zip([*names, "norm"], found, wanted, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-12, atol=1e-13, err_msg=name)


STEPS = {
    "scaled": lambda S, lib: np.log1p(abs(S) * 3),
    "by rows": lambda S, lib: S / abs(S).sum(axis=1, keepdims=True),
    "both ways": lambda S, lib: S * np.arange(S.shape[1]) / np.arange(1, len(S) + 1)[:, None],
    "two": lambda S, lib: S * S[::-1] + S[:, ::-1],
    "centred": lambda S, lib: S - S.mean(axis=0),
    "standardised": lambda S, lib: (S - S.mean(axis=0)) / (S.std(axis=0) + 1),
    "rows centred": lambda S, lib: S - S.mean(axis=1, keepdims=True),
    "filled": lambda S, lib: np.exp(S),
    "masked": lambda S, lib: lib.where(S > 0, S, 0),
    "rows": lambda S, lib: S[np.arange(len(S)) % 3 != 1],
    "shuffled": lambda S, lib: S[np.arange(7) ** 2 % len(S)][:, np.arange(9) ** 3 % S.shape[1]],
    "stacked": lambda S, lib: lib.concatenate([S, 2 * S[::2], S[:0]]),
    "beside": lambda S, lib: lib.concatenate([S, S], axis=1),
}


@pytest.mark.parametrize("name", STEPS)
@settings(max_examples=max(12, settings().max_examples // 10))
@given(operands())
def test_steps(name, pair):
    with np.errstate(all="ignore"):
        lazy, wanted = STEPS[name](pair[0], tr), STEPS[name](pair[1], np)
        x, y = (sample((n, 3)) for n in wanted.shape[::-1])
        checks = [
            (lazy.compute(), wanted),
            (lazy.to_scipy().toarray(), wanted),
            ((lazy @ x).compute(), wanted @ x),
            ((lazy.T @ y).compute(), wanted.T @ y),
            ((lazy.T @ lazy).compute(), wanted.T @ wanted),
            (lazy.sum(axis=0).compute(), wanted.sum(axis=0)),
        ]
    for number, (found, right) in enumerate(checks):
        np.testing.assert_allclose(found, right, rtol=1e-10, atol=1e-10, err_msg=str(number))


@quick
@given(operands(least=3), st.sampled_from([np.nan, np.inf, -np.inf]), st.booleans())
def test_nan_and_infinity_meet_absent_zeros_as_in_a_dense_product(pair, odd, is_stored):
    S, dense = pair
    x = sample((dense.shape[1], 4))
    if is_stored:
        (dense := dense.copy())[0, -1] = odd
        S = tr.open(sp.csr_array(dense))
    else:
        x[-1, 1] = odd
    with np.errstate(all="ignore"):
        wanted, gram = (dense[:, :, None] * x).sum(1), (dense.T[:, :, None] * dense).sum(1)
    np.testing.assert_allclose((S @ x).compute(), wanted, atol=1e-12)
    np.testing.assert_allclose((x.T @ S.T).compute(), wanted.T, atol=1e-12)
    np.testing.assert_allclose((S.T @ S).compute(), gram, atol=1e-12)


def test_integers_are_exact_or_refused():
    S = tr.open(sp.csr_array(np.array([[2**40 + 1, 0, 3], [0, 0, 0]])))
    assert (S @ np.array([2**20 + 1, 5, 1])).compute().tolist() == [
        (2**40 + 1) * (2**20 + 1) + 3,
        0,
    ]
    with pytest.raises(errors.DoesNotFitError):
        (S @ np.array([2**30, 0, 0])).compute()
    with pytest.raises(errors.DoesNotFitError, match="sum of repeated"):
        tr.open(sp.coo_array((np.int8([100, 100]), ([0, 0], [1, 1])), (2, 2))).compute()
    with pytest.raises(errors.DoesNotFitError):
        (tr.open(sp.csr_array(np.float32([[3e38, 3e38]]))) @ np.ones(2, "f4")).compute()


@pytest.mark.parametrize("metric", ["cosine", "dot", "correlation", "euclidean"])
@settings(max_examples=max(10, settings().max_examples // 10))
@given(operands(least=12))
def test_similarity(metric, pair):
    S, dense = pair
    wanted = tr.similarity(dense, metric=metric).compute()
    np.testing.assert_allclose(tr.similarity(S, metric=metric).compute(), wanted, atol=1e-7)
    ours, theirs = (tr.top_k(each, dense[:5].copy(), k=2, metric=metric)[1] for each in pair)
    np.testing.assert_allclose(ours, theirs, atol=1e-7)
    ours, theirs = (tr.top_k(each, k=2, metric=metric)[1] for each in pair)
    np.testing.assert_allclose(ours, theirs, atol=1e-7)


def test_the_plan_says_what_stays_sparse():
    S, x = tr.open(sp.csr_array(uneven((90, 70)))), sample((70, 3))
    for sparse in (S @ x, np.log1p(abs(S)) @ x, S.sum(axis=0), S.T @ S, S[::2][[1, 5, 3]] @ x):
        assert "stored entries" in notes(sparse)
        assert "densified" not in notes(sparse)
    assert "centred implicitly" in notes((S - S.mean(axis=0)) @ x)
    assert "densified" in notes(np.exp(S) @ x)


@pytest.mark.parametrize("chunks", [(7, 30), (40, 9)])
def test_dask_arrays_of_sparse_blocks(chunks):
    dense, x = uneven((40, 30), seed=1), sample((30, 2))
    S = tr.open(da.from_array(dense, chunks).map_blocks(sp.csr_array))
    assert np.array_equal(S.to_scipy().toarray(), dense)
    assert np.array_equal(S.T[::2].compute(), dense.T[::2])
    assert_product((S @ x).compute(), dense, x)
    assert "densified" not in notes(S @ x)


@pytest.mark.parametrize(
    ("indptr", "indices", "problem"),
    [
        ([0, 2, 1, 3], [0, 1, 2], "offsets fall"),
        ([1, 2, 2, 3], [0, 1, 2], "begin with 0"),
        ([0, 1, 2, 9], [0, 1, 2], "call for 9 entries"),
        ([0, 1, 2, 3], [0, 3, 2], "index 3 is out of range"),
        ([0, 1, 2, 3], [0, -1, 2], "index -1 is out of range"),
    ],
)
def test_bad_vectors_never_reach_compiled_code(here, indptr, indices, problem):
    vectors = {"indptr": indptr, "indices": indices, "data": np.ones(3)}
    np.savez("bad.npz", format=b"csr", shape=(3, 3), **vectors)
    for use in (lambda S: S @ np.ones(3), lambda S: S.T @ S, lambda S: S.sum(), lambda S: S):
        with pytest.raises(errors.FormatError, match=rf"bad\.npz.*{problem}"):
            use(tr.open("bad.npz")).compute()


@settings(max_examples=8)
@given(operands(["float32", "complex128", "int8", "int64", "bool"]), st.integers(0, 3))
def test_a_product_that_stays_sparse(pair, case):
    matrix, dense = pair
    if case == 1 and dense.dtype.kind in "fc":
        dense = dense.copy()
        dense[0, 0] = np.nan
    elif case == 2 and dense.dtype == np.int64:
        dense = dense * (2**26 + 1)
    matrix = tr.open(sp.csc_array(dense)) if case in (1, 2) else matrix
    wide = "int64" if dense.dtype == np.int8 else None
    with mock.patch.multiple(sparse_product, _FULLEST=np.inf, _SMALLEST=0):
        product = tr.matmul(matrix.T, matrix, wide)
    assert product._expression.base.is_sparse
    wanted = dense.T.astype(product.dtype) @ dense
    for part, values in (product, wanted), (product[1::2].T, wanted[1::2].T):
        found = part.to_scipy().toarray()
        assert found.dtype == product.dtype
        np.testing.assert_allclose(found, values, rtol=1e-5, atol=1e-5)
        assert dense.dtype.kind in "fc" or np.array_equal(found, values)
    np.testing.assert_allclose(product.max(axis=0), wanted.max(axis=0), rtol=1e-5, atol=1e-5)


def test_a_plan_for_a_sparse_result():
    assert "sparse 3 × 3" in repr(tr.open(sp.eye_array(3)).plan(sparse=True))
