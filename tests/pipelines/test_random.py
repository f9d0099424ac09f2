import numpy as np
import pytest
from scipy import stats

import tilerank as tr
from support import DTYPES, small_tiles


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(600, 700), (70_000, 3), (3, 70_000)])
def test_values_do_not_depend_on_tiling(here, dtype, shape):
    matrix = tr.random(shape, dtype, seed=3)
    whole = matrix.compute()
    assert whole.dtype == dtype
    assert np.array_equal(matrix[1::2, :0:-3].T.compute(), whole[1::2, :0:-3].T)
    with small_tiles(max(shape) // 7):
        assert np.array_equal(matrix.save("a.zarr").compute(), whole)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_floats_are_uniform_and_independent(dtype):
    values = tr.random((600, 600), dtype).compute().astype("f8")
    assert 0 <= values.min() < values.max() < 1
    assert stats.kstest(values.ravel(), "uniform").statistic < 0.004
    assert np.abs(np.corrcoef(values) - np.eye(600)).max() < 0.25
    assert not np.array_equal(values, tr.random((600, 600), dtype, seed=1).compute())


def test_the_stream_is_numpys_pcg64dxsm():
    expected = np.random.Generator(np.random.PCG64DXSM(5)).random((4, 6))
    assert np.array_equal(tr.random((4, 6), "f8", 5).compute(), expected)


@pytest.mark.parametrize(
    "arguments",
    [((2, -1),), ((2, 2, 2),), ((2.5, 2),), (3, "text"), (3, "f4", -1), (3, "f4", None)],
)
def test_bad_arguments(arguments):
    with pytest.raises(tr.TilerankError):
        tr.random(*arguments)
