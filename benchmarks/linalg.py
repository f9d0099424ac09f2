"""Components, least squares and Cholesky, beside scikit-learn, NumPy and SciPy in core.

python benchmarks/linalg.py [CASE ...] [--rounds 3] [--folder DIR]
"""

import json
import subprocess
import sys
from functools import partial

import numpy as np
import scipy.linalg
import scipy.sparse
import zarr
from product import kill_half_way, main, ratio
from targets import judge

import tilerank as tr

K = 50


def answered(bench, answers, name, *arguments):
    """A contender that leaves its answer in `answers`."""

    def measure():
        found = bench.contender(*arguments, out := bench.out.with_suffix(".npy"))()
        answers[name] = np.load(out)
        return found

    return measure


def dense(bench):
    """A signal of rank 500 whose values fall as 1 / j, in noise that hides all past the 100th."""
    rng, (m, n), answers = np.random.default_rng(0), (40_000, 8000), {}
    u, v = (np.linalg.qr(rng.standard_normal((side, 500)))[0].astype("f4") for side in (m, n))
    values = rng.standard_normal((m, n), "f4")
    values += (u * (100 * (m**0.5 + n**0.5) / np.arange(1, 501)).astype("f4")) @ v.T
    own = tr.convert(values, bench.folder / "own.zarr", progress=False).report.path
    zarr.create_array(plain := bench.folder / "zstd.zarr", data=values)
    del values
    entry = partial(answered, bench, answers)
    timings = bench.race(
        sklearn=entry("sklearn", "components", "randomized", own, K),
        own=entry("own", "components", "tilerank", own, K),
        zstd=entry("zstd", "components", "tilerank", plain, K),
    )
    if bench.peers:
        timings |= bench.race(1, dask=entry("dask", "components", "dask", own, K))
        ratio(timings, "dask", "own")
    ratio(timings, "sklearn", "own", "zstd", target=1.5)
    compare(answers, timings, tr.open(own).astype("f8"), "sklearn", "own")


def sparse(bench):
    """Uniform entries have a flat spectrum, which is the hardest. Counts have one that decays."""
    rng, shape = np.random.default_rng(0), (200_000, 5000)
    loadings = rng.standard_normal((100, shape[1]), "f4") / np.arange(2, 102, dtype="f4")[:, None]

    def band(kind):
        odds = np.exp(2 * rng.standard_normal((5000, 100), "f4") @ loadings) if kind else 1
        odds = np.broadcast_to(odds, (5000, shape[1]))
        chance = rng.random(odds.shape, "f4") / odds
        kept = chance < np.quantile(chance[:500], 0.03)
        return scipy.sparse.csr_array(kept * rng.random(kept.shape, "f4"))

    for kind, name in enumerate(["flat", "decaying"]):
        print(f"  {name}")
        matrix, answers = scipy.sparse.vstack([band(kind) for _ in range(40)], "csr"), {}
        scipy.sparse.save_npz(path := bench.folder / f"{name}.npz", matrix, compressed=False)
        entry = partial(answered, bench, answers)
        timings = bench.race(
            sklearn=entry("sklearn", "components", "arpack", path, K),
            own=entry("own", "components", "tilerank", path, K),
        )
        ratio(timings, "sklearn", "own", target=2)
        compare(answers, timings, tr.open(path).astype("f8"), "sklearn", None)


def compare(answers, timings, matrix, peer, judged):
    """With the eigenvalues of the whole covariance matrix, in double precision."""
    rows, mean = len(matrix), matrix.mean(axis=0).compute(progress=False)
    covariance = (matrix.T @ matrix).compute(progress=False) - rows * np.outer(mean, mean)
    wanted = len(mean) - K, len(mean) - 1
    exact = np.sqrt(scipy.linalg.eigvalsh(covariance, subset_by_index=wanted)[::-1])
    errors = {name: abs(found / exact - 1).max() for name, found in answers.items()}
    print("  largest relative errors:", *(f"{name} {e:.1e}" for name, e in errors.items()))
    if judged:
        judge(f"error over {peer}'s", errors[judged] / errors[peer], most=1)
    judge("peak MiB", max(timings[n].peak for n in {"own", "zstd"} & {*timings}) / 2**20, most=256)


def lstsq(bench):
    a, b = bench.stored("A", (10**6, 500), "f8", 0), bench.stored("b", 10**6, "f8", 1)
    entry, names = partial(answered, bench, answers := {}), ("numpy", "tilerank")
    timings = bench.race(**{name: entry(name, "least_squares", name, a, b) for name in names})
    np.testing.assert_allclose(*answers.values(), atol=1e-12)
    ratio(timings, *names, target=2)
    judge("peak MiB", timings["tilerank"].peak / 2**20, most=512)


def covariances(bench, size, dtype):
    points = np.random.default_rng(0).random((size, 2))
    kernel = tr.kernel_matrix(points, length_scale=0.1, nugget=0.1, dtype=dtype)
    return kernel.save(bench.folder / "K.zarr", progress=False).report.path


def backward_error(k, factor):
    """‖K − L Lᵀ‖ / ‖K‖ in the Frobenius norm, from 16 random vectors, over n ε."""
    k, factor = tr.open(k), tr.open(factor)
    x = np.random.default_rng(0).standard_normal((len(k), 16))
    wanted, found = tr.compute(k @ x, factor @ (factor.T @ x), progress=False)
    error = np.linalg.norm(found - wanted) / np.linalg.norm(wanted)
    print(f"  backward error {error:.2g}")
    judge("over n ε", error / (len(k) * np.finfo(k.dtype).eps), most=1)


def cholesky(bench):
    k, names = covariances(bench, 12_288, "f8"), ("scipy", "potrf", "tilerank")
    timings = bench.race(**{n: bench.contender("cholesky", n, k, bench.out) for n in names})
    ratio(timings, "scipy", "tilerank", target=0.85)
    ratio(timings, "potrf", "tilerank")
    judge("peak MiB", timings["tilerank"].peak / 2**20, most=512)
    backward_error(k, bench.out)


def killed(bench):
    """It is killed when it begins the middle column, by which time half the work is done."""
    k, out = covariances(bench, 40_000, "f4"), bench.folder / "K.chol"
    line = [sys.executable, "-m", "tilerank", "cholesky", k, "-o", out, "--memory", "1GiB", "-q"]
    kill_half_way(line, out)
    found = json.loads(subprocess.run([*line, "--json"], capture_output=True, check=True).stdout)
    rate = found["flops"] / found["seconds"] / 1e9
    print(f"  resumed in {found['seconds']:.0f} s, at {rate:.0f} GFLOP/s")
    judge("share of the work done again or anew", found["flops"] / (40_000**3 / 3), most=0.7)
    judge("peak MiB", found["peak_memory"] / 2**20, most=1024)
    backward_error(k, out)


CASES = {case.__name__: case for case in (dense, sparse, lstsq, cholesky, killed)}

if __name__ == "__main__":
    main(CASES, __doc__)
