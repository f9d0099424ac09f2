"""Text that could be misread: it gives the right numbers, or advice that leads to them."""

import io
import json
import re
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import dump_svmlight_file, load_svmlight_file

import tilerank as tr
from tilerank.errors import ArgumentError, DamagedError, FormatError
from tilerank.storage.formats.files import stream

NAN = np.nan
SQUARE = [[1, 2], [3, 4]]
GROUPED = [[1200, 3], [4500, 6]]
HALVES = np.arange(9).reshape(3, 3) + 0.5

pytestmark = pytest.mark.usefixtures("here")


def opened(content, **options):
    """The values, and the labels of the rows and of the columns."""
    Path("m.txt").write_bytes(content.encode() if isinstance(content, str) else content)
    matrix = tr.open("m.txt", **options)
    return matrix.compute(), matrix.row_labels, matrix.column_labels


def read(content, **options):
    return opened(content, **options)[0]


@pytest.mark.parametrize("mark", "\t,;|")
@pytest.mark.parametrize("index", [True, False])
def test_spaces_group_thousands_under_a_header(mark, index):
    frame = pd.DataFrame(GROUPED, ["a", "b"], ["x", "y"]).map(lambda n: f"{n:_}".replace("_", " "))
    assert read(frame.to_csv(sep=mark, index=index)).tolist() == GROUPED


@pytest.mark.parametrize(
    ("content", "values"),
    [
        ("870\t3\n1 200\t3\n4 500\t6\n", [[870, 3], *GROUPED]),
        ("1 200\t3\n4 50\t6\n7 800\t9\n", [[1, 200, 3], [4, 50, 6], [7, 800, 9]]),
        ("1,5 200,5\n2,5 300,5\n", [[1.5, 200.5], [2.5, 300.5]]),
        ("1 200\t\n4 500\t\n", [[1, 200], [4, 500]]),
    ],
)
def test_the_rows_show_what_their_spaces_mean(content, values):
    assert read(content).tolist() == values


@pytest.mark.parametrize(("mark", "missing"), [(",", "NA"), (",", ""), ("\t", ""), (" ", "NA")])
@pytest.mark.parametrize("name", ["#3", "%3"])
def test_a_row_named_like_a_comment_may_be_all_missing(mark, missing, name):
    frame = pd.DataFrame([[1, 2], [NAN, NAN], [5, 6]], ["a", name, "c"], ["x", "y"])
    values, rows, _ = opened(frame.to_csv(sep=mark, na_rep=missing, index_label="n"))
    np.testing.assert_array_equal(values, frame)
    assert rows == ["a", name, "c"]


@pytest.mark.parametrize("mark", ",;\t")
@pytest.mark.parametrize("name", ["#Controls", "#big deal", "# 3", "%tag"])
def test_a_padded_comment_is_passed_over_with_its_line(mark, name, caplog):
    frame = pd.DataFrame([[1, 2], [NAN, NAN], [3, 4]], ["r1", name, "x"], ["a", "b"], "Int64")
    np.testing.assert_array_equal(read(frame.to_csv(sep=mark)), np.array(SQUARE), strict=True)
    assert "Line 3 is passed over as a comment" in caplog.text
    caplog.clear()
    assert opened(frame.to_csv(sep=mark, na_rep="NA"))[1] == ["r1", name, "x"]
    assert read(frame.to_csv(sep=mark).replace(mark * 2, "")).tolist() == SQUARE
    assert not caplog.text


def test_a_column_that_begins_empty_is_not_called_text(caplog):
    content = pd.DataFrame({"a": 1, "notes": [NAN] * 3000 + [5]}).to_csv(index=False)
    assert read(content).shape == (3001, 1)
    assert re.search("begins empty.*notes.*columns=", caplog.text)
    assert "the text in" not in caplog.text
    assert read(content, columns="a,notes")[-1].tolist() == [1, 5]


@pytest.mark.parametrize(
    "content",
    [
        "#title,,\na,1,2\n# a remark,,\n#another remark,,\nb,3,4\n",
        "name,x,y\n,1,2\n,3,4\n",
        "x\tFirst name\ty\tnotes\n1\t\t2\t\n3\t\t4\t\n",
        "```\n1 2\n3 4\n```\n",
        "Here it is:\r\n\r\n```csv\r\nx,y\r\n1,2\r\n3,4\r\n```",
        "shape = (2, 2)\n1 2\n3 4\n",
        "     [,1] [,2]\n[1,]    1    2\n[2,]    3    4\n",
        "bin\tx\ty\n(0, 10]\t1\t2\n(10, 20]\t3\t4\n",
        "1 2 12:30\n3 4 13:45\n",
        "[ 1 2\nof 3 4\n",
        "2 2\n[ 1 2\n( 3 4\n",
    ],
)
def test_what_is_not_data_stays_out(content):
    assert read(content).tolist() == SQUARE


