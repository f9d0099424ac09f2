"""The product's speed and memory, beside in-core NumPy, stock Dask and Cubed in the same run.

    python benchmarks/product.py [CASE ...] [--rounds 3] [--no-peers] [--folder DIR]

Contenders take turns, each in a fresh process, and the median of the rounds counts. Stock Dask
and Cubed run once. docs/performance.md has the method and the current figures.
"""

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import zarr
from contenders import files
from targets import judge
from threadpoolctl import threadpool_info

import tilerank as tr

MEMORY = "512MiB"
PATIENCE = 1200


@dataclass
class Timing:
    seconds: float
    peak: int
    spread: tuple[float, float]


@dataclass
class Bench:
    folder: Path
    rounds: int
    peers: bool

    @property
    def out(self):
        return self.folder / "out" / "C.zarr"

    def stored(self, name, shape, dtype, seed):
        tr.random(shape, dtype, seed).save(self.folder / name, progress=False)
        return self.folder / name

    def by_zarr(self, name, n, layout, seed):
        values = np.random.default_rng(seed).standard_normal((n, n), np.float32)
        zarr.create_array(self.folder / name, data=values, **layout)
        return self.folder / name

    def contender(self, *arguments):
        script = Path(__file__).with_name("contenders.py")
        return partial(self._measure, [script, *arguments], whole=False)

    def call(self, a, b, *more):
        return self.contender("tilerank", a, b, self.out, MEMORY, *more)

    def command(self, a, b, *more):
        return self.whole("matmul", a, b, "-o", self.out, "--memory", MEMORY, *more)

    def whole(self, *line):
        return partial(self._measure, ["-m", "tilerank", *line, "--json"], whole=True)

    def _measure(self, arguments, whole):
        shutil.rmtree(self.out.parent, ignore_errors=True)
        self.out.parent.mkdir()
        os.sync()
        start = time.perf_counter()
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
        elapsed = time.perf_counter() - start
        if done.returncode:
            raise RuntimeError(done.stderr.strip().splitlines()[-1])
        result = json.loads(done.stdout)
        return elapsed if whole else result["seconds"], result["peak_memory"]

    def race(self, rounds=None, **contenders):
        runs = {name: [] for name in contenders}
        for _ in range(rounds or self.rounds):
            for name, measure in contenders.items():
                runs[name].append(measure())
        timings = {}
        for name, results in runs.items():
            seconds, peaks = zip(*results, strict=True)
            spread = min(seconds), max(seconds)
            timing = timings[name] = Timing(statistics.median(seconds), max(peaks), spread)
            print(
                f"  {name:<14} {timing.seconds:8.3f} s  ({spread[0]:.3f} to {spread[1]:.3f})"
                f"  peak {timing.peak / 2**20:,.0f} MiB",
                flush=True,
            )
        return timings

    def check(self, a, b):
        """A fast wrong answer would be no result."""
        tr.verify(self.out, a, b, progress=False)

    def against_all(self, a, b, target):
        timings = self.race(
            numpy=self.contender("numpy", a, b), call=self.call(a, b), command=self.command(a, b)
        )
        self.check(a, b)
        judge("peak MiB", timings["command"].peak / 2**20, most=int(MEMORY[:-3]))
        for peer in ("dask", "cubed") if self.peers else ():
            try:
                timings |= self.race(1, **{peer: self.contender(peer, a, b, self.out)})
            except subprocess.TimeoutExpired:
                print(f"  {peer:<14} stopped after {PATIENCE} s")
            except RuntimeError as error:
                print(f"  {peer:<14} failed: {str(error)[:150]}")
        for peer in ("numpy", "dask", "cubed"):
            if peer in timings:
                ratio(timings, peer, "call", "command", target=target.get(peer))


def ratio(timings, peer, *ours, target=None):
    """The target is for the first of ours."""
    for name in ours:
        judge(f"{name}, rate over {peer}'s", timings[peer].seconds / timings[name].seconds, target)
        target = None


def kill_half_way(line, out, step="column"):
    """Run a command until its stage is past the middle one, such as "column 8 of 14".

    Returns its peak memory until then.
    """
    start = time.perf_counter()
    with subprocess.Popen(line) as job:
        while job.poll() is None:
            time.sleep(0.5)
            with suppress(tr.errors.NotFoundError):
                found = re.fullmatch(rf"{step} (\d+) of (\d+)", tr.status(out).doing or "")
                if found and 2 * int(found[1]) > int(found[2]):
                    peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{job.pid}/status").read_text())
                    job.kill()
                    break
    assert not out.exists()
    print(f"  killed in {found[0]}, after {time.perf_counter() - start:.0f} s")
    return 1024 * int(peak[1])


def square(n, dtype, bench):
    a, b = (bench.stored(name, (n, n), dtype, seed) for seed, name in enumerate("AB"))
    bench.against_all(a, b, {"numpy": 1 if dtype == "f4" else 0.9})


def foreign(n, layouts, target, bench):
    """A layout is Zarr's options, or only the chunks. One serves for both operands."""
    layouts = [each if isinstance(each, dict) else {"chunks": each} for each in 2 * layouts]
    a, b = (bench.by_zarr(name, n, layouts[seed], seed) for seed, name in enumerate("AB"))
    bench.against_all(a, b, {"dask": 1, "cubed": 1} | target)


