"""Draw the README's figure from the table of products in docs/performance.md."""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"

if __name__ == "__main__":
    lines = (DOCS / "performance.md").read_text().splitlines()
    cases = {
        "float32": "16384²",
        "8192-512": "8192², zstd chunks",
        "zarr-default": "6144², zstd chunks",
    }
    matplotlib.rcParams.update({"svg.hashsalt": "", "svg.fonttype": "none", "font.size": 9})
    figure = Figure((8, 1.9), layout="constrained")
    figure.suptitle(
        "Speed of a float32 product from disk to disk on two cores, as a share of in-core NumPy's"
    )
    for axes, (case, title) in zip(figure.subplots(1, 3, sharey=True), cases.items(), strict=True):
        cells = next(line for line in lines if line.startswith(f"| `{case}`")).split("|")
        numpy, dask, cubed = (float(re.search(r"[\d.]+", cell)[0]) for cell in cells[5:8])
        rates = {"tilerank": numpy, "Stock Dask": numpy / dask, "Cubed": numpy / cubed}
        bars = axes.barh(list(rates), list(rates.values()), color=["#2f7ed8", "#b0b0b0", "#b0b0b0"])
        axes.bar_label(bars, fmt="%.2f", padding=3)
        axes.set(
            title=f"{title}, in{cells[4].rstrip()}", xlim=(0, 1.2), ylim=(2.6, -0.6), xticks=[]
        )
        axes.title.set_size(9)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(
        DOCS / "speed.svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"])
    )
