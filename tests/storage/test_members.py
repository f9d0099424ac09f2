"""Containers give the member that was meant, and their refusals lead to it."""

import os
import re
import threading
import zipfile
from pathlib import Path

import anndata
import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse
from numpy.testing import assert_array_equal

import tilerank as tr
from support import sample
from tilerank.errors import FormatError, StorageError

pytestmark = pytest.mark.filterwarnings("ignore")
X = np.float32([[0, 2, 0, 1], [3, 0, 0, 0], [0, 0, 5, 4]])
FRAME = pd.DataFrame({"a": [0.5, 2.5, 4.5], "n": [10, 20, 30], "b": [1.5, 3.5, 5.5]})


def refusal(*arguments, **options):
    with pytest.raises(FormatError) as caught:
        tr.open(*arguments, **options)
    return str(caught.value)


def cells(x, path):
    found = anndata.AnnData(x, obsm={"X_umap": np.ones((3, 2))})
    found.obsp["distances"] = scipy.sparse.csr_matrix(np.eye(3))
    (found.write_zarr if path.endswith("zarr") else found.write_h5ad)(path)
    return path


@pytest.mark.parametrize("path", ["cells.h5ad", "cells.zarr"])
@pytest.mark.parametrize("layout", [scipy.sparse.csr_matrix, scipy.sparse.csc_matrix])
def test_a_sparse_x_is_not_passed_over(here, path, layout):
    assert_array_equal(tr.open(cells(layout(X), path)).compute(), X)
    assert_array_equal(tr.open(path, key="X").compute(), X)
    assert not re.search("indptr|indices|X/data", message := refusal(path, key="Y"))
    assert tr.open(re.search(r"as in (\S+),", message)[1]).shape == X.shape


@pytest.mark.parametrize("path", ["cells.h5ad", "cells.zarr"])
def test_a_dense_x_is_the_matrix(here, path):
    assert_array_equal(tr.open(cells(X, path)).compute(), X)


def test_the_parts_of_a_sparse_matrix_in_an_archive(here):
    x = scipy.sparse.csr_array(X)
    np.savez("g.npz", adj_data=x.data, adj_indices=x.indices, adj_indptr=x.indptr, features=X)
    assert "adj is a sparse matrix" in refusal("g.npz")
    assert_array_equal(tr.open("g.npz/features").compute(), X)
    np.savez("p.npz", X=scipy.sparse.csr_matrix(X), y=np.ones((3, 2)))
    assert "X is a pickle" in refusal("p.npz")


def test_a_larger_file_beside_an_array(here):
    np.savez("z.npz", m=sample((30, 30)))
    with zipfile.ZipFile("z.npz", "a") as archive:
        archive.writestr("README", "The matrix is m.")
    assert tr.open("z.npz").shape == (30, 30)
    with zipfile.ZipFile("z.npz", "a") as archive:
        archive.writestr("counts.csv", "1,2\n" * 5000)
    assert "counts.csv is a file beside" in refusal("z.npz")


def test_matlabs_sparse_matrices_and_cells(here):
    with h5py.File("m.mat", "w", userblock_size=512) as file:
        file["rhs"], file["#refs#/a"] = np.ones((1, 3)), np.ones((1, 2))
    assert tr.open("m.mat").shape == (1, 3)
    with h5py.File("m.mat", "r+") as file:
        file["#refs#/b"] = np.eye(3)
    assert "cells" in refusal("m.mat")
    with h5py.File("m.mat", "r+") as file:
        file.create_group("K").attrs["MATLAB_sparse"] = 3
        file["K/jc"] = np.zeros(4, "u8")
    assert_array_equal(tr.open("m.mat", key="K").compute(), np.zeros((3, 3)))
    assert "jc" not in refusal("m.mat", key="L")


@pytest.mark.parametrize("layout", ["fixed", "table"])
def test_a_frame_keeps_all_its_numbers(here, layout):
    FRAME.to_hdf("f.h5", key="df", format=layout)
    assert "pandas.read_hdf" in refusal("f.h5")
    assert "block" not in refusal("f.h5", key="df")
    pd.read_hdf("f.h5").to_parquet("f.parquet")
    assert_array_equal(tr.open("f.parquet").compute(), FRAME)


def test_a_frame_of_one_type_opens(here, caplog):
    FRAME[["b", "a"]].to_hdf("f.h5", key="df")
    for key in (None, "df", "df/block0_values"):
        assert_array_equal(tr.open("f.h5", key=key).compute(), FRAME[["b", "a"]])
    assert not caplog.text
    FRAME.assign(n=pd.date_range("2026", periods=3), word="x").to_hdf("f.h5", key="df")
    assert_array_equal(tr.open("f.h5").compute(), FRAME[["a", "b"]])
    assert "left out" in caplog.text


