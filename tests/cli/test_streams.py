"""A message that cannot be shown never stops work, and the exit status tells the truth."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from support import COMMAND, assert_product, sample

pytestmark = pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")

A = sample((60, 60))
PRODUCT = [*COMMAND, "matmul", "a.npy", "a.npy", "-o", "c.npy"]


@pytest.fixture(autouse=True)
def operand(here, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    np.save("a.npy", A)


def redirected(command, redirection):
    """Descriptor 1 is at first a pipe whose reader has gone."""
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as broken:
        shell = ["sh", "-c", f'exec "$@" {redirection}', "sh", *command]
        return subprocess.run(shell, stdout=broken, stderr=subprocess.PIPE, text=True, timeout=180)


@pytest.mark.parametrize(
    ("redirection", "more"),
    [
        (">/dev/full 2>&1", []),
        ("2>&1", []),
        ("<&- >&- 2>&-", []),
        ("2>&1", ["--workers=1"]),
        ("<&- >&- 2>&-", ["--detach"]),
        pytest.param("<&- >&- 2>&-", ["--workers=1"], marks=pytest.mark.stress),
        pytest.param(">/dev/full 2>&1", ["--workers=1", "--detach"], marks=pytest.mark.stress),
    ],
)
def test_a_result_is_saved_whatever_the_streams(redirection, more, system_scratch):
    assert not redirected(PRODUCT + more, redirection).returncode
    deadline = time.monotonic() + 120
    while list(system_scratch.glob("tilerank-driver-*")) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert_product(np.load("c.npy"), A, A)


@pytest.mark.parametrize(
    ("redirection", "message"), [(">/dev/full", "No space left"), (">&-", "closed"), ("", "")]
)
def test_an_answer_that_is_lost_is_a_failure(redirection, message):
    done = redirected([*COMMAND, "info", "a.npy", "--json"], redirection)
    assert done.returncode == 1
    assert message in done.stderr
    assert len(done.stderr.splitlines()) == bool(message)


def test_a_refusal_keeps_its_status():
    assert redirected([*COMMAND, "info", "absent.npy"], "2>/dev/full").returncode == 2
    assert redirected([*COMMAND, "--unknown"], "2>&-").returncode == 2


def test_a_call_from_python_needs_no_standard_error():
    """Each kind of damage is done in a forked child, which saves importing everything again."""
    damages = ["sys.stderr = None", "sys.stderr.close()", "os.dup2(1, 2)", "os.close(2)"]
    script = f"""
import os, sys, tilerank as tr
product = tr.matmul("a.npy", "a.npy")
for number, damage in enumerate({damages}):
    if not os.fork():
        exec(damage)
        product.save(f"{{number}}.npy", progress=True)
        assert os.open("a.npy", os.O_RDONLY) > 2
        break
    assert not os.wait()[1], damage
"""
    done = redirected([sys.executable, "-c", script], "")
    assert not done.returncode, done.stderr
    for number in range(len(damages)):
        assert_product(np.load(f"{number}.npy"), A, A)
