"""The product against NumPy."""

import tempfile
from pathlib import Path
from unittest import mock

import dask.array as da
import dask.config
import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st

import tilerank as tr
from support import DTYPES, FLOATS, assert_product, names, sample, small_tiles, stages
from tilerank.errors import DoesNotFitError, DTypeError
from tilerank.pipelines.product import tiling

lengths = st.sampled_from([0, 1, 2, 15, 16, 17, 40, 70])


@st.composite
def schedules(draw):
    """Patches that steer the planner into any tile, panel and split, whatever it would prefer."""
    side, most, panel, part = (draw(st.integers(1, top)) for top in (8, 3, 30, 90))
    return (
        small_tiles(8 + side, most),
        mock.patch.object(
            tiling.GemmTiler, "_sides", lambda _, longest, *__: np.array([min(longest, panel + 4)])
        ),
        mock.patch.object(
            tiling, "_part_lengths", lambda left, *_: [max(1, min(left.shape[1], part + 15))]
        ),
        dask.config.set(num_workers=draw(st.integers(1, 3))),
    )


def finish(lazy, how, folder):
    if how == "save":
        lazy.save(Path(folder, "c.zarr"))
        return zarr.open_array(Path(folder, "c.zarr"))[...].reshape(lazy.shape)
    return lazy.compute() if how == "compute" else lazy.to_dask().compute()


endings = st.sampled_from(["save", "compute", "to_dask"])


@given(st.data(), lengths, lengths, lengths, endings)
def test_any_shape_chunking_dtype_and_schedule(data, m, k, n, how):
    a, b = (sample(s, data.draw(st.sampled_from(DTYPES)), sum(s)) for s in ((m, k), (k, n)))
    dtype = "i4" if np.result_type(a, b).name in ("int8", "uint8") else None
    with tempfile.TemporaryDirectory() as folder:
        operands = []
        for name, values in (("a", a), ("b", b)):
            chunks = data.draw(st.tuples(st.integers(9, 80), st.integers(9, 80)))
            flip = data.draw(st.booleans())
            stored = tr.convert(values.T if flip else values, Path(folder, name), chunks=chunks)
            operands.append(stored.T if flip else stored)
        first, second, third, fourth = data.draw(schedules())
        with first, second, third, fourth:
            found = finish(tr.matmul(*operands, dtype), how, folder)
    assert_product(found, a, b, dtype=dtype)


@given(st.data(), lengths, lengths, st.sampled_from([*FLOATS, "int64", "bool"]), endings)
def test_gram_matrices_are_exactly_symmetric(data, n, k, dtype, how):
    a = sample((n, k), dtype).copy(data.draw(st.sampled_from("CF")))
    first, second, third, fourth = data.draw(schedules())
    with first, second, third, fourth, tempfile.TemporaryDirectory() as folder:
        found = finish(tr.matmul(a, a.T), how, folder)
    assert_product(found, a, a.T)
    assert np.array_equal(found, found.T)


@given(st.data(), endings)
def test_windows_of_chains(data, how):
    sides = data.draw(st.lists(st.sampled_from([1, 3, 20, 45]), min_size=3, max_size=6))
    factors = [sample(sides[i : i + 2], "f8", i) for i in range(len(sides) - 1)]
    lazies = [da.from_array(f, chunks=13) if data.draw(st.booleans()) else f for f in factors]
    while len(lazies) > 1:
        i = data.draw(st.integers(0, len(lazies) - 2))
        lazies[i : i + 2] = [(tr.open(lazies[i + 1]).T @ tr.open(lazies[i]).T).T]
    rows, cols = data.draw(st.slices(sides[0])), data.draw(st.slices(sides[-1]))
    with small_tiles(), tempfile.TemporaryDirectory() as folder:
        found = finish(lazies[0][rows, cols], how, folder)
        assert set(names(folder)) <= {"c.zarr"}
    assert_product(found, factors[0][rows], *factors[1:-1], factors[-1][:, cols])


@pytest.mark.parametrize("memory", ["12MiB", "20MiB", "64MiB", "1GiB"])
@pytest.mark.parametrize(
    "shape", [(1100, 1300, 1200), (9000, 300, 3), (3, 300, 9000), (2000, 2, 2000), (4, 300_000, 5)]
)
def test_real_plans_under_real_limits(here, shape, memory):
    a, b = sample(shape[:2], "f4", 1), sample(shape[1:], "f4", 2)
    np.save("b.npy", b)
    stored = (tr.open(a) @ "b.npy").save("c.zarr", memory=memory)
    assert_product(zarr.open_array("c.zarr")[...], a, b)
    assert stored.report.plan.peak_memory <= stored.report.plan.memory_limit


