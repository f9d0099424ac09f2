"""Paths that are odd, and working folders that are gone."""

import os
import subprocess

import numpy as np
import pytest

import tilerank as tr
from support import COMMAND, run
from tilerank.errors import ArgumentError


def test_a_deleted_working_folder(here):
    np.save("a.npy", np.eye(2))
    os.mkdir("gone")
    os.chdir("gone")
    os.rmdir("../gone")
    assert "working folder has been deleted" in run("info", "a.npy", status=2).stderr
    line = "convert", here / "a.npy", here / "a.zarr", "--overwrite"
    for _ in range(2):
        run(*line)
    assert "working folder has been deleted" in run(*line, "--workers", 1, status=1).stderr


def test_a_name_that_is_not_utf8(here, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "utf-8:strict")
    np.save("a.npy", np.eye(2))
    assert r"\udcff.zarr" in run("convert", "a.npy", name := os.fsdecode(b"\xff.zarr")).stdout
    assert np.array_equal(tr.open(name).compute(), np.eye(2))
    with pytest.raises(ArgumentError, match="zero byte"):
        tr.open("a\0.npy")


def test_standard_input(here):
    line = [*COMMAND, "matmul", "/dev/stdin", "/dev/stdin", "--transpose-b", "-o", "c.npy"]
    subprocess.run(line, input=b"1 2\n3 4\n", check=True)
    assert np.load("c.npy").tolist() == [[5, 11], [11, 25]]
    assert "pipe" in run("convert", "/dev/stdin", "d.npy", "--detach", status=2).stderr
    assert "pipe" in run("convert", "c.npy", "/dev/stdout", status=2).stderr
