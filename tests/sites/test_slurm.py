"""Submitting through a real one-node Slurm."""

import json
import os
import socket
import tempfile
from pathlib import Path

import pytest
import zarr

import tilerank as tr
from servers import wait_until
from support import assert_product

CONFIGURATION = """
ClusterName=test
SlurmctldHost={node}(127.0.0.1)
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={root}/munge.socket
StateSaveLocation={root}
SlurmdSpoolDir={root}
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0
SlurmdParameters=config_overrides
ReturnToService=2
NodeName={node} NodeAddr=127.0.0.1 CPUs=2 RealMemory=4096
PartitionName=main Nodes=ALL Default=YES State=UP
"""
CLUSTER = """
class: dask_jobqueue.SLURMCluster
options: {{cores: 1, memory: 512MiB, walltime: "00:10:00", queue: {queue}, log_directory: logs}}
{size}
"""


@pytest.fixture
def node(host, here):
    with tempfile.TemporaryDirectory(dir="/tmp") as root:  # A socket's path must be short.
        node, key = host(), Path(root, "key")
        # Slurm resolves only address families for which some address is not loopback's own.
        node.ip("address add 10.9.9.9/32 dev lo")
        key.write_bytes(os.urandom(128))
        key.chmod(0o600)
        name = socket.gethostname().partition(".")[0]
        Path(root, "slurm.conf").write_text(CONFIGURATION.format(node=name, root=root))
        node.environment["SLURM_CONF"] = f"{root}/slurm.conf"
        files = (f"--{name}-file={root}/munge.{name}" for name in ("pid", "log", "seed"))
        node.start("munged", "-Ff", f"--key-file={key}", f"--socket={root}/munge.socket", *files)
        wait_until(Path(root, "munge.socket").exists)
        node.start("slurmctld", "-D")
        node.start("slurmd", "-D", "-N", name)
        wait_until(lambda: "idle" in node.run("sinfo", status=None).stdout)
        yield node


def test_jobs_run_in_the_queue_and_leave_it_empty(node, here):
    a = tr.random((3000, 3000), seed=1).save("a.zarr")

    def queued():
        return node.run("squeue", "--noheader", "--states=PENDING,RUNNING").stdout.splitlines()

    Path("wrong.yaml").write_text(CLUSTER.format(queue="absent", size="workers: 2"))
    refused = node.tilerank("matmul a.zarr a.zarr -o c.zarr --cluster wrong.yaml", status=2)
    assert "partition" in refused.stderr

    Path("fixed.yaml").write_text(CLUSTER.format(queue="main", size="workers: 2"))
    node.tilerank("matmul a.zarr a.zarr -o c.zarr --cluster fixed.yaml --detach")
    wait_until(lambda: len(queued()) == 2)
    listening = set()

    def is_complete():
        lines = node.run("ss", "-Hltnp").stdout.splitlines()
        listening.update(line.split()[3] for line in lines if "python" in line)
        return tr.status("c.zarr").state == "complete"

    wait_until(is_complete)
    assert len(listening) >= 5
    assert all(address.startswith("127.0.0.1:") for address in listening)
    wait_until(lambda: not queued() and not list(Path(tempfile.gettempdir()).glob("tilerank-*")))
    assert_product(zarr.open_array("c.zarr")[::299], a[::299].compute(), a.compute())

    Path("adaptive.yaml").write_text(CLUSTER.format(queue="main", size="adapt: {maximum: 2}"))
    done = node.tilerank(
        "compress a.zarr -o f.bllr --rank 4 --block 500 --cluster adaptive.yaml --json"
    )
    assert json.loads(done.stdout)["ranks"] == [[4] * 6] * 6
    assert not queued()
