import csv

import numpy as np
import pytest
from scipy.special import gamma, kv

import tilerank as tr
from support import assert_product, relative_error, sample, small_tiles
from tilerank.errors import RefusedError

POINTS = np.random.default_rng(0).random((300, 3))
POINTS[7] = POINTS[8]
R = np.linalg.norm(POINTS[:, None] - POINTS, axis=2) / 0.3


def matern(nu):
    z = np.sqrt(2 * nu) * np.where(R > 0, R, 1)
    return np.where(R > 0, 2 ** (1 - nu) / gamma(nu) * z**nu * kv(nu, z), 1)


@pytest.mark.parametrize(
    ("kernel", "nu", "wanted"),
    [
        ("exponential", None, np.exp(-R)),
        ("Gaussian", None, np.exp(-(R**2) / 2)),
        ("matérn", None, matern(1.5)),
        *[("matern", nu, matern(nu)) for nu in (0.2, 0.5, 1, 2.5, 20)],
        (np.cos, None, np.cos(R)),
        (lambda r, power=2: 1 / (1 + r**power), None, 1 / (1 + R**2)),
        (lambda x, y: x @ y.T + x[:, :1], None, (POINTS / 0.3 @ POINTS.T + POINTS[:, :1]) / 0.3),
    ],
)
def test_values(kernel, nu, wanted, here):
    matrix = tr.kernel_matrix(POINTS, kernel, length_scale=0.3, nu=nu, nugget=0.5)
    wanted = wanted + 0.5 * np.eye(300)  # On the diagonal alone, though two points are equal.
    with small_tiles(64):
        np.testing.assert_allclose(matrix.compute(), wanted, rtol=1e-12, atol=1e-14)
    np.testing.assert_allclose(matrix.T[::-7, 5:].compute(), wanted.T[::-7, 5:], 1e-12, 1e-14)
    factors = tr.compress(matrix, "f", tol=1e-6)
    assert relative_error(factors.compute(), wanted) <= 1e-6
    assert factors.symmetric == np.allclose(wanted, wanted.T)


def test_scales_by_coordinate_other_dtypes_and_products():
    scales = np.array([0.1, 1, 10])
    wanted = np.exp(-np.linalg.norm((POINTS[:, None] - POINTS) / scales, axis=2))
    matrix = tr.kernel_matrix(POINTS.tolist(), length_scale=scales, dtype="float32")
    np.testing.assert_allclose(values := matrix.compute(), wanted, rtol=1e-7)
    assert_product((matrix @ sample(300)).compute(), values, sample(300))
    helmholtz = tr.kernel_matrix(POINTS[:, 0], lambda r: np.exp(5j * r), dtype="complex128")
    assert helmholtz[0, 1].compute() == pytest.approx(np.exp(5j * abs(POINTS[0, 0] - POINTS[1, 0])))


@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_units_do_not_matter(unit):
    matrix = tr.kernel_matrix(POINTS * unit, "gaussian", length_scale=0.3 * unit)
    np.testing.assert_allclose(matrix.compute(), np.exp(-(R**2) / 2), rtol=1e-13)


def test_a_very_smooth_matern_at_very_close_points():
    values = tr.kernel_matrix([0, 1e-12, 1e-5, 1e9], "matern", nu=50).compute()[0]
    np.testing.assert_allclose(values, [1, 1, 1 - 1e-10 * 50 / 98, 0], rtol=1e-12)


def test_it_is_lazy_and_keeps_its_own_points():
    points = np.random.default_rng(0).random((1_000_000, 2))
    matrix, wanted = tr.kernel_matrix(points), np.exp(-np.linalg.norm(points[5] - points[-1]))
    points[:] = 0
    assert matrix[5, -1].compute() == pytest.approx(wanted)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"points": [[0, 1], [np.nan, 2]]}, "Point 1"),
        ({"points": [["a"]]}, "real numbers"),
        ({"points": np.ones((2, 2, 2))}, "one row for each"),
        ({"kernel": "cubic"}, "unknown"),
        ({"kernel": lambda r: 1.0}, "a value for each pair"),
        ({"kernel": lambda r: 1j * r}, "complex128"),
        ({"length_scale": 0}, "positive"),
        ({"length_scale": [1, 2]}, "each of the 3"),
        ({"nu": 1.5}, "Only the Matérn"),
        ({"kernel": "matern", "nu": -1}, "above 0"),
        ({"nugget": np.nan}, "finite"),
        ({"dtype": "int32"}, "floating-point"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(RefusedError, match=message):
        tr.kernel_matrix(**{"points": POINTS, **arguments}).compute()


def test_real_coordinates(shared_matrices, here):
    with (shared_matrices / "world_cities_15000.csv").open(encoding="utf-8") as file:
        points = np.array([row[2:] for row in csv.reader(file)][1::8], float)
    matrix = tr.kernel_matrix(points, length_scale=10)
    factors = tr.compress(matrix, "f", tol=1e-6)
    assert relative_error(factors.compute(), matrix.compute()) <= 1e-6
    assert factors.report.ratio > 15


def test_variance_a_nugget_for_each_point_and_other_points():
    points, other = np.random.default_rng(0).random((2, 40, 2))
    points[7], noise = points[3], np.arange(40.0)
    exact = 3 * np.exp(-np.linalg.norm(points[:, None] - np.vstack([points, other]), axis=2) / 0.2)
    k = tr.kernel_matrix(points, length_scale=0.2, variance=3, nugget=noise)
    np.testing.assert_allclose(k[::-3], (exact[:, :40] + np.diag(noise))[::-3])
    for kernel in ("exponential", lambda r: np.exp(-r)):
        cross = tr.kernel_matrix(points, kernel, length_scale=0.2, variance=3, other=other[:25])
        np.testing.assert_allclose(cross, exact[:, 40:65])


@pytest.mark.parametrize(
    "about",
    [{"variance": 0}, {"nugget": [1, 2]}, {"other": [[1, 2]]}, {"other": [1], "nugget": 0.1}],
)
def test_bad_variances_nuggets_and_other_points(about):
    with pytest.raises(tr.errors.RefusedError):
        tr.kernel_matrix([1, 2, 3], **about)
