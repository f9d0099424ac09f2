"""The formats of genetics, embeddings, MATLAB and Arrow, against their own libraries' reading."""

import gzip
from pathlib import Path

import bed_reader
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.io
import xarray as xr
import zarr
from gensim.models import KeyedVectors
from numpy.testing import assert_array_equal
from pyarrow import feather
from safetensors.numpy import save_file

import tilerank as tr
from support import sample, small_tiles
from tilerank import errors
from tilerank.storage.core import sliced
from tilerank.storage.formats.files import plink, stream

pytestmark = [pytest.mark.usefixtures("here"), pytest.mark.filterwarnings("ignore")]
X = sample((37, 22))
ROWS, COLUMNS = [f"é{n}" for n in range(37)], [f"c{n}" for n in range(22)]


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(stream, "PIECE", 300)
    monkeypatch.setattr(sliced, "_BATCH", 300)
    monkeypatch.setattr(plink, "_DECODED", 5)
    monkeypatch.setattr(plink, "_READ", 24)
    monkeypatch.setattr(plink, "_LINE", 2)
    with small_tiles(7):
        yield


def assert_opens(source, wanted, rows=None, columns=None, **reading):
    A = tr.open(source, **reading)
    assert A.dtype == wanted.dtype
    for window in (np.s_[:, :], np.s_[1::2, ::-3], np.s_[2:3, 1:]):
        assert_array_equal(A[window].compute(), wanted[window], strict=True)
    np.testing.assert_allclose((A.T @ np.ones(len(wanted))).compute(), wanted.sum(0), atol=1e-4)
    assert (A.row_labels, A.column_labels) == (rows, columns)


