import json
import pickle
from pathlib import Path

import numcodecs
import numpy as np
import pytest
import zarr

import tilerank as tr
from support import sample
from tilerank.errors import DamagedError, FormatError, MemoryLimitError

LAYOUTS = [{}, {"compressors": None}, {"shards": (8, 8)}]


@pytest.mark.parametrize("options", [*LAYOUTS, {"zarr_format": 2}])
@pytest.mark.parametrize("fill", [7.0, np.nan])
def test_an_absent_chunk_is_the_fill_value(here, options, fill):
    array = zarr.create_array(
        "a", shape=(16, 16), chunks=(4, 4), dtype="f4", fill_value=fill, **options
    )
    array[:4, :4] = 1
    np.testing.assert_array_equal(tr.open("a").save("b").compute(), array[...])


@pytest.mark.parametrize("options", LAYOUTS)
@pytest.mark.parametrize("keep", [0, 24])
def test_a_truncated_chunk_is_named(here, options, keep):
    zarr.create_array("a", data=sample((16, 16)), chunks=(4, 4), **options)
    chunk = Path("a/c/1/0")
    chunk.write_bytes(chunk.read_bytes()[:keep])
    with pytest.raises(DamagedError, match="c/1/0"):
        tr.open("a").compute()
    with pytest.raises(DamagedError, match="c/1/0"):
        tr.verify("a")


@pytest.mark.parametrize("field", ["compressor", "filters"])
def test_pickles_are_never_loaded(here, field):
    class Payload:
        def __reduce__(self):
            return Path.touch, (here / "ran",)

    zarr.create_array("a", data=np.ones((2, 2)), zarr_format=2, compressors=None)
    metadata = json.loads(Path("a/.zarray").read_text())
    metadata[field] = {"id": "pickle"} if field == "compressor" else [{"id": "pickle"}]
    Path("a/.zarray").write_text(json.dumps(metadata))
    Path("a/0.0").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(FormatError, match="pickle"):
        tr.open("a").compute()
    assert not (here / "ran").exists()


def test_a_huge_compressed_chunk_is_refused_by_name_and_a_raw_one_is_not(here):
    shape = (20_000, 20_000)
    zarr.create_array("packed", shape=shape, chunks=shape, dtype="f4")
    zarr.create_array("raw", shape=shape, chunks=shape, dtype="f4", compressors=None)
    with pytest.raises(MemoryLimitError, match=r"20,000 × 20,000 chunk of .*packed"):
        (tr.open("packed") @ "raw").plan(memory="256MiB")
    assert (tr.open("raw") @ "raw").plan(memory="256MiB").peak_memory <= 2**28


def test_groups(here):
    group = zarr.create_group("g")
    group.create_array("deep/one", data=np.eye(2))
    assert tr.open("g").shape == (2, 2)
    group.create_array("two", data=np.eye(3))
    assert tr.open("g", key="two").shape == tr.open(group["two"]).shape == (3, 3)
    for key in (None, "three"):
        with pytest.raises(FormatError, match="deep/one, two"):
            tr.open("g", key=key)


def test_the_one_matrix_of_a_group_is_taken_among_vectors_and_without_a_root(here):
    group = zarr.create_group("g.zarr")
    for name, values in {"x": np.arange(3), "y": np.arange(3), "field": np.eye(3)}.items():
        group.create_array(name, data=values)
    assert "took the array field" in tr.info("g.zarr").detected
    Path("g.zarr/zarr.json").unlink()
    assert np.array_equal(tr.open("g.zarr").compute(), np.eye(3))


@pytest.mark.parametrize("metadata", ["", "[1]", "{}", '{"zarr_format": 3, "node_type": "array"}'])
def test_invalid_metadata(here, metadata):
    Path("zarr.json").write_text(metadata)
    with pytest.raises(FormatError):
        tr.open(".")


@pytest.mark.parametrize("codec", [numcodecs.Zstd(), numcodecs.Blosc(), numcodecs.LZ4()])
@pytest.mark.parametrize("length", [1, 99, 101])
def test_a_sound_stream_of_the_wrong_length_is_damage(here, codec, length):
    values = np.full(100, 0xA5, "u1")
    zarr.create_array("a", data=values, zarr_format=2, compressors=codec)
    assert np.array_equal(tr.open("a").compute(), values)
    Path("a/0").write_bytes(codec.encode(np.full(length, 0xA5, "u1")))
    with pytest.raises(DamagedError, match="chunk 0"):
        tr.open("a").compute()


@pytest.mark.parametrize(
    "codec",
    [
        numcodecs.Delta("f4"),
        numcodecs.AsType("f8", "f4"),
        numcodecs.FixedScaleOffset(1, 100, "f4", "i2"),
        numcodecs.Quantize(2, "f4"),
        numcodecs.BitRound(5),
    ],
)
@pytest.mark.parametrize("order", "CF")
def test_filters_decode_as_in_zarr(here, codec, order):
    style = {"chunks": (7, 5), "zarr_format": 2, "filters": [codec], "order": order}
    array = zarr.create_array("a", data=sample((20, 12), "f4"), **style)
    assert np.array_equal(tr.open("a").compute(), array[...])


@pytest.mark.parametrize("options", [{}, {"zarr_format": 2, "compressors": numcodecs.Adler32()}])
def test_a_store_that_a_task_cannot_see_is_not_read_as_its_fill_value(tmp_path, options):
    zarr.create_array(tmp_path / "a.zarr", data=np.ones((20, 20)), **options)
    lazy = tr.open(tmp_path / "a.zarr").to_dask()
    (tmp_path / "a.zarr").rename(tmp_path / "elsewhere")
    with pytest.raises(OSError, match="is gone, or is not mounted"):
        lazy.compute()
