"""What works in one call works in all."""

import inspect
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import scipy.sparse
import zarr

import tilerank as tr
from support import covariance, names, sample
from tilerank.errors import ArgumentError, DTypeError
from tilerank.pipelines.engine.options import RunOptions, SaveOptions
from tilerank.storage.formats.reading import ReadOptions
from tilerank.storage.stores.native import NativeSource

pytestmark = pytest.mark.usefixtures("here")
A = sample((40, 12))
STORED = {"chunks": (7, 2), "codec": "zstd"}


@pytest.mark.parametrize(
    ("call", "kinds"),
    [
        (tr.open, [ReadOptions]),
        (tr.info, [ReadOptions]),
        (tr.convert, [ReadOptions, SaveOptions]),
        (tr.Matrix.compute, [RunOptions]),
        (tr.Matrix.save, [SaveOptions]),
        (tr.top_k, [SaveOptions]),
        (tr.compress_model, [RunOptions]),
    ],
)
def test_help_lists_the_shared_options(call, kinds):
    shared = {name for kind in kinds for name in kind.__annotations__}
    assert shared <= inspect.signature(call).parameters.keys()
    assert shared <= set(inspect.getdoc(call).splitlines())


def test_a_lazy_call_says_where_the_limit_belongs():
    a = tr.open(A)
    for call, arguments in [
        *[(f, [A]) for f in (tr.open, tr.similarity, tr.kernel_matrix, tr.linalg.norm)],
        *[(tr.matmul, [A, A.T]), (tr.random, [3]), (tr.where, [A, 1, 2]), (tr.concatenate, [[A]])],
        *[(a.sum, []), (a.astype, ["f4"]), (tr.similarity_map, [A, A])],
    ]:
        with pytest.raises(ArgumentError, match=r"lazy.*\.compute\(memory=") as refusal:
            call(*arguments, memory="1GiB")
        assert isinstance(refusal.value, TypeError)


def test_dir_hasattr_and_help_need_no_pytorch():
    script = """
import pydoc, sys
sys.modules["torch"] = None
import tilerank as tr
assert all(hasattr(tr, name) for name in dir(tr))
assert "budget for each parameter" in pydoc.render_doc(tr)
tr.load_model("any.bllr")
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "MissingPackageError: Models need PyTorch" in done.stderr.splitlines()[-1]


def layout(path):
    array = zarr.open_array(path)
    return array.chunks, type(array.compressors[0]).__name__


def test_any_stored_result_takes_chunks_and_a_codec():
    b, k = sample((40, 3), seed=1), covariance(40)[1] + np.eye(40)
    factor = tr.linalg.cholesky(k, "k.chol")
    results = {
        "product": (tr.matmul(A, A.T).save("product", **STORED), A @ A.T),
        "x": (tr.linalg.lstsq(A, b, dest="x", **STORED), np.linalg.lstsq(A, b)[0]),
        "y": (factor.solve(b, dest="y", **STORED), np.linalg.solve(k, b)),
        "z": (factor.solve(b, rtol=1e-12, dest="z", **STORED), np.linalg.solve(k, b)),
    }
    for path, (found, wanted) in results.items():
        assert layout(path) == ((7, 2), "ZstdCodec")
        assert np.allclose(found, wanted)
    values = tr.linalg.svd(A, 3, dest="svd", **STORED)[1]
    assert np.allclose(values, np.linalg.svd(A, compute_uv=False)[:3])
    tr.top_k(A, k=3, dest="top", **STORED)
    assert np.array_equal(tr.open("top", key="indices"), tr.top_k(A, k=3)[0])
    tr.similar_pairs(A, threshold=0, dest="pairs", chunks=(7,), codec="zstd")
    assert np.array_equal(tr.open("pairs"), tr.similar_pairs(A, threshold=0).toarray())
    for path, chunks in {
        "svd/U": (7, 2),
        "svd/s": (3,),
        "top/scores": (7, 2),
        "pairs/rows": (7,),
    }.items():
        assert layout(path) == (chunks, "ZstdCodec")
        assert tr.verify(path.partition("/")[0]).ok


def test_chunks_and_a_codec_are_refused_where_they_have_no_meaning():
    for message, call in {
        "Give dest=": lambda: tr.linalg.svd(A, 2, codec="zstd"),
        "is stored": lambda: tr.top_k(A, chunks=(2, 2)),
        "not Zarr": lambda: tr.open(A).save("a.npy", codec="zstd"),
        "no codec": lambda: tr.top_k(A, dest="a.csv", codec="zstd"),
        "each dimension": lambda: tr.linalg.pca(A, 2, dest="p", chunks=(3,)),
        "Unknown option": lambda: tr.open(A).compute(codec="zstd"),
    }.items():
        with pytest.raises(ArgumentError, match=message):
            call()
    assert not names()


def test_info_describes_objects_without_reading_them():
    Path("t.csv").write_text("name,x,y\na,1,2\nb,3,4\n")
    stored = tr.convert(A, "a.zarr", chunks=(8, 4))
    with mock.patch.object(NativeSource, "read_into", side_effect=AssertionError):
        assert tr.info(stored) == tr.info("a.zarr")
        for thing, shape, word in [
            (A, (40, 12), "in memory"),
            (A[0].tolist(), (12,), "in memory"),
            (scipy.sparse.eye_array(5).tocsr(), (5, 5), "sparse"),
            (stored @ stored.T, (40, 40), "lazy"),
            (stored[3:].T, (12, 37), "window"),
        ]:
            assert tr.info(thing).shape == shape
            assert word in tr.info(thing).format
    assert tr.info(tr.open("t.csv") * 2).labels == ("rows", "columns")
    assert tr.info(tr.linalg.pca(A, 2, dest="p")) == tr.info("p")
    with pytest.raises(DTypeError, match="several parts"):
        tr.info(tr.linalg.svd(A, 2))


def test_head_brings_the_first_rows_and_their_labels():
    Path("t.csv").write_text("name,x,<y>\n" + "".join(f"r{n},{n},0.5\n" for n in range(99)))
    table = tr.open("t.csv")
    assert "0.5" not in repr(table) + table._repr_html_()
    top = (table * 3).head(2)
    assert repr(top).split("\n")[1:] == ["    x  <y>", "r0  0  1.5", "r1  3  1.5"]
    assert all(text in top._repr_html_() for text in ("&lt;y&gt;", "r1", "1.5"))
    assert np.array_equal(table[:, 0].head(), range(5))
    assert table.T.head().column_labels == table.row_labels
    assert repr(table.sum().head()).endswith("4900.5")
    assert table.head(0).shape == (0, 2)
    lines = repr(tr.open(np.arange(900).reshape(30, 30))).splitlines()
    assert (len(lines), lines[3].split()[-2:]) == (23, ["39", "…"])
