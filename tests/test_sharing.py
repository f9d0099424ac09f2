import threading
import time

import pytest

from tilerank.sharing import share


def test_no_helper_outlives_a_call_that_fails():
    barrier, running, caller = threading.Barrier(4), set(), threading.current_thread()

    def work(item):
        running.add(item)
        barrier.wait()
        if threading.current_thread() is not caller:
            time.sleep(0.05 * item)
        running.remove(item)
        raise KeyError(item)

    with pytest.raises(KeyError):
        share(work, range(4), 4)
    assert not running
