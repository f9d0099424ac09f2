"""The notebooks run at reduced size in a real kernel, and so does a job that is interrupted."""

import re
from pathlib import Path

import nbformat
import pytest
from jupyter_client.manager import start_new_kernel
from nbclient import NotebookClient

import tilerank as tr
from support import names, need_model

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"
SHOWN = {
    "1-product": ["Plan for", "is OK", "image/png"],
    "2-cluster": ["/tilerank", "on 2 workers", "is OK"],
    "3-covariance": ["Block low-rank factors", r"estimate is 0\.[012]", "image/png"],
    "4-bert": [r"3\d\.\d% less", "output error", "compressed: When", "image/png"],
    "5-similarity": [r"\d pairs", "black is 0.7", "image/png"],
    "6-gaussian-process": [r"length scale 0\.[012]", "Cholesky factor", "image/png"],
}


@pytest.fixture(autouse=True)
def kernel_settings(here, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(name, str(here.with_name(f"{here.name}-settings")))


def assert_shows_its_results(notebook, path):
    shown = str([cell.get("outputs") for cell in notebook.cells])
    assert [pattern for pattern in SHOWN[path.stem] if not re.search(pattern, shown)] == []


@pytest.mark.parametrize("path", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_from_top_to_bottom(path, monkeypatch):
    notebook = nbformat.read(path, 4)
    assert_shows_its_results(notebook, path)
    assert path.stat().st_size < 300_000
    assert not re.search(r"scratch-\w|/(home|tmp|Users|work)/", path.read_text())
    if "transformers" in path.read_text():
        need_model("sentence-transformers/all-MiniLM-L6-v2")
    monkeypatch.setenv("TILERANK_SMALL", "1")
    NotebookClient(notebook, timeout=600).execute()
    assert_shows_its_results(notebook, path)
    assert not names()


JOB = """
import tilerank as tr
A = tr.random((7000, 7000), seed=1)
print((A @ A).save("C.zarr", memory="128MiB", progress=True).report.tasks_resumed, "kept")
"""


def test_progress_is_live_and_an_interrupt_leaves_a_job_that_resumes():
    manager, kernel = start_new_kernel()
    printed, percentages = [], set()

    def watch(message):
        printed.append(message["content"].get("text", ""))
        assert message["content"].get("name") != "stderr"
        for found in re.findall(
            r"multiply:\W+(\d+)%", str(message["content"]).replace("u2007", "")
        ):
            if int(found) >= 50 > max(percentages, default=0):
                manager.interrupt_kernel()
            percentages.add(int(found))

    try:
        reply = kernel.execute_interactive(JOB, output_hook=watch, timeout=300)
        assert reply["content"]["ename"] == "KeyboardInterrupt"
        assert len(percentages) > 3
        assert tr.status("C.zarr").state == "cancelled"
        assert kernel.execute_interactive(JOB, output_hook=watch)["content"]["status"] == "ok"
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel(now=True)
    assert int(re.search(r"(\d+) kept", "".join(printed))[1]) > 0
    assert "Resuming multiply" in "".join(printed)
    assert tr.verify("C.zarr", *[tr.random((7000, 7000), seed=1)] * 2).ok
