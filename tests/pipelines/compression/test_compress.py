"""Inputs, blocks, symmetry, refusals and resuming."""

import errno
import re
from pathlib import Path
from unittest import mock

import dask
import dask.array as da
import numpy as np
import pytest
import zarr

import tilerank as tr
from support import (
    contents,
    covariance,
    interrupted_after,
    names,
    rebuild,
    relative_error,
    sample,
    smooth,
    stages,
    with_spectrum,
)
from tilerank import errors
from tilerank.storage.commit.journal import Journal
from tilerank.storage.commit.parts import PartJournal

pytestmark = pytest.mark.usefixtures("here")

W = smooth(300, 260)
POINTS, COVARIANCE = covariance(700)


def stored(name, **options):
    return zarr.create_array(name, data=W, **options)


def text():
    np.savetxt("w.txt", W)
    return "w.txt"


@pytest.mark.parametrize(
    "source",
    [
        lambda: np.asfortranarray(W),
        lambda: tr.open(W[::-1].T.copy()).T[::-1],
        lambda: stored("w", chunks=(7, 260)),
        lambda: stored("w", chunks=(50, 50), zarr_format=2, order="F"),
        lambda: da.from_array(W, chunks=70),
        lambda: tr.open(W) @ np.eye(260),
        text,
    ],
)
def test_every_kind_of_input_gives_the_same_store(source):
    tr.compress(W, "plain", tol=1e-7)
    tr.compress(source(), "other", tol=1e-7)
    assert list(contents("other").values()) == list(contents("plain").values())
    assert not list(Path().glob("*partial"))


def test_the_store_does_not_depend_on_scheduling():
    w = smooth(1500, 1400)
    tr.compress(w, "f", tol=1e-6, block=100)
    first = contents("f")
    with dask.config.set(num_workers=1):
        tight = tr.compress(w, "f", tol=1e-6, block=100, memory="28MiB", overwrite=True)
    assert contents("f") == first
    with dask.config.set(num_workers=7):
        many = tr.compress(w, "f", tol=1e-6, block=100, overwrite=True)
    assert contents("f") == first
    assert len({stages(f.report.plan)[-2]["tile"] for f in (tight, many)}) == 2


def test_a_product_larger_than_its_operands_is_never_stored():
    x = sample((1500, 9))
    for points in (None, x):
        factors = tr.compress(tr.open(x) @ x.T, "f", tol=1e-9, points=points, overwrite=True)
        assert relative_error(rebuild("f"), x @ x.T) <= 1e-9
        assert factors.symmetric
        assert factors.ranks.max() == 9
        assert "multiply" not in [stage["name"] for stage in stages(factors.report.plan)]


def test_factors_can_be_compressed_again():
    fine = tr.compress(COVARIANCE, "fine", tol=1e-8, points=POINTS)
    coarse = tr.compress(fine.T, "coarse", tol=1e-2)
    assert relative_error(rebuild("coarse"), rebuild("fine")) <= 1e-2
    assert coarse.nbytes < fine.nbytes / 4
    cross = tr.compress(tr.kernel_matrix(POINTS)[:300, 200:], "cross", tol=1e-8)
    for window, wanted in ((cross.T, rebuild("cross").T), (cross[5:], rebuild("cross")[5:])):
        tr.compress(window, "again", tol=1e-3, overwrite=True)
        assert relative_error(rebuild("again"), wanted) <= 1e-3


@pytest.mark.parametrize("blocks", [1, 7, 64, (3, 260)])
def test_a_grid_has_exactly_the_blocks_asked_for(blocks):
    factors = tr.compress(W, "f", tol=1e-5, blocks=blocks)
    assert factors.ranks.shape == tuple(np.broadcast_to(blocks, 2))
    assert relative_error(rebuild("f"), W) <= 1e-5


def test_the_block_size_follows_the_matrix():
    low_rank = tr.random((3000, 150), "f8", 1) @ tr.random((150, 3000), "f8", 2)
    assert min(tr.compress(low_rank, "f", tol=1e-10).block_shape) >= 1024
    assert tr.compress(with_spectrum((20_000, 60), [1] * 5), "t", tol=1e-6).block_shape[0] >= 512
    diagonal = np.diag(np.arange(1.0, 2001))
    assert tr.compress(diagonal, "g", tol=1e-10).block_shape == (64, 64)
    assert min(tr.compress(with_spectrum((2000, 2000), [1] * 8), "h", rank=8).block_shape) >= 1024


