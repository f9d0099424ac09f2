"""The GPU's memory goes back after a failure, and when factors are dropped."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support import DOUBLES

SCRIPT = """
import gc, numpy as np, tilerank as tr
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
"""
FACTORS = """
factors = tr.compress(a, "f.bllr", rank=2, block=100, device="cpu")
before = held()
factors.apply(a[0], device="gpu", memory="4GiB")
assert held() > before
del factors
assert held() == before
"""


def run(script, *paths):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([*map(str, paths), *sys.path])}
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert not done.stderr, done.stderr
    assert not done.returncode


def test_on_the_double(here):
    run(f"import cupy; held = lambda: cupy.cuda.counts.held\n{SCRIPT}{FACTORS}", DOUBLES)


def test_on_the_real_pool_over_host_memory(here):
    data, cupy = Path(os.environ.get("TILERANK_TEST_DATA", "")), Path(sys.prefix, "real-cupy")
    if not ((data / "cupy_on_host.py").is_file() and cupy.is_dir()):
        pytest.skip("it needs CuPy unpacked, and cupy_on_host.py under TILERANK_TEST_DATA")
    run(f"from cupy_on_host import held\n{SCRIPT}", data, cupy)
