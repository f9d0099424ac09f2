"""What the streamed and the resident product share: their types, their scale and their checks."""

from cmath import isfinite

import numpy as np

from tilerank.buffers import Array, DType, real_view, scale
from tilerank.cluster.device import Device, Resident
from tilerank.pipelines.engine.casting import cast, does_not_fit
from tilerank.storage.stores.bllr.records import Terms
from tilerank.storage.stores.bllr.store import Block, FactorStore


def factor_dtype(store: FactorStore, work: DType) -> DType:
    """Return the type in which the factors are decoded. Real ones stay real for any operand."""
    return work if store.dtype.kind == "c" else np.finfo(work).dtype


def as_factors_see_it(columns: Array, dtype: DType) -> Array:
    """View complex columns as twice as many real ones, if the factors are real."""
    return columns if dtype.kind == "c" else real_view(columns)


def shift(store: FactorStore) -> int:
    """The power of two to keep out of the factors until the end, lest they leave their range."""
    magnitude = store.header.magnitude
    return magnitude if abs(magnitude) > 24 else 0


def sides(block: Block, shift: int, device: Device) -> tuple[Resident, Resident | None]:
    """Upload L and R of a block Lᵀ R, divided by 2 ** shift. R is None for a dense block."""
    values, exponent = block.values, block.exponent - shift
    if not isinstance(values, Terms):
        return device.upload(scale(values, exponent)).T, None
    np.multiply(values.u, scale(values.s, exponent)[:, None], out=values.u)
    return device.upload(values.u), device.upload(values.v)


def begun(x: Array, shift: int) -> Array:
    """Apply half of the shift to the operand, in place, since its scale may be the opposite one."""
    return scale(x, shift // 2)


def finished(y: Array, x: Array, shift: int, dtype: DType) -> Array:
    """Scale and round the product y of x, and raise if a finite column has overflowed."""
    scale(y, shift - shift // 2)
    # The sum needs no temporary. If it overflows by itself, the closer look finds nothing.
    if not isfinite(y.sum()):
        for column in range(y.shape[1]):
            if not np.isfinite(y[:, column]).all() and np.isfinite(x[:, column]).all():
                raise does_not_fit("A value of the product", y.dtype)
    return cast(y, dtype)
