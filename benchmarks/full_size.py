"""Products at full size, and the plan for 100,000² with the error of its projection.

    python benchmarks/full_size.py [CASE ...] --rounds 1 [--folder DIR]

A projection is the plan's flops at NumPy's in-core rate on this machine, plus its bytes at the
disk's rates, shared among the cores. docs/performance.md has the figures.
"""

import json
import os
import subprocess
import sys
import time
from functools import cache

import numpy as np
from product import main, ratio
from targets import judge

import tilerank as tr
from cluster import stand_in  # noqa: TID251
from tilerank.cluster.budget import Resources
from tilerank.pipelines.engine.results import make_plan
from tilerank.pipelines.engine.stage import Target
from tilerank.units import GiB, MiB, format_size

MEMORY = "1GiB"


@cache
def flop_rate(dtype):
    (a, b), seconds = np.random.default_rng(0).random((2, 8192, 8192), dtype), []
    for _ in range(3):
        start = time.perf_counter()
        a @ b
        seconds.append(time.perf_counter() - start)
    return 2 * 8192**3 / np.median(seconds)


def disk_rates(folder):
    """Bytes a second to read from the disk, and to write durably."""
    block, path = np.random.default_rng(0).bytes(8 * MiB), folder / "probe"
    with open(path, "w+b", buffering=0) as file:
        start = time.perf_counter()
        file.writelines([block] * 256)
        os.fsync(file.fileno())
        written = time.perf_counter()
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        file.seek(0)
        while file.read(len(block)):
            pass
    rates = 2 * GiB / (time.perf_counter() - written), 2 * GiB / (written - start)
    path.unlink()
    return rates


def projected(plan, dtype, disk, cores):
    """Seconds, if each core moves its own bytes and then computes."""
    moving = plan["bytes_read"] / disk[0] + plan["bytes_written"] / disk[1]
    return (plan["flops"] / (flop_rate(dtype) / os.cpu_count()) + moving) / cores


def compare(result, seconds, bench):
    wanted = projected(result["plan"], "float32", disk_rates(bench.folder), os.cpu_count())
    wanted *= result["flops"] / result["plan"]["flops"]
    print(f"  projected {wanted:.0f} s, measured {seconds:.0f} s: {wanted / seconds - 1:+.0%}")
    judge("peak MiB", result["peak_memory"] / MiB, most=1024)


def command(a, b, bench):
    line = "matmul", a, b, "-o", bench.out, "--memory", MEMORY, "--json", "--quiet"
    return [sys.executable, "-m", "tilerank", *map(str, line)]


def finished(line):
    start = time.perf_counter()
    result = json.loads(subprocess.run(line, stdout=subprocess.PIPE, check=True).stdout)
    return result, time.perf_counter() - start


def killed(bench):
    a, b = (
        bench.stored("A", (100_000, 100_000), "f2", 0),
        bench.stored("B", (100_000, 1024), "f4", 1),
    )
    start, fraction = time.perf_counter(), 0
    with subprocess.Popen(command(a, b, bench), stdout=subprocess.DEVNULL) as job:
        time.sleep(10)
        while job.poll() is None and (fraction := tr.status(bench.out).fraction or 0) < 0.5:
            time.sleep(0.5)
        job.kill()
    assert not bench.out.exists()
    print(f"  killed at {fraction:.0%}, after {time.perf_counter() - start:.0f} s")
    result, seconds = finished(command(a, b, bench))
    print(f"  resumed: {result['tasks_resumed']} tiles kept and {result['tasks_run']} computed")
    print(f"  {result['flops'] / seconds / 1e9:.0f} GFLOP/s")
    compare(result, seconds, bench)
    start = time.perf_counter()
    print(" ", tr.verify(bench.out, a, b, memory=MEMORY, progress=False))
    print(f"  verified in {time.perf_counter() - start:.0f} s")


def square(bench):
    a, results = bench.stored("A", (32768, 32768), "f4", 0), []

    def ours():
        result, seconds = finished(command(a, a, bench))
        results.append((result, seconds))
        tr.verify(bench.out, a, a, progress=False)
        return seconds, result["peak_memory"]

    timings = bench.race(numpy=bench.contender("numpy", a, a), command=ours)
    ratio(timings, "numpy", "command", target=0.9)
    compare(*results[-1], bench)


def plan(bench):
    """Nothing of this runs."""
    (a, b), disk = (
        (stand_in(bench.folder / name, 100_000) for name in "AB"),
        disk_rates(bench.folder),
    )
    for name, each in {
        "a laptop": Resources(4 * GiB, 8, baseline=96 * MiB),
        "a cluster": Resources(64 * GiB, 16, 64, 128 * MiB, share=0.7, remote=True),
    }.items():
        found = make_plan((a @ b)._expression, Target(a.dtype), each, each)
        seconds = projected(found.to_dict(), "float64", disk, each.cores * each.workers)
        print(f"  {name}", *str(found).splitlines(), sep="\n    ")
        rate = format_size((found.bytes_read + found.bytes_written) / seconds)
        print(f"    PROJECTION: {seconds:,.0f} s, if storage delivers {rate}/s")
    print(f"  at {flop_rate('float64') / os.cpu_count() / 1e9:.0f} GFLOP/s a core")


if __name__ == "__main__":
    main({"killed": killed, "square": square, "plan": plan}, __doc__)
