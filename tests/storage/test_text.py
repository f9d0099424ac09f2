import bz2
import gzip
import lzma
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import numcodecs
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import tilerank as tr
from support import DTYPES, names, sample, small_tiles
from tilerank.errors import DamagedError, FormatError, InputChangedError
from tilerank.storage.formats.files import stream
from tilerank.storage.formats.text import lines, words
from tilerank.storage.formats.text import scan as scan

matrices = arrays(st.sampled_from(DTYPES), array_shapes(min_dims=2, max_dims=2, max_side=6))


NAN, INF = np.nan, np.inf
PACKERS = [partial(gzip.compress, mtime=0), bz2.compress, lzma.compress, numcodecs.Zstd().encode]


@contextmanager
def in_pieces(size):
    with (
        mock.patch.object(stream, "PIECE", size),
        mock.patch.object(scan, "JOINED_MEMORY", 52 * size),
    ):
        yield


def opened(content, **options):
    """The values, and the labels of the rows and of the columns."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "m.txt").write_bytes(content.encode() if isinstance(content, str) else content)
        matrix = tr.open(Path(folder, "m.txt"), **options)
        return matrix.compute(), matrix.row_labels, matrix.column_labels


def read(content, **options):
    return opened(content, **options)[0]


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
    with tempfile.TemporaryDirectory() as folder, in_pieces(segment):
        np.savetxt(Path(folder, "m"), values, delimiter=delimiter, newline=newline, **style)
        assert np.array_equal(tr.open(Path(folder, "m"))[rows].compute(), values[rows])


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf1.5,2\r\n3,4",
        b"\n\n  1.5   2  \n\n\t3 4 # last\n\n",
        b"1.5;2;\n;;\n3;4;\n",
        b"# caf\xe9\n1.5\t2\t\n+3\t4.\t\n\x1a",
        "% MATLAB\n   1.5000000e+00   2.0000000e+00\n   3.0000000e+00   4.0000000e+00\n",
        "# name: A\n# type: matrix\n# rows: 2\n# columns: 2\n 1.5 2\n 3 4\n\n\n",
        " 0.15D+01 0.2d1\n 0.3+001 4\n",
        "sep=;\n1,5;2\n3;4\n",
        "1,5 2,0\n3,0 4,0\n",
        "1,5\t2\n3\t4\n",
        '"1,5","2"\n"3","4"\n',
        '"1.5", "2"\n" 3", "4"\n',
        "1.5 ,  2  # one\n  3,4\n",
        "\t1.5\t2\n\t3\t4\n",
        "Results of run 3\n1.5 2\n3 4\n",
        "Results,\n,\n1.5,2\n3,4\n",
        "Title, with commas, three\n\n1.5;2\n3;4",
        *("1.5,2\n3,4\n".encode(e) for e in ("utf-16", "utf-16-le", "utf-16-be", "utf-32")),
        *(pack(b"1.5,2\n") + pack(b"3,4\n") for pack in PACKERS),
    ],
)
def test_untidy_files(content):
    values, rows, _ = opened(content)
    assert (values.tolist(), rows) == ([[1.5, 2], [3, 4]], None)


@pytest.mark.parametrize(
    ("content", "rows", "columns"),
    [
        ("x y\n1.5 2\n3 4\n", None, "xy"),
        ("Title,\nx,y\nkg,m\n1.5,2\n3,4\n", None, "xy"),
        ("Title,,\n,,\n,x,y\na,1.5,2\n,,\nb,3,4\n", "ab", "xy"),
        (",,,\n,x,y,\n,1.5,2,\n,3,4,\n", None, "xy"),
        (",0,1\n0,1.5,2\n1,3,4\n", "01", "01"),
        ('"x" "y"\n"1" 1.5 2\n"2" 3 4\n', "12", "xy"),
        ("     x  y\na  1.5  2\nb  3.0  4\n", "ab", "xy"),
        ('"";"x";"y"\n"7";1,5;2\n"9";3;4\n', "79", "xy"),
        ('"5","6"\n1.5,2\n3,4\n', None, "56"),
        ('"",0,1\n0,1.5,2\n1,3,4\n', "01", "01"),
        ('"","0","1"\n"0","1.5","2"\n"1","3","4"\n', "01", "01"),
        (",0,1,label\n0,1.5,2,a\n1,3,4,b\n", "01", "01"),
        (",,x,y\n0,7,1.5,2\n1,8,3,4\n", "01", "xy"),
        ("Sales, by region, 2026 Q1\n,x,y\n0,1.5,2\n1,3,4\n", "01", "xy"),
        ("n,# sold,y\na,1.5,2\nb,3,4\n", "ab", ["# sold", "y"]),
        ("ID,x,y\n7,1.5,2\n9,3,4\n", "79", "xy"),
        ("#,x,y\n1,1.5,2\n2,3,4\n", "12", "xy"),
        ("name,x,kind,y\na,1.5,C#,2\nb,3,5% off,4\n", "ab", "xy"),
        ("Sample 1\t1.5\t2\nSample 2\t3\t4\n", ["Sample 1", "Sample 2"], None),
        ('n,"x\r\n1",y\r\n"a,""b""",1.5,2\r\n5" c,3,4\r\n', ['a,"b"', '5" c'], ["x\r\n1", "y"]),
        ("n;é;y\n€;1,5;2\nb;3;4".encode("cp1252"), "€b", "éy"),
        ('2 2\n# 1.5 2 \n" 3 4 \n', '#"', None),
    ],
)
def test_labels_never_become_data(content, rows, columns):
    values, *labels = opened(content)
    assert values.tolist() == [[1.5, 2], [3, 4]]
    assert labels == [rows and list(rows), columns and list(columns)]


