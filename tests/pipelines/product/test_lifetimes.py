"""Large arrays are freed as soon as they are done with, and not by the garbage collector."""

import gc
import weakref

import numpy as np
import pytest

from tilerank.cluster.cpu import CPU, Cpu
from tilerank.cluster.executor import ignore_ticks
from tilerank.pipelines.engine.stage import Task, Tile
from tilerank.pipelines.product import integers
from tilerank.pipelines.product.arithmetic import Arithmetic
from tilerank.pipelines.product.chain import last_product
from tilerank.pipelines.product.kernel import Multiply
from tilerank.pipelines.product.panels import Panels
from tilerank.storage.core.arrays import array_window


@pytest.fixture(autouse=True)
def without_the_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def buffers(monkeypatch):
    """Weak references to the panels and the zeroed accumulators that the CPU has allocated."""
    made = []

    def recorded(array):
        made.append(weakref.ref(array))
        return array

    monkeypatch.setattr(Cpu, "allocate", lambda _, size: recorded(np.empty(size, np.uint8)))
    monkeypatch.setattr(Cpu, "zeros", lambda _, shape, dtype: recorded(np.zeros(shape, dtype)))
    return made


def multiply(a, b, dtype, panels):
    kernel = Multiply(Arithmetic.of(a.dtype, b.dtype, np.dtype(dtype), len(b)), panels)
    tile = Tile(range(len(a)), range(b.shape[1]))
    return kernel(Task((array_window(a), array_window(b)), tile, CPU, ignore_ticks))


@pytest.mark.parametrize("read_ahead", [False, True])
def test_panels_are_freed_when_the_tile_is_finished(buffers, read_ahead):
    a = np.ones((8, 16), "f4")
    assert (multiply(a, a.T.copy(), "f8", Panels(8, 16, 8, read_ahead)) == 16).all()
    assert [each() is None for each in buffers] == [True, True]


@pytest.mark.parametrize("read_ahead", [False, True])
def test_an_inexact_attempt_is_freed_before_the_exact_one(buffers, read_ahead, monkeypatch):
    a, b = np.ones((8, 64), "i8"), np.ones((64, 8), "i8")
    a[:, -1] = 2**55
    monkeypatch.setattr(integers, "multiply_in_limbs", lambda *_: [each() for each in buffers])
    alive = multiply(a, b, "i8", Panels(8, 16, 8, read_ahead))
    assert alive
    assert all(each is None for each in alive)


def test_ordering_a_chain_keeps_no_operand():
    vectors = weakref.ref(values := np.ones((8, 2)))
    last_product((array_window(np.ones((8, 8))), array_window(values)))
    del values
    assert vectors() is None
