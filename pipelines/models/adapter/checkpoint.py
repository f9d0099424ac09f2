"""A causal language model whose weights stay in their safetensors shards."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from tilerank.buffers import pieces
from tilerank.errors import ArgumentError, FormatError, NotFiniteError, NotFoundError
from tilerank.pipelines.models.adapter import hub
from tilerank.pipelines.models.adapter.inventory import obstacle
from tilerank.pipelines.models.adapter.layers import is_transposed
from tilerank.pipelines.models.adapter.surgery import named_tensors, parameter_shapes, shared_copy
from tilerank.pipelines.models.streamed.metrics import FLOAT
from tilerank.storage.core.view import Window, load
from tilerank.storage.formats.files import safetensors
from tilerank.storage.formats.files.stream import Stream
from tilerank.storage.formats.reading import Reading

SLAB = 2**21
"""Entries of a weight that are read at a time."""
_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}


class NotStreamableError(ArgumentError):
    """The model cannot be streamed. Without `bits=` this is caught, and it is loaded whole."""

    def __str__(self) -> str:
        return (
            "bits= (--bits) compresses a causal language model one block at a time, and "
            f"{' '.join(self.args)}. Use reduce= or int8=True (--reduce, --int8) instead."
        )


@dataclass(frozen=True, eq=False)
class StoredWeight:
    """A linear layer's or an embedding's weight in the shards, with the modules that share it."""

    modules: dict[str, Any]
    window: Window
    """Outputs × inputs, or tokens × width."""
    dtype: torch.dtype

    @property
    def name(self) -> str:
        return next(iter(self.modules))


class ModelCheckpoint:
    def __init__(self, given: str | os.PathLike[str]) -> None:
        """Read only the metadata. The model's parameters have no values until `fill` is called."""
        self.name, kind, config = hub.located(given)
        if not hasattr(kind, "generate") or config.is_encoder_decoder:
            raise NotStreamableError(self.name, "is not a causal language model")
        if getattr(config, "quantization_config", None):
            raise _quantized(self.name)
        declared = config.dtype
        with register_module_parameter_registration_hook(_on_meta), hub.quiet():  # type: ignore[arg-type]
            self.model: Any = kind._from_config(config, dtype=torch.float32)
        self.model.eval().requires_grad_(False).name_or_path = self.name
        if settings := hub.file_of(self.name, "generation_config.json"):
            with suppress(OSError, ValueError), hub.quiet():  # As in `from_pretrained`.
                self.model.generation_config = type(self.model.generation_config).from_pretrained(
                    settings.parent
                )
        self.shards = _shards(self.name)
        self.stored, aliases = dict[str, tuple[Window, torch.dtype]](), defaultdict(list)
        for name, tensor in self.model.state_dict(keep_vars=True).items():
            aliases[tensor].append(name)
        renamed = hub.renaming(self.model)
        tensors = {
            name: (key, path, about)
            for path in self.shards
            for key, about in safetensors.header(Stream(path))[0].items()
            for name in (renamed(key), key)
        }
        for tensor, names in aliases.items():
            self.stored |= dict.fromkeys(names, self._found(names, tensor, tensors))
        self.weights = list(self._weights())
        self.replaced = {f"{name}.weight" for each in self.weights for name in each.modules}
        self.parameters = parameter_shapes(self.model)
        self.sizes = {
            n: (p.numel(), self.stored[n][1].itemsize) for n, p in self.model.named_parameters()
        }
        dtypes = {self.stored[name][1] for name in self.parameters}
        self.has_one_dtype = len(dtypes | {declared} - {None}) == 1
        self.model.config.dtype = self.weights[0].dtype if self.weights else None

    def others(self) -> dict[str, tuple[Tensor, torch.dtype]]:
        """Every tensor that is stored as it is, with the dtype that it has in the checkpoint."""
        found = named_tensors(self.model).items()
        dtypes = {name: dtype for name, (_, dtype) in self.stored.items()}
        return {n: (t, dtypes.get(n, t.dtype)) for n, t in found if n not in self.replaced}

    def other_bytes(self) -> int:
        """Return the bytes that the tensors of `others` take in float32."""
        return 4 * sum(tensor.numel() for tensor in {t for t, _ in self.others().values()})

    def fill(self) -> None:
        """Read the small tensors. Each large weight becomes a broadcast NaN, to save memory."""
        made: dict[Tensor, Tensor] = {}
        for name, old in self.model.state_dict(keep_vars=True).items():
            if old not in made:
                new = torch.tensor(torch.nan).expand(old.shape)
                if name not in self.replaced:
                    new = (
                        torch.from_numpy(load(self.stored[name][0]))
                        .reshape(old.shape)
                        .to(old.dtype)
                    )
                made[old] = nn.Parameter(new, False) if isinstance(old, nn.Parameter) else new
            prefix, _, key = name.rpartition(".")
            setattr(self.model.get_submodule(prefix), key, made[old])
        self.pristine = shared_copy(self.model)
        """A copy of the model whose forward methods `Segments` does not replace."""

    def digest(self) -> str:
        """What `hub.weights_digest` would give for the loaded model."""
        hasher = xxhash.xxh3_128()
        for name in sorted(self.parameters):
            window = self.stored[name][0]
            for piece in pieces(window.shape, SLAB):
                hasher.update((values := load(window[piece], FLOAT)).data)
                if not np.isfinite(values).all():
                    raise NotFiniteError(f"{name} holds NaN or infinity. Check the model.")
        return hasher.hexdigest()

    def _found(
        self, names: list[str], like: Tensor, tensors: Mapping[str, tuple[str, Path, Any]]
    ) -> tuple[Window, torch.dtype]:
        """Find the window and the dtype of the tensor that has those names in the model.

        A checkpoint of the base model lacks their prefix.
        """
        bare = (name.removeprefix(f"{self.model.base_model_prefix}.") for name in names)
        keys = [name for name in dict.fromkeys((*names, *bare)) if name in tensors]
        if not keys:
            cause = f"lacks {names[0]}, or stores it in parts, as most mixtures of experts do"
            raise NotStreamableError(self.name, cause)
        (window, dtype), *others = (self._opened(like, *tensors[key]) for key in keys)
        for (other, _), piece in product(others, pieces(window.shape, SLAB)):
            if not np.array_equal(load(window[piece]), load(other[piece])):
                raise NotStreamableError(
                    self.name, f"ties {' to '.join(keys)}, whose values differ"
                )
        return window, dtype

    def _opened(self, like: Tensor, key: str, path: Path, about: Any) -> tuple[Window, torch.dtype]:
        if like.is_floating_point() and about.get("dtype") not in _DTYPES:
            raise _quantized(self.name)
        if about.get("shape") != list(like.shape) or not like.ndim:
            raise NotStreamableError(self.name, f"stores {key} with the shape {about.get('shape')}")
        window = safetensors.open_safetensors(path, Reading(key, flatten=True)).window
        return window, _DTYPES.get(about["dtype"], like.dtype)

    def _weights(self) -> Iterator[StoredWeight]:
        users: dict[Tensor, dict[str, Any]] = defaultdict(dict)
        for name, module in self.model.named_modules():
            if (
                isinstance(weight := getattr(module, "weight", None), nn.Parameter)
                and weight.ndim == 2
            ):
                users[weight][name] = module
        for modules in users.values():
            turns = {is_transposed(module) for module in modules.values()}
            if len(turns) == 1 and not any(obstacle(m, "weight") for m in modules.values()):
                window, dtype = self.stored[f"{next(iter(modules))}.weight"]
                yield StoredWeight(modules, window.T if turns.pop() else window, dtype)


def _on_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
    """Move a new parameter to the meta device. Buffers keep the values that the model computes."""
    return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), False)


def _shards(name: str) -> list[Path]:
    if whole := hub.file_of(name, "model.safetensors"):  # transformers prefers it too.
        return [whole]
    if not (index := hub.file_of(name, "model.safetensors.index.json")):
        raise NotStreamableError(name, "has no model.safetensors; save_pretrained writes one")
    found = {n: hub.file_of(name, n) for n in sorted({*safetensors.shards_of(index).values()})}
    if missing := [shard for shard, path in found.items() if not path]:
        raise NotFoundError(f"{name} lacks its shard {missing[0]}. Copy the whole checkpoint.")
    return [path for path in found.values() if path]


def _quantized(name: str) -> FormatError:
    return FormatError(f"{name} is already quantized. Give the original, in floating point.")
