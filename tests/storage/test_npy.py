from pathlib import Path

import numpy as np
import pytest

import tilerank as tr
from support import sample, small_tiles
from tilerank.errors import DamagedError, DTypeError, FormatError, InputChangedError, ShapeError


@pytest.mark.parametrize("shape", [(70, 50), (70,), (1, 70), (0, 3), (3, 0), (2, 40_000)])
@pytest.mark.parametrize("side", [16, 10**6])
def test_exports_load_in_numpy(here, shape, side):
    values = np.asfortranarray(sample(shape, "c8"))
    with small_tiles(side * (100 if max(shape) > 1000 else 1)):
        tr.convert(values, "a.npy")
    np.testing.assert_array_equal(np.load("a.npy"), values, strict=True)


@pytest.mark.parametrize(
    ("values", "error"),
    [
        (np.array([[{}]]), DTypeError),
        (np.zeros(2, "f4,f4"), DTypeError),
        (np.zeros((2, 2, 2)), ShapeError),
        (np.float64(1), ShapeError),
    ],
)
def test_what_is_not_a_numeric_matrix(here, values, error):
    np.save("a.npy", values)
    with pytest.raises(error, match=r"a\.npy"):
        tr.open("a.npy")


@pytest.mark.parametrize(("keep", "error"), [(-1, DamagedError), (20, FormatError)])
def test_a_truncated_file(here, keep, error):
    np.save("a.npy", np.eye(5))
    Path("a.npy").write_bytes(Path("a.npy").read_bytes()[:keep])
    with pytest.raises(error):
        tr.open("a.npy")


def test_a_file_rewritten_in_another_shape_is_not_misread(here):
    np.save("a.npy", np.ones((4, 6)))
    matrix = tr.open("a.npy")
    np.save("a.npy", np.ones((6, 4)))
    with pytest.raises(InputChangedError):
        matrix.compute()
