"""Replacing a model's layers by factors or int8, and what the store and the report say of that."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tilerank.errors import NotFiniteError
from tilerank.pipelines.models.adapter import assembly, storing, surgery
from tilerank.pipelines.models.adapter.agreement import Agreement
from tilerank.pipelines.models.adapter.batches import Batch
from tilerank.pipelines.models.adapter.inventory import Inventory
from tilerank.pipelines.models.adapter.layers import CompressedModule
from tilerank.pipelines.models.adapter.quantizing import quantize
from tilerank.pipelines.models.budget import Budget, usual_flops
from tilerank.pipelines.models.bundles import Bundles
from tilerank.pipelines.models.forms import Choice, Form, Layer, ModelRequest
from tilerank.pipelines.models.report import UNCALIBRATED, LayerReport, quality_notes
from tilerank.pipelines.models.stages import factors_in
from tilerank.storage.stores.bllr.network import Draft, file_digest
from tilerank.storage.stores.group import FORMAT_VERSION

FINISHING_BATCHES = 8
"""The most batches that are used to round the weights to int8 and to correct them."""
_NEW_NAME = re.compile(r"(factors\.\d\.\w+|bias)$")


@dataclass
class Rewriting:
    """What the compression of a model in memory and that of a streamed model have in common."""

    original: nn.Module
    """The model in its own dtypes, which gives the tensors' shapes and the buffers."""
    dense: nn.Module
    """A copy of it in float32, whose modules the inventory holds."""
    request: ModelRequest
    files: Mapping[str, bytes]
    about: Mapping[str, Any]
    """What `hub.description` says of the original."""
    is_calibrated: bool
    traced: Sequence[Batch] = ()
    folded: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.tensors = surgery.named_tensors(self.original)
        self.nbytes = surgery.parameter_bytes(self.original)
        itemsizes = {name: tensor.itemsize for name, tensor in self.tensors.items()}
        self.inventory = Inventory.of(self.dense, self.traced, itemsizes, self.is_calibrated)
        self.members = {member.layer: member for member in self.inventory.members}

    @property
    def layers(self) -> list[Layer]:
        """The layers that could be factored for this request."""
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

    def budget(self) -> Budget:
        """Make the budget for the request, and refuse one that cannot be met."""
        if self.request.has_usual_flops:
            flops = usual_flops(self.request.reduce, self.layers)
            self.request = replace(self.request, reduce_flops=flops)
        (budget := Budget(self.layers, self.request, self.nbytes)).check(self.blocked)
        return budget

    def factored(
        self, layer: Layer, form: Form, bundles: Bundles, suffix: str = ""
    ) -> dict[nn.Module, CompressedModule]:
        name = layer.name + suffix
        shifts = bundles[f"{name}/shifts"] if self.is_calibrated else None
        return assembly.factored(self.members[layer], factors_in(bundles, name), shifts, form.split)

    def compressed(
        self,
        layers: Iterable[Layer],
        chosen: Mapping[Layer, Choice],
        factors: Bundles | None,
        run: Callable[[nn.Module], None],
    ) -> tuple[nn.Module, list[Layer]]:
        """Return a copy of the model with those layers compressed, and the layers that changed.

        `run` gives it typical inputs, for rounding to int8.
        """
        model, changed = surgery.shared_copy(self.dense), {}
        for layer in layers:
            member = self.members[layer]
            if factors and layer in chosen:
                new = self.factored(layer, chosen[layer].form, factors)
            elif self.request.int8:
                new = assembly.wrapped(member)
            else:
                continue
            for name, module in member.modules.items():
                model = surgery.replaced(model, model.get_submodule(name), new[module])
            changed[layer] = new[member.modules[layer.name]]
        if self.request.int8:
            dtypes = {layer: self._dtype(f"{layer.name}.weight") for layer in changed}
            weights = {w: dtypes[layer] for layer, m in changed.items() for w in m.weights}
            quantize(weights, lambda: run(model))
        return model, list(changed)

    def add_layer(
        self, draft: Draft, layer: Layer, model: nn.Module, factors: Bundles | None
    ) -> dict[str, Any]:
        """Store a changed layer, and return its description."""
        module, norms = model.get_submodule(layer.name), f"{layer.name}/norms"
        assert isinstance(module, CompressedModule)
        error, norm = factors[norms] if factors and norms in factors else (0, 1)
        dtype = self._dtype(f"{layer.name}.weight")
        about = storing.add_layer(draft, layer, module, dtype, float(error / (norm or 1)))
        return {"modules": list(self.members[layer].modules), **about}

    def fields(self, layers: list[Any], tensors: list[Any]) -> dict[str, Any]:
        return {
            **{"format": FORMAT_VERSION, "kind": "model", **self.about, "layers": layers},
            "goal": {"reduce": self.request.reduce},
            "parameters": surgery.parameter_shapes(self.original),
            "folded": self.folded,
            "tensors": tensors,
            "files": {name: file_digest(content) for name, content in self.files.items()},
        }

    def _dtype(self, name: str) -> torch.dtype:
        """Return a tensor's original dtype. A new tensor takes that of its module's weight."""
        name = name.lstrip(".")
        return self.tensors[name if name in self.tensors else _NEW_NAME.sub("weight", name)].dtype

    def stored_tensors(self, model: nn.Module) -> dict[str, tuple[Tensor, torch.dtype]]:
        """Return the tensors to store with their dtypes, without the factors that become records.

        Buffers have the values that they had before any pass.
        """
        stand_ins = (m for m in model.modules() if isinstance(m, CompressedModule))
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

    def report(
        self, chosen: Mapping[Layer, Choice], rows: list[LayerReport], size: int, found: Agreement
    ) -> dict[str, Any]:
        """Make the report's fields, from a row for each member and the loaded parameters' bytes."""
        notes = [UNCALIBRATED] * bool(chosen and not self.is_calibrated)
        if not np.isfinite(found.difference):
            raise NotFiniteError("The compressed model gives NaN or infinity. Use model.float().")
        if self.is_calibrated and not found.answers:
            notes.append("Agreement was not measured. Give two batches, so that one is set aside.")
        if found.tokens:
            notes += quality_notes(found.facts(), "Use bits= (--bits), or a lower reduce")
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
        if self.is_calibrated and chosen and spared < 0.99 * self.request.reduce_flops * factorable:
            notes.append(f"reduce_flops={self.request.reduce_flops:g} could not be reached.")
        return {
            "bytes_before": self.nbytes,
            "bytes_after": size,
            "saved_by_rank": sum(layer.nbytes - size for layer, size in by_rank.items()),
            "saved_by_int8": by_int8,
            "flops_removed": spared / flops if self.is_calibrated and flops else None,
            **found.facts(),
            "layers": [asdict(row) for row in rows],
            "notes": notes,
        }

    def row(self, layer: Layer, choice: Choice | None, model: nn.Module) -> LayerReport:
        module, size = model.get_submodule(layer.name), layer.nbytes
        if isinstance(module, CompressedModule):
            factors = module.factors.parameters()
            size = sum(
                p.numel() * (layer.itemsize if p.is_floating_point() else 1) for p in factors
            )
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
