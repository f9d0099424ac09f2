"""Work stays on the card: its transfers, waits, allocations and handles are counted."""

import re
from unittest import mock

import dask
import numpy as np
import pytest
import scipy.spatial

import tilerank as tr
from scores import METRICS, exact, ranked
from support import covariance, rebuild, relative_error, sample
from tilerank.cluster.gpu.processor import THREADS
from tilerank.errors import MemoryLimitError
from tilerank.pipelines.compression.rank_candidates import Stack
from tilerank.pipelines.similarity import tiling

X, Y = sample((300, 24), "f4"), sample((2000, 24), "f4", 1)


@pytest.mark.parametrize("metric", METRICS)
def test_a_search_uploads_each_row_once_and_downloads_its_result(counts, metric, monkeypatch):
    monkeypatch.setattr(tiling, "_GPU_SIDES", ())
    monkeypatch.setattr(tiling, "_SIDES", (128,))
    monkeypatch.setattr(
        tiling, "_tiles", lambda blocks, k: {(300, 2000)} if blocks.scan.room else {}
    )
    indices, _ = tr.top_k(X, Y, 5, metric, device="gpu")
    assert np.array_equal(indices, ranked(exact(X, Y, metric), 5, metric)[0])
    assert counts["downloaded"] < 24 * indices.size + 16 * len(X) * 12 * (metric == "dot")
    assert counts["uploaded"] < (1.4 if metric in ("dot", "euclidean") else 1.01) * (
        X.nbytes + Y.nbytes
    )


def test_the_counts_are_real(cuda):
    tr.matmul(X, Y.T).compute(device="gpu")
    assert cuda.counts["uploaded"] >= X.nbytes + Y.nbytes
    assert cuda.counts["downloaded"] >= 4 * len(X) * len(Y)
    assert min(cuda.counts[name] for name in ("synchronisations", "streams", "allocations")) > 0


def test_a_threshold_downloads_only_what_passes(counts):
    pairs = tr.similar_pairs(X, Y, threshold=0.6, device="gpu")
    assert pairs.nnz == np.count_nonzero(exact(X, Y, "cosine") >= 0.6) > 100
    assert counts["downloaded"] < 20 * pairs.nnz + 100


@pytest.mark.parametrize("metric", ["dot", "cosine", "euclidean"])
@pytest.mark.parametrize("k", [1, 4, 70])
def test_ties_nan_and_close_rows_rank_as_on_the_cpu(gpu, metric, k):
    rows = np.tile(np.eye(8) * 2.0 ** np.arange(8), (40, 1))
    rows[5], rows[9] = np.nan, 0
    rows[100:110, 0] += 1e-9 * (metric == "euclidean")
    for x, y in ((rows, None), (rows[:20], rows[10:]), (rows[:20], rows[3:80])):
        found, wanted = (tr.top_k(x, y, k, metric, device=device) for device in ("gpu", "cpu"))
        np.testing.assert_array_equal(found[0], wanted[0])
        np.testing.assert_allclose(found[1], wanted[1], rtol=1e-12)


@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5, np.inf])
def test_a_kernel_is_evaluated_on_the_card(counts, nu):
    points, x = covariance(400)[0], sample((400, 3))
    k = tr.kernel_matrix(points, "matern", nu=nu, length_scale=0.2, variance=2.0, nugget=0.1)
    wanted = k.compute(device="cpu")
    assert relative_error((k[::-1] @ x).compute(device="gpu"), wanted[::-1] @ x) < 1e-14
    assert relative_error(k[7:, ::2].T.compute(device="gpu"), wanted[7:, ::2].T) < 1e-14
    assert counts["uploaded"] < wanted.nbytes / 20
    with pytest.raises(MemoryLimitError) as refusal:
        (k @ x).compute(device="gpu", gpu_memory="1KiB")
    least = re.findall(r"[\d.]+ ?[KM]iB", str(refusal.value))[-1]
    assert relative_error((k @ x).compute(device="gpu", gpu_memory=least), wanted @ x) < 1e-14


@pytest.mark.parametrize("count", [2, 8])
def test_a_stack_of_blocks_waits_a_bounded_number_of_times(counts, here, count):
    points = np.linspace(0, 1, 256 * count)[:, None]
    k = tr.kernel_matrix(points, "gaussian", length_scale=0.5, other=points + 2)
    counted = mock.patch.object(Stack, "offer", autospec=True, side_effect=Stack.offer)
    with dask.config.set(num_workers=1), counted as offer:
        factors = tr.compress(k, "f", tol=1e-8, block=256, device="gpu")
    wanted = np.exp(-2 * scipy.spatial.distance.cdist(points, points + 2) ** 2)
    assert relative_error(rebuild("f"), wanted) == pytest.approx(factors.error, rel=1e-4)
    assert max(len(call.args[0].raw) for call in offer.call_args_list) >= 2 * count
    assert counts["synchronisations"] < 30 * offer.call_count
    assert counts["uploaded"] + counts["downloaded"] < 0.6 * wanted.nbytes


def test_steps_and_reductions_download_only_their_states(counts):
    values = sample((900, 200), "f4")
    values[::7, ::3] = np.nan
    x, clean = tr.open(values) * 2 + 1000, np.nan_to_num(values).astype(float)
    found = tr.compute(x.mean(axis=0, skipna=True), x.std(axis=0, skipna=True), device="gpu")
    np.testing.assert_allclose(found[0], np.nanmean(values * 2 + 1000, 0, float), 1e-6)
    np.testing.assert_allclose(found[1], np.nanstd(values * 2 + 1000, 0, float), 1e-5)
    y = tr.open(clean) - 1
    found = tr.compute(y.sum(), y.max(axis=1), tr.linalg.norm(y), y.var(), device="gpu")
    wanted = (clean - 1).sum(), (clean - 1).max(1), np.linalg.norm(clean - 1), clean.var()
    for ours, theirs in zip(found, wanted, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-12)
    assert counts["downloaded"] < values.nbytes / 10


def test_apply_keeps_its_pool_and_streams(counts, here):
    factors, x = tr.compress(covariance(400)[1], "f", tol=1e-6, block=50, device="cpu"), sample(400)
    factors.apply(x, device="gpu")
    counts.clear()
    assert relative_error(factors.apply(x, device="gpu"), rebuild("f") @ x) < 1e-14
    assert counts["allocations"] == counts["streams"] == 0
    assert max(counts["uploaded"], counts["downloaded"]) <= x.nbytes
    assert counts["synchronisations"] <= 3


def test_handles_are_few_whatever_the_cores(counts, here):
    with dask.config.set(num_workers=16):
        for name in "ab":
            tr.compress(covariance(600)[1], name, tol=1e-4, block=40, device="gpu", memory="8GiB")
    assert counts["handles"] <= THREADS
