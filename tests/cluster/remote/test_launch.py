"""Starting and reaching clusters: what listens where, TLS, GPUs, and failures before any work."""

import ipaddress
import json
import os
import signal
import subprocess
import sys
import urllib.request

import dask.config
import numpy as np
import psutil
import pytest
import zarr
from distributed import Security, get_task_stream

import tilerank as tr
from servers import free_port
from support import (
    DOUBLES,
    assert_product,
    covariance,
    names,
    need_cupy_on_host,
    rebuild,
    relative_error,
    run,
    sample,
)
from tilerank.cluster.gpu import card
from tilerank.cluster.remote import launch
from tilerank.cluster.remote.cluster_file import ClusterFile
from tilerank.errors import ClusterError, DeviceError

A = sample((60, 60))


def listeners():
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    sockets = (found for process in family for found in process.net_connections())
    return {found.laddr for found in sockets if found.status == "LISTEN"}


def test_a_local_cluster_is_on_loopback_with_tls_and_leaves_nothing(bucket, here, capsys):
    keys, settings = Security.temporary(), {"distributed.comm.require-encryption": True}
    (here / "key.pem").write_text(keys.tls_client_key + keys.tls_client_cert)
    for name in ("ca-file", "client.cert", "scheduler.cert", "worker.cert"):
        settings[f"distributed.comm.tls.{name}"] = str(here / "key.pem")
    before, environment = listeners(), dict(os.environ)
    with dask.config.set(settings), tr.local_cluster(workers=1, memory="512MiB") as client:
        assert client.scheduler.address.startswith("tls://")
        assert len(opened := listeners() - before) >= 4
        assert all(ipaddress.ip_address(address.ip).is_loopback for address in opened)
        assert client.dashboard_link.replace("/status", "/tilerank") in capsys.readouterr().err
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        assert b"Bokeh" in direct.open(client.dashboard_link).read()
        a = tr.convert(A, f"{bucket}/a.zarr")
        assert tr.verify((a @ a).save(f"{bucket}/c.zarr")).ok
        assert list(tr.doctor().processes) == ["local", *client.nthreads()]
        assert list(client.run(signal.getsignal, signal.SIGINT).values()) == [signal.SIG_IGN]
    assert (listeners(), dict(os.environ)) == (before, environment)
    assert_product(zarr.open_array(f"{bucket}/c.zarr", mode="r")[:], A, A)


def test_each_gpu_gets_one_worker_and_only_those_compute(here, monkeypatch):
    need_cupy_on_host()
    monkeypatch.setenv("PYTHONPATH", str(DOUBLES))
    monkeypatch.syspath_prepend(DOUBLES)  # Which spawned workers inherit.
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    monkeypatch.setattr(card, "has_cupy", lambda: True)
    with pytest.raises(DeviceError, match="1 GPUs for 2 workers"):
        tr.local_cluster(2, device="gpu")
    a, (_, w) = sample((900, 900)), covariance(200)
    with tr.local_cluster(0, "3GiB", gpu_memory="64MiB") as client:
        client.cluster.scale(2)
        client.wait_for_workers(2)
        seen = client.run(os.getenv, "CUDA_VISIBLE_DEVICES")
        assert sorted(seen.values()) == ["", "3"]
        with get_task_stream() as stream:
            report = tr.matmul(a, a).save("c.zarr", device="gpu", gpu_memory="2MiB").report
            factors = tr.compress(w, "f.bllr", tol=1e-5, block=100)
        assert_product(tr.matmul(a, a.T).compute(), a, a.T)
        monkeypatch.setattr(card, "has_cupy", lambda: False)
        assert "Host" in str(tr.doctor().processes[max(seen, key=seen.get)])
    computing = (t for t in stream.data if "multiply" in str(t["key"]) or "factor" in str(t["key"]))
    assert {seen[task["worker"]] for task in computing} == {"3"}
    assert report.device == factors.report.device == "gpu"
    assert "of 64 MiB" in str(factors.report.plan)
    assert_product(zarr.open_array("c.zarr")[:], a, a)
    assert relative_error(rebuild("f.bllr"), w) <= 1e-5


def test_a_script_without_a_main_guard_fails_at_once_and_briefly(here):
    (here / "job.py").write_text("import tilerank as tr\n\nwith tr.local_cluster(2):\n    pass\n")
    done = subprocess.run([sys.executable, "job.py"], capture_output=True, text=True)
    assert '`if __name__ == "__main__":`' in done.stderr.splitlines()[-1]
    assert len(done.stderr.splitlines()) < 15