def assert_no_shorter_matrix(path, *lengths):
    whole = Path(path).read_bytes()
    for kept in (len(whole) // 2, len(whole) - 8, *lengths):
        Path(path).write_bytes(whole[:kept])
        with pytest.raises(errors.TilerankError, match=Path(path).name):
            tr.open(path).compute()


@pytest.mark.parametrize("major", ["SNP", "individual"])
def test_plink(major):
    calls = np.random.default_rng(0).choice([0, 1, 2, np.nan], X.shape).astype("f4")
    names = {"iid": [f"s{n}" for n in range(37)], "sid": COLUMNS}
    with bed_reader.create_bed("g.1.bed", 37, 22, names, major=major) as writer:
        for line in calls.T if major == "SNP" else calls:
            writer.write(line)
    with bed_reader.open_bed("g.1.bed") as bed:
        assert_opens("g.1.bed", bed.read(), bed.iid.tolist(), bed.sid.tolist())
    assert_no_shorter_matrix("g.1.bed")
    Path("g.1.fam").unlink()
    with pytest.raises(errors.NotFoundError, match=r"Put g\.1\.fam beside"):
        tr.open("g.1.bed")


@pytest.mark.parametrize("name", ["w.bin", "w.bin.gz", "lines.bin"])
def test_word2vec(name):
    (vectors := KeyedVectors(22)).add_vectors(ROWS, X)
    vectors.save_word2vec_format(name, binary=True)
    if name == "lines.bin":  # As the original program ends each vector.
        rows = (
            b"%s %s\n" % (n.encode(), v.tobytes()) for n, v in zip(ROWS, np.float32(X), strict=True)
        )
        Path(name).write_bytes(b"37 22\n" + b"".join(rows))
    theirs = KeyedVectors.load_word2vec_format(name, binary=True)
    assert_opens(name, theirs.vectors, theirs.index_to_key)
    assert_no_shorter_matrix(name)


@pytest.mark.parametrize("how", [{"format": "4"}, {}, {"do_compression": True}], ids=str)
@pytest.mark.parametrize("dtype", ["f8", "f4", "c16", "i2", "u1"])
def test_matlab_4_and_5(how, dtype):
    values = sample(X.shape, dtype)
    scipy.io.savemat("m.mat", {"n": 3.0, "name": "text", "A": values}, **how)
    assert_opens("m.mat", scipy.io.loadmat("m.mat")["A"])
    assert tr.open("m.mat/n").compute().tolist() == [[3]]
    assert_no_shorter_matrix("m.mat")


MATLAB = Path(scipy.io.matlab.__file__).with_name("tests") / "data"


@pytest.mark.parametrize(
    "kind", ["matrix", "complex", "sparse", "sparsecomplex", "3dmatrix", "bool"]
)
def test_files_that_matlab_wrote(kind):
    """They come with SciPy, from versions 4.2 to 8 and in both byte orders."""
    if not (paths := sorted(MATLAB.glob(f"test{kind}_*.mat"))):
        pytest.skip("this SciPy has no test data")
    for path in paths:
        name = scipy.io.whosmat(path)[0][0]
        wanted = scipy.io.loadmat(path)[name]
        wanted = wanted.toarray() if "sparse" in kind else wanted.reshape(len(wanted), -1)
        A = tr.open(path, flatten=True, key=name)
        assert A.dtype == {"bool": bool}.get(kind, complex if "complex" in kind else float)
        assert_array_equal(A.compute(), wanted)


def test_a_structure_is_not_passed_over():
    scipy.io.savemat("m.mat", {"Problem": {"A": X}, "b": np.ones(3)})
    with pytest.raises(errors.FormatError, match="Problem is one of MATLAB's cells, structures"):
        tr.open("m.mat")


def write_arrow(table, how):
    if how == "stream":
        with pa.ipc.new_stream("t.arrow", table.schema) as writer:
            writer.write_table(table, 10)
    elif how == "version 1":
        feather.write_feather(table, "t.arrow", version=1)
    else:
        feather.write_feather(table, "t.arrow", how, chunksize=10)
    return "t.arrow"


@pytest.mark.parametrize("how", ["lz4", "uncompressed", "stream", "version 1"])
def test_arrow(how):
    frame = pd.DataFrame(X, columns=COLUMNS).assign(name=ROWS, kind=pd.Categorical(ROWS))
    frame["c3"] = pd.array([None, *range(36)], "Int32")
    wanted = frame[COLUMNS].to_numpy(float, na_value=np.nan)
    assert_opens(path := write_arrow(pa.table(frame), how), wanted, ROWS, COLUMNS)
    assert_opens(tr.open(path, columns="c3,c3", index="kind"), wanted[:, [3, 3]], ROWS, ["c3"] * 2)
    assert_no_shorter_matrix(path)


@pytest.mark.parametrize("how", ["zstd", "stream", None])
def test_a_column_of_lists(how):
    table = pa.table({"id": ROWS, "embedding": list(np.float32(X))})
    assert_opens(write_arrow(table, how) if how else table, np.float32(X), ROWS)


@pytest.mark.parametrize("version", ["1.2", "1.3"])
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_gct(version, end):
    frame = pd.DataFrame(X, pd.Index([str(n + 7) for n in range(37)], name="Name"), COLUMNS)
    frame.insert(0, "Description", ["5' cap # 2", "12"] * 18 + ["na"])
    header, body = frame.to_csv(sep="\t").split("\n", 1)
    top = f"#1.2\n37\t22\n{header}\n"
    if version == "1.3":
        top = f"#1.3\n37\t22\t1\t1\n{header}\ndose\tna" + "\t0.5" * 22 + "\n"
    Path("e.gct").write_text(top + body, newline=end)
    Path("e.gct.gz").write_bytes(gzip.compress(Path("e.gct").read_bytes()))
    for path in ("e.gct", "e.gct.gz"):
        assert_opens(path, X, list(frame.index), COLUMNS)
    Path("e.gct").write_text(top + body.split("\n", 1)[1])
    with pytest.raises(errors.FormatError, match="calls for 37"):
        tr.open("e.gct")


D = np.round(np.linalg.norm(X[:12, None] - X[:12], axis=2), 3)


@pytest.mark.parametrize("separator", [" ", "\t", ","])
@pytest.mark.parametrize("is_lower", [True, False])
@pytest.mark.parametrize(
    ("has_size", "has_names", "diagonal"), [(1, 1, 0), (1, 1, 1), (0, 1, 0), (0, 0, 1), (1, 0, 0)]
)
def test_triangles(separator, is_lower, has_size, has_names, diagonal):
    lines = ["  12"] * has_size
    for k, row in enumerate(D):
        part = row[: k + diagonal] if is_lower else row[k + 1 - diagonal :]
        lines.append(separator.join([ROWS[k]] * has_names + [*map(str, part)]))
    Path("d.txt").write_text("\n".join(lines) + "\n")
    assert_opens("d.txt", D, *[ROWS[:12] if has_names else None] * 2)
    if has_size and not (is_lower and not diagonal and not has_names):
        Path("d.txt").write_text(
            "\n".join(lines[:-1] if is_lower and (has_names or diagonal) else lines[:-2])
        )
        with pytest.raises(errors.FormatError, match="triangle"):
            tr.open("d.txt")


def test_the_triangle_that_r_prints():
    Path("d.txt").write_text("    a   b   c\nb 1.5\nc 2.0 3.0\nd 4.0 5.0 6.5\n")
    wanted = np.array([[0, 1.5, 2, 4], [1.5, 0, 3, 5], [2, 3, 0, 6.5], [4, 5, 6.5, 0]])
    assert_opens("d.txt", wanted, list("abcd"), list("abcd"))
    for heading in ("a b c d", "Distances"):
        Path("d.txt").write_text(f"{heading}\na 0\nb 1.5 0\nc 2 3 0\nd 4 5 6.5 0\n")
        assert_opens("d.txt", wanted, list("abcd"), list("abcd"))


CUBE = sample((9, 5, 4, 3), "f4")


def in_hdf5(values, matlab=False, **options):
    with h5py.File("a.h5", "w") as file:
        dataset = file.create_dataset("v", data=values.T if matlab else values, **options)
        dataset.attrs.update({"MATLAB_class": np.bytes_("single")} if matlab else {})
    return "a.h5"


CUBES = {
    "ndarray": lambda: CUBE,
    "Fortran ndarray": lambda: np.asfortranarray(CUBE),
    "npy": lambda: np.save("a.npy", CUBE) or "a.npy",
    "Fortran npy": lambda: np.save("a.npy", np.asfortranarray(CUBE)) or "a.npy",
    "npz": lambda: np.savez_compressed("a.npz", np.asfortranarray(CUBE)) or "a.npz",
    "safetensors": lambda: save_file({"w": CUBE}, "a.safetensors") or "a.safetensors",
    "HDF5": lambda: in_hdf5(CUBE),
    "chunked HDF5": lambda: in_hdf5(CUBE, chunks=(2, 2, 3, 1)),
    "MATLAB 7.3": lambda: in_hdf5(CUBE, True, compression="gzip"),
    "MATLAB 5": lambda: scipy.io.savemat("a.mat", {"v": CUBE}, do_compression=True) or "a.mat",
    "Zarr": lambda: zarr.create_array("a.zarr", data=CUBE, chunks=(4, 2, 2, 2)),
    "Zarr in memory": lambda: zarr.create_array({}, data=CUBE, chunks=(4, 2, 2, 2)),
    "DataArray": lambda: xr.open_dataarray(xr.DataArray(CUBE).to_netcdf("a.nc") or "a.nc"),
    "dask": lambda: xr.DataArray(CUBE).chunk(2).data,
}


@pytest.mark.parametrize("kind", CUBES)
def test_flatten(kind):
    with pytest.raises(errors.ShapeError, match=r"flatten=True \(--flatten\)"):
        tr.open(source := CUBES[kind]())
    assert_opens(source, CUBE.reshape(9, -1), flatten=True)
    assert_array_equal((2 * tr.open(source, flatten=True)).save("b.zarr"), 2 * CUBE.reshape(9, -1))


@pytest.mark.parametrize("path", ["t.nc", "t.zarr"])
def test_a_flattened_variable_is_decoded(path):
    packed = {"t": {"dtype": "i2", "scale_factor": 0.01, "_FillValue": -99}}
    field = xr.Dataset({"t": (("time", "lat", "lon"), np.where(CUBE > 1, np.nan, CUBE)[..., 0])})
    (field.to_netcdf if path == "t.nc" else field.to_zarr)(path, encoding=packed)
    assert_opens(path, xr.open_dataset(path).t.values.reshape(9, -1), flatten=True)


def test_a_triangle_whose_names_end_in_numbers(here):
    text = "4\nSample 1\nSample 2\t1\nSample 3\t2\t3\nSample 4\t4\t5\t6\n"
    (here / "tabs.txt").write_text(text)
    assert tr.open("tabs.txt")["Sample 3"].compute().tolist() == [2, 3, 0, 6]
    (here / "spaces.txt").write_text(text.replace("\t", " "))
    with pytest.raises(errors.FormatError, match="ends in a number"):
        tr.open("spaces.txt")
