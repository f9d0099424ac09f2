"""One tile of a product: C (m × n) = A (m × k) B (k × n), accumulated in place."""

import threading
import traceback
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tilerank.buffers import Array, allocate, mirrored, pieces
from tilerank.caching import cached_property
from tilerank.cluster.cpu import CPU
from tilerank.cluster.device import Device, Resident
from tilerank.cluster.executor import Tick
from tilerank.pipelines.engine.casting import cast, does_not_fit
from tilerank.pipelines.engine.expression import digest
from tilerank.pipelines.engine.stage import DeviceTile, Task, Tile
from tilerank.pipelines.product import integers
from tilerank.pipelines.product.accumulators import Accumulators, piece_entries
from tilerank.pipelines.product.arithmetic import Arithmetic
from tilerank.pipelines.product.metric import Finish, Metric
from tilerank.pipelines.product.panels import Panels, PanelStep, Watch, lent, steps
from tilerank.pipelines.product.small_integers import SmallIntegers
from tilerank.pipelines.product.team import TileProgress, shared_gemm
from tilerank.pipelines.product.winograd import Winograd
from tilerank.storage.commit.checkpoints import Checkpoint
from tilerank.storage.core.grid import as_slice
from tilerank.storage.core.view import Window, cover, read

Summing = Callable[["Accumulation", bool], Resident]
"""A function that sums a tile in place of `Accumulation.summed`."""


@dataclass(frozen=True)
class Multiply:
    arithmetic: Arithmetic
    panels: Panels
    metric: Metric | None = None
    strassen: int = 0
    """The number of levels of Strassen's method. If there are any, the panels span the tile."""
    team: int = 1
    """The threads that share each step of a plain product, on the CPU."""

    def memory(self, lines: int, inner: int, threads: int) -> int:
        """Return the bytes that the metric needs, for a tile of so many rows plus columns."""
        work = self.arithmetic.work
        return int(self.metric.memory(lines, inner, work, threads)) if self.metric else 0

    def begin(self, task: Task) -> "Accumulation":
        left, right = task.operands
        return Accumulation(self, left, right, task.device, task.tick, task.checkpoint)

    def __call__(self, given: Task, summing: Summing | None = None) -> Array | DeviceTile:
        diagonal, task = given.diagonal, self.begin(given)
        if self.arithmetic.guarded:
            return task.exactly(diagonal)
        if self.arithmetic.work == self.arithmetic.result and task.device.xp is np:
            task.out = given.out
        if self.team > 1:
            return task.sum_as_team()
        total = (summing or Accumulation.summed)(task, diagonal)
        lend = partial(task.finished, total, task.may_have_overflowed(total))
        if self.panels.piece:
            return lend
        rows, cols = map(range, total.shape)
        with lend(Tile(rows, cols, symmetry="diagonal" if diagonal else "none")) as values:
            return values


