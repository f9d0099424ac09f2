"""Least squares against LAPACK."""

import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge

import tilerank as tr
from support import interrupted_after, names, sample, small_tiles, stages, with_spectrum
from tilerank import errors
from tilerank.pipelines.engine import rates


@pytest.fixture(autouse=True)
def many_tasks(monkeypatch):
    """Arithmetic is made to seem slow, so that small problems are split and merged."""
    monkeypatch.setattr(rates, "CORE_FLOPS", 1e3)


@settings(max_examples=40)
@given(
    *(st.integers(1, 300), st.integers(1, 40), st.sampled_from([(), (1,), (50,), (0,)])),
    *[st.sampled_from(["f4", "f8", "c8", "c16", "i2"])] * 2,
)
def test_any_shape_and_type(m, n, sides, one, other):
    a, b = sample((m, n), one), sample((m, *sides), other, 1)
    x = tr.linalg.lstsq(a, b)
    wanted = np.linalg.lstsq(a.astype("c16"), b.astype("c16"))[0]
    assert x.dtype == np.result_type(np.result_type(a, 1.0), np.result_type(b, 1.0))
    assert x.shape == wanted.shape
    assert_allclose(x, wanted, atol=1e4 * np.finfo(x.dtype).eps * abs(wanted).max(initial=1))


@pytest.mark.parametrize("condition", [1e4, 1e8, 1e12])
def test_a_high_condition_number_is_not_squared(condition, caplog):
    a, x = with_spectrum((3000, 30), np.geomspace(1, 1 / condition, 30)), sample(30)
    assert np.linalg.norm(tr.linalg.lstsq(a, a @ x) - x) < 20 * condition * np.finfo(float).eps
    assert not caplog.text


@pytest.mark.parametrize("dtype", ["f4", "f8", "c16"])
def test_a_deficient_rank_gives_the_least_norm_and_a_note(dtype, caplog):
    a, b = sample((500, 8), dtype), sample(500, dtype, 1)
    a[:, 5], a[:, 7] = a[:, 0] + a[:, 1], 0
    assert_allclose(tr.linalg.lstsq(a, b), np.linalg.lstsq(a, b, rcond=1e-6)[0], atol=1e-6)
    assert "rank 6, of 8 columns" in caplog.text


@pytest.mark.parametrize("form", [np.asarray, sp.csr_array, sp.csc_array])
def test_ridge_is_scikit_learns(form, caplog):
    a, b = sample((400, 20)) * (sample((400, 20), seed=2) > 0), sample((400, 3), seed=1)
    a[:, 3] = a[:, 4]
    wanted = Ridge(2.5, fit_intercept=False, solver="svd").fit(a, b).coef_.T
    assert_allclose(tr.linalg.lstsq(form(a), form(b), ridge=2.5), wanted)
    assert not caplog.text


def test_labels_and_a_stored_solution(here, caplog):
    a = pd.DataFrame(sample((5, 2)), list("abcde"), ["x", "y"])
    b = pd.DataFrame(sample((5, 1), seed=1), list("abcde"), ["target"])
    found = tr.linalg.lstsq(a, b, dest="x.csv")
    assert (found.row_labels, found.column_labels) == (["x", "y"], ["target"])
    assert_allclose(found, np.linalg.lstsq(a, b)[0])
    tr.linalg.lstsq(a, b[::-1])
    assert "labels" in caplog.text


def test_an_interrupted_job_resumes(here):
    a, b = sample((2000, 10)), sample(2000, seed=1)
    with small_tiles(64):
        stored = tr.convert(a, "a.zarr")
        with interrupted_after(1):
            tr.linalg.lstsq(stored * 2, b, dest="x.zarr")
        found = tr.linalg.lstsq(stored * 2, b, dest="x.zarr")
    assert found.report.tasks_resumed == 1
    assert [stage["name"] for stage in stages(found.report.plan)].count("qr") > 1
    assert_allclose(found, np.linalg.lstsq(2 * a, b)[0])


def test_refusals(here):
    a, b = sample((3000, 5)), sample(3000)
    a[2500, 3], b[1700] = np.nan, np.inf
    with pytest.raises(errors.NotFiniteError, match="A holds nan at row 2,500, column 3"):
        tr.linalg.lstsq(a, a[:, 0], dest="x.zarr")
    with pytest.raises(errors.NotFiniteError, match="b holds inf at row 1,700, column 0"):
        tr.linalg.lstsq(a[:, :3], b)
    with pytest.raises(errors.ShapeError, match="3,000 rows"):
        tr.linalg.lstsq(a, b[1:])
    with pytest.raises(errors.ArgumentError, match="from 0 up"):
        tr.linalg.lstsq(a, b, ridge=-1)
    with pytest.raises(errors.MemoryLimitError, match="smallest limit"):
        tr.linalg.lstsq(tr.random((10**6, 9000)), tr.random(10**6), memory="256MiB")
    assert not names()


def test_the_public_illc1850(shared_matrices):
    a, b = scipy.io.mmread(path := shared_matrices / "illc1850.mtx").toarray(), sample(1850)
    assert_allclose(tr.linalg.lstsq(path, b), np.linalg.lstsq(a, b)[0], atol=1e-8)


def test_columns_in_different_units_keep_their_rank(caplog):
    years = np.arange(2000.0, 2021)
    a = np.c_[np.ones(21), years, np.random.default_rng(0).uniform(0, 1e5, 21)].astype("f4")
    assert_allclose(tr.linalg.lstsq(a, (2 * years - 4000).astype("f4")), [-4000, 2, 0], atol=1e-6)
    assert not caplog.text
