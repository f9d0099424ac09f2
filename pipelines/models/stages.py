"""The stages that run on workers, a layer to a task: its errors, and then its factors."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from tilerank.buffers import Array
from tilerank.cluster.budget import Resources
from tilerank.cluster.device import Device
from tilerank.pipelines.engine import costs
from tilerank.pipelines.engine.planner import Planner
from tilerank.pipelines.engine.stage import Cost, Kernel, Schedule, Stage, Task, Tile
from tilerank.pipelines.models.bundles import Bundles, bundle
from tilerank.pipelines.models.forms import Choice, Form, Layer
from tilerank.pipelines.models.weighted import BlockFactors, Fit, Objective
from tilerank.storage.commit.parts import Part
from tilerank.storage.core.view import Window
from tilerank.units import MiB

_MEASURED = (0.15, 0.45, 0.8)
"""The shares of the largest useful rank at which the error of coupled blocks is evaluated."""
_SOLVER_BYTES = 32 * MiB


def metric_bytes(layer: Layer) -> int:
    return sum(4 * side ** (1 + (side <= layer.longest_metric)) for side in layer.shape())


def statistics_bytes(layers: Sequence[Layer]) -> int:
    """Return the bytes of the layers' metrics and weights, with a temporary for the largest."""
    sizes = [layer.uses * metric_bytes(layer) + 4 * prod(layer.shape()) for layer in layers]
    return sum(sizes) + max(sizes, default=0)


def errors_in(survey: Bundles, layer: Layer, form: Form) -> Array:
    return survey[f"{layer.name}/{form}/errors"]


def trial_rank(layer: Layer, form: Form) -> tuple[int, int]:
    """Return the rank at which a layer is tried out, after its position in `Layer.ranks`."""
    ranks = layer.ranks(form)
    position = int(np.abs(ranks - _MEASURED[1] * ranks[-1]).argmin())
    return position, int(ranks[position])


def trial_forms(layer: Layer, blocks: int | None) -> list[Form]:
    forms = layer.forms(blocks)
    return [form for form in forms if form.blocks == forms[0].blocks]


def factors_in(bundles: Bundles, name: str) -> BlockFactors:
    return BlockFactors(bundles[f"{name}/up"], bundles[f"{name}/down"])


@dataclass(frozen=True)
class ErrorCurves:
    """The kernel that finds a layer's error at every rank of each form, and factors to try out."""

    layers: Sequence[Layer]
    statistics: Bundles
    blocks: int | None

    def __call__(self, task: Task) -> Part:
        tile, device, tick = task.tile, task.device, task.tick
        layer = self.layers[tile.rows.start]
        objective, forms = _objective(layer, self.statistics, device), layer.forms(self.blocks)
        found: dict[str, Array] = {}
        for form in forms:
            fit, name = Fit(objective, form), f"{layer.name}/{form}"
            errors, trial = _errors(fit), trial_rank(layer, form)
            if form in trial_forms(layer, self.blocks):
                factors = fit.truncated(trial[1])
                if form.split:  # Fitting gains too much here to compare forms without it.
                    factors = fit.fitted(trial[1], lambda: tick(0))
                    errors *= _ratio(objective.error(factors, form), errors[trial[0]])
                found |= _named(name, factors, objective, form, self.statistics)
            found[f"{name}/errors"] = errors * self.statistics[f"{layer.name}/scale"]
            tick(1 / len(forms))
        return bundle(found)


@dataclass(frozen=True)
class Factoring:
    """The kernel that fits a layer's factors in the chosen form and rank."""

    layers: Sequence[Layer]
    statistics: Bundles
    choices: Sequence[Choice]

    def __call__(self, task: Task) -> Part:
        tile, device, tick = task.tile, task.device, task.tick
        layer, choice = self.layers[tile.rows.start], self.choices[tile.rows.start]
        objective = _objective(layer, self.statistics, device)
        factors = Fit(objective, choice.form).fitted(choice.rank, lambda: tick(0))
        return bundle(_named(layer.name, factors, objective, choice.form, self.statistics))


def _objective(layer: Layer, statistics: Bundles, device: Device) -> Objective:
    weight, outputs, inputs = (statistics[f"{layer.name}/{n}"] for n in ("W", "G", "C"))
    return Objective(layer, weight, outputs, inputs, device)


def _named(
    name: str, factors: BlockFactors, objective: Objective, form: Form, statistics: Bundles
) -> dict[str, Array]:
    """Name the factors for a bundle, with their norms and the mean error for each module's bias."""
    rest = objective.rest(factors, form)
    norms = (np.einsum("ij,ij->", m, m, dtype=float) for m in (rest, objective.weight))
    return {
        f"{name}/up": factors.up,
        f"{name}/down": factors.down,
        f"{name}/shifts": statistics[f"{objective.layer.name}/means"] @ rest.T,
        f"{name}/norms": np.sqrt(list(norms)),
    }


def _errors(fit: Fit) -> Array:
    ranks, apart = fit.objective.layer.ranks(fit.form), fit.errors()
    if fit.is_exact:
        return apart[ranks]
    some = np.unique(np.ceil(np.multiply(_MEASURED, ranks[-1]))).astype(int).tolist()
    ratios = [_ratio(fit.objective.error(fit.truncated(r), fit.form), apart[r]) for r in some]
    errors: Array = apart[ranks] * np.interp(ranks, some, ratios)
    return errors


def _ratio(found: float, expected: float) -> float:
    """Return found / expected within bounds, since a ratio of two rounding errors means nothing."""
    return float(np.clip(found / expected, 0.05, 20)) if expected > 0 else 1.0


def plan_layers(
    layers: Sequence[Layer],
    window: Window,
    planner: Planner,
    name: str,
    kernel: Kernel,
    signature: object,
) -> Stage:
    """Plan a stage with a task for each layer. The longest tasks come first."""
    schedule, memory = schedule_layers(layers, planner.free())
    order = sorted(range(len(layers)), key=lambda k: -_flops(layers[k]))
    longest = layers[order[0]]
    shares = [1 + int(1000 * _flops(layer) / _flops(longest)) for layer in layers]
    tiles = tuple(Tile(range(k, k + 1), range(shares[k])) for k in order)
    cost = Cost(memory, sum(4 * prod(layer.shape()) + metric_bytes(layer) for layer in layers), 0.0)
    return Stage.of_parts(name, kernel, window, tiles, longest.shape(), schedule, cost, signature)


def schedule_layers(layers: Sequence[Layer], resources: Resources) -> tuple[Schedule, int]:
    """Return the schedule that runs as many layers at once as fit, and the memory that it takes."""
    held = max(map(_held, layers)) + costs.request_memory(resources)
    price = costs.Price(len(layers), len(layers), held, on_card=max(map(_on_card, layers)))
    best = costs.choose(resources, costs.single_threaded(resources), lambda _: price)
    return best.placed(resources), best.cost.memory


def _flops(layer: Layer) -> float:
    sides = layer.shape()
    return prod(sides) * sum(s for s in sides if s <= layer.longest_metric) + 20.0 * min(sides) ** 3


def _side(layer: Layer) -> int:
    return max(min(layer.shape()), min(layer.shape(True)))


def _held(layer: Layer) -> int:
    """Return a task's bytes: copies of the weight, the metrics, their inverses, and workspace."""
    return 44 * prod(layer.shape()) + 4 * metric_bytes(layer) + 80 * _side(layer) ** 2 + 8 * MiB


def _on_card(layer: Layer) -> int:
    products = 16 * prod(layer.shape()) + 2 * metric_bytes(layer)
    return products + 112 * _side(layer) ** 2 + _SOLVER_BYTES
