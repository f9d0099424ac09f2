"""Large metadata is read in parts, and gives what reading it whole would."""

import json
import tempfile
import tracemalloc
from decimal import Decimal
from pathlib import Path
from unittest import mock

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import tilerank as tr
from support import sample
from tilerank.errors import DamagedError
from tilerank.storage.formats.files import parquet_footer
from tilerank.storage.fs.folder import LocalFolder
from tilerank.storage.stores import json_scan, metadata

TEXT = st.text('"\\{}[],: é', max_size=6)
JSON = st.recursive(
    st.none() | st.integers() | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
)


@given(JSON, JSON, st.integers(1, 40), st.sampled_from([None, 2]))
def test_an_abridged_document_keeps_what_matters(kept, dropped, block, indent):
    attributes = {"a": dropped, "tilerank": kept, "z": {"scale_factor": dropped}}
    document = {"shape": kept, "attributes": attributes, "consolidated_metadata": dropped}
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(metadata, "_LARGEST_WHOLE", block),
        mock.patch.object(json_scan, "_BLOCK", block),
    ):
        Path(folder, "zarr.json").write_text(json.dumps(document, indent=indent))
        found = metadata.read_document(LocalFolder(Path(folder)), "zarr.json")
    assert found == {"shape": kept, "attributes": {"tilerank": kept}}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "options",
    [{"zarr_format": 2}, {}, {"compressors": {"name": "numcodecs.lzma", "configuration": {}}}],
)
def test_packing_is_found_among_large_attributes(here, options):
    attributes = {"names": ["name"] * 100_000, "scale_factor": 0.5}
    zarr.create_array("z", data=np.array([[1, 2]]), attributes=attributes, **options)
    assert tr.open("z").compute().tolist() == [[0.5, 1]]


@pytest.fixture
def split_footers():
    with mock.patch.multiple(parquet_footer, _LARGEST_WHOLE=0, _BAND=2):
        yield


def mixed_table():
    return pd.DataFrame(
        {
            "kind": pd.Categorical(list("abcab")),
            "x": sample(5),
            "took": pd.to_timedelta(range(5), "s"),
            "n": pd.array([1, None, 3, 4, 5], "UInt8"),
            "record": [{"u": 1, "v": [2.0]}] * 5,
            "level": pd.Categorical([7, 8, 7, 8, 9]),
            "price": [Decimal("1.25")] * 5,
        },
        index=pd.Index(list("vwxyz"), name="row"),
    )


@pytest.mark.parametrize("options", [{}, {"columns": "n,level"}, {"index": "kind"}])
def test_a_split_footer_gives_what_the_whole_one_does(here, request, options):
    mixed_table().to_parquet("m", row_group_size=2)
    whole = tr.open("m", **options)
    request.getfixturevalue("split_footers")
    split = tr.open("m", **options)
    assert (split.row_labels, split.column_labels) == (whole.row_labels, whole.column_labels)
    assert_array_equal(split[::-2].compute(), whole.compute()[::-2], strict=True)


def test_lists_and_damage_under_a_split_footer(here, split_footers):
    values, rng = sample((9, 4)), np.random.default_rng(0)
    pq.write_table(pa.table({"a": ["x"] * 9, "b": ["y"] * 9, "v": list(values)}), "whole", 4)
    assert_array_equal(tr.open("whole").compute(), values)
    whole, refused = Path("whole").read_bytes(), 0
    for place in rng.integers(len(whole) // 2, len(whole), size=150):
        Path("m").write_bytes(whole[:place] + rng.bytes(1) + whole[place + 1 :])
        try:
            assert len(tr.open("m").compute()) == 9
        except tr.TilerankError:
            refused += 1
    assert refused


@pytest.mark.parametrize("version", [2, 3])
def test_absent_chunks_are_counted(here, version):
    array = zarr.create_array(
        "z",
        shape=(6, 4),
        chunks=(2, 2),
        dtype="f8",
        zarr_format=version,
        order="F" if version == 2 else None,
    )
    array[:4] = 1
    assert "2 of 6 chunks absent" in tr.info("z").status
    assert "2 of 6 chunks absent" in tr.matmul("z", np.ones(4)).save("y.zarr").report.notes[0]
    array[4:] = 1
    assert tr.info("z").status == "complete"
    assert not tr.convert("z", "copy.zarr").report.notes


def test_absent_chunks_of_hdf5_are_counted(here):
    with h5py.File("m.h5", "w") as file:
        file.create_dataset("m", (6, 4), "f8", chunks=(2, 2))[:2] = 1
    assert "4 of 6 chunks absent" in tr.info("m.h5").status


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("link", "options"),
    [
        ("m/c/0/0", {}),
        ("m/c/1", {}),
        ("m/c/0/0", {"compressors": {"name": "numcodecs.lzma", "configuration": {}}}),
        ("m/zarr.json", {}),
        ("m/.zattrs", {"zarr_format": 2}),
        ("m/.zarray", {"zarr_format": 2}),
        ("m", {}),
    ],
)
def test_a_dangling_link_is_an_error(here, link, options):
    group = zarr.create_group("z", zarr_format=options.get("zarr_format", 3))
    group.create_array(
        "m", data=np.ones((2, 2)), chunks=(1, 2), compressors=options.get("compressors")
    )
    group.create_array("v", data=np.ones(2))
    Path("z", link).rename("fetched")
    Path("z", link).symlink_to(here / "fetched")
    assert tr.open("z").compute().tolist() == [[1, 1], [1, 1]]
    Path("fetched").rename("elsewhere")
    for call in (lambda path: tr.open(path).compute(), tr.verify, tr.info):
        with pytest.raises(DamagedError, match="is a link to"):
            call("z")


def test_large_attributes_of_a_frame_are_not_parsed(here):
    frame = pd.DataFrame({"x": [1.5, 2.5]}, pd.Index([7, 9], name="row"))
    frame.attrs = {"lists": [[]] * 1_000_000}
    frame.to_parquet("m")
    tracemalloc.start()
    try:
        matrix = tr.open("m")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (matrix.compute().tolist(), matrix.row_labels) == ([[1.5], [2.5]], ["7", "9"])
    assert peak < 1.5 * Path("m").stat().st_size


def test_identifiers_in_parquet_are_not_silent(here, caplog):
    frame = pd.DataFrame({"x": [1, 3], "doc_id": [7, 9], "class_id": [2, 2]})
    frame.to_parquet("m", row_group_size=1)
    assert tr.open("m", index="doc_id").compute().tolist() == [[1, 2], [3, 2]]
    assert tr.open("m", columns="x,doc_id").shape == (2, 2)
    assert not caplog.text
    assert tr.open("m").shape == (2, 3)
    assert "index='doc_id'" in caplog.text
