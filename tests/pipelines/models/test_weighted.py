"""The factorization and the allocation, against exact SVD and exhaustive search."""

from itertools import product

import numpy as np
import pytest
import scipy.linalg
from hypothesis import given, settings
from hypothesis import strategies as st

from support import sample
from tilerank.cluster.cpu import CPU
from tilerank.pipelines.models.budget import Budget
from tilerank.pipelines.models.forms import Form, Layer, ModelRequest
from tilerank.pipelines.models.weighted import Fit, Objective


def metric(side, seed):
    spread = sample((side, 2 * side), seed=seed) * 0.9 ** np.arange(2 * side)
    return (spread @ spread.T + 0.01 * np.eye(side)).astype("f4")


def objective(layer, weight=None):
    rows, cols = layer.shape()
    weight = sample((rows, cols), "f4") if weight is None else weight.astype("f4")
    return Objective(layer, weight, metric(rows, 1), metric(cols, 2), CPU)


def whitened(goal, matrix):
    left, right = (scipy.linalg.sqrtm(m.astype(float)) for m in (goal.outputs, goal.inputs))
    return left @ matrix @ right


@pytest.mark.parametrize("shape", [(30, 17), (17, 30)])
def test_one_block_is_the_optimum(shape):
    goal = objective(Layer("", *shape, None, 4))
    fit, best = Fit(goal, Form()), np.linalg.svd(whitened(goal, goal.weight), compute_uv=False)
    for rank in (1, 5, 9):
        rest = goal.weight - fit.fitted(rank, lambda: None).matrix(shape)
        wanted = np.square(best[rank:]).sum()
        assert np.square(whitened(goal, rest)).sum() == pytest.approx(wanted, rel=1e-3)
        assert fit.errors()[rank] == pytest.approx(wanted, rel=1e-3)


@pytest.mark.parametrize(
    ("layer", "form"),
    [
        (Layer("", 31, 22, None, 4), Form(2)),
        (Layer("", 22, 31, None, 4), Form(3)),
        (Layer("", 8, 6, (3, 2), 4), Form(1, True)),
        (Layer("", 8, 6, (3, 3), 4), Form(2, True)),
    ],
    ids=range(4),
)
def test_fitting_gains_on_independent_blocks_and_finds_exact_ones(layer, form):
    goal = objective(layer)
    fit = Fit(goal, form)
    apart, together = fit.truncated(2), fit.fitted(2, lambda: None)
    assert goal.error(together, form) < 0.9 * goal.error(apart, form)
    assert goal.error(together, form) == pytest.approx(
        np.square(whitened(goal, goal.rest(together, form))).sum(), rel=1e-3
    )
    exact = objective(layer, goal.weight - goal.rest(together, form))
    rest = exact.rest(Fit(exact, form).fitted(2, lambda: None), form)
    assert np.linalg.norm(rest) < 1e-3 * np.linalg.norm(exact.weight)


@settings(max_examples=25)
@given(st.integers(0, 10**6), st.floats(0.05, 0.7), st.floats(0, 0.7))
def test_both_budgets_are_kept_at_nearly_the_least_error(seed, reduce, reduce_flops):
    rng = np.random.default_rng(seed)
    layers = [
        Layer(str(k), *rng.integers(20, 32, 2).tolist(), None, 4, positions=rng.integers(5))
        for k in range(3)
    ]
    curves = [{Form(): rng.uniform(1, 9) / x.ranks(Form()) ** 1.5} for x in layers]
    total, flops = sum(x.nbytes for x in layers), sum(x.flops for x in layers)

    def totals(ranks):
        return np.sum(
            [
                (c[Form()][r - 1], x.factor_bytes(Form(), r), x.factor_flops(Form(), r))
                if r
                else (0, x.nbytes, x.flops)
                for x, c, r in zip(layers, curves, ranks, strict=True)
            ],
            axis=0,
        )

    def keeps(found):
        return (
            found[1] <= (1 - reduce) * total + 1e-6
            and found[2] <= (1 - reduce_flops) * flops + 1e-6
        )

    choices = Budget(layers, ModelRequest(reduce, reduce_flops, 1, False), total).spend(curves)
    ours = totals([choice.rank if choice else 0 for choice in choices])
    every = map(totals, product(*([0, *x.ranks(Form())] for x in layers)))
    assert keeps(ours)
    assert ours[0] <= 2 * min(found[0] for found in every if keeps(found))
