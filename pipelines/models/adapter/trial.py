"""How far a layer's factors really move the answers, one layer at a time but all in one pass.

The metrics take positions to be independent, and inputs to be independent of gradients. How wrong
that is, and how much a layer's factors owe to the very samples that they were fitted to, differs
between layers by large factors. So the trial runs on other samples.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from tilerank.cluster.executor import Tick
from tilerank.pipelines.models.adapter.batches import Batch, length
from tilerank.pipelines.models.adapter.gradients import backpropagate

_DRAWS = 3


def effects(
    model: nn.Module,
    batches: Sequence[Batch],
    trials: Sequence[Mapping[nn.Module, nn.Module]],
    tick: Tick,
) -> list[float]:
    """For each set of stand-ins, the sum over samples of (gradient · change of the output)²."""
    found = [0.0] * len(trials)
    by_module: dict[nn.Module, dict[int, nn.Module]] = defaultdict(dict)
    for number, modules in enumerate(trials):
        for module, stand_in in modules.items():
            by_module[module][number] = stand_in
    lengths = set(map(length, batches))

    def watch(module: Any, given: Tensor, output: Tensor) -> Callable[[Tensor], None]:
        changes = {number: other(given) - output for number, other in by_module[module].items()}

        def receive(gradient: Tensor) -> None:
            samples = len(gradient) if len(gradient) in lengths else 1
            for number, change in changes.items():
                found[number] += float(
                    (gradient * change).reshape(samples, -1).sum(1).square().sum()
                )

        return receive

    backpropagate(model, batches, by_module, watch, tick, _DRAWS)
    return found
