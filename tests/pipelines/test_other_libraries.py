"""Other libraries' objects as operands, and as results."""

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
import xarray as xr
from numpy.testing import assert_array_equal

import tilerank as tr
from support import assert_product, in_fresh_process, sample, small_tiles
from tilerank import errors

pytestmark = pytest.mark.usefixtures("here")
X = sample((20, 6))
ROWS, COLUMNS = [f"=é\n{n}" for n in range(20)], list("abcdef")
FRAME = pd.DataFrame(X, ROWS, COLUMNS)


def test_frames_and_series():
    pd.testing.assert_frame_equal(tr.open(FRAME).to_pandas(), FRAME)
    pd.testing.assert_series_equal(tr.open(FRAME.a).to_pandas(), FRAME.a, check_names=False)
    assert tr.open(pd.DataFrame(X)).row_labels is None
    assert tr.open(pd.DataFrame(X)[5:7]).row_labels == ["5", "6"]
    assert_product((tr.open(X.T) @ FRAME).compute(), X.T, X)
    assert_product(tr.matmul(FRAME.T, FRAME.a).compute(), X.T, X[:, 0])
    assert_array_equal((tr.open(X) - FRAME).compute(), 0 * X)
    sparse = FRAME.where(FRAME > 1, 0).astype(pd.SparseDtype(float, 0))
    assert_array_equal(tr.open(sparse).to_scipy().toarray(), X * (X > 1))


def test_a_frame_of_several_types(caplog):
    frame = FRAME.assign(n=pd.array([None, *range(19)], "Int16"), text="x", flag=True)
    A = tr.open(frame).save("f.zarr")
    assert "left out text" in caplog.text
    assert A.column_labels == [*COLUMNS, "n", "flag"]
    assert_array_equal(A.compute(), frame.drop(columns="text").to_numpy(float, na_value=np.nan))
    assert_array_equal(tr.open(frame.n).compute(), [np.nan, *range(19)])
    assert tr.open(frame.n[1:]).compute().dtype == "i2"
    with pytest.raises(errors.DTypeError, match="no numbers"):
        tr.open(frame.text)


@pytest.mark.parametrize("how", ["loaded", "lazy", "dask"])
def test_data_arrays(how):
    array = xr.DataArray(X, {"time": ROWS, "site": COLUMNS})
    if how != "loaded":
        array.to_netcdf("a.nc")
        array = xr.open_dataarray("a.nc", chunks=7 if how == "dask" else None)
    A = tr.open(array)
    assert (A.row_labels, A.column_labels) == (ROWS, COLUMNS)
    assert_product((A @ X.T).compute(), X, X.T)
    assert_array_equal(tr.open(array.T[1]).compute(), X[:, 1])
    assert array.variable._in_memory == (how == "loaded")


def test_to_xarray_is_lazy():
    found = (2 * tr.open(FRAME)).to_xarray()
    assert found.chunks
    assert float(found.sel(row=ROWS[3], column="b")) == 2 * X[3, 1]
    assert_array_equal(tr.open(X[0]).to_xarray().values, X[0])


def test_tensors():
    tensor = torch.tensor(X, requires_grad=True)
    for each in (tensor, tensor.T, tensor[:, 0], tensor.bfloat16(), tensor.to_sparse()):
        assert_array_equal(tr.open(each).compute(), each.detach().to_dense().double().numpy())
    assert_array_equal(tr.open((tensor * 1j).conj()).compute(), X * -1j)
    assert_product((tr.open(X.T) @ tensor).compute(), X.T, X)
    with pytest.raises(errors.DTypeError, match="CPU"):
        tr.open(torch.empty(2, 2, device="meta"))


def test_h5py_datasets():
    with h5py.File("a.h5", "w") as file:
        assert_array_equal(tr.open(file.create_dataset("g/x", data=X, chunks=(3, 3))).compute(), X)
    with h5py.File("a.h5") as file:
        A = tr.open(file["g/x"])
    assert_array_equal(A.compute(), X)


def test_arrow_tables():
    table = pa.concat_tables([pa.table(FRAME[:7]), pa.table(FRAME[7:])])
    pd.testing.assert_frame_equal(tr.open(table).save("t.zarr").to_pandas(), FRAME)
    assert_array_equal(tr.open(table[3:], columns="c,a").compute(), X[3:, [2, 0]])


def test_no_library_is_imported_for_the_user():
    script = """
        import sys, numpy as np, tilerank as tr
        (tr.open(np.eye(3)) @ [1, 2, 3]).save("a.parquet").compute()
        print(*{"pandas", "xarray", "torch", "h5py", "scipy.sparse", "anndata"} & set(sys.modules))
    """
    assert not in_fresh_process(script).strip()


@pytest.mark.parametrize("dtype", ["f8", "f2", "i1", "u8", "?"])
def test_parquet_is_what_pandas_reads(dtype):
    frame = abs(FRAME * 3).astype(dtype)
    with small_tiles(4):
        stored = tr.open(frame).save("a.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet("a.parquet"), frame)
    pd.testing.assert_frame_equal(stored.to_pandas(), frame)
    assert_array_equal(tr.open(frame.values).T.save("b.parquet"), frame.T)
    assert_array_equal(pd.read_parquet("b.parquet"), frame.T)


def test_what_parquet_cannot_hold():
    with pytest.raises(errors.ArgumentError, match="real numbers"):
        tr.open(X * 1j).save("a.parquet")
    with pytest.raises(errors.ArgumentError, match="labels=False"):
        tr.open(FRAME)[:, [0, 1, 0]].save("a.parquet")
    assert tr.convert(tr.open(FRAME)[:, [0, 1, 0]], "a.parquet", labels=False).shape == (20, 3)


def test_tables_of_neighbours_and_pairs():
    tr.top_k(FRAME, k=3, dest="n.parquet")
    table, (indices, scores) = pd.read_parquet("n.parquet"), tr.top_k(FRAME, k=3)
    assert list(table) == ["row", "rank", "match", "score", "row_label", "match_label"]
    assert_array_equal(table["match"], indices.ravel())
    assert_array_equal(table.score, scores.ravel())
    assert list(table.match_label) == [ROWS[n] for n in indices.ravel()]
    for threshold in (0.5, 2):
        tr.similar_pairs(X, threshold=threshold, dest="p.parquet", overwrite=True)
        pairs = tr.similar_pairs(X, threshold=threshold).tocoo()
        assert_array_equal(pd.read_parquet("p.parquet").T, [pairs.row, pairs.col, pairs.data])


def test_a_dataset_whose_file_has_been_replaced(here):
    for name, value in ("a.h5", 1), ("b.h5", 2):
        with h5py.File(name, "w") as file:
            file["m"] = np.full((2, 2), value)
    with h5py.File("a.h5") as file:
        (here / "b.h5").replace("a.h5")
        assert np.array_equal(tr.open(file["m"]), np.ones((2, 2)))


def test_intervals_are_no_numbers():
    frame = pd.DataFrame({"x": [1.0, 2.0], "q": pd.arrays.IntervalArray.from_breaks([0.0, 1, 2])})
    assert tr.open(frame).compute().tolist() == [[1], [2]]
