"""A model in memory that is being compressed, as the job sees it: arrays in, and arrays out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from tilerank.buffers import Array
from tilerank.cluster.executor import Tick
from tilerank.errors import ArgumentError, NotFiniteError
from tilerank.pipelines.models.adapter import calibration, hub, storing, surgery, trial
from tilerank.pipelines.models.adapter.agreement import Agreement
from tilerank.pipelines.models.adapter.batches import ASIDE, Batch, called, split_off, tensors
from tilerank.pipelines.models.adapter.folding import folded
from tilerank.pipelines.models.adapter.gradients import backpropagate
from tilerank.pipelines.models.adapter.layers import CompressedModule
from tilerank.pipelines.models.adapter.loading import filled
from tilerank.pipelines.models.adapter.restoring import restored
from tilerank.pipelines.models.adapter.rewriting import FINISHING_BATCHES, Rewriting
from tilerank.pipelines.models.bundles import Bundles
from tilerank.pipelines.models.forms import Choice, Form, Layer, ModelRequest
from tilerank.storage.stores.bllr.network import Draft
from tilerank.units import ceil_div

_TRIED = 6
"""Of the samples that are not set aside, one in this many is kept for the layers' trials."""


class PreparedModel(Rewriting):
    def __init__(
        self, model: nn.Module, batches: list[Batch], request: ModelRequest, files: dict[str, bytes]
    ) -> None:
        about, folds = hub.description(model), dict[str, str]()
        _check(model)
        original, self.everything = surgery.shared_copy(model), batches
        surgery.widen(dense := surgery.shared_copy(original))
        self.batches, self.aside = split_off(dense, batches, ASIDE)
        self.fitted, self.tried = split_off(dense, self.batches, _TRIED)
        if batches:
            dense, folds = folded(dense, self.batches[0])
        super().__init__(original, dense, request, files, about, bool(batches), self.batches, folds)
        for layer, member in self.members.items():
            if not member.matrix.isfinite().all():
                name = f"{layer.name}.weight".lstrip(".")
                raise NotFiniteError(f"{name} holds NaN or infinity. Check the model.")

    def identity(self) -> bytes:
        hasher, given = xxhash.xxh3_128(), self.everything
        others = [
            {n: isinstance(v, Tensor) or v for n, v in batch.items()}
            for batch in given
            if isinstance(batch, dict)
        ]
        hasher.update(ascii([self.original, list(self.tensors), self.files, others]).encode())
        for tensor in (*dict.fromkeys(self.tensors.values()), *tensors(given)):
            hasher.update(f"{tensor.dtype}{tensor.shape}".encode())
            hasher.update(storing.raw(tensor).data)
        return hasher.digest()

    def statistics(self, layers: Sequence[Layer], tick: Tick) -> dict[str, Array]:
        members = [self.members[layer] for layer in layers]
        run = partial(backpropagate, self.dense, self.fitted, tick=tick)
        return calibration.statistics(members, len(self.fitted), run)

    def effects(
        self, trials: Sequence[tuple[Layer, Form]], survey: Bundles, tick: Tick
    ) -> dict[str, Array]:
        stand_ins = [self.factored(layer, form, survey, f"/{form}") for layer, form in trials]
        return {"effects": np.array(trial.effects(self.dense, self.tried, stand_ins, tick))}

    @torch.no_grad()
    def assembled(
        self, chosen: Mapping[Layer, Choice], factors: Bundles | None, tick: Tick
    ) -> tuple[Draft, dict[str, Any]]:
        some = self.batches[:: ceil_div(len(self.batches), FINISHING_BATCHES) or 1]

        def run(model: nn.Module) -> None:
            for batch in some:
                called(model, batch)
                tick(0.3 / len(some))

        model, changed = self.compressed(self.members, chosen, factors, run)
        if some and changed:
            alone = [layer.name for layer in self.members if layer.kernel and layer.uses == 1]
            model = restored(self.dense, model, alone, some, lambda share: tick(0.3 * share))
        draft, layers, agreement = Draft(), [], Agreement()
        for layer in changed:
            layers.append(self.add_layer(draft, layer, model, factors))
            tick(0.2 / len(changed))
        fields = self.fields(layers, storing.add_tensors(draft, self.stored_tensors(model)))
        # The report is of what will be loaded, after every rounding.
        device = next(self.original.parameters()).device
        loaded = filled(surgery.shared_copy(self.original), draft.network(fields), device)
        for batch in self.aside:
            agreement.compare(self.original, loaded, batch)
            tick(0.2 / len(self.aside))
        rows = [self.row(layer, chosen.get(layer), loaded) for layer in self.members]
        report = self.report(chosen, rows, surgery.parameter_bytes(loaded), agreement)
        return draft, fields | {"report": report}


def _check(model: nn.Module) -> None:
    if any(
        isinstance(module, CompressedModule | torch.jit.ScriptModule) for module in model.modules()
    ):
        raise ArgumentError("The model is already compressed, or scripted. Give the original.")
    for name, tensor in surgery.named_tensors(model).items():
        is_plain = tensor.layout == torch.strided and not tensor.is_quantized
        if nn.parameter.is_lazy(tensor) or tensor.is_meta or not is_plain:
            raise ArgumentError(
                f"{name} has no values, or is sparse or quantized. Give a trained model with "
                "ordinary tensors."
            )
    if not any(parameter.is_floating_point() for parameter in model.parameters()):
        raise ArgumentError("The model has no floating-point parameters. Give a trained model.")
