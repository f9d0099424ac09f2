import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tilerank as tr
from support import sample
from tilerank.errors import ArgumentError
from tilerank.pipelines.product import cpu_tiling
from tilerank.pipelines.product.winograd import Winograd


@given(
    st.tuples(*[st.integers(1, 45)] * 3),
    st.sampled_from([4, 7, 16, 50]),
    st.tuples(*[st.sampled_from("CF")] * 2),
)
def test_integers_come_out_exactly_at_any_size(sides, depth, orders):
    (m, k, n), c = sides, np.zeros(sides[::2])
    a, b = map(np.asarray, (sample((m, k), "i1"), sample((k, n), "i1", 1)), "dd", orders)
    sums = Winograd(c, depth)
    for start in range(0, k, depth):
        sums.add(a[:, start : start + depth], b[start : start + depth])
    sums.finish()
    assert np.array_equal(c, a @ b)


@pytest.fixture
def eager(monkeypatch):
    """Arithmetic seems so slow that the method pays on small matrices."""
    monkeypatch.setattr(cpu_tiling, "_CORE_FLOPS", 1e6)
    monkeypatch.setattr(cpu_tiling, "_WORTH_STRASSEN", 16)
    return {"algorithm": "strassen"}


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64"])
def test_the_error_is_small_beside_the_largest_entries(eager, dtype):
    a, b = sample((1403, 1301), dtype), sample((1502, 1301), dtype, 1).T
    assert "of Strassen" in str(tr.matmul(a, b).plan(**eager))
    assert "Strassen" not in str(tr.matmul(a, b).plan())
    error = np.abs(tr.matmul(a, b).compute(**eager) - a.astype(np.result_type(a, float)) @ b).max()
    assert error <= np.finfo(dtype).eps * len(b) * np.abs(a).max() * np.abs(b).max()


def test_nan_stays_in_its_row_and_integers_stay_exact(eager):
    a = sample((1200, 1200))
    a[5, 7] = np.nan
    found = tr.matmul(a, a[::-1]).compute(**eager)
    assert np.array_equal(np.isnan(found), np.isnan(a @ a[::-1]))
    assert "does not apply" in str(tr.matmul(*[sample((1200, 1200), "i4")] * 2).plan(**eager))
    with pytest.raises(ArgumentError, match="strassen"):
        tr.matmul(a, a).plan(algorithm="fast")