@pytest.mark.parametrize("how", ["save", "compute", "to_dask"])
def test_vectors(how, tmp_path_factory):
    a, x, y = sample((30, 20)), sample(20, seed=1), sample(30, seed=2)
    for factors in ((a, x), (y, a), (x, x), (y, a, x)):
        lazy = tr.open(factors[0])
        for factor in factors[1:]:
            lazy = lazy @ factor
        assert_product(finish(lazy, how, tmp_path_factory.mktemp("c")), *factors)


def test_half_precision_rounds_once():
    a, b = np.full((3, 20_000), 0.1, "f2"), np.ones((20_000, 3), "f2")
    exact = a.astype("f8") @ b.astype("f8")
    assert np.array_equal(tr.matmul(a, b).compute(), exact.astype("f2"))
    # The intermediate, 90,000, would not fit float16.
    big, small = np.full((1, 1), 300, "f2"), np.full((1, 1), 2**-8, "f2")
    assert (tr.open(big) @ big @ small).compute() == np.float16(90_000 / 256)


def test_dtype_widens_the_arithmetic_or_rounds_the_result():
    a = sample((40, 500), "f4")
    assert_product(tr.matmul(a, a.T, "f8").compute(), a, a.T, dtype="f8")
    wide = a.astype("f8")
    assert np.array_equal(tr.matmul(wide, wide.T, "f2").compute(), (wide @ wide.T).astype("f2"))
    flags = sample((40, 500), bool)
    assert_product(tr.matmul(flags, flags.T, "i8").compute(), flags, flags.T, dtype="i8")


@pytest.mark.parametrize(
    ("given_", "asked"), [("c8", "f8"), ("f4", "i8"), ("i1", bool), ("f4", "U")]
)
def test_a_dtype_that_would_drop_part_of_each_value(given_, asked):
    with pytest.raises(DTypeError):
        tr.matmul(np.ones((2, 2), given_), np.ones((2, 2), given_), asked)


@pytest.mark.parametrize(
    ("dtype", "value", "asked", "remedy"),
    [
        ("f2", 200, None, "dtype='float32'"),
        ("f4", 1e30, None, "dtype='float64'"),
        ("f8", 1e30, "f4", "dtype='float64'"),
        ("c8", 1e30, None, "dtype='complex128'"),
        ("f8", 1e200, None, "Scale"),
    ],
)
def test_overflow_is_an_error_even_beside_nan(here, dtype, value, asked, remedy):
    a, b = np.full((5, 4), value, dtype), np.full((4, 5), value, dtype)
    a[0, 0] = np.nan
    with pytest.raises(DoesNotFitError, match=remedy):
        tr.matmul(a, b, asked).save("c.zarr")
    assert names() == []


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize("width", [1, 40])
def test_nan_and_infinity_propagate_as_in_numpy(dtype, width):
    a, b = sample((40, 50), dtype), sample((50, width), dtype, 1)
    a[3, 4], a[20, 7], a[21, 7:9], a[30, 11], b[11] = np.nan, np.inf, np.inf, -np.inf, 0
    b[5, -1] = np.inf if width > 1 else 1
    for left, right in ((a, b), (b.T, a.T), (a, a.T)):
        with small_tiles(), np.errstate(invalid="ignore"):
            found, expected = tr.matmul(left, right).compute(), left @ right
        special = ~np.isfinite(expected)
        assert np.array_equal(~np.isfinite(found), special)
        np.testing.assert_array_equal(found[special], expected[special])


def test_a_chain_is_not_reordered_across_a_change_of_algebra():
    flags, x = sample((30, 30), bool), sample(30)
    assert_product((tr.open(flags) @ flags @ x).compute(), flags @ flags, x)
    a = sample((30, 30))
    assert_product((tr.matmul(a, a, "f2") @ x).compute(), (a @ a).astype("f2"), x)


def test_repeated_squaring_computes_each_power_once():
    turn = np.roll(np.eye(7), 1, axis=0)
    power = tr.open(turn)
    for _ in range(20):
        power = power @ power
    assert len(stages(power.plan())) == 20
    assert np.array_equal(power.compute(), np.linalg.matrix_power(turn, 2**20))
