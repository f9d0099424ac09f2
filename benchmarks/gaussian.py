"""Block low-rank Cholesky and proxy points, beside SciPy, george and plain compression.

python benchmarks/gaussian.py [CASE ...] [--rounds 3] [--folder DIR]

`cities` reads world_cities_15000.csv from the folder $TILERANK_TEST_DATA/matrices. `million` runs
only if it is named.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from product import kill_half_way, main, ratio
from targets import judge

import tilerank as tr

FLAGS = ["--kernel", "exponential", "--length-scale", "0.1", "--nugget", "0.01", "--tol", "1e-6"]


def problem(bench, size):
    rng = np.random.default_rng(0)
    np.save(points := bench.folder / "points.npy", rng.random((size, 2)))
    np.save(y := bench.folder / "y.npy", rng.standard_normal(size))
    return points, y


def residual(points, x, y, rows, **kernel):
    """On so many rows of the kernel itself."""
    chosen = np.random.default_rng(1).choice(len(y), rows, replace=False)
    nugget, exact = kernel.pop("nugget"), tr.kernel_matrix(points[chosen], other=points, **kernel)
    left = (exact @ x).compute(progress=False) + nugget * x[chosen] - y[chosen]
    return np.linalg.norm(left) / np.linalg.norm(y[chosen])


def peers(bench):
    """george's solve leaves a residual above 1e-3, so `unrefined` is the like for like."""
    points, y = problem(bench, 16_384)
    names = "scipy", "george", "tilerank", "unrefined"
    answers = {name: bench.folder / f"{name}.npy" for name in names}
    entries = {n: bench.contender("likelihood", n, points, y, bench.out, answers[n]) for n in names}
    timings, found = bench.race(**entries), {name: np.load(path) for name, path in answers.items()}
    for name, (logdet, *x) in found.items():
        about = np.load(points), np.array(x), np.load(y), 16_384
        left = residual(*about, length_scale=0.1, nugget=0.01)
        print(f"  {name:<14} residual {left:.1e}, logdet off by {logdet - found['scipy'][0]:.1e}")
    for peer in names[:2]:
        ratio(timings, peer, *names[2:], target=6)
    judge("error of the log-determinant", abs(found["tilerank"][0] - found["scipy"][0]), most=4e-3)


def proxy(bench):
    points, _ = problem(bench, 100_000)
    line = points, *FLAGS, "--memory", "2GiB", "-q", "-o"
    timings = bench.race(
        compress=bench.whole("compress", *line, bench.out),
        cholesky=bench.whole("cholesky", *line, bench.out),
        proxy=bench.whole("compress", *line, bench.out, "--proxy"),
    )
    ratio(timings, "compress", "cholesky", target=2)
    ratio(timings, "compress", "proxy", target=4)
    factors, coordinates, squares = tr.open(bench.out), np.load(points), np.zeros(2)
    for i, j in zip(*np.triu_indices(len(factors.ranks)), strict=True):
        (rows, cols), (u, s, v) = factors.block_indices(i, j), factors.block(i, j)
        exact = tr.kernel_matrix(coordinates[rows], other=coordinates[cols], length_scale=0.1)
        exact = exact.compute(progress=False) + (0.01 * np.eye(len(rows)) if i == j else 0)
        squares += (1 + (i != j)) * np.square([*map(np.linalg.norm, (exact - u * s @ v, exact))])
    judge("error on every entry", np.sqrt(squares[0] / squares[1]), most=1e-6)


def killed(bench, size=262_144, memory=1024):
    """It is killed when it begins the middle column."""
    (points, y), out, x = problem(bench, size), bench.folder / "K.chol", bench.folder / "x.npy"
    command, limit = [sys.executable, "-m", "tilerank"], ["--memory", f"{memory}MiB", "-q"]
    line = [*command, "cholesky", points, *FLAGS, "-o", out, *limit]
    judge("peak MiB until it was killed", kill_half_way(line, out) / 2**20, most=memory)
    made, solved = (
        json.loads(subprocess.run([*each, "--json"], capture_output=True, check=True).stdout)
        for each in (line, [*command, "solve", out, y, "-o", x, *limit])
    )
    print(
        f"  resumed in {made['seconds']:.0f} s, with {made['tasks_resumed']:,} tasks kept: "
        f"{made['bytes_after'] / 2**20:,.0f} MiB, error {made['error']:.2g}\n"
        f"  solved in {solved['seconds']:.0f} s and {solved['steps']} steps"
    )
    for name, found in (("factor", made), ("solve", solved)):
        judge(f"peak MiB of the {name}", found["peak_memory"] / 2**20, most=memory)
    left = residual(*map(np.load, (points, x, y)), 1000, length_scale=0.1, nugget=0.01)
    judge("residual on 1,000 exact rows", left, most=1e-8)


def cities(bench):
    """By chord distance, with a length scale of 500 km."""
    path = Path(os.environ["TILERANK_TEST_DATA"], "matrices", "world_cities_15000.csv")
    lat, lng = np.radians(tr.open(path, columns=["lat", "lng"]).compute()).T
    points = 6371 * np.c_[np.cos(lat) * np.cos(lng), np.cos(lat) * np.sin(lng), np.sin(lat)]
    about = {"kernel": "matern", "length_scale": 500, "nugget": 1e-4}
    factor = tr.linalg.cholesky(
        tr.kernel_matrix(points, **about), bench.folder / "K.chol", tol=1e-6, progress=False
    )
    x = factor.solve(y := np.random.default_rng(0).standard_normal(len(points)), progress=False)
    print("  " + f"{factor.report}\n{factor.solve_report}".replace("\n", "\n  "))
    judge("steps", factor.solve_report.steps, most=10)
    judge("residual on every row", residual(points, x, y, len(y), **about), most=1e-8)


def million(bench):
    killed(bench, 10**6, 4096)


if __name__ == "__main__":
    cases = [peers, proxy, killed, cities] + [million] * ("million" in sys.argv)
    if "TILERANK_TEST_DATA" not in os.environ:
        cases.remove(cities)
    main({case.__name__: case for case in cases}, __doc__)
