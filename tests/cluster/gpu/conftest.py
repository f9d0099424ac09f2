"""Every test of a device runs on NumPy, on the double, and on CuPy if there is a GPU."""

import gc
import sys
from contextlib import contextmanager
from importlib import import_module
from unittest import mock

import pytest
from threadpoolctl import threadpool_limits

from support import DOUBLES, has_real_gpu
from tilerank.cluster.gpu import card

_BOUND = (
    "cupy",
    *(f"tilerank.cluster.gpu.{n}" for n in ("blas", "cuda_device", "pinned", "pool", "context")),
)


@contextmanager
def _the_double():
    def taken():
        return {n: sys.modules.pop(n) for n in list(sys.modules) if n.startswith(_BOUND)}

    def forget():
        card.has_cupy.cache_clear()
        card._identity.cache_clear()
        vars(sys.modules["tilerank.cluster.gpu"]).pop("blas", None)

    before = taken()
    forget()
    with (
        mock.patch.object(sys, "path", [str(DOUBLES), *sys.path]),
        mock.patch.object(card, "_verdict", []),
        mock.patch.object(card, "RUNTIME", 0),
    ):
        try:
            yield import_module("cupy")
        finally:
            taken()
            sys.modules.update(before)
            forget()


@pytest.fixture(scope="module", autouse=True)
def one_blas_thread():
    """On a busy machine, threads that spin for one another cost more than these small inputs."""
    with threadpool_limits(1):
        yield


@pytest.fixture
def untried_double():
    with _the_double() as cupy:
        yield cupy


@pytest.fixture
def double(untried_double):
    """The double, taken as checked: `test_every_kernel_passes_its_check` runs those checks."""
    with mock.patch.object(card, "_examine", return_value=""):
        card.working_gpu()
    yield untried_double
    if untried_double.cuda.pinned:
        gc.collect()
    assert not untried_double.cuda.pinned


@pytest.fixture(params=["double", "cupy"])
def gpu(request):
    """The CuPy that `device="gpu"` uses."""
    if request.param == "double":
        return request.getfixturevalue("double")
    if not has_real_gpu():
        pytest.skip("no GPU")
    card.working_gpu()
    return import_module("cupy")


@pytest.fixture(params=["numpy", "double", "cupy"])
def device(request):
    if request.param == "double":
        request.getfixturevalue("double")
    elif request.param == "cupy" and not has_real_gpu():
        pytest.skip("no GPU")
    return "cpu" if request.param == "numpy" else "gpu"


@pytest.fixture
def pool_peak(gpu):
    """A function that gives the most that the pools have held."""
    if gpu.__version__.endswith("double"):
        yield lambda: gpu.cuda.counts.peak
        return
    context, peaks = import_module("tilerank.cluster.gpu.context").GpuContext, [0]
    close = context.close

    def closing(self):
        peaks.append(self.pool.blocks.total_bytes())
        close(self)

    with mock.patch.object(context, "close", closing):
        yield lambda: max(peaks)
