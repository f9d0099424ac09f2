"""Worker processes beside in-core NumPy, workers killed at random, and large clusters on paper.

    python benchmarks/cluster.py [CASE ...] [--rounds 3] [--folder DIR]

docs/performance.md has the method and the current figures.
"""

import heapq
import os
import signal
import threading
from contextlib import suppress
from math import ceil, sqrt

import numpy as np
import zarr
from product import MEMORY, main, ratio
from targets import judge

import tilerank as tr
from tilerank.cluster.budget import Resources
from tilerank.pipelines.engine.results import make_plan
from tilerank.pipelines.engine.stage import Target
from tilerank.storage.core.grid import preferred_chunks
from tilerank.storage.core.view import View
from tilerank.storage.fs.folder import LocalFolder
from tilerank.storage.stores.manifest import Layout, Manifest
from tilerank.storage.stores.native import NativeSource
from tilerank.units import GiB, MiB, format_size

CORE_FLOPS = 37e9
"""In double precision: half of what the `float64` case of product.py reaches on two cores."""


def workers(bench):
    a, b = (bench.stored(name, (12288, 12288), "f4", seed) for seed, name in enumerate("AB"))
    timings = bench.race(
        numpy=bench.contender("numpy", a, b),
        numpy_on_one=bench.contender("numpy", a, b, 1),
        one=bench.contender("workers", a, b, bench.out, MEMORY, 1),
        command=bench.command(a, b, "--workers", 2),
        two=bench.contender("workers", a, b, bench.out, MEMORY, 2),
    )
    bench.check(a, b)
    ratio(timings, "numpy", "two", "command", target=0.85)
    ratio(timings, "one", "two", target=1.8)
    ratio(timings, "numpy_on_one", "numpy")  # What a second core gains on this machine.


def kills(bench):
    a, b = (bench.stored(name, (5000, 5000), "f8", seed) for seed, name in enumerate("AB"))
    exact = zarr.open_array(a)[:] @ zarr.open_array(b)[:]
    correct = killed = 0
    with tr.local_cluster(2, "320MiB", threads=1, quiet=True) as client:
        for seed in range(20):
            client.wait_for_workers(2)
            over, victims = threading.Event(), []
            killer = threading.Thread(target=_kill, args=(client, seed, over, victims))
            killer.start()
            try:
                tr.matmul(a, b).save(bench.out, overwrite=True, progress=False)
            finally:
                over.set()
                killer.join()
            found = zarr.open_array(bench.out)[:]
            correct += (
                np.allclose(found, exact, rtol=1e-13, atol=0)
                and tr.verify(bench.out, progress=False).ok
            )
            killed += len(victims)
    judge(f"correct results of 20, with {killed} workers killed", correct, 20)


def _kill(client, seed, over, victims):
    rng = np.random.default_rng(seed)
    while len(victims) < 5 and not over.wait(rng.uniform(0.05, 3)):
        nannies = list(client.cluster.workers.values())
        with suppress(ProcessLookupError, TypeError):  # It has not yet been restarted.
            os.kill(pid := nannies[rng.integers(len(nannies))].pid, signal.SIGKILL)
            victims.append(pid)


def stand_in(path, n):
    """A stored matrix as the planner sees it, without the data."""
    layout = Layout((n, n), np.dtype("f8"), preferred_chunks((n, n), 8))
    source = NativeSource(LocalFolder(path), Manifest(layout, np.zeros(layout.grid, np.uint64)))
    return tr.Matrix(View.of(source), 2)


def projection(bench):
    """From the planner's counts alone. Nothing runs."""
    n = 100_000
    a, b = (stand_in(bench.folder / name, n) for name in "AB")
    for count, cores, memory in ((64, 1, 4), (1024, 1, 4), (64, 16, 64), (1024, 16, 64)):
        each = Resources(memory * GiB, cores, count, 128 * MiB, share=0.7, remote=True)
        plan = make_plan((a @ b)._expression, Target(a.dtype), each, each)
        (stage,) = plan._stages
        slots = [0.0] * (count * stage.schedule.tasks)
        for tile in stage.tiling:  # Each goes to the first that is free.
            heapq.heapreplace(slots, slots[0] + tile.work)
        occupied = (
            sum(slots)
            / len(slots)
            / max(slots)
            * stage.schedule.tasks
            * stage.schedule.threads
            / cores
        )
        seconds = plan.flops / (count * cores * CORE_FLOPS) / occupied
        moved = plan.bytes_read + plan.bytes_written
        # With M words of memory, at least 2n³/√M − 2M are read (Smith, Lowery, Langou and
        # van de Geijn); with P workers, at least 3n²∛P move however large M is (Al Daas et al.).
        bound = 8 * max(
            2 * n**3 / sqrt(each.budget / 8) - 2 * count * each.budget / 8,
            3 * n**2 * count ** (1 / 3),
        )
        print(
            f"  projection for {count} {cores}-core workers of {memory} GiB: {plan.tasks:,} "
            f"tiles, {ceil(seconds):,} s\n"
            f"    moves {format_size(moved)}, {moved / bound:.2f} times the lower bound of "
            f"{format_size(bound)}; needs {format_size(moved / seconds)}/s from storage"
        )
        judge(f"share of {count} × {cores} cores occupied, projected", occupied, 0.9)


if __name__ == "__main__":
    main({"workers": workers, "kills": kills, "projection": projection}, __doc__)
