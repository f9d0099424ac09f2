"""One measurement in a fresh process: `python contenders.py NAME ARGUMENTS...` prints JSON.

Each contender imports its libraries, prepares what it is not charged for, and returns the call
to time.
"""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import methodcaller
from pathlib import Path


def numpy(a, b, threads="0", form="plain"):
    import numpy as np
    import zarr
    from threadpoolctl import threadpool_limits

    if int(threads):
        threadpool_limits(int(threads))
    left, right = (zarr.open_array(path, mode="r")[...] for path in (a, b))
    left = left.T if form == "across" else left
    np.matmul(left[:512], right[:, :512])  # Starts the BLAS threads.
    return lambda: left @ right


def tilerank(a, b, c, memory, form="plain"):
    """The command's own code path, without the interpreter's start."""
    import tilerank as tr
    import tilerank.storage.stores.foreign.opening
    from tilerank.cluster.budget import whole_process

    open_matrix = tr.open

    def run():
        left, right = open_matrix(a), open_matrix(b)
        left = left.T if form == "across" else left
        with whole_process():
            (left @ (right.T if form == "transposed" else right)).save(
                c, memory=memory, progress=False
            )

    return run


def workers(a, b, c, memory, count):
    """One-thread worker processes, without their start. The peak is the largest worker's."""
    import tilerank as tr
    from tilerank.cluster.peak import peak_resident_memory

    client = tr.local_cluster(int(count), memory, threads=1, device="cpu", quiet=True)
    before = client.run(os.getpid)

    def peak():
        with client:
            assert client.run(os.getpid) == before, "a worker was restarted"
            return max(client.run(peak_resident_memory).values())

    def run():
        tr.matmul(a, b).save(c, progress=False)

    run.peak = peak
    return run


def dask(a, b, c):
    import dask.array as da
    import zarr  # noqa: F401

    def run():
        da.matmul(da.from_zarr(a), da.from_zarr(b)).to_zarr(c)
        sync(c)

    return run


def cubed(a, b, c):
    import cubed
    import cubed.array_api as xp

    spec = cubed.Spec(work_dir=f"{c}.work", allowed_mem="4GB", executor_name="threads")

    def run():
        cubed.to_zarr(xp.matmul(cubed.from_zarr(a, spec=spec), cubed.from_zarr(b, spec=spec)), c)
        sync(c)

    return run


def read(a, threads):
    """Every file into one reused buffer for each thread, and nothing more."""
    paths, threads = list(files(a)), int(threads)

    def share(index):
        buffer = bytearray(8 << 20)
        for path in paths[index::threads]:
            with open(path, "rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass

    def run():
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(share, range(threads)))

    return run


def loadtxt(path):
    import numpy as np

    return lambda: np.loadtxt(path)


def loadtxt_loop(a, b, c):
    """Each block of the product reads its rows of one file and its columns of the other."""
    import numpy as np

    def run():
        product = np.empty((1000, 1000), "float16")
        for i in range(0, 1000, 100):
            for j in range(0, 1000, 100):
                left = np.loadtxt(a, "float16", skiprows=i, max_rows=100)
                right = np.loadtxt(b, "float16", usecols=range(j, j + 100))
                product[i : i + 100, j : j + 100] = left @ right
        np.savetxt(c, product)

    return run


def cp(source, copy):
    return lambda: [subprocess.run(line, check=True) for line in (["cp", source, copy], ["sync"])]


def faiss(x, y, k, found):
    """The exact flat index, on rows that are in memory. Building the index counts."""
    import faiss
    import numpy as np

    queries, rows = np.load(x), np.load(y)

    def run():
        index = faiss.IndexFlatIP(rows.shape[1])
        index.add(rows)
        np.save(found, index.search(queries, int(k) + (x == y))[1][:, x == y :])

    return run


def scikit_learn(x, y, k, found):
    """On unit rows, its fastest metric gives the neighbours by cosine."""
    import numpy as np
    from sklearn.neighbors import NearestNeighbors

    queries, rows = None if x == y else np.load(x), np.load(y)
    search = NearestNeighbors(n_neighbors=int(k), algorithm="brute", n_jobs=-1)
    return lambda: np.save(found, search.fit(rows).kneighbors(queries, return_distance=False))


