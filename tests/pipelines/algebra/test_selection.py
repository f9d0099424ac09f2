import numpy as np
import pandas as pd
import pytest

import tilerank as tr
from support import sample
from tilerank.errors import ArgumentError, IndexingError, ShapeError

A = sample((7, 5))
MASK = A[:, 0] > 0


@pytest.fixture
def table(here):
    frame = pd.DataFrame(A, list("abcdefg"), list("vwxyz"))
    frame.to_csv("table.csv")
    return frame


@pytest.mark.parametrize(
    "index",
    [
        [4, -1, 4, 0],
        [],
        MASK,
        list(MASK),
        np.s_[:, [3, 3, -5]],
        np.s_[[5, 1, 2], 3],
        np.s_[2, [4, 0, 1]],
        np.s_[MASK, ::-2],
        np.s_[[0, 5, 2], [1, 1, 4]],
        np.s_[[0, 5, 2], [1]],
        np.ix_([6, 0, 1], [2, 4]),
        np.s_[[[6], [0], [1]], [2, 4]],
        np.s_[None, 2],
        np.s_[:, 1, None],
        np.s_[None, :, 1],
        np.s_[3, :, None],
        np.s_[1, 1, None],
        np.array([6, 0, 1], "uint8"),
        pd.Series([3, 1, 2]),
    ],
    ids=str,
)
def test_indices_are_numpys(index):
    np.testing.assert_array_equal(tr.open(A)[index].compute(), A[index], strict=True)


@pytest.mark.parametrize(
    "index",
    [[7], [0, -8], 10**30, MASK[1:], A > 0, [0.5], True, ["a"], np.s_[[0, 1], [0, 1, 2]], None],
    ids=str,
)
def test_bad_indices_are_refused_at_once(index):
    with pytest.raises(IndexingError):
        tr.open(A)[index]


def test_a_lazy_index_is_computed():
    a = tr.open(A)
    assert np.array_equal(a[a[:, 0] > 0].compute(), A[MASK])
    assert np.array_equal(a[:, a.argmax(axis=1)].compute(), A[:, A.argmax(axis=1)])


def test_labels_select_and_follow(table):
    a = tr.open("table.csv")
    chosen = (a[["f", "a", "f"]] * 2)[:, ["z", "v", "w"]].save("chosen.csv")
    wanted = table.loc[["f", "a", "f"], ["z", "v", "w"]] * 2
    assert (chosen.row_labels, chosen.column_labels) == (list(wanted.index), list(wanted))
    np.testing.assert_allclose(chosen.compute(), wanted)
    assert float(a["c", "y"]) == pytest.approx(table.loc["c", "y"])
    assert a[MASK][::-1].row_labels == list(table.index[MASK][::-1])
    assert tr.matmul(a, a.T, labels=True)[["b", "a", "g"]].row_labels == ["b", "a", "g"]
    for lazy, name in ((a, "q"), (chosen, "f")):
        with pytest.raises(IndexingError, match=f"label '{name}'"):
            lazy[[name]]


def test_concatenation_matches_names(table, caplog):
    more = table.rename(index=str.upper)[list("zvxwy")]
    more.to_csv("more.csv")
    whole, wanted = tr.concatenate(["table.csv", "more.csv"]), pd.concat([table, more])
    assert (whole.row_labels, whole.column_labels) == (list(wanted.index), list(wanted))
    np.testing.assert_allclose(whole.save("whole.zarr").compute(), wanted)
    assert not caplog.text
    assert tr.concatenate(["table.csv", A]).row_labels is None
    table.rename(columns=str.upper).to_csv("other.csv")
    tr.concatenate(["table.csv", "other.csv"]).compute()
    assert "The labels disagree" in caplog.text
    repeated = tr.open("table.csv")
    with pytest.raises(ArgumentError, match="repeated"):
        tr.concatenate([repeated[:, [0, 0, 1]], repeated[:, [1, 0, 0]]])


def test_parts_that_do_not_fit_together_are_refused():
    for parts in ([], [A, A.T], [A, A[0]]):
        with pytest.raises(ShapeError, match="Cannot concatenate"):
            tr.concatenate(parts)


def test_a_loop_may_append_a_thousand_parts():
    whole = tr.open(A)
    for k in range(1000):
        whole = tr.concatenate([whole, np.full((1, 5), k)])
    assert np.array_equal(whole[7:, 2].compute(), np.arange(1000))


def test_a_selection_of_a_product_does_only_its_own_work():
    x = tr.random((10**6, 2000), "float32", 0)
    gram = np.exp(x @ x.T / 2000)
    assert gram[[5, 3, 999_999]].plan().flops == 2 * 3 * 2000 * 10**6
    assert gram.trace().plan().bytes_written < 10**7
    np.testing.assert_allclose(gram.diagonal()[:50], np.exp((x[:50].compute() ** 2).mean(1)), 1e-5)


def test_rows_of_a_large_store_are_read_from_few_chunks(here):
    a = tr.convert(values := sample((3000, 700)), "a.zarr", chunks=(100, 700))
    rows = np.random.default_rng(0).permutation(3000)
    assert np.array_equal(a[rows].compute(memory="64MiB"), values[rows])
    assert a[rows].plan().bytes_read <= 2 * values.nbytes
    assert a[[5, 2001, 7]].plan().bytes_read <= values.nbytes / 10


def test_long_selections_fit_the_usual_limit():
    square, tall = tr.random((10**5, 10**5)), tr.random((10**7, 100))
    rng = np.random.default_rng(0)
    order, mask = rng.permutation(10**5), rng.random(10**7) < 0.5
    for lazy in (square[order].sum(axis=0), square[order][:, order], tall[mask].mean(axis=0)):
        assert lazy.plan(memory="256MiB").peak_memory <= 2**28
    assert tr.open(A)[[4, 1, 2]][:, [3, 0, 1]][:0].compute().shape == (0, 3)


def test_a_mask_whose_labels_disagree_is_warned_of(table, caplog):
    table[::-1].to_csv("backwards.csv")
    a = tr.open("table.csv")
    assert (a[a[:, "x"] > 0].row_labels, caplog.text) == (list(table.index[table.x > 0]), "")
    a[tr.open("backwards.csv")[:, "x"] > 0]
    assert "The labels disagree" in caplog.text


def test_a_diagonal_has_the_labels_that_rows_and_columns_share(table):
    a = tr.open("table.csv")
    gram = tr.matmul(a, a.T, labels=True).save("gram.zarr")
    assert gram.diagonal().row_labels == (gram / 2).diagonal().row_labels == list(table.index)
    assert (a - a.mean(axis=0)).diagonal().row_labels is None
