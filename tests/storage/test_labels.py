"""Names of rows and columns, and codecs, from a file through a store and back to text."""

import csv
import tempfile
from pathlib import Path

import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st

import tilerank as tr
from support import bytes_on_disk, interrupted_after, run, sample, small_tiles
from tilerank.errors import DamagedError

TABLE = "name,x,y,z\na,1.5,2,3\nb,4,5,6\n"
NAMES = st.lists(
    st.text("=+-@'\" ,\t#1é", max_size=4) | st.sampled_from(["id", "nan", "NA", "0,5"]),
    min_size=5,
    max_size=5,
)


def labels(matrix):
    return matrix.row_labels, matrix.column_labels


def test_labels_follow_windows_and_not_products(here):
    Path("m.csv").write_text(TABLE)
    stored = tr.convert("m.csv", "m.zarr")
    assert labels(stored) == (["a", "b"], ["x", "y", "z"])
    assert labels(stored[::-1, ::2].T.save("t.zarr")) == (["x", "z"], ["b", "a"])
    assert labels(stored[1].save("v.zarr")) == (["x", "y", "z"], None)
    assert labels(stored @ stored.T) == labels(tr.convert(stored, "n.csv", labels=False))
    assert np.loadtxt("n.csv", delimiter=",").tolist() == zarr.open("m.zarr")[:].tolist()
    assert labels(tr.convert(np.eye(2), "m.zarr", overwrite=True)) == (None, None)


def test_labels_in_an_object_store(here, bucket):
    Path("m.csv").write_text(TABLE)
    assert labels(tr.convert("m.csv", f"{bucket}/m.zarr", codec="zstd"))[0] == ["a", "b"]
    assert tr.convert(f"{bucket}/m.zarr", f"{bucket}/m.csv").column_labels == ["x", "y", "z"]


def test_damaged_labels_are_noticed(here):
    Path("m.csv").write_text(TABLE)
    tr.convert("m.csv", "m.zarr")
    Path("m.zarr/tilerank.rows.0.json").write_text('["b", "a"]')
    with pytest.raises(DamagedError, match=r"tilerank\.rows"):
        tr.verify("m.zarr")


@given(
    NAMES, st.sampled_from([".csv", ".tsv", ".txt"]), st.booleans(), st.booleans(), st.booleans()
)
def test_an_export_reads_back_and_holds_no_formula(names, suffix, header, index, is_whole):
    values = np.array([[0, 1, 2], [7, 3, 9]]) * (1 if is_whole else 1.0)
    rows = [[name] * index + row for name, row in zip(names, values.tolist(), strict=False)]
    with tempfile.TemporaryDirectory() as folder:
        source, copy = Path(folder, "in.csv"), Path(folder, "out" + suffix)
        with source.open("w", newline="") as file:
            top = [[""] * index + names[2:]] * header
            csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(top + rows)
        first = tr.open(source, header=header, index=index)
        first.save(copy)
        assert labels(tr.open(copy)) == labels(first)
        assert np.array_equal(tr.open(copy).compute(), values)
        delimiter = {".csv": ",", ".tsv": "\t", ".txt": " "}[suffix]
        cells = list(csv.reader(copy.read_text().splitlines(), delimiter=delimiter))
    for cell in cells[0] * header + [row[0] for row in cells] * index:
        assert not cell.lstrip().startswith(tuple("=+-@"))


@pytest.mark.parametrize("codec", ["zstd", "blosc", "gzip"])
def test_a_codec_resumes_verifies_and_opens_in_zarr(here, codec):
    values = sample((100, 70), "i4")
    with small_tiles():
        with interrupted_after(3):
            tr.convert(values, "m.zarr", codec=codec)
        stored = tr.convert(values, "m.zarr", codec=codec)
    assert stored.report.tasks_resumed == 3
    assert np.array_equal(zarr.open("m.zarr")[:], values)
    assert np.array_equal(tr.convert("m.zarr", "plain.zarr", chunks=(100, 7)).compute(), values)
    assert bytes_on_disk("m.zarr") < 0.6 * bytes_on_disk("plain.zarr")
    assert tr.info("m.zarr").complete
    Path("m.zarr/c/0/0").write_bytes(Path("m.zarr/c/0/1").read_bytes())
    Path("m.zarr/c/1/0").write_bytes(b"abc")
    with pytest.raises(DamagedError, match=r"c/0/0.*c/1/0"):
        tr.verify("m.zarr")


def test_the_commands_say_what_they_found(here):
    Path("m.csv").write_text(
        "Cities\ncountry;name;lat;lng\nFR;Paris;48,9;2,35\nIT;Rome;41,9;12,5\n"
    )
    said = run("convert", "m.csv", "a.zarr", "-q").stderr
    assert all(part in said for part in ("semicolons", "decimal commas", "text in name"))
    run("convert", "m.csv", "b.csv", "--index-column", "name", "--columns", "lng")
    assert Path("b.csv").read_text() == '"","lng"\n"Paris",2.35\n"Rome",12.5\n'
    assert "rows and columns" in run("info", "a.zarr").stdout
