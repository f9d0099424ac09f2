import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tilerank as tr
from support import run
from tilerank.pipelines.engine.stage import Tiling
from tilerank.pipelines.engine.tracking import TileMap
from tilerank.units import MiB


@given(st.integers(1, 200), st.integers(1, 60), st.booleans(), st.integers(1, 3), st.randoms())
def test_the_map_has_the_mean_share_of_the_tiles_in_each_cell(n, side, triangle, parts, random):
    side = max(side, n // 55)
    tiling = Tiling((n, n), (side, side), (side, side), (range(1),) * parts, triangle)
    running = [tile for tile in tiling if random.random() < 0.8] if len(tiling) < 99 else [*tiling]
    left = np.random.default_rng(n).choice([0, 0.5, 1], len(running)).tolist()
    cells, shares = TileMap(tiling, running, left).cells(), dict(zip(running, left, strict=True))
    wanted = np.zeros((n, n))
    for tile in tiling:
        for top, first, block in tile.blocks(np.ones((len(tile.rows), len(tile.cols)))):
            place = wanted[top : top + block.shape[0], first : first + block.shape[1]]
            place += 100 * (1 - shares.get(tile, 0)) / parts
    corners = wanted[::side, ::side]
    starts = np.array(cells["rows"][:-1]) // side
    sums, counts = (
        np.add.reduceat(np.add.reduceat(x, starts), starts, 1) for x in (corners, corners * 0 + 1)
    )
    assert len(cells["done"]) <= 48
    assert np.allclose(cells["done"], sums / counts, atol=1)


def test_a_bar_names_its_output(here, capsys):
    tr.random((9, 9)).save("C.zarr", progress=True)
    assert capsys.readouterr().err.startswith("C.zarr, write: ")


@pytest.mark.parametrize("earlier", [0, 400])
def test_a_report_measures_what_the_call_adds_whatever_was_held_before(here, earlier):
    def kernel(x, y):
        return np.ones(150 * MiB // 8).cumsum()[: len(x) * len(y)].reshape(len(x), -1)

    assert np.ones(earlier * MiB, "u1").sum() == earlier * MiB
    report = tr.kernel_matrix([0.0], kernel).save("K.zarr").report
    assert 140 * MiB < report.peak_memory < 380 * MiB
    assert report.to_dict()["peak_memory"] == report.peak_memory
    assert "added to this process" in str(report)
    assert "as planned" in str(report.plan)


def test_the_command_measures_its_whole_process(here):
    printed = run("random", "--shape", "9x9", "-o", "a.zarr", "--memory", "256MiB").stdout
    *_, size, unit, _, limit, _ = printed.split()
    assert (unit, limit) == ("MiB", "256")
    assert 30 < float(size) < 256
