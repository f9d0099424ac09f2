"""Singular triplets against LAPACK's."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.utils.extmath import randomized_svd

import tilerank as tr
from support import covariance, interrupted_after, names, sample, small_tiles, stages, with_spectrum
from tilerank import errors
from tilerank.storage.stores.native import NativeSource

SPECTRA = {
    "flat": np.linspace(1, 0.9, 200),
    "equal": np.ones(200),
    "clustered": np.repeat([5, 5 - 1e-7, 1, 0.5], 50),
    "graded": 0.1 ** np.arange(200.0),
    "slow": 1 / np.arange(1.0, 201),
    "one huge": np.append(1e9, np.linspace(2, 1, 199)),
    "rank 3": np.array([7, 2, 1e-3]),
}


def assert_triplets(found, a, k):
    """Orthonormal to rounding, and with residuals within the tolerance or at rounding's level."""
    u, s, vt = map(np.asarray, found)
    eps, wide = np.finfo(u.dtype).eps, a.astype(np.result_type(a, "f8"))
    tol, exact = found.report.tol, np.linalg.svd(wide, compute_uv=False)
    assert (u.shape, s.shape, vt.shape) == ((len(a), k), (k,), (k, a.shape[1]))
    assert u.dtype == vt.dtype == np.result_type(np.result_type(a, 1.0), "f4")
    assert tol <= (1e-8 if eps < 1e-10 else 1e-2)
    unit = exact[0] or 1
    wide, s, exact = wide / unit, s / unit, exact / unit
    rounding = (50 if eps < 1e-10 else 15) * eps * np.linalg.norm(exact)
    assert (abs(s - exact[:k]) <= 100 * tol**2 * exact[:k] + rounding).all()
    assert (np.diff(s) <= 0).all()
    for vectors in (u, vt.T):
        assert abs(vectors.conj().T @ vectors - np.eye(k)).max() < 100 * eps
    sides = wide @ vt.conj().T - u * s, (u.conj().T @ wide - s[:, None] * vt).T
    residuals = np.hypot(*(np.linalg.norm(side, axis=0) for side in sides))
    assert (residuals <= 1.5 * tol * s + rounding).all()
    assert (residuals <= 2 * np.array(found.report.residuals) + rounding).all()
    leading = vt[range(k), abs(vt).argmax(axis=1)]
    assert (
        np.allclose(leading, abs(leading), atol=1e-6)
        or np.isclose(-vt.real.min(1), vt.real.max(1)).any()
    )


@pytest.mark.parametrize("dtype", ["f4", "f8", "c16"])
@pytest.mark.parametrize("spectrum", SPECTRA)
def test_spectra(spectrum, dtype):
    a = with_spectrum((500, 400), SPECTRA[spectrum], dtype)
    assert_triplets(found := tr.linalg.svd(a, 12), a, 12)
    assert found.report.passes <= (60 if spectrum in ("flat", "one huge") else 12)


@settings(max_examples=40)
@given(
    *(st.integers(1, 130), st.integers(1, 130), st.floats(0, 1), st.floats(0, 1)),
    st.sampled_from(["f4", "f8", "c8", "c16"]),
)
def test_any_shape_rank_and_k(m, n, share, fullness, dtype):
    rank, k = int(min(m, n) * fullness), max(1, int(min(m, n) * share))
    a = with_spectrum((m, n), np.geomspace(1, 0.01, rank), dtype)
    found = tr.linalg.svd(a, k)
    assert_triplets(found, a, k)
    assert not found.s[rank:].any()


@pytest.mark.parametrize("dtype", ["bool", "i1", "u8", "f2"])
def test_narrow_types_are_widened(dtype):
    a = sample((150, 120), dtype)
    assert_triplets(tr.linalg.svd(a, 4), a, 4)


@pytest.mark.parametrize(
    ("dtype", "size"), [("f4", 1e30), ("f4", 1e-30), ("f8", 1e-250), ("f8", 1e250)]
)
def test_squares_neither_overflow_nor_vanish(dtype, size):
    a = with_spectrum((150, 200), SPECTRA["slow"][:150] * size, dtype)
    assert_triplets(tr.linalg.svd(a, 5), a, 5)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("spectrum", ["flat", "slow", "graded"])
def test_at_least_as_accurate_as_scikit_learn(spectrum, dtype):
    a = with_spectrum((600, 400), SPECTRA[spectrum], dtype)
    exact = np.linalg.svd(a.astype("f8"), compute_uv=False)[:10]
    theirs = abs(randomized_svd(a, 10, random_state=0)[1] - exact).max()
    assert abs(tr.linalg.svd(a, 10).s - exact).max() <= max(theirs, 8 * np.finfo(dtype).eps)


