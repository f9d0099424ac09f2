"""Running one segment of a model: what precedes its blocks, one block, or what follows them.

The model's own forward method runs each time, so it makes the masks and positions itself. The other
blocks step aside, and each layer reads its weight a slab at a time.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tilerank.buffers import allocate, pieces
from tilerank.pipelines.models.adapter.checkpoint import (
    SLAB,
    ModelCheckpoint,
    NotStreamableError,
    StoredWeight,
)
from tilerank.pipelines.models.adapter.layers import gain
from tilerank.pipelines.models.streamed.metrics import FLOAT
from tilerank.storage.core.gathered import gathered
from tilerank.storage.core.view import Window, load, read

FRONT = -1
StandIns = Mapping[str, Callable[[Tensor], Tensor]]
"""What runs in place of the modules of those names."""
LayerObserver = Callable[[StoredWeight, str, Tensor, Tensor], None]
"""It is shown a weight, its module's name, the input, and the output before any constant gain."""


class _FinishedError(Exception):
    """Stops the model's forward method early. Its argument is the segment's output."""


class Segments:
    """Runs a model one segment at a time, in float32.

    The segments are numbered `FRONT`, then as the blocks are, and last `tail`.
    """

    def __init__(self, checkpoint: ModelCheckpoint) -> None:
        self.checkpoint, self.model = checkpoint, checkpoint.model
        lists = (m for m in self.model.modules() if isinstance(m, nn.ModuleList))
        self.blocks = max(
            lists, key=lambda m: sum(p.numel() for p in m.parameters()), default=nn.ModuleList()
        )
        self.tail = len(self.blocks)
        if not self.tail:
            raise NotStreamableError(checkpoint.name, "has no list of blocks")
        numbers = {m: k for k, block in enumerate(self.blocks) for m in block.modules()}
        self.weights: dict[int, list[StoredWeight]] = {k: [] for k in range(FRONT, self.tail)}
        """Each segment's weights. The tail's are under `FRONT`, since both ends may share one."""
        for weight in checkpoint.weights:
            if len(owners := {numbers.get(m, FRONT) for m in weight.modules.values()}) > 1:
                raise NotStreamableError(
                    checkpoint.name, f"shares {weight.name} between its blocks"
                )
            self.weights[owners.pop()].append(weight)
        if not all(self.weights[k] for k in range(self.tail)):
            raise NotStreamableError(checkpoint.name, "has blocks without any plain linear layer")
        self._segment: int | None = None
        self._hidden, self._is_skipping = torch.empty(0), False
        self._stand_ins: StandIns = {}
        self._observe: LayerObserver | None = None
        self.reached: set[StoredWeight] = set()
        self._rests: dict[int, tuple[Any, ...]] = {}

    @torch.no_grad()
    def start(self, tokens: Tensor) -> Tensor:
        """Replace the filled model's forward methods, and return the logits for these tokens.

        The model is refused unless its segments, run in turn, give the same logits as the whole.
        """
        for weight in self.checkpoint.weights:
            for name, module in weight.modules.items():
                module.forward = partial(self._layer, weight, name)
        for number, block in enumerate(self.blocks):
            block.forward = partial(self._block, number, block.forward)
        problem = "does not run as a plain chain of blocks"
        try:
            wanted, hidden = self.model(input_ids=tokens, use_cache=False).logits, torch.empty(0)
            for segment in range(FRONT, self.tail):
                hidden = self.run(segment, tokens, hidden)
            found = self.logits(hidden.flatten(0, 1))
            is_same = (found - wanted.flatten(0, 1)).norm() <= 1e-3 * wanted.norm()
        except (RuntimeError, TypeError, ValueError, AttributeError, LookupError) as error:
            raise NotStreamableError(self.checkpoint.name, problem) from error
        if not is_same:
            raise NotStreamableError(self.checkpoint.name, problem)
        return found

    def run(
        self,
        segment: int,
        tokens: Tensor,
        hidden: Tensor,
        stand_ins: StandIns | None = None,
        observe: LayerObserver | None = None,
    ) -> Tensor:
        """The segment's output, given its input."""
        self._segment, self._hidden, self._is_skipping = segment, hidden, segment != FRONT
        self._stand_ins, self._observe = stand_ins or {}, observe
        try:
            output: Tensor = self.model(input_ids=tokens, use_cache=False).logits
        except _FinishedError as finished:
            output = finished.args[0]
        finally:
            self._hidden, self._stand_ins, self._observe = torch.empty(0), {}, None
        return output

    def logits(
        self,
        hidden: Tensor,
        stand_ins: StandIns | None = None,
        observe: LayerObserver | None = None,
    ) -> Tensor:
        """Run the tail on the last block's output, which has a row for each position."""
        tokens = torch.zeros(len(hidden), 1, dtype=torch.int64)
        return self.run(self.tail, tokens, hidden[:, None], stand_ins, observe)[:, 0]

    def _block(self, number: int, forward: Callable[..., Any], *given: Any, **named: Any) -> Any:
        hidden, *others = given or [named.pop("hidden_states", None)]
        self._is_skipping = False
        if self._segment == FRONT:
            raise _FinishedError(hidden)
        if self._segment not in (None, number):
            return (self._hidden, *self._rests[number]) if number in self._rests else self._hidden
        output = forward(hidden if self._segment is None else self._hidden, *others, **named)
        if self._segment is not None:
            raise _FinishedError(output if isinstance(output, Tensor) else output[0])
        if not isinstance(output, Tensor):
            self._rests[number] = tuple(output[1:])
        return output

    def _layer(self, weight: StoredWeight, name: str, input: Tensor) -> Tensor:
        (outputs, inputs), module = weight.window.shape, weight.modules[name]
        is_table = isinstance(module, nn.Embedding)
        self.reached.add(weight)
        if self._is_skipping:
            return (
                torch.zeros(*input.shape, inputs)
                if is_table
                else torch.zeros(*input.shape[:-1], outputs)
            )
        if name in self._stand_ins:
            return self._stand_ins[name](input)
        if is_table:
            y = _rows(weight.window, input).requires_grad_(torch.is_grad_enabled())
        else:
            y = _StreamedLinear.apply(input, weight.window, module.bias)  # type: ignore[no-untyped-call]
        if self._observe:
            self._observe(weight, name, input, y)
        return y * gain(module) if is_table else y


