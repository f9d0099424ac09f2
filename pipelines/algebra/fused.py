"""Elementwise steps as one source. It reads its operands in blocks, and computes in strips.

A strip is small enough that the values of all its steps stay in cache.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, product
from math import prod
from typing import Any

import numpy as np

from tilerank.buffers import Array, DType, Shape, copy_into, is_column_major, pieces
from tilerank.caching import cached_property
from tilerank.cluster.device import Device, Resident
from tilerank.pipelines.algebra.blocks import block_shape, broadcast_part
from tilerank.pipelines.algebra.program import Program
from tilerank.pipelines.algebra.steps import on_host
from tilerank.pipelines.engine import costs
from tilerank.pipelines.engine.copying import Computed
from tilerank.storage.core.arrays import array_window
from tilerank.storage.core.grid import as_slice
from tilerank.storage.core.source import ReadProfile
from tilerank.storage.core.view import Window, cover, cuts, load, read, read_into
from tilerank.units import KiB, MiB, round_up

STRIP = 2**16
_SCALING = np.add, np.subtract, np.multiply, np.divide
_BUFFERS = 32 * MiB
"""Past this, operands are not all held at once, but each is read when a step needs it."""


class Fused(Computed):
    """A source that computes a program of steps. With several outputs, its entries are records."""

    remarks: set[str]

    def __init__(self, shape: Shape, children: Sequence[Window], program: Program) -> None:
        self.shape, self.children, self.program = shape, tuple(children), program
        self.name, self.key, self.remarks = "the elementwise steps", object(), program.remarks
        dtypes = [*(child.dtype for child in children), *(step.dtype for step, _ in program.steps)]
        outputs = program.outputs
        self.dtype = record([dtypes[k] for k in outputs]) if outputs[1:] else dtypes[outputs[0]]
        self.block, self.cell, main = block_shape(shape, children)
        self.main = self.children.index(main)
        self._price(dtypes)

    def _price(self, dtypes: Sequence[DType]) -> None:
        """Lay out the blocks' buffers, size the strips by the most that is live, and price both."""
        area, (height, width) = prod(self.block), self.block
        parts = self.needs(slice(height), slice(width))
        self.starts = [0, *accumulate(round_up(p.size * p.dtype.itemsize, 64) for p in parts)]
        self.is_wide = len(parts) > 3 and self.starts[-1] > _BUFFERS
        live, most = set[int](), len(self.program.outputs) * 16 * (not self.program)
        for position, (_, slots) in enumerate(self.program.steps):
            live.update((*slots, len(parts) + position))
            most = max(most, sum(dtypes[slot].itemsize for slot in live))
            live -= self.program.dead[position]
        self.strip = area if self.is_wide else min(area, STRIP, max(KiB, 8 * MiB // most))
        self.starts = [0] if self.is_wide else self.starts
        profiles, size = [child.base.profile for child in self.children], max(1, prod(self.shape))
        reads = [
            costs.read_cost(child, (height,) * 2, (width,) * 2)
            if child.shape == self.shape != self.block
            else costs.read_once(child)
            for child in self.children
        ]
        read_bytes, seconds = (float(sum(each)) / size for each in zip(*reads, strict=True))
        # Checks and reductions hold a few more strips, in double precision.
        temporaries = self.strip * (most + 64)
        vectors = sum(p.dtype.itemsize for p in parts if p.size < area) * STRIP * (not self.is_wide)
        self.gpu_strip = min(area, 8 * self.strip)  # A GPU waits a few times for each strip.
        self.on_card = self.gpu_strip * (most + 64) + 64 * KiB
        self.profile = ReadProfile(
            grain=self.cell,
            request=self.block,
            workspace=self.starts[-1] + max(each.workspace for each in profiles),
            overhead=temporaries + vectors + max(each.overhead for each in profiles),
            retained=min(temporaries, 8 * MiB) + max(each.retained for each in profiles),
            request_seconds=50e-6 + 3e-6 * len(self.program),
            byte_seconds=seconds / self.dtype.itemsize,
            unit=max(profiles, key=lambda each: each.memory).unit,
            library=max(each.library for each in profiles),
            amplification=read_bytes / self.dtype.itemsize,
            compute_seconds=self.program.seconds / self.dtype.itemsize,
        )

    def identity(self) -> str:
        return ascii((self.shape, self.program))

    def needs(self, rows: slice, cols: slice) -> list[Window]:
        return [broadcast_part(child, self.shape, rows, cols) for child in self.children]

    def fill(self, rows: range, cols: range, out: Array, workspace: Array, device: Device) -> None:
        if device.xp is np and out.dtype == self.dtype and self._is_scaling:
            with suppress(FloatingPointError):  # The strips below say which step was at fault.
                if self._fill_in_place(rows, cols, out, workspace[self.starts[-1] :]):
                    return
        outs = fields(out)
        for top, left, results in self.strips(rows, cols, workspace, device):
            for each, values in zip(outs, results, strict=True):
                place = each[top : top + len(values), left : left + values.shape[1]]
                copy_into(place, on_host(values, device))

    @cached_property
    def _is_scaling(self) -> bool:
        """Whether the program is a short chain that shifts and scales one operand by vectors."""
        steps, small = self.program.steps, set(range(len(self.children))) - {self.main}
        chain = [self.main, *range(len(self.children), len(self.children) + len(steps))]
        is_chain = 0 < len(steps) <= 3 and [*self.program.outputs] == chain[-1:]
        return (
            is_chain
            and self.dtype.char in "fdFD"
            and self.children[self.main].shape == self.shape
            and all(self.children[k].size < prod(self.shape) for k in small)
            and all(step.function in _SCALING and step.dtype == self.dtype for step, _ in steps)
            and all(set(slots) - small == {k} for (_, slots), k in zip(steps, chain, strict=False))
        )

    def _fill_in_place(self, rows: range, cols: range, out: Array, workspace: Array) -> bool:
        """Compute the steps in `out` itself, and return False if that is not possible.

        This takes one NumPy call for each chunk and step. Small strips would take many more, and
        threads would queue for the GIL.
        """
        windows = self.needs(as_slice(rows), as_slice(cols))
        main, small = windows[self.main], windows[: self.main] + windows[self.main + 1 :]
        is_lent = main.base.borrow(main.rows, main.cols) is not None
        if is_lent or main.transposed or any(window.size > STRIP for window in small):
            return False
        held: list[Any] = [w if w is main else load(w) for w in windows]
        for place in cover(main, prod(self.block)):
            read_into(main[place], values := out[place], workspace)
            for step, slots in self.program.steps:
                given = (held[k] if k < len(held) else main for k in slots)
                operands = [values if v is main else v[_within(v, *place)] for v in given]
                with np.errstate(all="raise", under="ignore"):
                    step.function(*step.filled(operands), out=values)
        return True

    def strips(
        self, rows: range, cols: range, workspace: Array, device: Device
    ) -> Iterator[tuple[int, int, list[Resident]]]:
        """Yield the top, the left and the outputs of each strip within these rows and columns."""
        shape, spare = (len(rows), len(cols)), workspace[self.starts[-1] :]
        windows = self.needs(as_slice(rows), as_slice(cols))
        spans = (rows, cols) if windows[self.main].shape != shape else windows[self.main].spans

        def loaded(window: Window, buffer: Array | None = None) -> Array:
            if (values := window.base.borrow(window.rows, window.cols)) is not None:
                return values.T if window.transposed else values
            if buffer is None:
                buffer = np.empty(window.size * window.dtype.itemsize, np.uint8)
            return read(window, window.dtype, buffer, spare)

        if not self.is_wide:  # A short row or column is read once, and not for each block.
            for k, window in enumerate(windows):
                if window.shape != shape and window.size <= STRIP:
                    windows[k] = array_window(loaded(window))
        for down, across in product(*map(cuts, spans, self.block, self.cell)):
            size = len(rows[down]), len(cols[across])
            parts = [broadcast_part(window, shape, down, across) for window in windows]
            if self.is_wide:
                found = self.program.evaluate(lambda k, parts=parts: loaded(parts[k]), size, device)  # type: ignore[misc]
                yield down.start, across.start, found
                continue
            block = [loaded(part, workspace[self.starts[k] :]) for k, part in enumerate(parts)]
            for i, j in pieces(size, self.strip if device.xp is np else self.gpu_strip):
                strip = [_strip(values, i, j) for values in block]
                extent = min(i.stop, size[0]) - i.start, min(j.stop, size[1]) - j.start
                found = self.program.evaluate(strip.__getitem__, extent, device)
                yield down.start + i.start, across.start + j.start, found


def record(dtypes: Sequence[DType]) -> DType:
    return np.dtype([(str(number), dtype) for number, dtype in enumerate(dtypes)], align=True)


def fields(array: Array) -> list[Array]:
    """Return each field of an array of records, or else the array alone."""
    return [array[name] for name in array.dtype.names] if array.dtype.names else [array]


def _within(block: Any, rows: slice, cols: slice) -> tuple[slice, slice]:
    """Return the index of those rows and columns in a block that may be broadcast."""
    (down, across), whole = block.shape, slice(None)
    return rows if down > 1 else whole, cols if across > 1 else whole


def _strip(block: Array, rows: slice, cols: slice) -> Array:
    """Cut a strip from a block, and make it row-major as the other operands are."""
    strip = block[_within(block, rows, cols)]
    if is_column_major(strip):
        copy_into(turned := np.empty(strip.shape, strip.dtype), strip)
        return turned
    return strip
