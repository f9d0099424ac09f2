import json
from pathlib import Path

import click
import numpy as np
import pytest
import zarr
from PIL import Image

import tilerank as tr
from support import commands, names, run, sample
from tilerank.cli.commands import tilerank


def help_of(command):
    return command.get_help(click.Context(command, terminal_width=78))


def test_every_command_is_listed_with_its_whole_summary():
    text = help_of(tilerank)
    for name, command in tilerank.commands.items():
        assert f"  {name:<16}{command.help.splitlines()[0]}\n" in text


@pytest.mark.parametrize("name", commands())
def test_a_command_has_an_example_and_describes_each_option(name):
    command = commands()[name]
    assert f"Example:\n  tilerank {name}" in help_of(command)
    for each in command.params:
        assert isinstance(each, click.Argument) or each.help.partition("[")[0].strip()[-1] in ".,"


def test_outputs_by_flag_and_plans_without_one(here):
    run("random", "--shape", "30x20", "-o", "a.zarr", "--chunks", "10x5", "--codec", "gzip")
    assert zarr.open_array("a.zarr").chunks == (10, 5)
    run("convert", "a.zarr", "a.zarr", "-o", "twice.npy")
    assert np.array_equal(np.load("twice.npy"), np.tile(tr.random((30, 20)), (2, 1)))
    for line in (
        "matmul a.zarr a.zarr --transpose-b",
        "similarity a.zarr --top-k 3",
        "similarity a.zarr --threshold 0.9 -o pairs.csv",
        "convert a.zarr --dtype float64",
    ):
        assert json.loads(run(*line.split(), "--dry-run", "--json").stdout)["tasks"]
    for line in (
        "convert a.zarr",
        "convert x.npy y.npy twice.npy --overwrite",
        "random --shape 2",
        "random x --shape 2 -o y",
    ):
        assert "-o" in run(*line.split(), status=2).stderr.splitlines()[-1]
    assert names() == ["a.zarr", "twice.npy"]


def test_the_flags_of_a_picture(here):
    np.save("a.npy", np.exp(sample((30, 20))))
    flags = "--norm log --cmap magma --vmin 0.1 --vmax 9 --figsize 4x3 --dpi 50 --title Mine"
    for picture in ("a.png", "a.svg"):
        run("plot", "a.npy", "-o", picture, *flags.split())
    with Image.open("a.png") as picture:
        assert picture.size == (200, 150)
    assert "Mine" in Path("a.svg").read_text()
