"""Block low-rank factors against the dense matrix, its Cholesky factor and its eigenvalues."""

import re
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.sparse.linalg import cg

import tilerank as tr
from support import covariance, interrupted_after, names, rebuild, relative_error, sample, stages
from tilerank import errors
from tilerank.pipelines.cholesky import step, tiling
from tilerank.storage.commit.parts import PartJournal

pytestmark = pytest.mark.usefixtures("here")


def factored(k, tol=1e-6, **options):
    return tr.linalg.cholesky(k, "k.chol", tol=tol, overwrite=True, **options)


def clustered(n, dimensions, seed=0):
    """Clusters of very different widths, with some points repeated."""
    rng = np.random.default_rng(seed)
    centres, which = rng.random((12, dimensions)), rng.integers(12, size=n)
    widths = np.geomspace(1e-3, 0.1, 12)[which, None]
    points = centres[which] + widths * rng.standard_normal((n, dimensions))
    points[-5:] = points[:5]
    return points


def assert_factor(factor, k, tol=1e-6, rtol=1e-8):
    lower, y = factor.compute(), sample((len(k), 2), k.dtype)
    error = relative_error(lower @ lower.conj().T, k)
    assert error <= tol
    if factor.report.estimated:
        assert 0.8 * error <= factor.error <= 2 * error + 1e-13
    else:
        assert factor.error == pytest.approx(error, rel=0.01, abs=1e-15)
    exact = 2 * np.log(np.linalg.cholesky(k.astype(lower.dtype)).diagonal().real).sum()
    assert abs(factor.logdet - exact) <= factor.report.logdet_error + 1e-13 * abs(exact) + 1e-13
    x = factor.solve(y, rtol=rtol)
    assert all(relative_error(k @ x[:, j], y[:, j]) <= 1.1 * rtol for j in range(2))


@pytest.mark.parametrize(
    ("dimensions", "kernel", "nugget", "rtol"),
    [
        (1, "exponential", 1e-8, 1e-5),
        (1, "gaussian", 1e-4, 1e-8),
        (2, "exponential", 1e-2, 1e-10),
        (2, "matern", 1e-4, 1e-8),
        (2, "gaussian", 1e-8, 1e-5),
        (3, "matern", 1e-6, 1e-7),
    ],
)
def test_clustered_points(dimensions, kernel, nugget, rtol):
    k = tr.kernel_matrix(clustered(1500, dimensions), kernel, length_scale=0.2, nugget=nugget)
    assert_factor(factor := factored(k, block=128), k.compute(), rtol=rtol)
    assert factor.solve_report.steps <= 5
    assert ("tightened" in repr(factor.report)) == (nugget < 1e-2)
    assert factor.report.estimated or dimensions == 3 or nugget == 1e-8


def test_far_blocks_are_not_visited_and_the_store_is_small():
    points, evaluated = covariance(4000)[0], []
    k = tr.kernel_matrix(points, length_scale=0.1, variance=3, nugget=0.03)
    source = type(k._expression.base)
    read = source.read_into

    def counted(self, rows, cols, *others):
        evaluated.append(len(rows) * len(cols))
        read(self, rows, cols, *others)

    with patch.object(source, "read_into", counted):
        factor = factored(k)
    assert sum(evaluated) < 0.3 * k.size
    assert factor.nbytes < k.nbytes / 20
    assert "estimated" in repr(factor.report)
    assert_factor(factor, k.compute())


