"""The engine as a feature sees it: operations of one's own, and jobs of many stages."""

from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import tilerank as tr
from support import interrupted_after, sample, small_strips, small_tiles
from tilerank.pipelines.engine.copying import plan_elementwise
from tilerank.pipelines.engine.job import JobContext
from tilerank.pipelines.engine.operation import Operation
from tilerank.pipelines.engine.options import Options
from tilerank.pipelines.engine.resuming import commit
from tilerank.pipelines.matrix import Matrix
from tilerank.storage.commit.destination import Destination
from tilerank.storage.commit.journal import Journal
from tilerank.storage.commit.workspace import Record, Workspace
from tilerank.storage.core.grid import as_slice
from tilerank.storage.core.view import View, load

A = sample((40, 40))


class Tripled(Operation):
    name = "a tripled matrix"

    def __init__(self, operand):
        super().__init__(operand.shape, operand.dtype, [operand])

    def write(self, view, target, planner):
        operand = self.children[0][as_slice(view.rows), as_slice(view.cols)]
        window = planner.read(operand.T if view.transposed else operand)
        stage = plan_elementwise("triple", self.kernel, [window], 16, target, planner.free())
        return planner.add(stage)

    @staticmethod
    def kernel(task):
        return 3 * load(task.operands[0])


def test_an_operation_of_ones_own_is_a_full_operand(here):
    tripled = Matrix(View.of(Tripled((tr.open(A) + 1)._expression)), 2)
    found = (tripled @ tripled.T - tripled.mean()).save("c.zarr")
    wanted = 3 * (A + 1)
    np.testing.assert_allclose(found.compute(), wanted @ wanted.T - wanted.mean())
    assert [s["name"] for s in found.report.plan.to_dict()["stages"]].count("triple") == 1


def powers(count):
    lazy, wanted = tr.open(A), A
    for _ in range(count):
        lazy, wanted = np.tanh(lazy @ A), np.tanh(wanted @ A)
    return lazy, wanted


def test_an_intermediate_is_deleted_after_its_last_use(here):
    (lazy, wanted), write, seen = powers(8), Journal.write, []

    def watched(*arguments):
        seen.append(len(list(Path().glob("c.*/*/*/chunks"))))
        return write(*arguments)

    with mock.patch.object(Journal, "write", watched):
        np.testing.assert_allclose(lazy.save("c.zarr").compute(), wanted, atol=1e-7)
    assert (len(seen) >= 8, max(seen)) == (True, 2)


@pytest.mark.parametrize("tiles", [3, 9, 22])
def test_a_job_resumes_without_the_intermediates_that_it_has_deleted(here, tiles):
    lazy, wanted = powers(6)
    with small_tiles():
        with interrupted_after(tiles):
            lazy.save("c.zarr")
        stored = lazy.save("c.zarr")
    assert (stored.report.tasks_resumed, stored.report.tasks_run) == (tiles, 24 - tiles)
    np.testing.assert_allclose(stored.compute(), wanted, atol=1e-7)


@pytest.mark.parametrize("tiles", [2, 8, 11])
def test_reductions_and_fused_steps_resume_with_their_remarks(here, tiles):
    values = np.where(np.arange(1600).reshape(A.shape) == 0, 0, A)
    logs = np.log(abs(tr.open(values))).clip(-9)
    lazy, wanted = logs - logs.mean(axis=0), np.log(np.maximum(abs(values), np.exp(-9)))
    with small_tiles(), small_strips(250, 100):
        with interrupted_after(tiles):
            lazy.save("c.zarr")
        stored = lazy.save("c.zarr")
    assert stored.report.tasks_resumed == tiles
    assert stored.report.notes == ("log produced NaN or infinity from finite inputs.",)
    np.testing.assert_allclose(stored.compute(), wanted - wanted.mean(axis=0))


def test_other_steps_never_take_up_the_same_tiles(here):
    with small_tiles():
        with interrupted_after(2):
            (tr.open(A) + 0.0).save("c.zarr")
        assert (tr.open(A) + -0.0).save("c.zarr").report.tasks_resumed == 0


def test_an_iteration_is_one_job_that_recalls_its_state(here):
    steps, start = [], tr.open(A)._expression

    def run(fails_at):
        job = JobContext(Options.parse(), start)

        def step(number, x):
            if number == fails_at:
                raise KeyboardInterrupt
            steps.append(number)
            window = job.planner.evaluate((Matrix(start, 2) @ np.frombuffer(x))._expression)
            job.run(window)
            y = load(window.over(job.runner.finished[window.base]))
            job.release(window)
            return y.tobytes()

        def iterate():
            x = np.ones(40).tobytes()
            for number in range(9):
                x = job.remember(number, lambda number=number, x=x: step(number, x))
            return job.export(lambda file: np.save(file, np.frombuffer(x)))

        job.plan(lambda planner: True)
        commit(job, Destination.at("x.npy", None), False, Record("x", [40], "f8"), lambda: iterate)

    save = Workspace._save
    with mock.patch.object(Workspace, "_save", autospec=True, side_effect=save) as saves:
        with pytest.raises(KeyboardInterrupt):
            run(fails_at=6)
        run(fails_at=None)
    assert (steps, saves.call_count) == (list(range(9)), 2)
    np.testing.assert_allclose(np.load("x.npy"), np.linalg.matrix_power(A, 9).sum(axis=1))
