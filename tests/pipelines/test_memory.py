"""Measured peak memory stays under the plan's figure, and that under the limit."""

import gzip
import json
import re
import shutil
import subprocess
import sys

import anndata
import h5py
import numcodecs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io
import scipy.sparse
import zarr
from bed_reader import to_bed
from PIL import Image
from pyarrow import feather
from sklearn.datasets import dump_svmlight_file

import tilerank as tr
from support import run
from tilerank.units import MiB


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("memory")
    values = tr.random((5000, 5000)).compute()
    tr.convert(values, folder / "f4")
    np.save(folder / "f4.npy", values)
    np.save(folder / "points.npy", values[:, :2])
    tr.compress(tr.kernel_matrix(values[:, :2], length_scale=0.1), folder / "kernel.bllr", tol=1e-8)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def every_format(data):
    folder, values = data, np.load(data / "f4.npy")
    tr.convert(values, folder / "f2", dtype="f2")
    tr.convert(values * 100 // 1, folder / "i1", dtype="i1")
    tr.convert(values[:2500, :2500] * 2**24, folder / "i8", dtype="i8")
    tr.convert(values[:2000, :2000], folder / "c16", dtype="c16")
    tr.random((40, 1_000_000)).save(folder / "wide")
    np.save(folder / "twin.npy", values[:2000, 2:4])
    np.save(folder / "crowds.npy", values[:, :600] + 100 * (np.arange(5000) % 3)[:, None])
    np.save(
        folder / "image.npy", image := (values[:3000, :4998] * 9).astype("u1").reshape(-1, 4998, 3)
    )
    Image.fromarray(image).save(folder / "image.png", compress_level=0)
    tr.kernel_matrix(values[:, :2], length_scale=0.1).save(folder / "kernel")
    np.savetxt(folder / "square.txt", values[:1500, :1500])
    np.savetxt(folder / "wide.txt", values.reshape(-1, 200_000)[:12])
    np.savetxt(folder / "tall.txt", values.reshape(-1, 1)[:1_000_000] * 9, "%d")
    (folder / "wide.gz").write_bytes(gzip.compress((folder / "wide.txt").read_bytes(), 1))
    np.savez_compressed(folder / "fortran.npz", (values * 3).astype("i4").T)
    scipy.io.mmwrite(folder / "sparse.mtx", scipy.sparse.coo_array(values * (values < 0.04)))
    vectors = pa.FixedSizeListArray.from_arrays(values.ravel(), 500)
    pq.write_table(pa.table({"vector": vectors}), folder / "lists.parquet")
    pq.write_table(
        pa.table(dict(zip("abcde", values.reshape(5, -1), strict=True))), folder / "columns.parquet"
    )
    with h5py.File(folder / "chunked.h5", "w") as file:
        file.create_dataset("m", data=values, chunks=(700, 700), shuffle=True)
    for name, options in {
        "default": {},
        "rows": {"chunks": (64, 5000)},
        "large": {"chunks": (2500, 2500)},
        "raw": {"chunks": (5000, 5000), "compressors": None},
        "zlib": {"chunks": (1700, 1700), "zarr_format": 2, "compressors": numcodecs.Zlib(0)},
        "shuffled": {"chunks": (2048, 2048), "zarr_format": 2, "filters": [numcodecs.Shuffle(4)]},
        "big-shards": {"chunks": (2048, 2048), "shards": (4096, 4096)},
        "rare": {"chunks": (1500, 1500), "zarr_format": 2, "compressors": numcodecs.Adler32()},
        "sharded": {"chunks": (500, 500), "shards": (5000, 5000)},
    }.items():
        zarr.create_array(folder / name, data=values, **options)


@pytest.fixture(scope="module")
def sparse_formats(data):
    """Twelve million entries, of which one row and one column have far more than the others."""
    folder, rng = data, np.random.default_rng(0)
    shape, length = (400_000, 30_000), 12_000_000
    rows, cols = (rng.integers(side, size=length, dtype="i4") for side in shape)
    rows[:100_000], cols[-1_000_000:] = 7, 11
    coo = scipy.sparse.coo_array((rng.random(length, "f4"), (rows, cols)), shape)
    for form in ("coo", "csr", "csc"):
        scipy.sparse.save_npz(folder / f"{form}.npz", coo.asformat(form), compressed=False)
    csr = coo.tocsr()
    anndata.AnnData(csr).write_h5ad(folder / "cells.h5ad", compression="gzip")
    scipy.io.savemat(folder / "csc.mat", {"S": csr[:100_000].astype("f8")}, do_compression=True)
    dump_svmlight_file(csr[:60_000], np.zeros(60_000), str(folder / "pairs.svm"))
    tr.open(csr[:5000]).save(folder / "few", sparse=True)
    tr.random((30_000, 60)).save(folder / "right")
    tr.random((400_000, 20)).save(folder / "left")
    values = np.load(folder / "f4.npy")
    to_bed(folder / "calls.bed", (values * 3).astype("i1"))
    scipy.io.savemat(folder / "dense.mat", {"A": values})
    feather.write_feather(
        pa.table({f"c{k}": values.reshape(50, -1)[k] for k in range(50)}), folder / "table.feather"
    )
    np.save(folder / "cube.npy", np.asfortranarray(values.reshape(50, 500, 1000)))
    (folder / "shards").mkdir()
    for number, part in enumerate(np.split(values, 1000)):
        np.save(folder / "shards" / f"part-{number}.npy", part)


@pytest.fixture(autouse=True)
def in_data(data, monkeypatch, request):
    if request.node.get_closest_marker("stress"):
        request.getfixturevalue("every_format")
    monkeypatch.chdir(data)


def peak_within_plan(line, mebibytes):
    result = json.loads(
        run(*line.split(), "--memory", f"{mebibytes}MiB", "--json", "--overwrite").stdout
    )
    assert result["peak_memory"] <= result["plan"]["peak_memory"] <= mebibytes * MiB


@pytest.mark.stress
def test_strassens_method():
    line = "matmul f4-8192 f4-8192 -o out --algorithm strassen"
    tr.random((8192, 8192)).save("f4-8192")
    assert "of Strassen" in run(*line.split(), "--memory", "1GiB", "--dry-run").stdout
    peak_within_plan(line, 1024)
    assert "two levels" in run(*line.split(), "--memory", "2GiB", "--dry-run").stdout
    peak_within_plan(line, 2048)


@pytest.mark.stress
def test_many_large_tiles_that_all_cores_share():
    for name, shape in {"column-f4": (16384, 256), "row-f4": (256, 16384)}.items():
        tr.random(shape).save(name)
    peak_within_plan("matmul column-f4 row-f4 -o out", 512)


@pytest.mark.stress
@pytest.mark.parametrize(
    "line",
    [
        "matmul f4 f4 -o out",
        "matmul f4 f4 --transpose-a -o out.npy",
        "matmul f2 f2 -o out",
        "matmul i1 i1 --dtype int64 -o out",
        "matmul i8 i8 -o out",
        "matmul c16 c16 -o out",
        "matmul wide wide --transpose-b -o out",
        "matmul f4.npy raw -o out",
        "matmul default large -o out",
        "matmul rows sharded -o out",
        "matmul shuffled default -o out",
        "matmul big-shards default -o out",
        "matmul rare default -o out",
        "matmul zlib f4 -o out",
        "matmul square.txt square.txt -o out.txt",
        "convert wide.txt out",
        "convert tall.txt out",
        "convert wide.gz out --chunks 12x1000",
        "convert fortran.npz out --codec zstd",
        "convert sparse.mtx out",
        "convert lists.parquet out",
        "convert columns.parquet out --codec gzip",
        "convert chunked.h5 out --codec blosc",
        "convert sharded out.npy --dtype float64",
        "random out --shape 9000x9000",
        "compress kernel -o f.bllr --tol 1e-5",
        "compress kernel -o f.bllr --rank 20 --points points.npy",
        "compress rows -o f.bllr --tol 1e-3",
        "compress c16 -o f.bllr --ratio 6 --block 500",
        "compress square.txt -o f.bllr --tol 0.2 --blocks 2",
        "matmul kernel.bllr f4 -o out",
        "matmul f4 kernel.bllr -o out",
        "convert kernel.bllr out",
        "similarity f2 -o out --metric correlation",
        "similarity wide -o out --metric euclidean",
        "similarity crowds.npy -o out --metric euclidean --top-k 3",
        "similarity points.npy -o out --top-k 3000",
        "similarity points.npy twin.npy -o out --threshold 0",
        "similarity points.npy -o out.csv --threshold 0.9999",
        "similarity-map image.png image.npy -o out.png --metric cosine",
    ],
)
def test_commands(line):
    peak_within_plan(line, 256)


@pytest.mark.stress
@pytest.mark.parametrize(
    "line",
    [
        "matmul csr.npz right -o out",
        "matmul csc.npz right -o out",
        "matmul coo.npz right -o out",
        "matmul cells.h5ad left --transpose-a -o out",
        "matmul csc.mat right -o out",
        "matmul few few --transpose-b -o out",
        "matmul few few --transpose-b -o sparse-out --sparse",
        "convert csc.npz sparse-out --sparse",
        "convert pairs.svm sparse-out --sparse",
        "convert f4 sparse-out --sparse",
        "similarity few -o nearest --top-k 5",
        "matmul calls.bed calls.bed --transpose-b -o out",
        "convert dense.mat out",
        "convert table.feather out",
        "convert cube.npy out --flatten",
        "convert left out.parquet",
        "matmul shards f4 -o out",
    ],
)
def test_commands_on_sparse_and_other_inputs(line, sparse_formats):
    peak_within_plan(line, 256)


@pytest.mark.stress
@pytest.mark.parametrize(
    "line",
    [
        "svd kernel -o out -k 60",
        "svd kernel.bllr -o out -k 20",
        "svd wide -o out -k 10",
        "pca rows -o out -k 30 --tol 0.1",
        "pca left -o out -k 20 --scale",
        "pca cells.h5ad -o out -k 10 --scale --tol 0.2",
        "pca csc.npz -o out -k 5 --tol 0.2",
        "eigh kernel -o out -k 100",
        "lstsq crowds.npy points.npy -o out",
        "lstsq left left -o out --ridge 1",
        "cholesky kernel -o out",
    ],
)
def test_decompositions(line, sparse_formats):
    peak_within_plan(line, 256)


@pytest.mark.stress
def test_solving():
    run("cholesky", "kernel", "-o", "k.chol")
    peak_within_plan("solve k.chol f4 -o out", 256)


@pytest.mark.stress
@pytest.mark.parametrize("dimensions", [2, 3])
def test_gaussian_processes(dimensions):
    rng, flags = np.random.default_rng(0), "sites.npy --kernel matern --nugget 0.01 --tol 1e-7"
    np.save("sites.npy", 9 * rng.random((12_000, dimensions)))
    np.save("measured.npy", rng.random((12_000, 200)))
    peak_within_plan(f"compress {flags} --proxy -o f.bllr", 256)
    peak_within_plan(f"cholesky {flags} -o gp.chol", 256)
    peak_within_plan("solve gp.chol measured.npy -o out --rtol 1e-5", 256)


@pytest.mark.stress
@pytest.mark.parametrize("line", ["f4", "kernel --kind error"])
def test_pictures(line):
    done = run(
        "plot", *line.split(), "-o", "out.png", "--memory", "256MiB", "--json", "--overwrite"
    )
    assert json.loads(done.stdout)["peak_memory"] <= 256 * MiB


@pytest.mark.stress
@pytest.mark.parametrize(
    "line",
    [
        "matmul f4 f4 -o out",
        "convert large out",
        "convert zlib out",
        "compress c16 -o f.bllr --tol 0.3 --block 700",
        "svd kernel -o out -k 100",
        "svd f4 -o out -k 3 --tol 0.1",
        "lstsq c16 twin.npy -o out",
        "cholesky kernel -o out",
        "cholesky kernel -o out --tol 1e-10 --block 700",
    ],
)
def test_the_smallest_limit_that_a_refusal_names_is_enough(line):
    refusal = run(*line.split(), "--memory", "50MiB", "--overwrite", status=2).stderr
    peak_within_plan(line, int(re.search(r"--memory (\d+)MiB", refusal)[1]))


CALL = """
import sys, numpy as np, psutil, tilerank as tr
from tilerank.cluster.peak import peak_resident_memory
a = tr.open({operand})
before = psutil.Process().memory_info().rss
plan = (a @ a[:, :2000]).save("out", overwrite=True, memory="64MiB").report.plan
print(peak_resident_memory() - before, plan.peak_memory)
"""


@pytest.mark.parametrize(
    "operand", ["np.ones((5000, 5000), 'f4')", "np.load('f4.npy', mmap_mode='r').T", "'f4'"]
)
def test_in_a_users_process_the_limit_bounds_what_the_call_adds(operand):
    done = subprocess.run([sys.executable, "-c", CALL.format(operand=operand)], capture_output=True)
    added, planned = map(int, done.stdout.split())
    assert added <= planned <= 64 * MiB


FACTORS = """
import numpy as np, psutil, tilerank as tr
from tilerank.cluster.peak import peak_resident_memory
F, x, points = tr.open("kernel.bllr"), np.ones((5000, 100)), np.load("points.npy")
compress = tr.compress
before = psutil.Process().memory_info().rss
{call}
print(peak_resident_memory() - before)
"""


@pytest.mark.parametrize(
    ("call", "mebibytes"),
    [
        ("F.apply(x, memory=limit)", 40),
        ("F.apply(x, memory=limit)", 80),
        ("compress(tr.kernel_matrix(points), 'f.bllr', tol=1e-6, **options)", 96),
        ("compress(tr.open(x) @ x.T, 'f.bllr', tol=1e-6, **options)", 96),
    ],
)
def test_compressing_and_applying_in_a_users_process(call, mebibytes):
    limit = mebibytes * MiB
    script = f"limit = {limit}; options = dict(memory=limit, overwrite=True)"
    done = subprocess.run(
        [sys.executable, "-c", script + FACTORS.format(call=call)], capture_output=True
    )
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) <= limit


