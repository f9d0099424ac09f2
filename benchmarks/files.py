"""Importing and exporting files, beside `np.loadtxt` and `cp` in the same run.

    python benchmarks/files.py [CASE ...] [--rounds 3] [--folder DIR]

tilerank's times are of the whole command. docs/performance.md has the method and the figures.
"""

from functools import partial

import numpy as np
import zarr
from product import main, ratio
from targets import judge

import tilerank as tr

MEMORY = "384MiB"


def convert(bench, source):
    return bench.whole("convert", source, bench.out, "--memory", MEMORY)


def text(shape, bench):
    values, path = np.random.default_rng(0).standard_normal(shape), bench.folder / "A.txt"
    np.savetxt(path, values)
    print(f"  {path.stat().st_size / 1e9:.2f} GB")
    timings = bench.race(loadtxt=bench.contender("loadtxt", path), command=convert(bench, path))
    assert zarr.open_array(bench.out, mode="r")[...].tobytes() == values.tobytes()
    ratio(timings, "loadtxt", "command", target=3)
    judge("peak MiB", timings["command"].peak / 2**20, most=int(MEMORY[:-3]))


def npy(bench):
    path = bench.stored("A.npy", (32768, 32768), "float32", 0)
    timings = bench.race(cp=bench.contender("cp", path, bench.out), command=convert(bench, path))
    assert np.array_equal(zarr.open_array(bench.out, mode="r")[-9:], np.load(path, "r")[-9:])
    ratio(timings, "cp", "command", target=0.7)


def scaling(suffix, rows, cols, bench):
    small, large = (bench.folder / f"{name}{suffix}" for name in ("small", "large"))
    for path, times in ((small, 1), (large, 10)):
        tr.random((times * rows, cols), "float64").save(path, progress=False)
        print(f"  {path.stat().st_size / 1e9:.2f} GB")
    timings = bench.race(small=convert(bench, small), large=convert(bench, large))
    one, ten = timings.values()
    judge("times the time", ten.seconds / one.seconds, most=10)
    judge("times the memory", ten.peak / one.peak, most=1.05)  # The same, to the nearest tenth.


def product(bench):
    a, b, c = bench.folder / "A.txt", bench.folder / "B.txt", bench.out.with_suffix(".txt")
    left, right = np.random.default_rng(0).random((2, 1000, 1000)).astype("float16")
    np.savetxt(a, left)
    np.savetxt(b, right)
    timings = bench.race(
        loop=bench.contender("loadtxt_loop", a, b, c), command=bench.whole("matmul", a, b, "-o", c)
    )
    assert np.allclose(np.loadtxt(c), left.astype(float) @ right.astype(float), rtol=1e-13)
    ratio(timings, "loop", "command", target=4)


CASES = {
    "square": partial(text, (6300, 6300)),
    "wide": partial(text, (400, 100_000)),
    "npy": npy,
    "tenfold-text": partial(scaling, ".txt", 8000, 6500),
    "tenfold-npy": partial(scaling, ".npy", 16384, 8192),
    "product": product,
}

if __name__ == "__main__":
    main(CASES, __doc__)
