"""Sparse matrices in the files that their own libraries write, and the stores that hold results."""

import bz2
import gzip
import json
import shutil
from pathlib import Path

import anndata
import biom
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse as sp
import zarr
from numpy.testing import assert_array_equal
from sklearn.datasets import dump_svmlight_file, load_svmlight_file, load_svmlight_files

import tilerank as tr
from support import assert_product, interrupted_after, run, sample, small_tiles, stages
from tilerank import errors
from tilerank.storage.sparse import band

pytestmark = [pytest.mark.usefixtures("here"), pytest.mark.filterwarnings("ignore")]
X = sample((24, 14)) * (sample((24, 14), seed=1) > 0.6)
X[5:9] = X[-1] = X[:, -1] = 0
ROWS, COLUMNS = [f"cell é{n}" for n in range(24)], [f"gene{n}" for n in range(14)]


def assert_opens(source, wanted, rows=None, columns=None, **reading):
    S, x = tr.open(source, **reading), sample((wanted.shape[1], 3))
    assert (S.shape, S.dtype) == (wanted.shape, wanted.dtype)
    assert_array_equal(S.compute(), wanted)
    assert_array_equal(S.to_scipy().toarray(), wanted)
    assert_array_equal(S.T[::2].to_dask().compute(), wanted.T[::2])
    assert_product((S @ x).compute(), wanted, x)
    assert "stored entries" in str(stages(S.sum(axis=0).plan()))
    assert (S.row_labels, S.column_labels) == (rows, columns)
    assert tr.info(source, **reading).shape == wanted.shape
    assert tr.verify(S).ok


def assert_no_shorter_matrix(path):
    whole = Path(path).read_bytes()
    for kept in (len(whole) // 2, len(whole) - 9):
        Path(path).write_bytes(whole[:kept])
        with pytest.raises(errors.TilerankError, match=Path(path).name):
            tr.open(path).compute()


@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "dia", "bsr"])
@pytest.mark.parametrize("compressed", [False, True])
def test_save_npz(layout, compressed):
    matrix = sp.bsr_array(X, blocksize=(3, 2)) if layout == "bsr" else sp.coo_array(X)
    sp.save_npz("s.npz", matrix.asformat(layout), compressed)
    assert_opens("s.npz", X)
    assert_no_shorter_matrix("s.npz")


@pytest.mark.parametrize("kind", [sp.csr_array, sp.coo_array])
def test_sparse_vectors(kind):
    sp.save_npz("v.npz", kind(X[0]))
    for source in ("v.npz", kind(X[0])):
        assert_array_equal(tr.open(source).compute(), X[0])
        assert_array_equal(tr.open(source).to_scipy().toarray(), X[0])


@pytest.mark.parametrize("symmetry", ["general", "symmetric", "skew-symmetric"])
def test_matrix_market(symmetry):
    square = X[:14] + {"general": 0, "symmetric": 1, "skew-symmetric": -1}[symmetry] * X[:14].T
    scipy.io.mmwrite("s.mtx", sp.coo_array(square), symmetry=symmetry, precision=17)
    assert_opens("s.mtx", scipy.io.mmread("s.mtx").toarray())


def test_a_huge_shape_costs_nothing():
    Path("g.mtx").write_text(
        "%%MatrixMarket matrix coordinate real general\n3000000 3000000 2\n3000000 7 2\n5 5 3\n"
    )
    found = (tr.open("g.mtx") @ np.ones(3_000_000)).compute(memory="256MiB")
    assert (found.nonzero()[0].tolist(), found.sum()) == ([4, 2_999_999], 5)


def cells(layout=sp.csr_matrix):
    obs, var = pd.DataFrame(index=ROWS), pd.DataFrame(index=pd.Index(COLUMNS, name="symbol"))
    found = anndata.AnnData(layout(X), obs, var, layers={"counts": sp.csc_matrix(2 * X)})
    found.raw, found.obsp["near"] = found, sp.csr_matrix(X @ X.T)
    found.obsm["X_pca"] = X[:, :3].copy()
    return found


@pytest.mark.parametrize("layout", [sp.csr_matrix, sp.csc_matrix])
@pytest.mark.parametrize("path", ["a.h5ad", "gzip.h5ad", "a.zarr", "v3.zarr"])
def test_anndata(path, layout):
    if path.endswith("zarr"):
        with anndata.settings.override(zarr_write_format=3 if "3" in path else 2):
            cells(layout).write_zarr(path)
    else:
        cells(layout).write_h5ad(path, compression="gzip" if "gzip" in path else None)
    assert_opens(path, X, ROWS, COLUMNS)
    for key in ("counts", "layers/counts"):
        assert_array_equal(tr.open(path, key=key).compute(), 2 * X)
    assert tr.open(f"{path}/layers/counts").column_labels == COLUMNS
    assert tr.open(path, key="raw/X").column_labels == COLUMNS
    assert tr.open(path, key="obsp/near").column_labels == ROWS
    scores = tr.open(path, key="obsm/X_pca")
    assert (scores.row_labels, scores.column_labels) == (ROWS, None)