def huge(what):
    import tilerank as tr

    a, b = (tr.random((100_000, 100_000), "float64", seed) for seed in (0, 1))
    if what == "plan":
        return lambda: (a @ b).plan(memory="1GiB")
    return lambda: (a @ b)[:512, :512].compute(memory="1GiB", progress=False)


def files(root):
    return (path for path in Path(root).rglob("*") if path.is_file())


def genotypes(library, g, k, memory):
    """Standardise calls with missing values, keep nine samples of ten, and form Z Zᵀ / m."""
    import numpy as np

    def kinship(xp, calls, mean, deviation):
        x = xp.where(calls == -1, np.nan, calls.astype("float32"))
        z = (x - mean(x)) / deviation(x)
        z = xp.where(np.isnan(z), 0, z)[np.arange(len(z)) % 10 > 0]
        return z @ z.T / z.shape[1]

    if library == "dask":
        import dask.array as da
        import zarr  # noqa: F401

        def run():
            mean, deviation = partial(da.nanmean, axis=0), partial(da.nanstd, axis=0)
            found = kinship(da, da.from_zarr(g), mean, deviation)
            found.rechunk(found.chunksize).to_zarr(k)
            sync(k)

        return run
    tr, whole_process = imported()
    mean, deviation = (methodcaller(name, axis=0, skipna=True) for name in ("mean", "std"))

    def run():
        with whole_process():
            kinship(tr, tr.open(g), mean, deviation).save(k, memory=memory, progress=False)

    return run


def moments(library, a, out, memory):
    import numpy as np

    if library == "dask":
        import dask.array as da
        import zarr  # noqa: F401

        return lambda: np.save(out, da.compute((x := da.from_zarr(a)).mean(0), x.std(0)))
    tr, whole_process = imported()

    def run():
        with whole_process():
            x = tr.open(a)
            np.save(out, tr.compute(x.mean(0), x.std(0), memory=memory, progress=False))

    return run


def ten_steps(library, rows, dtype, out):
    """The peak is what the call adds to the array."""
    import numpy as np

    from tilerank.cluster.peak import peak_resident_memory

    tr, values = imported()[0], np.random.default_rng(0).random((int(rows), 4000), dtype)
    before = peak_resident_memory()

    def run():
        x = values if library == "numpy" else tr.open(values)
        total = (np.sqrt(abs((x - 0.5) * 3 + x * x) + 1) / (x + 2) - 0.25).sum()
        np.save(out, total if library == "numpy" else total.compute(progress=False))

    run.peak = lambda: peak_resident_memory() - before
    return run


def times_columns(library, path, side, out):
    """A stored matrix, or its transpose, times 60 columns. Only the peer holds it in memory."""
    import numpy as np
    import scipy.sparse

    tr, whole_process = imported()
    import tilerank.storage.formats.files.hdf5  # noqa: F401

    matrix = scipy.sparse.load_npz(path) if library == "scipy" else tr.open(path)
    x = np.random.default_rng(0).random((matrix.shape[side == "plain"], 60), "float32")
    if library == "scipy":
        return lambda: np.save(out, (matrix if side == "plain" else matrix.T) @ x)

    def run():
        opened = tr.open(path) if "*" not in path else matrix
        with whole_process():
            product = (opened if side == "plain" else opened.T) @ x
            np.save(out, product.compute(memory="256MiB", progress=False))

    return run


def opening(path, files):
    import resource

    resource.setrlimit(resource.RLIMIT_NOFILE, (int(files), int(files)))
    return partial(imported()[0].open, path)


def bed(library, path):
    if library == "tilerank":
        tr, _ = imported()
        return lambda: tr.open(path).compute(memory="256MiB", progress=False)
    from bed_reader import open_bed

    return lambda: open_bed(path).read()