@pytest.mark.parametrize(
    ("content", "rows", "columns"),
    [
        ("|    |   0 |   1 |\n|---:|----:|----:|\n|  0 | 1 | 2 |\n|  1 | 3 | 4 |", "01", "01"),
        ("# Title\n\nOf run 2\n\n| n | x | y |\n|:--|:-:|--:|\n|a|1|2|\n|b|3|4|\n", "ab", "xy"),
        ("```md\nx | y\n:-- | --:\n1 | 2\n3 | 4\n```\n", None, "xy"),
        ("| # | x | y |\n|-|-|-|\n| 7 | 1 | 2 |\n| 9 | 3 | 4 |\n", "79", "xy"),
        ("| land | 5 | 6 |\n|---|---|---|\n| a | 1 | 2 |\n| b | 3 | 4 |\n", "ab", "56"),
        ("|--:|--:|\n| 1 | 2 |\n| 3 | 4 |\n", None, None),
        ("| | |\n|--|--|\n| 1 | 2 |\n| 3 | 4 |\n", None, None),
        ("|---|---|\n| x | y |\n|---|---|\n| 1 | 2 |\n| 3 | 4 |\n", None, "xy"),
    ],
)
def test_markdown_tables(content, rows, columns):
    values, *labels = opened(content)
    assert values.tolist() == SQUARE
    assert labels == [rows and list(rows), columns and list(columns)]


@pytest.mark.parametrize(
    "content",
    [
        "".join(json.dumps(row) + "\n" for row in HALVES.tolist()),
        "".join(json.dumps(["a", *row]) + "\n" for row in HALVES.tolist()),
        "".join(f"{tuple(row)}\n" for row in HALVES.tolist()),
        pd.DataFrame({"id": [1, 2, 3], "v": HALVES.tolist()}).to_json(orient="records", lines=True),
        pd.DataFrame({"v": HALVES.tolist()}, [*"abc"]).to_csv(sep="\t"),
        json.dumps(HALVES.tolist()),
        json.dumps(HALVES.tolist(), indent=2),
        str(HALVES),
        repr(HALVES),
        str(np.linspace(0, 1, 36).reshape(3, 12)),
        "[1 2; 3 4]",
        "A = [1 2 3;\n4 5 6];\n",
        "[1,2]\n[3,4]\n",
    ],
)
def test_brackets_are_refused(content):
    with pytest.raises(FormatError, match=r"brackets, as JSON"):
        read(content)


@pytest.mark.parametrize(
    "values",
    [
        *(HALVES, np.triu(np.full((3, 3), 20)), np.eye(9, 1), HALVES + 10),
        np.array([[10, 0, 0, 20], [0, 0, 11, 30]]),
    ],
)
@pytest.mark.parametrize("style", [{}, {"zero_based": False}, {"comment": "run 3"}])
def test_svmlight_is_read_unless_its_pairs_may_be_clock_times(values, style):
    dump_svmlight_file(values, np.arange(len(values)) % 2, name := "m.txt", **style)
    if ((values == 0) | ((values >= 10) & (values < 60))).all():
        with pytest.raises(FormatError, match=r"svmlight.*suffix \.svm.*clock"):
            tr.open(name)
        name = Path(name).rename("m.svm")
    assert np.array_equal(tr.open(name).compute(), load_svmlight_file(name)[0].toarray())


def test_a_zero_byte_in_a_label_is_kept():
    pd.DataFrame(SQUARE, ["a@b", "c@"], ["x@", "y"]).to_csv(text := io.StringIO())
    Path("m.csv").write_text(text.getvalue().replace("@", "\0"))
    matrix = tr.convert("m.csv", "m.zarr")
    assert matrix.compute().tolist() == SQUARE
    assert (matrix.row_labels, matrix.column_labels) == (["a\0b", "c\0"], ["x\0", "y"])


@pytest.mark.parametrize(
    ("content", "line"),
    [
        ("n,x\na,1\nb,2\0\n", 3),
        ("1\0\n2\n3\n", 1),
        ("1.5\x002.5\n3 4\n5 6\n", 1),
        ("x,y\x001,2\n3,4\n5,6\n", 1),
        ("a 1 2\nb 1 2\0c 3 4\nd 5 6\n", 2),
        ("1,2\n# note\x003,4\n5,6\n", 2),
        ("n,x\na,1\nb" + "\0" * 50 + "c,3\n", 3),
        pytest.param("1 2\n" * 2000 + "3\x004\n", 2001, id="late"),
    ],
)
def test_other_zero_bytes_are_errors_with_their_line(content, line):
    with pytest.raises((DamagedError, FormatError), match=rf"line {line}\b"):
        read(content)