def test_anndata_before_0_7():
    with h5py.File("old.h5ad", "w") as file:
        s, group = sp.csr_matrix(X), file.create_group("X")
        group.attrs.update(h5sparse_format="csr", h5sparse_shape=X.shape)
        group.update(data=s.data, indices=s.indices, indptr=s.indptr)
        for frame, labels in (("obs", ROWS), ("var", COLUMNS)):
            file[frame] = np.array(
                [(n.replace("é", "").encode(), 1) for n in labels], [("index", "S9"), ("n", "i8")]
            )
    theirs = anndata.read_h5ad("old.h5ad")
    assert_opens("old.h5ad", theirs.X.toarray(), list(theirs.obs_names), list(theirs.var_names))


@pytest.mark.parametrize(("group", "genes"), [("matrix", "features/id"), ("GRCh38", "genes")])
def test_10x_hdf5(group, genes):
    s = sp.csc_matrix(counts := np.int32(abs(X) * 9))
    with h5py.File("10x.h5", "w") as file:
        vectors = {"data": s.data, "indices": s.indices.astype("i8"), "indptr": s.indptr}
        names = {genes: np.char.encode(ROWS), "barcodes": np.char.encode(COLUMNS)}
        for name, values in {**vectors, **names, "shape": np.int32(s.shape)}.items():
            file.create_dataset(f"{group}/{name}", data=values, compression="gzip")
    assert_opens("10x.h5", counts, ROWS, COLUMNS)


def test_10x_folder():
    Path("10x").mkdir()
    with gzip.open("10x/matrix.mtx.gz", "wb") as file:
        scipy.io.mmwrite(file, sp.coo_array(counts := np.int64(abs(X) * 9)))
    features = "".join(f"{name}\tsymbol\tGene Expression\n" for name in ROWS)
    Path("10x/features.tsv.gz").write_bytes(gzip.compress(features.encode()))
    Path("10x/barcodes.tsv").write_text("\n".join(COLUMNS))
    assert_opens("10x", counts, ROWS, COLUMNS)
    Path("10x/barcodes.tsv").write_text("\n".join(COLUMNS[1:]))
    with pytest.raises(errors.FormatError, match="has 13 lines"):
        tr.open("10x")


@pytest.mark.parametrize("version", ["hdf5", "json", "dense json"])
def test_biom(version):
    table = biom.Table(values := np.round(X, 3), ROWS, COLUMNS)
    if version == "hdf5":
        with h5py.File("t.biom", "w") as file:
            table.to_hdf5(file, "tests")
    else:
        text = table.to_json("tests")
        if version == "dense json":
            dense = {"matrix_type": "dense", "data": values.tolist()}
            text = json.dumps(json.loads(text) | dense, indent=1)
        Path("t.biom").write_text(text)
    assert_opens("t.biom", biom.load_table("t.biom").matrix_data.toarray(), ROWS, COLUMNS)
    assert_no_shorter_matrix("t.biom")


@pytest.mark.parametrize("how", [{"format": "4"}, {}, {"do_compression": True}], ids=str)
@pytest.mark.parametrize("values", [X, X + 1j * X[::-1], X > 0, 0 * X], ids=lambda v: str(v.dtype))
def test_matlab_4_and_5(how, values):
    scipy.io.savemat("s.mat", {"b": np.ones(24), "title": "text", "K": sp.csc_array(values)}, **how)
    assert_opens(
        "s.mat", values.astype(np.result_type(values, float) if "format" in how else values.dtype)
    )
    assert_no_shorter_matrix("s.mat")


@pytest.mark.parametrize("kind", ["double", "logical", "complex"])
def test_matlab_7_3(kind):
    s = sp.csc_array(values := {"double": X, "logical": X > 0, "complex": X * (1 + 2j)}[kind])
    data = s.data.view(
        {"logical": "u1", "complex": [("real", "f8"), ("imag", "f8")]}.get(kind, "f8")
    )
    with h5py.File("s.mat", "w", userblock_size=512) as file:
        group = file.create_group("K")
        group.attrs["MATLAB_class"] = np.bytes_(kind.replace("complex", "double"))
        group.attrs["MATLAB_sparse"] = np.uint64(24)
        group.update(data=data, ir=s.indices.astype("u8"), jc=s.indptr.astype("u8"))
    assert_opens("s.mat", values)


@pytest.mark.parametrize(
    "style", [{}, {"zero_based": False}, {"query_id": np.arange(24), "comment": "a: b"}], ids=str
)
def test_svmlight(style):
    dump_svmlight_file(X, np.arange(24) % 2 * 2 - 1, "train.txt", **style)
    assert_opens("train.txt", wanted := load_svmlight_file("train.txt")[0].toarray())
    Path("train.bz2").write_bytes(bz2.compress(Path("train.txt").read_bytes()))
    assert_opens("train.bz2", wanted)


