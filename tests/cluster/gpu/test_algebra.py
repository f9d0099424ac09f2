import numpy as np
import scipy.sparse
import scipy.special

import tilerank as tr
from support import sample, small_strips, small_tiles

G = sample((60, 90), "int8")


def test_steps_run_on_the_gpu_where_cupy_has_them(gpu, pool_peak, here):
    x = tr.where(tr.open(G) == -1, np.nan, tr.open(G).astype("float32"))
    lazy = scipy.special.erf((x - x.mean(axis=0, skipna=True)) / 2) + np.float64(1)
    x = np.where(G == -1, np.nan, G)
    with small_tiles(), small_strips(900, 300):
        stored = lazy.save("out", device="gpu")
    wanted = scipy.special.erf((x - np.nanmean(x, 0)) / 2) + 1
    np.testing.assert_allclose(stored.compute(), wanted, atol=1e-6, strict=True)
    assert (stored.report.device, stored.report.notes) == ("gpu", ())
    assert 0 < pool_peak() <= stored.report.plan.peak_gpu_memory


def test_what_finite_inputs_produce_is_noted_on_any_device(device, here):
    report = (1 / tr.open(G).astype("f8")).save("out", device=device).report
    assert report.notes == ("divide produced NaN or infinity from finite inputs.",)


def test_steps_before_and_after_a_product(device):
    z, wanted = tr.open(G).astype("f4") / 4 - 1, G / 4 - 1
    with small_tiles():
        found = (z @ z.T / 8 > 11).compute(device=device)
    assert np.array_equal(found, wanted @ wanted.T / 8 > 11)


def test_sparse_steps_run_beside_those_on_the_gpu(gpu):
    s = scipy.sparse.random_array((300, 200), density=0.01, format="csr", rng=0)
    x, a, dense = sample((200, 8)), tr.open(s), s.toarray()
    found = ((a - a.mean(axis=0)) @ x + (a + 1) @ x).compute(device="gpu")
    assert np.allclose(found, (dense - dense.mean(axis=0)) @ x + (dense + 1) @ x)
