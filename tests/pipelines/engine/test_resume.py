"""A result is whole or absent, and the same call resumes."""

import errno
import os
import shutil
import signal
import stat
from itertools import count
from pathlib import Path
from unittest import mock

import dask.config
import numpy as np
import pytest
import zarr

import tilerank as tr
from support import assert_product, interrupted_after, names, sample, small_strips, small_tiles
from tilerank.errors import IncompleteError, InputChangedError, StorageError
from tilerank.storage.commit import publishing
from tilerank.storage.commit.journal import Journal
from tilerank.storage.fs import stamp

A, B = sample((96, 40), seed=1), sample((40, 96), seed=2)


@pytest.fixture(autouse=True)
def nine_tiles(here):
    with small_tiles():
        yield


def test_only_unfinished_tiles_are_redone():
    with interrupted_after(4):
        tr.matmul(A, B).save("c.zarr")
    assert names() == ["c.zarr.tilerank-partial"]
    with pytest.raises(IncompleteError, match="resume"):
        tr.open("c.zarr")
    assert not tr.info("c.zarr").complete
    assert "16 of 36 chunks" in str(tr.info("c.zarr"))
    stored = tr.matmul(A.copy(), B.copy()).save("c.zarr", memory="300MiB")
    assert (stored.report.tasks_resumed, stored.report.tasks_run) == (4, 5)
    assert_product(stored.compute(), A, B)
    assert names() == ["c.zarr"]


def test_other_tiles_reuse_the_same_chunks():
    with interrupted_after(3), dask.config.set(num_workers=1):
        tr.matmul(A, A.T).save("c.zarr")
    with small_tiles(most=1):
        stored = tr.matmul(A, A.T).save("c.zarr")
    assert stored.report.tasks_resumed == 12
    assert_product(stored.compute(), A, A.T)


@pytest.mark.parametrize("tiles", [2, 8, 14])
def test_every_stage_resumes_from_its_scratch(tiles):
    np.savetxt("a.txt", A)
    lazy = tr.open("a.txt") @ B @ A
    with interrupted_after(tiles):
        lazy.save("c.npy", scratch="fast")
    assert lazy.save("c.npy", scratch="fast").report.tasks_resumed == tiles
    assert_product(np.load("c.npy"), A, B, A)
    assert (names(), names("fast")) == (["a.txt", "c.npy", "fast"], [])


def test_damage_to_unfinished_work_is_redone(here):
    with interrupted_after(4), dask.config.set(num_workers=1):
        tr.matmul(A, B).save("c.zarr")
    next(here.rglob("chunks/c/0/0-*")).write_bytes(next(here.rglob("chunks/c/0/1-*")).read_bytes())
    next(here.rglob("receipts/0-2")).write_text("[[0, 2")
    stored = tr.matmul(A, B).save("c.zarr")
    assert stored.report.tasks_resumed == 2
    assert_product(stored.compute(), A, B)


def rewrite_zarr(values):
    zarr.create_array("a", data=values, overwrite=True)
    return "a"


def rewrite_npy(values):
    np.save("a.npy", values)
    os.utime("a.npy", ns=(0, 10**18 + int(1000 * values[0, 0])))
    return "a.npy"


@pytest.mark.parametrize(
    "write", [np.copy, rewrite_zarr, rewrite_npy, lambda v: tr.open(v).save("a", overwrite=True)]
)
def test_a_changed_input_starts_again_and_says_so(write, caplog):
    lazy = tr.matmul(write(A), B)
    with interrupted_after(4):
        lazy.save("c.zarr", scratch="fast")
    stored = tr.matmul(write(A + 1), B).save("c.zarr", progress=False)
    assert stored.report.tasks_resumed == 0
    assert "inputs or options changed" in caplog.text
    assert_product(stored.compute(), A + 1, B)
    assert names("fast") == []


def test_changed_options_start_again():
    square = sample((96, 96))
    with interrupted_after(4):
        tr.matmul(square, square).save("c.zarr")
    with interrupted_after(4):
        tr.matmul(square, square, "f4").save("c.zarr")
    stored = tr.matmul(tr.open(square).T, square, "f4").save("c.zarr")
    assert stored.report.tasks_resumed == 0
    assert_product(stored.compute(), square.T, square, dtype="f4")


