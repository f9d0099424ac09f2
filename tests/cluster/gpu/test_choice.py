"""Which device a call gets, and what CuPy over host memory would catch."""

import inspect
import re
import sys
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import tilerank as tr
from support import assert_product, sample, small_tiles
from tilerank.cluster.gpu import card
from tilerank.errors import DeviceError, MemoryLimitError
from tilerank.units import GiB

A = sample((64, 300), "f4")
LARGE = tr.random((20_000, 20_000)) @ tr.random((20_000, 20_000), seed=1)


def test_auto_starts_cuda_only_for_a_job_that_repays_it(unstarted, here):
    assert "too small" in str(tr.matmul(A, A.T).save("c.zarr").report)
    assert tr.compress(A, "f.bllr", rank=2).report.device == "cpu"
    assert tr.linalg.svd(A, k=2)[1].shape == (2,)
    assert not card.is_started()
    assert LARGE.plan().device == "gpu"


def test_the_binding_has_the_signatures_that_stand_in_for_it(unstarted):
    """It cannot be imported without NVIDIA's libraries, so they are read from its text."""
    files = Path(sys.prefix, "real-cupy").glob("cupy*/**/*cu[bs][lo][al]*.so")
    text = "".join(file.read_bytes().decode("latin-1") for file in files)
    ours = vars(sys.modules["on_host.libraries"]) | vars(sys.modules["cupyx.cusolver"])
    for name in ("gemmEx", "ssyrk", "dsyrk", "csyrk", "zsyrk", "gesvdj"):
        listed = re.search(rf"\b{name}\(([^()\0]*)\)", text)[1].split(",")
        real = [parameter.split("=")[0].split()[-1] for parameter in listed]
        assert list(inspect.signature(ours[name]).parameters) == real[: 2 if "svd" in name else 99]


def test_auto_takes_a_working_gpu_and_says_so(cuda, here):
    report = tr.matmul(A, A.T).save("c.zarr").report
    assert report.device == "gpu"
    assert "on the GPU" in str(report)
    assert "a GPU (Host)" in str(report.plan)
    assert ("syrk", "f4") in cuda.counts
    assert not cuda.held()
    assert 0 < cuda.counts["pinned peak"] < report.plan.peak_memory


def test_half_precision_goes_to_the_gpu_as_it_is(cuda):
    tr.matmul(A.astype("f2"), A.T.astype("f2")).compute()
    assert ("gemm", "f2", 68) in cuda.counts


def test_a_copy_or_device_cpu_starts_no_gpu(unstarted, here):
    assert tr.convert(A, "a.zarr").report.device == "cpu"
    assert tr.matmul(A, A.T).save("c.zarr", device="cpu").report.device == "cpu"
    assert not card.is_started()


def test_without_a_gpu_auto_says_why_and_gpu_is_an_error(unstarted, here, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    assert LARGE.plan().device == "cpu"
    assert "CuPy finds no GPU" in str(LARGE.plan())
    for call in (tr.matmul(A, A.T).compute, tr.open(A).compute):
        with pytest.raises(DeviceError, match="cudaErrorNoDevice"):
            call(device="gpu")


@pytest.mark.parametrize("kernel", ["dsyrk", "gemmEx"])
def test_a_gpu_that_computes_wrongly_is_refused(unstarted, kernel, here):
    with mock.patch(f"on_host.libraries.{kernel}"):
        with pytest.raises(DeviceError, match=r"fails the check of .* differs from NumPy"):
            tr.matmul(A, A.T).compute(device="gpu")
        stored = tr.matmul(A, A.T).save("c.zarr")
    assert stored.report.device == "cpu"
    assert_product(stored.compute(), A, A.T)


def test_cuda_is_not_started_under_a_limit_that_it_would_break(unstarted):
    with mock.patch.object(card, "RUNTIME", GiB):
        assert "CUDA's libraries take" in str(LARGE.plan(memory="512MiB"))
        with pytest.raises(MemoryLimitError, match="CUDA's libraries") as caught:
            tr.matmul(A, A.T).plan(memory="512MiB", device="gpu")
        assert not card.is_started()
        enough = str(caught.value).split("Allow ")[1].split()[0]
        assert tr.matmul(A, A.T).plan(memory=enough, device="gpu").peak_memory > GiB


def test_mixed_arrays_and_a_missing_fence_are_caught(cuda):
    with card.CHECKING.task(1) as device:
        with pytest.raises(AssertionError):
            device.upload(A) @ A.T
        with pytest.raises(TypeError):
            np.asarray(device.upload(A))
        with pytest.raises(MemoryError):
            device.allocate(card.CHECKING.limit + 1)
    b = sample((300, 64), "f4", 1)
    with small_tiles(), mock.patch.object(type(device), "fence"), pytest.raises(Exception):  # noqa: B017, PT011
        assert_product(tr.matmul(A, b).compute(gpu_memory="36KiB"), A, b)
    with small_tiles():
        assert_product(tr.matmul(A, b).compute(gpu_memory="36KiB"), A, b)
    assert not [t for t in threading.enumerate() if t.name.startswith("tilerank-read")]
