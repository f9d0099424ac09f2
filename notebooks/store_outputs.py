"""Run the notebooks that are named, or all, and store their outputs: small, and without paths."""

import base64
import io
import re
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from PIL import Image


def with_palette(encoded):
    with Image.open(io.BytesIO(base64.b64decode(encoded))) as picture:
        reduced = picture.convert("RGB").quantize(method=Image.Quantize.FASTOCTREE)
    reduced.save(file := io.BytesIO(), "png", optimize=True)
    return base64.b64encode(file.getvalue()).decode()


def is_live(output):
    """Bars and frames mean nothing without their kernel, and warnings name this machine's files."""
    data = str(output.get("data"))
    return "jupyter.widget" in data or "<iframe" in data or output.get("name") == "stderr"


for path in [*map(Path, sys.argv[1:])] or sorted(Path(__file__).parent.glob("*.ipynb")):
    notebook = nbformat.read(path, 4)
    with tempfile.TemporaryDirectory() as folder:
        settings = {"record_timing": False, "store_widget_state": False, "coalesce_streams": True}
        NotebookClient(notebook, **settings).execute(cwd=folder)
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        cell.outputs = [output for output in cell.outputs if not is_live(output)]
        for data in (output.get("data", {}) for output in cell.outputs):
            if "image/png" in data:
                data["image/png"] = with_palette(data["image/png"])
                data.pop("image/jpeg", None)
    text = re.sub(rf"{re.escape(folder)}/scratch-\w+/", "", nbformat.writes(notebook))
    path.write_text(f"{text}\n")
