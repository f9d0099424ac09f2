"""Each page's blocks of `python` and `sh` run in their order, in a folder of that page's own.

A block that needs more than a fresh installation is marked `py` or `shell`.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from servers import wait_until
from support import commands, need_model, run

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def examples(page):
    return re.findall(r"```(python|sh)\n(.*?)```", page.read_text(), re.S)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(page, here, system_scratch):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    for language, example in examples(page):
        Path("example").write_text(example)
        command = [sys.executable] if language == "python" else ["sh", "-e"]
        done = subprocess.run(
            [*command, "example"], env=os.environ | {"PATH": path}, capture_output=True, text=True
        )
        assert done.returncode == 0, example + done.stderr
    # A detached driver removes its log last, a moment after `cancel` has returned.
    wait_until(lambda: not list(system_scratch.glob("tilerank-driver-*")))


def test_the_examples_in_the_help_of_the_commands_run(here):
    rng, known = np.random.default_rng(0), commands()
    np.savetxt("points.csv", rng.random((2000, 2)), delimiter=",")
    np.savetxt("y.csv", rng.random(2000))
    for name in ("before.png", "after.png"):
        Image.fromarray(rng.integers(256, size=(9, 9, 3), dtype="u1")).save(name)
    Path("text.txt").write_text("\n".join((ROOT / "README.md").read_text().splitlines()[:40]))
    for name in dict.fromkeys(["random", "matmul", *known]):
        if name.startswith("model"):
            need_model("distilbert/distilgpt2")
        assert run(*known[name].example.split()[1:]).stdout


@pytest.mark.parametrize("page", [*PAGES, ROOT / "notebooks/README.md"], ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
