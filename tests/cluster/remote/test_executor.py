"""The same jobs on real worker processes."""

import os
import time
from contextlib import closing, contextmanager
from importlib.metadata import PackageNotFoundError
from types import SimpleNamespace
from unittest import mock

import dask.array as da
import numpy as np
import pytest
import scipy.sparse
import zarr
from distributed import Client, Event, LocalCluster, get_task_stream

import tilerank as tr
from servers import wait_until
from support import (
    assert_product,
    covariance,
    names,
    rebuild,
    relative_error,
    sample,
    small_tiles,
    stages,
)
from tilerank.cluster.executor import Batch
from tilerank.cluster.peak import peak_resident_memory
from tilerank.cluster.remote import worker
from tilerank.cluster.remote.executor import ClientExecutor
from tilerank.cluster.remote.worker import MEMORY
from tilerank.errors import (
    ClusterError,
    DamagedError,
    DoesNotFitError,
    MemoryLimitError,
    NotFiniteError,
)
from tilerank.storage.fs.posix import files_under
from tilerank.units import MiB

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    options = {"n_workers": 2, "threads_per_worker": 1, "memory_limit": "384MiB"}
    folder = str(tmp_path_factory.mktemp("workers"))
    with (
        mock.patch.dict(os.environ),  # The nanny leaves its thread settings behind.
        LocalCluster(**options, **LOOPBACK, local_directory=folder) as cluster,
        Client(cluster) as client,
    ):
        client.run(lambda: setattr(worker, "_LOOKS", (0.01,)))  # No file system here is late.
        yield client


def test_tiles_run_on_the_workers_within_their_limit(client, here):
    a, b = (tr.random((6000, 6000), seed=seed).save(f"{seed}.zarr") for seed in (1, 2))
    workers = client.run(os.getpid)
    with get_task_stream() as stream:
        report = (a @ b).save("c.zarr").report
    ours = [task for task in stream.data if "multiply-tilerank" in str(task["key"])]
    assert len(ours) == report.plan.tasks
    assert {task["worker"] for task in ours} == set(workers)
    assert client.run(os.getpid) == workers
    assert max(client.run(peak_resident_memory).values()) <= report.plan.peak_memory <= 270 * MiB
    assert_product(zarr.open_array("c.zarr")[::500], a[::500].compute(), b.compute())


def test_every_kind_of_operand(client, here):
    a, b, x = sample((300, 200)), sample((200, 300), seed=1), sample(300)
    np.savetxt("b.txt", b)
    with small_tiles(64):
        assert_product((tr.open(a) @ "b.txt" @ x).compute(), a, b, x)
        lazy = tr.open(da.from_array(a, chunks=70).persist()) @ b
        assert_product(lazy.save("c.npy").compute(), a, b)
        assert_product((tr.open(a) @ a.T).to_dask().compute(), a, a.T)
        assert np.array_equal(tr.open(a).compute(), a)
    assert names() == ["b.txt", "c.npy"]


def test_a_large_array_reaches_workers_through_scratch_once(client):
    a = tr.open(sample((600, 600)))
    first, second = stages((a @ a.T).plan())
    assert "workers cannot read" in first["notes"][0]
    assert second["name"] == "multiply"


def test_a_long_inner_dimension_is_shared_among_workers(client):
    a, b = tr.random((8, 500_000), "f8", 1), tr.random((500_000, 8), "f8", 2)
    assert [stage["name"] for stage in stages((a @ b).plan())] == ["multiply", "sum"]
    assert_product((a @ b).compute(), a.compute(), b.compute())


def test_compression_and_products_with_factors(client, here):
    points, w = covariance(900)
    lazy = tr.kernel_matrix(points, length_scale=0.1)
    for source, options in ((lazy, {}), (w, {"points": points})):
        with get_task_stream() as stream:
            factors = tr.compress(source, "f.bllr", tol=1e-5, block=128, overwrite=True, **options)
        assert any("factor-tilerank" in str(task["key"]) for task in stream.data)
        assert relative_error(rebuild("f.bllr"), w) <= 1e-5
    assert relative_error((factors @ w).compute(), rebuild("f.bllr") @ w) < 1e-14
    w[5, 7] = np.nan
    with pytest.raises(NotFiniteError, match="row 5, column 7"):
        tr.compress(w, "g.bllr", tol=1e-5)
    assert names() == ["f.bllr"]


