"""A folder, a glob or a list of files is their concatenation by rows."""

import json
import os
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import s3fs
import scipy.sparse as sp
from numpy.testing import assert_array_equal

import tilerank as tr
from support import assert_product, in_fresh_process, interrupted_after, run, sample, small_tiles
from tilerank import errors

pytestmark = pytest.mark.usefixtures("here")
X = sample((60, 5))
FRAME = pd.DataFrame(X, [f"r{n}" for n in range(60)], list("abcde"))


@pytest.fixture
def parts():
    Path("d").mkdir()
    for number, part in enumerate(np.split(X, 12)):
        np.save(f"d/part-{number}.npy", part)
    for name in ("_SUCCESS", ".part-0.npy.crc", "part-1.npy.md5", "SHA256SUMS", "README.md"):
        Path("d", name).write_text("1 2 3 4 5")
    return [f"d/part-{number}.npy" for number in range(12)]


def test_folders_globs_and_lists(parts):
    for source in (
        "d",
        Path("d"),
        "d/part-*",
        "*/*.npy",
        "**/*.npy",
        parts,
        ("d/*-?.npy", "d/*1?.npy"),
    ):
        assert_array_equal(tr.open(source).compute(), X)
        assert [Path(name).name for name in tr.info(source).members] == [p[2:] for p in parts]
    assert_array_equal(tr.open(parts[::-1])[:5].compute(), X[-5:])
    assert_product((X.T @ tr.open("d")).compute(), X.T, X)
    assert_product(tr.matmul("d", X.T).compute(), X, X.T)
    assert tr.verify("d").ok
    with pytest.raises(errors.NotFoundError, match="matches no file"):
        tr.open("d/*.csv")
    with pytest.raises(errors.ArgumentError, match="overlaps"):
        tr.convert("d", "d/all.npy")


def test_the_commands(parts):
    assert json.loads(run("info", "d", "--json").stdout)["shape"] == [60, 5]
    run("convert", *parts, "all.npy")
    run("matmul", "d/*.npy", ",".join(parts[:2]), "--transpose-b", "-o", "g.npy")
    assert_array_equal(np.load("all.npy"), X)
    assert_product(np.load("g.npy"), X, X[:10].T)


def test_by_url(parts, bucket):
    s3fs.S3FileSystem(endpoint_url=os.environ["AWS_ENDPOINT_URL"]).put("d", f"{bucket}/d", True)
    for source in (f"{bucket}/d", f"{bucket}/d/part-*.npy"):
        assert_array_equal(tr.open(source).compute(), X)


def test_parquet_as_dask_writes_it():
    frame = dd.from_pandas(FRAME, npartitions=12, sort=False)
    frame.to_parquet("d", write_metadata_file=True)
    pd.testing.assert_frame_equal(tr.open("d").to_pandas(), FRAME)
    Path("d/_temporary").mkdir()
    with pytest.raises(errors.IncompleteError, match="_temporary"):
        tr.info("d")


def test_any_mixture_of_formats():
    Path("d/2").mkdir(parents=True)
    FRAME[:10].to_csv("d/1.csv")
    FRAME[10:20][list("edcba")].to_parquet("d/2/year=1.parquet")
    tr.open(FRAME[20:30]).save("d/3.zarr")
    sp.save_npz("d/10.npz", sp.csc_array(X[30:]))
    assert_array_equal(tr.open("d").compute(), X)
    assert tr.open("d").column_labels == list("abcde")


def test_sparse_shards_stay_sparse():
    for number, part in enumerate(np.split(X * (X > 1), 3)):
        sp.save_npz(f"{number}.npz", sp.coo_array(part).asformat(["csr", "csc", "coo"][number]))
    assert "stored entries" in str(tr.open("*.npz").sum(axis=0).plan())
    assert_array_equal(tr.open("*.npz").to_scipy().toarray(), X * (X > 1))


def test_a_shard_with_other_columns_is_named(parts):
    np.save(parts[7], X[:, :4])
    with pytest.raises(
        errors.ShapeError, match=r"part-7\.npy has 4 columns, and .*part-0\.npy has 5"
    ):
        tr.open("d")
    FRAME.to_csv("1.csv")
    FRAME.rename(columns={"b": "B"}).to_csv("2.csv")
    with pytest.raises(errors.ShapeError, match=r"2\.csv differs .*lacks b and has B"):
        tr.open("*.csv")


@pytest.mark.parametrize("kept", [0, 60, 200])
def test_a_truncated_shard_is_named(parts, kept):
    os.truncate(parts[3], kept)
    with pytest.raises(errors.TilerankError, match=r"part-3\.npy"):
        tr.open("d")


def test_a_missing_shard_is_noticed_where_the_names_count_them():
    for number in (0, 2):
        np.save(f"train-{number:05}-of-00003.npy", X)
    with pytest.raises(errors.NotFoundError, match="2 of the 3 files"):
        tr.open("train-*")
    assert tr.open(sorted(Path().glob("train-*"))).shape == (120, 5)


@pytest.mark.parametrize("is_changed", [False, True])
def test_the_identity_covers_every_member(parts, is_changed):
    with small_tiles(4):
        with interrupted_after(3):
            (tr.open("d") @ X.T).save("c.zarr")
        wanted = X.copy()
        if is_changed:
            wanted[-5:] = 1
            np.save(parts[-1], wanted[-5:])
        stored = (tr.open("d") @ X.T).save("c.zarr")
    assert (stored.report.tasks_resumed == 0) == is_changed
    assert_product(stored.compute(), wanted, X.T)


def test_no_file_stays_open():
    for number in range(300):
        np.save(f"{number}.npy", np.full((2, 3), number))
    script = """
        import resource, tilerank as tr
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        print((tr.open("*.npy").T @ tr.open("*.npy")).save("../g.zarr").sum().compute())
    """
    assert int(in_fresh_process(script)) == 18 * sum(n * n for n in range(300))


def test_tables_as_dask_and_pandas_divide_them(here, caplog):
    frame = pd.DataFrame({"x": np.arange(8.0), "y": np.arange(8.0) ** 2, "year": [1, 2] * 4})
    table = dd.from_pandas(frame, npartitions=4)
    table[table.x > 1].to_csv("text", index=False)  # Its first part is a header alone.
    assert np.array_equal(tr.open("text"), frame[2:])
    assert not caplog.text
    frame.to_parquet("hive", partition_cols=["year"])
    assert np.array_equal(tr.open("hive"), frame.sort_values(["year", "x"])[["x", "y"]])
    assert "left out the column year" in caplog.text
    (here / "lists").mkdir()
    lists = pa.table({"v": [[1.0, 2.0], [3.0, 4.0]]})
    for number, part in enumerate([lists[:0], lists]):
        pq.write_table(part, f"lists/{number}.parquet")
    assert np.array_equal(tr.open("lists"), [[1, 2], [3, 4]])


def test_matrices_with_names_like_those_of_other_files(here):
    for name in ("_a.npy", "license.npy", "sha1.npy"):
        np.save(name, np.ones((1, 2)))
    assert (len(tr.open("*.npy")), len(tr.open("_*.npy"))) == (2, 1)