def test_svmlight_shards_agree_on_their_columns():
    Path("a.svm").write_text("1 1:2.5 3:1\n")
    Path("b.svm").write_text("1,4 0:1.5\n-1\n1 7:4 # a remark\n")
    a, _, b, _ = load_svmlight_files(["a.svm", "b.svm"], multilabel=True)
    assert_array_equal(tr.open("*.svm").compute(), sp.vstack([a, b]).toarray())


@pytest.mark.parametrize("pair", ["3", "3:", "x:1", "-1:2", "2:z", "1:2:3"])
def test_a_bad_pair_is_named(pair):
    Path("a.svm").write_text(f"1 1:2.5\n1 1:1 {pair}\n")
    with pytest.raises(errors.FormatError, match=f"a.svm, line 2: '{pair}'"):
        tr.open("a.svm").compute()


@pytest.mark.parametrize("dtype", ["f8", "c8", "i2", "?"])
def test_the_sparse_store_is_anndatas_csr(dtype, monkeypatch):
    monkeypatch.setattr(band, "SIZE", 16)
    values = (X * 9).astype(dtype)
    with small_tiles(4):
        stored = tr.open(pd.DataFrame(values, ROWS, COLUMNS)).save("s.zarr", sparse=True)
    assert stored.report.tasks_run > 3
    assert_array_equal(anndata.io.read_elem(zarr.open_group("s.zarr")).toarray(), values)
    assert_opens("s.zarr", values, ROWS, COLUMNS)
    assert tr.status("s.zarr").state == "complete"
    assert stored.T.save("t.zarr", sparse=True).row_labels == COLUMNS
    assert tr.open(X).save("t.zarr", overwrite=True).shape == X.shape


@pytest.mark.parametrize("shape", [(3, 4), (0, 4), (3, 0)])
def test_a_store_without_entries(shape):
    assert_array_equal(tr.open(np.zeros(shape)).save("s.zarr", sparse=True), np.zeros(shape))
    assert anndata.io.read_elem(zarr.open_group("s.zarr")).shape == shape


def test_damage_to_the_sparse_store_is_found():
    tr.open(pd.DataFrame(X, ROWS)).save("s.zarr", sparse=True)
    for victim in ("data/c/0", "indptr/c/0", "indptr/tilerank.rows.0.json"):
        path = Path(shutil.copytree("s.zarr", "t.zarr", dirs_exist_ok=True), victim)
        path.write_bytes(b"\1" + path.read_bytes()[1:])
        for use in (tr.verify, lambda name: tr.convert(name, "u.zarr")):
            with pytest.raises(errors.DamagedError, match=r"t\.zarr"):
                use("t.zarr")
    document = Path("s.zarr/zarr.json")
    document.write_text(document.read_text().replace('"format":1', '"format":2'))
    with pytest.raises(errors.FormatError, match="Upgrade"):
        tr.open("s.zarr")


def test_a_sparse_save_resumes(monkeypatch):
    monkeypatch.setattr(band, "SIZE", 16)
    sp.save_npz("s.npz", sp.csc_array(X))
    with small_tiles(4):
        with interrupted_after(5):
            (2 * tr.open("s.npz")).save("s.zarr", sparse=True)
        stored = (2 * tr.open("s.npz")).save("s.zarr", sparse=True)
    assert stored.report.tasks_resumed >= 5
    assert_array_equal(stored.compute(), 2 * X)


def test_pairs_open_as_the_matrix_that_is_returned():
    frame = pd.DataFrame(X, ROWS)
    tr.similar_pairs(frame, threshold=0.2, dest="p.zarr")
    wanted = tr.similar_pairs(frame, threshold=0.2).toarray()
    S = tr.open("p.zarr")
    assert_array_equal(S.compute(), wanted)
    assert_product((S @ X).compute(), wanted, X)
    assert S.row_labels == S.column_labels == ROWS
    assert tr.open("p.zarr/scores").shape == (np.count_nonzero(wanted),)


def test_the_commands_write_sparse_stores():
    sp.save_npz("s.npz", sp.csr_array(X))
    run("convert", "s.npz", "s.zarr", "--sparse", "--codec", "zstd")
    run("matmul", "s.zarr", "s.zarr", "--transpose-a", "-o", "g.zarr", "--sparse")
    assert_product(anndata.io.read_elem(zarr.open_group("g.zarr")).toarray(), X.T, X)
    with pytest.raises(errors.ArgumentError, match=r"\.zarr"):
        tr.open(X).save("s.npy", sparse=True)


@pytest.mark.parametrize("name", ["s.mtx", "coo.npz", "csc.npz"])
def test_the_square_of_a_huge_and_almost_empty_matrix(here, name):
    s = sp.random_array((10**6, 10**6), density=2e-9, rng=0)
    if name == "s.mtx":
        scipy.io.mmwrite(name, s)
    else:
        sp.save_npz(name, s.asformat(name[:3]))
    opened = tr.open(name)
    stored = (opened.T @ opened).save("gram.zarr", sparse=True)
    assert abs(stored.to_scipy() - s.T @ s).max() < 1e-15
