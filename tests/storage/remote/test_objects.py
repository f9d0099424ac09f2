"""Inputs and outputs on a real S3 server, through a proxy where it has to fail."""

import errno
import json
import threading
import time
import traceback
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from unittest import mock

import dask.array as da
import dask.config
import numcodecs
import numpy as np
import pytest
import s3fs
import zarr

import tilerank as tr
from servers import SECRET, faulty_proxy, free_port
from support import (
    assert_product,
    covariance,
    interrupted_after,
    names,
    rebuild,
    relative_error,
    sample,
)
from tilerank import errors
from tilerank.storage.commit import locking
from tilerank.storage.commit.journal import Journal
from tilerank.storage.commit.workspace import Workspace
from tilerank.storage.fs import retry
from tilerank.storage.fs.failures import storage_errors
from tilerank.storage.fs.folder import LocalFolder
from tilerank.storage.fs.paths import locate
from tilerank.storage.fs.remote.url import Url

LOGIN = {"key": "another-dummy", "secret": SECRET}
A, B = sample((48, 20), seed=1), sample((20, 48), seed=2)


@pytest.fixture
def s3(bucket, s3_endpoint):
    return s3fs.S3FileSystem(endpoint_url=s3_endpoint, use_listings_cache=False)


@pytest.fixture
def proxy(bucket, s3_endpoint):
    with faulty_proxy(s3_endpoint) as proxy:
        proxy.options = {"storage_options": {"endpoint_url": proxy.endpoint, **LOGIN}}
        yield proxy


def listing(s3, bucket):
    return sorted({key.split("/")[1] for key in s3.find(bucket)})


def test_a_product_from_and_to_the_store_is_plain_zarr(s3, bucket):
    a, b = tr.convert(A, f"{bucket}/a.zarr"), tr.convert(B, f"{bucket}/in/b.zarr/")
    stored = (a @ b @ a).save(url := f"{bucket}/c.zarr")
    assert stored.report.path == url
    assert_product(zarr.open_array(url, mode="r")[:], A, B, A)
    assert_product(da.from_zarr(url).compute(), A, B, A)
    assert_product((a @ b).compute(scratch=f"{bucket}/tmp"), A, B)
    assert_product((a @ b).to_dask().compute(), A, B)
    assert tr.verify(url, a @ b, a, scratch=f"{bucket}/tmp").checksums == 2
    assert tr.info(url).complete
    assert tr.status(url).state == "complete"
    assert listing(s3, bucket) == ["a.zarr", "c.zarr", "in"]
    s3.rm_file(f"{url}/c/1/0")
    assert "c/1/0" in tr.info(url).status
    with pytest.raises(errors.DamagedError, match="c/1/0 is missing"):
        tr.open(url).compute()


def test_every_format_in_and_out(s3, bucket):
    values = A.copy()
    values[:16] = 0
    kinds = {
        "default": {"chunks": (16, 8)},
        "sharded": {"chunks": (8, 10), "shards": (16, 20)},
        "v2": {"zarr_format": 2, "order": "F"},
        "rare": {"zarr_format": 2, "compressors": numcodecs.LZMA()},
    }
    for name, options in kinds.items():
        array = zarr.create_array(f"{bucket}/{name}", data=values, **options)
        for source in (f"{bucket}/{name}", array):
            assert np.array_equal(tr.open(source)[::-2].compute(), values[::-2])
    zarr.open_group(f"{bucket}/group").create_array("x", data=values)
    assert np.array_equal(tr.open(f"{bucket}/group", key="x").compute(), values)
    for name, load in (("a.npy", np.load), ("a.txt", np.loadtxt)):
        stored = tr.convert(values, f"{bucket}/{name}")
        assert np.array_equal(stored[3:40, 2:].compute(), values[3:40, 2:])
        with s3.open(f"{bucket}/{name}") as file:
            assert np.array_equal(load(file), values)
    s3.pipe(f"{bucket}/default/c/1/0", b"")
    with pytest.raises(errors.DamagedError):
        tr.open(f"{bucket}/default").compute()


def test_factors(s3, bucket):
    points, w = covariance(120)
    factors = tr.compress(w, f"{bucket}/f", tol=1e-4, block=60, points=points)
    assert relative_error(rebuild(f"{bucket}/f"), w) <= 1e-4
    assert relative_error(factors.apply(w[0]), w @ w[0]) < 1e-3
    assert factors.report.bytes_after == s3.du(f"{bucket}/f")
    tr.convert(A, f"{bucket}/f", overwrite=True)
    assert not s3.exists(f"{bucket}/f/factors")


