"""Workers that differ, come late or die, and a scheduler that does."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import dask.config
import pytest
import zarr
from distributed import Client, get_task_stream

import tilerank as tr
from servers import free_port, wait_until
from support import assert_product, sample, small_tiles
from tilerank.cluster.peak import peak_resident_memory
from tilerank.cluster.remote import executor
from tilerank.errors import ClusterError, JobCancelledError
from tilerank.storage.commit.journal import Journal
from tilerank.units import MiB

pytestmark = pytest.mark.stress

A = sample((96, 96))


@contextmanager
def dask_process(*arguments, **environment):
    command = [sys.executable, "-m", "dask", *map(str, arguments), "--host", "127.0.0.1"]
    command += ["--dashboard-address", "127.0.0.1:0", "--no-dashboard"]
    options = {"env": os.environ | environment, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def worker(address, memory="400MiB", threads=1, **environment):
    limits = "--nthreads", threads, "--memory-limit", memory
    return dask_process("worker", address, "--no-nanny", *limits, **environment)


@pytest.fixture
def scheduler(here):
    without_tilerank = "--preload", "import sys; sys.modules['tilerank'] = None"
    with dask_process("scheduler", "--port", port := free_port(), *without_tilerank) as process:
        process.address = f"tcp://127.0.0.1:{port}"
        with Client(process.address) as process.client:
            yield process


@contextmanager
def slow_job(dest="c.zarr"):
    """36 tiles that each take a moment, saved in the background."""

    class Slow(Journal):
        def write(self, *streams):
            time.sleep(0.25)
            return Journal.write(self, *streams)

    with (
        small_tiles(16, most=1),
        mock.patch("tilerank.pipelines.engine.outputs.Journal", Slow),
        ThreadPoolExecutor(1) as pool,
    ):
        yield pool.submit(tr.matmul(A, A.T.copy()).save, dest)


def receipts():
    return len(list(Path().glob("*.tilerank-partial/*/*/receipts/*")))


def test_workers_may_come_late_and_die(scheduler):
    """The job begins with none, loses its only one, and ends on two others."""
    address = scheduler.address
    with get_task_stream(scheduler.client) as stream, slow_job() as job:
        wait_until(lambda: Path("c.zarr.tilerank-partial/status.json").exists())
        wait_until(lambda: tr.status("c.zarr").doing == "waiting for a Dask worker")
        with worker(address):
            wait_until(lambda: receipts() >= 2)
        with worker(address):
            before = wait_until(lambda: (n := receipts()) > 4 and n)
            with worker(address):
                report = job.result(60).report
    assert_product(zarr.open_array("c.zarr")[:], A, A.T)
    ours = [task for task in stream.data if "multiply-tilerank" in str(task["key"])]
    assert len({task["worker"] for task in ours[before:]}) == 2
    assert len(ours) <= report.plan.tasks + 2


def test_a_killed_scheduler_costs_a_rerun_which_resumes(scheduler):
    with worker(scheduler.address), slow_job() as job:
        wait_until(lambda: receipts() >= 3)
        scheduler.kill()
        with pytest.raises(ClusterError, match=r"scheduler was lost.*resumes"):
            job.result(20)
    scheduler.client.close()
    assert tr.status("c.zarr").state == "failed"
    with small_tiles(16, most=1):
        assert tr.matmul(A, A.T.copy()).save("c.zarr").report.tasks_resumed >= 3
    assert_product(zarr.open_array("c.zarr")[:], A, A.T)


def test_a_hanging_worker_does_not_hold_up_a_cancellation(scheduler, monkeypatch):
    monkeypatch.setattr(executor, "_WITHDRAWAL_SECONDS", 0.5)
    with worker(scheduler.address) as process, slow_job() as job:
        wait_until(receipts)
        process.send_signal(signal.SIGSTOP)
        assert tr.cancel("c.zarr").state == "cancelled"
        with pytest.raises(JobCancelledError):
            job.result(20)


def test_a_late_worker_of_another_version_is_named(scheduler, here):
    (here / "old/tilerank-0.0.1.dist-info").mkdir(parents=True)
    (here / "old/tilerank-0.0.1.dist-info/METADATA").write_text("Name: tilerank\nVersion: 0.0.1\n")
    with worker(scheduler.address), slow_job() as job:
        wait_until(receipts)
        with (
            worker(scheduler.address, PYTHONPATH=str(here / "old")),
            pytest.raises(ClusterError, match=r"has tilerank 0\.0\.1"),
        ):
            job.result(60)


def test_unlike_workers_stay_within_their_own_limits(scheduler):
    client, a = scheduler.client, tr.random((4000, 4000), seed=1)
    with worker(scheduler.address, "300MiB"), worker(scheduler.address, "1GiB", threads=2):
        client.wait_for_workers(2)
        with get_task_stream(client) as stream, ThreadPoolExecutor(2) as pool:
            jobs = [pool.submit((a @ a).save, name) for name in ("c.zarr", "d.zarr")]
            wide = (a[:, :8] @ a[:8]).compute()
            stored = [job.result() for job in jobs]
        limits = client.run(lambda dask_worker: dask_worker.memory_manager.memory_limit)
        for address, peak in client.run(peak_resident_memory).items():
            assert peak < 0.7 * limits[address]
    assert {task["worker"] for task in stream.data} == set(limits)
    scheduler.client.close()
    assert_product(wide[::97], a[::97, :8].compute(), a[:8].compute())
    assert_product(stored[1][::999].compute(), a[::999].compute(), a.compute())


def test_an_adaptive_cluster_starts_with_none_and_many_threads_share_little_memory(here):
    a = tr.random((3000, 3000), seed=1)
    with tr.local_cluster(0, "300MiB", threads=32) as client:
        client.cluster.adapt(minimum=0, maximum=1, interval="100ms", wait_count=100)
        stored = (a @ a).save("c.zarr")
        assert max(client.run(peak_resident_memory).values()) < 210 * MiB
    assert_product(stored[::999].compute(), a[::999].compute(), a.compute())


def test_a_worker_that_keeps_dying_costs_only_its_tiles(here):
    """More often than the three times after which Dask gives up on the tasks that it held."""
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 0}),
        tr.local_cluster(1, "400MiB", threads=1) as client,
        slow_job() as job,
    ):
        for least in (2, 6):
            wait_until(lambda least=least: receipts() >= least)
            os.kill(*client.run(os.getpid).values(), signal.SIGKILL)
        job.result(60)
    assert_product(zarr.open_array("c.zarr")[:], A, A.T)
