import signal
import threading
import time
from types import SimpleNamespace
from unittest import mock

import pytest

from tilerank.cluster.executor import Batch
from tilerank.cluster.local import LocalExecutor
from tilerank.errors import JobCancelledError


def observer(results):
    return SimpleNamespace(advanced=lambda *_: None, finished=results.__setitem__)


def test_tasks_start_in_order():
    started, results = [], {}

    def task(item, tick):
        started.append(item)
        return -item

    LocalExecutor().run(Batch("test", task, range(25), 1), observer(results))
    assert started == list(range(25))
    assert results == {item: -item for item in range(25)}


@pytest.mark.parametrize("stop", [KeyboardInterrupt, JobCancelledError])
def test_a_lone_task_is_stopped_at_a_tick_and_has_ended_by_then(stop, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # dask-jobqueue replaces it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    events, watcher = [], observer({})

    def task(item, tick):
        time.sleep(0.05)
        if stop is KeyboardInterrupt:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        else:
            watcher.advanced = mock.Mock(side_effect=stop("cancelled"))
        time.sleep(0.05)
        events.append("reached a tick")
        for _ in range(3000):
            tick(0)
            time.sleep(0.01)
        events.append("ran on")

    with pytest.raises(stop):
        LocalExecutor().run(Batch("test", task, [0], 1), watcher)
    assert events == ["reached a tick"]


def test_a_failure_stops_the_other_tasks_before_it_is_raised():
    running, ended = threading.Event(), threading.Event()

    def task(item, tick):
        if item:
            running.wait(10)
            raise ZeroDivisionError
        try:
            running.set()
            for _ in range(3000):
                tick(0)
                time.sleep(0.01)
        except BaseException:
            ended.set()
            raise

    with pytest.raises(ZeroDivisionError):
        LocalExecutor().run(Batch("test", task, range(2), 2), observer({}))
    assert ended.is_set()
