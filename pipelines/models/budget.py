"""A form and a rank for every layer, or none, under a budget of bytes and one of flops."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import floor

import numpy as np

from tilerank.buffers import Array
from tilerank.errors import UnreachableError
from tilerank.pipelines.compression.allocation import least_error
from tilerank.pipelines.models.forms import Choice, Form, Layer, ModelRequest

Curves = Mapping[Form, Array]
"""For each form of a layer, the error at each of `Layer.ranks`."""

_UNIT = 2**40
_HALVINGS = 12


def usual_flops(reduce: float, layers: Sequence[Layer]) -> float:
    """Return the share of the arithmetic to remove, if the user gave only `reduce`.

    It is more than `reduce` for linear layers, since the attention around them does not shrink.
    Convolutions would lose too much by that.
    """
    linear = sum(x.flops for x in layers if not x.kernel) / (sum(x.flops for x in layers) or 1)
    return float(1 - (1 - reduce) ** (1 + 0.2 * linear))


@dataclass(frozen=True)
class Budget:
    layers: Sequence[Layer]
    request: ModelRequest
    total: int
    """Bytes of all the model's parameters."""

    def check(self, blocked: str) -> None:
        reachable = (self._dense[0] - self._least[0]) / max(1, self.total)
        if self.request.reduce > reachable:
            raise UnreachableError(
                f"reduce={self.request.reduce:g} cannot be reached. With rank 1 in every layer "
                f"that can be factored, it would be {floor(1000 * reachable) / 1000:g}.{blocked} "
                "Ask for no more than that."
            )

    def spend(self, curves: Sequence[Curves]) -> list[Choice | None]:
        """Choose each layer's form and rank, or None to leave it dense.

        The two budgets are blended into one, in which flops count just enough to keep their limit.
        """
        choices, groups, errors, costs = self._offers(curves)
        limits = self._dense - (
            self.request.reduce * self.total,
            self.request.reduce_flops * self._dense[1],
        )
        limits = np.maximum(limits, self._least)
        shares = costs / np.maximum(limits, 1)

        def taken(for_flops: float, room: float = 1) -> Array:
            sizes = np.ceil(_UNIT * shares @ (1 - for_flops, for_flops))
            return least_error(groups, errors, sizes, _UNIT * room)

        def keeps(positions: Array) -> Array:
            kept: Array = costs[positions].sum(axis=0) <= limits
            return kept

        low, high = 0.0, 0.0 if keeps(taken(0))[1] else 1.0
        for _ in range(_HALVINGS * bool(high)):
            middle = (low + high) / 2
            low, high = (low, middle) if keeps(taken(middle))[1] else (middle, high)
        for slack in (0, *np.geomspace(1e-4, 1, 24)):
            if keeps(positions := taken(high, 1 - slack)).all():
                break
        else:  # The fewest bytes and the fewest flops exclude each other.
            positions = taken(0)
        return [choices[position] for position in positions]

    @property
    def _dense(self) -> Array:
        layers = self.layers
        return np.array([sum(x.nbytes for x in layers), sum(x.flops for x in layers)], float)

    @property
    def _least(self) -> Array:
        least = np.zeros(2)
        for layer in self.layers:
            forms = layer.forms(self.request.blocks)
            least += min((layer.factor_bytes(f, 1), layer.factor_flops(f, 1)) for f in forms)
        return least

    def _offers(self, curves: Sequence[Curves]) -> tuple[list[Choice | None], Array, Array, Array]:
        """List every option of every layer: its choice, layer number, error, bytes and flops."""
        choices: list[Choice | None] = []
        rows = []
        for number, (layer, errors) in enumerate(zip(self.layers, curves, strict=True)):
            choices.append(None)
            rows.append((number, 0.0, layer.nbytes, layer.flops))
            for form, curve in errors.items():
                for rank, error in zip(layer.ranks(form).tolist(), curve, strict=True):
                    choices.append(Choice(form, rank))
                    cost = layer.factor_bytes(form, rank), layer.factor_flops(form, rank)
                    rows.append((number, error, *cost))
        values = np.array(rows)
        # The floor leaves a layer dense if nothing would be gained by factoring it.
        errors = values[:, 1] / (values[:, 1].max() or 1) + [1e-30 * bool(c) for c in choices]
        return choices, values[:, 0], errors, values[:, 2:]
