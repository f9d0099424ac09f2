"""Neighbours beside faiss and scikit-learn, and the cosine matrix beside our plain product.

    python benchmarks/similarity.py [CASE ...] [--rounds 3] [--folder DIR]

tilerank's times are of the whole command. docs/performance.md has the method and the figures.
"""

from functools import partial

import numpy as np
from product import MEMORY, main, ratio
from targets import judge

import tilerank as tr

WIDTH, K = 384, 10


def embeddings(bench, name, rows, seed):
    """Unit rows around 1,000 topics, as .npy for the peers and as Zarr."""
    topics = np.random.default_rng(0).standard_normal((1000, WIDTH), np.float32)
    rng, path = np.random.default_rng(seed), bench.folder / f"{name}.npy"
    values = rng.standard_normal((rows, WIDTH), np.float32)
    values += topics[rng.integers(len(topics), size=rows)]
    np.save(path, values / np.linalg.norm(values, axis=1, keepdims=True))
    tr.convert(path, path.with_suffix(".zarr"), progress=False)
    return path


def neighbours(queries, rows, metric, target, bench):
    y = embeddings(bench, "Y", rows, 1)
    x = embeddings(bench, "X", queries, 2) if queries else y
    found = {peer: bench.folder / f"{peer}.npy" for peer in ("faiss", "scikit_learn")}
    line = x.with_suffix(".zarr"), y.with_suffix(".zarr"), "-o", bench.out, "--memory", MEMORY
    timings = bench.race(
        **{peer: bench.contender(peer, x, y, K, path) for peer, path in found.items()},
        command=bench.whole("similarity", *line, "--top-k", K, "--metric", metric),
    )
    ours, (left, right) = tr.open(bench.out / "indices").compute(), map(np.load, (x, y))
    for peer, path in found.items():
        down, rank = np.nonzero(ours != (theirs := np.load(path)))
        gaps = right[ours[down, rank]].astype(float) - right[theirs[down, rank]]
        gap = np.abs(np.vecdot(left[down], gaps)).max(initial=0)
        print(f"  {len(down)} of {ours.size:,} differ from {peer}'s, by at most {gap:.1e} in score")
        assert gap < 1e-6
    faster = min(found, key=lambda peer: timings[peer].seconds)
    ratio(timings, faster, "command", target=target)
    share = timings["command"].peak / timings[faster].peak
    judge(f"memory over {faster}'s", share, most=0.333 if queries else None)


def matrix(bench):
    x, y = (embeddings(bench, n, 32768, s).with_suffix(".zarr") for s, n in enumerate("XY", 1))
    for other in (y, x):
        print("  X with", "itself" if other == x else "Y")
        timings = bench.race(
            product=bench.command(x, other, "--transpose-b"),
            cosine=bench.whole("similarity", x, other, "-o", bench.out, "--memory", MEMORY),
        )
        tr.verify(bench.out, x, tr.open(other).T, progress=False)  # The rows are of unit length.
        ratio(timings, "product", "cosine", target=0.9)


CASES = {
    "self": partial(neighbours, None, 100_000, "cosine", 1.2),
    "self-euclidean": partial(neighbours, None, 100_000, "euclidean", 1.2),
    "queries": partial(neighbours, 10_000, 1_000_000, "cosine", 0.9),
    "matrix": matrix,
}

if __name__ == "__main__":
    main(CASES, __doc__)