@pytest.mark.parametrize("goal", [{"tol": 1e-5}, {"ratio": 30}, {"rank": 12}])
def test_the_estimate_is_near_what_compression_gives(goal):
    kernel = tr.kernel_matrix(np.random.default_rng(0).random((3000, 2)), length_scale=0.1)
    estimate = tr.estimate_compression(kernel, **goal)
    assert not names()
    assert len({row.block_shape for row in estimate.predictions}) >= 3
    (chosen,) = [row for row in estimate.predictions if row.chosen]
    report = tr.compress(kernel, "f", **goal).report
    assert chosen.block_shape == report.block_shape
    assert chosen.bytes_after == pytest.approx(report.bytes_after, rel=0.3)
    assert abs(np.log10(chosen.error / report.error)) < 1


@pytest.mark.parametrize("source", [COVARIANCE, np.asfortranarray(COVARIANCE + np.arange(700))])
def test_points_order_a_stored_matrix_and_results_keep_the_users_order(source):
    plain = tr.compress(source, "plain", tol=1e-6)
    ordered = tr.compress(tr.convert(source, "w.npy"), "f", tol=1e-6, points=POINTS)
    assert ordered.nbytes < 0.6 * plain.nbytes
    assert relative_error(ordered.compute(), source) <= 1e-6
    assert relative_error(rebuild("f"), source) <= 1e-6


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize("goal", [{"tol": 1e-3}, {"rank": 5}, {"ratio": 20}])
def test_a_symmetric_matrix_stores_one_triangle_and_stays_symmetric(dtype, goal):
    w = with_spectrum((500, 500), 0.6 ** np.arange(40), dtype)
    w = w + w.T
    half = tr.compress(w, "f", block=128, **goal)
    whole = tr.compress(w, "g", block=128, symmetry=False, **goal)
    assert (half.symmetric, whole.symmetric) == (True, False)
    assert half.error < whole.error / 2 if "ratio" in goal else half.nbytes < 0.7 * whole.nbytes
    assert np.array_equal(half.compute(), half.compute().T)
    assert relative_error(half.apply(np.eye(500)), rebuild("f")) < 1e-14


@pytest.mark.parametrize("place", [(1400, 900), (3, 2)])
def test_one_unequal_pair_is_found(place):
    w = np.add.outer(*[np.arange(1500.0)] * 2)
    w[place] += 1
    factors = tr.compress(w, "f", tol=1e-12, block=64)
    assert not factors.symmetric
    assert relative_error(rebuild("f"), w) <= 1e-12


