"""Jobs in the background, seen and stopped through their store."""

import json
import os
import signal
from contextlib import suppress

import numpy as np
import psutil
import pytest
import zarr

import tilerank as tr
from servers import wait_until
from support import assert_product, names, run, sample


@pytest.fixture
def detach(here):
    drivers = []

    def start(*arguments):
        started = json.loads(run(*arguments, "--detach", "--json").stdout)
        drivers.append(psutil.Process(started["pid"]))
        return drivers[-1]

    yield start
    for driver in drivers:
        with suppress(psutil.NoSuchProcess):
            driver.kill()


def has_ended(*processes):
    def ended(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    return all(map(ended, processes))


@pytest.mark.stress
def test_a_driver_with_workers_is_cancelled_killed_and_resumed(detach, here, system_scratch):
    a = tr.random((5000, 5000), "f8", seed=1).save("a.zarr")
    command = "matmul", "a.zarr", "a.zarr", "-o", "c.zarr", "--memory", "256MiB"
    driver = detach(*command, "--workers", 1)
    assert os.getsid(driver.pid) == driver.pid
    assert "Another job" in run(*command, "--detach", status=2).stderr
    wait_until(lambda: list(here.rglob("receipts/*-*")) and tr.status("c.zarr").fraction)
    assert tr.status("c.zarr").dashboard.startswith("http://127.0.0.1:")
    family = [driver, *driver.children(recursive=True)]
    assert "c.zarr: cancelled" in run("cancel", "c.zarr").stdout
    wait_until(lambda: has_ended(*family))
    assert (kept := tr.status("c.zarr").chunks_done)

    detach(*command).send_signal(signal.SIGKILL)
    wait_until(lambda: tr.status("c.zarr").state == "stopped")
    assert tr.status("c.zarr").chunks_done >= kept
    next(system_scratch.glob("tilerank-driver-*")).unlink()

    driver = detach(*command)
    wait_until(lambda: has_ended(driver))
    assert json.loads(run("status", "c.zarr", "--json").stdout)["state"] == "complete"
    assert names() == ["a.zarr", "c.zarr"]
    assert_product(zarr.open_array("c.zarr")[::999], a[::999].compute(), a.compute())


def test_the_cause_of_a_failure_is_in_the_store(detach, bucket, system_scratch):
    np.save("a.npy", np.full((9, 9), 100, "i1"))
    tr.convert("a.npy", dest := f"{bucket}/c.zarr")
    driver = detach("matmul", "a.npy", "a.npy", "-o", dest, "--overwrite")
    wait_until(lambda: has_ended(driver))
    assert "does not fit int8" in run("status", dest, status=1).stderr
    (log,) = system_scratch.glob("tilerank-driver-*")
    assert "does not fit int8" in log.read_text()
    log.unlink()
    assert "the earlier result is intact" in str(tr.status(dest))
    assert tr.cancel(dest).state == tr.status(dest).state == "complete"


def test_refusals_reach_the_terminal(here):
    np.save("a.npy", sample((4, 4)))
    for arguments, message in (
        ("matmul a.npy absent.npy -o c --detach", "does not exist"),
        ("verify a.npy --detach", "write an output"),
        ("matmul a.npy a.npy -o c --workers 2 --scheduler x", "exclude each other"),
        ("status c", "does not exist"),
    ):
        assert message in run(*arguments.split(), status=2).stderr
    assert names() == ["a.npy"]


def test_the_doctor():
    found = json.loads(run("doctor", "--json").stdout)
    assert found["ok"]
    assert found["processes"]["local"]["versions"]["numpy"] == np.__version__
    assert "pass on the CPU" in str(tr.doctor())
