"""A child that is forked while another thread runs a job can run its own."""

import os
import subprocess
import sys

import pytest

from support import DOUBLES, need_cupy_on_host

SCRIPT = """
import os, signal, sys, threading
import numpy as np
import tilerank as tr
from tilerank import sharing
from tilerank.cluster import cpu
from tilerank.cluster.gpu import card

a = np.arange(40_000.0).reshape(200, 200)
inside, forked, parent, gemm = threading.Event(), threading.Event(), os.getpid(), cpu.Cpu.gemm

def paused(*arguments):
    if os.getpid() == parent:
        with cpu.blas_threads._lock, card._lock:
            inside.set()
            forked.wait()
    gemm(*arguments)

def meet(count):
    barrier = threading.Barrier(count, timeout=30)
    sharing.share(lambda _: barrier.wait(), range(count), count)

def product(**options):
    assert np.array_equal(tr.matmul(a, a).compute(memory="4GiB", **options), a @ a)

if sys.argv[1] == "gpu":
    product(device="gpu")
if sys.argv[1] == "client":
    from distributed import Client
    client = Client(processes=False, n_workers=1, dashboard_address=None)
meet(2)
cpu.Cpu.gemm = paused
job = threading.Thread(target=product, kwargs={"device": "cpu"})
job.start()
assert inside.wait(60)
if not (child := os.fork()):
    signal.alarm(60)
    product()
    meet(2)
    os._exit(0)
forked.set()
job.join()
os._exit(bool(os.waitpid(child, 0)[1]))
"""


@pytest.mark.parametrize("parent", ["threads", "gpu", "client"])
def test_a_forked_child_runs_its_own_product(parent):
    if parent == "gpu":
        need_cupy_on_host()
    paths = [str(DOUBLES)] * (parent == "gpu") + sys.path
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, "-c", SCRIPT, parent]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=180)
    assert not done.returncode, done.stderr
    assert "Traceback" not in done.stderr
    assert ("forked after it started" in done.stderr) == (parent == "gpu")
