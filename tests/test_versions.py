"""Two Pythons, with different versions of Zarr, read each other's stores."""

import os
import subprocess
import sys

import pytest

OTHER = os.environ.get("TILERANK_OTHER_PYTHON")
VALUES = """
import numpy as np, tilerank as tr, zarr
a = np.exp(-np.abs(np.subtract.outer(*[np.linspace(0, 3, 300)] * 2)))
codecs = [None, "zstd", "blosc", "gzip"]
foreign = {"v2": {"zarr_format": 2}, "v3": {}, "shards": {"shards": (200, 200)}}
"""
WRITE = """
for codec in codecs:
    tr.convert(a, f"{codec}.zarr", chunks=(128, 128), codec=codec)
for name, options in foreign.items():
    zarr.create_array(name, data=a, chunks=(100, 100), **options)
open("table.csv", "w").write("id,x,y\\nnorth,1,2\\nsouth,3,5\\n")
tr.convert("table.csv", "table.zarr")
tr.compress(a, "factors", tol=1e-9, block=64)
tr.top_k(a, k=2, metric="euclidean", include_self=True, dest="nearest")
"""
READ = """
for name in [*(f"{codec}.zarr" for codec in codecs), *foreign]:
    assert np.array_equal(tr.open(name).compute(), a)
    assert np.array_equal(zarr.open_array(name, mode="r")[...], a)
assert tr.open("table.zarr").row_labels == ["north", "south"]
assert np.linalg.norm(tr.open("factors").compute() - a) <= 1.01e-9 * np.linalg.norm(a)
assert zarr.open_group("factors", mode="r")["index"].shape == (25, 5)
assert np.array_equal(zarr.open_group("nearest", mode="r")["indices"][:, 0], np.arange(300))
assert all(tr.verify(name).checksums for name in ("None.zarr", "factors", "nearest"))
"""


@pytest.mark.skipif(not OTHER, reason="`make test-versions` sets up another Python")
@pytest.mark.parametrize("order", [1, -1])
def test_what_one_writes_the_other_reads(here, order):
    for python, script in zip([sys.executable, OTHER][::order], (WRITE, READ), strict=True):
        done = subprocess.run([python, "-c", VALUES + script], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
