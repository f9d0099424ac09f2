"""Sparse matrices beside SciPy in core, matrices in many files, and PLINK beside bed-reader.

python benchmarks/inputs.py [CASE ...] [--rounds 3] [--folder DIR]
"""

from functools import partial

import h5py
import numpy as np
import scipy.sparse
from product import main, ratio
from targets import judge

import tilerank as tr

MEMORY = 256


def counts(rows=200_000, cols=5000, density=0.03):
    """Copies of one band, since SciPy draws positions slowly."""
    rng = np.random.default_rng(0)
    kept = rng.random((10_000, cols), "float32") < density
    band = scipy.sparse.csr_array(kept * rng.random(kept.shape, "float32"))
    return scipy.sparse.vstack([band] * (rows // 10_000), "csr")


def as_anndata(path, matrix):
    with h5py.File(path, "w") as file:
        group = file.create_group("X")
        group.attrs.update({"encoding-type": "csr_matrix", "shape": matrix.shape})
        for name in ("data", "indices", "indptr"):
            group.create_dataset(name, data=getattr(matrix, name), maxshape=(None,))
    return path


def sparse(bench):
    matrix, folder, out = counts(), bench.folder, bench.out.with_suffix(".npy")
    scipy.sparse.save_npz(plain := folder / "plain.npz", matrix, compressed=False)
    scipy.sparse.save_npz(folder / "deflated.npz", matrix)
    tr.open(matrix).save(folder / "own.zarr", sparse=True, progress=False)
    paths = (
        folder / "own.zarr",
        as_anndata(folder / "a.h5ad", matrix),
        plain,
        folder / "deflated.npz",
    )
    for side in ("plain", "transposed"):
        print(f"  {side}")
        answers = {}

        def answered(library, path, side=side, answers=answers):
            found = bench.contender("times_columns", library, path, side, out)()
            answers[library, path] = np.load(out)
            return found

        ours = {path.name: partial(answered, "tilerank", path) for path in paths}
        timings = bench.race(scipy=partial(answered, "scipy", plain), **ours)
        for path in paths:
            np.testing.assert_allclose(
                answers["tilerank", path], answers["scipy", plain], rtol=1e-3
            )
            ratio(timings, "scipy", path.name, target=1.3)
        judge("peak MiB", max(timings[name].peak for name in ours) / 2**20, most=MEMORY)


def tenfold(bench):
    out, jobs = bench.out.with_suffix(".npy"), {}
    for name, density in {"once": 0.03, "tenfold": 0.3}.items():
        tr.open(counts(density=density)).save(bench.folder / name, sparse=True, progress=False)
        jobs[name] = partial(bench.contender, "times_columns", "tilerank", bench.folder / name)
    for side in ("plain", "transposed"):
        once, ten = bench.race(**{name: job(side, out) for name, job in jobs.items()}).values()
        judge(f"{side}, times as long", ten.seconds / once.seconds, most=11)
        judge(f"{side}, peak MiB", ten.peak / 2**20, most=MEMORY)


def shards(bench):
    """The product is timed without the opening, which `many` measures."""
    values, out = tr.random((200_000, 4000)).compute(progress=False), bench.out.with_suffix(".npy")
    np.save(bench.folder / "whole.npy", values)
    for number, part in enumerate(np.split(values, 1000)):
        np.save(bench.folder / f"part-{number}.npy", part)
    for side in ("plain", "transposed"):
        job = partial(bench.contender, "times_columns", "tilerank")
        paths = {"one": bench.folder / "whole*.npy", "shards": bench.folder / "part-*.npy"}
        timings = bench.race(**{name: job(path, side, out) for name, path in paths.items()})
        judge(
            f"{side}, rate over one file's", timings["one"].seconds / timings["shards"].seconds, 0.9
        )


def many(bench):
    (folder := bench.folder / "parts").mkdir()
    for number in range(10_000):
        np.save(folder / f"part-{number}.npy", np.zeros((10, 100)))
    seconds = bench.race(open=bench.contender("opening", folder, 256))["open"].seconds
    judge("seconds to open 10,000 shards under ulimit -n 256", seconds, most=10)


def bed(bench):
    from bed_reader import to_bed

    calls = np.random.default_rng(0).choice(np.int8([0, 1, 2, -127]), (100_000, 2504)).T
    to_bed(path := bench.folder / "g.bed", calls)
    names = "bed-reader", "tilerank"
    ratio(bench.race(**{n: bench.contender("bed", n, path) for n in names}), *names, target=1)


CASES = {case.__name__: case for case in (sparse, tenfold, shards, many, bed)}

if __name__ == "__main__":
    main(CASES, __doc__)
