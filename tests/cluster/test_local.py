import threading
import time
from types import SimpleNamespace

import pytest

from tilerank.cluster.executor import Batch
from tilerank.cluster.local import LocalExecutor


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
