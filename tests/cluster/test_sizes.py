import numpy as np
import pytest

import tilerank as tr
from tilerank.cluster.sizes import parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("512MiB", 2**29),
        ("1.5 gib", 3 * 2**29),
        ("2GB", 2 * 10**9),
        ("2G", 2 * 10**9),
        ("1000", 1000),
        (4096, 4096),
        (2e9, 2 * 10**9),
        (np.int64(7), 7),
    ],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    "bad",
    ["", "MB", "1e3", "1 5GB", "2XB", "lots", "-1GiB", "0", "1,5GiB", 0, True, float("nan"), [1]],
)
def test_bad_sizes(bad):
    with pytest.raises(tr.TilerankError, match="512MiB"):
        parse_size(bad)