def test_links_and_tables_may_be_the_matrix(here):
    with h5py.File("m.h5", "w") as file:
        file["calibration"], file["notes"] = np.eye(3), FRAME[:1].to_records()
        file["same"], file["loop"] = file["calibration"], file["/"]
    assert tr.open("m.h5").shape == (3, 3)
    for name, member in [("records", FRAME.to_records()), ("X", h5py.ExternalLink("x.h5", "X"))]:
        with h5py.File("m.h5", "r+") as file:
            file[name] = member
        assert f"m.h5/{name} is a" in refusal("m.h5")


def test_a_netcdf_dimension_is_no_array(here):
    with netCDF4.Dataset("v.nc", "w") as file:
        file.createVariable("v", "f8", [file.createDimension("x", 3)])[:] = [1, 2, 3]
    assert tr.open("v.nc").compute().tolist() == [1, 2, 3]


@pytest.mark.parametrize("way", [{}, {"locking": True}, {"locking": False}, {"swmr": True}])
@pytest.mark.parametrize("chunks", [None, (2, 2)])
def test_a_file_that_is_open_for_reading_opens(here, way, chunks):
    with h5py.File("m.h5", "w", libver="latest") as file:
        file.create_dataset("X", data=X, chunks=chunks)
    with h5py.File("m.h5", "r", **way) as file:
        assert_array_equal(tr.open("m.h5").compute(), X)
        assert_array_equal(file["X"], X)
    with h5py.File("m.h5", "r+"), pytest.raises(StorageError, match="open for writing"):
        tr.open("m.h5")


@pytest.mark.parametrize("path", ["cells.h5ad", "cells.zarr"])
def test_anndata_without_x_needs_a_key(here, path):
    found = anndata.AnnData(obs=pd.DataFrame(index=[*"abc"]), obsm={"X_umap": np.ones((3, 2))})
    (found.write_zarr if path.endswith("zarr") else found.write_h5ad)(path)
    assert "without the array 'X'" in (message := refusal(path))
    assert tr.open(re.search(r"as in (\S+),", message)[1]).shape == (3, 2)


@pytest.mark.parametrize("target", ["/nowhere", "/X"])
def test_a_link_to_nothing_may_be_the_matrix(here, target):
    with h5py.File("m.h5", "w") as file:
        file["v"], file["alias"] = np.arange(3.0), h5py.SoftLink("/v")
    assert tr.open("m.h5").shape == (3,)
    with h5py.File("m.h5", "r+") as file:
        file["X"] = h5py.SoftLink(target)
    assert "m.h5/X is a link" in refusal("m.h5")
    assert tr.open("m.h5", key="v").shape == (3,)


def test_pickled_names_and_settings_are_not_the_matrix(here):
    names = np.array([f"the sample numbered {k}" for k in range(100)], object)
    np.savez("m.npz", X=X, names=names, meta={"seed": 1})
    assert_array_equal(tr.open("m.npz").compute(), X)
    for rival in ({"weights": np.ones((100, 100))}, np.ones((5, 5), object)):
        np.savez("m.npz", X=X, rival=rival)
        assert "rival is a pickle" in refusal("m.npz")


def piped(content):
    os.mkfifo("pipe")
    threading.Thread(target=Path("pipe").write_bytes, args=[content]).start()
    return Path("pipe").absolute()


@pytest.mark.parametrize("key", [None, "b"])
def test_a_piped_container_is_named_as_the_pipe(here, key):
    with netCDF4.Dataset("two.nc", "w") as file:
        axes = [file.createDimension(name, 2) for name in "yx"]
        for name in "ab":
            file.createVariable(name, "f8", axes, fill_value=-1)[:] = np.eye(2)
    pipe = piped(Path("two.nc").read_bytes())
    if key:
        report = tr.convert(pipe, "m.zarr", key=key, scratch="fast").report
        assert report.notes[0].startswith(f"{pipe}/b: ")
    else:
        advice = "Its arrays: a, b. To read one, give its name as key= (--key)."
        assert refusal(pipe) == f"{pipe} is an HDF5 file. {advice}"


def test_a_late_error_in_piped_text_names_the_pipe(here):
    matrix = tr.open(pipe := piped(b"1.5 2\n" * 300_000 + b"3 x\n"), scratch="fast")
    with pytest.raises(FormatError, match=f"^{re.escape(str(pipe))}, line 300001"):
        matrix.compute()