def test_an_unreachable_scheduler(here, monkeypatch):
    monkeypatch.setattr(launch, "_CONNECT_SECONDS", 0.5)
    for where, message in (
        (f"tcp://127.0.0.1:{free_port()}", "Cannot reach the Dask scheduler"),
        ("scheduler.json", "no scheduler file"),
        ("nonsense://x", "Cannot reach"),
    ):
        with pytest.raises(ClusterError, match=message):
            launch.connect(where, quiet=True)
        assert_product(tr.matmul(A, A).compute(), A, A)


@pytest.mark.parametrize("options", [{"workers": -1}, {"memory": "100MiB"}, {"threads": 0.5}])
def test_arguments_that_cannot_work(options):
    with pytest.raises(ValueError, match="Give"):
        tr.local_cluster(**options)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "names no cluster class"),
        ("class: os.system", "not a Dask cluster class"),
        ("class: absent.SomeCluster", "install its package"),
        ("class: distributed.LocalCluster\ncores: 2", "go under options"),
        ("class: distributed.LocalCluster\nworkers: many", "whole number"),
        ("class: distributed.LocalCluster\noptions: {password: 'hunter2", r"line 2 (?!.*hunter2)"),
        ("class: distributed.LocalCluster\nworkers: 1\nadapt: {}", "Keep one"),
        ("#" * 2**21, "limit of 1 MiB"),
        ("class: distributed.LocalCluster\noptions: {worker_extra_args: 3}", "must be a list"),
        ("class: ..LocalCluster", "not a Dask cluster class"),
        ("class: distributed.LocalCluster\noptions: {n_worker: 1}", "Did you mean 'n_workers'"),
        ("class: dask_jobqueue.SLURMCluster\noptions: {waltime: 1}", "Did you mean 'walltime'"),
        ("class: dask_jobqueue.SLURMCluster\nadapt: {maximum_job: 1}", "mean 'maximum_jobs'"),
        ("class: distributed.LocalCluster\nadapt: {maximun: 1}", "'maximun' under adapt"),
        ("class: distributed.LocalCluster\nworkers: !!int many", "is not YAML"),
        ("class: distributed.LocalCluster\nadapt: {maximum: many}", "must be a number"),
    ],
    ids=range(16),
)
def test_a_faulty_cluster_file(here, text, message):
    (here / "cluster.yaml").write_text(text)
    with pytest.raises(tr.TilerankError, match=message):
        ClusterFile.read("cluster.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_cluster_file_as_editors_save_it(here, encoding):
    fields = {"class": "dask_jobqueue.PBSCluster", "options": {"queue": "größe"}, "workers": 2}
    yaml = "class: dask_jobqueue.PBSCluster\r\noptions:\r\n  queue: größe\r\nworkers: 2\r\n"
    for text in (yaml, json.dumps(fields, indent="\t")):
        (here / "cluster").write_bytes(text.encode(encoding))
        found = ClusterFile.read("cluster")
        assert (found.kind.__name__, found.options, found.workers) == (
            "PBSCluster",
            {"queue": "größe"},
            2,
        )


@pytest.mark.parametrize("text", ["4:00:00", "2026-13-01", "2026-12-01", "2026_12_01", "0123"])
def test_an_unquoted_time_date_or_account_stays_text(here, text):
    (here / "c.yaml").write_text(f"class: dask_jobqueue.PBSCluster\noptions:\n  walltime: {text}")
    assert ClusterFile.read("c.yaml").options == {"walltime": text}


def test_a_queue_s_scheduler_is_on_loopback_unless_told_otherwise():
    from dask_jobqueue import SLURMCluster

    def listening(**options):
        return ClusterFile(SLURMCluster, options, 1, None)._on_loopback()["scheduler_options"]

    assert listening()["host"] == "127.0.0.1"
    assert "host" not in listening(interface="ib0")
    assert listening(interface="ib0")["dashboard_address"].startswith("127.0.0.1:")
    assert listening(scheduler_options={"dashboard_address": ":1"})["dashboard_address"] == ":1"


@pytest.mark.parametrize("more", ["", ", processes: false"])
def test_the_command_line_starts_the_cluster_of_a_file(here, more):
    np.save("a.npy", A)
    options = f"{{n_workers: 1, threads_per_worker: 1, memory_limit: 400MiB{more}}}"
    (here / "cluster.yaml").write_text(f"class: distributed.LocalCluster\noptions: {options}")
    done = run("matmul", "a.npy", "a.npy", "-o", "c.npy", "--cluster", "cluster.yaml")
    assert "Dashboard: http://127.0.0.1:" in done.stderr
    assert_product(np.load("c.npy"), A, A)
    assert names() == ["a.npy", "c.npy", "cluster.yaml"]
