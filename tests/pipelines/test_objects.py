"""Operands that are Python's objects, pipes, and jobs that share a process."""

import copy
import gc
import os
import pickle
import threading
from pathlib import Path
from unittest import mock

import dask.array as da
import numpy as np
import pytest

import tilerank as tr
from support import in_fresh_process, names
from tilerank.cluster.local import LocalExecutor
from tilerank.errors import ArgumentError, DoesNotFitError, DTypeError, FormatError

MASKED = np.ma.masked_equal([[1.0, -999], [3, 4]], -999)


@pytest.mark.parametrize(
    "call",
    [
        lambda m: tr.open(list(m)).compute(),
        lambda m: tr.open([list(row) for row in m]).compute(),
        lambda m: tr.open(m.view(type("Own", (type(m),), {}))).compute(),
        lambda m: tr.kernel_matrix(m).compute(),
        lambda m: tr.kernel_matrix(list(m)).compute(),
        lambda m: tr.kernel_matrix(np.eye(2), lambda r: m).compute(),
        lambda m: tr.similarity_map(list(m), list(m)).compute(),
        lambda m: tr.compress(np.eye(2), "p.bllr", tol=0.1, points=m, overwrite=True).compute(),
    ],
)
def test_no_mask_is_dropped(here, call):
    with pytest.raises(DTypeError, match=r"mask.*filled"):
        call(MASKED)
    assert call(np.ma.array(list(MASKED)).filled(0)).shape == (2, 2)


def test_a_mask_that_hides_nothing_is_harmless():
    whole = np.ma.array(np.eye(2), mask=False)
    assert np.array_equal(tr.open(list(whole)).compute(), np.eye(2))
    assert np.array_equal(tr.kernel_matrix(whole).compute(), tr.kernel_matrix(np.eye(2)).compute())


def test_repeated_entries_never_overflow(here):
    Path("m").write_text(
        "%%MatrixMarket matrix coordinate real general\n1 1 2\n" + "1 1 1e308\n" * 2
    )
    with pytest.raises(DoesNotFitError, match="repeated"):
        tr.open("m").compute()


@pytest.mark.parametrize("again", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_dask_operand_can_be_pickled(here, again):
    lazy = tr.open(da.ones((2, 2))) @ da.ones((2, 2))
    assert again(lazy).compute().tolist() == [[2, 2], [2, 2]]
    stored = tr.convert(da.ones((2, 2)).map_blocks(lambda block: block), "m.zarr")
    assert again(stored).report.tasks_run == stored.report.tasks_run


def test_a_chunk_too_large_for_blosc_is_refused(here):
    with pytest.raises(ArgumentError, match=r"Blosc.*chunks="):
        tr.convert(tr.random((2**15, 2**14)), "m.zarr", chunks=(2**15, 2**14), codec="blosc")


def test_the_longest_name(here):
    with pytest.raises(ArgumentError, match="Shorten the name by 62 bytes"):
        tr.convert(np.eye(2), "x" * 300)
    assert tr.convert(np.eye(2), "x" * 238).shape == (2, 2)


def piped(content):
    os.mkfifo("pipe")
    threading.Thread(target=Path("pipe").write_bytes, args=[content]).start()
    return "pipe"


def test_a_pipe_is_kept_in_scratch_as_long_as_it_is_needed(here):
    matrix = tr.open(piped(b"x,y\n1,2\n3,4\n"), scratch="fast")
    assert (matrix @ matrix).compute().tolist() == [[7, 10], [15, 22]]
    assert (matrix.column_labels, len(names("fast"))) == (["x", "y"], 1)
    del matrix
    gc.collect()
    assert names("fast") == []


def test_an_empty_pipe(here):
    with pytest.raises(FormatError, match="Nothing came through"):
        tr.info(piped(b""))


def test_a_job_that_waits_while_it_plans_holds_up_no_other():
    waiting, go, resources = threading.Event(), threading.Event(), LocalExecutor.resources

    def slowly(*arguments):
        if threading.current_thread().name == "slow":
            waiting.set()
            go.wait(60)
        return resources(*arguments)

    with mock.patch.object(LocalExecutor, "resources", slowly):
        (slow := threading.Thread(target=tr.open(np.eye(2)).compute, name="slow")).start()
        waiting.wait(60)
        assert tr.matmul(np.eye(2), np.ones(2)).compute().tolist() == [1, 1]
        assert slow.is_alive()
        go.set()
        slow.join()


def test_a_child_that_is_forked_while_a_thread_plans_can_work():
    script = """
        import os, signal, threading, numpy as np, tilerank as tr
        from tilerank.cluster.local import LocalExecutor
        resources, waiting = LocalExecutor.resources, threading.Event()
        LocalExecutor.resources = lambda *_: (waiting.set(), threading.Event().wait())
        threading.Thread(target=tr.open(np.eye(2)).compute, daemon=True).start()
        waiting.wait()
        if not os.fork():
            signal.alarm(60)
            LocalExecutor.resources = resources
            print(tr.matmul(np.ones(3), np.ones(3)).compute(), flush=True)
            os._exit(0)
        os.wait()
    """
    assert in_fresh_process(script) == "3.0\n"