def test_refusals(s3, bucket):
    a = tr.convert(A, f"{bucket}/a.zarr")
    s3.pipe(f"{bucket}/notes/mine.txt", b"mine")
    before = s3.find(bucket)
    for dest, overwrite, message in (
        (f"{bucket}/a.zarr", True, "overlaps"),
        (f"{bucket}/a.zarr/inner", True, "overlaps"),
        (f"{bucket}/notes", True, "not a Zarr array"),
        (f"{bucket}/notes/mine.txt", False, "already exists"),
        (bucket, True, "inside a bucket"),
        ("s3://no-such-bucket/c.zarr", True, "bucket does not exist"),
        ("nosuch://bucket/c.zarr", True, "Cannot use nosuch"),
        (f"{bucket}/what?.zarr", True, "cannot hold a"),
        (f"http://me:x/{SECRET}@127.0.0.1/c.zarr", True, "^That URL seems to hold a password"),
    ):
        with pytest.raises(tr.TilerankError, match=message):
            a.save(dest, overwrite=overwrite)
    with pytest.raises(errors.NotFoundError):
        tr.open(f"{bucket}/a.zar")
    assert s3.find(bucket) == before


def test_a_job_resumes_unless_an_etag_has_changed(s3, bucket):
    zarr.create_array(source := f"{bucket}/a", data=A)
    for values, resumed in ((A, 2), (A + 1, 0)):
        with interrupted_after(2):
            tr.matmul(source, B).save(dest := f"{bucket}/c{resumed}")
        with pytest.raises(errors.IncompleteError):
            tr.open(dest)
        assert not s3.exists(dest)
        if not resumed:
            zarr.open_array(source)[:] = values
        assert tr.matmul(source, B).save(dest).report.tasks_resumed == resumed
        assert_product(zarr.open_array(dest, mode="r")[:], values, B)


@pytest.mark.stress
@pytest.mark.parametrize("old", [False, True])
def test_a_failure_at_each_change_of_the_swap_leaves_it_whole_or_absent(s3, bucket, old):
    a, b, dest, seen = A.round()[:20], B.round()[:, :9], f"{bucket}/c.zarr", set()
    request = Url.request

    def found():
        try:
            values = zarr.open_array(dest, mode="r")[:]
        except FileNotFoundError:
            with pytest.raises(errors.IncompleteError):
                tr.open(dest)
            return "absent"
        return "old" if np.array_equal(values, b) else np.array_equal(values, a @ b)

    for step in count():
        changes = count()

        def failing(self, action, call, step=step, changes=changes):
            swapping = action == "copy" or (action == "remove" and "partial" not in str(self))
            if (swapping or ("chunks/zarr.json" in str(self) and action == "remove")) and next(
                changes
            ) >= step:
                raise errors.StorageError("cut off")
            return request(self, action, call)

        locate(dest).remove()
        if old:
            tr.convert(b, dest)
        try:
            with mock.patch.object(Url, "request", failing):
                tr.matmul(a, b).save(dest, overwrite=old)
            break
        except errors.StorageError:
            seen.add(found())
        assert tr.matmul(a, b).save(dest, overwrite=old).report.tasks_run == 0
        assert (found(), listing(s3, bucket)) == (True, ["c.zarr"])
    assert seen == {"absent", True, *["old"] * old}


@pytest.mark.parametrize("remote", [False, True])
def test_a_task_that_runs_again_later_and_rounds_otherwise_changes_nothing(bucket, remote):
    write, dest = Journal.write, f"{bucket}/c.zarr" if remote else "c.zarr"

    def twice(self, *streams):
        blocks = [(top, left, values.copy()) for s in streams for top, left, values in s]
        receipt = write(self, blocks)
        write(self, [(top, left, values + 1) for top, left, values in blocks])
        return receipt

    with mock.patch.object(Journal, "write", twice):
        (tr.matmul(A, B) @ A).save(dest)
    assert_product(zarr.open_array(dest, mode="r")[:], A, B, A)
    assert tr.verify(dest).ok
    assert tr.info(dest).bytes_on_disk < 1.2 * A.nbytes


def test_passing_errors_are_retried(proxy, bucket):
    faults, last = iter([500, None, 503, "drop", None, "lose", None] * 10_000), set()

    def fault(method, path):  # No request fails twice in a row.
        last.symmetric_difference_update([(method, path)])
        return next(faults) if (method, path) in last else None

    proxy.fault = fault
    with mock.patch.object(retry, "DEADLINE", 5):
        a = tr.convert(A, f"{bucket}/a.zarr", **proxy.options)
        (a @ B).save(f"{bucket}/c.zarr", **proxy.options)
    assert_product(zarr.open_array(f"{bucket}/c.zarr", mode="r")[:], A, B)


