"""The pipelines on each device, against NumPy."""

import dask
import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import tilerank as tr
from support import (
    DTYPES,
    assert_product,
    checkpoint_after_every_slab,
    covariance,
    interrupted_after,
    interrupted_after_checkpoints,
    rebuild,
    relative_error,
    restored_terms,
    sample,
    small_tiles,
    smooth,
    stages,
    with_spectrum,
)
from tilerank.cluster.checks import run_checks
from tilerank.cluster.cpu import CPU
from tilerank.cluster.gpu.card import CHECKING
from tilerank.errors import DamagedError, DoesNotFitError, MemoryLimitError
from tilerank.pipelines.product import gpu_tiling
from tilerank.units import KiB, MiB


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(gpu_tiling, "_PIECE", 2 * KiB)


def test_every_kernel_passes_its_check(device):
    found = run_checks(CHECKING if device == "gpu" else CPU)
    assert len(found) >= 10
    assert not any(found.values()), found


@pytest.mark.parametrize("dtype", DTYPES)
def test_products_of_every_dtype(device, dtype, here):
    a = sample((70, 9 if "int8" in dtype else 150), dtype)
    b = sample((a.shape[1], 45), dtype, 1)
    with small_tiles():
        stored = tr.matmul(a, b).save("c.zarr", device=device)
        triangle = tr.matmul(a, a.T).save("s.zarr", device=device)
        in_memory = tr.matmul(a, a.T).compute(device=device)
    assert stored.report.device == triangle.report.device == device
    assert_product(zarr.open_array("c.zarr")[:], a, b)
    for found in (zarr.open_array("s.zarr")[:], in_memory):
        assert_product(found, a, a.T)
        assert np.array_equal(found, found.T)


def test_products_of_any_shape_order_and_window(device, here):
    values = sample((90, 90))
    zarr.create_array("rows.zarr", data=values, chunks=(7, 90))
    np.save("columns.npy", np.asfortranarray(values))
    with small_tiles():
        sources = [tr.open(x) for x in (values, "rows.zarr", "columns.npy")]
        sources.append(tr.open(values).save("native.zarr"))
    spans = st.tuples(st.integers(0, 29), st.integers(0, 30), st.sampled_from([1, 1, 2, -1]))

    def window(start, length, step):
        return slice(start, start + step * length, step) if step > 0 else slice(59, 59 - length, -1)

    @settings(max_examples=40)
    @given(*[st.sampled_from(sources), st.booleans()] * 2, st.tuples(spans, spans, spans))
    def check(left, flip_left, right, flip_right, axes):
        m, k, n = (window(*axis) for axis in axes)
        lazy = (left.T if flip_left else left)[m, k] @ (right.T if flip_right else right)[k, n]
        with small_tiles(8):
            found = lazy.compute(device=device)
        assert_product(
            found,
            (values.T if flip_left else values)[m, k],
            (values.T if flip_right else values)[k, n],
        )

    check()


def test_vectors_chains_mixed_types_and_dask_graphs(device):
    a, b, x = sample((60, 80), "f2"), sample((80, 50), "f4", 1), sample(50, "c8")
    with small_tiles():
        assert_product((tr.open(a) @ b @ x).compute(device=device), a, b, x)
        assert_product(tr.matmul(x, x).compute(device=device), x, x)
        assert_product(tr.matmul(a, a.T, "f8").compute(device=device), a, a.T, dtype="f8")
        with dask.config.set(scheduler="threads", num_workers=4):
            assert_product(tr.matmul(b.T, b).to_dask(device=device).compute(), b.T, b)


def test_half_precision_sums_in_single(device):
    a, b = (np.abs(sample(shape, "f2", 1)) / 8 for shape in ((16, 20_000), (20_000, 16)))
    assert_product(tr.matmul(a, b, "f4").compute(device=device), a, b, dtype="f4")
    assert_product(tr.matmul(a, b).compute(device=device), a, b)


def test_large_integers_stay_exact_even_with_tf32(device):
    rng = np.random.default_rng(0)
    for top, dtype in ((2**28, "i8"), (100, "i1")):
        a, b = (rng.integers(-top, top, shape).astype(dtype) for shape in ((40, 30), (30, 20)))
        with small_tiles():
            assert_product(
                tr.matmul(a, b, "i8").compute(device=device, tf32=True), a, b, dtype="i8"
            )
            assert_product(tr.matmul(a, a.T, "i8").compute(device=device), a, a.T, dtype="i8")


def test_overflow_is_an_error_and_nan_propagates(device):
    a = sample((50, 40), "f4")
    a[3, 5], a[40, 0] = np.nan, np.inf
    with small_tiles(), np.errstate(invalid="ignore"):
        found = tr.matmul(a, a[5:35].T.copy()).compute(device=device)
        assert np.array_equal(np.isfinite(found), np.isfinite(a @ a[5:35].T))
        a[20] = 1e30
        with pytest.raises(DoesNotFitError):
            tr.matmul(a, a.T).compute(device=device)


def test_damage_stops_a_job_and_an_interrupted_one_resumes(device, here):
    values = sample((96, 96), "f4")
    with small_tiles():
        a = tr.open(values).save("a.zarr")
        with interrupted_after(3):
            (a @ a).save("c.zarr", device=device)
        assert (a @ a).save("c.zarr", device=device).report.tasks_resumed == 3
        (here / "a.zarr/c/3/3").unlink()
        with pytest.raises(DamagedError, match="c/3/3"):
            (a @ a).compute(device=device)
    assert_product(zarr.open_array("c.zarr")[:], values, values)