@dataclass
class Accumulation:
    kernel: Multiply
    left: Window
    right: Window
    device: Device
    tick: Tick
    checkpoint: Checkpoint | None
    finish: Finish | None = None
    out: Array | None = None
    """The tile's place in the result, if that can be the accumulator."""
    progress: TileProgress | None = None

    def __post_init__(self) -> None:
        self.lock = threading.Lock()

    def summed(self, diagonal: bool) -> Resident:
        """Return the summed accumulator. A `diagonal` tile has only its upper triangle."""
        kernel, left, right = self.kernel, self.left, self.right
        if kernel.metric:
            left, right, self.finish = kernel.metric.around(left, right, kernel.arithmetic.work)
        total = self.by_strassen() if kernel.strassen and not diagonal else None
        return self.accumulate(left, right, diagonal) if total is None else total

    def sum_as_team(self) -> DeviceTile:
        shape, work = (self.left.shape[0], self.right.shape[1]), self.kernel.arithmetic.work
        total = self.out = CPU.empty(shape, work) if self.out is None else self.out
        progress = self.progress = TileProgress()

        def lend(part: Tile) -> AbstractContextManager[Array]:
            progress.wait_for(part, partial(self.accumulate, self.left, self.right))
            values = total[as_slice(part.rows), as_slice(part.cols)]
            return self.finished(total, self.may_have_overflowed(values), part)

        return lend

    def may_have_overflowed(self, total: Resident) -> bool:
        is_plain = self.kernel.arithmetic.result.kind in "fc" and not self.kernel.metric
        return is_plain and not self.device.surely_finite(total)

    def accumulate(
        self, left: Window, right: Window, diagonal: bool = False, watch: Watch | None = None
    ) -> Resident:
        device, arithmetic = self.device, self.kernel.arithmetic
        shape = left.shape[0], right.shape[1]
        small = SmallIntegers() if arithmetic.is_small else None
        # With one slab, each step is the only one to write its part, so that needs no zeros.
        adds = (
            bool(diagonal or small or self.kernel.panels.run)
            or not 0 < left.shape[1] <= self.kernel.panels.depth
        )
        if (total := self.out) is None:
            total = (device.zeros if adds else device.empty)(shape, arithmetic.work)
        elif adds:
            total.fill(0)
        stream = self._steps(None if diagonal else left, right, [total], watch)
        with device.turn(), closing(stream):
            for step in stream:
                if small:
                    small.add(step.a, step.b, total[step.rows, step.cols], diagonal)
                elif diagonal:
                    device.syrk(step.b, total)
                elif self.progress:
                    shared_gemm(step.a, step.b, total[step.rows, step.cols], adds, self.kernel.team)
                    if step.is_final:
                        self.progress.reached(step.rows.stop, step.cols.stop)
                else:
                    device.gemm(step.a, step.b, total[step.rows, step.cols], adds)
                self.tick(step.share)
        return total

    def by_strassen(self) -> Array | None:
        """Sum the tile by Strassen's method.

        Return None if the result is not finite, since the method's sums may overflow where the
        product would not.
        """
        device, panels, work = self.device, self.kernel.panels, self.kernel.arithmetic.work
        if self.checkpoint and self.checkpoint.holds(self._state_digest(1)):
            return None  # An earlier attempt has already fallen back to the usual method.
        total = device.zeros((self.left.shape[0], self.right.shape[1]), work)
        sums = Winograd(total, panels.depth, self.kernel.strassen)
        with closing(self._steps(self.left, self.right, sums.state)) as stream:
            for step in stream:
                sums.add(step.a, step.b)
                self.tick(step.share)
        sums.finish()
        return total if device.surely_finite(total) else None

    def _steps(
        self,
        left: Window | None,
        right: Window,
        sums: Sequence[Resident],
        watch: Watch | None = None,
    ) -> Generator[PanelStep, None, None]:
        """Yield the steps that the checkpoint does not hold yet, and save `sums` between slabs."""
        device, panels, dtype = self.device, self.kernel.panels, self.kernel.arithmetic.panel
        checkpoint, inner = self.checkpoint, right.shape[0]
        if not checkpoint or inner <= panels.depth:
            yield from steps(left, right, panels, dtype, device, watch)
            return
        state = Accumulators(sums, self._state_digest(len(sums)), panels, device, self.tick)
        device.fence()
        start = checkpoint.restore(state)
        rest = left[:, start:] if left else None, right[start:, :]
        with closing(steps(*rest, panels, dtype, device, watch)) as stream:
            for step in stream:
                yield step
                if 0 < step.terms < inner - start and checkpoint.is_due():
                    device.fence()
                    checkpoint.save(state, start + step.terms, inner)

    def _state_digest(self, accumulators: int) -> str:
        kernel, work = self.kernel, self.kernel.arithmetic.work
        spans = [(side.rows, side.cols, side.transposed) for side in (self.left, self.right)]
        piece = piece_entries(kernel.panels, work.itemsize)
        return digest(
            kernel.arithmetic, kernel.metric and kernel.metric.name, spans, accumulators, piece
        )

    @contextmanager
    def finished(self, total: Resident, suspect: bool, part: Tile) -> Iterator[Array]:
        """Yield a part of the accumulator in host memory, checked and rounded."""
        rows, cols, result = as_slice(part.rows), as_slice(part.cols), self.kernel.arithmetic.result
        self.tick(0)
        with self.device.reading(total[rows, cols]) as values:
            if self.finish:
                with np.errstate(all="ignore"):
                    self.finish(values, rows, cols, part.symmetry == "diagonal", CPU)
            if part.symmetry == "diagonal":
                mirrored(values)
            if result.kind == "b":
                np.minimum(values, 1, out=values)
            if suspect:
                self._check_overflow(values, rows, cols)
            yield cast(values, result)

    def finished_on_gpu(self, total: Resident, diagonal: bool) -> Resident:
        """Check and round a whole accumulator of real floats, without leaving the GPU."""
        device, result, whole = self.device, self.kernel.arithmetic.result, slice(0, None)
        if self.finish:
            self.finish(total, whole, whole, diagonal, device)
        if self.may_have_overflowed(total):
            for piece in pieces(total.shape):
                self._check_overflow(device.download(total[piece]), *piece)
        rounded = total.astype(result, copy=False)
        if rounded is not total and (np.isinf(rounded) & np.isfinite(total)).any():
            raise does_not_fit("A value of the product", result)
        return rounded

    def _check_overflow(self, values: Array, rows: slice, cols: slice) -> None:
        """Raise if a finite row of A and a finite column of B gave NaN or infinity."""
        with self.lock:
            clean_rows, clean_cols = self._finite_lines[0][rows], self._finite_lines[1][cols]
        for down, across in pieces(values.shape):
            clean = clean_rows[down, None] & clean_cols[across]
            if (clean & ~np.isfinite(values[down, across])).any():
                raise does_not_fit("A value of the product", values.dtype)

    @cached_property
    def _finite_lines(self) -> list[Array]:
        """For each row of A, and for each column of B, whether it is finite."""
        return [self.finite_rows(window) for window in (self.left, self.right.T)]

    def finite_rows(self, window: Window) -> Array:
        flags = np.ones(window.shape[0], bool)
        for rows, values in self._scan(window):
            for down, across in pieces(values.shape):
                flags[rows][down] &= np.isfinite(values[down, across]).all(axis=1)
        return flags

    def magnitude(self, window: Window) -> int:
        return max(integers.magnitude(values) for _, values in self._scan(window))

    def _scan(self, window: Window) -> Iterator[tuple[slice, Array]]:
        """Yield the window in host memory: without a copy, or in pieces no larger than the
        panels."""
        panels, dtype = self.kernel.panels, self.kernel.arithmetic.panel
        if (values := lent(window, dtype)) is not None:
            yield slice(None), values
            return
        size = min(
            window.size,
            max(panels.rows, panels.cols) * (panels.run or panels.depth),
            panels.piece or window.size,
        )
        buffers = allocate(size * dtype.itemsize), allocate(window.base.profile.workspace)
        for piece in cover(window, size):
            yield piece[0], read(window[piece], dtype, *buffers)
            self.tick(0)

    def exactly(self, diagonal: bool) -> Array:
        """Multiply integers in one float64 pass if their values prove that exact, or else in limbs.

        Each attempt bounds its own terms by their share of 2⁵³, so a checkpoint needs no proof.
        """
        left, right, result = self.left, self.right, self.kernel.arithmetic.result
        seen = [0, 0]

        def prove(is_right: bool, values: Array) -> None:
            found = integers.magnitude(values)
            with self.lock:
                seen[is_right] = max(seen[is_right], found)
                if seen[diagonal] * seen[1] * left.shape[1] >= 2**53:
                    raise integers.InexactError

        try:
            total = self._on_host(left, right, diagonal, prove)
            return cast(mirrored(total) if diagonal else total, result)
        except integers.InexactError as error:
            # Another thread's error is in a cycle with its frames, which hold the accumulator.
            traceback.clear_frames(error.__traceback__)
        if self.checkpoint:
            self.checkpoint.clear()
        a, b = map(self.magnitude, (left, right))
        quiet = replace(self, tick=lambda _: self.tick(0), checkpoint=None)
        return integers.multiply_in_limbs(left, right, (a, b), result, quiet._on_host, self.tick)

    def _on_host(
        self, left: Window, right: Window, diagonal: bool = False, watch: Watch | None = None
    ) -> Array:
        return self.device.download(self.accumulate(left, right, diagonal, watch))
