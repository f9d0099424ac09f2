"""A sequence of elementwise steps, evaluated on arrays that fit the cache."""

from collections.abc import Callable, Sequence

import numpy as np

from tilerank.buffers import Array, Shape
from tilerank.cluster.cpu import CPU
from tilerank.cluster.device import Device, Resident
from tilerank.pipelines.algebra.steps import Step, on_host


class Program:
    """A list of steps that name their operands by slot.

    The inputs have the first slots, and the results of the steps have the following ones.
    """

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
        """Return the first output, for inputs that are each one row."""
        shape = 1, max(each.shape[1] for each in inputs)
        return np.asarray(self.evaluate(inputs.__getitem__, shape, CPU)[0])

    def evaluate(
        self, fetch: Callable[[int], Array], shape: Shape, device: Device, checks: bool = False
    ) -> list[Resident]:
        """Return the outputs, each on the host or on the GPU, wherever its last step ran.

        A GPU has no flags that say which step made NaN or infinity. So if an output has any, the
        steps run again with `checks` on each.
        """
        values: dict[int, Resident] = {}
        flags: list[str] = []
        with np.errstate(all="call", under="ignore", call=lambda kind, _: flags.append(kind)):
            for position, (step, slots) in enumerate(self.steps):
                is_gpu = step.runs_on(device)
                for slot in slots:
                    value = values[slot] if slot in values else fetch(slot)
                    is_due = is_gpu and isinstance(value, np.ndarray)
                    values[slot] = device.upload(value) if is_due else value
                operands = [values[k] if is_gpu else on_host(values[k], device) for k in slots]
                flags.clear()
                found = step.on(device, operands) if is_gpu else step(operands)
                values[self.inputs + position] = found
                if checks if is_gpu else flags or not step.is_numpys:
                    self.remarks.update(filter(None, [step.remark(operands, found)]))
                for slot in self.dead[position]:
                    del values[slot]
        results = [values[k] if k in values else fetch(k) for k in self.outputs]
        if device.xp is not np and not checks and not all(np.isfinite(r).all() for r in results):
            del results, values
            return self.evaluate(fetch, shape, device, True)
        return [
            r if r.shape == shape else np.broadcast_to(on_host(r, device), shape) for r in results
        ]
