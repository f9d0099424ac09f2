"""A tensor that has a shape, a dtype and a device, and gets values only when they are used."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


class LazyWeight(Tensor):
    """A weight that is formed only when an operation needs its values.

    Since it overrides `__torch_function__`, fused paths such as that of
    `nn.TransformerEncoderLayer` step aside and call the module instead.
    """

    make: Callable[[], Tensor]

    def __new__(
        cls, shape: torch.Size, dtype: torch.dtype, device: torch.device, make: Callable[[], Tensor]
    ) -> LazyWeight:
        lazy = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        lazy.make = make
        return lazy

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = args, kwargs or {}
        if func.__name__ not in ("__get__", "size", "dim", "numel", "is_floating_point"):
            given = tree_map_only(cls, lambda lazy: lazy.make(), given)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*given[0], **given[1])

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda lazy: lazy.make().detach(), (args, kwargs or {}))
        return func(*args, **kwargs)
