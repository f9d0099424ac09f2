"""Integer products against Python's unbounded integers."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import tilerank as tr
from support import INTEGERS, assert_product, sample, small_tiles
from tilerank.errors import DoesNotFitError
from tilerank.pipelines.product import integers, tiling


def check(a, b, dtype):
    exact, limits = a.astype(object) @ b.astype(object), np.iinfo(dtype)
    if limits.min <= exact.min() and exact.max() <= limits.max:
        assert_product(tr.matmul(a, b, dtype).compute(), a, b, dtype=dtype)
    else:
        with pytest.raises(DoesNotFitError, match="wider dtype"):
            tr.matmul(a, b, dtype).compute()


@st.composite
def operand(draw, shape):
    limits, bits = np.iinfo(draw(st.sampled_from(INTEGERS))), draw(st.integers(1, 64))
    values = st.integers(max(limits.min, -(2**bits)), min(limits.max, 2**bits))
    return draw(arrays(limits.dtype, shape, elements=values))


@given(st.data(), st.tuples(*[st.integers(1, 5)] * 3), st.sampled_from([*INTEGERS, "i8", "u8"]))
def test_exact_or_an_error(data, sides, dtype):
    check(data.draw(operand(sides[:2])), data.draw(operand(sides[1:])), dtype)


@pytest.mark.parametrize(("high", "low"), [(31, 22), (45, 8), (27, 27), (2, 52)])
def test_results_past_float64(high, low):
    rng = np.random.default_rng(0)
    a, b = rng.integers(-(2**high), 2**high, (40, 300)), rng.integers(-(2**low), 2**low, (300, 35))
    with small_tiles():
        assert_product(tr.matmul(a, b).compute(), a, b)


def test_huge_terms_that_cancel():
    big = 2**63 - 1
    a, b = np.array([[big, big, 5]]), np.array([[big], [-big], [7]])
    assert tr.matmul(a, b).compute().tolist() == [[35]]


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("dtype", ["i8", "u8", "i4", "u1", "i1"])
@pytest.mark.parametrize("step", [-1, 0, 1])
@pytest.mark.parametrize("end", ["min", "max"])
def test_the_very_ends_of_a_dtype(dtype, end, step, split):
    total = getattr(np.iinfo(dtype), end) + step
    a = np.array([[total // 3, total // 3, total - 2 * (total // 3)]], "i8")
    with mock.patch.object(tiling, "_part_lengths", return_value=[1 if split else 3]):
        check(a, np.ones((3, 1), "i8"), dtype)


def test_small_values_take_one_blas_pass():
    a = sample((50, 50), "i8") * 1000
    with mock.patch.object(integers, "multiply_in_limbs", side_effect=AssertionError):
        assert_product(tr.matmul(a, a).compute(), a, a)


def test_eight_bit_sums_past_float32():
    a = np.full((2, 3001), 255, "u1")
    assert_product(tr.matmul(a, a.T, "i8").compute(), a, a.T, dtype="i8")
