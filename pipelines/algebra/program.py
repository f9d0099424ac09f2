"""A sequence of elementwise steps, evaluated on arrays that fit the cache."""

from collections.abc import Callable, Sequence

import numpy as np

from tilerank.buffers import Array, Shape
from tilerank.cluster.cpu import CPU
from tilerank.cluster.device import Device
from tilerank.pipelines.algebra.steps import Step, on_host


class Program:
    """Each step names its operands by their slots, which count the inputs and then the steps."""

    def __init__(
        self, inputs: int, steps: Sequence[tuple[Step, tuple[int, ...]]], outputs: Sequence[int]
    ) -> None:
        self.inputs, self.steps, self.outputs, self.remarks = inputs, steps, outputs, set[str]()
        self.seconds = sum(step.seconds for step, _ in steps)
        last = {slot: position for position, (_, slots) in enumerate(steps) for slot in slots}
        self.dead = [
            {slot for slot in slots if last[slot] == position and slot not in outputs}
            for position, (_, slots) in enumerate(steps)
        ]

    def __len__(self) -> int:
        return len(self.steps)

    def __repr__(self) -> str:
        return ascii(([(step, step.dtype, slots) for step, slots in self.steps], self.outputs))

    def __call__(self, inputs: Sequence[Array]) -> Array:
        """The first output, for inputs that are each one row."""
        shape = 1, max(each.shape[1] for each in inputs)
        return self.evaluate(inputs.__getitem__, shape, CPU)[0]

    def evaluate(self, fetch: Callable[[int], Array], shape: Shape, device: Device) -> list[Array]:
        values: dict[int, Array] = {}
        flags: list[str] = []
        is_gpu = device.xp is not np
        with np.errstate(all="call", under="ignore", call=lambda kind, _: flags.append(kind)):
            for position, (step, slots) in enumerate(self.steps):
                values.update((slot, fetch(slot)) for slot in slots if slot not in values)
                operands = [values[slot] for slot in slots]
                flags.clear()
                found = step.on(device, operands) if is_gpu else step(operands)
                values[self.inputs + position] = found
                if (flags or not step.is_numpys) and isinstance(found, np.ndarray):
                    hosted = [on_host(each, device) for each in operands]
                    self.remarks.update(filter(None, [step.remark(hosted, found)]))
                for slot in self.dead[position]:
                    del values[slot]
        results = [on_host(values[k], device) if k in values else fetch(k) for k in self.outputs]
        if is_gpu and self.steps and not all(np.isfinite(each).all() for each in results):
            return self.evaluate(fetch, shape, CPU)  # A GPU has no flags that say where from.
        return [each if each.shape == shape else np.broadcast_to(each, shape) for each in results]
