"""A long task goes on from its checkpoint."""

import json
import shutil
import signal
import subprocess
import sys
from collections import namedtuple
from pathlib import Path
from unittest import mock

import dask.array as da
import dask.config
import numpy as np
import pytest
from scipy.spatial.distance import cdist

import support
import tilerank as tr
from support import (
    assert_product,
    bytes_on_disk,
    checkpoint_after_every_slab,
    in_fresh_process,
    interrupted_after_checkpoints,
    names,
    restored_terms,
    sample,
    small_tiles,
)
from tilerank.cluster.cpu import CPU
from tilerank.errors import DiskSpaceError
from tilerank.pipelines.engine import rates
from tilerank.pipelines.product import accumulators, cpu_tiling, tiling
from tilerank.storage.commit import checkpoints
from tilerank.storage.commit.checkpoints import Checkpoint
from tilerank.storage.fs.folder import LocalFolder
from tilerank.units import MiB

A, B = sample((64, 200), seed=1), sample((200, 64), seed=2)
PRELUDE = f"import sys; sys.path.insert(0, {str(Path(support.__file__).parent)!r})\n"


@pytest.fixture(autouse=True)
def one_tile_of_seven_slabs(here, monkeypatch):
    monkeypatch.setattr(accumulators, "_PIECE", 4096)
    with small_tiles(most=4), checkpoint_after_every_slab(), dask.config.set(num_workers=1):
        yield


def resumed(lazy, after=3, path="c.zarr", **options):
    with interrupted_after_checkpoints(after):
        lazy.save(path, **options)
    with restored_terms() as terms:
        return lazy.save(path, **options).compute(), terms


def generations():
    """The latest comes last."""
    heads = sorted(Path().rglob("head"), key=lambda p: json.loads(p.read_bytes()[16:])["done"])
    return [head.parent for head in heads]


def test_status_progress_and_report_count_what_is_kept(capsys):
    with interrupted_after_checkpoints(3):
        tr.matmul(A, B).save("c.zarr")
    found = tr.status("c.zarr")
    assert (found.state, found.chunks_done, found.checkpoints) == ("cancelled", 0, (0.48,))
    assert "checkpoints of 1 unfinished tile at 48%; run the same command" in str(found)
    stored = tr.matmul(A, B).save("c.zarr", progress=True)
    said = capsys.readouterr().err
    assert "0 of 1 tiles are done, with checkpoints of 1 unfinished tile at 48%." in said
    assert "multiply:  48%" in said
    assert stored.report.flops == round(0.52 * stored.report.plan.flops)
    assert_product(stored.compute(), A, B)
    assert names() == ["c.zarr"]
    assert names("c.zarr") == names(tr.convert(A, "plain.zarr").report.path)


def test_a_running_job_shows_what_would_be_kept_in_bounded_scratch():
    save, seen, sizes = Checkpoint.save, [], []

    def watched(*arguments):
        save(*arguments)
        seen.append(tr.status("c.zarr"))
        sizes.append(sum(map(bytes_on_disk, Path().rglob("checkpoints"))))

    with mock.patch.object(Checkpoint, "save", watched), small_tiles(most=2):
        tr.matmul(A, B).save("c.zarr")
    assert [found.chunks_done for found in seen] == [n for n in (0, 4, 8, 12) for _ in range(6)]
    assert [found.checkpoints for found in seen] == [(k * 32 / 200,) for k in range(1, 7)] * 4
    assert "12 chunks and checkpoints of 1 unfinished tile at 96% so far" in str(seen[-1])
    assert max(sizes) < 2 * (32 * 32 * 8 + 500)


@pytest.mark.parametrize("dtype", ["f2", "f4", "c16", "i1", "i8", "bool"])
@pytest.mark.parametrize("symmetric", [False, True])
def test_every_arithmetic_resumes(dtype, symmetric):
    a, b = sample((64, 200), dtype), sample((200, 64), dtype, 1)
    b, result = a.T if symmetric else b, "i4" if dtype == "i1" else dtype
    found, terms = resumed(tr.matmul(a, b, dtype=result))
    assert terms == [96]
    assert_product(found, a, b, dtype=result)


def test_each_part_of_a_split_product_has_its_own(monkeypatch):
    monkeypatch.setattr(tiling, "_part_lengths", lambda *_: [100])
    found, terms = resumed(tr.matmul(A, B), after=5)
    assert terms == [64]
    assert_product(found, A, B)


