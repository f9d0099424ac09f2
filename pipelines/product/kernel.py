"""One tile of a product: C (m × n) = A (m × k) B (k × n), accumulated in place."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilerank.buffers import Array, mirrored, pieces
from tilerank.cluster.device import Device
from tilerank.cluster.executor import Tick
from tilerank.pipelines.casting import cast, does_not_fit
from tilerank.pipelines.product import integers
from tilerank.pipelines.product.arithmetic import Arithmetic
from tilerank.pipelines.product.panels import Panels, Step, steps
from tilerank.storage.view import Window


@dataclass(frozen=True)
class Multiply:
    arithmetic: Arithmetic
    panels: Panels

    def __call__(
        self, operands: Sequence[Window], diagonal: bool, device: Device[Any], tick: Tick
    ) -> Array:
        (left, right), result = operands, self.arithmetic.result
        task = _Task(self, device, tick)
        if self.arithmetic.guarded:
            return task.exactly(left, right, diagonal)
        total = task.accumulate(left, right, diagonal)
        if result.kind == "b":
            np.minimum(total, 1, out=total)
        elif result.kind in "fc":
            task.check_overflow(total, left, right)
        return cast(total, result)


@dataclass(frozen=True)
class _Task:
    kernel: Multiply
    device: Device[Any]
    tick: Tick

    def stream(self, left: Window | None, right: Window) -> closing[Generator[Step, None, None]]:
        work = self.kernel.arithmetic.work
        return closing(steps(left, right, self.kernel.panels, work, self.device))

    def accumulate(
        self,
        left: Window,
        right: Window,
        diagonal: bool = False,
        inspect: Callable[[Step], None] | None = None,
    ) -> Array:
        device = self.device
        total = device.zeros((left.shape[0], right.shape[1]), self.kernel.arithmetic.work)
        with self.stream(None if diagonal else left, right) as stream:
            for step in stream:
                if inspect:
                    inspect(step)
                if diagonal:
                    device.syrk(device.upload(step.b), total)
                else:
                    part = device.window(total, step.rows, step.cols)
                    device.gemm(device.upload(step.a), device.upload(step.b), part)
                self.tick(step.share)
        values = device.download(total)
        return mirrored(values) if diagonal else values

    def check_overflow(self, total: Array, left: Window, right: Window) -> None:
        """NaN and infinity may come from the operands, but never from finite ones."""
        if all(np.isfinite(total[piece]).all() for piece in pieces(total.shape)):
            return
        rows, cols = np.ones(total.shape[0], bool), np.ones(total.shape[1], bool)
        with self.stream(left, right) as stream:
            for step in stream:
                _clear_where_not_finite(rows[step.rows], step.a)
                _clear_where_not_finite(cols[step.cols], step.b.T)
                self.tick(0)
        for down, across in pieces(total.shape):
            if (~np.isfinite(total[down, across]) & rows[down, None] & cols[across]).any():
                raise does_not_fit("A value of the product", total.dtype)

    def exactly(self, left: Window, right: Window, diagonal: bool) -> Array:
        """Integers in one float64 pass if every panel proves that exact, otherwise in limbs."""
        inner, result = left.shape[1], self.kernel.arithmetic.result

        def prove(step: Step) -> None:
            if integers.magnitude(step.a) * integers.magnitude(step.b) * inner >= 2**53:
                raise integers.InexactError

        try:
            return cast(self.accumulate(left, right, diagonal, prove), result)
        except integers.InexactError:
            pass  # The traceback holds the accumulator until this block is left.
        largest = self._magnitudes(left, right)
        quiet = _Task(self.kernel, self.device, lambda _: self.tick(0))
        return integers.multiply_in_limbs(left, right, largest, result, quiet.accumulate, self.tick)

    def _magnitudes(self, left: Window, right: Window) -> tuple[int, int]:
        a = b = 0
        with self.stream(left, right) as stream:
            for step in stream:
                a, b = max(a, integers.magnitude(step.a)), max(b, integers.magnitude(step.b))
                self.tick(0)
        return a, b


def _clear_where_not_finite(flags: Array, panel: Array) -> None:
    for down, across in pieces(panel.shape):
        flags[down] &= np.isfinite(panel[down, across]).all(axis=1)
