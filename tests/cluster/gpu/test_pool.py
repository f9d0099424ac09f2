"""The GPU's memory goes back after a failure, and when factors are dropped."""

import os
import subprocess
import sys

from support import DOUBLES, need_cupy_on_host

SCRIPT = """
import gc, cupy, numpy as np, tilerank as tr
from on_host.runtime import held
from tilerank.cluster.gpu import card
from tilerank.cluster.gpu.cuda_device import CudaDevice

gc.disable()
card.working_gpu()
assert not held()
a, gemm = np.ones((300, 300)), CudaDevice.gemm
for kind in (KeyboardInterrupt, ValueError):
    def failing(*arguments):
        assert held()
        raise kind
    CudaDevice.gemm = failing
    try:
        tr.matmul(a, a).compute(device="gpu", memory="4GiB")
    except kind:
        assert not held(), f"{held()} bytes are held after {kind}"  # With the traceback alive.
    else:
        raise AssertionError("it did not fail")
CudaDevice.gemm = gemm

with card.CHECKING.task(1) as device:  # As `apply` loads its factors.
    first, second = device.allocate(1000), device.upload(a)[1:]
del first
assert held()
del second
assert not held(), f"{held()} bytes are held after the last array was dropped"
with card.CHECKING.task(1) as device:
    alive_at_exit = device.allocate(1000)
factors = tr.compress(a, "f.bllr", rank=2, block=100, device="cpu")
before = held()
factors.apply(a[0], device="gpu", memory="4GiB")
assert held() > before
del factors
assert held() == before
"""


def test_on_the_real_pool_over_host_memory(here, monkeypatch):
    need_cupy_on_host()
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(DOUBLES), *sys.path]))
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert (done.stderr, done.returncode) == ("", 0)