def test_integers_that_turn_out_to_need_limbs_stay_exact():
    a, b = sample((64, 200), "i8"), sample((200, 64), "i8", 1)
    a[:, 150], b[150] = 2**30 + 1, 2**30 + 3
    found, terms = resumed(tr.matmul(a, b))
    assert terms == [96]
    assert_product(found, a, b)


@pytest.mark.parametrize("metric", ["cosine", "correlation", "euclidean"])
@pytest.mark.parametrize("symmetric", [False, True])
def test_metrics_measure_whole_rows(metric, symmetric):
    x = A + 5
    other = x if symmetric else B.T
    found, terms = resumed(tr.similarity(x, other, metric=metric))
    assert terms == [96]
    wanted = cdist(x, other, metric)
    np.testing.assert_allclose(found, wanted if metric == "euclidean" else 1 - wanted, atol=1e-12)


@pytest.mark.parametrize(
    ("column", "value", "after"), [(0, 1, 3), (40, 1e3, 3), (150, 1e3, 3), (0, np.nan, 9)]
)
def test_strassens_method_resumes_before_and_after_it_gives_up(monkeypatch, column, value, after):
    monkeypatch.setattr(cpu_tiling, "_WORTH_STRASSEN", 16)
    monkeypatch.setattr(cpu_tiling.CpuGemmTiler, "_computing", lambda t, _: (1 - t.strassen, 0, 0))
    a, b = sample((63, 201), "u1") + 2.0, sample((201, 63), "u1", 1) + 2.0
    a[0, column] = value
    assert "of Strassen" in str(tr.matmul(a, b).plan(algorithm="strassen"))
    found, terms = resumed(tr.matmul(a, b), after, algorithm="strassen")
    assert terms == [96]
    np.testing.assert_array_equal(found, a @ b)


@pytest.mark.parametrize("victim", ["head", "3"])
@pytest.mark.parametrize("harm", ["flip", "cut", "remove"])
@pytest.mark.parametrize(("damaged", "kept"), [(1, 64), (2, 0)])
def test_a_damaged_generation_is_passed_over(victim, harm, damaged, kept):
    with interrupted_after_checkpoints(3):
        tr.matmul(A, B).save("c.zarr")
    for path in [folder / victim for folder in generations()[-damaged:]]:
        data = path.read_bytes()
        path.unlink()
        if harm != "remove":
            flipped = data[:70] + bytes([data[70] ^ 1]) + data[71:]
            path.write_bytes(flipped if harm == "flip" else data[:-1])
    with restored_terms() as terms:
        assert_product(tr.matmul(A, B).save("c.zarr").compute(), A, B)
    assert terms == [kept]


def test_an_input_that_changed_unseen_is_caught_by_the_log_of_reads(caplog):
    np.save("a.npy", A)
    with mock.patch.object(
        type(tr.open("a.npy")._expression.base), "identity", return_value="same"
    ):
        with interrupted_after_checkpoints(1):
            tr.matmul("a.npy", B).save("c.zarr")
        (changed := A.copy())[0, 0] += 1
        np.save("a.npy", changed)
        with restored_terms() as terms:
            assert_product(tr.matmul("a.npy", B).save("c.zarr").compute(), changed, B)
    assert terms == [0]
    assert "Starting again" in caplog.text


def test_checkpoints_of_other_tiles_are_removed_first():
    with interrupted_after_checkpoints(3):
        tr.matmul(A, B).save("c.zarr")
    with small_tiles(most=2):
        with interrupted_after_checkpoints(1):
            tr.matmul(A, B).save("c.zarr")
        assert [folder.name for folder in generations()] == ["0-0-32x32-none.0"]
        assert_product(tr.matmul(A, B).save("c.zarr").compute(), A, B)


def test_a_job_that_cannot_resume_writes_none():
    with mock.patch.object(Checkpoint, "save") as save:
        assert_product(tr.matmul(da.from_array(A), B).save("c.zarr").compute(), A, B)
        assert_product(tr.matmul(A, B).compute(), A, B)
    assert not save.called


def test_two_attempts_at_a_task_never_mix_their_sums(here):
    def attempt(value):
        panels, sums = tiling.Panels(1, 1, 1, False), np.full((64, 64), float(value))
        state = accumulators.Accumulators([sums], "", panels, CPU, lambda _: None)
        return Checkpoint(LocalFolder(here), "tile", list), state, sums

    (first, ours, _), (second, theirs, _) = attempt(1), attempt(2)
    first.save(ours, 1, 9)
    piece = Path("checkpoints/tile.0/2").read_bytes()
    second.save(theirs, 2, 9)
    Path("checkpoints/tile.0/2").write_bytes(piece)
    third, state, sums = attempt(0)
    assert (third.restore(state), sums.any()) == (0, False)
    first.clear()
    second.save(theirs, 3, 9)
    assert (third.restore(state), np.unique(sums).tolist()) == (3, [2])


