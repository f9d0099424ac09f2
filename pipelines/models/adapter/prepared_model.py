"""The model that is being compressed, as the job sees it: arrays in, and arrays out."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from tilerank.buffers import Array
from tilerank.cluster.executor import Tick
from tilerank.errors import ArgumentError, NotFiniteError
from tilerank.pipelines.models.adapter import assembly, calibration, hub, storing, surgery, trial
from tilerank.pipelines.models.adapter.agreement import Agreement
from tilerank.pipelines.models.adapter.batches import Batch, parted, tensors
from tilerank.pipelines.models.adapter.folding import folded
from tilerank.pipelines.models.adapter.inventory import Inventory
from tilerank.pipelines.models.adapter.layers import Compressed
from tilerank.pipelines.models.adapter.quantizing import quantize
from tilerank.pipelines.models.adapter.restoring import restored
from tilerank.pipelines.models.bundles import Bundles
from tilerank.pipelines.models.forms import Choice, Form, Layer, ModelRequest
from tilerank.pipelines.models.report import UNCALIBRATED, LayerReport, quality_notes
from tilerank.pipelines.models.stages import factors_in
from tilerank.storage.stores.bllr.network import Draft, Network, file_digest
from tilerank.storage.stores.group import FORMAT_VERSION
from tilerank.units import ceil_div

_ASIDE, _TRIED = 10, 6
"""One sample in so many judges the result. Of the rest, one in so many tries out the layers."""
_FINISHING_BATCHES = 8
_NEW_NAME = re.compile(r"(factors\.\d\.\w+|bias)$")


class PreparedModel:
    def __init__(
        self, model: nn.Module, batches: list[Batch], request: ModelRequest, files: dict[str, bytes]
    ) -> None:
        self.request, self.files, self.about = request, files, hub.description(model)
        _check(model)
        self.original, self.everything = surgery.twin(model), batches
        self.tensors = surgery.named_tensors(self.original)
        self.nbytes = surgery.parameter_bytes(self.original)
        self.dense, self.folded = surgery.twin(self.original), dict[str, str]()
        surgery.widen(self.dense)
        self.batches, self.aside = parted(self.dense, batches, _ASIDE)
        self.fitted, self.tried = parted(self.dense, self.batches, _TRIED)
        if batches:
            self.dense, self.folded = folded(self.dense, self.batches[0])
        itemsizes = {name: tensor.itemsize for name, tensor in self.tensors.items()}
        self.inventory = Inventory.of(self.dense, self.batches, itemsizes)
        self.members = {member.layer: member for member in self.inventory.members}

    @property
    def layers(self) -> list[Layer]:
        """Those that could be factored."""
        request = self.request
        wanted = request.reduce or request.reduce_flops
        return [layer for layer in self.members if wanted and layer.forms(request.blocks)]

    @property
    def blocked(self) -> str:
        """A sentence on the largest weight that cannot be factored, if there is one."""
        sizes = {n: self.tensors[path].nbytes for n, (path, _) in self.inventory.others.items()}
        if not sizes:
            return ""
        name = max(sizes, key=sizes.__getitem__)
        return (
            f" Weights with {sum(sizes.values()) / self.nbytes:.0%} of the bytes cannot be; the "
            f"largest is {name}: {self.inventory.others[name][1]}."
        )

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
        return calibration.statistics(self.dense, self.fitted, members, tick)

    def effects(
        self, trials: Sequence[tuple[Layer, Form]], survey: Bundles, tick: Tick
    ) -> dict[str, Array]:
        stand_ins = [self._factored(layer, form, survey, f"/{form}") for layer, form in trials]
        return {"effects": np.array(trial.effects(self.dense, self.tried, stand_ins, tick))}

    def _factored(
        self, layer: Layer, form: Form, bundles: Bundles, suffix: str = ""
    ) -> dict[nn.Module, Compressed]:
        name = layer.name + suffix
        shifts = bundles[f"{name}/shifts"] if self.batches else None
        return assembly.factored(self.members[layer], factors_in(bundles, name), shifts, form.split)

    def assembled(
        self, chosen: Mapping[Layer, Choice], factors: Bundles | None, tick: Tick
    ) -> tuple[Draft, Network, dict[str, bytes]]:
        model, changed = self._compressed(chosen, factors, lambda fraction: tick(0.3 * fraction))
        draft, layers = Draft(), []
        for layer in changed:
            module = model.get_submodule(layer.name)
            assert isinstance(module, Compressed)
            error, norm = factors[f"{layer.name}/norms"] if factors and layer in chosen else (0, 1)
            dtype = self._dtype(f"{layer.name}.weight")
            about = storing.add_layer(draft, layer, module, dtype, float(error / (norm or 1)))
            layers.append({"modules": list(self.members[layer].modules), **about})
            tick(0.2 / len(changed))
        parameters = self.original.named_parameters(remove_duplicate=False)
        fields = {"format": FORMAT_VERSION, "kind": "model", **self.about, "layers": layers}
        fields |= {
            "goal": {"reduce": self.request.reduce},
            "parameters": {name: list(parameter.shape) for name, parameter in parameters},
            "folded": self.folded,
            "tensors": storing.add_tensors(draft, self._tensors(model)),
            "files": {name: file_digest(content) for name, content in self.files.items()},
        }
        # The report is of what will be loaded, after every rounding.
        device = next(self.original.parameters()).device
        loaded = storing.filled(surgery.twin(self.original), draft.network(fields), device)
        report = self._report(loaded, chosen, lambda fraction: tick(0.2 * fraction))
        return draft, draft.network(fields | {"report": report}), self.files

    def _compressed(
        self, chosen: Mapping[Layer, Choice], factors: Bundles | None, tick: Tick
    ) -> tuple[nn.Module, list[Layer]]:
        model, changed = surgery.twin(self.dense), {}
        for layer, member in self.members.items():
            if factors and layer in chosen:
                new = self._factored(layer, chosen[layer].form, factors)
            elif self.request.int8:
                new = assembly.wrapped(member)
            else:
                continue
            for name, module in member.modules.items():
                model = surgery.replaced(model, model.get_submodule(name), new[module])
            changed[layer] = new[member.modules[layer.name]]
        some = self.batches[:: ceil_div(len(self.batches), _FINISHING_BATCHES) or 1]
        if self.request.int8:
            dtypes = {layer: self._dtype(f"{layer.name}.weight") for layer in changed}
            weights = {w: dtypes[layer] for layer, m in changed.items() for w in m.weights}
            quantize(model, weights, some, tick)
        if some and changed:
            alone = [layer.name for layer in self.members if layer.kernel and layer.uses == 1]
            model = restored(self.dense, model, alone, some, tick)
        return model, list(changed)

    def _dtype(self, name: str) -> torch.dtype:
        """A new tensor takes that of its module's weight."""
        name = name.lstrip(".")
        return self.tensors[name if name in self.tensors else _NEW_NAME.sub("weight", name)].dtype

    def _tensors(self, model: nn.Module) -> dict[str, tuple[Tensor, torch.dtype]]:
        """All but the factors that are records. Buffers are as they were before any pass."""
        stand_ins = (m for m in model.modules() if isinstance(m, Compressed))
        records = {w.values for m in stand_ins for w in m.weights if w.scale is None}
        found: dict[str, tuple[Tensor, torch.dtype]] = {}
        for name, tensor in surgery.named_tensors(model).items():
            if isinstance(tensor, nn.Parameter) and tensor not in records:
                found[name] = (
                    tensor,
                    self._dtype(name) if tensor.is_floating_point() else tensor.dtype,
                )
            elif not isinstance(tensor, nn.Parameter) and name in self.tensors:
                found[name] = self.tensors[name], self.tensors[name].dtype
        return found

    @torch.no_grad()
    def _report(
        self, model: nn.Module, chosen: Mapping[Layer, Choice], tick: Tick
    ) -> dict[str, Any]:
        agreement, notes = Agreement(), [UNCALIBRATED] * bool(chosen and not self.batches)
        for batch in self.aside:
            agreement.compare(self.original, model, batch)
            tick(1 / len(self.aside))
        if not np.isfinite(agreement.difference):
            raise NotFiniteError("The compressed model gives NaN or infinity. Use model.float().")
        if self.batches and not self.aside:
            notes.append("Agreement was not measured. Give two batches, so that one is set aside.")
        if agreement.tokens:
            notes += quality_notes(agreement.facts(), "Use bits= (--bits), or a lower reduce")
        rows = [self._row(layer, chosen.get(layer), model) for layer in self.members]
        by_rank = {layer: layer.factor_bytes(c.form, c.rank) for layer, c in chosen.items()}
        pairs = zip(self.members, rows, strict=True)
        by_int8 = sum(by_rank.get(layer, layer.nbytes) - row.bytes_after for layer, row in pairs)
        for name, (path, reason) in self.inventory.others.items():
            weight = self.tensors[path]
            rows.append(
                LayerReport(name, tuple(weight.shape), weight.nbytes, weight.nbytes, reason=reason)
            )
        spared = sum(
            layer.flops - layer.factor_flops(c.form, c.rank) for layer, c in chosen.items()
        )
        flops = sum(layer.flops for layer in self.members)
        factorable = sum(layer.flops for layer in self.layers)
        if self.batches and chosen and spared < 0.99 * self.request.reduce_flops * factorable:
            notes.append(f"reduce_flops={self.request.reduce_flops:g} could not be reached.")
        return {
            "bytes_before": self.nbytes,
            "bytes_after": surgery.parameter_bytes(model),
            "saved_by_rank": sum(layer.nbytes - size for layer, size in by_rank.items()),
            "saved_by_int8": by_int8,
            "flops_removed": spared / flops if self.batches and flops else None,
            **agreement.facts(),
            "layers": [asdict(row) for row in rows],
            "notes": notes,
        }

    def _row(self, layer: Layer, choice: Choice | None, model: nn.Module) -> LayerReport:
        module, size = model.get_submodule(layer.name), layer.nbytes
        if isinstance(module, Compressed):
            size = surgery.parameter_bytes(module.factors)
            size += layer.biases * layer.outputs * layer.itemsize * bool(choice)
        shape = tuple(self.members[layer].modules[layer.name].weight.shape)
        if choice:
            form = choice.form
            return LayerReport(
                layer.name, shape, layer.nbytes, size, form.blocks, choice.rank, form.split
            )
        reason = "other layers lose less for the same saving"
        if not layer.forms(self.request.blocks):
            blocks = self.request.blocks
            reason = f"it cannot be cut into {blocks} × {blocks} blocks that save bytes"
            reason = reason if blocks else "it is too small for factors to save bytes"
        elif layer not in self.layers:
            reason = "no reduction by rank was asked for"
        return LayerReport(layer.name, shape, layer.nbytes, size, reason=reason)


def _check(model: nn.Module) -> None:
    if any(isinstance(module, Compressed | torch.jit.ScriptModule) for module in model.modules()):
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
