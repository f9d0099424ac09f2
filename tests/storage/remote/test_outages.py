"""A store that falls silent ends the job in time, and one that is only slow does not."""

import pickle
import time
from unittest import mock

import numcodecs
import numpy as np
import pytest
import zarr

import tilerank as tr
from servers import faulty_proxy, mute_server
from support import assert_product, sample
from tilerank import errors
from tilerank.storage.commit.journal import Journal
from tilerank.storage.fs import retry
from tilerank.storage.fs.paths import locate
from tilerank.storage.fs.remote import clients
from tilerank.units import GiB, MiB

A, B = sample((48, 20), seed=1), sample((20, 48), seed=2)


@pytest.fixture
def proxy(bucket, s3_endpoint):
    with faulty_proxy(s3_endpoint) as proxy:
        proxy.options = {"endpoint_url": proxy.endpoint}
        yield proxy


def place_at(protocol, endpoint, monkeypatch):
    if protocol == "http":
        return locate(f"{endpoint}/orange/x")
    if protocol == "s3":
        return locate("s3://orange/x", {"endpoint_url": endpoint})
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")  # That speaks only to Google.
    pytest.importorskip("gcsfs")
    return locate("gs://orange/x", {"endpoint_url": endpoint, "token": "anon", "project": "none"})


@pytest.mark.parametrize("protocol", ["s3", "gs", "http"])
def test_silence_is_an_error_and_never_absence(bucket, impatient, monkeypatch, protocol):
    impatient(0.3)
    with mute_server() as endpoint:
        place = place_at(protocol, endpoint, monkeypatch)
        calls = [place.entry, place.exists, lambda: place.get(""), lambda: place.fetch(0, 9)]
        if protocol != "http":  # More than the sockets hold, so that sending it never ends.
            calls += [lambda: place.put([("", [bytes(32 * MiB)])]), place.names]
        for call in calls:
            with pytest.raises(errors.StorageError, match="does not answer"):
                call()


@pytest.mark.parametrize("protocol", ["gs", "http"])
def test_each_status_is_told_apart(proxy, monkeypatch, protocol):
    place = place_at(protocol, proxy.endpoint, monkeypatch)
    proxy.fault = lambda *_: 416
    assert place.fetch(5, 9) == b""
    proxy.fault = lambda *_: 403
    with pytest.raises(errors.StorageError, match="credentials"):
        place.fetch(5, 9)
    assert len(proxy.requests) == 2
    proxy.fault = lambda *_: 503
    with pytest.raises(errors.StorageError, match="endpoint and the network"):
        place.entry()


@pytest.mark.stress
@pytest.mark.parametrize("reads", ["stall", None])
def test_a_job_ends_after_one_deadline_and_resumes(proxy, bucket, impatient, caplog, reads):
    a, write, began = tr.open(A), Journal.write, []

    def falling_silent(*arguments):
        receipt = write(*arguments)
        if not began:
            began.append(time.monotonic())
            impatient(2)
            proxy.fault = lambda method, path: "stall" if method == "PUT" else reads
        return receipt

    with (
        mock.patch.object(retry, "DEADLINE", 1.5),
        mock.patch.object(Journal, "write", falling_silent),
        pytest.raises(errors.StorageError, match=r"does not answer.*it resumes"),
    ):
        (a @ B).save(f"{bucket}/c", storage_options=proxy.options)
    assert time.monotonic() - began[0] < 10  # Each further deadline would add 4 seconds.
    assert sum("Waiting for s3://" in line for line in caplog.messages) == 1
    impatient(15)
    proxy.fault = lambda *_: None
    assert (a @ B).save(f"{bucket}/c", storage_options=proxy.options).report.tasks_resumed
    assert_product(zarr.open_array(f"{bucket}/c", mode="r")[:], A, B)


def test_reads_by_zarr_itself_have_the_same_limits(proxy, bucket, impatient):
    zarr.create_array(f"{bucket}/a", data=A, zarr_format=2, compressors=numcodecs.LZMA())
    place = locate(f"{bucket}/a", proxy.options)
    array = zarr.open_array(place.access.zarr_store(place.location), mode="r", zarr_format=2)
    array = pickle.loads(pickle.dumps(array))  # As on its way to a worker.
    assert np.array_equal(place.request("read", lambda *_: array[:]), A)
    impatient(0.3)
    proxy.fault = lambda *_: "half"
    with pytest.raises(errors.StorageError, match="does not answer"):
        place.request("read", lambda *_: array[:])


def test_slow_transfers_and_silent_copies_are_not_cut_off(proxy, bucket, impatient):
    place, data = locate(f"{bucket}/x", proxy.options), bytes(range(256)) * 2**15
    place.put([("", [b"first"])])
    impatient(0.8)
    proxy.fault = lambda *_: "slow"
    place.put([("", [data])])
    assert place.get("") == data
    proxy.fault = lambda method, path: time.sleep(2 * (method == "PUT"))
    place.copy_to(copy := locate(f"{bucket}/y", proxy.options))
    assert copy.entry().size == len(data)
    patient = {**proxy.options, "config_kwargs": {"read_timeout": 30}}
    locate(f"{bucket}/z", patient).put([("", [b"late"])])


def test_the_deadline_counts_from_the_first_failure():
    outcomes = iter([OSError(), None])

    def long_task():
        if error := next(outcomes):
            time.sleep(1.2 * retry.DEADLINE)
            raise error

    retry.retried(long_task, lambda error: True)


def test_a_retry_leaves_no_thread_local_for_the_collector():
    """Collecting one while a Dask worker's profiler takes a sample deadlocks Python 3.11.7."""
    with mock.patch("threading.local") as local:
        assert retry.retried(lambda: retry.retried(lambda: 1, bool), bool) == 1
    local.assert_not_called()


def test_a_copy_of_terabytes_takes_few_enough_parts(bucket):
    system, size, parts = locate(bucket).access.connect(bucket[5:])[0], 4000 * GiB, []

    async def call(method, *_, **options):
        parts.append(options.get("PartNumber", 0))
        return {"ContentLength": size, "UploadId": "1", "CopyPartResult": {"ETag": "1"}}

    with mock.patch.object(system, "_call_s3", call):
        clients.copy("s3", system, "bucket/x", "bucket/y", size, 1)
    assert 1000 < max(parts) <= 10_000
