"""What was written for release 0.1.0, and what it stored, keeps working."""

import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import tilerank as tr

PROGRAM, STORES = Path(__file__).with_name("public_interface.py"), Path(__file__).with_name("0.1.0")


def test_its_program_runs(here):
    done = subprocess.run([sys.executable, PROGRAM, here], capture_output=True, text=True)
    assert not done.returncode, done.stderr


def test_its_stores_open_whole():
    known = runpy.run_path(str(PROGRAM))
    m, distances, (model, inputs) = known["M"], known["DISTANCES"], known["network"]()
    assert all(tr.verify(store).checksums for store in STORES.iterdir())
    labelled = tr.open(STORES / "labelled.zarr")
    assert (labelled.row_labels, labelled.column_labels) == (list("abcdef"), list("wxyz"))
    assert_allclose(labelled.compute(), m, rtol=1e-15)  # Processors round powers differently.
    assert_allclose(tr.open(STORES / "vector.zarr").compute(), m.T @ m.sum(axis=1))
    assert_allclose(tr.open(STORES / "factors.bllr").compute(), known["KERNEL"], atol=1e-8)
    nearest = tr.open(STORES / "neighbours.zarr", key="indices").compute()
    assert_array_equal(nearest, distances.argsort()[:, 1:2])
    pairs = [tr.open(STORES / "pairs.zarr", key=name).compute() for name in ("rows", "columns")]
    assert_array_equal(pairs, np.nonzero(np.triu(distances <= 45, 1)))
    loaded = tr.load_model(STORES / "network.bllr", known["network"]()[0])
    assert_allclose(loaded(inputs).detach(), model(inputs).detach(), atol=1e-3)
