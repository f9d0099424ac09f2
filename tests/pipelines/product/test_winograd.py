from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tilerank as tr
from support import assert_product, sample
from tilerank.errors import ArgumentError
from tilerank.pipelines.engine import costs, rates
from tilerank.pipelines.product import cpu_tiling
from tilerank.pipelines.product.winograd import Winograd


@given(
    st.tuples(*[st.integers(1, 45)] * 3),
    st.sampled_from([4, 7, 16, 50]),
    st.tuples(*[st.sampled_from("CF")] * 2),
    st.integers(0, 90),
)
def test_integers_come_out_exactly_at_any_size(sides, depth, orders, balanced):
    (m, k, n), c = sides, np.zeros(sides[::2])
    a, b = map(np.asarray, (sample((m, k), "u1") + 2, sample((k, n), "u1", 1) + 2), "dd", orders)
    a[0, balanced:] = 0
    sums = Winograd(c, depth)
    for start in range(0, k, depth):
        sums.add(a[:, start : start + depth], b[start : start + depth])
    sums.finish()
    assert np.array_equal(c, a @ b)


@pytest.fixture
def eager(monkeypatch):
    """Arithmetic seems so slow that the method pays on small matrices."""
    monkeypatch.setattr(rates, "CORE_FLOPS", 1e6)
    monkeypatch.setattr(costs, "LONGEST_TASK", 1e9)
    monkeypatch.setattr(cpu_tiling, "_WORTH_STRASSEN", 16)
    return {"algorithm": "strassen"}


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64"])
def test_the_error_is_small_beside_the_largest_entries(eager, dtype):
    a, b = sample((1403, 1301), dtype), sample((1502, 1301), dtype, 1).T
    assert "of Strassen" in str(tr.matmul(a, b).plan(**eager))
    assert "Strassen" not in str(tr.matmul(a, b).plan())
    add_even = Winograd._add_even
    with mock.patch.object(Winograd, "_add_even", autospec=True) as step:
        step.side_effect = add_even
        found = tr.matmul(a, b).compute(**eager)
    assert step.called
    error = np.abs(found - a.astype(np.result_type(a, float)) @ b).max()
    assert error <= np.finfo(dtype).eps * len(b) * np.abs(a).max() * np.abs(b).max()


def test_nan_stays_in_its_row_and_integers_stay_exact(eager):
    a = sample((1200, 1200))
    a[5, 7] = np.nan
    found = tr.matmul(a, a[::-1]).compute(**eager)
    assert np.array_equal(np.isnan(found), np.isnan(a @ a[::-1]))
    assert "does not apply" in str(tr.matmul(*[sample((1200, 1200), "i4")] * 2).plan(**eager))
    with pytest.raises(ArgumentError, match="strassen"):
        tr.matmul(a, a).plan(algorithm="fast")


@pytest.mark.parametrize("change", ["zero row", "triangle", "column", "units", "tiny"])
def test_badly_scaled_operands_keep_the_usual_accuracy(eager, change):
    a, b = sample((1100, 1000), "f4"), sample((1000, 1050), "f4", 1)
    if change == "zero row":
        a[100] = 0
    elif change == "triangle":
        a = np.tril(a)
    elif change == "column":
        b[:, 7] *= 1e6
    elif change == "units":
        a[:, 0], b[0] = a[:, 0] * 1e8, b[0] / 1e8
    else:
        a[:550], a[550:] = a[:550] * 1e-24, a[550:] * 1e-30
    assert "of Strassen" in str(tr.matmul(a, b).plan(**eager))
    assert_product(tr.matmul(a, b).compute(**eager), a, b)


def test_verify_accepts_the_worst_scaling_that_the_method_takes():
    a, b, c = sample((300, 4096), "f4"), sample((4096, 200), "f4", 1), np.zeros((300, 200), "f4")
    a[150:], b[:, 100:] = a[150:] * 3.5, b[:, 100:] * 3.5
    (sums := Winograd(c, 4096)).add(a, b)
    assert sums.products
    sums.finish()
    assert tr.verify(c, a, b).product_error < 0.5


def test_a_tile_on_the_diagonal_is_not_planned_for_it():
    a = tr.random((9000, 9000))
    assert "would not pay" in str((a @ a.T).plan(algorithm="strassen", memory="2GiB"))


@pytest.mark.parametrize("shape", [(64, 128, 48), (67, 131, 54)])
@pytest.mark.parametrize("spoilt", [None, 5, 100])
def test_two_levels_resume_from_their_state(shape, spoilt):
    """Small integers keep every sum exact. A large entry makes it go on in the usual way."""
    a, b = sample(shape[:2], "u1") + 2.0, sample(shape[1:], "u1", 1) + 2.0
    a[0, spoilt or 0] *= 1000 if spoilt else 1
    first, second = (Winograd(np.zeros(shape[::2]), 68, 2) for _ in range(2))
    first.add(a[:, :64], b[:64])
    for saved, restored in zip(first.state, second.state, strict=True):
        restored[...] = saved
    second.add(a[:, 64:], b[64:])
    second.finish()
    assert np.array_equal(second.c, a @ b)