def test_errors_arrive_as_themselves(client, here):
    a = tr.open(np.full((50, 50), 100, "i1")).save("a.zarr")
    with pytest.raises(DoesNotFitError, match="wider dtype"):
        (a @ a).save("c.zarr")
    (here / "a.zarr/c/0/0").unlink()
    with pytest.raises(DamagedError, match="c/0/0"):
        (a @ a).compute()
    with pytest.raises(MemoryLimitError, match="workers"):
        (a @ a).plan(memory="64MiB")
    assert names() == ["a.zarr"]


@contextmanager
def on_one_worker(client, target, replacement):
    """Let one worker see the world differently."""

    def start(dask_worker):
        dask_worker.patch = mock.patch(target, replacement)
        dask_worker.patch.start()

    address = min(client.nthreads())
    client.run(start, workers=[address])
    yield address
    client.run(lambda dask_worker: dask_worker.patch.stop(), workers=[address])


@pytest.mark.parametrize("hidden", ["a.zarr", "c.zarr"])
def test_a_worker_that_cannot_see_a_path_is_named_before_any_task(client, here, hidden):
    zarr.create_array("a.zarr", data=sample((50, 50)))

    def exists(path):
        return hidden not in str(path) and os.access(path, os.F_OK)

    with (
        on_one_worker(client, "pathlib.Path.exists", exists) as address,
        pytest.raises(ClusterError, match=f"{address} cannot see .*{hidden}"),
    ):
        tr.matmul("a.zarr", "a.zarr").save("c.zarr")
    assert names() == ["a.zarr"]


def test_a_worker_that_sees_another_copy_of_an_input_is_refused(client, here):
    np.save("a.npy", sample((50, 50)))
    np.save("other.npy", sample((50, 50), seed=1))
    os.utime("other.npy", (1e9, 1e9))

    def elsewhere(path):
        return [(name, os.stat(here / "other.npy")) for name, _ in files_under(path)]

    with (
        on_one_worker(client, "tilerank.storage.fs.stamp.files_under", elsewhere) as address,
        pytest.raises(ClusterError, match=f"{address} sees other sizes or times in .*a.npy"),
    ):
        tr.matmul("a.npy", "a.npy").compute()


def test_a_job_neither_shrinks_the_offer_nor_counts_the_tiles_of_another(client, here, bucket):
    def hold():
        held = np.ones(100 * MiB, "u1")
        Event("holding").set()
        return Event("planned").wait(60) and len(held)

    def offers():
        return client.run(lambda dask_worker: dask_worker.state.total_resources[MEMORY])

    a = tr.random((6000, 6000))
    (a[:9] @ a[:, :9]).compute()
    before, idle = offers(), (a @ a).plan().peak_memory
    tr.random((9, 9)).save("c.zarr", scratch=f"{bucket}/scratch")
    assert offers() == before
    other = client.submit(hold, resources={MEMORY: 100 * MiB})
    Event("holding").wait(60)
    busy = (a @ a).plan().peak_memory
    Event("planned").set()
    assert other.result()
    assert busy == pytest.approx(idle, abs=32 * MiB)


def test_a_worker_with_another_version_or_none_is_refused(client):
    def absent(name):
        raise PackageNotFoundError(name)

    a, target = tr.random((50, 50)), "importlib.metadata.distribution"
    for replacement, message in (
        (lambda name: SimpleNamespace(version="0.0.1"), "has tilerank 0.0.1"),
        (absent, "Install tilerank on each"),
    ):
        with on_one_worker(client, target, replacement), pytest.raises(ClusterError, match=message):
            (a @ a).compute()


def run_batch(executor, function):
    results, ignore = {}, lambda *_: None
    observer = SimpleNamespace(advanced=ignore, waiting=ignore, finished=results.__setitem__)
    executor.run(Batch("tilerank-test", function, range(2), 1), observer)
    return results


def test_a_job_registers_one_plugin_until_it_is_closed_or_dropped(client):
    def traces():
        """Names of plugins on the workers and the scheduler, and of the scheduler's metadata."""
        scheduler, workers = client.cluster.scheduler, client.run(on_worker).values()
        return {*scheduler.worker_plugins, *scheduler.task_metadata}.union(*workers) - before

    def on_worker(dask_worker):
        return list(dask_worker.plugins)

    before, executor = set(), ClientExecutor(client)
    before = traces()
    with mock.patch.object(client, "register_plugin", wraps=client.register_plugin) as register:
        for n in range(3):
            assert run_batch(executor, lambda item, tick, n=n: item + n) == {0: n, 1: n + 1}
    assert register.call_count == len(traces()) == 1
    executor.close()
    assert not traces()
    assert run_batch(executor, lambda item, tick: -item) == {0: 0, 1: -1}
    del executor
    wait_until(lambda: not traces())