def test_an_input_that_changes_during_the_job_is_never_committed():
    a, write = A.copy(), Journal.write

    def meddling(self, blocks):
        a[0, 0] += 1
        return write(self, blocks)

    with mock.patch.object(Journal, "write", meddling), pytest.raises(InputChangedError):
        tr.matmul(a, B).save("c.zarr")
    assert names() == []


def test_a_full_disk_keeps_the_old_result_and_the_finished_tiles():
    tr.convert(A, "c.zarr")
    fsync, calls = os.fsync, count()

    def filling(descriptor):
        if next(calls) > 45:
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    with mock.patch("os.fsync", filling), pytest.raises(StorageError, match="Free some space"):
        tr.matmul(A, B).save("c.zarr", overwrite=True)
    assert np.array_equal(zarr.open_array("c.zarr")[...], A)
    stored = tr.matmul(A, B).save("c.zarr", overwrite=True)
    assert stored.report.tasks_resumed > 0
    assert_product(stored.compute(), A, B)


def test_data_is_synced_before_it_gets_its_name_and_its_receipt():
    synced, unsynced_folders, fsync, replace = set(), set(), os.fsync, os.replace

    def syncing(descriptor):
        status = os.fstat(descriptor)
        synced.add((status.st_ino, status.st_size))
        if stat.S_ISDIR(status.st_mode):
            unsynced_folders.discard(status.st_ino)
        fsync(descriptor)

    def renaming(source, target):
        if Path(target).name == "status.json":  # It is no part of the result.
            return replace(source, target)
        status = os.stat(source)
        assert stat.S_ISDIR(status.st_mode) or (status.st_ino, status.st_size) in synced
        if "chunks/c/" not in str(target):
            assert not unsynced_folders
        replace(source, target)
        return unsynced_folders.add(Path(target).parent.stat().st_ino)

    with mock.patch.multiple(os, fsync=syncing, replace=renaming), dask.config.set(num_workers=1):
        tr.matmul(A, B).save("c.zarr")
    assert len(synced) > 36
    assert not unsynced_folders


def killed_at(step, call):
    """Run `call` in a child that gets SIGKILL just before its nth change to the file system."""
    if not (child := os.fork()):
        steps = count()

        def fatal(function):
            def wrapper(*arguments, **options):
                if next(steps) == step:
                    os.kill(os.getpid(), signal.SIGKILL)
                return function(*arguments, **options)

            return wrapper

        for name in ("mkdir", "replace", "rename", "unlink", "rmdir"):
            setattr(os, name, fatal(getattr(os, name)))
        publishing.exchange = fatal(publishing.exchange)
        try:
            call()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return bool(status)


@pytest.mark.stress
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    ("dest", "old", "swaps"),
    [
        ("c.zarr", False, True),
        ("c.zarr", True, True),
        ("c.zarr", True, False),
        ("c.npy", True, True),
    ],
)
def test_kill_9_before_every_change_to_the_file_system(dest, old, swaps, monkeypatch):
    a, b = A[:40].round(), B[:, :16].round()
    if not swaps:
        monkeypatch.setattr(publishing, "exchange", lambda *_: False)

    def job():
        return tr.matmul(a, b).save(f"out/{dest}", overwrite=old)

    def found():
        path = Path("out", dest)
        if not path.exists():
            return "absent"
        values = np.load(path) if dest.endswith("npy") else zarr.open_array(path)[...]
        return (
            "old" if np.array_equal(values, b) else "new" if np.array_equal(values, a @ b) else ""
        )

    seen = []
    for step in count():
        shutil.rmtree("out", ignore_errors=True)
        if old:
            tr.convert(b, f"out/{dest}")
        if not killed_at(step, job):
            break
        seen.append(found())
        if seen[-1] == "new" and not old and not list(Path("out").rglob("job.json")):
            with pytest.raises(FileExistsError):  # The job had finished.
                job()
        else:
            job()
        assert (found(), names("out")) == ("new", [dest])
    assert len(seen) > 25
    assert set(seen) == {"new", "old" if old else "absent", *(() if swaps else ["absent"])}
    assert swaps or seen.count("absent") == 1