@pytest.mark.parametrize("turn", [False, True])
@pytest.mark.parametrize(
    "kind", ["stored", "lazy", "csr", "csc", "coo", "centred", "shards", "bllr"]
)
def test_every_kind_of_operand(here, kind, turn):
    a = sample((300, 130)) * (sample((300, 130), seed=1) > 1) * 0.97 ** np.arange(130)
    with small_tiles(64):
        if kind == "stored":
            given = tr.convert(a, "a.zarr")
        elif kind == "lazy":
            given, a = np.tanh(tr.open(a)) @ a[:130], np.tanh(a) @ a[:130]
        elif kind == "centred":
            given, a = (s := tr.open(sp.csr_array(a))) - s.mean(axis=0), a - a.mean(axis=0)
        elif kind == "shards":
            for number, part in enumerate(np.split(a, 3)):
                np.save(f"part-{number}.npy", part)
            given = tr.open("part-*.npy")
        elif kind == "bllr":
            given = tr.compress(covariance(300)[1][:, :130], "f.bllr", tol=1e-6, block=64)
            a = given.compute()
        else:
            given = tr.open(sp.coo_array(a).asformat(kind))
        assert_triplets(tr.linalg.svd(given.T if turn else given, 6), a.T if turn else a, 6)


def test_a_pass_reads_the_matrix_once(here, monkeypatch):
    a = with_spectrum((5000, 1200), SPECTRA["slow"], "f4")
    stored, reads, chunk = tr.convert(a, "a.zarr"), [], NativeSource._chunk

    def counted(source, i, j, workspace):
        reads.extend([(i, j)] * bool(source.paths))
        return chunk(source, i, j, workspace)

    monkeypatch.setattr(NativeSource, "_chunk", counted)
    found = tr.linalg.svd(stored, 10)
    assert len(reads) == (found.report.passes + 1) * len(set(reads))
    assert found.report.passes <= 5


@pytest.mark.parametrize("form", ["a.csv", "a.npz"])
def test_a_slow_input_is_staged_once(here, form):
    a = sample((300, 150)) * (sample((300, 150), seed=1) > 1)
    np.savetxt("a.csv", a, delimiter=",")
    sp.save_npz("a.npz", sp.csr_array(a))
    assert_triplets(found := tr.linalg.svd(form, 3), a, 3)
    staged = [s["name"] for s in stages(found.report.plan) if s["name"].startswith("copy")]
    assert 0 < len(staged) == len(set(staged))


def test_a_seed_repeats_a_run_and_a_tolerance_shortens_it():
    a = sample((300, 250))
    one, same, loose = (tr.linalg.svd(a, 5, seed=3, tol=tol) for tol in (None, None, 1e-2))
    assert all(map(np.array_equal, one, same))
    assert np.allclose(tr.linalg.svd(a, 5, seed=4).Vt, one.Vt, atol=1e-5)
    assert loose.report.passes < one.report.passes
    assert np.array_equal(pickle.loads(pickle.dumps(one)).U, one.U)
    assert "passes to tol=1e-08" in str(one.report)
    assert "singular values" in one.report._repr_html_()


def test_a_stored_result(here):
    Path("a.csv").write_text("id,x,y,z\nr,1,2,0\ns,3,4,1\nt,5,7,0\nu,1,1,1\n")
    a = tr.open("a.csv").compute()
    assert_triplets(found := tr.linalg.svd("a.csv", 2, dest="out.zarr"), a, 2)
    assert (found.U.row_labels, found.Vt.column_labels) == (list("rstu"), list("xyz"))
    for name, part, again in zip(found._fields, found, tr.open("out.zarr"), strict=True):
        for other in (again, tr.open("out.zarr", key=name), zarr.open_group("out.zarr")[name][:]):
            assert np.array_equal(np.asarray(other), part.compute())
    assert tr.verify("out.zarr").checksums >= 3
    assert "svd of 4 × 3" in tr.info("out.zarr").format
    with pytest.raises(errors.FormatError, match="U, s, Vt"):
        tr.matmul("out.zarr", a)
    with pytest.raises(errors.OutputExistsError):
        tr.linalg.svd(a, 1, dest="out.zarr")
    assert tr.linalg.svd(a, 1, dest="out.zarr", overwrite=True).s.shape == (1,)