@settings(max_examples=15)
@given(st.integers(1, 90), st.integers(7, 40), st.sampled_from(["f4", "f8", "c16"]))
def test_any_size_and_type(n, block, dtype):
    """Half of the blocks have no low rank."""
    a, (_, smooth) = sample((n, n), np.result_type(dtype, "f8")), covariance(n)
    a[n // 2 :] = 0
    phases = np.exp(1j * np.arange(n)) if dtype == "c16" else np.ones(n)
    k = (a @ a.conj().T / n + smooth * np.outer(phases, phases.conj()) + np.eye(n)).astype(dtype)
    assert_factor(factored(k, 1e-4, block=block), k, 1e-4)


@pytest.mark.parametrize("kind", ["own", "float32", "bllr", "file", "lazy", "sparse", "window"])
def test_every_kind_of_operand(kind):
    (points, dense), options = covariance(400), {"block": 64}
    np.save("k.npy", dense)
    if kind in ("file", "lazy"):
        options["points"] = points
    given = {
        "own": lambda: tr.kernel_matrix(points, lambda r: np.maximum(0, 1 - 3 * r) ** 3),
        "float32": lambda: tr.kernel_matrix(points, nugget=0.1, dtype="f4"),
        "bllr": lambda: tr.compress(dense, "f.bllr", tol=1e-8, block=64, points=points),
        "file": lambda: tr.open("k.npy"),
        "lazy": lambda: tr.open(dense) @ tr.open(dense).T + np.eye(400),
        "sparse": lambda: tr.open(
            sp.diags_array([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(400, 400))
        ),
        "window": lambda: tr.kernel_matrix(points, nugget=points[:, 0])[390:9:-2, 390:9:-2].T,
    }[kind]()
    factor = factored(given, **options)
    assert kind == "window" or not factor.report.estimated
    assert_factor(factor, given.compute())


@pytest.mark.parametrize("size", [1e-250, 1e-20, 1e250])
def test_any_magnitude(size):
    k = tr.kernel_matrix(covariance(800)[0], variance=size, nugget=size / 100)
    assert_factor(factored(k, block=100), k.compute())
    assert_factor(factored(k.compute(), block=100, points=covariance(800)[0]), k.compute())


def test_tight_memory_splits_the_updates_and_the_tasks():
    k = tr.kernel_matrix(clustered(1200, 2), "matern", length_scale=0.05, nugget=1e-3)
    with patch.object(tiling, "_CAPACITIES", np.array([1])):
        assert_factor(factored(k, block=60), k.compute())
    k = tr.kernel_matrix(covariance(2000)[0], nugget=0.1)
    with patch.object(step, "SQUARES_IN_A_PART", 0.85), patch.object(tiling, "_TASK_WORK", 99):
        assert_factor(factor := factored(k, block=100), k.compute())
    names = [stage["name"] for stage in stages(factor.report.plan)]
    assert names.count("column 2 of 20") == 2


def test_small_errors_that_add_up_do_not_hide_a_negative_eigenvalue():
    with pytest.raises(errors.NotPositiveDefiniteError, match="Adding 1 to"):
        factored(np.eye(600) - 1.2 / 600, 0.1, block=40)


def test_the_tolerance_is_tightened_when_a_late_block_calls_for_it():
    x = np.linspace(0, 1, 600)
    k = np.exp(-np.square(x - x[:, None]) / 0.02) + np.diag(np.where(x < 0.7, 1, 1e-7))
    factor = factored(k, 1e-3, block=50)
    assert "tightened" in repr(factor.report)
    assert_factor(factor, k, rtol=1e-6)


@pytest.mark.parametrize("kind", ["factors", "late", "repeats", "smooth"])
def test_the_nugget_that_would_do(kind):
    points = covariance(500)[0]
    k = tr.kernel_matrix(points, "gaussian", length_scale=0.3)
    if kind == "factors":
        k = tr.compress(k, "f.bllr", tol=1e-5, block=64)
    elif kind == "late":
        k = tr.open(covariance(500)[1] - np.diag(np.arange(500) == 444) * 3.0)
    elif kind == "repeats":
        k = tr.kernel_matrix(points[[*range(500), 7]])
    cause = {"late": "row 444", "repeats": "points 7 and 500"}.get(kind, "pivot")
    with pytest.raises(errors.NotPositiveDefiniteError, match=cause) as refusal:
        factored(k, block=64)
    assert set(names()) <= {"f.bllr"}
    nugget = float(re.search(r"Adding (\S+) to", str(refusal.value))[1])
    lacking = -np.linalg.eigvalsh(dense := k.compute())[0]
    assert lacking < nugget <= max(20 * lacking, 1e-10)
    factor = factored(k, block=64, nugget=nugget)
    shifted = dense + nugget * np.eye(len(k))
    assert factor.logdet == pytest.approx(np.linalg.slogdet(shifted)[1], rel=1e-3)
    y = shifted @ sample(len(k))
    assert relative_error(shifted @ tr.open("k.chol").solve(y, matrix=k), y) <= 1e-8


def test_a_singular_matrix_is_refused_wherever_the_repeat_lies():
    (points, dense), repeated = covariance(300), [*range(300), 3]
    with pytest.raises(errors.NotPositiveDefiniteError, match="row 300"):
        factored(dense[repeated][:, repeated] + 0, 1e-3, block=50)
    dense[200, 5] += 0.01
    with pytest.raises(errors.NotSymmetricError, match=r"K\[5, 200\]"):
        factored(dense, points=points)


@pytest.mark.parametrize(
    "options",
    [{"tol": 0}, {"tol": 1}, {"block": 0}, {"nugget": [1, 2]}, {"tol": None, "nugget": 1}],
)
def test_bad_arguments(options):
    with pytest.raises(errors.ArgumentError):
        factored(np.eye(3), **options)


def test_the_store_opens_again():
    (points, k), named = covariance(300), [f"p{n}" for n in range(300)]
    made = factored(pd.DataFrame(k, named, named), points=points, block=50)
    factor = tr.open("k.chol")
    assert (factor.logdet, factor.error, factor.row_labels) == (made.logdet, made.error, named)
    assert_allclose(rebuild("k.chol").T, factor, atol=1e-14)
    assert factor.logdet == pytest.approx(2 * np.log(factor.diagonal().compute()).sum())
    assert not np.triu(factor.ranks, 1).any()
    assert "Cholesky" in tr.info("k.chol").format
    assert "Cholesky" in factor._repr_html_()
    assert tr.verify("k.chol").checksums == 4
    assert tr.plot(factor).axes[1].get_ylabel() == "rank"
    Path("k.chol/factors/c/0").write_bytes(b"damaged")
    with pytest.raises(errors.DamagedError):
        factor.sample()


def test_samples_have_the_covariance():
    k = tr.kernel_matrix(clustered(120, 2), "matern", length_scale=0.3, nugget=0.01)
    draws = factored(k, block=16).sample(60_000, seed=0)
    assert_allclose(draws @ draws.T / 60_000, k, atol=0.025)


def test_scipy_takes_it_as_a_preconditioner():
    k, y = tr.kernel_matrix(covariance(900)[0], "matern", nugget=1e-4), sample(900)
    x, failed = cg(k.as_linear_operator(), y, rtol=1e-8, maxiter=5, M=factored(k))
    assert not failed
    assert relative_error(k.compute() @ x, y) <= 2e-8


@pytest.mark.parametrize("parts", [3, 14, 24])
def test_an_interrupted_job_resumes_under_another_limit(parts, caplog):
    k = tr.kernel_matrix(covariance(1200)[0], length_scale=0.1, nugget=0.01)
    with interrupted_after(parts, journal=PartJournal):
        factored(k, block=100)
    with pytest.raises(errors.IncompleteError):
        tr.open("k.chol")
    assert_factor(factor := factored(k, block=100, memory="200MiB"), k.compute())
    assert factor.report.tasks_resumed >= parts
    assert not caplog.text


def test_a_damaged_part_is_made_again():
    k = tr.kernel_matrix(covariance(1200)[0], length_scale=0.1, nugget=0.01)
    with interrupted_after(25, journal=PartJournal):
        factored(k, block=100)
    (part,) = Path().rglob("3-3-*")
    part.write_bytes(b"damaged")
    assert_factor(factored(k, block=100), k.compute())
