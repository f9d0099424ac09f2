"""Opening reads bounded metadata, and labels count in the plan."""

import json
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr

import tilerank as tr
from support import in_fresh_process, run, sample
from tilerank.units import MiB

pytestmark = pytest.mark.stress


def converted(path, memory="256MiB", *flags):
    result = json.loads(run("convert", path, "out", "--memory", memory, "--json", *flags).stdout)
    assert result["peak_memory"] <= result["plan"]["peak_memory"] <= result["plan"]["memory_limit"]
    return tr.open("out")


def test_long_labels_that_repeat(here):
    names = ["x" * 50_000 + str(row % 2) for row in range(5000)]
    pq.write_table(pa.table({"name": names, "a": sample(5000)}), "m")
    assert converted("m")[-3:].row_labels == names[-3:]


def test_labels_in_pages_that_do_not_fit(here):
    names = ["x" * 50_000 + str(row) for row in range(2000)]
    pq.write_table(pa.table({"name": names, "a": sample(2000)}), "m", compression="zstd")
    refusal = run("convert", "m", "out", "--memory", "256MiB", status=2).stderr
    assert converted("m", "256MiB", "--no-labels").row_labels is None
    enough = re.search(r"--memory (\w+)", refusal)[1]
    assert converted("m", enough, "--overwrite")[-1:].row_labels == names[-1:]


@pytest.mark.parametrize("version", [2, 3])
def test_large_attributes(here, version):
    attributes = {"names": [f"cell-{k:010}" for k in range(2_600_000)]}
    zarr.create_array("m", data=np.eye(3), attributes=attributes, zarr_format=version)
    assert np.array_equal(converted("m").compute(), np.eye(3))


@pytest.mark.parametrize(("columns", "group"), [(15_000, 1), (30_000, 20)])
def test_large_footers(here, columns, group):
    values = sample((20, columns))
    pd.DataFrame(values).rename(columns=str).to_parquet("m", row_group_size=group)
    assert np.array_equal(converted("m").compute(), values)


def test_reversed_labels(here):
    names = [f"row-{row:012}" for row in range(2_500_000)]
    pq.write_table(pa.table({"name": names, "a": np.zeros(len(names), "i1")}), "m")
    tr.convert("m", "m.zarr")
    added, planned = in_fresh_process("""
        import tilerank as tr
        from tilerank.cluster.peak import peak_resident_memory
        backwards = tr.open("m.zarr")[::-1]
        planned, before = backwards.plan(memory="64MiB").peak_memory, peak_resident_memory()
        backwards.save("out", memory="64MiB")
        print(peak_resident_memory() - before, planned)
    """).split()
    assert int(added) <= int(planned) <= 64 * MiB
    assert tr.open("out").row_labels == names[::-1]
