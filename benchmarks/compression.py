"""Compression and products with factors, beside exact SVD and dense NumPy in the same run.

    python benchmarks/compression.py [CASE ...] [--rounds 5] [--cities FILE] [--folder DIR]

The matrix is exp(−distance / 0.1) of points in the unit square, in float64, at tol=1e-6.
docs/performance.md has the method and the current figures.
"""

import argparse
import csv
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import chdir
from functools import partial

import numpy as np
from scipy.sparse.linalg import cg
from targets import judge
from threadpoolctl import threadpool_info, threadpool_limits

import tilerank as tr
from tilerank.cluster.peak import peak_resident_memory

TOL, MiB = 1e-6, 2**20
compress = partial(tr.compress, dest="F.bllr", tol=TOL, overwrite=True, progress=False)


def covariance(n, **options):
    points = np.random.default_rng(0).random((n, 2))
    return tr.kernel_matrix(points, "exponential", length_scale=0.1, **options)


def race(rounds, repeats=1, **calls):
    """Contenders take turns, and the median counts."""
    seconds = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(0.2)  # OpenBLAS's threads spin for a while after the last contender's call.
            for _ in range(repeats):
                start = time.perf_counter()
                call()
                seconds[name].append(time.perf_counter() - start)
    for name, found in seconds.items():
        median, low, high = (1000 * f(found) for f in (statistics.median, min, max))
        print(f"  {name:<22} {median:9.1f} ms  ({low:.1f} to {high:.1f})", flush=True)
    return {name: statistics.median(found) for name, found in seconds.items()}


def in_block_order(matrix, factors):
    order = np.concatenate([factors.block_indices(i, 0)[0] for i in range(len(factors.ranks))])
    return matrix.compute(progress=False)[order][:, order].copy()


def blocks_of(dense, side):
    starts = range(0, len(dense), side)
    return [dense[i : i + side, j : j + side] for i in starts for j in starts]


def each_block(function, dense, side):
    """On every core, with one BLAS thread each, which is the fastest way for LAPACK."""
    with threadpool_limits(1), ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(function, blocks_of(dense, side)))


def measured_error(factors, matrix):
    error = norm = 0.0
    for top in range(0, len(matrix), 2048):
        exact = matrix[top : top + 2048].compute(progress=False)
        norm += np.vdot(exact, exact)
        exact -= factors[top : top + 2048].compute(progress=False)
        error += np.vdot(exact, exact)
    return np.sqrt(error / norm), np.sqrt(norm)


def size(arguments):
    matrix = covariance(8192)
    for name, options, target in (
        ("by default", {}, 24),
        ("from rank alone", {"dtype": "float64", "symmetry": False}, 8),
    ):
        factors = compress(matrix, **options)
        error, norm = measured_error(factors, matrix)
        judge(f"times smaller {name}", factors.report.ratio, target)
        print(
            f"    blocks of {factors.block_shape}, error {error:.4g}, reported {factors.error:.4g}"
        )
    side = factors.block_shape[0]
    spectra = np.array(each_block(np.linalg.svdvals, in_block_order(matrix, factors), side))
    sizes = 8 * np.append(np.arange(side + 1) * (2 * side + 1), side * side)
    errors = np.pad(np.square(spectra)[:, ::-1].cumsum(axis=1)[:, ::-1], ((0, 0), (0, 2)))
    low, high = 1e-30, 1.0
    for _ in range(60):  # The highest price of a byte, in squared error, that keeps the tolerance.
        choice = np.argmin(errors + (price := np.sqrt(low * high)) * sizes, axis=1)
        kept = errors[np.arange(len(errors)), choice].sum() <= (TOL * norm) ** 2
        low, high = (price, high) if kept else (low, price)
    ideal = sizes[np.argmin(errors + low * sizes, axis=1)].sum()
    judge("bytes over those of exact SVD", factors.nbytes / ideal, most=1.1)


def speed(arguments):
    matrix = covariance(8192)
    factors = compress(matrix)
    dense = in_block_order(matrix, factors)
    stored = tr.convert(dense, "W.zarr", progress=False)
    side = factors.block_shape[0]
    times = race(
        arguments.rounds,
        exact=lambda: each_block(lambda block: len(np.linalg.svd(block)), dense, side),
        exact_in_a_loop=lambda: [len(np.linalg.svd(block)) for block in blocks_of(dense, side)],
        lazy=lambda: compress(matrix),
        stored=lambda: compress(stored),
        without_symmetry=lambda: compress(stored, symmetry=False),
    )
    for name in ("lazy", "stored", "without_symmetry"):
        shared, loop = (times[peer] / times[name] for peer in ("exact", "exact_in_a_loop"))
        judge(f"{name}, times faster than exact SVD on all cores", shared, 8)
        judge(f"{name}, than the loop", loop)


