import subprocess
import sys
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

import numpy as np
import pytest

import tilerank as tr
from support import sample, smooth
from tilerank.storage.stores.native import NativeSource

pytestmark = pytest.mark.usefixtures("here")


def text_of(thing):
    """It must parse, and be small."""
    html = thing._repr_html_()
    assert len(html) < 80_000
    return " ".join(ElementTree.fromstring(html).itertext())


def test_every_kind_of_matrix_displays_without_reading_values():
    stored, huge = tr.convert(sample((50, 40)), "a"), tr.random((10**6, 10**6))
    with mock.patch.object(NativeSource, "read_into", side_effect=AssertionError):
        for matrix in (
            stored,
            stored.T[::2],
            stored[0],
            stored[0, 0],
            stored[:0],
            stored[0] @ stored[0],
        ):
            assert str(matrix.dtype) in text_of(matrix)
        assert "euclidean" in text_of(tr.similarity(stored, metric="euclidean"))
    assert "3.64 TiB" in text_of(huge[:, :1000] @ huge[:1000])
    plan = (huge[:9000, :9000] @ huge[:9000, :9000]).plan(memory="300MiB")
    assert "of 300 MiB" in text_of(plan)


def test_paths_and_labels_are_escaped():
    Path("<a>&.csv").write_text('"","<script>","b"\n"</td>",1,2\n')
    assert all(word in text_of(tr.open("<a>&.csv")) for word in ("<a>&.csv", "<script>", "</td>"))
    factors = tr.compress(tr.open("<a>&.csv"), "<f>", tol=0.1)
    for thing in (factors, factors.report, factors.report.plan):
        assert "<f>" in text_of(thing) or "copy <a>&.csv" in text_of(thing)


def test_factors_of_any_kind():
    for name, values in {"zero": np.zeros((90, 70)), "smooth": smooth(700, 600)}.items():
        factors = tr.compress(values, name, tol=1e-6, block=10)
        assert f"{(factors.ranks == 0).sum():,} zero" in text_of(factors.T)


def test_labels_far_down_a_file_are_not_looked_for():
    Path("t.csv").write_text("name,x\n" + "".join(f"row{k},{k}\n" for k in range(20_000)))
    table = tr.open("t.csv")
    assert "row5" in text_of(tr.similarity(table[5:], table))
    for window in (table[-5:], table[::-1].T, tr.similarity(table[15_000:])):
        assert "row1" not in text_of(window)


def test_an_estimate():
    assert "chosen" in text_of(tr.estimate_compression(smooth(200, 200), tol=1e-3))


def test_jinja_is_not_imported_before_a_card_is_shown():
    script = "import sys, tilerank.cards.pages; assert 'jinja2' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
