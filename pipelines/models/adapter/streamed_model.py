"""A model on disk that is compressed by rank or to int8, as the job sees it, a segment at a time.

Each segment's bundle holds its part of the store, with offsets from its own start.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor, nn

from tilerank.buffers import Array
from tilerank.cluster.executor import Tick
from tilerank.pipelines.models.adapter import calibration, storing, surgery
from tilerank.pipelines.models.adapter.agreement import Agreement
from tilerank.pipelines.models.adapter.checkpoint import NotStreamableError, StoredWeight
from tilerank.pipelines.models.adapter.gradients import Watcher
from tilerank.pipelines.models.adapter.layers import gain, is_transposed
from tilerank.pipelines.models.adapter.loading import filled
from tilerank.pipelines.models.adapter.passes import Passes
from tilerank.pipelines.models.adapter.rewriting import FINISHING_BATCHES, Rewriting
from tilerank.pipelines.models.adapter.segments import StandIns
from tilerank.pipelines.models.adapter.weight import Weight
from tilerank.pipelines.models.bundles import Bundles
from tilerank.pipelines.models.forms import Choice, Layer, ModelRequest
from tilerank.pipelines.models.packing import draft_arrays, store_arrays, stored_draft
from tilerank.pipelines.models.report import LayerReport
from tilerank.pipelines.models.streamed.metrics import FLOAT
from tilerank.storage.core.view import load
from tilerank.storage.stores.bllr.network import Draft
from tilerank.units import ceil_div


class StreamedModel(Rewriting):
    def __init__(
        self,
        passes: Passes,
        request: ModelRequest,
        files: Mapping[str, bytes],
        about: Mapping[str, Any],
    ) -> None:
        self.passes, checkpoint = passes, passes.segments.checkpoint
        if not checkpoint.has_one_dtype:
            raise NotStreamableError(checkpoint.name, "has weights of several dtypes")
        if unused := [w.name for w in checkpoint.weights if w not in passes.segments.reached]:
            raise NotStreamableError(checkpoint.name, f"does not use {unused[0]} for all text")
        dense = checkpoint.pristine
        if tied := checkpoint.parameters.keys() - checkpoint.sizes.keys() - checkpoint.replaced:
            raise NotStreamableError(checkpoint.name, f"ties {min(tied)} to another tensor")
        original = surgery.shared_copy(dense)
        for name, parameter in original.named_parameters():
            values = parameter[0, 0] if name in checkpoint.replaced else parameter
            parameter.data = values.to(checkpoint.stored[name][1]).expand(parameter.shape)
        super().__init__(original, dense, request, files, about, bool(passes.fitting))
        self.named = {layer.name: layer for layer in self.members}

    def within(self, segment: int) -> list[Layer]:
        return [self.named[weight.name] for weight in self.passes.segments.weights[segment]]

    def statistics(
        self,
        segment: int,
        layers: Sequence[Layer],
        runs: Mapping[int, tuple[Bundles | None, Bundles | None]],
        tick: Tick,
    ) -> dict[str, Array]:
        """Collect the statistics of some of a segment's layers, and the gradients at its input.

        `runs` has the inputs and the later gradients of each segment that uses those layers.
        """
        found: dict[str, Array] = {}

        def run(modules: Collection[nn.Module], watcher: Watcher) -> None:
            def observe(weight: StoredWeight, name: str, x: Tensor, y: Tensor) -> None:
                if (module := self.dense.get_submodule(name)) in modules:
                    receive = watcher(module, x.detach(), y.detach())
                    y.register_hook(lambda gradient: receive(gradient / gain(module)))

            for each, given in runs.items():
                gradients = self.passes.backward(
                    each, *given, observe, lambda s: tick(s / len(runs))
                )
                found.update(gradients if each == segment else {})

        members = [replace(self.members[self.named[x.name]], layer=x) for x in layers]
        with self._loaded(segment):
            return calibration.statistics(members, len(self.passes.surveyed), run) | found

    @torch.no_grad()
    def assembled(
        self,
        segment: int,
        chosen: Mapping[Layer, Choice],
        factors: Bundles | None,
        runs: Mapping[int, Bundles | None],
        tick: Tick,
    ) -> dict[str, Array]:
        """Compress a segment's layers, and return its part of the store.

        `runs` has the dense inputs of each segment that uses those layers.
        """
        layers, draft, batches = self.within(segment), Draft(), self.passes.surveyed

        def run(model: nn.Module) -> None:
            stand_ins = {name: model.get_submodule(name) for name in self._modules(segment)}
            for k in range(0, len(batches), ceil_div(len(batches), FINISHING_BATCHES) or 1):
                for each, inputs in runs.items():
                    self.passes.advanced(each, batches[k], k, inputs, stand_ins, tick)

        with self._loaded(segment):
            model, changed = self.compressed(layers, chosen, factors, run)
        own = tuple(f"{name}." for name in self._modules(segment))
        tensors = {n: t for n, t in self.stored_tensors(model).items() if n.startswith(own)}
        described = [self.add_layer(draft, layer, model, factors) for layer in changed]
        part = {"layers": described, "tensors": storing.add_tensors(draft, tensors)}
        rows = [asdict(self.row(layer, chosen.get(layer), model)) for layer in layers]
        return draft_arrays(draft, part | {"rows": rows})

    def stand_ins(self, segment: int, stored: Bundles) -> StandIns:
        """The segment's modules as they will be loaded, after every rounding, but in float32."""
        network = stored_draft(stored)
        fields = self.fields(network.fields["layers"], network.fields["tensors"])
        model = filled(surgery.shared_copy(self.dense), replace(network, fields=fields), "cpu")
        for module in model.modules():
            if isinstance(module, Weight):  # In any other dtype, it will not use integer kernels.
                module.may_round_inputs = module.dtype == torch.float32
        nn.Module.float(model)
        return {name: model.get_submodule(name) for name in self._modules(segment)}

    def finished(
        self, chosen: Mapping[Layer, Choice], parts: Sequence[Bundles], agreement: Agreement
    ) -> dict[str, Array]:
        """Join the segments' metadata, and return all of the store that follows their bytes."""
        draft, layers, tensors, rows = Draft(), [], [], dict[str, LayerReport]()
        for stored in parts:
            network, start = stored_draft(stored), draft.starts[-1]
            for layer in filter(lambda about: about["matrix"], network.fields["layers"]):
                entry, offset = layer["matrix"]["place"]
                layer["matrix"]["place"] = [len(draft.entries) + entry, start + offset]
            layers += network.fields["layers"]
            tensors += [t | {"start": start + t["start"]} for t in network.fields["tensors"]]
            rows |= {row["name"]: LayerReport(**row) for row in network.fields["rows"]}
            draft.entries += network.index.tolist()
            draft.starts = [start + stored.stored_bytes]
        done = tuple(f"{name}." for each in self.members.values() for name in each.modules)
        rest = {n: t for n, t in self.stored_tensors(self.dense).items() if not n.startswith(done)}
        fields = self.fields(layers, tensors + storing.add_tensors(draft, rest))
        size = self.nbytes - sum(row.bytes_before - row.bytes_after for row in rows.values())
        report = self.report(chosen, [rows[name] for name in self.named], size, agreement)
        return store_arrays(draft, fields | {"report": report}, self.files)

    def _modules(self, segment: int) -> list[str]:
        return [name for weight in self.passes.segments.weights[segment] for name in weight.modules]

    @contextmanager
    def _loaded(self, segment: int) -> Iterator[None]:
        """Within this context, `dense` has the values of that segment's weights."""
        absent = {}
        for weight in self.passes.segments.weights.get(segment, ()):
            module: Any = self.dense.get_submodule(weight.name)
            window = weight.window.T if is_transposed(module) else weight.window
            absent[module.weight] = module.weight.data
            module.weight.data = torch.from_numpy(load(window, FLOAT))
        try:
            yield
        finally:
            for parameter, placeholder in absent.items():
                parameter.data = placeholder
