"""What the scheduler serves of a job. tests/manual/test_browser.py looks at the page itself."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import numpy as np
import psutil
import pytest
from distributed import Client, Event, LocalCluster, get_task_stream

import tilerank as tr
from servers import wait_until
from support import sample, small_tiles
from tilerank.cluster.remote import dashboard
from tilerank.errors import DoesNotFitError
from tilerank.units import MiB

pytestmark = pytest.mark.usefixtures("here")


def fetched(address):
    with build_opener(ProxyHandler({})).open(address, timeout=10) as answer:
        return answer.read().decode()


@contextmanager
def users_cluster(**scheduler):
    options = {"n_workers": 1, "threads_per_worker": 1, "memory_limit": "512MiB"}
    options |= {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        mock.patch.dict(os.environ),
        LocalCluster(**options, scheduler_kwargs=scheduler) as cluster,
        Client(cluster.scheduler_address) as client,
    ):
        yield client


def listening():
    return {c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"}


def held_up_kernel():
    def kernel(x, y):
        if x.min() >= 128:
            Event("go").wait()
        return x + y.T

    return tr.kernel_matrix(np.arange(256.0), kernel)


def test_a_job_on_a_users_own_cluster_is_shown_and_its_tasks_are_counted():
    def counted(dask_scheduler):
        return dask_scheduler.task_prefixes["write-tilerank"].states["memory"]

    with users_cluster() as client, small_tiles(64), ThreadPoolExecutor(1) as pool:
        ports, page = listening(), client.dashboard_link.replace("/status", "/tilerank")

        def state():
            return json.loads(fetched(f"{page}.json"))

        with get_task_stream(client) as stream:
            job = pool.submit(held_up_kernel().save, "<K>.zarr")
            try:
                wait_until(lambda: os.path.exists("<K>.zarr.tilerank-partial/status.json"))
                wait_until(lambda: tr.status("<K>.zarr").fraction == 0.5)
                wait_until(
                    lambda: [j["meter"]["share"] for j in state()["jobs"] if j["meter"]] == [0.5]
                )
                wait_until(lambda: client.run_on_scheduler(counted) > 0)
                (shown,), (worker,) = state()["jobs"], state()["workers"]
                assert tr.status("<K>.zarr").dashboard == page
            finally:
                Event("go").set()
            report = job.result().report
        assert len(stream.data) == report.tasks_run
        assert (shown["output"], shown["doing"]) == (str(report.path), "Stage 1 of 1: write")
        assert shown["meter"]["rate"].endswith("B/s")
        assert shown["meter"]["left"] > 0
        done = np.array(shown["tiles"]["done"])
        assert (done[: len(done) // 2] == 100).all()
        assert not done[len(done) // 2 :].any()
        assert (
            50 * MiB < worker["memory"] <= report.worker_peak_memory < worker["limit"] == 512 * MiB
        )
        with pytest.raises(DoesNotFitError):
            (tr.open(np.full((2, 2), 127, "i1")) * 2).save("wrong.zarr")
        assert [each["state"] for each in state()["jobs"]] == ["complete", "failed"]
        wait_until(
            lambda: not client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))
        )
        assert 'href="tilerank"' in fetched(client.dashboard_link)
        assert listening() == ports


def test_without_a_dashboard_the_job_runs_and_no_page_is_added():
    a = sample((50, 50))
    with users_cluster(dashboard=False) as client:
        assert np.allclose(tr.matmul(a, a).save("c.zarr"), a @ a)
        with pytest.raises(HTTPError, match="404"):
            fetched(client.dashboard_link.replace("/status", "/tilerank"))


def test_the_page_is_linked_and_keeps_only_the_latest_jobs(capsys):
    with tr.local_cluster(2, "384MiB", threads=1, dashboard_address="127.0.0.1:0") as client:
        page = capsys.readouterr().err.split()[-1]
        assert page.endswith("/tilerank")
        assert f'href="{page}"' in client._repr_html_()
        assert "<title>tilerank</title>" in fetched(page)
        for number in range(13):
            tr.random((2, 2)).save(f"{number}.zarr")
        jobs = json.loads(fetched(f"{page}.json"))["jobs"]
        assert len(jobs) == 11
        assert jobs[-1]["output"].endswith("12.zarr")
        a = tr.random((9000, 9000))
        assert "2 at once (up to 1 on each worker)" in str((a @ a).plan())


def test_the_page_follows_a_prefix_and_outlasts_a_failed_update(capfd):
    with users_cluster(http_prefix="pre") as client:
        page, send = dashboard.page_link(client), client.set_metadata
        assert page.endswith("/pre/tilerank")
        failures = [OSError()]

        def flaky(key, value):
            if failures:
                raise failures.pop()
            return send(key, value)

        with mock.patch.object(client, "set_metadata", flaky), dashboard.shown(client, dict, True):
            wait_until(lambda: json.loads(fetched(f"{page}.json"))["jobs"], 10)
        assert tr.compress(sample((600, 600)), "f.bllr", tol=0.5).error <= 0.5
    assert "Compute Failed" not in capfd.readouterr().err