def symmetric(bench):
    a, b = (bench.stored(name, (12288, 12288), "f4", seed) for seed, name in enumerate("AB"))
    timings = bench.race(
        general=bench.call(a, b, "transposed"), triangle=bench.call(a, a, "transposed")
    )
    bench.check(a, tr.open(a).T)
    ratio(timings, "general", "triangle", target=1.6)


def half(bench):
    single, halves = (
        [bench.stored(f"{name}{dtype}", (12288, 12288), dtype, s) for s, name in enumerate("AB")]
        for dtype in ("f4", "f2")
    )
    timings = bench.race(float32=bench.call(*single), float16=bench.call(*halves))
    bench.check(*halves)
    ratio(timings, "float32", "float16", target=0.9)


def vector(bench):
    a, x = bench.stored("A", (32768, 32768), "f4", 0), bench.stored("x", 32768, "f4", 1)

    def evicted(measure):
        for path in files(a):
            with open(path, "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        time.sleep(3)  # A hypervisor may take freed pages back; let it do so for all alike.
        return measure()

    contenders = {
        "read": bench.contender("read", a, 1),
        "parallel_read": bench.contender("read", a, os.cpu_count()),
        "call": bench.call(a, x),
    }
    contenders["read"]()  # Fills the page cache.
    for where in ("page cache", "disk"):
        print(f"  from the {where}")
        timings = bench.race(bench.rounds * (1 if where == "disk" else 5), **contenders)
        ratio(timings, "read", "call", target=0.8)
        ratio(timings, "parallel_read", "call")
        contenders = {name: partial(evicted, measure) for name, measure in contenders.items()}
    bench.check(a, x)


def huge(bench):
    timings = bench.race(**{name: bench.contender("huge", name) for name in ("plan", "window")})
    judge("seconds to plan", timings["plan"].seconds, most=1)
    judge("seconds for the window", timings["window"].seconds, most=10)


def strassen(bench):
    a, b = (bench.stored(name, (16384, 16384), "f4", seed) for seed, name in enumerate("AB"))
    line, errors = ("matmul", a, b, "-o", bench.out, "--memory", "2GiB", "--algorithm"), {}
    exact = tr.matmul(tr.open(a)[::1001], b, "f8").compute(progress=False)

    def measured(algorithm):
        found = bench.whole(*line, algorithm)()
        rows = tr.open(bench.out)[::1001].compute(progress=False)
        errors[algorithm] = np.abs(rows / exact - 1).max()
        return found

    ours = {name: partial(measured, name) for name in ("classical", "strassen")}
    timings = bench.race(numpy=bench.contender("numpy", a, b), **ours)
    print("  largest relative errors:", *(f"{name} {e:.1e}" for name, e in errors.items()))
    ratio(timings, "classical", "strassen", target=1.08)
    ratio(timings, "numpy", "strassen", target=1.25)


def shape(m, k, n, bench, form="plain"):
    """With the form "across", A is stored as its transpose."""
    a = bench.stored("A", (k, m) if form == "across" else (m, k), "f4", 0)
    b = bench.stored("B", (k, n), "f4", 1)
    timings = bench.race(numpy=bench.contender("numpy", a, b, 0, form), call=bench.call(a, b, form))
    bench.check(tr.open(a).T if form == "across" else a, b)
    ratio(timings, "numpy", "call", target=0.85)


PLAIN_ZARR = {"numpy": 0.88, "dask": 3}
SHARDS = {"chunks": (256, 256), "shards": (2048, 2048)}
CASES = {
    "float32": partial(square, 16384, "f4"),
    "float64": partial(square, 12288, "f8"),
    "zarr-default": partial(foreign, 6144, ["auto"], PLAIN_ZARR),
    "zarr-512": partial(foreign, 6144, [(512, 512)], PLAIN_ZARR),
    "zarr-rows": partial(foreign, 6144, [(64, 6144)], PLAIN_ZARR),
    "zarr-crossed": partial(foreign, 6144, [(6144, 64), (64, 6144)], PLAIN_ZARR),
    "zarr-mixed": partial(foreign, 6144, [SHARDS, {"zarr_format": 2, "order": "F"}], PLAIN_ZARR),
    "8192-2048": partial(foreign, 8192, [(2048, 2048)], {}),
    "8192-512": partial(foreign, 8192, [(512, 512)], {}),
    "4096-rows": partial(foreign, 4096, [(64, 4096)], {"numpy": 0.85}),
    "symmetric": symmetric,
    "strassen": strassen,
    "float16": half,
    "vector": vector,
    "huge": huge,
    "tall": partial(shape, 65536, 4096, 256),
    "thin": partial(shape, 40_000, 8000, 60),
    "thin-across": partial(shape, 8000, 40_000, 60, form="across"),
    "outer": partial(shape, 16384, 256, 16384),
    "inner": partial(shape, 256, 1_000_000, 256),
}


def main(cases, about):
    parser = argparse.ArgumentParser(description=about.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(cases))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-peers", action="store_true", help="skip stock Dask and Cubed")
    parser.add_argument("--folder", help="on the disk to measure; needs 25 GiB with the peers")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(cases):
        parser.error(f"unknown case {unknown.pop()}; choose from {', '.join(cases)}")
    blas = threadpool_info()[0]
    print(f"{os.cpu_count()} cores, {blas['internal_api']} {blas.get('architecture', '')}")
    for name in arguments.cases or cases:
        print(name, flush=True)
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            cases[name](Bench(Path(folder), arguments.rounds, not arguments.no_peers))


if __name__ == "__main__":
    main(CASES, __doc__)