def test_a_file_system_that_stumbles_is_tried_again():
    a, get_into, calls = tr.convert(A, "a.zarr"), LocalFolder.get_into, count()

    def stale(self, *arguments):
        if next(calls) in (0, 1, 5):
            with storage_errors("read"):
                raise OSError(errno.ESTALE, "Stale file handle")
        return get_into(self, *arguments)

    with mock.patch.object(LocalFolder, "get_into", stale):
        assert_product((a @ B).save("c.zarr").compute(), A, B)


@pytest.mark.parametrize("status", [403, 500])
def test_a_lasting_error_is_never_a_fill_value_and_shows_no_secret(s3, proxy, bucket, status):
    zarr.create_array(f"{bucket}/a", data=A, chunks=(24, 20))
    proxy.fault = lambda method, path: status if "/a/c/1/" in path else None
    with (
        dask.config.set(num_workers=1),
        pytest.raises(errors.StorageError, match="a/c/1/0") as caught,
    ):
        tr.convert(f"{bucket}/a", f"{bucket}/c", **proxy.options)
    stored = b"".join(map(s3.cat_file, s3.find(bucket))).decode("latin-1")
    shown = [*traceback.format_exception(caught.value), repr(tr.status(f"{bucket}/c")), stored]
    assert not [text for text in shown if SECRET in text]
    attempts = sum("/a/c/1/" in path for _, path in proxy.requests)
    assert (attempts == 1) == (status == 403)


def test_an_endpoint_that_does_not_answer(bucket):
    options = {"endpoint_url": f"http://user:{SECRET}@127.0.0.1:{free_port()}"}
    with pytest.raises(errors.StorageError, match="endpoint and the network") as caught:
        tr.open(f"{bucket}/a.zarr", storage_options=options)
    assert SECRET not in "".join(traceback.format_exception(caught.value))


def test_a_live_lease_refuses_a_second_writer_and_a_dead_one_runs_out(s3, bucket, monkeypatch):
    monkeypatch.setattr(locking, "LEASE", 1.0)
    dest, over = f"{bucket}/c.zarr", threading.Event()
    holder = Workspace(locate(dest))
    with holder.locked():
        beating = threading.Thread(
            target=lambda: [holder.renew() for _ in iter(partial(over.wait, 0.05), True)]
        )
        beating.start()
        with pytest.raises(errors.OutputBusyError):
            tr.convert(A, dest)
        over.set()
        beating.join()
        tr.convert(A, dest)
        with pytest.raises(errors.SupersededError):
            holder.renew()
    assert listing(s3, bucket) == ["c.zarr"]


def test_a_superseded_run_stops_and_touches_nothing(s3, bucket):
    dest, write = f"{bucket}/c.zarr", Journal.write
    lock, theirs = f"{dest}.tilerank-partial/lock", json.dumps({"renewed": 0}).encode()

    def usurping(self, *streams):
        s3.pipe(lock, theirs)
        return write(self, *streams)

    with mock.patch.object(Journal, "write", usurping), pytest.raises(errors.SupersededError):
        tr.matmul(A, B).save(dest)
    assert s3.cat_file(lock) == theirs
    assert not s3.exists(dest)
    assert tr.matmul(A, B).save(dest).report.tasks_resumed


def test_a_run_that_stalls_while_publishing_spares_its_successor(s3, bucket, monkeypatch):
    dest, entries = f"{bucket}/c.zarr", Url.entries
    monkeypatch.setattr(locking, "BEAT", 600)  # The stall stops its heartbeat too.
    later = mock.Mock(time=lambda: time.time() + 3600)

    def stalling(self):
        if str(self) == dest and Workspace(self).record.ready:
            monkeypatch.setattr(Url, "entries", entries)
            s3.rm(f"{dest}.tilerank-partial/lock")
            tr.convert(B, dest)
            monkeypatch.setattr("tilerank.storage.commit.workspace.time", later)
        return entries(self)

    monkeypatch.setattr(Url, "entries", stalling)
    with pytest.raises(errors.SupersededError):
        tr.convert(A, dest)
    assert np.array_equal(zarr.open_array(dest, mode="r")[:], B)


def test_a_protocol_with_real_folders(here):
    for values in (A, B):
        tr.convert(values, f"local://{here}/new/c.zarr", overwrite=True)
        assert np.array_equal(zarr.open_array("new/c.zarr")[:], values)
    assert names("new") == ["c.zarr"]


def test_reading_over_http(here, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    tr.convert(A, "a.zarr")
    np.save("a.npy", A)
    zarr.create_array("plain", data=A)
    handler = type("Quiet", (SimpleHTTPRequestHandler,), {"log_message": lambda *_: None})
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(handler, directory=here)) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        for name in ("a.zarr", "a.npy", "plain"):
            matrix = tr.open(f"http://127.0.0.1:{server.server_port}/{name}?token={SECRET}")
            assert SECRET not in repr(matrix)
            assert np.array_equal(matrix[5:].save(f"from-{name}.zarr").compute(), A[5:])
        server.shutdown()
