"""A user's program, written against the whole interface of release 0.1.0. It must keep working.

`python public_interface.py FOLDER` leaves a store of every format there. Those in `0.1.0/` were
written so, by that release. Never change what this program calls or expects.
"""

import inspect
import json
import os
import subprocess
import sys
from pathlib import Path

import dask.array as da
import numpy as np
import torch
import zarr
from numpy.testing import assert_allclose, assert_array_equal

import tilerank as tr
from tilerank import errors

M = np.arange(1.0, 25).reshape(6, 4) ** 1.5
POINTS = np.linspace(0, 1, 48)[::-1, None]
KERNEL = np.exp(-abs(POINTS - POINTS.T) / 0.5) + 0.1 * np.eye(48)
DISTANCES = np.linalg.norm(M[:, None] - M, axis=2)
OPTIONS = {"memory": "1GiB", "device": "cpu", "gpu_memory": "1GiB", "tf32": False}
OPTIONS |= {"progress": False, "scratch": None, "storage_options": None}


def network():
    model = torch.nn.Sequential(torch.nn.Linear(24, 32), torch.nn.Tanh(), torch.nn.Linear(32, 4))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(torch.arange(parameter.numel()).sin().view_as(parameter) / 4)
    return model.eval(), torch.arange(40.0 * 24).square().cos().view(40, 24)


def has(thing, names):
    for name in names.split():
        getattr(thing, name)
    assert str(thing)
    json.dumps(getattr(thing, "to_dict", dict)())


def matrices():
    rows = (
        f"{name};{';'.join(map(repr, row))}\n"
        for name, row in zip("abcdef", M.tolist(), strict=True)
    )
    Path("m.csv").write_text("Title\nname;w;x;y;z\n" + "".join(rows))
    reading = {"delimiter": ";", "decimal": ".", "header": True, "index": "name", "skip": 1}
    reading |= {"columns": "w,x,y,z", "empty_rows": "skip", "encoding": "utf-8"}
    a = tr.convert("m.csv", "labelled.zarr", chunks=(4, 3), codec="zstd", **reading, **OPTIONS)
    assert (a.shape, a.ndim, a.dtype, a.nbytes, len(a), bool(a)) == ((6, 4), 2, "f8", 192, 6, True)
    assert (a.row_labels, a.T[::-1].row_labels) == (list("abcdef"), list("zyxw"))
    has(a.report, "path plan device seconds flops tasks_run tasks_resumed notes")
    has(tr.info("m.csv", **reading), "path shape dtype chunks format nbytes bytes_on_disk")
    has(tr.info("labelled.zarr"), "complete status detected labels factors")
    product = tr.matmul(a, a.T, dtype="float32")
    has(product.plan("c.zarr", **OPTIONS), "memory_limit peak_memory device peak_gpu_memory")
    has(product.plan(algorithm="strassen"), "tasks flops bytes_read bytes_written")
    assert product.save("product.zarr", overwrite=True, **OPTIONS).row_labels is None
    has(tr.verify("product.zarr", a, a.T, **OPTIONS), "path ok checksums product_error")
    assert_allclose(product.to_dask(**OPTIONS).compute(), M @ M.T, 1e-6)
    assert_allclose((M.T @ a @ np.ones(4)).save("vector.zarr").compute(**OPTIONS), M.T @ M.sum(1))
    M.astype(">f8").tofile("m.raw")
    np.savez("m.npz", m=M, n=-M)
    raw = tr.open("m.raw", shape=(4, 6), dtype=">f8", order="F", offset=0, progress=False).T
    for operand in (raw, M.tolist(), da.from_array(M), zarr.open("labelled.zarr"), "m.npz/m"):
        assert_array_equal(np.asarray(tr.open(operand)[1:, ::-2]), M[1:, ::-2])
    assert_array_equal(
        tr.convert("m.npz", "n.npy", key="n", dtype="f4", labels=False), -M.astype("f4")
    )
    assert tr.random((2, 3), "int8", seed=1).compute().shape == (2, 3)
    assert a in [raw, product, a]
    assert a not in [raw, None, "a"]
    assert {a: 1}[a] == 1
    for function in (np.mean, np.real, np.trace, np.diag, np.size, np.median, np.linalg.norm):
        assert_allclose(function(a), function(M))
    assert isinstance(np.clip(a, 0, 9), np.ndarray)
    assert isinstance(np.dot(a, np.ones(4)), np.ndarray)
    has(tr.status("product.zarr"), "path state doing fraction seconds_left chunks_done driver")
    has(tr.cancel("product.zarr"), "dashboard cause has_earlier_result")
    return a