def _rows(window: Window, indices: Tensor) -> Tensor:
    wanted, places = np.unique(indices.numpy(), return_inverse=True)
    return torch.from_numpy(load(gathered(window, wanted), FLOAT)[places.reshape(indices.shape)])


def _slabs(window: Window) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yield the slabs of a weight in file order, after their rows and columns, in one buffer."""
    own = window.T if window.transposed else window
    buffer, workspace = torch.empty(min(SLAB, own.size)), allocate(own.base.profile.workspace)
    for rows, cols in pieces(own.shape, SLAB):
        slab = torch.from_numpy(read(own[rows, cols], FLOAT, buffer.numpy().view("u1"), workspace))
        yield (cols, rows, slab.T) if window.transposed else (rows, cols, slab)


def _times(x: Tensor, window: Window) -> Tensor:
    """Return x Wᵀ, reading W a slab at a time."""
    y = torch.zeros(*x.shape[:-1], window.shape[0])
    flat, sums = x.reshape(-1, x.shape[-1]), y.view(-1, y.shape[-1])
    for rows, cols, slab in _slabs(window):
        sums[:, rows].addmm_(flat[:, cols], slab.T)
    return y


class _StreamedLinear(torch.autograd.Function):
    """A linear layer that reads its weight from disk, and reads it again to go backwards."""

    @staticmethod
    def forward(context: Any, x: Tensor, window: Window, bias: Tensor | None) -> Tensor:
        context.window = window
        return _times(x, window) if bias is None else _times(x, window).add_(bias)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return _times(gradients[0], context.window.T), None, None
