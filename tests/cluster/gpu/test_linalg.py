import numpy as np
import pytest
from numpy.testing import assert_allclose

import tilerank as tr
from support import sample, small_tiles
from tilerank.units import MiB

OPTIONS = {"device": "gpu", "gpu_memory": MiB}


@pytest.mark.parametrize("dtype", ["f8", "c16"])
def test_each_decomposition(gpu, pool_peak, here, dtype):
    a, b = sample((900, 110), dtype) * 0.9 ** np.arange(110), sample((900, 2), dtype, 1)
    k, exact = a.conj().T @ a + np.eye(110), np.linalg.svd(a, compute_uv=False)
    for given in (a, a.T):
        assert_allclose((found := tr.linalg.svd(given, 4, **OPTIONS)).s, exact[:4])
        assert found.report.device == "gpu"
    assert_allclose(tr.linalg.eigh(k, 4, **OPTIONS).w, exact[:4] ** 2 + 1)
    variances = tr.linalg.pca(a, 2, **OPTIONS).explained_variance
    assert_allclose(variances, np.linalg.eigvalsh(np.cov(a.T))[:-3:-1])
    x = tr.linalg.lstsq(a[:, :30], b, dest="x.zarr", **OPTIONS)
    assert_allclose(x, np.linalg.lstsq(a[:, :30], b)[0])
    with small_tiles(32):
        factor = tr.linalg.cholesky(k, "k.chol", **OPTIONS)
    assert_allclose(factor, np.linalg.cholesky(k), atol=1e-11)
    assert x.report.device == factor.report.device == "gpu"
    assert 0 < pool_peak() <= MiB


@pytest.mark.parametrize("is_kernel", [True, False])
def test_block_low_rank_cholesky(gpu, pool_peak, here, is_kernel):
    points, y = np.random.default_rng(0).random((900, 2)), sample(900)
    k = tr.kernel_matrix(points, "matern", nugget=0.1)
    dense, options = k.compute(device="cpu"), {"device": "gpu", "gpu_memory": 128 * MiB}
    given = k if is_kernel else dense
    factor = tr.linalg.cholesky(given, "k.chol", tol=1e-5, points=points, block=100, **options)
    assert (factor.report.device, factor.report.estimated) == ("gpu", is_kernel)
    assert factor.logdet == pytest.approx(np.linalg.slogdet(dense)[1], abs=factor.logdet_error)
    assert_allclose(dense @ factor.solve(y, **options), y, atol=1e-6)
    assert 0 < pool_peak() <= factor.report.plan.peak_gpu_memory