def components(library, path, k, out):
    """Leaves the singular values of the centred matrix. Only scikit-learn holds it in memory."""
    import numpy as np
    import scipy.sparse

    if library == "tilerank":
        tr, whole_process = imported()
        pca = tr.linalg.pca

        def run():
            with whole_process():
                found = pca(path, int(k), memory="256MiB", progress=False)
            np.save(out, np.sqrt(found.explained_variance * (len(found.scores) - 1.0), dtype=float))

        return run
    if library == "dask":
        import dask.array as da

        def compressed():
            a = da.from_zarr(path, chunks=(2000, 8000))
            centred = a - a.mean(axis=0).compute()
            u, s, _ = da.linalg.svd_compressed(centred, int(k), "QR", 4, seed=0, compute=True)
            np.save(out, da.compute(u, s)[1])

        return compressed
    import zarr
    from sklearn.decomposition import PCA

    matrix = scipy.sparse.load_npz(path) if library == "arpack" else zarr.open_array(path)[...]
    model = PCA(int(k), svd_solver=library, random_state=0)
    return lambda: (model.fit_transform(matrix), np.save(out, model.singular_values_))


def least_squares(library, a, b, out):
    import numpy as np

    if library == "numpy":
        import zarr

        operands = [zarr.open_array(path)[...] for path in (a, b)]
        return lambda: np.save(out, np.linalg.lstsq(*operands)[0])
    tr, whole_process = imported()
    solve = whole_process()(tr.linalg.lstsq)
    return lambda: np.save(out, solve(a, b, memory="512MiB", progress=False))


def cholesky(library, k, out):
    """`potrf` is SciPy without its check for NaN, and without any copy."""
    if library != "tilerank":
        import scipy.linalg
        import zarr

        values = zarr.open_array(k)[...]
        if library == "scipy":
            return partial(scipy.linalg.cholesky, values, lower=True)
        return partial(scipy.linalg.cho_factor, values.T, True, True, False)
    tr, whole_process = imported()
    return partial(whole_process()(tr.linalg.cholesky), k, out, memory="512MiB", progress=False)


def likelihood(library, points, y, out, answer):
    """From the points to the log-determinant and the solution. george is given them in order."""
    import numpy as np
    import scipy.linalg
    from scipy.spatial import KDTree, distance

    points, y = np.load(points), np.load(y)
    if library == "scipy":

        def run():
            k = distance.cdist(points / 0.1, points / 0.1)
            np.exp(np.negative(k, out=k), out=k).flat[:: len(k) + 1] += 0.01
            factor = scipy.linalg.cho_factor(k.T, overwrite_a=True, check_finite=False)
            x = scipy.linalg.cho_solve(factor, y, check_finite=False)
            return 2 * np.log(k.diagonal()).sum(), x

    elif library == "george":
        import george

        order, kernel = KDTree(points).indices, george.kernels.ExpKernel(0.1**2, ndim=2)

        def run():
            process = george.GP(kernel, solver=george.HODLRSolver, tol=1e-6, seed=0)
            process.compute(points[order], 0.01**0.5)
            x = process.apply_inverse(y[order])[np.argsort(order)]
            return process.solver.log_determinant, x

    else:
        tr, rtol = imported()[0], np.inf if library == "unrefined" else None
        cholesky = tr.linalg.cholesky

        def run():
            k = tr.kernel_matrix(points, length_scale=0.1, nugget=0.01)
            factor = cholesky(k, out, tol=1e-6, progress=False)
            return factor.logdet, factor.solve(y, rtol=rtol, progress=False)

    return lambda: np.save(answer, np.hstack(run()))


def imported():
    """tilerank loads its parts on first use, and no contender is charged for its imports."""
    import tilerank as tr
    import tilerank.pipelines.functions
    import tilerank.pipelines.opening
    import tilerank.storage.stores.foreign.opening
    from tilerank.cluster.budget import whole_process

    return tr, whole_process


def sync(root):
    for path in files(root):
        with open(path, "rb") as file:
            os.fsync(file.fileno())


if __name__ == "__main__":
    call = globals()[sys.argv[1]](*sys.argv[2:])
    start = time.perf_counter()
    call()
    seconds = time.perf_counter() - start
    from tilerank.cluster.peak import peak_resident_memory

    peak = getattr(call, "peak", peak_resident_memory)()
    print(json.dumps({"seconds": seconds, "peak_memory": peak}))
