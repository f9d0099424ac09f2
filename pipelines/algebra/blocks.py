"""Choose the blocks in which elementwise steps read: whole chunks of their costliest operand."""

from collections.abc import Sequence
from math import prod

from tilerank.buffers import Shape
from tilerank.pipelines.engine import costs
from tilerank.storage.core.node import Base, View
from tilerank.storage.core.view import Window

BLOCK = 2**19


def broadcast_part(operand: View[Base], shape: Shape, rows: slice, cols: slice) -> View[Base]:
    """The part of an operand that this part of a result of that shape depends on."""
    (down, across), whole = operand.shape, slice(None)
    return operand[rows if down == shape[0] else whole, cols if across == shape[1] else whole]


def cell(window: Window) -> Shape:
    """The smallest part of a window that is efficient to read, if that is not much to hold."""
    profile = window.base.profile
    is_computed = prod(profile.grain) == 1 < min(profile.request) and prod(profile.request) <= 2**20
    sides = window.orient(profile.request if is_computed else profile.grain)
    down, across = (
        min(n // abs(s.step), len(s)) or 1 for n, s in zip(sides, window.spans, strict=True)
    )
    most = max(4 * BLOCK, profile.workspace // window.dtype.itemsize)
    if down >= across:
        return min(down, max(1, most // across)), across
    return down, min(across, max(1, most // down))


def block_shape(shape: Shape, operands: Sequence[Window]) -> tuple[Shape, Shape, Window]:
    """Return the shape of a block, the shape of the cells that make it up, and the operand that
    decides them."""
    main = max(operands, key=lambda each: (each.size, costs.read_once(each)[1]))
    down, across = cell(main) if main.shape == shape else (1, 1)
    is_crossed = any(each.transposed and min(each.shape) > 1 for each in operands)
    longest = min(BLOCK // down, max(512 if is_crossed else 8192, BLOCK // max(1, shape[0])))
    width = min(shape[1], across * max(1, longest // across)) or 1
    height = min(shape[0], down * max(1, BLOCK // (down * width))) or 1
    return (height, width), (down, across), main
