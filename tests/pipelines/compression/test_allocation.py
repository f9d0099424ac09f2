from itertools import product
from unittest import mock

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tilerank.pipelines.compression import allocation, sampling
from tilerank.pipelines.compression.allocation import allocate
from tilerank.pipelines.compression.candidate_table import OFFER


def offers(block, sizes, errors):
    table = np.zeros(len(sizes), OFFER)
    table["block"], table["size"], table["norm"] = block, sizes, errors[0]
    table["error"] = table["bound"] = errors
    return table


@given(st.integers(0, 999), st.floats(0.01, 0.99), st.sampled_from([1, 2**14]))
def test_within_one_step_of_trying_every_choice(seed, share, batch):
    rng = np.random.default_rng(seed)
    tables = [
        offers(block, [0, *rng.integers(1, 9, 3).cumsum()], [*np.sort(rng.random(3))[::-1], 0])
        for block in range(4)
    ]
    choices = np.array([np.array(choice) for choice in product(*tables)])
    sizes, errors = choices["size"].sum(axis=1), np.sqrt(choices["error"].sum(axis=1))
    errors /= errors.max()
    with mock.patch.object(allocation, "_BATCH", batch):
        smallest, best = allocate(lambda: tables, share), allocate(lambda: tables, size=60 * share)
    assert smallest.bound <= share
    assert smallest.size < sizes[errors <= share].min() + max(t["size"].max() for t in tables)
    assert best.size <= 60 * share
    assert best.error <= errors[sizes <= max(0, 60 * share - 24)].min() + 1e-12


def test_equal_blocks_do_not_all_move_together():
    tables = [offers(block, [0, 10], [1, 0]) for block in range(100)]
    assert allocate(lambda: tables, size=375).size == 370
    assert allocate(lambda: tables, 0.505).size == 750


@given(st.integers(1, 300), st.integers(1, 300), st.integers(0, 9))
def test_a_sample_stands_for_every_block(down, across, seed):
    weights = sampling.draw((down, across), 2, 4, seed)
    assert all(i < down and j < across for i, j in weights)
    assert np.isclose(sum(weights.values()), down * across)