def test_they_are_spaced_by_the_interval_and_by_their_cost(here, monkeypatch):
    monkeypatch.setattr(checkpoints, "INTERVAL", 150)
    monkeypatch.setattr(checkpoints, "SPACING", 50)
    monkeypatch.setattr(checkpoints, "time", clock := mock.Mock(**{"monotonic.return_value": 0}))

    def wait(seconds):
        clock.monotonic.return_value += seconds
        return []

    durations, gaps, worked = iter([1, 10, 1]), [], 0
    checkpoint = Checkpoint(LocalFolder(here), "tile", lambda: wait(next(durations)))
    checkpoint.restore(state := mock.MagicMock(meaning="", threads=1))
    while len(gaps) < 3:
        wait(20)
        worked += 20
        if checkpoint.is_due():
            checkpoint.save(state, 1, 2)
            gaps, worked = [*gaps, worked], 0
    assert gaps == [140, 140, 500]


def test_the_disk_must_have_room_for_those_of_long_tasks(monkeypatch):
    free = namedtuple("Usage", "total free")(2**40, MiB + 2 * 64 * 64 * 8)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: free)
    tr.matmul(A, B).save("short.zarr")
    monkeypatch.setattr(rates, "CORE_FLOPS", 1e3)
    with pytest.raises(DiskSpaceError):
        tr.matmul(A, B).save("long.zarr")


def test_an_object_store_holds_them_too(bucket):
    found, terms = resumed(tr.matmul(A, B), path=f"{bucket}/c.zarr")
    assert terms == [96]
    assert_product(found, A, B)


@pytest.mark.parametrize(("moment", "kept"), [("0/head", 64), ("1/3", 96)])
def test_a_kill_during_a_write_loses_only_that_write(moment, kept):
    np.save("a.npy", A)
    np.save("b.npy", B)
    script = f"""
import os, signal, dask.config, pathlib, support, tilerank as tr
from tilerank.pipelines.product import accumulators
accumulators._PIECE, rename, seen = 4096, pathlib.Path.replace, []
def replace(path, target):
    seen.extend([target] * str(target).endswith("none.{moment}"))
    if len(seen) == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    return rename(path, target)
pathlib.Path.replace = replace
with support.small_tiles(most=4), support.checkpoint_after_every_slab():
    with dask.config.set(num_workers=1):
        tr.matmul("a.npy", "b.npy").save("c.zarr")
"""
    assert subprocess.run([sys.executable, "-c", PRELUDE + script]).returncode == -signal.SIGKILL
    found = tr.status("c.zarr")
    assert (found.state, found.checkpoints) == ("stopped", (kept / 200,))
    with restored_terms() as terms:
        assert_product(tr.matmul("a.npy", "b.npy").save("c.zarr").compute(), A, B)
    assert terms == [kept]
    assert names() == ["a.npy", "b.npy", "c.zarr"]


@pytest.mark.stress
def test_saving_and_restoring_stay_within_the_plan():
    inputs = """
import tilerank as tr
tr.random((6000, 1024)).save("a")
tr.random((1024, 6000)).save("b")
"""
    script = """
import support
from tilerank.cli.main import main
from tilerank.cluster.budget import whole_process
sys.argv[1:] = "matmul a b -o c --memory 300MiB --json".split()
with support.checkpoint_after_every_slab(256):
"""
    first = """\
    with support.interrupted_after_checkpoints(2), whole_process():
        tr.matmul("a", "b").save("c", memory="300MiB")
"""
    in_fresh_process(PRELUDE + inputs + script + first)
    assert tr.status("c").checkpoints
    result = json.loads(in_fresh_process(PRELUDE + script + "    main()"))
    assert result["flops"] < result["plan"]["flops"]
    assert result["peak_memory"] <= result["plan"]["peak_memory"] <= 300 * MiB


def test_remarks_on_restored_work_are_kept(here):
    state = mock.MagicMock(meaning="", threads=1)
    Checkpoint(LocalFolder(here), "tile", lambda: ["Some were NaN."]).save(state, 1, 3)
    (second := Checkpoint(LocalFolder(here), "tile", list)).restore(state)
    second.save(state, 2, 3)
    third = Checkpoint(LocalFolder(here), "tile", list)
    assert (third.restore(state), third.remarks) == (2, ["Some were NaN."])
