"""Calibration and evaluation files as people save them, and the scores."""

import numpy as np
import pytest

from tilerank.errors import FormatError
from tilerank.pipelines.models.samples import Samples
from tilerank.pipelines.models.scores import Score, entities

TEXTS = ['café, "noir"; fin', "two"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_lines_and_tables(here, encoding, ending):
    for lines, labels in (
        ([TEXTS[0], "", " two "], None),
        (["label\tsentence", f"1\t{TEXTS[0]}", "0\ttwo", "\t"], ["1", "0"]),
        (["label\tsentence", '1\t"café, ""noir""; fin"', "0\ttwo"], ["1", "0"]),
        (["Text,Label,", '"café, ""noir""; fin",1,', "two,0,"], ["1", "0"]),
        (['"id";"text"', '7;"café, ""noir""; fin"', "8;two"], None),
    ):
        (here / "data").write_bytes(ending.join(lines).encode(encoding))
        found = Samples.read("data")
        assert (found.inputs, found.labels) == (TEXTS, labels)


def test_a_quote_between_tabs_joins_no_lines(here):
    (here / "data").write_text('tokens\ttags\n" Hi\tO O\nyes "\tO O\n')
    assert Samples.read("data").inputs == ['" Hi', 'yes "']


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no text"),
        (b"title,body,label\na,b,1", "which column"),
        (b"\x89PNG\0\0", "not text"),
        (b"label,text\n1,a\n0,b,c\n", "line 3"),
    ],
)
def test_files_that_cannot_be_read(here, content, message):
    (here / "data").write_bytes(content)
    with pytest.raises(FormatError, match=message):
        Samples.read("data")


def test_entities():
    tags = ["B-PER", "I-PER", "B-PER", "O", "I-LOC", "I-ORG"]
    assert entities(tags) == {("PER", 0, 2), ("PER", 2, 3), ("LOC", 4, 5), ("ORG", 5, 6)}


def test_the_interval_of_a_change_is_that_of_paired_samples():
    before = np.random.default_rng(0).random(2000) < 0.9
    after = before ^ (np.arange(2000) % 25 == 0)
    old, new = (Score("accuracy", np.c_[right, np.ones(2000)]) for right in (before, after))
    changes = 100 * (after * 1.0 - before)
    margin = 1.96 * changes.std() / np.sqrt(2000)
    assert new.change_from(old) == pytest.approx(changes.mean() + np.r_[-margin, margin], abs=0.1)


@pytest.mark.parametrize(
    ("table", "text"),
    [
        ("idx,question,sentence,label\n0,a,b,1", ("a", "b")),
        ("sentence1\tsentence2\tlabel\na\tb\t1", ("a", "b")),
        (",review,label\n0,a,1", "a"),
        ("Reviews\n\n# of 2020\ntext,labels\na,1", "a"),
        ("tokens\tner_tags\na\t1", "a"),
    ],
)
def test_the_headers_of_known_data_sets(here, table, text):
    (here / "data").write_text(table)
    assert (Samples.read("data").texts, Samples.read("data").labels) == ([text], ["1"])
