import warnings
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tilerank as tr
from support import DTYPES, sample, small_strips
from tilerank.errors import ArgumentError, DoesNotFitError, ShapeError

NAMES = ["sum", "mean", "var", "std", "min", "max", "argmin", "argmax", "any", "all"]


def assert_close(found, wanted):
    rtol = 30 * np.finfo(wanted.dtype).eps if wanted.dtype.kind in "fc" else 0
    np.testing.assert_allclose(found, wanted, rtol, 4 * rtol, strict=True)


@given(
    st.sampled_from(DTYPES),
    st.sampled_from([(23, 17), (1, 70), (70, 1), (70,), (3, 40)]),
    st.sampled_from([None, 0, -1]),
    st.booleans(),
    st.sampled_from([None, np.nan, np.inf]),
    st.booleans(),
    st.sampled_from("CF"),
)
def test_reductions_are_numpys(dtype, shape, axis, keepdims, odd, skipna, order):
    values = np.array(sample(shape, dtype), order=order)
    if odd is not None and values.dtype.kind == "f":
        values[np.random.default_rng(0).random(shape) < 0.2] = odd
    lazy, wanted = [], []
    for name in NAMES:
        how = {"axis": axis, "keepdims": keepdims} | ({"ddof": 1} if name in ("var", "std") else {})
        given, function = values, getattr(np, "nan" * skipna + name, getattr(np, name))
        if skipna and name in ("any", "all"):
            given = np.where(np.isnan(values), name == "all", values)
        try:
            with warnings.catch_warnings(action="ignore"):
                wanted.append(np.asarray(function(given, **how)))
        except ValueError:
            with pytest.raises(ArgumentError, match="all NaN"):
                getattr(tr.open(values), name)(skipna=True, **how).compute()
        else:
            lazy.append(getattr(tr.open(values), name)(skipna=skipna, **how))
    with small_strips():
        for found, right in zip(tr.compute(*lazy), wanted, strict=True):
            assert_close(found, right)


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_a_variance_survives_a_large_offset(axis):
    small = sample((300, 200), "int8") / 4
    with small_strips(900, 300):
        found = tr.open(small + 2.0**45).var(axis=axis).compute()
    np.testing.assert_allclose(found, small.var(axis=axis), rtol=1e-12)
    for offset in (2.0**9, 2.0**20):
        with small_strips(900, 300):
            found = tr.open((small + offset).astype("f4")).var(axis=axis).compute()
        np.testing.assert_allclose(found, small.var(axis=axis), rtol=1e-7)
    assert not tr.open(np.full((300, 200), 0.1, "float32")).std(axis=axis).compute().any()


def test_sums_accumulate_wide_and_never_wrap():
    tenths = np.broadcast_to(np.float32(0.1), (3_000_000, 2))
    assert (
        tr.open(tenths).sum(axis=0).compute() == np.float32(3e6 * Fraction(float(tenths[0, 0])))
    ).all()
    assert tr.open(np.full(10**5, 9, "float16")).mean().compute() == 9
    assert int(tr.open(np.ones((300, 300), bool)).sum()) == 90_000
    assert int(tr.open([2**62, 2**62, 2**62, -(2**63), 1]).sum()) == 2**62 + 1
    for lazy in (tr.open([2**62, 2**62]).sum(), tr.open(np.int8([100, 100])).sum(dtype="int8")):
        with pytest.raises(DoesNotFitError):
            lazy.compute()


def test_reductions_of_one_matrix_share_a_pass(here, monkeypatch):
    a = tr.convert(values := sample((600, 500)), "a.zarr", chunks=(100, 100))
    source, reads = type(a._expression.base), []
    fill = source.fill
    monkeypatch.setattr(source, "fill", lambda s, *rest: reads.append(s.name) or fill(s, *rest))
    found = tr.compute(a.sum(), abs(a).max(axis=1), a.T.std(axis=1), tr.linalg.norm(a))
    wanted = values.sum(), abs(values).max(axis=1), values.std(axis=0), np.linalg.norm(values)
    for ours, theirs in zip(found, wanted, strict=True):
        np.testing.assert_allclose(ours, theirs)
    np.testing.assert_allclose(a.mean(axis=0)[110:120], values.mean(axis=0)[110:120])
    assert sum(name.endswith("a.zarr") for name in reads) == 30 + 6
    reads.clear()
    tr.compute(a + 1, a > 0, a * a)
    assert 30 <= len(reads) < 60


@pytest.mark.parametrize("dtype", ["int8", "float32", "complex128"])
def test_norms_are_numpys(dtype):
    values = sample((23, 17), dtype)
    cases = [(None, o) for o in (None, "fro", 1, -1, np.inf, -np.inf)] + [((1, 0), 1)]
    cases += [(axis, o) for axis in (0, 1) for o in (None, 0, 1, 2, 3, np.inf, -np.inf)]
    found = tr.compute(*(tr.linalg.norm(values, order, axis) for axis, order in cases))
    for ours, (axis, order) in zip(found, cases, strict=True):
        assert_close(ours, np.linalg.norm(values, order, axis))
    with pytest.raises(ArgumentError, match="'fro'"):
        tr.linalg.norm(values, "nuc")


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_a_norm_is_right_at_any_magnitude(scale):
    assert float(tr.linalg.norm([[3 * scale, 0], [0, 4 * scale]])) / scale == pytest.approx(5)


def test_empty_matrices_and_wrong_axes():
    empty = tr.open(np.empty((0, 3), "float32"))
    found = tr.compute(empty.sum(axis=0), empty.mean(), empty.var(), empty.all(), empty.max(axis=1))
    for ours, theirs in zip(found, [[0] * 3, np.nan, np.nan, True, []], strict=True):
        np.testing.assert_array_equal(ours, theirs)
    with pytest.raises(ShapeError, match="no extreme"):
        empty.min()
    for axis in (2, -3, (0, 0), "rows"):
        with pytest.raises(ValueError, match="axis"):
            empty.sum(axis=axis)
