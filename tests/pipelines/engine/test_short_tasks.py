"""Tasks that have no checkpoints are planned short, so that a kill loses little."""

import numpy as np
import pytest

import tilerank as tr
from support import sample, stages
from tilerank.pipelines.engine import costs, rates
from tilerank.pipelines.similarity import tiling


def nominal_task_seconds(lazy):
    stage = lazy.plan(memory="2GiB")._stages[-1]
    return stage.cost.seconds * stage.schedule.tasks / len(stage.tiling)


@pytest.mark.parametrize(("dtype", "is_short"), [("i4", True), ("f4", False)])
def test_only_products_without_checkpoints_give_up_large_tiles(dtype, is_short):
    a, b = (np.broadcast_to(np.array(k, dtype), (100_000, 100_000)) for k in (1, 2))
    assert (nominal_task_seconds(tr.matmul(a, b)) < 1.1 * costs.LONGEST_TASK) == is_short


@pytest.mark.parametrize("itself", [False, True])
def test_searches_that_are_cut_short_find_the_same(here, monkeypatch, itself):
    x = sample((1100, 8))
    y = x if itself else sample((1500, 8), seed=1)
    scores, other = x @ y.T, None if itself else y
    monkeypatch.setattr(tiling, "_SIDES", (256,))

    def search():
        best = tr.top_k(x, other, k=2, metric="dot", dest="best.zarr", overwrite=True)
        pairs = tr.similar_pairs(
            x, other, threshold=9, metric="dot", dest="pairs.zarr", overwrite=True
        )
        return np.array([stages(report.plan)[0]["tile"] for report in (best, pairs)]).prod(axis=1)

    before = search()
    monkeypatch.setattr(rates, "SCORE_SECONDS", 1e-3)
    assert (search() < before).all()
    found = [tr.open(f"pairs.zarr/{name}").compute() for name in ("rows", "columns")]
    assert np.array_equal(found, np.nonzero(np.triu(scores >= 9, 1) if itself else scores >= 9))
    if itself:
        np.fill_diagonal(scores, -np.inf)
    assert np.array_equal(tr.open("best.zarr/indices").compute(), np.argsort(-scores)[:, :2])
