"""Which device a call gets, and what the double would catch."""

import threading
from unittest import mock

import numpy as np
import pytest

import tilerank as tr
from support import assert_product, sample, small_tiles
from tilerank.cluster.gpu import card
from tilerank.errors import DeviceError, MemoryLimitError
from tilerank.units import GiB

A = sample((64, 300), "f4")


def test_auto_takes_a_working_gpu_and_says_so(double, here):
    report = tr.matmul(A, A.T).save("c.zarr").report
    assert report.device == "gpu"
    assert "on the GPU" in str(report)
    assert "a GPU (Double)" in str(report.plan)
    assert ("syrk", "f4") in double.cuda.counts.calls
    assert double.cuda.counts.used == 0
    assert 0 < double.cuda.counts.pinned_peak < report.plan.peak_memory


def test_half_precision_goes_to_the_gpu_as_it_is(double):
    tr.matmul(A.astype("f2"), A.T.astype("f2")).compute()
    assert ("gemm", "f2", 68) in double.cuda.counts.calls


def test_a_copy_or_device_cpu_starts_no_gpu(untried_double, here):
    assert tr.convert(A, "a.zarr").report.device == "cpu"
    assert tr.matmul(A, A.T).save("c.zarr", device="cpu").report.device == "cpu"
    assert not card.is_started()


def test_without_a_gpu_auto_says_why_and_gpu_is_an_error(untried_double, here, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    report = tr.matmul(A, A.T).save("c.zarr").report
    assert report.device == "cpu"
    assert "CuPy finds no GPU" in str(report)
    for call in (tr.matmul(A, A.T).compute, tr.open(A).compute):
        with pytest.raises(DeviceError, match="cudaErrorNoDevice"):
            call(device="gpu")


@pytest.mark.parametrize("kernel", ["dsyrk", "gemmEx"])
def test_a_gpu_that_computes_wrongly_is_refused(untried_double, kernel, here):
    with mock.patch.object(untried_double.libraries, kernel):
        with pytest.raises(DeviceError, match=r"fails the check of .* differs from NumPy"):
            tr.matmul(A, A.T).compute(device="gpu")
        stored = tr.matmul(A, A.T).save("c.zarr")
    assert stored.report.device == "cpu"
    assert_product(stored.compute(), A, A.T)


def test_cuda_is_not_started_under_a_limit_that_it_would_break(untried_double):
    with mock.patch.object(card, "RUNTIME", GiB):
        assert "CUDA's libraries take" in str(tr.matmul(A, A.T).plan(memory="512MiB"))
        with pytest.raises(MemoryLimitError, match="CUDA's libraries") as caught:
            tr.matmul(A, A.T).plan(memory="512MiB", device="gpu")
        assert not card.is_started()
        enough = str(caught.value).split("Allow ")[1].split()[0]
        assert tr.matmul(A, A.T).plan(memory=enough, device="gpu").peak_memory > GiB


def test_the_double_catches_mixed_arrays_and_a_missing_fence(double):
    with card.CHECKING.task(1) as device:
        with pytest.raises(TypeError):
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