def test_a_rerun_with_more_passes_goes_on(here, caplog):
    np.save("a.npy", a := sample((400, 300)))
    whole = tr.linalg.svd("a.npy", 5, dest="whole.zarr")
    with pytest.raises(
        errors.ConvergenceError, match=r"After 6 passes, 0 of 5.*max_passes.*goes on"
    ):
        tr.linalg.svd("a.npy", 5, dest="out.zarr", max_passes=6)
    with pytest.raises(errors.IncompleteError):
        tr.open("out.zarr")
    found = tr.linalg.svd("a.npy", 5, dest="out.zarr")
    assert_triplets(found, a, 5)
    assert (found.report.tasks_resumed, found.report.passes) == (6, whole.report.passes)
    assert np.array_equal(found.U.compute(), whole.U.compute())
    assert not caplog.text
    assert names() == ["a.npy", "out.zarr", "whole.zarr"]


@pytest.mark.parametrize("tiles", range(1, 22, 3))
def test_an_interrupted_job_resumes(here, tiles, caplog):
    np.savetxt("a.txt", a := with_spectrum((130, 200), SPECTRA["slow"][:130]))
    with small_tiles(32):
        with interrupted_after(tiles):
            tr.linalg.svd("a.txt", 4, dest="out.zarr")
        found = tr.linalg.svd("a.txt", 4, dest="out.zarr")
    assert_triplets(found, a, 4)
    assert found.report.tasks_resumed
    assert not caplog.text


@pytest.mark.parametrize("function", [tr.linalg.svd, tr.linalg.pca])
@pytest.mark.parametrize("value", [np.nan, -np.inf])
@pytest.mark.parametrize("form", [np.asarray, sp.csc_array])
def test_the_line_that_a_refusal_gives_imputes(here, function, value, form):
    a = sample((40, 150))
    a[7, 3] = value
    with pytest.raises(errors.NotFiniteError, match=f"{value} at row 7, column 3") as caught:
        function(form(a), 2, dest="out.zarr")
    assert not names()
    line = str(caught.value).split("gives: ")[1].split(" puts")[0]
    exec(line, scope := {"A": tr.open(form(a)), "tr": tr, "np": np})
    a[7, 3] = np.nanmean(a[:, 3]) if np.isnan(value) else 0
    assert np.allclose(function(scope["A"], 2).report.values, function(a, 2).report.values)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"k": 10**5 + 1}, "at most 100,000"),
        ({"k": 0}, "from 1 up"),
        ({"k": 2.5}, "whole number"),
        ({"tol": 1e-9}, "double precision"),
        ({"tol": "small"}, "Give a number"),
        ({"max_passes": 0}, "max_passes"),
        ({"dest": "out.npy"}, "Zarr group"),
        ({"memory": "64MiB"}, "smallest limit that would do"),
    ],
)
def test_refusals_come_at_once(here, arguments, message):
    with pytest.raises(errors.RefusedError, match=message):
        tr.linalg.svd(tr.random((10**6, 10**5)), **{"k": 50, **arguments})
    assert not names()


def test_the_public_illc1850(shared_matrices):
    a = scipy.io.mmread(path := shared_matrices / "illc1850.mtx").toarray()
    assert_triplets(tr.linalg.svd(path, 20), a, 20)


def test_single_precision_beside_a_huge_value(caplog):
    a = (sample((3000, 300)) + 1e4).astype("f4")
    exact = np.linalg.svd(a.astype("f8"), compute_uv=False)[:3]
    assert np.allclose(tr.linalg.svd(a, 3).s, exact, rtol=3e-3)
    many = np.diag(np.repeat([1, 1e-5], [200, 100])).astype("f4")
    assert np.allclose(tr.linalg.svd(many, 205).s[200:], 1e-5, rtol=0.01, atol=0)
    caplog.clear()
    assert tr.linalg.svd(np.diag([1, 1e-9]).astype("f4"), 2).s[1] == 0
    assert "1 cannot be told from zero. If they matter" in caplog.text


@pytest.mark.parametrize(("dtype", "mean"), [("f4", 2000), ("f8", 1e6)])
def test_implicit_centring_cancels_only_once(dtype, mean):
    a = sample((5000, 150)) * (sample((5000, 150), seed=1) > 1.6)
    a[:, 0] = mean + sample(5000, seed=2)
    s, wide = tr.open(sp.csr_array(a.astype(dtype))), a.astype(dtype).astype("f8")
    exact = np.linalg.svd(wide - wide.mean(axis=0), compute_uv=False)[:2]
    assert np.allclose(
        tr.linalg.svd(s - s.mean(axis=0), 2).s, exact, rtol=2e-3 if dtype == "f4" else 1e-9
    )
