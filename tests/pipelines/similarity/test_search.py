import csv
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from sklearn.neighbors import NearestNeighbors

import tilerank as tr
from scores import METRICS, exact, ranked, small_scans
from support import interrupted_after, names, run, sample
from tilerank.errors import ArgumentError, DamagedError, MemoryLimitError, OutputExistsError
from tilerank.pipelines.similarity.best import Best
from tilerank.pipelines.similarity.matches import record_dtype
from tilerank.storage.commit.journal import Journal
from tilerank.storage.commit.parts import PartJournal

pytestmark = pytest.mark.usefixtures("here")
X, Y = sample((130, 12), "f4"), sample((170, 12), "f4", 1)


@st.composite
def tied(draw):
    """Small integers, whose scores are exact and often equal; perhaps with NaN."""
    sides = [sample((draw(st.integers(2, 110)), 3), "i1", seed).astype("f4") for seed in (0, 1)]
    for side in sides:
        side[np.random.default_rng(2).random(len(side)) < draw(st.sampled_from([0, 0.1, 0.9]))] = (
            np.nan
        )
    return (
        sides[0],
        draw(st.sampled_from([None, sides[1]])),
        draw(st.sampled_from(["dot", "euclidean"])),
    )


@given(st.integers(1, 60), st.integers(1, 300), st.sampled_from([3, 10**6]), st.booleans())
def test_selection_is_a_stable_sort_however_scores_arrive(k, width, levels, ascending):
    scores = np.random.default_rng(k).integers(levels, size=(9, 700)).astype("f4")
    scores = np.sort(scores) if ascending else scores
    scores[0], scores[1, ::2], scores[2, 5:], scores[3, :690] = np.nan, np.nan, -np.inf, np.nan
    best = Best(9, k, record := record_dtype(["index"], scores.shape, scores.dtype), -1)
    for left in range(0, 700, width):
        best.offer(0, left, np.asarray(scores[:, left : left + width], order="CF"[left % 2]))
    best.write(found := np.empty((9, k), record))
    np.testing.assert_equal((found["index"], found["score"]), ranked(scores, k, "dot"))


@given(tied(), st.floats(0, 1), st.booleans())
def test_ties_go_to_the_lower_index_and_nan_comes_last(case, share, include_self):
    x, y, metric = case
    scores, leaves_out = exact(x, y, metric).astype("f4"), y is None and not include_self
    k = max(1, round(share**2 * (scores.shape[1] - leaves_out)))
    with small_scans():
        found = tr.top_k(x, y, k, metric, include_self=include_self)
    np.testing.assert_equal(found, ranked(scores, k, metric, leaves_out))


@given(tied(), st.sampled_from([-30, 0, 2, 3, 5, 30]), st.sampled_from([60, 500]))
def test_every_pair_once_however_many_there_are(case, threshold, capacity):
    x, y, metric = case
    scores = exact(x := x[:50], y, metric).astype("f4")
    passes = scores <= threshold if metric == "euclidean" else scores >= threshold
    wanted = np.nonzero(np.triu(passes, 1) if y is None else passes)
    with small_scans(capacity=capacity):
        found = tr.similar_pairs(x, y, threshold=threshold, metric=metric).tocoo()
    assert found.shape == scores.shape
    np.testing.assert_equal((*found.coords, found.data), (*wanted, scores[wanted]))


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("k", [7, 1500])
def test_as_planned_at_two_limits(metric, k):
    x = sample((2600, 24)) + 0.5
    wanted = ranked(exact(x, None, metric), k, metric, True)
    for memory in ("100MiB", "1GiB")[: 1 + (k < 10)]:
        indices, scores = tr.top_k(x, k=k, metric=metric, memory=memory)
        assert indices.dtype == np.int64
        assert np.array_equal(indices, wanted[0])
        assert np.allclose(scores, wanted[1], rtol=1e-12, atol=1e-13)


def test_exact_duplicates_are_at_distance_zero():
    twins = np.repeat(sample((300, 100), "f4"), 2, axis=0)
    assert tr.similar_pairs(twins, threshold=0, metric="euclidean").nnz == 300


def test_a_threshold_is_not_rounded_to_let_more_through():
    below = np.float32(0.9)
    column = np.array([[below], [np.nextafter(below, 1, dtype="f4")]])
    assert tr.similar_pairs(np.float32([1]), column, threshold=0.9, metric="dot").nnz == 1


