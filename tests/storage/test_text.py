import gzip
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import tilerank as tr
from support import DTYPES, names, sample
from tilerank.errors import FormatError, InputChangedError
from tilerank.storage.text import scan

matrices = arrays(st.sampled_from(DTYPES), array_shapes(min_dims=2, max_dims=2, max_side=6))


def read(content):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "m.txt").write_bytes(content)
        return tr.open(Path(folder, "m.txt")).compute()


@given(matrices, st.sampled_from([(".txt", None), (".csv", ","), (".tsv", "\t")]))
def test_exports_read_back_exactly(values, style):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "m" + style[0])
        ours = tr.convert(values, path).compute()
        numpys = np.loadtxt(path, ours.dtype, delimiter=style[1], ndmin=2)
    for found in (ours, numpys):
        np.testing.assert_array_equal(found, values)
        if values.dtype.kind == "f":
            assert np.array_equal(np.signbit(found), np.signbit(values) & ~np.isnan(values))


@given(
    st.sampled_from(["f8", "f2", "c16", "i8"]),
    st.sampled_from([" ", ",", "\t", ";", ", ", "|"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.integers(5, 300),
    st.slices(12),
)
def test_savetxt_files_cut_anywhere(dtype, delimiter, newline, segment, rows):
    values = sample((12, 3), dtype)
    style = {"fmt": "%d" if dtype == "i8" else "%.18e", "header": "a, b; j", "footer": "end"}
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(scan, "_SEGMENT", segment):
        np.savetxt(Path(folder, "m"), values, delimiter=delimiter, newline=newline, **style)
        assert np.array_equal(tr.open(Path(folder, "m"))[rows].compute(), values[rows])


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf1.5,2\r\n3,4",
        b"\n\n  1.5   2  \n\n\t3 4 # last\n\n",
        b"1.5;2;\n;;\n3;4;\n",
        b"# caf\xe9\n1.5\t2\t\n+3\t4.\t\n\x1a",
    ],
)
def test_untidy_files(content):
    assert read(content).tolist() == [[1.5, 2], [3, 4]]


def test_integers_stay_exact():
    assert read(b"9007199254740993 -1\n").tolist() == [[2**53 + 1, -1]]
    assert read(b"18446744073709551615\n1\n").tolist() == [[2**64 - 1], [1]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no numbers"),
        (b"x y\n1 2\n", "line 1, column 1: 'x' is not a number"),
        (b"1 2\n\n# c\n3\n", "line 4 has 1 value, but the first row has 2"),
        (b"1,2,3\n4,,6\n", "line 2, column 2: '' is empty"),
        (b"1\t\t3\n4\t\t6\n", "line 1, column 2: '' is empty"),
        (b"\t0\t1\n0\t5\t6\n", "line 1, column 1: '' is empty"),
        (b"1,2,\n3,4,5\n", "line 2 has 3 values"),
        (b"1,5;2,5\n", "line 1, column 1: '1,5' is not a number"),
        (b"1,5\t2,5\n", "is not a number"),
        (b"1.0 #N/A\n2.0 #N/A\n", "line 1, column 2: '#N/A' is not a number"),
        (b"1.5 1e999\n", "too large for float64"),
        (b"1.5 9007199254740993\n", "float64 would round"),
        (b"1 99999999999999999999999\n", "does not fit"),
        ("1 2\n".encode("utf-16"), "UTF-16"),
        (gzip.compress(b"1 2\n", mtime=0), "compressed"),
        (bytes(range(256)), "binary"),
    ],
)
def test_what_cannot_be_read_is_explained(content, message):
    with pytest.raises(FormatError, match=message):
        read(content)


def test_a_fault_deep_in_the_file_has_its_line_and_leaves_nothing(here):
    Path("m.txt").write_bytes(b"1.25 2.5\r\n" * 200_000 + b"1.25 oops\r\n")
    with pytest.raises(FormatError, match="line 200001, column 2"):
        tr.convert("m.txt", "m.zarr")
    assert names() == ["m.txt"]


def test_an_endless_line_is_refused():
    with mock.patch.object(scan, "LONGEST_LINE", 2**20), pytest.raises(FormatError, match="limit"):
        read(b"1 " * 2**20)


def test_an_edit_after_opening_is_noticed(here):
    Path("m.txt").write_text("1 2\n3 4\n")
    matrix = tr.open("m.txt")
    Path("m.txt").write_text("10 2\n3 4\n")
    with pytest.raises(InputChangedError):
        matrix.compute()


@given(st.text("0123456789 \t\n\r,;.#e-+j()naif\x0b\x0c\x1c\x85\xa0", max_size=30))
def test_any_text_gives_a_matrix_or_a_format_error(text):
    try:
        assert read(text.encode("latin1")).ndim == 2
    except FormatError as error:
        message = str(error)
    else:
        return
    assert "m.txt" in message
