"""Files in binary formats and Matrix Market, as their own libraries write them."""

import gzip
import json
import re
import tempfile
import zipfile
from contextlib import chdir, suppress
from pathlib import Path
from unittest import mock

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
import scipy.io
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

import tilerank as tr
from support import names, sample, small_tiles
from tilerank.errors import FormatError
from tilerank.storage.formats.files import market


def hdf5(path, values, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("group/m", data=values, **options)
        file["scale"] = np.arange(3)


def through(write):
    def to_path(path, values):
        with open(path, "wb") as file:
            write(file, values)

    return to_path


def lists(path, values):
    column = pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
    pq.write_table(pa.table({"vector": column}), path, row_group_size=7)


def gzipped(path, values):
    with gzip.open(path, "w") as file:
        np.save(file, values)


def zipped(path, values):
    with (
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive,
        archive.open("m", "w") as file,
    ):
        np.savetxt(file, values)


WRITERS = {
    "npz": through(lambda file, a: np.savez(file, np.asfortranarray(a))),
    "deflated npz": through(lambda file, a: np.savez_compressed(file, m=a, v=np.ones(1))),
    "gzipped npy": gzipped,
    "hdf5": lambda path, a: hdf5(path, a.astype(a.dtype.newbyteorder())),
    "chunked hdf5": lambda path, a: hdf5(path, a, chunks=(2, 2), compression="gzip"),
    "safetensors": lambda path, a: safetensors.numpy.save_file({"m": a}, path),
    "parquet": lambda path, a: (
        pd.DataFrame(a).rename(columns=str).to_parquet(path, row_group_size=7)
    ),
    "parquet lists": lists,
    "market array": through(scipy.io.mmwrite),
    "market entries": through(lambda file, a: scipy.io.mmwrite(file, scipy.sparse.coo_array(a))),
    "zipped text": zipped,
}


@pytest.mark.parametrize("name", WRITERS)
@settings(max_examples=5)
@given(st.integers(2, 50), st.integers(2, 40), st.sampled_from(["f8", "i2"]), st.data())
def test_any_window_of_any_format(name, rows, cols, dtype, data):
    values, window = (
        sample((rows, cols), dtype),
        tuple(data.draw(st.slices(n)) for n in (rows, cols)),
    )
    with tempfile.TemporaryDirectory() as folder, chdir(folder), small_tiles():
        WRITERS[name]("m", values)
        assert np.array_equal(tr.convert("m", "m.zarr").compute(), values)
        assert np.array_equal(tr.open("m")[window].T.compute(), values[window].T)
        assert np.allclose(tr.matmul("m", tr.open("m").T).compute(), values @ values.T)


@pytest.mark.parametrize("name", WRITERS)
def test_damage_gives_a_matrix_or_our_error(here, name):
    WRITERS[name]("whole", values := sample((9, 4)))
    whole, rng = Path("whole").read_bytes(), np.random.default_rng(0)
    for size in rng.integers(len(whole) * 9 // 10, size=10):
        Path("m").write_bytes(whole[:size])
        with suppress(tr.TilerankError):
            assert np.array_equal(tr.open("m").compute(), values)
    for place in rng.integers(len(whole), size=0 if "hdf5" in name else 60):
        Path("m").write_bytes(whole[:place] + rng.bytes(1) + whole[place + 1 :])
        with suppress(tr.TilerankError):
            tr.open("m")[:20].compute()


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    ("symmetry", "dtype"),
    [("symmetric", "f8"), ("skew-symmetric", "i8"), ("hermitian", "c16"), ("general", "c16")],
)
def test_matrix_market_symmetries(here, sparse, symmetry, dtype):
    a = sample((37, 37), dtype)
    a = {"symmetric": a + a.T, "skew-symmetric": a - a.T, "hermitian": a + a.conj().T}.get(
        symmetry, a
    )
    scipy.io.mmwrite("m.mtx", scipy.sparse.coo_array(a) if sparse else a, symmetry=symmetry)
    with small_tiles(), mock.patch.object(market, "_PIECE", 50):
        assert np.array_equal(tr.convert("m.mtx", "m.zarr").compute(), a)
        assert np.array_equal(tr.open("m.mtx")[3::2, ::-3].to_dask().compute(), a[3::2, ::-3])


@pytest.mark.parametrize(
    ("rest", "outcome"),
    [
        ("pattern symmetric\n% note\n\n2 2 1\n2 1\n", [[0, 1], [1, 0]]),
        ("integer general\n1 2 2\n1 2 9007199254740993\n1 2 2\n", [[0, 2**53 + 3]]),
        ("real general\n1 2 0\n", [[0, 0]]),
        ("real general\n2 2 2\n1 1 5\n", "calls for 2"),
        ("real general\n2 2 1\n3 1 5\n", "row 3"),
        ("real general\n2 2 2\n1 1 5\n2 2 x\n", "line 4, column 3"),
    ],
)
def test_matrix_market_entries(here, rest, outcome):
    Path("m").write_text(f"%%MatrixMarket matrix coordinate {rest}")
    if isinstance(outcome, list):
        assert tr.open("m").compute().tolist() == outcome
        return
    with pytest.raises(FormatError, match=outcome):
        tr.convert("m", "m.zarr")
    assert names() == ["m"]


def test_matlab_is_transposed_and_complex(here):
    values = sample((3, 5), "c16")
    with h5py.File("m.mat", "w", userblock_size=512) as file:
        file["A"] = values.real.T
        file["Z"] = values.T.copy().view([("real", "f8"), ("imag", "f8")])
        for name in "AZ":
            file[name].attrs["MATLAB_class"] = np.bytes_("double")
    with open("m.mat", "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")
    with pytest.raises(FormatError, match="A, Z"):
        tr.open("m.mat")
    assert np.array_equal(tr.open("m.mat", key="A").compute(), values.real)
    assert np.array_equal(tr.open("m.mat/Z").compute(), values)


def test_a_sharded_checkpoint_in_bfloat16(here):
    import safetensors.torch
    import torch

    weights = {name: torch.randn(600, 500).bfloat16() for name in ("a.weight", "b.weight")}
    for name, weight in weights.items():
        safetensors.torch.save_file({name: weight}, f"{name[0]}.safetensors")
    index = {"weight_map": {name: f"{name[0]}.safetensors" for name in weights}}
    Path("model.safetensors.index.json").write_text(json.dumps(index))
    assert np.array_equal(tr.open(here, key="b.weight").compute(), weights["b.weight"].float())
    with pytest.raises(FormatError, match=r"a\.weight, b\.weight"):
        tr.open(here)


def test_parquet_labels_missing_values_and_large_integers(here):
    table = {"word": ["a", "b"], "x": [1, None], "note": ["c", "d"], "y": [2**53 + 1, 4]}
    pq.write_table(pa.table(table), "m")
    first = tr.open("m", columns="x")
    np.testing.assert_array_equal(first.compute(), [[1], [np.nan]])
    assert (first.row_labels, first.column_labels) == (["a", "b"], ["x"])
    assert tr.open("m", columns=["y"]).compute()[0, 0] == 2**53 + 1
    with pytest.raises(FormatError, match="exactly"):
        tr.open("m").compute()


def test_parquet_index_levels_and_tensors(here):
    pd.DataFrame({"g": ["a"], "year": [2020], "x": [1.5]}).set_index(["g", "year"]).to_parquet("m")
    assert tr.open("m").compute().tolist() == [[1.5]]
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(values := sample((2, 3)))
    pq.write_table(pa.table({"id": [b"\xff", b"a"], "n": [1, 2], "v": tensors}), "m")
    assert (tr.open("m").compute().tolist(), tr.open("m").row_labels) == (
        values.tolist(),
        ["ff", "61"],
    )


def test_raw_binary(here):
    Path("m").write_bytes(b"head" + (values := sample((5, 3))).astype(">f8").tobytes("F"))
    options = {"shape": (5, 3), "dtype": ">f8", "order": "F"}
    assert np.array_equal(tr.convert("m", "m.zarr", offset=4, **options).compute(), values)
    with pytest.raises(FormatError, match="124 bytes"):
        tr.open("m", **options)


def test_files_from_other_programs(shared_matrices):
    table = (shared_matrices / "SOURCES.md").read_text()
    rows = re.findall(
        r"^\| (\S+) \|.*\| (\(.*?\)) \| (\w+) \| (\d+) \| \S+ \| (\S+) \|", table, re.M
    )
    assert rows
    for name, shape, dtype, missing, weighted in rows:
        values = tr.open(shared_matrices / name).compute()
        assert (str(values.shape), values.dtype, np.isnan(values).sum()) == (
            shape,
            dtype,
            int(missing),
        )
        found = np.nansum(values.ravel() * np.arange(1.0, values.size + 1))
        assert found == pytest.approx(float(weighted), rel=1e-9)