def test_a_failure_stops_the_other_tasks_and_the_executor_still_works(client):
    def task(item, tick):
        if item:
            Event("running").wait(60)
            raise ZeroDivisionError
        Event("running").set()
        try:
            for _ in range(6000):
                tick(0)
                time.sleep(0.01)
        finally:
            Event("stopped").set()

    with closing(ClientExecutor(client)) as executor:
        with pytest.raises(ZeroDivisionError):
            run_batch(executor, task)
        assert Event("stopped").wait(20)
        assert run_batch(executor, lambda item, tick: item) == {0: 0, 1: 1}


def test_workers_inside_this_process(tmp_path):
    a, held = sample((300, 200)), np.ones(300 * MiB, "u1")
    options = {"n_workers": 1, "threads_per_worker": 2, "processes": False, "protocol": "tcp"}
    with Client(**options, **LOOPBACK, local_directory=str(tmp_path)) as inside:
        assert_product(tr.matmul(a, a.T).compute(memory=len(held) // 2), a, a.T)
        nested = inside.map(lambda n: tr.matmul(a[:n], a.T).compute(), [1, 2])
        assert_product(nested[1].result(timeout=60), a[:2], a.T)


def test_algebra_runs_on_the_workers(client, here):
    np.save("g.npy", genotypes := sample((300, 2000), "int8"))
    g, weights, keep = tr.open("g.npy"), sample((300, 2000), "f4"), np.arange(300)[::-3] ** 2 % 300
    z = (tr.concatenate([g[:100], g[100:]]) * weights - g.mean(axis=0))[keep]
    wanted = (genotypes * weights - genotypes.mean(axis=0))[keep]
    with get_task_stream() as stream:
        stored = (z @ z.T / 7).save("k.zarr")
    assert any("reduce" in str(task["key"]) for task in stream.data)
    np.testing.assert_allclose(stored.compute(), wanted @ wanted.T / 7, atol=1e-9)
    np.testing.assert_allclose(np.std(z, axis=1), wanted.std(axis=1))
    assert "divide produced" in (1 / g).save("inverse.zarr").report.notes[0]


@pytest.mark.parametrize("layout", ["csr", "csc", "coo"])
def test_sparse_operands_and_shards(client, here, layout):
    s = scipy.sparse.random_array((3000, 2000), density=0.05, format=layout, rng=0)
    scipy.sparse.save_npz("s.npz", s)
    x, dense = sample((2000, 8)), s.toarray()
    np.save("x-1.npy", x[:700])
    np.save("x-2.npy", x[700:])
    for a in map(tr.open, (s, "s.npz")):
        centred = (a - a.mean(axis=0)) @ "x-*.npy"
        assert np.allclose(centred.compute(), (dense - dense.mean(axis=0)) @ x)
        stored = np.log1p(a).T.save("out", sparse=True, overwrite=True)
        assert np.array_equal(stored.to_scipy().toarray(), np.log1p(dense).T)


def test_decompositions(client, here, caplog):
    a, b = sample((6000, 300)) * 0.9 ** np.arange(300), sample(6000, seed=1)
    exact = np.linalg.svd(a - a.mean(axis=0), compute_uv=False)[:3] ** 2 / 5999
    for given, dest in (a, None), (scipy.sparse.csr_array(a), "pca.zarr"):
        assert np.allclose(tr.linalg.pca(given, 3, dest=dest).explained_variance, exact)
    repeated = a[:, [0, 1, 2, 1]]
    assert np.allclose(tr.linalg.lstsq(repeated, b), np.linalg.lstsq(repeated, b)[0])
    assert "rank 3" in caplog.text
    k = covariance(1300)[1]
    assert np.allclose(tr.linalg.eigh(k, 2).w, np.linalg.eigvalsh(k)[:-3:-1])
    assert np.allclose(
        tr.linalg.cholesky(k, "k.chol").solve(b[:1300]), np.linalg.solve(k, b[:1300])
    )
    points, y = covariance(1300)[0], k[:, :40]
    for given in (k, tr.kernel_matrix(points, length_scale=0.1)):
        factor = tr.linalg.cholesky(given, "k.chol", tol=1e-6, points=points, overwrite=True)
        assert np.allclose(k @ factor.solve(y, dest="x.zarr", overwrite=True), y, atol=1e-6)
