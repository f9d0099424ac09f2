"""Giving each channel of a compressed network the mean and deviation that it had before.

Low rank shrinks a convolution's output, and each rectifier turns that into a shift of the mean.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tilerank.cluster.executor import Tick
from tilerank.pipelines.models.adapter.agreement import Agreement
from tilerank.pipelines.models.adapter.batches import Batch, answers, called
from tilerank.pipelines.models.adapter.layers import CompressedModule
from tilerank.pipelines.models.adapter.surgery import shared_copy

_LARGEST_GAIN = 2.0
_JUDGED = 3
"""One batch in this many decides whether the correction is kept."""


class _Channels:
    def __init__(self) -> None:
        self.count, self.sums = 0, torch.zeros((), dtype=torch.float64)

    def add(self, images: Tensor) -> None:
        axes = [axis for axis in range(images.ndim) if axis != images.ndim - 3]
        mean = images.mean(axes, keepdim=True)
        variance, mean = (images - mean).square_().mean(axes).double(), mean.flatten().double()
        count = images.numel() // len(mean)
        self.sums = self.sums + count * torch.stack([mean, variance + mean.square()])
        self.count += count

    def moments(self) -> tuple[Tensor, Tensor]:
        mean, square = self.sums / self.count
        return mean, (square - mean.square()).clamp(min=0).sqrt()


@torch.no_grad()
def restored(
    dense: nn.Module,
    model: nn.Module,
    names: Sequence[str],
    batches: Sequence[Batch],
    tick: Tick,
) -> nn.Module:
    """Return a copy with corrected channels, or the model itself if that answers better.

    `names` are convolutions with a weight of their own. Those without a bias are left alone.
    """
    if not (names := [name for name in names if model.get_submodule(name).bias is not None]):
        return model
    _correct(dense, corrected := shared_copy(model), names, batches, tick)
    agreements = {model: Agreement(), corrected: Agreement()}
    for batch in batches[::_JUDGED]:
        wanted = answers(dense, batch)
        for candidate, agreement in agreements.items():
            agreement.add(wanted, answers(candidate, batch))
    return min(agreements, key=lambda candidate: agreements[candidate].difference)


def _correct(
    dense: nn.Module, model: nn.Module, names: Sequence[str], batches: Sequence[Batch], tick: Tick
) -> None:
    """Scale and shift each channel of those convolutions in place, to match the dense model's.

    Running estimates are applied during the pass, so that later layers see corrected inputs.
    """
    wanted, found = ({name: _Channels() for name in names} for _ in range(2))

    def correction(name: str, like: Tensor) -> tuple[Tensor, Tensor]:
        (mean, deviation), (actual, spread) = wanted[name].moments(), found[name].moments()
        gain = (deviation / spread).nan_to_num(1).clamp(1 / _LARGEST_GAIN, _LARGEST_GAIN)
        return gain.to(like), (mean - gain * actual).to(like)

    def note(name: str, module: Any, inputs: Any, output: Tensor) -> None:
        wanted[name].add(output)

    def correct(name: str, module: Any, inputs: Any, output: Tensor) -> Tensor:
        found[name].add(output)
        gain, shift = correction(name, output)
        return torch.addcmul(shift[:, None, None], output, gain[:, None, None])

    with ExitStack() as hooks:
        for name in names:
            for owner, hook in ((dense, note), (model, correct)):
                hooks.enter_context(
                    owner.get_submodule(name).register_forward_hook(partial(hook, name))
                )
        for batch in batches:
            called(dense, batch)
            called(model, batch)
            tick(1 / len(batches))
    for name in (name for name in names if found[name].count):
        module: Any = model.get_submodule(name)
        gain, shift = correction(name, module.bias)
        module.bias = nn.Parameter(module.bias * gain + shift, False)
        if not isinstance(module, CompressedModule):
            module.weight = nn.Parameter(module.weight * gain[:, None, None, None], False)
        elif (last := module.weights[-1]).scale is None:
            last.values = nn.Parameter(last.values * gain[:, None, None, None], False)
        else:
            last.scale = nn.Parameter(last.scale * gain, False)
