"""Every kind of operand gives the same windows as NumPy."""

import tempfile
import warnings
from pathlib import Path
from unittest import mock

import dask.array as da
import numcodecs
import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from zarr.codecs import BloscCodec, BytesCodec, Crc32cCodec, GzipCodec, TransposeCodec

import tilerank as tr
from support import DTYPES, assert_product, sample
from tilerank.storage.core import raw
from tilerank.storage.stores.foreign import direct


def by_zarr(**options):
    def write(values, chunks, path):
        settings = dict(options)
        if sharded := settings.pop("sharded", False):
            shape = tuple(side * many for side, many in zip(chunks, (2, 3), strict=False))
            place = "start" if sharded == "start" else "end"
            settings["shards"] = {"shape": shape, "index_location": place}
        if settings.pop("transposed", False):
            settings["filters"] = [TransposeCodec(order=range(values.ndim)[::-1])]
        if settings.pop("swapped", False):
            values = values.astype(values.dtype.newbyteorder(">"))
        with warnings.catch_warnings(action="ignore"):
            array = zarr.create_array(
                path, shape=values.shape, dtype=values.dtype, chunks=chunks, **settings
            )
            array[...] = values
        return path

    return write


def npy(change):
    def write(values, chunks, path):
        with open(path, "wb") as file:
            np.save(file, change(values))
        return path

    return write


def in_memory_zarr(values, chunks, path):
    return zarr.create_array({}, data=values, chunks=chunks)


def strided(values, chunks, path):
    return np.repeat(values[::-1], 2, axis=-1)[..., ::2][::-1]


WRITERS = {
    "ndarray": lambda values, chunks, path: values,
    "fortran": lambda values, chunks, path: np.asfortranarray(values),
    "strided": strided,
    "memmap": lambda *given: np.load(npy(np.asarray)(*given), mmap_mode="r"),
    "fortran memmap": lambda *given: np.load(npy(np.asfortranarray)(*given), mmap_mode="r+"),
    "dask": lambda values, chunks, path: da.from_array(values, chunks=chunks),
    "npy": npy(np.asarray),
    "fortran npy": npy(np.asfortranarray),
    "big-endian npy": npy(lambda values: values.astype(values.dtype.newbyteorder(">"))),
    "tilerank": lambda values, chunks, path: tr.convert(values, path, chunks=chunks),
    "v3": by_zarr(),
    "v3 raw": by_zarr(compressors=None),
    "v3 big-endian": by_zarr(serializer=BytesCodec(endian="big"), compressors=[Crc32cCodec()]),
    "v3 blosc": by_zarr(compressors=BloscCodec(), transposed=True),
    "v3 gzip": by_zarr(
        compressors=[GzipCodec(), Crc32cCodec()],
        chunk_key_encoding={"name": "v2", "separator": "."},
    ),
    "v3 sharded": by_zarr(sharded=True),
    "v3 sharded, transposed": by_zarr(sharded=True, transposed=True),
    "v3 sharded raw": by_zarr(sharded=True, compressors=None),
    "v3 index first": by_zarr(sharded="start"),
    "v3 numcodecs": by_zarr(compressors={"name": "numcodecs.lz4", "configuration": {}}),
    "v3 rare codec": by_zarr(
        sharded=True, compressors={"name": "numcodecs.lzma", "configuration": {}}
    ),
    "v2 rare codec": by_zarr(zarr_format=2, compressors=numcodecs.LZMA(), order="F"),
    "v2": by_zarr(zarr_format=2),
    "v2 F": by_zarr(zarr_format=2, order="F", compressors=numcodecs.LZ4(), swapped=True),
    "v2 raw F": by_zarr(zarr_format=2, order="F", compressors=None),
    "v2 zlib": by_zarr(zarr_format=2, compressors=numcodecs.Zlib()),
    "v2 bz2": by_zarr(zarr_format=2, compressors=numcodecs.BZ2()),
    "v2 filtered": by_zarr(
        zarr_format=2, filters=[numcodecs.Shuffle(1), numcodecs.Zlib()], order="F"
    ),
    "zarr in memory": in_memory_zarr,
}


@st.composite
def cases(draw):
    shape = tuple(draw(st.lists(st.integers(1, 24), min_size=1, max_size=2)))
    chunks = tuple(draw(st.integers(max(1, n // 3), n + 2)) for n in shape)
    index = tuple(draw(st.slices(n) | st.integers(-n, n - 1)) for n in shape)
    return sample(shape, draw(st.sampled_from(DTYPES))), chunks, index


@given(st.sampled_from(list(WRITERS)), cases(), st.booleans())
def test_windows(writer, case, transpose):
    values, chunks, index = case
    with tempfile.TemporaryDirectory() as folder:
        matrix = tr.open(WRITERS[writer](values, chunks, Path(folder, "m")))
        if transpose:
            matrix, values, index = matrix.T, values.T, index[::-1]
        assert matrix[index].shape == values[index].shape
        np.testing.assert_array_equal(matrix[index].compute(), values[index], strict=True)


@pytest.mark.parametrize("writer", WRITERS)
def test_products(writer, tmp_path):
    a, x = sample((37, 29), "f4"), sample(29, "c8")
    matrix = tr.open(WRITERS[writer](a, (10, 7), tmp_path / "a"))
    vector = tr.open(WRITERS[writer](x, (11,), tmp_path / "x"))
    assert_product((matrix.T @ matrix).compute(), a.T, a)
    assert_product((matrix[::-2] @ vector).compute(), a[::-2], x)


@given(st.sampled_from(["npy", "big-endian npy", "v3 raw", "v2 raw F", "v3 sharded raw"]), cases())
def test_long_rows_and_huge_raw_chunks_are_read_by_offset(writer, case):
    values, chunks, index = case
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.multiple(raw, _SHORT_ROW=32, _WORKSPACE=64),
        mock.patch.object(direct, "CHUNK_BYTES", 0),
    ):
        matrix = tr.open(WRITERS[writer](values, chunks, Path(folder, "m")))
        np.testing.assert_array_equal(matrix[index].compute(), values[index], strict=True)


@pytest.mark.parametrize("mode", ["r+", "c"])
def test_unflushed_changes_to_a_memmap_are_read_and_kept(mode, here):
    np.save("a.npy", np.zeros((1500, 1000)))
    mapped = np.load("a.npy", mmap_mode=mode)
    mapped[700:] = 2
    expected = np.array(mapped)
    assert np.array_equal(tr.open(mapped[5:, 3:].T).save("a.zarr").compute(), expected[5:, 3:].T)
    assert np.array_equal(mapped, expected)


@pytest.mark.parametrize(
    ("name", "total", "weighted"),
    [
        ("zarrs_v3_sharded.zarr/group", 2016, 87360),
        ("zarrs_v3_missing_chunk.zarr/group/array", -71.19999991357, -3358.39998915),
        ("zarr_v2_blosc_F.zarr", 4950, 333300),
        ("matlab_ascii_coint.csv", 291098, 175829433),
    ],
)
def test_files_from_other_programs(shared_matrices, name, total, weighted):
    values = tr.open(shared_matrices / name).compute().astype("f8").ravel()
    assert np.nansum(values) == pytest.approx(total, rel=1e-9)
    assert np.nansum(values * np.arange(1, values.size + 1)) == pytest.approx(weighted, rel=1e-9)
