import io
import warnings
from itertools import pairwise
from pathlib import Path
from unittest import mock

import matplotlib.figure
import numpy as np
import pytest
import scipy.ndimage
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import tilerank as tr
from support import DTYPES, names, run, sample, small_tiles, smooth
from tilerank.errors import ArgumentError, MemoryLimitError, OutputExistsError, ShapeError
from tilerank.pipelines.display import reduction
from tilerank.pipelines.engine.options import Options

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
    plain, sides = (
        np.where(np.isfinite(plain), plain, np.nan),
        (cells.grid.row_edges, cells.grid.col_edges),
    )
    assert cells.not_finite == np.isnan(plain).sum()
    assert all(np.ptp(np.diff(edges)) <= 1 and len(edges) <= 8 for edges in sides)
    rows, cols = ([slice(*pair) for pair in pairwise(edges)] for edges in sides)
    with warnings.catch_warnings(action="ignore"):
        wanted = [[(np.nanmax if is_max else np.nanmean)(plain[i, j]) for j in cols] for i in rows]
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


@pytest.mark.parametrize("shape", [(1536, 1536), (2048, 1000), (513, 1030), (9000, 700)])
def test_every_spike_gets_a_pixel(shape):
    values, places = np.zeros(shape, "i1"), [np.linspace(0, n - 1, 41).astype(int) for n in shape]
    values[np.ix_(*places)] = 1
    figure = tr.plot(values, kind="max")
    with Image.open(io.BytesIO(figure._repr_png_())) as picture:
        pixels = np.asarray(picture)[:, : round(figure.axes[0].get_window_extent().x1) + 3, :3]
    assert scipy.ndimage.label((pixels == (253, 231, 36)).all(axis=2))[1] == 41**2


def test_the_largest_values_stay_finite():
    for values in np.full((1100, 1100), np.finfo(float).max), np.full((4, 4), 3e38 + 3e38j, "c8"):
        cells = reduction.reduced(tr.open(values)._expression, False, Options.parse())
        assert np.allclose(cells.values / abs(complex(values[0, 0])), 1)


def test_labels_keep_both_ends_and_a_missing_font_warns_once():
    long = " of goods and services in (millions of USD)"
    Path("t.csv").write_text(f'"",Imports{long},Exports{long},\U0002a6d6\n"r",1,2,3\n', "utf-8")
    with warnings.catch_warnings(record=True, action="always") as caught:
        labels = tr.plot("t.csv", "t.png").axes[0].get_xticklabels()
    first, second, rare = (label.get_text() for label in labels)
    assert (first[:7], second[:7], first[-4:]) == ("Imports", "Exports", "USD)")
    assert (rare, len(caught)) in [("\U0002a6d6", 0), (r"\U0002a6d6", 1)]
    assert tr.status("t.png").state == "complete"


def test_a_rank_map_of_more_blocks_than_pixels_loses_none():
    values = np.zeros((2200, 8))
    values[1400:1404, :4] = np.eye(4)
    figure = tr.plot(factors := tr.compress(values, "f", tol=1e-6, block=4))
    assert len(drawn(figure)) < len(factors.ranks)
    assert drawn(figure, 1).count() == 1
    with pytest.raises(MemoryLimitError):
        tr.plot(factors, memory="8MiB")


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


def scale_of(figure):
    image = figure.axes[0].images[0]
    return *image.get_clim(), image.colorbar.extend


def test_a_few_outliers_do_not_take_the_scale():
    values = np.random.default_rng(0).random((100, 100))
    assert scale_of(tr.plot(values)) == (values.min(), values.max(), "neither")
    values[3, :5] = 1e6
    low, high, clipped = scale_of(figure := tr.plot(values))
    assert (low, clipped) == (values.min(), "max")
    assert 0.95 < high < 1
    assert "clipped" in figure.axes[1].get_ylabel()
    assert scale_of(tr.plot(values, vmin=0.5, vmax=2e6)) == (0.5, 2e6, "min")
    assert scale_of(tr.plot(np.eye(99))) == (0, 1, "neither")


def test_a_logarithmic_scale_keeps_zeros_apart_from_nan():
    counts = np.array([[0, 1], [1000, np.nan]])
    image = (figure := tr.plot(counts, norm="log", cmap="magma")).axes[0].images[0]
    assert scale_of(figure) == (1, 1000, "min")
    colours = image.to_rgba(image.get_array())
    assert np.allclose(colours[0, 0], matplotlib.colormaps["magma"](0.0))
    assert np.allclose(colours[1, 1, :3], 176 / 255)
    assert scale_of(tr.plot(counts, norm=matplotlib.colors.PowerNorm(0.5, 0, 9))) == (0, 9, "max")
    for message, options in {
        "symlog": {"norm": "log"},
        "vmin below": {"vmin": 2, "vmax": 1},
        "above zero": {"vmin": 0, "norm": "log"},
        "unknown": {"cmap": "no such"},
        "is unknown": {"norm": "cubic"},
        "pixels": {"dpi": 1e5},
        "no colour scale": {"kind": "error", "cmap": "magma"},
    }.items():
        with pytest.raises(ArgumentError, match=message):
            tr.plot(-np.eye(3), **options)


def test_a_window_keeps_its_coordinates_and_a_long_axis_some_labels():
    axes = tr.plot(tr.random((5000, 5000))[1000:1100, 4000:2000:-2]).axes[0]
    assert (axes.get_ylim(), axes.get_xlim()) == ((1099.5, 999.5), (4001, 2001))
    Path("t.csv").write_text("name,x\n" + "".join(f"row{n},{n}\n" for n in range(500)))
    axes = tr.plot(tr.open("t.csv")[100:]).axes[0]
    shown = [label.get_text() for label in axes.get_yticklabels()]
    assert 15 < len(shown) <= 40
    assert shown == [f"row{place}" for place in axes.get_yticks()]


def test_every_kind_draws_on_the_users_axes():
    figure, values = matplotlib.figure.Figure(), smooth(60, 50)
    factors = tr.compress(values, "f", tol=1e-3, block=10)
    sources = [values, factors, tr.linalg.pca(values, 2), tr.linalg.svd(values, 2), NETWORK]
    for axes, source in zip(figure.subplots(1, 5), sources, strict=True):
        assert tr.plot(source, ax=axes, title="$mine") is figure
        assert axes.has_data()
        assert axes.get_title() == "$mine"
    figure.savefig("all.png")
    assert tuple(tr.plot(factors, figsize=(3, 2), vmax=3).get_size_inches()) == (3, 2)


def test_show_hands_the_figure_to_pyplot():
    from matplotlib import pyplot

    before, figure = pyplot.get_fignums(), tr.plot(np.eye(2))
    assert pyplot.get_fignums() == before
    with mock.patch.object(pyplot, "show") as show:
        figure.show()
        figure.show()
    assert (show.call_count, pyplot.gcf()) == (2, figure)
    pyplot.close(figure)
    assert pyplot.get_fignums() == before


def test_steps_keep_a_windows_coordinates_and_scales_follow_the_values():
    a = tr.open(sample((50, 50)) ** 5 * 1e-9)
    assert tr.plot(abs(a[20:30, 10:20]) + a[0, :10]).axes[0].get_ylim() == (29.5, 19.5)
    assert tr.plot(a[20:30] - a[:10]).axes[0].get_ylim() == (9.5, -0.5)
    for norm in ("symlog", "asinh"):
        image = tr.plot(a, norm=norm, figsize=np.array([5, 4])).axes[0].images[0]
        assert np.std(image.norm(image.get_array())) > 0.1
