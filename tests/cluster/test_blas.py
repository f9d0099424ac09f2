import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from threadpoolctl import threadpool_info

from support import assert_product, sample
from tilerank.cluster import blas
from tilerank.cluster.cpu import CPU, blas_threads

sides = st.sampled_from([1, 2, 7, 33])
dtypes = st.sampled_from(["f4", "f8", "c8", "c16"])
layouts = st.sampled_from(["C", "F", "window", "transposed window"])


def laid_out(values, layout):
    if "window" not in layout:
        return np.array(values, order=layout)
    rows, cols = values.shape
    around = np.zeros((rows + 3, cols + 2), values.dtype, "F" if "transposed" in layout else "C")
    around[1:-2, 1:-1] = values
    return around[1:-2, 1:-1]


@given(sides, sides, sides, dtypes, layouts, layouts)
def test_gemm_accumulates_in_place_and_nowhere_else(m, k, n, dtype, first, second):
    a, b = sample((m, k), dtype, 1), sample((k, n), dtype, 2)
    c = laid_out(np.zeros((m, n), dtype), "window")
    for _ in range(2):
        blas.gemm(laid_out(a, first), laid_out(b, second), c)
    assert_product(c / 2, a, b)
    assert np.count_nonzero(c.base) == np.count_nonzero(c)


@given(sides, sides, dtypes, layouts)
def test_syrk_fills_the_upper_triangle_without_conjugating(k, n, dtype, layout):
    b, c = sample((k, n), dtype), np.zeros((n, n), dtype)
    blas.syrk(laid_out(b, layout), c)
    assert not np.tril(c, -1).any()
    assert_product(c + np.triu(c, 1).T, b.T, b)


def test_strides_that_blas_cannot_address_are_rejected():
    with pytest.raises(ValueError, match="strides"):
        blas.gemm(np.ones((8, 8))[::2, ::2], np.ones((4, 4)), np.zeros((4, 4)))


def test_python_runs_while_blas_does():
    a, c = np.ones((2500, 2500)), np.zeros((2500, 2500))
    thread, seen = threading.Thread(target=blas.gemm, args=(a, a, c)), set()
    with CPU.task(1):
        thread.start()
        while thread.is_alive():
            seen.add(c[0, 0])
    assert seen - {0, 2500}, "no partial sum was ever visible"


def test_thread_counts_are_restored_by_the_last_task_on_any_thread():
    def counts():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    before, first, second = counts(), blas_threads.limited(1), blas_threads.limited(1)
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert counts() == {1}
    last = threading.Thread(target=second.__exit__, args=(None, None, None))
    last.start()
    last.join()
    assert counts() == before
