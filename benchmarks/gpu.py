"""Products from host memory beside resident `cupy.matmul`, a search beside `torch.topk`, and
compression beside the CPU.

    python benchmarks/gpu.py [CASE ...] [--rounds 3] [--side N]

docs/performance.md has the method and the current figures.
"""

import argparse
import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from unittest import mock

import cupy
import numpy as np
import psutil
from targets import judge

import tilerank as tr
from tilerank.cluster.gpu.card import working_gpu
from tilerank.cluster.gpu.context import GpuContext
from tilerank.units import GiB, format_size


def seconds(call, rounds):
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        result = call()
        cupy.cuda.Device().synchronize()
        times.append(time.perf_counter() - start)
        del result
    return statistics.median(times)


def on_host(n, dtype, seed):
    """Pageable memory, as NumPy gives it."""
    values = np.empty((n, n), dtype)

    def fill(top):
        rng, band = np.random.default_rng([seed, top]), values[top : top + 256]
        band[...] = rng.random(band.shape, np.result_type(dtype, "f4")) - 0.5

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(fill, range(0, n, 256)))
    return values


def resident_seconds(n, dtype, rounds):
    a, b, c = (cupy.empty((n, n), dtype) for _ in range(3))
    for top in range(0, n, 1024):
        for matrix in (a, b):
            band = matrix[top : top + 1024]
            band[...] = cupy.random.random(band.shape, np.result_type(dtype, "f4")) - 0.5
    cupy.matmul(a[:4096], b, out=c[:4096])
    cupy.cuda.Device().synchronize()
    return seconds(lambda: cupy.matmul(a, b, out=c), rounds)


@contextmanager
def pool_peaks():
    peaks, close = [], GpuContext.close

    def closing(context):
        peaks.append(context.pool.blocks.total_bytes())
        close(context)

    with mock.patch.object(GpuContext, "close", closing):
        yield peaks


def largest_side(dtype):
    """At which the peer's three matrices fit the card, and ours the host."""
    room = min(0.95 * working_gpu().free, 0.7 * psutil.virtual_memory().available)
    return min(65536, int((room / 3 / np.dtype(dtype).itemsize) ** 0.5) // 4096 * 4096)


def product(dtype, share, target, arguments, **options):
    n = arguments.side or int(largest_side(dtype) * share)
    peer = resident_seconds(n, dtype, min(2, arguments.rounds))
    cupy.get_default_memory_pool().free_all_blocks()
    a, b = on_host(n, dtype, 1), on_host(n, dtype, 2)
    limit, rows, kept = 3 * a.nbytes // 4, np.linspace(0, n - 1, 8).astype(int), []
    options |= {"device": "gpu", "gpu_memory": limit, "memory": "2GiB", "progress": False}

    def ours():
        kept.append((c := tr.matmul(a, b).compute(**options))[rows])
        return c

    with pool_peaks() as peaks:
        took = seconds(ours, arguments.rounds)
    exact = sum(a[rows, k : k + 1024].astype(float) @ b[k : k + 1024] for k in range(0, n, 1024))
    error = max(np.linalg.norm(found - exact) for found in kept) / np.linalg.norm(exact)
    assert error < (1e-3 if "tf32" in options or dtype == "f2" else 50 * np.finfo(dtype).eps)
    assert max(peaks) <= limit
    print(
        f"  {n}², {format_size(3 * a.nbytes)} of data: {took:.2f} s at "
        f"{2 * n**3 / took / 1e12:.1f} TFLOP/s, resident {peer:.2f} s; error {error:.1g}\n"
        f"  pool at most {format_size(max(peaks))} of {format_size(limit)}"
    )
    judge("rate over resident's", peer / took, target)


def search(arguments, queries=10_000, rows=1_000_000, width=384, k=10):
    """The peer has unit rows on the card already, and takes 2,000 queries at a time."""
    import torch

    rng = np.random.default_rng(0)
    x, y = (rng.standard_normal((n, width), np.float32) for n in (queries, rows))
    a, b = (torch.nn.functional.normalize(torch.from_numpy(side).cuda()) for side in (x, y))

    def peer():
        return torch.cat([torch.topk(some @ b.T, k).indices for some in a.split(2000)]).cpu()

    ours = partial(tr.top_k, x, y, k, device="gpu", memory="8GiB", progress=False)
    assert (ours()[0] == peer().numpy()).mean() > 0.999
    took, theirs = (seconds(call, arguments.rounds) for call in (ours, peer))
    print(f"  {took:.2f} s, and by torch.topk {theirs:.2f} s")
    judge("rate over torch.topk's", theirs / took, 1)


def factors(arguments):
    points = np.random.default_rng(0).random((32768, 2))
    kernel, x = tr.kernel_matrix(points, length_scale=0.1), np.ones((len(points), 512))
    with tempfile.TemporaryDirectory() as folder:
        for block in (512, 2048):
            for device in ("cpu", "gpu"):
                options = {"device": device, "memory": 32 * GiB, "progress": False}
                f = tr.compress(
                    kernel, f"{folder}/{block}{device}", tol=1e-6, block=block, **options
                )
                f.apply(x, **options)
                one, many = (seconds(partial(f.apply, y, **options), 5) for y in (x[:, 0], x))
                print(
                    f"  blocks of {block} on the {device}: {f.report.seconds:.1f} s to "
                    f"{format_size(f.nbytes)}, error {f.error:.3g}; apply {1e3 * one:.0f} ms, "
                    f"and {1e3 * many:.0f} ms for 512 columns"
                )


CASES = {
    "float32": partial(product, "f4", 1, 0.9),
    "float64": partial(product, "f8", 1, 0.9),
    "float32-half-side": partial(product, "f4", 0.5, None),
    "float64-half-side": partial(product, "f8", 0.5, None),
    "tf32": partial(product, "f4", 0.5, None, tf32=True),
    "float16": partial(product, "f2", 0.5, None),
    "search": search,
    "factors": factors,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--side", type=int, help="by default the largest that the peer can hold")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"unknown case {unknown.pop()}; choose from {', '.join(CASES)}")
    print(f"{working_gpu().name}, {os.cpu_count()} cores, CuPy {cupy.__version__}")
    for name in arguments.cases or CASES:
        print(name, flush=True)
        CASES[name](arguments)


if __name__ == "__main__":
    main()