def test_near_duplicates_far_from_the_origin_are_ranked_rightly():
    x = (np.repeat(100 * sample((20, 30)), 40, axis=0) + 0.01 * sample((800, 30))).astype("f4")
    distances, indices = NearestNeighbors(algorithm="kd_tree").fit(x.astype(float)).kneighbors()
    found = tr.top_k(x, k=5, metric="euclidean")
    assert np.allclose(found[1], distances, rtol=1e-5)
    assert np.mean(found[0] == indices) > 0.999


@pytest.mark.parametrize("call", ["top_k", "similar_pairs"])
def test_a_group_is_plain_zarr_and_the_other_commands_know_it(call):
    def search(**more):
        goal = {"k": 5} if call == "top_k" else {"threshold": 0.3}
        return getattr(tr, call)(X, Y, **goal, **more)

    with small_scans():
        search(dest="s.zarr")
        with pytest.raises(OutputExistsError):
            search(dest="s.zarr")
        report, wanted = search(dest="s.zarr", overwrite=True), search()
    group = zarr.open_group("s.zarr", mode="r")
    arrays = ["indices", "scores"] if call == "top_k" else ["rows", "columns", "scores"]
    wanted = wanted if call == "top_k" else (*wanted.tocoo().coords, wanted.data)
    np.testing.assert_equal([group[name][...] for name in arrays], list(wanted))
    assert np.array_equal(tr.open("s.zarr/scores").compute(), wanted[-1])
    assert group.attrs["tilerank"]["metric"] == "cosine"
    assert (tr.status("s.zarr").state, tr.info("s.zarr").shape) == ("complete", wanted[0].shape)
    assert tr.verify("s.zarr").checksums
    assert report.flops == 2 * 130 * 170 * 12 or call == "similar_pairs"
    next(path for path in Path("s.zarr/scores/c").rglob("*") if path.is_file()).unlink()
    with pytest.raises(DamagedError):
        tr.verify("s.zarr")


def test_stores_of_version_1_open():
    """Of the rows (0), (1) and (3), labelled a, b and c."""
    folder = Path(__file__).parents[2] / "storage"
    nearest, pairs = folder / "version-1-neighbours.zarr", folder / "version-1-pairs.zarr"
    assert tr.verify(nearest).checksums == 2
    assert tr.open(nearest, key="indices").compute().tolist() == [[1], [0], [1]]
    assert tr.open(nearest, key="scores").row_labels == ["a", "b", "c"]
    found = [tr.open(pairs, key=name).compute().tolist() for name in ("rows", "columns", "scores")]
    assert found == [[0, 1], [1, 2], [1, 2]]


def test_results_with_nothing_in_them():
    for dest in ("s.zarr", "s.csv"):
        assert tr.similar_pairs(X, threshold=2, dest=dest).notes[-1] == "Found 0 pairs."
    assert zarr.open_group("s.zarr")["rows"].shape == (0,)
    assert Path("s.csv").read_text() == "row,match,score\n"
    assert tr.top_k(X[:0], Y, k=3)[0].shape == (0, 3)
    assert tr.similar_pairs(X, Y[:0], threshold=0).shape == (130, 0)


def test_csv_has_the_labels_as_text():
    labels = ["=1+1", 'say "hi", twice', "café", *(f"w{k}" for k in range(127))]
    pd.DataFrame(X, labels).add_prefix("d").to_csv("x.csv")
    np.save("y.npy", Y)
    run("similarity", "x.csv", "-o", "own.csv", "--top-k", 2)
    indices, scores = ranked(exact(tr.open("x.csv"), None, "cosine"), 2, "cosine", True)
    table, shown = pd.read_csv("own.csv"), np.array(["'=1+1", *labels[1:]])
    assert list(table) == ["row", "rank", "match", "score", "row_label", "match_label"]
    assert table["row_label"].tolist() == shown.repeat(2).tolist()
    assert table["match_label"].tolist() == shown[indices.ravel()].tolist()
    assert np.allclose(table["score"], scores.ravel())
    line = "similarity", "y.npy", "x.csv", "-o", "p.tsv", "--metric", "euclidean", "--threshold", 3
    assert "pairs." in run(*line).stdout
    heading, *lines = csv.reader(Path("p.tsv").read_text().splitlines(), delimiter="\t")
    assert heading == ["row", "match", "score", "match_label"]
    wanted = np.argwhere(exact(Y, X, "euclidean") <= 3)
    assert [(int(i), int(j), name) for i, j, _, name in lines] == [
        (i, j, shown[j]) for i, j in wanted
    ]