def test_a_header_that_is_asked_for_may_be_a_comment():
    values, _, columns = opened("# note\n# a,b\n1,2.5\n3,4.5", header=True)
    assert (values.tolist(), columns) == ([[1, 2.5], [3, 4.5]], ["a", "b"])


def test_a_vocabulary_keeps_every_token():
    tokens = ["#", "the", ",", "%", '"', "1", "nan", ". . .", "of", '"a"', "and", "to", "in", "is"]
    values, rows, _ = opened("".join(f"{t} {k}.5 -0.25 1e-3\n" for k, t in enumerate(tokens)))
    assert (rows, values[:, 0].tolist()) == (tokens, [k + 0.5 for k in range(len(tokens))])


@pytest.mark.parametrize(
    ("content", "values"),
    [
        ("1,,3\nNA,#N/A,\n-Inf,null,TRUE", [[1, NAN, 3], [NAN, NAN, NAN], [-INF, NAN, 1]]),
        ("1\t\t3\n4\t\t6\n", [[1, NAN, 3], [4, NAN, 6]]),
        ("1,2,\n3,4,5\n", [[1, 2, NAN], [3, 4, 5]]),
        ('"x"\n""\n1\n""\n', [[NAN], [1], [NAN]]),
        ("x;y\n1;2\n#NV;4\n", [[1, 2], [NAN, 4]]),
        ("1.234,5;2\n-1.000.000;1 000", [[1234.5, 2], [-1e6, 1000]]),
        ('"1,234.5",2\n"1,000",3', [[1234.5, 2], [1000, 3]]),
        ("1,234;5\n1,5;6", [[1.234, 5], [1.5, 6]]),
        ("1+2i,3\n-4.5i,1e2-1i", [[1 + 2j, 3], [-4.5j, 100 - 1j]]),
        (" (1,2) (3.5,-4)\n", [[1 + 2j, 3.5 - 4j]]),
        ("0,1,2\n3,4,5\n", [[0, 1, 2], [3, 4, 5]]),
        ("2 3\n1 2 3\n4 5 6\n", [[1, 2, 3], [4, 5, 6]]),
        ("1 2\n7 0.5 0.25\n", [[0.5, 0.25]]),
        ("9007199254740993 -1\n", [[2**53 + 1, -1]]),
        ("18446744073709551615\n+1\n", [[2**64 - 1], [1]]),
    ],
)
def test_values(content, values):
    np.testing.assert_array_equal(
        read(content), np.array(values, object).astype(read(content).dtype)
    )
    assert (read(content).dtype.kind in "iu") == all(type(x) is int for r in values for x in r)


