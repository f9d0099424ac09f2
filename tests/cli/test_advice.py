"""An error that offers a way to read a file leads to the right numbers."""

import gzip
import re
import shlex
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io
from numpy.testing import assert_allclose, assert_array_equal

import tilerank as tr
from support import sample
from tilerank.cli.main import main
from tilerank.errors import FormatError

M = np.array([[5, 9, 2], [7, 3, 8], [4, 6, 1]])


@pytest.fixture
def command(here, capsys):
    np.savetxt("plain.csv", M, "%d", ",")
    np.savetxt("headed.csv", M, "%d", ",", header="0,1,2", comments="")
    with h5py.File("two.h5", "w") as file:
        file["M"], file["N"] = M, -M

    def run(line):
        with pytest.raises(SystemExit) as ended:
            main([*shlex.split(line), "-q"])
        error = capsys.readouterr().err
        assert bool(error) == bool(ended.value.code)
        return error

    return run


@pytest.mark.parametrize(
    ("line", "flag", "wanted"),
    [
        ("matmul plain.csv headed.csv", "--header-b", M @ M),
        ("matmul headed.csv plain.csv", "--header-a", M @ M),
        ("matmul plain.csv two.h5", "--key-b", M @ M),
        ("similarity two.h5 plain.csv --metric dot", "--key-x", M @ M.T),
        ("similarity plain.csv headed.csv --metric dot", "--header-y", M @ M.T),
        ("similarity headed.csv --metric dot", "--header", M @ M.T),
    ],
)
def test_a_flag_is_advised_for_its_operand(command, line, flag, wanted):
    error = command(f"{line} -o c.npy")
    assert re.search(r"\((--[\w-]+)", error)[1] == flag
    assert "Python" not in error
    assert not command(f"{line} -o c.npy {flag} {'M' * ('key' in flag)}")
    assert_array_equal(np.load("c.npy"), wanted)


def test_two_members_of_one_file(command):
    assert not command("matmul two.h5 two.h5 -o c.npy --key M --key-b N")
    assert_array_equal(np.load("c.npy"), -M @ M)
    assert not command("verify c.npy --product two.h5 two.h5 --key-a M --key-b N")


def test_advice_during_the_job_names_the_operand(command):
    Path("late.csv").write_text("x,y,z\n" + "1,2,3\n" * 2_000_000 + "1,2,oops\n")
    line = "matmul plain.csv late.csv --transpose-b -o c.npy"
    assert "(--columns-b)" in command(line)


def test_points_have_flags_of_their_own(command):
    line = "compress plain.csv --points headed.csv -o f.bllr --tol 1e-9"
    assert "(--header-points, --no-header-points)" in command(line)
    assert not command(f"{line} --header-points")
    assert_allclose(tr.open("f.bllr").compute(), M)


def test_raw_values_are_sent_to_convert(command):
    M.astype("<f4").tofile("m.raw")
    assert "`tilerank convert`" in command("matmul m.raw plain.csv -o c.npy")
    assert "`tilerank convert`" not in command("convert m.raw m.zarr")
    assert not command("convert m.raw m.zarr --shape 3x3 --dtype float32")
    assert_array_equal(tr.open("m.zarr").compute(), M)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: tr.top_k(x, k=1)[1],
        lambda x: tr.compress(x, "f.bllr", tol=1e-9, overwrite=True).compute(),
        lambda x: tr.estimate_compression(x).bytes_before,
        lambda x: tr.plot(x).axes[0].get_ylim(),
        lambda x: tr.matmul(M, x).compute(),
        lambda x: tr.similarity(M, x).compute(),
        lambda x: tr.kernel_matrix(x).compute(),
    ],
)
def test_python_calls_advise_what_they_take(command, call):
    with pytest.raises(FormatError, match=r"tr\.open\(path, key=") as caught:
        call("two.h5")
    assert_allclose(call(re.search(r"as in (\S+),", str(caught.value))[1]), call(M))
    with pytest.raises(FormatError, match=r"tr\.open\(path, header="):
        call("headed.csv")


@pytest.mark.parametrize(("suffix", "dtype"), [("fvecs", "<f4"), ("ivecs", "<i4"), ("bvecs", "u1")])
@pytest.mark.parametrize("rows", [1, 200])
def test_vectors_with_their_lengths(here, suffix, dtype, rows):
    values = abs(sample((rows, 5), "i4")).astype(dtype)
    data = b"".join(np.int32(5).tobytes() + row.tobytes() for row in values)
    for name, content in [
        ("v.bin", data),
        (f"v.{suffix}.gz", gzip.compress(data)),
        (f"v.{suffix}", data[:-1]),
    ]:
        Path(name).write_bytes(content)
        with pytest.raises(FormatError, match="length before each row"):
            tr.open(name)
    Path(f"v.{suffix}").write_bytes(data)
    assert_array_equal(tr.convert(f"v.{suffix}", "v.zarr").compute(), values, strict=True)


def test_known_formats_are_not_offered_as_raw_values(command):
    with scipy.io.FortranFile("records", "w") as file:
        for row in M.astype(float):
            file.write_record(row)
    with scipy.io.netcdf_file("old.nc", "w") as file:
        file.createDimension("x", 1)
    Path("g.bed").write_bytes(b"\x6c\x1b\x01\0\xff")
    tr.plot(M, "m.png")
    known = {"records": "Fortran", "old.nc": "netCDF 3", "g.bed": "PLINK"}
    for name, word in (known | {"m.png": "image"}).items():
        assert word in (error := command(f"convert {name} m.zarr"))
        assert "--shape" not in error
    Path("m.fbin").write_bytes(np.int32([3, 3]).tobytes() + M.astype("<f4").tobytes())
    flags = re.search(r"\((--shape.*)\)", command("convert m.fbin m.zarr"))[1]
    assert not command(f"convert m.fbin m.zarr {flags}")
    assert_array_equal(tr.open("m.zarr").compute(), M)