@pytest.mark.parametrize(("journal", "tiles"), [(PartJournal, 3), (Journal, 4)])
@pytest.mark.parametrize("goal", [{"k": 40}, {"threshold": 0.2}])
def test_an_interrupted_search_resumes(goal, journal, tiles):
    search = tr.top_k if "k" in goal else tr.similar_pairs
    with small_scans():
        search(X, **goal, dest="whole")
        with interrupted_after(tiles, journal=journal):
            search(X, **goal, dest="s")
        assert not Path("s").exists()
        assert search(X, **goal, dest="s").tasks_resumed >= tiles
        with interrupted_after(tiles, journal=journal):
            search(X, **goal, dest="other")
        assert not search(X, **goal, metric="correlation", dest="other").tasks_resumed
    assert Path("s/zarr.json").read_text() == Path("whole/zarr.json").read_text()
    assert names() == ["other", "s", "whole"]


def test_on_workers_and_in_an_object_store(bucket):
    x = sample((3000, 40))
    pd.DataFrame(x, [f"r{k}" for k in range(3000)]).to_parquet("x.parquet")
    wanted = ranked(scores := exact(x, None, "correlation"), 4, "correlation", True)[0]
    with tr.local_cluster(2, "600MiB", threads=1, quiet=True):
        assert np.array_equal(tr.top_k(x, k=4, metric="correlation")[0], wanted)
        tr.top_k("x.parquet", k=4, metric="correlation", dest=f"{bucket}/n.zarr")
        tr.similar_pairs(x, threshold=0.55, metric="correlation", dest="p.csv")
        assert np.allclose(tr.similarity(x, x[:90], "correlation").compute(), scores[:, :90])
    stored = tr.open(f"{bucket}/n.zarr", key="indices")
    assert np.array_equal(stored.compute(), wanted)
    assert stored.row_labels[-1] == "r2999"
    found = pd.read_csv("p.csv")[["row", "match"]]
    assert np.array_equal(found, np.argwhere(np.triu(scores >= 0.55, 1)))


def test_refusals():
    for message, call in [
        ("129 candidates that each row has, itself left out", lambda: tr.top_k(X, k=130)),
        ("170 candidates", lambda: tr.top_k(X, Y, k=171)),
        ("whole number", lambda: tr.top_k(X, k=0)),
        ("unknown", lambda: tr.top_k(X, metric="l1")),
        ("k=5", lambda: tr.top_k(X, 5)),
        ("finite", lambda: tr.similar_pairs(X, threshold=np.nan)),
        ("one of .zarr, .txt", lambda: tr.top_k(X, dest="n.npy")),
    ]:
        with pytest.raises(ArgumentError, match=message):
            call()
    with pytest.raises(MemoryLimitError, match="smallest limit"):
        tr.top_k(tr.random((10**7, 8)), k=10**7 - 1, memory="256MiB", dest="n")
    assert (
        "not both"
        in run("similarity", "x", "-o", "s", "--top-k", 1, "--threshold", 0, status=2).stderr
    )


@pytest.mark.parametrize(
    ("name", "metric"),
    [
        ("glove_50d.txt", "cosine"),
        ("word2vec_300d.txt", "euclidean"),
        ("tissue_gene_expression.csv", "correlation"),
    ],
)
def test_files_from_other_programs(shared_matrices, name, metric):
    path = shared_matrices / name
    peer = NearestNeighbors(algorithm="brute", metric=metric).fit(tr.open(path).compute())
    line = "similarity", path, "-o", "n", "--top-k", 5, "--metric", metric, "--json"
    assert json.loads(run(*line).stdout)["tasks_run"]
    distances, scores = peer.kneighbors()[0], tr.open("n/scores").compute()
    assert np.allclose(scores if metric == "euclidean" else 1 - scores, distances, atol=1e-7)
    assert tr.open("n/indices").row_labels == tr.open(path).row_labels