def factors():
    kernel = tr.kernel_matrix(POINTS, "matern", length_scale=0.5, nu=0.5, nugget=0.1, dtype="f8")
    choices = {"block": 16, "dtype": "float64", "points": POINTS, "symmetry": True, "seed": 0}
    f = tr.compress(kernel, "factors.bllr", tol=1e-9, overwrite=True, **choices, **OPTIONS)
    assert isinstance(f, tr.BLLR)
    has(f, "error nbytes ranks block_shape symmetric")
    has(f.report, "error bytes_before bytes_after ratio ratio_from_rank ratio_from_types")
    has(f.report, "ratio_from_symmetry block_shape ranks")
    u, s, vt = f.block(0, 1)
    assert_allclose((u * s) @ vt, KERNEL[np.ix_(*f.block_indices(0, 1))], atol=1e-8)
    for found in (f.apply(KERNEL[0], **OPTIONS), f.as_linear_operator() @ KERNEL[0], f @ KERNEL[0]):
        assert_allclose(np.asarray(found), KERNEL @ KERNEL[0])
    estimate = tr.estimate_compression(kernel, rank=1, blocks=3)
    has(estimate, "bytes_before symmetric")
    has(estimate.predictions[0], "block_shape goal error bytes_after ratio chosen")
    assert tr.plot(f, "ranks.png", "ranks", overwrite=True, **OPTIONS).axes


def similarities(a):
    assert_allclose(tr.similarity(a, M, "euclidean", dtype="f8"), DISTANCES, atol=1e-9)
    indices, _ = tr.top_k(a, None, 2, "euclidean", include_self=True, **OPTIONS)
    assert_array_equal(indices, DISTANCES.argsort()[:, :2])
    assert isinstance(tr.top_k(a, k=1, metric="euclidean", dest="neighbours.zarr"), tr.Report)
    assert tr.similar_pairs(a, threshold=45, metric="euclidean").nnz == 3
    tr.similar_pairs(a, threshold=45, metric="euclidean", dest="pairs.zarr", overwrite=True)
    tr.similarity_map(M, M, "dot", alpha=False).save("map.png", scale=(0, 9))


def networks():
    model, inputs = network()
    choices = {"reduce": 0.3, "reduce_flops": 0.3, "blocks": 1, "int8": False, "processor": None}
    report = tr.compress_model(model, "network.bllr", calibration=[inputs], **choices, **OPTIONS)
    has(report, "bytes_before bytes_after reduction saved_by_rank saved_by_int8 flops_removed")
    has(report, "answers agreement output_error")
    has(report.layers[0], "name shape bytes_before bytes_after blocks rank split reason")
    loaded = tr.load_model("network.bllr", network()[0], device="cpu")
    assert_allclose(loaded(inputs).detach(), model(inputs).detach(), atol=1e-3)
    options = {"original": None, "samples": 1, "device": "cpu", "progress": False}
    inspect.signature(tr.evaluate_model).bind("network.bllr", "data.txt", **options)


def commands():
    for line in (
        "random r.zarr --shape 4x4 --dtype float64 --seed 1 --memory 1GiB --device cpu --tf32",
        "convert m.csv d.zarr --skip 1 --header --index --chunks 2x2 --codec gzip --no-labels",
        "matmul d.zarr r.zarr -o e.npy --transpose-b --algorithm classical --scratch s -q",
        "verify e.npy --product d.zarr r.zarr --transpose-b",
        "compress m.npz --key m -o g.bllr --rank 1 --block 2 --no-symmetry --overwrite",
        "similarity d.zarr -o s.csv --metric dot --top-k 1 --include-self --transpose",
    ):
        command = [sys.executable, "-m", "tilerank", *line.split(), "--json"]
        assert json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["path"]


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    similarities(matrices())
    factors()
    networks()
    commands()
    has(tr.doctor(), "ok processes")
    with tr.local_cluster(1, "1GiB", threads=1, device="cpu", host="127.0.0.1", quiet=True):
        assert_allclose(tr.matmul(M, M.T).compute(), M @ M.T)
    assert tr.__version__
    for kind in (
        errors.ShapeError,
        errors.FormatError,
        errors.DoesNotFitError,
        errors.DamagedError,
    ):
        assert issubclass(kind, tr.TilerankError)
