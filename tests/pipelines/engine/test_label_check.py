"""Operands are matched by position, with a warning where their labels disagree."""

import numpy as np
import pandas as pd
import pytest

import tilerank as tr

VALUES = np.array([[1.5, 2.5], [3.5, 4.5]])


def table(name, rows=None, columns=None):
    pd.DataFrame(VALUES, rows, columns).to_csv(name)
    return tr.open(name, header=True, index=True)


@pytest.mark.parametrize(
    ("columns", "rows", "warns"),
    [
        (["tea", "milk"], ["milk", "tea"], True),
        (["tea", "milk"], ["tea", "cream"], True),
        ([0, 1], [1, 0], True),
        (["tea", "milk"], ["tea", "milk"], False),
        (["tea", "milk"], None, False),
        (["V1", "V2"], None, False),
    ],
)
def test_a_product_keeps_its_values_and_names_the_difference(here, caplog, columns, rows, warns):
    product = table("a.csv", columns=columns) @ table("b.csv", rows)
    assert not caplog.text
    stored = product.save("c.zarr")
    assert np.array_equal(stored.compute(), VALUES @ VALUES)
    assert len(caplog.records) == sum("disagree" in note for note in stored.report.notes) == warns
    if warns:
        first = next(pair for pair in zip(columns, rows, strict=True) if pair[0] != pair[1])
        assert f"a.csv has '{first[0]}' and {here}/b.csv has '{first[1]}'" in caplog.text


@pytest.mark.parametrize(
    "call",
    [
        lambda a, b: tr.similarity(a, b, "euclidean").compute(),
        lambda a, b: tr.top_k(a, b, k=1),
        lambda a, b: (VALUES @ a @ (b.T @ VALUES)).to_dask(),
        lambda a, b: tr.compress(a @ b.T, "f.bllr", tol=0.1, overwrite=True),
    ],
)
def test_every_kind_of_job_warns(here, caplog, call):
    a, b = table("a.csv", columns=["tea", "milk"]), table("b.csv", columns=["milk", "tea"])
    call(a, a)
    call(a, b[:, ::-1])
    assert not caplog.text
    call(a, b)
    assert "at position 1" in caplog.text
