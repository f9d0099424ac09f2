"""Lazy algebra beside stock Dask and NumPy, and the cost of a stage and of planning.

    python benchmarks/algebra.py [CASE ...] [--rounds 3] [--no-peers] [--folder DIR]

Inputs are read as plain Zarr writes them, in chunks that suit Dask, and as tilerank does.
"""

import time
from functools import partial

import numpy as np
import zarr
from product import main, ratio
from targets import judge

import tilerank as tr
from tilerank.pipelines.engine.job import JobContext
from tilerank.pipelines.engine.options import Options
from tilerank.pipelines.engine.resuming import commit
from tilerank.pipelines.matrix import Matrix
from tilerank.storage.commit.destination import Destination
from tilerank.storage.commit.workspace import Record

MEMORY = 256


def written(path, shape, dtype, chunks, draw):
    array, rng = (
        zarr.create_array(path, shape=shape, dtype=dtype, chunks=chunks),
        np.random.default_rng(0),
    )
    band = draw(rng, (chunks[0], shape[1]))
    for top in range(0, shape[0], chunks[0]):
        array[top : top + chunks[0]] = np.roll(band, top // chunks[0], axis=1)
    return path


def calls(rng, shape):
    found = rng.binomial(2, rng.uniform(0.05, 0.5, shape[1]), shape).astype("int8")
    return np.where(rng.random(shape, "float32") < 0.02, np.int8(-1), found)


def normal(rng, shape):
    return rng.standard_normal(shape, "float32") + 100


def against_dask(bench, name, path, out, load):
    answers = {}

    def answered(library):
        found = bench.contender(name, library, path, out, f"{MEMORY}MiB")()
        answers[library] = load(out)
        return found

    libraries = ["tilerank", "dask"] if bench.peers else ["tilerank"]
    timings = bench.race(**{library: partial(answered, library) for library in libraries})
    judge("peak MiB", timings["tilerank"].peak / 2**20, most=MEMORY)
    if bench.peers:
        np.testing.assert_allclose(answers["tilerank"], answers["dask"], rtol=1e-3, atol=1e-4)
        ratio(timings, "dask", "tilerank", target=2)


def layouts(path):
    print("  written by Zarr, with zstd")
    yield path
    print("  written by tilerank")
    tr.convert(path, native := path.with_suffix(".zarr"), progress=False)
    yield native


def genotypes(bench):
    for path in layouts(written(bench.folder / "G", (2500, 100_000), "int8", (500, 5000), calls)):
        against_dask(bench, "genotypes", path, bench.out, lambda out: zarr.open_array(out)[...])


def moments(bench):
    for path in layouts(written(bench.folder / "A", (40_000, 8000), "f4", (2000, 2000), normal)):
        against_dask(bench, "moments", path, bench.out.with_suffix(".npy"), np.load)
        a = tr.open(path)
        judge("passes", (a.mean(0) + a.std(0)).plan().bytes_read / a.nbytes, most=1.01)


def steps(bench):
    out, answers = bench.out.with_suffix(".npy"), {}

    def answered(library, dtype):
        found = bench.contender("ten_steps", library, 20_000, dtype, out)()
        answers[library] = np.load(out)
        return found

    for dtype in ("float64", "float32"):
        print(f"  20,000 × 4,000 {dtype}")
        timings = bench.race(
            **{name: partial(answered, name, dtype) for name in ("tilerank", "numpy")}
        )
        np.testing.assert_allclose(answers["tilerank"], answers["numpy"], rtol=1e-5)
        ratio(timings, "numpy", "tilerank", target=1.5)


def tenfold(bench):
    """The genotypes' work is linear in their columns, so there it is those that grow."""
    out, memory = bench.out.with_suffix(".npy"), f"{MEMORY}MiB"
    jobs = {
        "moments": lambda k: bench.contender(
            "moments",
            "tilerank",
            written(bench.folder / f"A{k}", (40_000 * k, 8000), "float32", (2000, 2000), normal),
            *(out, memory),
        ),
        "genotypes": lambda k: bench.contender(
            "genotypes",
            "tilerank",
            written(bench.folder / f"G{k}", (2500, 100_000 * k), "int8", (500, 5000), calls),
            *(bench.out, memory),
        ),
        "steps": lambda k: bench.contender("ten_steps", "tilerank", 20_000 * k, "float32", out),
    }
    for name, job in jobs.items():
        once, ten = bench.race(once=job(1), tenfold=job(10)).values()
        judge(f"{name}, times as long", ten.seconds / once.seconds, most=11)
        judge(f"{name}, peak MiB", ten.peak / 2**20, most=MEMORY)


def stages(bench):
    """An iteration as one job: each step is planned, run and stored, and the last one deleted."""
    for kind in ("temporary", "resumable"):
        start = tr.open(np.zeros((100, 100)))._expression
        job, times = JobContext(Options.parse(scratch=bench.folder, progress=False), start), []

        def iterate(job=job, x=start, times=times):
            job.plan(lambda planner: True)
            for _ in range(2050):
                times.append(time.perf_counter())
                x, before = job.planner.evaluate((Matrix(x, 2) + 1)._expression), x
                job.run(x)
                job.release(before)
            return job.export(lambda file: None)

        if kind == "temporary":
            job.plan(lambda planner: True)
            with job.temporary():
                iterate()
        else:
            place, asked = Destination.at(bench.folder / "x.npy", None), Record("x", [0], "uint8")
            commit(job, place, False, asked, lambda iterate=iterate: iterate)
        fifth, last = (1e3 * np.median(np.diff(times)[k:][:40]) for k in (4, 1999))
        judge(f"{kind}, ms from the 5th stage", fifth)
        judge(f"{kind}, ms from the 2,000th stage", last, most=5)


def planning(bench):
    x = tr.random((40_000, 8000), "float32", 0)
    for k in range(500):
        x = x * 0.999 + k
    start = time.perf_counter()
    x.sum(axis=0).plan()
    judge("seconds to plan 1,000 steps", time.perf_counter() - start, most=1)


CASES = {case.__name__: case for case in (genotypes, moments, steps, tenfold, stages, planning)}

if __name__ == "__main__":
    main(CASES, __doc__)