@pytest.mark.stress
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_kill_9_before_every_change_that_a_compression_makes():
    def job():
        return tr.compress(A[:40, :40], "out/f", tol=1e-2, block=20, overwrite=True)

    wanted, seen = job().compute(), set()
    for step in count():
        tr.convert(B, "out/f", overwrite=True)
        if not killed_at(step, job):
            break
        found = tr.open("out/f").compute()
        seen.add("old" if np.array_equal(found, B) else np.array_equal(found, wanted))
        assert "error" in repr((factors := job()).report)
        assert np.array_equal(factors.compute(), wanted)
        assert names("out") == ["f"]
    assert seen == {"old", True}


def test_an_input_that_was_swapped_and_put_back_starts_again():
    np.save("a.npy", A)
    np.save("other.npy", A + 1)
    write = Journal.write

    def swapping(self, blocks):
        if Path("other.npy").exists():
            os.rename("a.npy", "kept.npy")
            os.rename("other.npy", "a.npy")
        return write(self, blocks)

    with (
        mock.patch.object(Journal, "write", swapping),
        dask.config.set(num_workers=1),
        interrupted_after(5),
    ):
        tr.matmul("a.npy", B).save("c.zarr")
    os.replace("kept.npy", "a.npy")
    assert_product(tr.matmul("a.npy", B).save("c.zarr").compute(), A, B)


def mapped_npy(values):
    np.save("a.npy", values)
    return "a.npy", "a.npy", 128


def mapped_zarr(values):
    zarr.create_array("a", data=values, chunks=values.shape, compressors=None)
    return "a", "a/c/0/0", 0


@pytest.mark.parametrize("write", [mapped_npy, mapped_zarr])
@pytest.mark.parametrize(
    "job",
    [
        lambda a: tr.matmul(a, B).save("c.zarr").report,
        lambda a: tr.convert(a, "c.zarr").report,
        lambda a: tr.top_k(a, k=3, dest="c.zarr"),
        lambda a: tr.similarity_map(a, a).save("c.zarr").report,
    ],
)
def test_a_change_that_keeps_the_files_times_starts_again(write, job, caplog):
    path, file, offset = write(A)
    mapped = np.memmap(file, A.dtype, "r+", offset, A.shape)
    with mock.patch.object(stamp, "files_under", return_value=[]):  # No time ever changes.
        for _ in range(2):
            with interrupted_after(1), dask.config.set(num_workers=1):
                job(path)
        assert not caplog.text
        mapped[0, 0] += 1
        assert job(path).tasks_resumed == 0
    assert "inputs or options changed" in caplog.text


def test_a_change_to_what_no_finished_tile_has_read_costs_nothing():
    np.save("a.npy", A)
    mapped = np.load("a.npy", "r+")
    with mock.patch.object(stamp, "files_under", return_value=[]):
        with interrupted_after(2), dask.config.set(num_workers=1):
            tr.matmul("a.npy", B).save("c.zarr")
        mapped[-1] = 7
        stored = tr.matmul("a.npy", B).save("c.zarr")
    assert stored.report.tasks_resumed == 2
    assert_product(stored.compute(), np.array(mapped), B)


@pytest.mark.stress
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_kill_9_at_every_step_of_a_reduction_and_a_fused_product():
    np.save("a.npy", values := A[:32].round())
    a, centred = tr.open("a.npy"), (values - values.max(axis=0))[::-1]
    lazy = (z := (a - a.max(axis=0))[::-1]) @ z.T / 4
    with small_strips(700, 200), dask.config.set(num_workers=1):
        for step in count():
            was_killed = killed_at(step, lambda: lazy.save("out/c.zarr"))
            stored = lazy.save("out/c.zarr", overwrite=True)
            assert np.array_equal(stored.compute(), centred @ centred.T / 4)
            assert names("out") == ["c.zarr"]
            shutil.rmtree("out")
            if not was_killed:
                break
    assert step > 30
