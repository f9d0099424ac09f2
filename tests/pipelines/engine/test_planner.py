"""Plans are arithmetic, so they are tested at sizes that could never run here."""

import re
from collections import Counter
from math import sqrt
from unittest import mock

import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import tilerank as tr
from support import DTYPES, stages
from tilerank.cluster.budget import Resources
from tilerank.errors import MemoryLimitError
from tilerank.pipelines.engine.results import make_plan
from tilerank.pipelines.engine.stage import Target
from tilerank.storage.core.source import Source
from tilerank.storage.core.view import View
from tilerank.storage.fs.folder import LocalFolder
from tilerank.storage.stores.manifest import Layout
from tilerank.storage.stores.native import native_profile
from tilerank.units import GiB, MiB


class Unreadable(Source):
    def __init__(self, shape, dtype, chunks):
        self.shape, self.dtype, self.name, self.key = shape, np.dtype(dtype), "stored", id(self)
        chunks = tuple(max(1, min(pair)) for pair in zip(chunks, shape, strict=True))
        self.profile = native_profile(Layout(shape, self.dtype, chunks), self.name)

    def read_into(self, *_):
        raise AssertionError("planning read data")

    identity = read_into


def stored(rows, cols, dtype="f4", chunks=(1024, 1024)):
    return tr.Matrix(View.of(Unreadable((rows, cols), dtype, chunks)), 2)


def plan(matrix, limit=GiB, cores=2, workers=1):
    resources = Resources(limit, cores, workers, 96 * MiB, remote=workers > 1)
    return make_plan(matrix._expression, Target(matrix.dtype), resources, resources)


lengths = st.integers(0, 40) | st.integers(900, 30_000)
chunks = st.tuples(*[st.sampled_from([50, 512, 768, 1024, 30_000])] * 2)


