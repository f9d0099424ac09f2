import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import tilerank as tr
from support import DTYPES, names, run, sample, small_tiles, smooth
from tilerank.errors import ArgumentError, OutputExistsError, ShapeError
from tilerank.pipelines.display import reduction
from tilerank.pipelines.options import Options

pytestmark = pytest.mark.usefixtures("here")
NETWORK = Path(__file__).parents[2] / "storage/version-1-network.bllr"


def drawn(figure, layer=0):
    return figure.axes[0].images[layer].get_array()


@given(
    st.tuples(st.integers(1, 90), st.integers(1, 90)),
    st.sampled_from(DTYPES),
    st.sampled_from("CF"),
    st.booleans(),
    st.sampled_from([7, 1000]),
)
def test_cells_are_means_or_largest_magnitudes_whatever_the_tiles(
    shape, dtype, order, is_max, piece
):
    values = np.asarray(sample(shape, dtype), order=order)
    if values.dtype.kind in "fc":
        values[:20, :9], values[-1, -1] = np.nan, np.inf
    with small_tiles(), mock.patch.multiple(reduction, _SIDE=7, _PIECE=piece):
        cells = reduction.reduced(tr.open(values)._expression, is_max, Options.parse())
    plain = np.abs(values.astype(complex)) if is_max or "complex" in dtype else values.astype(float)
    plain, (height, width) = np.where(np.isfinite(plain), plain, np.nan), cells.cell
    assert cells.not_finite == np.isnan(plain).sum()
    plain = np.pad(plain, [(0, -shape[0] % height), (0, -shape[1] % width)], constant_values=np.nan)
    with warnings.catch_warnings(action="ignore"):
        blocks = plain.reshape(len(plain) // height, height, -1, width)
        wanted = (np.nanmax if is_max else np.nanmean)(blocks, axis=(1, 3))
    np.testing.assert_allclose(cells.values, wanted, rtol=1e-6, atol=1e-12)


def test_a_heat_map_of_a_lazy_product_and_of_a_table():
    a = sample((1024, 3))
    means = (a @ a.T).reshape(512, 2, 512, 2).mean(axis=(1, 3))
    assert np.allclose(drawn(tr.plot(tr.matmul(a, a.T))), means)
    Path("$\\a{$.csv").write_text('"","$\\b{$","c"\n"r",1,1\n')
    figure = tr.plot("$\\a{$.csv", "table.svg")
    assert [text.get_text() for text in figure.axes[0].get_xticklabels()] == ["$\\b{$", "c"]
    for values in (np.full(3, np.nan), np.ones(1), np.array([1e308, -1e308])):
        assert tr.plot(values)._repr_png_().startswith(b"\x89PNG")


def test_ranks_with_dense_and_zero_blocks_marked():
    factors = tr.compress(smooth(600, 500), "f", tol=1e-6, block=32).T
    figure, ranks = tr.plot(factors, "ranks.pdf"), factors.ranks
    low, dense = drawn(figure), ~drawn(figure, 1).mask
    assert dense.any()
    assert np.array_equal(low.mask, dense | (ranks == 0))
    assert np.array_equal(low.compressed(), ranks[~low.mask])
    assert Path("ranks.pdf").read_bytes().startswith(b"%PDF")


def test_error_against_size_is_near_what_compress_reaches():
    matrix = tr.kernel_matrix(np.random.default_rng(0).random((1500, 2)), length_scale=0.2)
    lines = {
        line.get_label(): line.get_xydata() for line in tr.plot(matrix, kind="error").axes[0].lines
    }
    report = tr.compress(matrix, "f", tol=1e-4, block=128).report
    sizes, errors = lines["128 × 128"].T
    assert len(lines) >= 3
    assert 0.7 < sizes[np.abs(np.log(errors / report.error)).argmin()] / report.bytes_after < 1.4
    assert tr.plot(tr.estimate_compression(np.zeros((300, 300))))._repr_png_()


def test_the_command_and_a_models_layers():
    run("plot", NETWORK, "-o", "layers.png")
    with Image.open("layers.png") as picture:
        assert np.ptp(np.asarray(picture.convert("RGB")), axis=2).any()
    before, after = (line.get_xdata() for line in tr.plot(NETWORK).axes[0].lines)
    assert sum(after) < sum(before)
    for error, message, arguments in [
        (OutputExistsError, "overwrite", (NETWORK, "layers.png")),
        (ArgumentError, "Use layers", (NETWORK, None, "ranks")),
        (ArgumentError, ".png, .svg", (np.eye(2), "a.jpg")),
        (ArgumentError, "unknown", (np.eye(2), None, "pie")),
        (ShapeError, "nothing to draw", (np.eye(0),)),
    ]:
        with pytest.raises(error, match=message):
            tr.plot(*arguments)
    assert names() == ["layers.png"]
