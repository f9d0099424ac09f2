"""A short job of each kind. `make test-lowest` runs them with the oldest dependencies allowed."""

import json
from pathlib import Path

import dask.array as da
import h5py
import numcodecs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io
import scipy.sparse
import zarr
from PIL import Image

import tilerank as tr
from support import assert_product, covariance, relative_error, run, sample

pytestmark = pytest.mark.usefixtures("here")
A, B = sample((60, 20), seed=1), sample((20, 30), seed=2)


def write_hdf5(name):
    with h5py.File(name, "w") as file:
        file.create_dataset("a", data=A, compression="gzip")


def write_safetensors(name):
    header = json.dumps({"a": {"dtype": "F64", "shape": A.shape, "data_offsets": [0, A.nbytes]}})
    Path(name).write_bytes(len(header).to_bytes(8, "little") + header.encode() + A.tobytes())


WRITERS = {
    "a.npy": lambda name: np.save(name, A),
    "a.npz": lambda name: np.savez_compressed(name, A),
    "a.csv": lambda name: np.savetxt(name, A, delimiter=","),
    "a.txt.gz": lambda name: np.savetxt(name, A),
    "a.mtx": lambda name: scipy.io.mmwrite(name, A, precision=17),
    "a.h5": write_hdf5,
    "a.safetensors": write_safetensors,
    "a.parquet": lambda name: pq.write_table(pa.table({f"c{j}": A[:, j] for j in range(20)}), name),
    "sharded.zarr": lambda name: zarr.create_array(name, data=A, chunks=(8, 5), shards=(16, 20)),
    "rare.zarr": lambda name: zarr.create_array(
        name, data=A, zarr_format=2, compressors=numcodecs.LZMA()
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_convert_from(name):
    WRITERS[name](name)
    assert np.array_equal(tr.convert(name, "out.zarr").compute(), A)


@pytest.mark.parametrize("codec", ["zstd", "blosc", "gzip"])
def test_convert_to(codec):
    tr.convert(A, "a.zarr", codec=codec)
    assert np.array_equal(zarr.open_array("a.zarr")[:], A)
    assert np.array_equal(tr.convert("a.zarr", "a.csv").compute(), A)


def test_product_and_verify():
    np.save("a.npy", A)
    np.save("b.npy", B)
    run("matmul", "a.npy", "b.npy", "-o", "c.zarr")
    assert_product(zarr.open_array("c.zarr")[:], A, B)
    assert tr.verify("c.zarr", A, B).ok
    assert_product(tr.matmul(da.from_array(A, chunks=16), B).to_dask().compute(), A, B)


def test_compress_apply_and_plot():
    points, w = covariance(200)
    factors = tr.compress(w, "w.bllr", tol=1e-4, block=50, points=points)
    assert relative_error(factors.apply(w[0]), w @ w[0]) < 1e-3
    for source, name in ((factors, "factors.png"), (w, "values.png")):
        tr.plot(source, name)
        Image.open(name).verify()


def test_top_k():
    indices, _ = tr.top_k(A, B.T, k=3, metric="euclidean")
    assert np.array_equal(indices, np.linalg.norm(A[:, None] - B.T, axis=2).argsort()[:, :3])


def test_sparse_products():
    scipy.sparse.save_npz("s.npz", scipy.sparse.csc_array(A * (A > 1)))
    stored = tr.open("s.npz").save("s.zarr", sparse=True)
    assert_product((stored @ B).compute(), A * (A > 1), B)
    assert_product((stored.T @ stored).to_scipy().toarray(), (A * (A > 1)).T, A * (A > 1))


def test_decompositions():
    assert np.allclose(tr.linalg.svd(A, 3).s, np.linalg.svd(A, compute_uv=False)[:3])
    assert np.allclose(tr.linalg.lstsq(A, A @ B), B)
    assert np.allclose(tr.linalg.cholesky(A.T @ A, "k.chol").solve(A.T @ A @ B), B)
    tr.plot(tr.linalg.pca(A, 2), "components.png")


def test_local_cluster():
    with tr.local_cluster(workers=1, memory="512MiB"):
        assert_product(tr.matmul(A, B).save("c.zarr").compute(), A, B)


@pytest.mark.parametrize("store", ["bucket", "container"])
def test_object_store(store, request):
    url = request.getfixturevalue(store)
    a = tr.convert(A, f"{url}/a.npy")
    assert_product((a @ B).save(f"{url}/c.zarr").compute(), A, B)
    assert np.allclose(tr.linalg.svd(a, 2, dest=f"{url}/s.zarr").s, np.linalg.svd(A)[1][:2])
    assert np.allclose(tr.linalg.cholesky(a.T @ a, f"{url}/k.chol").solve(A.T @ A @ B), B)
    k = tr.kernel_matrix(np.arange(200.0), nugget=1)
    tr.linalg.cholesky(k, f"{url}/b.chol", tol=1e-4, block=50)
    assert np.allclose(k @ tr.open(f"{url}/b.chol").solve(np.ones(200), dest=f"{url}/x.npy"), 1)
