"""Products with weights of 8 and 4 bits: by PyTorch's packed kernels, or a slab at a time.

Those kernels are private and take bfloat16, so each is checked before its first use. They pay for a
few rows, as in decoding. For more, widening a slab of the weight costs little beside its product.
In decoding, a conversion costs as much as a small product, so a bfloat16 model is spared them.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cache

import torch
from torch import Tensor

from tilerank.storage.stores.bllr.quantized import GROUP

VECTOR = 16
"""The 8-bit kernel reads this many entries at a time, from aligned addresses."""
_FEW_ROWS = 12
_SLAB = 2**20
"""Entries that are widened at a time."""


def as_rows(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the input as a matrix in that dtype, unless the kernels take it as it is."""
    rows = x.reshape(-1, x.shape[-1])
    return rows if _suits(rows) else rows.to(dtype)


def times_int8(x: Tensor, values: Tensor, scale: Tensor) -> Tensor:
    """Return x Wᵀ for a matrix x and an int8 weight W with a scale for each row."""
    is_aligned = not (values.shape[1] % VECTOR or values.data_ptr() % 64)
    if is_aligned and values.is_contiguous() and _suits(x) and _int8_works():
        if x.dtype == scale.dtype == torch.bfloat16:
            return torch._weight_int8pack_mm(x.contiguous(), values, scale)
        return torch._weight_int8pack_mm(_narrowed(x), values, _ones(len(values))) * scale.float()
    return _by_slabs(x, len(values), lambda rows: values[rows]) * scale


def add_times_int8(y: Tensor, x: Tensor, values: Tensor) -> Tensor:
    """Add x Wᵀ to y, for a narrow int8 weight W without scales."""
    if y.dtype == torch.bfloat16:
        return y.add_(times_int8(x, values, _ones(values.shape[0])))
    return y.addmm_(x.to(y.dtype), values.to(y.dtype).T)


def times_int4(x: Tensor, packed: Tensor, groups: Tensor) -> Tensor:
    """Return x Wᵀ for a matrix x and a packed 4-bit weight W.

    `groups` is groups × rows × 2: the step between levels, and the level of code 8.
    """
    if _suits(x) and packed.shape[2] * 2 == int4_band():
        return _int4_kernel(x, packed, groups)
    band = 2 * packed.shape[2]

    def slab(rows: slice) -> Tensor:
        some = packed[rows.start // band : rows.stop // band].mT
        return int4_levels(torch.cat([some & 15, some >> 4], 1).flatten(0, 1), groups[:, rows])

    return _by_slabs(x, groups.shape[1], slab)


def int4_packed(codes: Tensor, band: int) -> Tensor:
    """Pack 4-bit codes as bands × columns × bytes. A byte has a row from each half of its band."""
    low, high = codes.view(-1, 2, band // 2, codes.shape[1]).unbind(1)
    return (low | high << 4).mT.contiguous()


def int4_rows(packed: Tensor, groups: Tensor, rows: Tensor) -> Tensor:
    half = packed.shape[2]
    both, shifts = packed[rows // (2 * half), :, rows % half], 4 * (rows // half % 2)
    return int4_levels(both >> shifts[:, None] & 15, groups[:, rows])


def int4_levels(codes: Tensor, groups: Tensor) -> Tensor:
    steps, middles = groups.float().permute(2, 1, 0)[..., None]
    return torch.addcmul(middles - 8 * steps, codes.unflatten(1, (-1, GROUP)), steps).flatten(1)


@cache
def int4_band() -> int | None:
    """Find how many rows this CPU's 4-bit kernel packs together, or None if it does not work."""
    codes, x = _random(0, 16, (128, 2 * GROUP)).to(torch.uint8), _random(-4, 5, (5, 2 * GROUP))
    groups = _random(1, 4, (2, 128, 2)).bfloat16()
    wanted = x @ int4_levels(codes, groups).T
    for band in (32, 64):
        with suppress(RuntimeError, AttributeError):  # This build lacks the kernel.
            if _agree(_int4_kernel(x, int4_packed(codes, band), groups), wanted):
                return band
    return None


@cache
def _int8_works() -> bool:
    values, x = _random(-127, 128, (37, 128)), _random(-4, 5, (5, 128))
    scale = _random(1, 9, (37,))
    with suppress(RuntimeError, AttributeError):
        found = torch._weight_int8pack_mm(x.bfloat16(), values.to(torch.int8), scale.bfloat16())
        return _agree(found, x @ values.T * scale)
    return False


def _int4_kernel(x: Tensor, packed: Tensor, groups: Tensor) -> Tensor:
    flat = packed.view(groups.shape[1], -1)
    return torch._weight_int4pack_mm_for_cpu(_narrowed(x), flat, GROUP, groups.bfloat16())


def _by_slabs(x: Tensor, rows: int, slab: Callable[[slice], Tensor]) -> Tensor:
    height = max(1, _SLAB * (1 if x.is_cpu else 32) // x.shape[1] // 64) * 64
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    spans = (slice(top, top + height) for top in range(0, rows, height))
    return joined([x @ slab(span).to(x.dtype).T for span in spans])


def joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


def _suits(x: Tensor) -> bool:
    is_few = x.is_cpu and 0 < x.shape[0] <= _FEW_ROWS
    return is_few and x.dtype in (torch.bfloat16, torch.float32) and not x.requires_grad


def _narrowed(x: Tensor) -> Tensor:
    return x.bfloat16().contiguous()


@cache
def _ones(length: int) -> Tensor:
    with torch.inference_mode(False):
        return torch.ones(length, dtype=torch.bfloat16, device="cpu")


def _random(low: int, high: int, shape: tuple[int, ...]) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(low, high, shape, generator=generator, dtype=torch.float32, device="cpu")


def _agree(found: Tensor, wanted: Tensor) -> bool:
    return bool(((found - wanted).abs() <= wanted.abs() / 128).all())
