import subprocess
import sys
from collections import Counter
from unittest import mock

import dask.array as da
import numpy as np
import pytest

import tilerank as tr
from support import assert_product, names, sample, small_tiles
from tilerank import errors
from tilerank.pipelines.product.kernel import Multiply

A = sample((6, 4))


def test_arrays_on_the_left_stay_lazy():
    for left in (A.T, da.from_array(A.T), A.T.tolist()):
        lazy = left @ tr.open(A)
        assert isinstance(lazy, tr.Matrix)
        assert_product(np.asarray(lazy), A.T, A)


@pytest.mark.parametrize("index", [2, -1, np.s_[..., 1], np.s_[1, 2], np.s_[...], np.s_[4:2], ()])
def test_indexing(index):
    np.testing.assert_array_equal(tr.open(A)[index].compute(), A[index], strict=True)


@pytest.mark.parametrize(
    "index", [6, (0, -5), (0, 0, 0), [0, 6], None, True, 1.5, np.s_[::0], np.s_[..., ...], A > 0]
)
def test_bad_indices(index):
    with pytest.raises(errors.IndexingError):
        tr.open(A)[index]


@pytest.mark.parametrize(
    ("a", "b", "error"),
    [
        (np.ones((4, 1)), np.ones((3, 4)), ValueError),
        (np.ones(3), np.ones(4), ValueError),
        (np.ones((2, 2, 2)), A, ValueError),
        (A, 2.0, ValueError),
        (A, [[1, 2], [3]], ValueError),
        (A, da.ones(9)[da.ones(9) > 0], ValueError),
        (A, np.full((4, 2), "x"), TypeError),
        (A, np.ma.ones((4, 2)), TypeError),
        (A, {}, TypeError),
        (A, "nowhere.zarr", FileNotFoundError),
    ],
)
def test_bad_operands(a, b, error):
    with pytest.raises(error) as caught:
        tr.matmul(a, b)
    assert isinstance(caught.value, tr.TilerankError)


@pytest.mark.parametrize(
    "options", [{"device": "gpu"}, {"device": "tpu"}, {"memroy": 1}, {"gpu_memory": "some"}]
)
def test_bad_options(options):
    with pytest.raises(errors.RefusedError):
        tr.open(A).compute(**options)


def test_nesting_has_a_limit_that_can_be_reached():
    step, lazy = np.roll(np.eye(3), 1, axis=0), tr.open(np.arange(3.0))
    for _ in range(100):
        lazy = step @ lazy
    assert lazy.compute().tolist() == [2, 0, 1]
    with pytest.raises(errors.ArgumentError, match="Save or compute"):
        step @ lazy


def test_a_window_of_a_huge_product():
    a, b = (tr.random((100_000, 100_000), "f2", seed) for seed in (0, 1))
    assert_product((a @ b)[500:504, -3:].compute(), a[500:504].compute(), b[:, -3:].compute())


def test_a_result_too_large_to_allocate():
    with pytest.raises(errors.MemoryLimitError, match="save"):
        tr.random((2**25, 2**25)).compute()


@pytest.mark.parametrize(("symmetric", "tiles"), [(False, 9), (True, 6)])
def test_to_dask_runs_one_task_for_each_tile(symmetric, tiles):
    a = sample((90, 50))
    with small_tiles():
        array = tr.matmul(a, a.T if symmetric else a.T.copy()).to_dask()
    assert type(array) is da.Array
    assert array.numblocks == (3, 3)
    with mock.patch.object(Multiply, "__call__", autospec=True, wraps=Multiply.__call__) as calls:
        calls.side_effect = lambda _, task: np.zeros((len(task.tile.rows), len(task.tile.cols)))
        array.compute()
        assert calls.call_count == tiles
        array[:5, :5].compute()
        assert calls.call_count == tiles + 1


def test_a_dask_array_is_computed_once_and_its_scratch_removed(here):
    a, runs = sample((100, 80)), Counter()

    def counted(block, block_id):
        runs[block_id] += 1
        return block

    array = da.from_array(a, chunks=((7, 50, 43), 30)).map_blocks(counted, meta=a[:0, :0])
    with small_tiles():
        stored = (tr.open(array) @ tr.open(array).T).save("c.zarr", scratch="fast")
    assert_product(stored.compute(), a, a.T)
    assert list(runs.values()) == [1] * 9
    assert "afresh" in stored.report.notes[0]
    assert (names(), names("fast")) == (["c.zarr", "fast"], [])


def test_local_work_needs_neither_distributed_nor_a_main_guard():
    script = (
        "import sys, tilerank as tr\n"
        "assert not {'numpy', 'dask', 'zarr'} & set(sys.modules)\n"
        "(tr.random((9, 9)) @ tr.random(9)).compute()\n"
        "assert not {'distributed', 'cupy', 'zarr'} & set(sys.modules)\n"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_to_dask_with_one_operand_in_the_graph():
    a, b = sample((90, 50)), sample((50, 70), seed=1)
    with small_tiles():
        assert_product(tr.matmul(a, da.from_array(b)).to_dask().compute(), a, b)
        assert_product(tr.matmul(da.from_array(a), b).to_dask().compute(), a, b)
        assert_product((tr.open(a) @ a.T @ a).to_dask().compute(), a, a.T, a)


@pytest.mark.parametrize("lie", [lambda block: block * 1j, lambda block: block[1:]])
def test_dask_blocks_must_be_what_the_array_declares(lie):
    with pytest.raises(errors.RefusedError):
        tr.matmul(da.ones((4, 6)).map_blocks(lie, dtype="f8"), A).compute()