@pytest.mark.parametrize(
    ("content", "option", "values"),
    [
        ("0,1,2\n7,3,9\n", {"header": True}, [[7, 3, 9]]),
        ("0,1\n0.5,0.25\n", {"header": False}, [[0, 1], [0.5, 0.25]]),
        ("land,2020,2021\na,7,3\nb,1,1\n", {"header": True}, [[7, 3], [1, 1]]),
        (",2,3\n4,5,6\n", {"header": True}, [[5, 6]]),
        ("x,y\n5,1,2\n9,3,4\n", {"index": True}, [[1, 2], [3, 4]]),
        ("a b\n3 1.5 2\n7 3 4", {"index": True}, [[1.5, 2], [3, 4]]),
        ("g,0,1\na,1,1\nb,0,2\n", {"header": True}, [[1, 1], [0, 2]]),
        (",v,v\ny,2020,2021\ng,,\na,0.5,1\nb,2,3\n", {"skip": 3}, [[0.5, 1], [2, 3]]),
        ("1,234;5\n", {"decimal": "."}, [[1234, 5]]),
        ("1.234;5\n", {"decimal": ","}, [[1234, 5]]),
        ("1,05\n2,5\n", {"decimal": ","}, [[1.05], [2.5]]),
        ("1,05\n2,5\n", {"delimiter": ","}, [[1, 5], [2, 5]]),
        ("1,2\n,\n3,\n", {"empty_rows": "keep"}, [[1, 2], [NAN, NAN], [3, NAN]]),
        ("x,y,z\n1,5%,2\n3,6%,4", {"columns": "z,1"}, [[2, 1], [4, 3]]),
        ("7 8 9 10\n1 2\n3 4\n", {"skip": 1}, [[1, 2], [3, 4]]),
    ],
)
def test_doubt_names_the_option_that_settles_it(content, option, values):
    with pytest.raises(FormatError, match="--" + next(iter(option)).replace("_", "-")):
        read(content)
    np.testing.assert_array_equal(read(content, **option), values)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no numbers"),
        (b"x,y\n", "no numbers"),
        (b"1 2\n\n# c\n3\n", "line 4, column 2: the row has 1 field"),
        (b"1,2\n3,4,5\n6,7\n", "line 2, column 3: the row has 3 fields"),
        (b"a 1\nb 1 2\nc 3 4\n", "line 1, column 3"),
        (b"1,2\n3,oops\n", "line 2, column 2: 'oops' is not a number"),
        (b"oops,2\n3,4\n", "line 1, column 1: 'oops'"),
        (b"1,2\n3,4\nx,y\n5,6\n", "line 3, column 1"),
        (b"1.0 #DIV/0!\n2.0 #DIV/0!\n", "line 1, column 2: '#DIV/0!'"),
        (b"1.5 2\t\n3\t4\n", "line 1, column 1"),
        (b"n,a,b\nx,n.d.,n.d.\ny,1,2\nz,3,4", "line 2, column 2"),
        (b"a,b,c\nerr,err,3\n1,2,3\n4,5,6", "line 2, column 1"),
        (b"a,b\n1,2\n########,4\n5,6", "line 3, column 1"),
        (b" 1.0-2.0 3.0\n 4.0-5.0 6.0", "line 1, column 1"),
        (b"# name: A\n# type: diagonal matrix\n1\n1\n", "diagonal"),
        (b"1 0x10\n2 3", "line 1, column 2"),
        (b"1,5;2\n3.25;4\n", "line 2, column 1"),
        (b"1.5 1e999\n", "too large for float64"),
        (b"1.5 9007199254740993\n", "float64 would round"),
        (b"1 99999999999999999999999\n", "does not fit"),
        (b"3 2\na 1.5 2\nb 3 4\n", "calls for 3"),
        (b"# name: A\n1 2\n# name: B\n3 4\n", "several variables"),
        (bytes(range(256)), "binary"),
    ],
)
def test_what_cannot_be_read_is_explained(content, message):
    with pytest.raises(FormatError, match=message):
        read(content)


@pytest.mark.parametrize("pack", PACKERS)
def test_a_compressed_file_in_any_direction_and_cut_short(here, pack):
    values = sample((200, 40))
    np.savetxt("plain", values)
    Path("m").write_bytes(packed := pack(Path("plain").read_bytes()))
    with in_pieces(5000), small_tiles():
        matrix = tr.open("m")
        assert np.array_equal(matrix[::-2, 3:].T.compute(), values[::-2, 3:].T)
        assert np.array_equal(matrix.save("m.zarr").compute(), values)
        assert np.allclose((matrix[::-1].T @ matrix).compute(), values[::-1].T @ values)
    Path("m").write_bytes(packed[:-9])
    with pytest.raises(DamagedError, match="cut short"):
        tr.open("m")


