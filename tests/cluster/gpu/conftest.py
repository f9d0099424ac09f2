"""Every test of a device runs on NumPy, and on CuPy: on the GPU if there is one, and otherwise
over host memory."""

import gc
import sys
from collections import Counter
from importlib import import_module
from unittest import mock

import pytest
from threadpoolctl import threadpool_limits

from support import DOUBLES, has_real_gpu, need_cupy_on_host
from tilerank.cluster.gpu import card

_imported = {}
"""CuPy's modules, which cannot be imported twice, while other tests must not find them."""


@pytest.fixture(scope="module", autouse=True)
def one_blas_thread():
    """On a busy machine, threads that spin for one another cost more than these small inputs."""
    with threadpool_limits(1):
        yield


@pytest.fixture
def unstarted():
    """CUDA's runtime over host memory, before tilerank has started it."""
    need_cupy_on_host()
    sys.modules.update(_imported)
    card.has_cupy.cache_clear()
    with (
        mock.patch.object(sys, "path", [str(DOUBLES), *sys.path]),
        mock.patch.multiple(card, _verdict=[], RUNTIME=0),
    ):
        import_module("cupy")
        (runtime := import_module("on_host.runtime")).counts.clear()
        yield runtime
    _imported.update({n: sys.modules.pop(n) for n in list(sys.modules) if n.startswith("cupy")})
    card.has_cupy.cache_clear()
    if runtime.pinned or runtime.on_card:
        gc.collect()
    faults, runtime.faults[:] = runtime.faults[:], []
    assert (faults, runtime.pinned) == ([], {})


@pytest.fixture
def cuda(unstarted):
    """The same, taken as checked: `test_every_kernel_passes_its_check` runs those checks."""
    with mock.patch.object(card, "_examine", return_value=""):
        card.working_gpu()
    return unstarted


@pytest.fixture
def gpu(request):
    """Let `device="gpu"` work."""
    if has_real_gpu():
        card.working_gpu()
    else:
        request.getfixturevalue("cuda")


@pytest.fixture
def counts(gpu, request):
    """Of calls and bytes. A real GPU counts nothing, so there a test checks only its values."""
    return Counter() if has_real_gpu() else request.getfixturevalue("cuda").counts


@pytest.fixture(params=["cpu", "gpu"])
def device(request):
    if request.param == "gpu":
        request.getfixturevalue("gpu")
    return request.param


@pytest.fixture
def pool_peak(gpu):
    """A function that gives the most that a stage's pool has held."""
    pool, peaks = import_module("tilerank.cluster.gpu.pool").Pool, [0]
    malloc = pool.malloc

    def noting(self, size):
        pointer = malloc(self, size)
        peaks[0] = max(peaks[0], self.blocks.total_bytes())
        return pointer

    with mock.patch.object(pool, "malloc", noting):
        yield lambda: peaks[0]
