"""One writer at a time, on file systems whose locks do not reach every host."""

import errno
import json
import threading
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import tilerank as tr
from support import interrupted_after, names, sample, small_tiles
from tilerank import errors
from tilerank.storage.commit import locking
from tilerank.storage.commit.workspace import Workspace

A = sample((48, 20))


@pytest.fixture(autouse=True, params=["ENOSYS", "localflock", "local_lock=all"])
def weak_locks(request, here, monkeypatch):
    """`flock` either fails, or succeeds for everyone, as it does on different hosts."""
    failure = OSError(errno.ENOSYS, "Not implemented") if request.param == "ENOSYS" else None
    mounts = [("/", "rw"), (str(here), f"rw,{request.param}")]
    table = [SimpleNamespace(mountpoint=point, opts=options) for point, options in mounts]
    monkeypatch.setattr("fcntl.flock", mock.Mock(side_effect=failure))
    monkeypatch.setattr("psutil.disk_partitions", lambda all: table)
    monkeypatch.setattr(locking, "BEAT", 0.1)
    monkeypatch.setattr(locking, "LEASE", 1.0)


def test_a_live_writer_keeps_out_a_second_and_a_silent_one_is_superseded(here):
    holder, over = Workspace(here / "c.zarr"), threading.Event()

    def beat():
        while not over.wait(0.05):
            holder.renew()

    with holder.locked():
        (beating := threading.Thread(target=beat, daemon=True)).start()
        with pytest.raises(errors.OutputBusyError):
            tr.convert(A, "c.zarr")
        over.set()
        beating.join()
        tr.convert(A, "c.zarr")
        with pytest.raises(errors.SupersededError):
            holder.renew()
    assert names() == ["c.zarr"]


def test_a_job_resumes_after_a_writer_on_another_host_has_died():
    with small_tiles(24, most=1):
        with interrupted_after(2):
            tr.matmul(A, A.T).save("c.zarr")
        lease = {"host": "elsewhere", "renewed": time.time()}
        Path("c.zarr.tilerank-partial/lock").write_text(json.dumps(lease))
        stored = tr.matmul(A, A.T).save("c.zarr")
    assert stored.report.tasks_resumed == 2
    assert np.allclose(stored.compute(), A @ A.T)
