import numpy as np
import pytest

from tilerank.decoding import file_text, wide_encoding

SHORT = ["", "1", "€", "°C", "é\n", "n;€;y\n€;1,5;2\n"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("text", [*SHORT, "1,2\n" * 5000 + "é"], ids=range(len(SHORT) + 1))
def test_short_texts_and_late_accents(text, encoding):
    assert file_text(text.encode(encoding)) == text


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("start", ["1,", "1,2"])
def test_a_character_may_span_the_end_of_the_sample(start, encoding):
    text = start + "😀" * 2000
    assert file_text(text.encode(encoding)) == text


@pytest.mark.parametrize("dtype", ["<u2", ">u2", "<i4", "<f8"])
def test_binary_numbers_are_not_taken_for_wide_text(dtype):
    assert wide_encoding(np.arange(200, 900).astype(dtype).tobytes()) is None
