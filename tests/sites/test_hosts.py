"""A scheduler and two workers on hosts of their own, which share only an object store."""

import json
import sys

import numpy as np

import tilerank as tr
from servers import CREDENTIALS, s3_server, wait_until
from support import assert_product

IMPATIENT = {
    "DASK_DISTRIBUTED__COMM__TIMEOUTS__TCP": "11s",
    "DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "4s",
}
DASK = sys.executable, "-m", "dask"
SCHEDULER = "tcp://10.77.0.2:8786"
RECEIPTS = """
import s3fs, time
s3 = s3fs.S3FileSystem(use_listings_cache=False)
while not s3.glob("data/c.zarr.tilerank-partial/*/*/receipts/*"):
    time.sleep(0.1)
"""
FETCH = (
    "import numpy, zarr; numpy.save('c.npy', zarr.open_array('s3://data/c.zarr', mode='r')[::299])"
)


def test_a_worker_is_cut_off_in_mid_job(host, here):
    hub, head, *workers = hosts = [host() for _ in range(4)]
    for line in ("link add lan type bridge", "address add 10.77.0.1/24 dev lan", "link set lan up"):
        hub.ip(line)
    for number, other in enumerate(hosts[1:], 2):
        hub.ip(f"link add port{number} type veth peer name eth0 netns {other.name}")
        hub.ip(f"link set port{number} master lan up")
        other.ip(f"address add 10.77.0.{number}/24 dev eth0")
        other.ip("link set eth0 up")

    with s3_server("10.77.0.1", hub.prefix) as endpoint:
        for each in hosts:
            each.environment |= {**CREDENTIALS, **IMPATIENT, "AWS_ENDPOINT_URL": endpoint}
        hub.run(sys.executable, "-c", "import s3fs; s3fs.S3FileSystem().mkdir('data')")
        head.start(*DASK, "scheduler", "--host", "10.77.0.2", "--no-dashboard", own_disk=True)
        for each in workers:
            limits = "--nthreads", 1, "--memory-limit", "420MiB"
            each.start(*DASK, "worker", SCHEDULER, "--no-nanny", *limits, own_disk=True)
        on_cluster = f"--scheduler {SCHEDULER} --json"
        wait_until(
            lambda: len(json.loads(head.tilerank(f"doctor {on_cluster}").stdout)["processes"]) == 3
        )

        tr.convert(np.eye(9), "local.zarr")
        unseen = head.tilerank(f"convert local.zarr s3://data/x.zarr {on_cluster}", status=1)
        assert "cannot see" in unseen.stderr

        def traffic():
            counters = json.loads(head.run("ip", "-j", "-s", "link", "show", "eth0").stdout)
            return counters[0]["stats64"]["rx"]["bytes"] + counters[0]["stats64"]["tx"]["bytes"]

        head.tilerank(f"random s3://data/a.zarr --shape 6000x6000 --seed 1 {on_cluster}")
        head.tilerank(
            f"matmul s3://data/a.zarr s3://data/a.zarr -o s3://data/c.zarr --detach {on_cluster}"
        )
        hub.run(sys.executable, "-c", RECEIPTS)
        hub.ip("link set port4 down")

        def status():
            return json.loads(hub.tilerank("status s3://data/c.zarr --json").stdout)

        assert status()["state"] == "running"
        wait_until(lambda: status()["state"] == "complete", 120)
        hub.ip("link set port4 up")
        assert json.loads(head.tilerank(f"verify s3://data/c.zarr {on_cluster}").stdout)["ok"]
        assert traffic() < 10e6  # Each matrix has 144 MB.
        hub.run(sys.executable, "-c", FETCH)
    a = tr.random((6000, 6000), seed=1).compute()
    assert_product(np.load("c.npy"), a[::299], a)