@pytest.mark.parametrize("values", [np.ones(9), np.arange(32, 60), np.arange(40, dtype="u1")])
def test_raw_values_are_still_binary(values):
    with pytest.raises(FormatError, match="binary"):
        read(values.tobytes())


@pytest.mark.parametrize("piece", [7, 40, 10_000])
@pytest.mark.parametrize("footer", [3, 4, 12])
def test_a_footer_has_no_say_in_the_matrix(piece, footer):
    values = np.arange(5, 31).reshape(13, 2)
    text = pd.DataFrame(values, columns=["x", "y"]).to_csv(index=False)
    with mock.patch.object(stream, "PIECE", piece):
        found = read(text + "0.5,1.5\n\nSource: the office; 2026\n# end\n", skip_footer=footer - 1)
    assert (found.tolist(), found.dtype) == (values[: 16 - footer].tolist(), np.int64)


def test_a_footer_is_part_of_what_was_opened():
    Path("m.txt").write_text("1 2\n3 4\n5 6\n")
    whole, part = tr.open("m.txt"), tr.open("m.txt", skip_footer=1)
    assert (whole @ part.T).compute().tolist() == [[5, 11], [11, 25], [17, 39]]
    with pytest.raises(FormatError, match="no rows above its footer"):
        tr.open("m.txt", skip_footer=3)
    with pytest.raises(ArgumentError, match="a number of rows"):
        tr.open("m.txt", skip_footer=-1)


def complaint(content, caplog):
    """The error that reading gives, or else its warning."""
    try:
        read(content)
    except FormatError as error:
        return str(error)
    return caplog.text


POINTS = [[870], [2150], [11700]]
TOTALS = pd.crosstab(pd.Series([*"aaabbbbbbb"]), pd.Series([*"xyyxxxyyyy"]), margins=True)


@pytest.mark.parametrize(
    ("content", "cause", "options", "values"),
    [
        ("1 200\t3\n4 500\t6\n", "thousand", {"delimiter": "tab"}, GROUPED),
        ("1 200\t3\n", "thousand", {"delimiter": "space"}, [[1, 200, 3]]),
        ("870\n2.150\n11.700\n", "thousand", {"decimal": ","}, POINTS),
        ("n\tx\na\t870\nb\t2.153\n", "thousand", {"decimal": ","}, [[870], [2153]]),
        ("n,x\na,870\nb,2.150\nc,11.700", "thousand", {"decimal": ",", "delimiter": ","}, POINTS),
        ("n;x\na;870\nb;2.150\nc;11.700", "thousand", {"decimal": ","}, POINTS),
        ("n,x,y\na,1,2\nb,3,4\nTotal,4,6\n", "Total", {"skip_footer": 1}, SQUARE),
        ("a 1 2\nb 3 4\nSUM: 4 6\n", "SUM", {"skip_footer": 1}, SQUARE),
        (TOTALS.drop(columns="All").to_csv(), "All", {"skip_footer": 1}, SQUARE),
        ("x,y\n1,2\n3,4\nTotal,6\n", "footer", {"skip_footer": 1}, SQUARE),
        ("|x|y|\n|-|-|\n|1|2|\n|3|4|\n\nThat is all.\n", "footer", {"skip_footer": 1}, SQUARE),
        ("x,doc_id,y\n1,7,2\n3,9,4\n", "identifiers", {"index": "doc_id"}, SQUARE),
        ("n,userId,x,y\na,7,1,2\nb,9,3,4\n", "identifiers", {"columns": "x,y"}, SQUARE),
        (",doc_id,x,y\n0,7,1,2\n1,9,3,4\n", "identifiers", {"columns": "x,y"}, SQUARE),
        ("town,x,y\n,1,2\n,3,4\n", "empty", {"index": True}, SQUARE),
        ("|town|x|y|\n|-|-|-|\n||1|2|\n||3|4|\n", "empty", {"index": True}, SQUARE),
        ("1 2 3,checked\n3 4 5,checked\n", "joins", {"columns": "1-2"}, SQUARE),
        ('1 2 3,"checked"\n3 4 5,"checked"\n', "joins", {"columns": "1-2"}, SQUARE),
        ("HLA,1 1.0 2.0\nKRT,2 3.0 4.0", "joins", {"index": True}, SQUARE),
        ("1 9:10 17:20\n2 8:15 16:30\n", "clock", {"columns": "1"}, [[1], [2]]),
        ("1 200,3\n4 500,6\n", "thousand", {"delimiter": ","}, GROUPED),
        ("1 200,3\n2 500,4\n", "thousand", {"delimiter": "space"}, [[1, 200.3], [2, 500.4]]),
        ("# run\n3 2\na 1 2\nb 3 4\n", "calls for", {"skip": 2}, SQUARE),
        ("2\nA 1 2\nB 3 4\n", "title", {"skip": 1}, SQUARE),
        ("2020,b\n1,2\n3,4\n", "header", {"header": True}, SQUARE),
        ("0,1,2\n7,3,9\n", "header", {"header": False}, [[0, 1, 2], [7, 3, 9]]),
        ("x,y\n5,1,2\n9,3,4\n", "title", {"index": False}, [[5, 1, 2], [9, 3, 4]]),
        (",v,v\ny,5,6\ng,,\na,1,2\nb,3,4\n", "several", {"skip": 3, "header": False}, SQUARE),
        ("1,234 5\n", "thousand", {"decimal": ","}, [[1.234, 5]]),
        ("1,234 567,890\n", "thousand", {"decimal": "."}, [[1234, 567890]]),
        ("1,2\n,\n3,\n", "empty", {"empty_rows": "skip"}, [[1, 2], [3, NAN]]),
        ("1:2\n3:4\n", "no numbers", {"delimiter": ":"}, SQUARE),
        pytest.param("text\n" * 500 + "1 2\n3 4\n", "preamble", {"skip": 500}, SQUARE, id="long"),
    ],
)
def test_an_option_that_is_advised_gives_the_right_numbers(content, cause, options, values, caplog):
    message = complaint(content, caplog)
    assert cause in message
    for name, value in options.items():
        assert re.search(rf"\b{name}=.*\(--(no-)?{name.replace('_', '-')}", message)
        assert not re.search(rf"\b{name}=\d", message) or f"{name}={value}" in message
    caplog.clear()
    np.testing.assert_array_equal(read(content, **options), values)
    assert not caplog.text


