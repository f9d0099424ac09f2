"""The three goals, against exact SVD and the factors as the specification rebuilds them."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilerank as tr
from support import (
    DTYPES,
    FLOATS,
    bytes_on_disk,
    covariance,
    names,
    rebuild,
    relative_error,
    sample,
    smooth,
    with_spectrum,
)
from tilerank.errors import UnreachableError

pytestmark = pytest.mark.usefixtures("here")

SPECTRA = {
    "geometric": lambda k: 0.5**k,
    "slow": lambda k: 0.93**k,
    "algebraic": lambda k: 1 / (1 + k),
    "flat": lambda k: 1 + 0 * k,
    "exact": lambda k: 1.0 * (k < 7),
    "noisy": lambda k: np.where(k < 5, 1, 1e-3),
    "plateau": lambda k: np.where(k < 9, 1, 0.7),
}
EXPONENTS = {2: [-20, 0, 12], 4: [-140, -60, 0, 120], 8: [-1060, -700, 0, 600, 1015]}


@st.composite
def matrices(draw):
    shape = draw(st.tuples(*[st.sampled_from([1, 3, 40, 97, 150, 200])] * 2))
    dtype, seed = np.dtype(draw(st.sampled_from(FLOATS))), draw(st.integers(0, 99))
    values = SPECTRA[draw(st.sampled_from(sorted(SPECTRA)))](np.arange(min(shape)))
    w = with_spectrum(shape, values, np.result_type(dtype, "f8"), seed)
    if draw(st.booleans()):  # Blocks of very different norms.
        w *= np.logspace(0, -draw(st.integers(1, 12)), shape[0])[:, None]
    if shape[0] == shape[1] and draw(st.booleans()):
        w = w + w.T
    exponent = draw(st.sampled_from(EXPONENTS[np.finfo(dtype).bits // 8]))
    return np.ldexp(w.view(float), exponent).view(w.dtype).astype(dtype)


blocks = st.sampled_from([None, 17, 50, (30, 110), 128, 200])


def spectra(w, factors):
    """Exact singular values, with the sides of each block."""
    for i, j in np.ndindex(factors.ranks.shape):
        block = w[np.ix_(*factors.block_indices(i, j))]
        yield np.linalg.svd(block, compute_uv=False), block.shape


def ideal(w, factors):
    """Numbers and squared errors of the best factors, over a range of prices for a number."""
    numbers = error = 0
    for s, (m, n) in spectra(w, factors):
        sizes = np.append(np.arange(len(s) + 1) * (m + n + 1), m * n)
        errors = np.append(np.square(s)[::-1].cumsum()[::-1], [0, 0])
        best = np.argmin(errors + np.logspace(-30, 2, 4000)[:, None] * sizes, axis=1)
        numbers, error = numbers + sizes[best], error + errors[best]
    return numbers, error


@given(matrices(), st.floats(-16, -0.1), blocks)
def test_the_tolerance_always_holds_and_the_reported_error_is_the_true_one(w, digits, block):
    with tempfile.TemporaryDirectory() as folder:
        factors = tr.compress(w, Path(folder, "f"), tol=10**digits, block=block)
        error = relative_error(rebuild(Path(folder, "f")), w)
    assert error <= 10**digits
    assert factors.nbytes <= w.nbytes
    if np.abs(w).max() > 1e-290:  # Below that, doubles cannot show W′ as it is stored.
        assert factors.error == pytest.approx(error, rel=1e-3, abs=2e-15)


@given(matrices(), st.integers(1, 20), blocks)
def test_a_fixed_rank_is_within_5_percent_of_the_best(w, rank, block):
    rank = min(rank, *w.shape, 17)
    with tempfile.TemporaryDirectory() as folder:
        factors = tr.compress(w, Path(folder, "f"), rank=rank, block=block)
        error = relative_error(rebuild(Path(folder, "f")), w)
    wide = w.astype(complex).view(float)
    wide = np.ldexp(wide, -np.frexp(np.abs(wide).max())[1]).view(complex)
    found = list(spectra(wide, factors))
    best = np.sqrt(sum(np.square(s[rank:]).sum() for s, _ in found)) / (np.linalg.norm(wide) or 1)
    assert factors.ranks.ravel().tolist() == [min(rank, *shape) for _, shape in found]
    rounding = 30 * np.finfo(np.result_type(w, "f4")).eps + 20 * 5e-324 / (np.abs(w).max() or 1)
    assert error <= 1.05 * best + rounding


@given(matrices(), st.floats(1, 30), blocks)
def test_a_ratio_is_kept_on_disk_or_refused(w, ratio, block):
    with tempfile.TemporaryDirectory() as folder:
        try:
            factors = tr.compress(w, Path(folder, "f"), ratio=ratio, block=block)
        except UnreachableError:
            assert w.nbytes / ratio < 5000 + 16 * sum(w.shape)
            assert not names(folder)
            return
        assert factors.report.bytes_after == bytes_on_disk(folder) <= w.nbytes / ratio
        if np.abs(w).max() > 1e-290:
            error = relative_error(rebuild(Path(folder, "f")), w)
            assert factors.error == pytest.approx(error, rel=1e-3, abs=2e-15)


def cases():
    points, w = covariance(768)
    graded = with_spectrum((600, 500), 0.9 ** np.arange(500)) * np.logspace(0, -5, 500)
    noisy = with_spectrum((600, 600), np.ones(12)) + 1e-6 * sample((600, 600))
    yield pytest.param(w, {"points": points, "symmetry": False}, id="covariance")
    yield pytest.param(smooth(700, 500), {}, id="banded")
    yield pytest.param(graded, {}, id="graded")
    yield pytest.param(noisy, {}, id="noisy")
    yield pytest.param(with_spectrum((512, 512), 1 / np.arange(1, 513) ** 2), {}, id="algebraic")


@pytest.mark.parametrize("tol", [1e-2, 3e-4, 1e-7])
@pytest.mark.parametrize(("w", "options"), list(cases()))
def test_ranks_take_nearly_the_bytes_of_exact_svd_with_ideal_allocation(w, options, tol):
    factors = tr.compress(w, "f", tol=tol, block=128, dtype="float64", **options)
    numbers, errors = ideal(w, factors)
    assert factors.nbytes <= 1.05 * 8 * numbers[errors <= (tol * np.linalg.norm(w)) ** 2].min()


@pytest.mark.parametrize("ratio", [2, 5, 20])
@pytest.mark.parametrize(("w", "options"), list(cases()))
def test_a_ratio_gives_nearly_the_least_error(w, options, ratio):
    factors = tr.compress(w, "f", ratio=ratio, block=128, dtype="float64", **options)
    numbers, errors = ideal(w, factors)
    least = np.sqrt(errors[8 * numbers <= w.nbytes / ratio - 10_000].min()) / np.linalg.norm(w)
    assert factors.error <= 1.1 * least + 1e-14
    narrow = tr.compress(w, "g", ratio=ratio, block=128, **options)
    assert narrow.error <= factors.error + 1e-14


@pytest.mark.parametrize("dtype", DTYPES)
def test_incompressible_input_grows_by_its_metadata_alone_and_says_so(dtype):
    w = sample((300, 200), dtype)
    if w.dtype.kind in "iu":
        w = np.frombuffer(np.random.default_rng(0).bytes(w.nbytes), dtype).reshape(w.shape)
    factors = tr.compress(w, "f", tol=1e-12)
    assert np.array_equal(rebuild("f"), w.astype(np.result_type(dtype, "f8")))
    assert factors.nbytes == w.nbytes
    assert bytes_on_disk("f") <= w.nbytes + 2500
    assert "did not compress" in repr(factors.report)


@pytest.mark.parametrize(("tol", "width"), [(1e-3, 2), (3e-4, 2), (1e-4, 4), (1e-7, 4), (1e-9, 8)])
def test_dense_blocks_take_the_narrowest_type_that_the_tolerance_allows(tol, width):
    report = tr.compress(sample((256, 256)), "f", tol=tol, blocks=1).report
    assert report.ratio_from_types == 8 / width
    assert report.ratio_from_rank == 1
    assert "did not compress" in repr(report)


@pytest.mark.parametrize(("tol", "width"), [(1e-2, 2), (1e-6, 4), (1e-10, 8)])
def test_so_do_factors(tol, width):
    factors = tr.compress(with_spectrum((400, 300), np.ones(6)), "f", tol=tol, blocks=1)
    assert factors.nbytes == 6 * (8 + 700 * width)


def test_small_terms_take_narrower_types_than_large_ones():
    factors = tr.compress(with_spectrum((400, 300), [1, 1e-4, 1e-9]), "f", tol=1e-11, blocks=1)
    assert factors.nbytes == 3 * 8 + 700 * (8 + 4 + 2)


def test_a_fixed_dtype_is_used_throughout_or_the_tolerance_is_refused():
    w = smooth(300, 300)
    assert tr.compress(w, "f", tol=1e-2, dtype="float64").report.ratio_from_types == 1
    with pytest.raises(UnreachableError, match="float16, whose rounding alone"):
        tr.compress(w, "g", tol=1e-5, dtype="float16")
    assert names() == ["f"]


def test_each_block_is_zero_low_rank_or_dense():
    w = np.zeros((200, 200))
    w[:100, :100], w[100:, 100:] = sample((100, 100)), with_spectrum((100, 100), np.ones(45))
    assert tr.compress(w, "f", tol=1e-12, block=100).ranks.tolist() == [[100, 0], [0, 45]]


def test_a_zero_matrix():
    for name, goal in {"tol": 1e-6, "rank": 2, "ratio": 10}.items():
        factors = tr.compress(np.zeros((300, 200)), name, **{name: goal})
        assert factors.error == 0
        assert not factors.compute().any()
        assert not factors.apply(np.ones(200)).any()


@pytest.mark.parametrize("rest", [0, 1e-30])
def test_a_sample_that_misjudges_the_norm_costs_a_pass_and_nothing_else(rest):
    w = rest * with_spectrum((1536, 1536), 0.5 ** np.arange(30))
    w[700:760, 1200:1260] = with_spectrum((60, 60), 0.5 ** np.arange(30))
    factors = tr.compress(w, "f", tol=1e-4, block=64)
    assert relative_error(rebuild("f"), w) <= 1e-4
    assert factors.nbytes < 20_000


def test_the_shares_of_the_report_multiply_to_the_ratio_of_the_factors():
    points, w = covariance(1000)
    factors = tr.compress(w, "f", tol=1e-5, points=points)
    report = factors.report
    shares = report.ratio_from_rank, report.ratio_from_types, report.ratio_from_symmetry
    assert min(shares) > 1.8
    assert np.prod(shares) == pytest.approx(w.nbytes / factors.nbytes)
    assert (report.bytes_before, report.bytes_after) == (w.nbytes, bytes_on_disk("f"))
    assert np.array_equal(report.ranks, tr.open("f").ranks)


@settings(max_examples=20)
@given(st.sampled_from(sorted(SPECTRA)), st.floats(-13, -1), st.sampled_from([None, 64, 128]))
def test_a_ratio_is_as_good_as_a_tolerance_that_gave_that_size(spectrum, digits, block):
    w = with_spectrum((384, 384), SPECTRA[spectrum](np.arange(384)))
    with tempfile.TemporaryDirectory() as folder:
        first = tr.compress(w, Path(folder, "f"), tol=10**digits, block=block)
        if (ratio := 0.97 * first.report.ratio) >= 1:
            second = tr.compress(w, Path(folder, "g"), ratio=ratio, block=block)
            assert second.error <= 1.5 * first.error + 1e-14


def test_a_high_ratio_finds_the_large_blocks_that_it_needs():
    assert tr.compress(sample((1000, 3)) @ sample((3, 1000), seed=1), "f", ratio=500).error < 1e-3