@pytest.mark.parametrize("value", [np.nan, -np.inf])
@pytest.mark.parametrize("options", [{}, {"points": POINTS}])
def test_nan_and_infinity_are_refused_by_place(value, options):
    w = COVARIANCE.copy()
    w[612, 37] = value
    with pytest.raises(errors.NotFiniteError, match=f"{value} at row 612, column 37"):
        tr.compress(w, "f", tol=1e-3, **options)
    assert not names()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Give a goal"),
        ({"tol": 0.1, "ratio": 2}, "only one"),
        *[({"tol": tol}, "relative error") for tol in (0, -1, 1, np.nan, "1e-3", 1e-40)],
        *[({"rank": rank}, "whole number") for rank in (0, 2.5, True)],
        *[({"ratio": ratio}, "compression ratio") for ratio in (0.5, np.inf, np.nan)],
        ({"rank": 261}, "rank 260 at most"),
        ({"rank": 33, "block": 32}, "rank 32 at most"),
        ({"ratio": 1000}, "metadata alone"),
        ({"ratio": 230, "blocks": 1}, "too little for rank 1"),
        ({"tol": 0.1, "block": 0}, "whole number"),
        ({"tol": 0.1, "block": 8, "blocks": 8}, "not both"),
        ({"tol": 0.1, "blocks": 261}, "cannot be cut"),
        ({"tol": 0.1, "dtype": "int8"}, "float16, float32 or float64"),
        ({"tol": 0.1, "points": np.ones((300, 2))}, "square matrix"),
        ({"tol": 0.1, "memory": "1MiB"}, "smallest limit"),
        ({"tol": 0.1, "seed": -1}, "seed"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(errors.RefusedError, match=message):
        tr.compress(W, "f", **options)
    assert not names()


def test_refused_matrices_and_destinations():
    for source in (np.ones(5), np.ones((0, 5))):
        with pytest.raises(errors.ShapeError):
            tr.compress(source, "f", tol=0.1)
    with pytest.raises(errors.ArgumentError, match="the limit is 10,000,000"):
        tr.compress(tr.random((10**6, 10**6)), "f", tol=0.1, block=4)
    factors = tr.compress(W, "f", tol=0.1)
    before = contents("f")
    for dest, overwrite in (("f", True), ("f/inside", False), ("g.npy", False)):
        with pytest.raises(errors.ArgumentError):
            tr.compress(factors, dest, tol=0.1, overwrite=overwrite)
    with pytest.raises(FileExistsError):
        tr.compress(W, "f", tol=0.01)
    assert (names(), contents("f")) == (["f"], before)


def test_factors_and_arrays_overwrite_each_other_but_never_other_files():
    tr.convert(W, "f")
    tr.compress(COVARIANCE, "f", tol=0.1, points=POINTS, overwrite=True)
    Path("f/notes.txt").touch()
    with pytest.raises(FileExistsError, match=r"notes\.txt"):
        tr.convert(W, "f", overwrite=True)
    Path("f/notes.txt").unlink()
    assert np.array_equal(tr.convert(W, "f", overwrite=True).compute(), W)


LARGE = smooth(2100, 2000)
FULL = OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.stress
@pytest.mark.parametrize(
    ("journal", "tiles", "error"), [(PartJournal, 3, KeyboardInterrupt), (Journal, 1, FULL)]
)
@pytest.mark.parametrize("goal", [{"tol": 1e-13}, {"ratio": 9, "block": 64}])
def test_an_interrupted_compression_resumes_to_the_same_store(journal, tiles, error, goal):
    tr.compress(LARGE, "f", **goal)
    wanted = contents("f")
    tr.compress(W, "f", tol=0.1, overwrite=True)
    with interrupted_after(tiles, error, journal):
        tr.compress(LARGE, "f", overwrite=True, **goal)
    assert tr.open("f").shape == W.shape
    report = tr.compress(LARGE, "f", overwrite=True, **goal).report
    assert report.tasks_resumed >= tiles
    assert (contents("f"), names(), report.notes) == (wanted, ["f"], ())


def test_damaged_scratch_is_made_again_and_other_options_start_again():
    with interrupted_after(4, journal=PartJournal):
        tr.compress(LARGE, "f", tol=1e-6)
    with pytest.raises(errors.IncompleteError):
        tr.open("f")
    flipped, cut, *_ = sorted(Path().glob("f.*/*/*/chunks/*"), key=lambda p: -p.stat().st_size)
    data = bytearray(flipped.read_bytes())
    data[30] ^= 1
    flipped.write_bytes(data)
    cut.write_bytes(cut.read_bytes()[:-1])
    assert tr.compress(LARGE, "f", tol=1e-6).report.tasks_resumed == 2
    assert relative_error(rebuild("f"), LARGE) <= 1e-6
    with interrupted_after(4, journal=PartJournal):
        tr.compress(LARGE, "g", tol=1e-6)
    report = tr.compress(LARGE, "g", tol=1e-7).report
    assert report.tasks_resumed == 0
    assert "options changed" in report.notes[0]


def test_an_input_that_changes_meanwhile_is_an_error():
    w, write = W.copy(), Journal.write

    def meddling(self, blocks):
        w[0, 0] += 1
        return write(self, blocks)

    with mock.patch.object(Journal, "write", meddling), pytest.raises(errors.InputChangedError):
        tr.compress(w, "f", tol=1e-3)
    assert not names()


@pytest.mark.parametrize("goal", [{"rank": 2}, {"tol": 1e-3}, {"ratio": 4}])
@pytest.mark.parametrize("dest", [(), ("f",)])
def test_the_limit_that_a_refusal_names_is_enough(goal, dest):
    call, w = tr.compress if dest else tr.estimate_compression, np.ones((512, 512))
    with pytest.raises(errors.MemoryLimitError) as refusal:
        call(w, *dest, **goal, block=512, memory="1MiB")
    found = call(w, *dest, **goal, block=512, memory=re.findall(r"\d+MiB", str(refusal.value))[-1])
    assert (found if dest else found.predictions[0]).error < 1e-3
