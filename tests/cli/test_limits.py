"""Under a low `ulimit`, a job succeeds or names the limit and a value that does."""

import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

from support import COMMAND, assert_product, sample

pytestmark = pytest.mark.skipif(not shutil.which("prlimit"), reason="prlimit is not installed")

A = sample((600, 600))
PRODUCT = [*COMMAND, "matmul", "a.npy", "a.npy", "-o", "c.npy", "--overwrite", "-q"]
SCRIPT = "import numpy, tilerank as tr; tr.matmul('a.npy', 'a.npy').save('c.npy', overwrite=True)"
_FLAGS = {"-v": ("as", 1024), "-d": ("data", 1024), "-n": ("nofile", 1), "-u": ("nproc", 1)}


@pytest.fixture(autouse=True)
def operand(here):
    np.save("a.npy", A)


def under(flag, value, command):
    name, unit = _FLAGS[flag]
    command = ["prlimit", f"--{name}={value * unit}", *command]
    if flag == "-u" and not os.getuid():  # It does not bind root.
        access = ["--inh-caps=+dac_override", "--ambient-caps=+dac_override"]
        user = ["setpriv", f"--reuid={2**20 + os.getpid()}", *access]
        if subprocess.run([*user, "true"]).returncode:
            pytest.skip("this process cannot start one as another user")
        command = [*user, "env", "PYTHONDONTWRITEBYTECODE=1", *command]
    return subprocess.run(command, capture_output=True, text=True, timeout=180)


def advised(flag, value, done):
    """The setting that the messages advise."""
    assert done.returncode in (0, 1, 2), done.stderr
    found = list(map(int, re.findall(rf"ulimit {flag} (\d+)", done.stderr)))
    assert max(found, default=0) > value, done.stderr
    return max(found)


@pytest.mark.parametrize(
    ("flag", "value", "more"),
    [
        ("-v", 100_000, []),
        ("-v", 300_000, []),
        ("-d", 150_000, []),
        ("-n", 5, []),
        ("-u", 2, []),
        ("-n", 24, ["--workers=2"]),
        pytest.param("-u", 16, ["--workers=2"], marks=pytest.mark.stress),
        pytest.param("-v", 500_000, ["--workers=2"], marks=pytest.mark.stress),
    ],
)
def test_following_the_advice_works(flag, value, more):
    refused = under(flag, value, PRODUCT + more)
    assert refused.returncode == 1
    assert len(refused.stderr.splitlines()) == 1, refused.stderr
    done = under(flag, advised(flag, value, refused), PRODUCT + more)
    assert not done.returncode, done.stderr
    assert_product(np.load("c.npy"), A, A)


@pytest.mark.parametrize("value", [250_000, 380_000])
def test_a_call_from_python_raises_and_does_not_hang(value):
    command = ["env", "OPENBLAS_NUM_THREADS=2", sys.executable, "-c", SCRIPT]
    refused = under("-v", value, command)
    assert "ProcessLimitError" in refused.stderr.splitlines()[-1]
    assert not under("-v", advised("-v", value, refused), command).returncode
    assert_product(np.load("c.npy"), A, A)


def test_a_memory_limit_that_cannot_be_held_is_lowered_with_a_warning():
    command = [*PRODUCT, "--memory=1GiB"]
    lowered = under("-v", 700_000, command)
    assert not lowered.returncode
    assert "is lowered to" in lowered.stderr
    done = under("-v", advised("-v", 700_000, lowered), command)
    assert not done.stderr
    assert done.stdout.endswith("of 1 GiB\n")


@pytest.mark.stress
@pytest.mark.parametrize(
    "arguments",
    [
        "matmul a.npy a.npy -o c.zarr --overwrite",
        "info a.csv",
        "convert a.csv c.zarr --overwrite",
        "compress a.npy -o c.bllr --rank 4 --overwrite",
        "similarity a.csv --top-k 3 -o c.csv --overwrite",
        "plot a.csv -o c.png --overwrite",
    ],
)
def test_no_address_limit_hangs_or_crashes(arguments):
    np.savetxt("a.csv", A, delimiter=",")
    for value in [*range(50_000, 600_000, 25_000), 700_000, 850_000, 1_500_000]:
        done = under("-v", value, [*COMMAND, *arguments.split()])
        assert "Traceback" not in done.stderr, value
        if done.returncode:
            advised("-v", value, done)
