"""Azure's protocol, served by Azurite. `make test-azure` runs these."""

import subprocess
import sys
import traceback
from collections import Counter
from itertools import count
from unittest import mock

import numpy as np
import pytest
import zarr

import tilerank as tr
from servers import AZURE_KEY, azure_login, faulty_proxy, mute_server
from support import assert_product, sample
from tilerank import errors
from tilerank.storage.commit import locking
from tilerank.storage.commit.workspace import Workspace
from tilerank.storage.fs.paths import locate
from tilerank.units import MiB

adlfs = pytest.importorskip("adlfs", reason="`make test-azure` installs it")
A, B = sample((48, 20), seed=1), sample((20, 48), seed=2)
KILLED = """
import os, sys
import dask, tilerank as tr
from support import small_tiles
from tilerank.storage.commit.journal import Journal

def write(*arguments, write=Journal.write, turns=iter(range(9))):
    return write(*arguments) if next(turns) < 2 else os.kill(os.getpid(), 9)

Journal.write = write
with small_tiles(24, most=1), dask.config.set(num_workers=1):
    tr.matmul(sys.argv[1], sys.argv[2]).save(sys.argv[3])
"""


@pytest.fixture
def azure(container, azure_endpoint):
    login = azure_login(azure_endpoint)
    return adlfs.AzureBlobFileSystem(connection_string=login, use_listings_cache=False)


@pytest.fixture
def proxy(container, azure_endpoint):
    with faulty_proxy(azure_endpoint) as proxy:
        proxy.options = {"connection_string": azure_login(proxy.endpoint)}
        yield proxy


def in_full(container):
    return f"abfs://{container.removeprefix('az://')}@account.dfs.core.windows.net"


def test_reading_writing_and_overwriting(azure, container):
    zarr.create_array(f"{container}/a.zarr", data=A, chunks=(16, 8))
    a, b = tr.open(f"{container}/a.zarr"), tr.convert(B, f"{container}/b.npy")
    with azure.open(f"{container}/b.npy") as file:
        assert np.array_equal(np.load(file), B)
    (a @ b).save(dest := f"{container}/c.zarr")
    assert_product(zarr.open_array(dest, mode="r")[:], A, B)
    with pytest.raises(errors.OutputExistsError):
        (b @ a).save(dest)
    (b @ a).save(dest, overwrite=True)
    assert_product(zarr.open_array(dest, mode="r")[:], B, A)
    assert tr.verify(dest, b, a).ok
    assert {key.split("/")[1] for key in azure.find(container)} == {"a.zarr", "b.npy", "c.zarr"}
    assert locate(f"{container}/b.npy").fetch(10**6, 10**6 + 9) == b""
    azure.pipe(f"{dest}/c/0/0", b"")
    with pytest.raises(errors.DamagedError):
        tr.open(dest).compute()


def test_a_killed_job_resumes(container, request):
    urls = [f"{container}/{name}" for name in "abc"]
    tr.convert(A, urls[0]), tr.convert(B, urls[1])
    tests = request.config.rootpath / "tests"
    assert subprocess.run([sys.executable, "-c", KILLED, *urls], cwd=tests).returncode == -9
    assert tr.matmul(*urls[:2]).save(urls[2]).report.tasks_resumed == 2
    assert_product(zarr.open_array(urls[2], mode="r")[:], A, B)


def test_the_lease(azure, container, proxy, monkeypatch):
    monkeypatch.setattr(locking, "LEASE", 1.0)
    holder = Workspace(locate(dest := f"{container}/c.zarr"))
    with holder.locked():
        proxy.fault = lambda method, path: holder.renew()
        with pytest.raises(errors.OutputBusyError):
            tr.convert(A, dest, storage_options=proxy.options)
        tr.convert(A, dest)
        with pytest.raises(errors.SupersededError):
            holder.renew()
    proxy.fault = lambda *_: None
    lock = locate(f"{container}/lock", proxy.options)
    assert lock.put_if(b"mine", None)
    assert not lock.put_if(b"second", None)
    proxy.fault = lambda method, _: azure.pipe(str(lock), b"rival") if method == "PUT" else None
    assert not lock.put_if(b"renewed", b"mine")
    assert lock.get("") == b"rival"


def test_two_containers(azure, container):
    azure.mkdir(second := f"{container}-two")
    one, two = (f"{in_full(name)}/m.npy" for name in (container, second))
    a, b = tr.convert(A, one), tr.convert(B.T, two)
    assert str(locate(one)) == one
    stored = (a @ b.T).save(f"{in_full(second)}/c.zarr", scratch=f"{in_full(container)}/tmp")
    assert_product(stored.compute(), A, B)
    for dest, message in (
        (f"{container}/m.npy", "overlaps"),
        (f"{container}/m#2.npy", "a #"),
        (one.replace("@account", "@other"), "names the account other"),
    ):
        with pytest.raises(errors.ArgumentError, match=message):
            a.save(dest, overwrite=True)


@pytest.mark.parametrize("ending", ["success", "failed", "pending"])
def test_a_pending_copy_is_awaited(container, proxy, impatient, ending):
    source, polls = locate(f"{container}/x", proxy.options), count()
    source.put([("", [b"content"])])
    impatient(0.3 if ending == "pending" else 5)

    def edit(method, path, headers):
        if "x-ms-copy-status" in headers:
            headers["x-ms-copy-status"] = "pending" if next(polls) < 3 else ending
        return headers

    proxy.edit = edit
    if ending == "success":
        source.copy_to(locate(f"{container}/y", proxy.options))
    else:
        with pytest.raises(errors.StorageError, match=r"ended as failed|no progress"):
            source.copy_to(locate(f"{container}/y", proxy.options))
    assert next(polls) > 3


def test_a_copy_left_pending_by_an_earlier_run_is_aborted(container):
    source, target = locate(f"{container}/x"), locate(f"{container}/y")
    source.put([("", [b"content"])])
    source.copy_to(target)
    refusal = type("Refusal", (Exception,), {"error_code": "PendingCopyOperation"})
    with (
        mock.patch.object(source.access.connect("x")[0], "cp_file", side_effect=[refusal, None]),
        mock.patch("azure.storage.blob.aio.BlobClient.abort_copy", mock.AsyncMock()) as abort,
    ):
        source.copy_to(target)
    abort.assert_awaited_once()


def test_passing_errors_are_retried(container, proxy):
    seen, faults = Counter(), iter([503, "drop", "lose"] * 1000)
    proxy.fault = lambda *key: seen.update([key]) or (next(faults) if seen[key] == 1 else None)
    stored = tr.convert(A, f"{container}/a.npy", storage_options=proxy.options)
    assert np.array_equal(stored.compute(), A)


def test_silence_is_an_error(container, proxy, impatient, here):
    (place := locate(f"{container}/x", proxy.options)).put([("", [bytes(MiB)])])
    impatient(0.3)
    proxy.fault = lambda *_: "half"
    with pytest.raises(errors.StorageError, match="does not answer"):
        place.get("")
    proxy.fault = lambda *_: "garble"  # aiohttp may then wait for ever, with no connection.
    with pytest.raises(errors.StorageError):
        place.parents[0].names()
    (here / "large").write_bytes(bytes(32 * MiB))
    with mute_server() as endpoint:
        place = locate(f"{container}/x", {"connection_string": azure_login(endpoint)})
        for call in (place.entry, place.names, lambda: place.upload(here / "large")):
            with pytest.raises(errors.StorageError, match="does not answer") as caught:
                call()
            assert AZURE_KEY not in "".join(traceback.format_exception(caught.value))