MATRICES = {
    "smooth": lambda: smooth(300, 260),
    "symmetric": lambda: covariance(300)[1],
    "slow": lambda: with_spectrum((300, 280), 0.97 ** np.arange(280)),
    "complex": lambda: with_spectrum((200, 180), 0.5 ** np.arange(60), "c16"),
}


@pytest.mark.parametrize("name", MATRICES)
def test_compression_is_as_good_as_exact_svd(device, name, here):
    w = MATRICES[name]()
    factors = tr.compress(w, "f.bllr", tol=1e-3, block=150, device=device)
    assert factors.report.device == device
    assert relative_error(rebuild("f.bllr"), w) == pytest.approx(factors.error, rel=1e-6)
    assert factors.error <= 1e-3
    assert (
        factors.nbytes < 1.05 * tr.compress(w, "g.bllr", tol=1e-3, block=150, device="cpu").nbytes
    )
    blocks = [w[i : i + 150, j : j + 150] for i in (0, 150) for j in (0, 150)]
    best = sum(np.square(np.linalg.svd(block, compute_uv=False)[6:]).sum() for block in blocks)
    ranked = tr.compress(w, "r.bllr", rank=6, block=150, device=device)
    assert ranked.error <= 1.05 * np.sqrt(best) / np.linalg.norm(w)


@pytest.mark.parametrize("name", ["smooth", "symmetric", "complex"])
def test_factors_apply_held_and_streamed(device, name, here):
    w = MATRICES[name]()
    points = covariance(300)[0] if name == "symmetric" else None
    factors = tr.compress(w, "f.bllr", tol=1e-5, block=40, points=points, device="cpu")
    for f, exact in ((factors, rebuild("f.bllr")), (factors.T, rebuild("f.bllr").T)):
        for x in (sample(f.shape[1]), sample((f.shape[1], 7), "c16")):
            assert relative_error(f.apply(x, device=device), exact @ x) < 1e-14
            assert relative_error((f @ x).compute(device=device), exact @ x) < 1e-14


def test_matrices_far_larger_than_the_limit_stream_through_it(pool_peak, here, monkeypatch):
    monkeypatch.setattr(gpu_tiling, "_PIECE", 64 * KiB)
    a, b = sample((900, 1100)), sample((1100, 700), seed=1)
    report = tr.matmul(a, b).save("c.zarr", device="gpu", gpu_memory="1MiB").report
    assert MiB / 4 < pool_peak() <= report.plan.peak_gpu_memory <= MiB
    assert_product(zarr.open_array("c.zarr")[:], a, b)


def test_factors_larger_than_the_limit_stream_through_it(pool_peak, here):
    factors, x = (
        tr.compress(covariance(1000)[1], "f.bllr", tol=1e-9, block=64, device="cpu"),
        sample(1000),
    )
    assert factors.nbytes > 2 * MiB
    found = factors.apply(x, device="gpu", gpu_memory="512KiB")
    assert relative_error(found, rebuild("f.bllr") @ x) < 1e-14
    assert 0 < pool_peak() <= 512 * KiB


def test_compression_of_full_rank_blocks_keeps_to_its_plan(pool_peak, here):
    w = with_spectrum((1024, 1024), 0.985 ** np.arange(1024), "c16")
    plan = tr.compress(w, "f.bllr", rank=300, block=512, device="gpu").report.plan
    assert 0 < pool_peak() <= plan.peak_gpu_memory


def test_the_host_limit_does_not_bound_the_tile(gpu):
    a = tr.random((8192, 8192))
    plan = (a @ a[:, ::-1]).plan(device="gpu", memory="128MiB", gpu_memory="700MiB")
    assert np.prod(stages(plan)[-1]["tile"]) * 4 > plan.peak_memory


def test_too_small_a_limit_is_refused_with_one_that_does(gpu, here):
    w = smooth(200, 200)
    with pytest.raises(MemoryLimitError, match=r"gpu_memory='(\d+)MiB'") as caught:
        tr.compress(w, "f.bllr", tol=1e-3, device="gpu", gpu_memory="1MiB")
    enough = str(caught.value).split("'")[1]
    assert tr.compress(w, "f.bllr", tol=1e-3, device="gpu", gpu_memory=enough).error <= 1e-3


def test_tf32_only_when_asked_and_never_mixed_into_a_resumed_job(gpu, here):
    a, b = sample((128, 256), "f4"), sample((256, 128), "f4", 1)
    exact = a.astype(float) @ b
    assert relative_error(tr.matmul(a, b).compute(device="gpu"), exact) < 1e-6
    assert 1e-5 < relative_error(tr.matmul(a, b).compute(device="gpu", tf32=True), exact) < 1e-3
    with small_tiles(32):
        with interrupted_after(2):
            tr.matmul(a, b).save("c.zarr", device="gpu", tf32=True)
        assert_product(tr.matmul(a, b).save("c.zarr", device="gpu").compute(), a, b)


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_checkpoint_leaves_and_reaches_the_device_in_pieces(device, here, symmetric, is_damaged):
    a = sample((60, 200), "f4")
    b = a.T if symmetric else sample((200, 60), "f4", 1)
    with small_tiles(most=4), checkpoint_after_every_slab():
        with interrupted_after_checkpoints(3):
            tr.matmul(a, b).save("c.zarr", device=device)
        for piece in here.rglob("checkpoints/*/0") if is_damaged else ():
            piece.write_bytes(b"\xff" * piece.stat().st_size)
        with restored_terms() as terms:
            assert_product(tr.matmul(a, b).save("c.zarr", device=device).compute(), a, b)
    assert terms == [0 if is_damaged else 96]