ALGEBRA = """
import numpy as np, psutil, scipy.special, tilerank as tr
from tilerank.cluster.peak import peak_resident_memory
a, b, g = tr.open("f4"), tr.open("default"), tr.open("i1")
order = np.random.default_rng(0).permutation(5000)
x = tr.where(g == 3, np.nan, g.astype("f4"))
z = tr.where(np.isnan(x), 0, (x - x.mean(axis=0, skipna=True)) / x.std(axis=0, skipna=True))
lazy = {}
before = psutil.Process().memory_info().rss
plan = lazy.save("out", overwrite=True, memory="96MiB").report.plan
print(peak_resident_memory() - before, plan.peak_memory)
"""


@pytest.mark.stress
@pytest.mark.parametrize(
    "expression",
    [
        "z[:1500] @ z[:1500].T / 5000",
        "np.exp(a @ b[:, :1500] / 5000) > a[:, :1500]",
        "scipy.special.erf(a + b.T * 1j) - tr.open('f4.npy')",
        "a.var(axis=0) + b.argmax(axis=1) + tr.linalg.norm(g)",
        "tr.open('wide').std(axis=0) + tr.open('wide').max(axis=0)",
        "g.astype('i8') ** 3 // 7",
        "b[order][:, order]",
        "tr.concatenate([a, b.T, g], axis=1)",
        "sum(tr.random((2000, 2000), 'f8', seed) for seed in range(30))",
        "(a @ b).diagonal() + tr.open('kernel.bllr').sum(axis=0)",
    ],
)
def test_algebra_in_a_users_process(expression):
    done = subprocess.run([sys.executable, "-c", ALGEBRA.format(expression)], capture_output=True)
    assert done.returncode == 0, done.stderr
    added, planned = map(int, done.stdout.split())
    assert added <= planned <= 96 * MiB
