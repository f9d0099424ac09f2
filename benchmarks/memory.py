"""Products and searches of arrays in memory, as whole calls, beside NumPy and faiss.

    python benchmarks/memory.py [CASE ...] [--rounds 5]

docs/performance.md has the method and the current figures.
"""

from functools import partial

import numpy as np
from compression import race
from product import main
from targets import judge

import tilerank as tr


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def square(bench):
    for dtype in ("float32", "float64"):
        a, b = normal(2, 2048, 2048).astype(dtype)
        assert np.allclose(tr.matmul(a, b).compute(), a @ b, atol=1e-3)
        times = race(bench.rounds, 3, numpy=lambda: a @ b, call=lambda: tr.matmul(a, b).compute())  # noqa: B023
        judge(f"{dtype}, rate over NumPy's", times["numpy"] / times["call"], 0.95)


def tiny(bench):
    a, b = normal(2, 64, 64)
    times = race(bench.rounds, 100, call=lambda: tr.matmul(a, b).compute())
    judge("milliseconds", 1000 * times["call"], most=1)


def genotypes(bench):
    """NumPy is given them in float32, and uses `syrk`."""
    rng = np.random.default_rng(0)
    g = rng.binomial(2, rng.uniform(0.05, 0.95, 40_000), (4096, 40_000)).astype("int8")
    single, product = g.astype("float32"), tr.matmul(g, g.T, "int32")
    exact = partial(product.compute, progress=False)
    assert np.array_equal(exact(), single @ single.T)
    times = race(bench.rounds, numpy=lambda: single @ single.T, call=exact)
    judge("rate over NumPy's", times["numpy"] / times["call"], 1.3)


def search(bench):
    """faiss has unit rows in its index already. tilerank's cosine finds the norms in each call."""
    import faiss

    faiss.normalize_L2(rows := normal(50_000, 384))
    (index := faiss.IndexFlatIP(384)).add(rows)
    for count, repeats, target in ((1, 20, 0.7), (1000, 1, 1.2)):
        queries = normal(count, 384)
        ours = {m: partial(tr.top_k, queries, rows, 10, m) for m in ("cosine", "dot")}
        peer = partial(index.search, queries, 10)
        assert all((call()[0] == peer()[1]).mean() > 0.999 for call in ours.values())
        times = race(bench.rounds, repeats, faiss=peer, **ours)
        for metric in ours:
            judge(f"{count} by {metric}, rate over faiss's", times["faiss"] / times[metric], target)


if __name__ == "__main__":
    main({case.__name__: case for case in (square, tiny, genotypes, search)}, __doc__)