@given(
    arrays("f8", (7, 4), elements=st.floats(allow_nan=False) | st.just(NAN)),
    st.sampled_from([(",", "."), (";", ","), ("\t", "."), ("\t", ","), (" ", "."), ("|", ".")]),
    st.lists(st.text('ab ,;"#%\né', min_size=1).map("k{}z".format), min_size=11, max_size=11),
    st.tuples(st.booleans(), st.booleans(), st.sampled_from([0, 1, 2])),
    st.sampled_from(["utf-8-sig", "utf-16", "cp1252"]),
    st.integers(20, 300),
)
def test_what_pandas_writes(values, marks, names, style, encoding, piece):
    (delimiter, decimal), (header, index, quoting) = marks, style
    names = [name.replace("\n", "") if delimiter == " " else name for name in names]
    names[7:] = (f"{name}{k}" for k, name in enumerate(names[7:]))  # Twins suggest two levels.
    values[0], missing = 0.125, "" if index and delimiter != " " else "NA"
    text = pd.DataFrame(values, names[:7], names[7:]).to_csv(
        sep=delimiter, decimal=decimal, header=header, index=index, quoting=quoting, na_rep=missing
    )
    with in_pieces(piece):
        found, rows, columns = opened(text.encode(encoding), index=index or None)
    np.testing.assert_array_equal(found, values)
    assert columns == (names[7:] if header else None)
    assert rows == (names[:7] if index else None) or (delimiter == " " and not header)


@given(st.text("0123456789.eEdD+-xnaif()", min_size=1, max_size=7))
def test_the_fast_and_the_careful_parser_agree(word):
    wanted, options = words.value(word.encode()), {"header": False, "delimiter": " "}
    try:
        found = read(f"1.5 2\n1.5 {word}\n", **options)[1, 1]
    except FormatError:
        assert wanted is None or np.isinf(wanted)
    else:
        np.testing.assert_array_equal(
            found, NAN if word.endswith(")") and wanted is None else wanted
        )


def test_a_fault_deep_in_the_file_has_its_line_and_leaves_nothing(here):
    Path("m.txt").write_bytes(b"1.25 2.5\r\n" * 200_000 + b"1.25 oops\r\n")
    with pytest.raises(FormatError, match="line 200001, column 2"):
        tr.convert("m.txt", "m.zarr")
    assert names() == ["m.txt"]


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_long_lines_among_short_ones_and_line_breaks_in_quotes(end):
    values = sample((6, 300))
    rows = [f'"a{end}b{k}",' + ",".join(map(repr, row)) for k, row in enumerate(values.tolist())]
    found, labels, _ = opened(end.join([*rows[:3], "", "# note", *rows[3:], ""]))
    assert np.array_equal(found, values)
    assert labels[5] == f"a{end}b5"


def test_an_endless_line_is_refused():
    with mock.patch.object(lines, "LONGEST_LINE", 2**20), pytest.raises(FormatError, match="limit"):
        read(b"1 " * 2**20)


def test_an_edit_after_opening_is_noticed(here):
    Path("m.txt").write_text("1 2\n3 4\n")
    matrix = tr.open("m.txt")
    Path("m.txt").write_text("10 2\n3 4\n")
    with pytest.raises(InputChangedError):
        matrix.compute()


PARTS = [
    *'0123 \t\n\n\r,,;|.#%e-+j()"\x0b\x1a\x7f\x85\xa0',
    "NA",
    "id",
    "x",
    "1.5",
    "sep=",
    "\n1,2",
]


@given(
    st.lists(st.sampled_from(PARTS), max_size=30).map("".join),
    st.fixed_dictionaries(
        {}, optional={"header": st.booleans(), "index": st.booleans(), "skip": st.just(1)}
    ),
)
def test_any_text_gives_a_matrix_or_a_format_error(text, options):
    try:
        values, rows, columns = opened(text.encode("latin1"), **options)
    except FormatError as error:
        message = str(error)
    else:
        assert values.shape == (len(rows or values), len(columns or values.T))
        return
    assert "m.txt" in message