@settings(max_examples=settings().max_examples // 2)
@given(
    st.tuples(lengths, lengths, lengths),
    st.sampled_from(DTYPES),
    chunks,
    st.none() | chunks,
    st.sampled_from([128, 256, 1000, 20_000]),
    st.sampled_from([1, 2, 6, 64]),
)
def test_plans_fit_and_write_every_chunk_once(shape, dtype, first, second, mebibytes, cores):
    a = stored(*shape[:2], dtype, first)
    product = a @ (stored(*shape[1:], dtype, second) if second else a.T)
    try:
        found = plan(product, mebibytes * MiB, cores)
    except MemoryLimitError as error:
        mebibytes = int(re.search(r"would do is (\d+)MiB", str(error))[1])
        found = plan(product, mebibytes * MiB, cores)
        with pytest.raises(MemoryLimitError):
            plan(product, (mebibytes - 1) * MiB, cores)
    assert found.peak_memory <= mebibytes * MiB
    for stage in found._stages:
        assert stage.schedule.tasks * stage.schedule.threads <= cores
        tiling, (height, width) = stage.tiling, stage.tiling.chunks
        if len(tiling) > 20_000:
            continue
        writes = np.zeros((len(tiling.inner), *stage.layout.grid), int)
        for tile in tiling:
            values = np.broadcast_to(0, (len(tile.rows), len(tile.cols)))
            for top, left, block in tile.blocks(values):
                assert top % height == left % width == 0
                bottom, right = -(-(top + len(block)) // height), -(-(left + len(block.T)) // width)
                writes[tile.part, top // height : bottom, left // width : right] += 1
        assert (writes == 1).all()
        assert len(list(tiling)) == len(tiling)
        if stage.name == "multiply":
            assert [k for part in tiling.inner for k in part] == list(range(shape[1]))


@pytest.mark.parametrize("dtype", DTYPES)
def test_256_mebibytes_suffice_for_ordinary_chunks(dtype):
    a, b = (stored(100_000, 100_000, dtype) for _ in "ab")
    assert plan(a @ b, 256 * MiB).peak_memory <= 256 * MiB


@pytest.mark.parametrize("limit", [512 * MiB, GiB, 2 * GiB])
def test_reads_are_near_the_lower_bound(limit):
    n = 100_000
    found = plan(stored(n, n) @ stored(n, n), limit, cores=1)
    entries = (limit - 96 * MiB) / 4  # As if all memory but the interpreter's held the tile.
    assert found.bytes_read <= 1.5 * 4 * 2 * n**3 / sqrt(entries)
    assert found.tasks < 500


@pytest.mark.parametrize("cores", [2, 16])
@pytest.mark.parametrize(
    "shape",
    [(10**5, 10**5, 1), (1, 10**5, 10**5), (10**6, 2000, 64), (64, 10**7, 64), (1, 10**9, 1)],
)
def test_narrow_products_read_their_data_about_once_on_all_cores(shape, cores):
    a, b = (
        stored(r, c, chunks=(max(1024, 2**19 // c), max(1024, 2**19 // r)))
        for r, c in (shape[:2], shape[1:])
    )
    found = plan(a @ b, cores=cores)
    assert found.bytes_read <= 1.15 * (a.nbytes + b.nbytes)
    assert stages(found)[0]["tasks_at_once"] == cores


def test_many_cores_share_one_task_when_memory_is_short():
    (stage,) = stages(plan(stored(50_000, 50_000) @ stored(50_000, 50_000), GiB, cores=64))
    assert (stage["tasks_at_once"], stage["blas_threads"]) == (1, 64)


def test_a_tiny_result_is_split_across_workers():
    multiply, total = stages(plan(stored(100, 10**8) @ stored(10**8, 100), cores=1, workers=32))
    assert multiply["tasks"] >= 32
    assert total["name"] == "sum"


def test_gram_matrices_take_half_the_work():
    a = stored(20_000, 20_000)
    general = plan(a @ stored(20_000, 20_000))
    for gram in (a @ a.T, a.T @ a):
        assert plan(gram).flops == pytest.approx(general.flops / 2, rel=1e-3)
    assert plan(a[:10_000] @ a[10_000:].T).flops == general.flops // 4


def test_chains_take_the_cheaper_order():
    a, b, x = stored(5000, 5000), stored(5000, 5000), stored(5000, 2)
    assert plan(a @ b @ x).flops == plan(x.T @ (a @ b)).flops == 2 * 2 * 5000**2 * 2
    assert plan((a @ b @ a)[:2]).flops == 2 * 2 * 5000**2 * 2


def test_row_chunks_are_staged_for_a_product_and_not_for_a_vector():
    a = stored(40_000, 40_000, chunks=(16, 40_000))
    assert [s["name"] for s in stages(plan(a @ a.T))] == ["copy stored", "multiply"]
    assert [s["name"] for s in stages(plan(a @ stored(40_000, 1)))] == ["multiply"]


@pytest.mark.parametrize("window", [np.s_[:, :], np.s_[33:, 70:900]])
def test_the_plan_counts_the_bytes_that_are_read(here, window):
    a = tr.convert(tr.random((1500, 1200)), "a.zarr", chunks=(200, 150))
    b = tr.convert(tr.random((1200, 1100)), "b.zarr", chunks=(128, 128))
    sizes, get_into = Counter(), LocalFolder.get_into

    def counting(self, key, buffers):
        sizes[object()] = len(buffers[0])
        return get_into(self, key, buffers)

    with mock.patch.object(LocalFolder, "get_into", counting):
        report = (a @ b)[window].save("c.zarr", memory="16MiB").report
    assert report.plan.tasks > 1
    assert sizes.total() == pytest.approx(report.plan.bytes_read, rel=0.05)


def test_lazy_calls_read_no_chunk(here):
    tr.random((50, 50)).save("a.zarr")
    zarr.create_array("b.zarr", data=np.eye(50))
    with mock.patch.object(LocalFolder, "get_into", side_effect=AssertionError):
        lazy = (tr.open("a.zarr") @ tr.open("b.zarr").T @ "a.zarr")[3:, ::2]
        assert "multiply" in str(lazy.plan())
        assert lazy.to_dask().shape == lazy.shape == (47, 25)
        assert "lazy product" in repr(lazy)
