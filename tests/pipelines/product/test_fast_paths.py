"""Products where the arrays lie, of small integers, by a team and in runs, against NumPy."""

import gc
import tracemalloc
from unittest import mock

import dask
import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import tilerank as tr
from support import (
    FLOATS,
    assert_product,
    checkpoint_after_every_slab,
    interrupted_after_checkpoints,
    sample,
    small_tiles,
)
from tilerank.errors import DamagedError, DoesNotFitError
from tilerank.pipelines.engine.stage import Schedule
from tilerank.pipelines.product import cpu_tiling, small_integers
from tilerank.pipelines.product.kernel import Accumulation

LAYOUTS = [
    lambda x: x,
    np.asfortranarray,
    lambda x: np.tile(x, 2)[:, : x.shape[1]],
    lambda x: np.repeat(x, 2, 1)[:, ::2],
    lambda x: x[::-1].copy()[::-1],
    lambda x: np.broadcast_to(x[:1], x.shape),
    lambda x: x.astype(x.dtype.newbyteorder()),
]


@settings(max_examples=200)
@given(st.tuples(*[st.sampled_from([1, 2, 70])] * 3), st.sampled_from(FLOATS), st.data())
def test_arrays_of_any_layout(shape, dtype, data):
    a, b = (data.draw(st.sampled_from(LAYOUTS))(sample(s, dtype)) for s in (shape[:2], shape[1:]))
    with mock.patch("numpy.empty", lambda shape, dtype=float: np.full(shape, 255, dtype)):
        assert_product(tr.matmul(a, b).compute(), a, b, dtype=dtype)
        assert_product(tr.matmul(a, a.T).compute(), a, a.T, dtype=dtype)


def test_arrays_are_not_copied_and_overflow_is_still_an_error():
    a, b = sample((200, 600), "f4"), sample((600, 200), "f4", 1)
    tr.matmul(a, b).compute()
    tracemalloc.start()
    found = tr.matmul(a, b).compute()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * found.nbytes
    a[7] = b[:, 3] = 1e30
    with pytest.raises(DoesNotFitError):
        tr.matmul(a, b).compute()


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [(-1, 2, "i1"), (2, 2, "i1"), (-2, -2, "i1"), (-128, 127, "i1"), (255, 255, "u1"), (0, 1, "?")],
)
@pytest.mark.parametrize("order", "CF")
def test_small_integers_are_exact(low, high, dtype, order, monkeypatch):
    monkeypatch.setattr(small_integers, "_ROWS", 64)
    rng = np.random.default_rng(0)
    a, b = (rng.integers(low, high + 1, (n, 4500)).astype(dtype, order) for n in (261, 131))
    for other in (a, b):
        product = tr.matmul(a, other.T, "int64")
        assert "exactly" in str(product.plan())
        assert np.array_equal(product.compute(), a.astype(float) @ other.T.astype(float))


@pytest.mark.parametrize("twos", [0, 670, 682, 683, 2048])
@pytest.mark.parametrize("signs", [(1, 1), (1, -1), (-1, 1)])
def test_small_integers_whose_sums_just_fit_a_shared_float(twos, signs):
    a = np.ones((131, 2048), "i1")
    a[:, :twos], a[::3, -1], a[1::5] = 2, 0, 0
    left, right = a.copy(), a.T.copy()
    left[-2] *= signs[0]
    right[:, -2] *= signs[1]
    product = tr.matmul(left, right, "int32")
    assert "exactly" in str(product.plan())
    assert np.array_equal(product.compute(), left.astype(float) @ right)


@pytest.fixture
def team():
    with (
        dask.config.set(num_workers=4),
        mock.patch.object(cpu_tiling.CpuGemmTiler, "schedules", return_value=[Schedule(movers=4)]),
        mock.patch.object(cpu_tiling, "_STRIPS", (8,)),
        small_tiles(most=4),
    ):
        yield


@pytest.mark.parametrize("shape", [(100, 150, 37), (37, 9, 100), (1, 50, 70)])
def test_a_team_writes_while_it_sums_and_resumes(team, here, shape):
    a, b = sample(shape[:2], "f2"), sample(shape[1:], "f4", 1)
    assert "writing meanwhile" in str(tr.matmul(a, b).plan())
    assert_product(tr.matmul(a, b).compute(), a, b)
    with checkpoint_after_every_slab(4):
        with interrupted_after_checkpoints(1):
            tr.matmul(a, b).save("c.zarr")
        tr.matmul(a, b).save("c.zarr")
    assert_product(zarr.open_array("c.zarr")[:], a, b)
    assert_product((tr.matmul(a, b) * 2).compute() / 2, a, b)


def test_a_team_stops_at_damage_and_overflow(team, here):
    values = sample((64, 64), "f4")
    a = tr.open(values).save("a.zarr")
    values[40] = 1e38
    with pytest.raises(DoesNotFitError):
        (values @ a).save("c.zarr")
    (here / "a.zarr/c/3/3").unlink()
    with pytest.raises(DamagedError, match="c/3/3"):
        (a @ a).save("c.zarr")


def test_chunks_stream_past_a_thin_operand_that_is_read_once(here):
    values, x = sample((700, 2100), "f4"), sample((2100, 5), "f4", 1)
    a, stored = tr.convert(values, "a.zarr", chunks=(350, 300)), tr.convert(x, "x.zarr")
    with mock.patch.object(cpu_tiling.CpuGemmTiler, "depths", (2100,)):
        for lazy, factors in ((a @ stored, (values, x)), (stored.T @ a.T, (x.T, values.T))):
            assert "× 300) @ (300 ×" in str(lazy.plan())
            assert_product(lazy.compute(), *factors)


def test_nan_in_an_operand_that_lies_in_memory_costs_no_copy_of_it():
    a, x = sample((3000, 3000), "f4"), sample((3000, 2), "f4", 1)
    a[5, 7] = np.nan
    tracemalloc.start()
    found = tr.matmul(a, x).compute()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.array_equal(np.isnan(found), np.isnan(a @ x))
    assert peak < a.nbytes / 4


def test_a_team_frees_each_tile_without_the_garbage_collector(team, here):
    a = tr.open(sample((64, 64), "f4")).save("a.zarr")
    gc.collect()
    gc.disable()
    try:
        (a @ a).save("c.zarr")
        assert not [each for each in gc.get_objects() if type(each) is Accumulation]
    finally:
        gc.enable()