def apply(arguments):
    matrix = covariance(8192)
    factors, dense = compress(matrix), matrix.compute(progress=False)
    for columns, target in (((), 9), ((64,), 8), ((512,), 8)):
        x = np.random.default_rng(1).standard_normal((8192, *columns))
        assert np.linalg.norm(factors.apply(x) - dense @ x) <= 3 * TOL * np.linalg.norm(dense @ x)
        calls = {"dense": partial(np.matmul, dense, x), "factors": partial(factors.apply, x)}
        times = race(arguments.rounds, 3 if columns else 20, **calls)
        gain = times["dense"] / times["factors"]
        judge(f"times faster for x of shape {x.shape}", gain, target)


def large(arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        fresh.submit(_large, os.getcwd()).result()


def _large(folder, n=100_000, nugget=10.0):
    os.chdir(folder)
    matrix = covariance(n, nugget=nugget)
    factors = compress(matrix, memory="2GiB")
    print(factors.report)
    judge("seconds", factors.report.seconds, most=600)
    judge("MiB stored", factors.report.bytes_after / MiB, most=1536)
    judge("peak MiB", peak_resident_memory() / MiB, most=2048)
    rng, steps, start = np.random.default_rng(1), [], time.perf_counter()
    b = rng.standard_normal(n)
    operator = factors.as_linear_operator(memory="2GiB")
    x, failed = cg(operator, b, rtol=1e-6, callback=lambda _: steps.append(1))
    assert not failed
    print(f"  cg: {len(steps)} steps in {time.perf_counter() - start:.0f} s")
    rows = slice(0, n, n // 1000)
    residual = np.linalg.norm((matrix[rows] @ x).compute(progress=False) - b[rows])
    print(f"  relative residual on 1,000 exact rows: {residual / np.linalg.norm(b[rows]):.2g}")
    print(f"  peak {peak_resident_memory() / MiB:,.0f} MiB", flush=True)


def cities(arguments):
    if not arguments.cities:
        print("  skipped: give --cities, a CSV file with columns lat and lng")
        return
    with open(arguments.cities, encoding="utf-8-sig", newline="") as file:
        degrees = [(row["lat"], row["lng"]) for row in csv.DictReader(file)]
    lat, lng = np.radians(np.array(degrees, float)).T
    points = 6371 * np.c_[np.cos(lat) * np.cos(lng), np.cos(lat) * np.sin(lng), np.sin(lat)]
    matrix = tr.kernel_matrix(points, "exponential", length_scale=1000)
    factors = compress(matrix)
    error, norm = measured_error(factors, matrix)
    print(f"{factors.report}\n  error against every entry: {error:.3g}")
    # The peer gets the same savings: one factor, since the matrix is symmetric, in float32.
    rank, start = factors.report.bytes_after // (4 * (len(points) + 1)), time.perf_counter()
    y = np.random.default_rng(0).standard_normal((len(points), rank + 20))
    for _ in range(4):
        q = np.linalg.qr(y)[0]
        y = (matrix @ q).compute(progress=False)
    kept = np.sort(np.square(np.linalg.eigvalsh(q.T @ y)))[-rank:].sum()
    print(
        f"  one randomized SVD of equal bytes: rank {rank}, error "
        f"{np.sqrt(1 - kept / norm**2):.3g}, {time.perf_counter() - start:.0f} s"
    )


CASES = {case.__name__: case for case in (size, speed, apply, large, cities)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cities", type=os.path.abspath, help="a CSV file with lat and lng")
    parser.add_argument("--folder", type=os.path.abspath, help="on the disk to use; needs 3 GiB")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"unknown case {unknown.pop()}; choose from {', '.join(CASES)}")
    blas = threadpool_info()[0]
    print(f"{os.cpu_count()} cores, {blas['internal_api']} {blas.get('architecture', '')}")
    for name in arguments.cases or CASES:
        print(name, flush=True)
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder, chdir(folder):
            CASES[name](arguments)


if __name__ == "__main__":
    main()
