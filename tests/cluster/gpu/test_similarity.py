import numpy as np
import pytest

import tilerank as tr
from scores import METRICS, assert_scores, exact, ranked, small_scans
from support import sample, small_tiles
from tilerank.pipelines.product import gpu_tiling
from tilerank.units import KiB

X, Y = sample((100, 20), "f4") + 3, sample((70, 20), "f4", 1)


@pytest.mark.parametrize("metric", METRICS)
def test_matrices_neighbours_and_pairs(gpu, pool_peak, metric, monkeypatch, tmp_path):
    monkeypatch.setattr(gpu_tiling, "_PIECE", KiB // 2)
    options = {"device": "gpu", "gpu_memory": 64 * KiB}
    for x, y in ((X.astype("f2"), None), (X, Y)):
        with small_tiles():
            stored = tr.similarity(x, y, metric).save(tmp_path / "s", overwrite=True, **options)
            assert_scores(tr.similarity(x, y, metric).compute(**options), x, y, metric)
        assert stored.report.device == "gpu"
        assert_scores(stored.compute(), x, y, metric)
        scores = exact(x := x.astype(float), y, metric)
        with small_scans(capacity=500):
            indices, _ = tr.top_k(x, y, 3, metric, **options)
            pairs = tr.similar_pairs(x, y, threshold=0.31, metric=metric, **options)
        assert np.array_equal(indices, ranked(scores, 3, metric, y is None)[0])
        passes = scores <= 0.31 if metric == "euclidean" else scores >= 0.31
        assert np.array_equal(pairs.toarray() != 0, np.triu(passes, 1) if y is None else passes)
    assert 0 < pool_peak() <= 64 * KiB


@pytest.mark.parametrize("metric", ["dot", "cosine"])
def test_a_map(gpu, metric, tmp_path):
    found = tr.similarity_map(sample((300, 400, 3), "f4"), sample((300, 400), "f4", 1), metric)
    stored = found.save(tmp_path / "map", device="gpu")
    assert stored.report.device == "gpu"
    assert np.array_equal(stored.compute(), found.compute(device="cpu"))