@pytest.mark.parametrize(
    ("content", "advice", "edited", "values"),
    [
        (str(HALVES), "Remove the brackets", re.sub(r"[][]", "", str(HALVES)), HALVES),
        ("[1, 2],\n[3, 4]\n", "Remove the brackets", "1, 2,\n3, 4\n", SQUARE),
        ("[1 2; 3 4]", "each row on one line", "1 2\n3 4", SQUARE),
        ("1 2,checked\n3 4,checked\n", "Put a space", "1 2 checked\n3 4 checked\n", SQUARE),
        ("ok,1 2\nok,3 4\n", "Put a space", "ok 1 2\nok 3 4\n", SQUARE),
        ("870,0.5\n2.150,1\n", "thousands, remove", "870,0.5\n2150,1\n", [[870, 0.5], [2150, 1]]),
        (
            "5\n4,1\n2,3,7\n",
            "number of objects",
            "3\na,5\nb,4,1\nc,2,3,7\n",
            [[5, 4, 2], [4, 1, 3], [2, 3, 7]],
        ),
    ],
)
def test_an_edit_that_is_advised_gives_the_right_numbers(content, advice, edited, values, caplog):
    assert advice in complaint(content, caplog)
    np.testing.assert_array_equal(read(edited), values)


def test_thousands_are_noticed_far_down(caplog):
    with mock.patch.object(stream, "PIECE", 100):
        assert read("870\n" * 1000 + "2.150\n" + "870\n" * 1000)[1000, 0] == 2.15
    assert "thousands" in caplog.text


@pytest.mark.parametrize(
    "content",
    [
        "x\n870\n2.15\n11.7\n",
        "x\n0.125\n2.150\n870\n",
        "x\n0\n2.150\n",
        "n,x\n1,2.150\n870,11.700\n",
        "x,y\n870,0.5\n2.153,1.5\n",
        "valid,class_id\n1,1\n2,1\n",
        "x,z,y\n1,,2\n3,,4\n",
        "n,x\nAge,1\nTotal cholesterol,2\n",
        "the 0.5 1\ntotal 1 2\n",
        "3 2\n[ 0.1 0.2\n( 0.3 0.4\nthe 1.5 2.5",
        "1,5 200,5\n2,5 300,5\n",
        "1 200,3\n2 50,4\n",
        "#title,,\nn,x,y\na,1,2 # one,,\n# a remark\n#3,,\n",
    ],
)
def test_ordinary_files_give_no_warning(content, caplog):
    assert not complaint(content, caplog)
