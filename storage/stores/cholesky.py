"""A dense Cholesky factor: an array for each diagonal block and each below it (docs/format.md)."""

from collections.abc import Sequence

from tilerank.buffers import Array, DType
from tilerank.storage.core.grid import as_slice, overlaps
from tilerank.storage.core.source import ReadProfile, Source
from tilerank.storage.core.view import View, Window, read_into
from tilerank.storage.fs.paths import Place
from tilerank.storage.stores.group import Group
from tilerank.storage.stores.sparse import with_labels


def member_name(number: int) -> str:
    return f"{'below' if number % 2 else 'diagonal'}-{number // 2}"


def open_cholesky(place: Place) -> Window:
    members = (group := Group(place)).members
    blocks = [View.of(members[member_name(number)]) for number in range(len(members))]
    source = LowerTriangle(group.fields["shape"][0], blocks[0].dtype, blocks)
    source.name, source.paths = str(place), (place,)
    source.key = str(place), tuple(group.fields["members"].values())
    return with_labels(View.of(source), group)


class LowerTriangle(Source):
    """The block columns of a factor that exist so far.

    `blocks` has each column's diagonal block, followed by the part below that.
    """

    def __init__(self, size: int, dtype: DType, blocks: Sequence[Window]) -> None:
        self.width = blocks[0].shape[1] if blocks else 0
        self.shape = size, min(size, (len(blocks) + 1) // 2 * self.width)
        self.children, self.dtype = tuple(blocks), dtype
        self.name, self.key = "the Cholesky factor", object()
        self.profile = blocks[0].base.profile if blocks else ReadProfile((1, 1), (1, 1))

    def identity(self) -> str:
        """Include the blocks only for a stored factor. Only the driver can identify a job's own."""
        return ascii(["lower", *(block.base.identity() for block in self.children if self.paths)])

    def read_into(self, rows: range, cols: range, out: Array, workspace: Array) -> None:
        for number, inside, across in overlaps(cols, self.width):
            top = number * self.width
            done = len(range(rows.start, min(top, rows.stop), rows.step))
            out[:done, across] = 0
            for block in self.children[2 * number : 2 * number + 2]:
                rest = rows[done:]
                own = range(rest.start - top, min(rest.stop - top, block.shape[0]), rows.step)
                place = out[done : done + len(own), across]
                read_into(block[as_slice(own), as_slice(inside)], place, workspace)
                done, top = done + len(own), top + block.shape[0]
