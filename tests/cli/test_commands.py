import json
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
import zarr

import tilerank as tr
from support import COMMAND, assert_product, covariance, names, rebuild, relative_error, run, sample
from tilerank.cli.main import main


@pytest.fixture
def call(here, capsys):
    """The command in this process, which is quicker."""

    def call(line, status=0):
        with pytest.raises(SystemExit) as caught:
            main(line.split())
        output = capsys.readouterr()
        assert caught.value.code == status, output.err
        return output

    return call


def test_text_to_text_is_one_command(here):
    a, b = sample((30, 20)), sample((20, 10), seed=1)
    np.savetxt("matrix1.txt", a)
    np.savetxt("matrix2.txt", b)
    done = run("matmul", "matrix1.txt", "matrix2.txt", "-o", "result.txt")
    assert_product(np.loadtxt("result.txt"), a, b)
    assert "multiply: 100%" in done.stderr
    assert done.stdout.startswith("Wrote ")
    assert names() == ["matrix1.txt", "matrix2.txt", "result.txt"]


def test_a_tour(call):
    assert not call("random a.zarr --shape 30x20 --dtype float16 --seed 4 --quiet").err
    a = tr.random((30, 20), "f2", 4).compute()
    plan = json.loads(call("matmul a.zarr a.zarr --transpose-a -o c.zarr --dry-run --json").out)
    assert (plan["flops"], names()) == (20 * 21 * 30, ["a.zarr"])
    call("matmul a.zarr a.zarr --transpose-a --dtype float32 -o c.zarr")
    assert_product(zarr.open_array("c.zarr")[...], a.T, a, dtype="f4")
    assert "is the product" in call("verify c.zarr --product a.zarr a.zarr --transpose-a").out
    assert "shape" in call("verify c.zarr --product a.zarr a.zarr --transpose-b", 1).err
    call("convert c.zarr d.zarr --chunks 8x5 --dtype float64")
    described = json.loads(call("info d.zarr --json").out)
    expected = {"shape": [20, 20], "dtype": "float64", "chunks": [8, 5], "nbytes": 3200}
    assert described == described | expected | {"complete": True}
    assert described["bytes_on_disk"] > 3200
    Path("d.zarr/c/1/2").unlink()
    assert "damaged" in call("info d.zarr", 1).err
    failure = call("verify d.zarr", 1)
    assert "c/1/2" in failure.err
    assert not failure.out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("matmul a.npy a.npy -o c", "do not match"),
        ("matmul a.npy b.npy -o c", "does not exist"),
        ("matmul a.npy a.npy", "Missing option"),
        ("matmul a.npy a.npy --transpose-b -o c --device gpu", "GPU"),
        ("matmul a.npy a.npy --transpose-b -o c --memory much", "not a size"),
        ("matmul a.npy a.npy --transpose-b -o c --dtype single-ish", "not a NumPy type"),
        ("matmul a.npy a.npy --transpose-b -o a.npy --dry-run", "overlaps"),
        ("random c --shape 3by4", "8192x8192"),
        ("verify a.npy --transpose-a", "--product"),
        ("info none-*.npy", "matches no file"),
    ],
)
def test_refusals_exit_with_2(call, line, message):
    np.save("a.npy", np.ones((3, 4)))
    output = call(line, 2)
    assert message in output.err
    assert (output.out, names()) == ("", ["a.npy"])


@pytest.mark.stress
@pytest.mark.parametrize(("sent", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_a_stopped_command_resumes(here, sent, status):
    a = tr.random((6000, 6000)).save("a.zarr")
    line = ["matmul", "a.zarr", "a.zarr", "-o", "c.zarr", "--memory", "160MiB", "--json"]
    with subprocess.Popen(
        [*COMMAND, *line],
        stderr=subprocess.PIPE,
        text=True,
        # A shell starts its background jobs with SIGINT ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        while len(finished := list(here.glob("*/*/*/receipts/*-*"))) < 2:
            assert process.poll() is None
            time.sleep(0.01)
        process.send_signal(signal.SIGSTOP)
        assert "Another job" in run(*line, status=2).stderr
        process.send_signal(sent)
        process.send_signal(signal.SIGCONT)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode == status
    assert not Path("c.zarr").exists()
    assert "incomplete" in run("info", "c.zarr").stdout
    again = run(*line)
    assert json.loads(again.stdout)["tasks_resumed"] >= len(finished)
    assert "Resuming" in again.stderr
    assert_product(zarr.open_array("c.zarr")[::601], a[::601].compute(), a.compute())
    assert names() == ["a.zarr", "c.zarr"]


def test_the_demo(here):
    result = json.loads(run("demo", "--json", "--scratch", here).stdout)
    assert result["peak_memory"] <= result["plan"]["memory_limit"] < result["plan"]["bytes_read"]
    assert result["ok"]
    assert names() == []


def test_compress_and_every_command_on_its_result(call):
    points, w = covariance(600)
    np.save("w.npy", w)
    np.save("x.npy", x := sample((600, 3)))
    np.savetxt("points.txt", points)
    line = "compress w.npy -o f.bllr --tol 1e-4 --points points.txt"
    assert call(f"{line} --dry-run").out.count("chosen") == 1
    assert names() == ["points.txt", "w.npy", "x.npy"]
    assert "from symmetry" in call(line).out
    result = json.loads(call(f"{line} --overwrite --blocks 5 --no-symmetry --json").out)
    assert np.shape(result["ranks"]) == (5, 5)
    assert result["error"] == pytest.approx(relative_error(rebuild("f.bllr"), w))
    assert "for tol=0.0001" in call("info f.bllr").out
    assert json.loads(call("info f.bllr --json").out)["bytes_on_disk"] == result["bytes_after"]
    assert "checksums match" in call("verify f.bllr").out
    call("matmul f.bllr x.npy -o y.npy")
    assert relative_error(np.load("y.npy"), rebuild("f.bllr") @ x) < 1e-14
    call("verify y.npy --product f.bllr x.npy")
    call("convert f.bllr back.npy")
    assert relative_error(np.load("back.npy"), rebuild("f.bllr")) < 1e-14
    assert "Give a goal" in call("compress w.npy -o g.bllr", 2).err
    assert "only one" in call("compress w.npy -o g.bllr --tol 0.1 --rank 2", 2).err
    assert "--output" in call("compress w.npy --tol 0.1", 2).err
    assert "compress" in call("convert w.npy g.bllr", 2).err
