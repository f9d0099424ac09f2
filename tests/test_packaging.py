"""What users install holds every source file, and runs outside the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

from support import assert_product, sample

ROOT = Path(__file__).parents[1]
LAYERS = ("pipelines", "storage", "cluster")


def check(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install_and_multiply(requirement, here):
    site = here / "site"
    check(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, requirement)
    environment = os.environ | {"PYTHONPATH": str(site)}
    script = "import tilerank.storage.stores.native as module; print(module.__file__)"
    assert check(sys.executable, "-c", script, env=environment).startswith(str(site))
    a = sample((20, 20))
    np.save("a.npy", a)
    check(site / "bin/tilerank", "matmul", "a.npy", "a.npy", "-o", "c.npy", env=environment)
    assert_product(np.load("c.npy"), a, a)


def test_a_wheel_built_from_the_sdist(here):
    check(sys.executable, "-m", "build", "--outdir", here / "dist", ROOT)
    (wheel,) = here.glob("dist/*.whl")
    expected = {"tilerank/py.typed", "tilerank/cards/markup.html"}
    expected |= {"tilerank/cluster/remote/dashboard.html"}
    for layer in LAYERS:
        expected |= {f"tilerank/{path.relative_to(ROOT)}" for path in (ROOT / layer).rglob("*.py")}
    expected |= {str(path.relative_to(ROOT / "src")) for path in (ROOT / "src").rglob("*.py")}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info" not in name} == expected
    install_and_multiply(wheel, here)


def test_a_git_url(here):
    if not shutil.which("git") or not (ROOT / ".git").exists():
        pytest.skip("needs git and a checkout")
    install_and_multiply(f"git+{ROOT.as_uri()}", here)
