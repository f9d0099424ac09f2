"""Refusals come before any work, and leave everything as it was."""

import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import dask.array as da
import numpy as np
import pytest
import zarr

import tilerank as tr
from support import contents, names, sample
from tilerank import errors
from tilerank.storage.commit.workspace import Workspace


@pytest.fixture
def a(here):
    np.save("a.npy", sample((6, 6)))
    os.link("a.npy", "hard.npy")
    for name in ("old.zarr", "noted.zarr"):
        tr.convert("a.npy", name)
    for name in ("noted.zarr/2024/notes.md", "papers/1", "taken.tilerank-partial/mine", "plain"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("precious")
    zarr.create_group("group.zarr")
    matrix = tr.convert("a.npy", "inputs/a.zarr")
    os.symlink("inputs/a.zarr", "link.zarr")
    return matrix


def assert_refused(call, error, message):
    before = contents("."), names()
    with pytest.raises(error, match=message) as caught:
        call()
    assert isinstance(caught.value, errors.RefusedError)
    assert (contents("."), names()) == before


@pytest.mark.parametrize(
    ("dest", "error", "message"),
    [
        ("inputs/a.zarr", ValueError, "overlaps the input"),
        ("./inputs/../inputs/a.zarr/", ValueError, "overlaps the input"),
        ("link.zarr", ValueError, "overlaps the input"),
        ("inputs/a.zarr/c/new", ValueError, "overlaps the input"),
        ("inputs", ValueError, "overlaps the input"),
        ("a.npy", ValueError, "overlaps the input"),
        ("hard.npy", ValueError, "overlaps the input"),
        ("old.zarr/c", ValueError, "inside"),
        ("plain/c.zarr", ValueError, "inside"),
        ("papers", FileExistsError, "not a Zarr array"),
        ("group.zarr", FileExistsError, "not a Zarr array"),
        ("plain", FileExistsError, "is a file"),
        ("noted.zarr", FileExistsError, "notes.md"),
        ("taken", FileExistsError, "did not write"),
        ("c.h5", ValueError, "not supported"),
        ("s3://key:secret@bucket/c.zarr", ValueError, "^s3:// URLs cannot hold credentials[^@]*$"),
        ("", ValueError, "not a path"),
    ],
)
def test_even_with_overwrite(a, dest, error, message):
    assert_refused(lambda: (a @ "a.npy").save(dest, overwrite=True), error, message)


def test_inputs_behind_memmaps_and_dask_arrays(a):
    for source, dest in (
        (np.load("a.npy", mmap_mode="r")[1:].T, "a.npy"),
        (da.from_zarr("old.zarr") + 1, "old.zarr"),
        (da.from_zarr("old.zarr", inline_array=True), "old.zarr"),
        ((a @ "old.zarr").to_dask() + 1, "old.zarr"),
        (a @ "old.zarr", "old.zarr"),  # Two stores with the same content.
    ):
        assert_refused(
            lambda s=source, d=dest: tr.convert(s, d, overwrite=True), ValueError, "overlaps"
        )


def test_inputs_behind_kernels_and_maps(here):
    np.save("points.npy", sample((9, 2)))
    zarr.create_array("image.zarr", data=sample((4, 4, 3)))
    before, image = contents("."), da.from_zarr("image.zarr")
    for lazy, dest in (
        (tr.kernel_matrix("points.npy"), "points.npy"),
        (tr.kernel_matrix(np.load("points.npy", "r")), "points.npy"),
        (tr.similarity_map(np.ones((4, 4, 3)), image), "image.zarr"),
    ):
        with pytest.raises(errors.ArgumentError, match="overlaps the input"):
            lazy.save(dest, overwrite=True)
    assert contents(".") == before


def test_any_path_like_names_its_format(here):
    class Name:
        def __fspath__(self):
            return "out.npy"

    tr.convert(np.eye(2), Name())
    assert np.array_equal(np.load("out.npy"), np.eye(2))


def test_scratch_inside_an_input(a):
    assert_refused(lambda: a.save("c", scratch="inputs/a.zarr/s"), ValueError, "scratch")
    assert_refused(lambda: a.save("c", scratch="c.tilerank-partial/s"), ValueError, "scratch")


@pytest.mark.parametrize("dest", ["old.zarr", "hard.npy"])
def test_an_existing_output(a, dest):
    assert_refused(lambda: a.save(dest), FileExistsError, "overwrite=True")


def test_a_second_writer(a, here):
    with Workspace(here / "c.zarr").locked():
        assert_refused(lambda: a.save("c.zarr"), errors.OutputBusyError, "Another job")
    assert a.save("c.zarr").shape == (6, 6)


def test_too_little_disk(a, monkeypatch):
    monkeypatch.setattr(
        shutil, "disk_usage", lambda path: SimpleNamespace(free=2**20 + 100, total=2**30)
    )
    assert_refused(lambda: a.save("c.zarr"), errors.DiskSpaceError, "1 MiB free")
    assert_refused(lambda: tr.random((10**7, 10**7)).save("c"), errors.DiskSpaceError, "whole disk")


def test_too_little_memory(a):
    assert_refused(lambda: a.save("c.zarr", memory="1MiB"), MemoryError, "smallest limit")


def test_what_may_be_written(a):
    Path("empty").mkdir()
    zarr.create_array("v2.zarr", data=np.eye(9), chunks=(2, 2), zarr_format=2)
    a.save("empty")
    a.save('new/deep/it\'s a "matrix" é.zarr')
    a.save("group.zarr/member")
    a.save("v2.zarr", overwrite=True)
    assert names("v2.zarr") == ["c", "tilerank.checksums", "zarr.json"]
    assert np.array_equal(zarr.open_group("group.zarr")["member"][...], a.compute())
