"""What a group's metadata says of a matrix of factors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilerank.buffers import DType
from tilerank.errors import FormatError
from tilerank.storage.core.source import numeric_dtype
from tilerank.storage.fs.folder import Folder
from tilerank.storage.stores.bllr.grid import BlockGrid
from tilerank.storage.stores.group import FORMAT_VERSION, digest_of, read_fields
from tilerank.storage.stores.manifest import METADATA, damaged

FACTORS, INDEX, ORDERS = "factors", "index", ("row_order", "column_order")


@dataclass(frozen=True)
class Header:
    grid: BlockGrid
    dtype: DType
    """The dtype of the matrix that was compressed."""
    symmetric: bool
    error: float
    """The relative error in the Frobenius norm."""
    magnitude: int
    """About the base-2 logarithm of the matrix's norm."""
    goal: Mapping[str, float]
    members: Mapping[str, str]
    """The digest of each array."""
    place: Sequence[int] = (0, 0)
    """The matrix's first index entry and first byte, since a network's layers share the arrays."""
    estimated: bool = False
    """Whether the error is an estimate, since not every entry was visited."""
    cholesky: Mapping[str, Any] | None = None
    """What is known of K, if the blocks are those of Lᵀ for K = L Lᴴ. The error is then K's."""

    def fields(self) -> dict[str, Any]:
        optional = {"estimated": self.estimated, "cholesky": self.cholesky}
        return {name: value for name, value in optional.items() if value} | {
            "format": FORMAT_VERSION,
            "kind": "bllr-cholesky" if self.cholesky else "bllr",
            "dtype": self.dtype.name,
            "row_edges": self.grid.row_edges,
            "column_edges": self.grid.col_edges,
            "symmetric": self.symmetric,
            "error": self.error,
            "magnitude": self.magnitude,
            "goal": dict(self.goal),
            "members": dict(self.members),
        }

    @property
    def digest(self) -> str:
        return digest_of(self.fields() | ({"place": self.place} if any(self.place) else {}))

    @staticmethod
    def read(folder: Folder, layer: str | None = None) -> Header:
        """Read the header of a matrix, or of one layer of a network."""
        fields = read_fields(folder)
        if fields["kind"] == "model":
            fields = {**_layer(folder, fields, layer), "members": fields["members"]}
        try:
            grid = BlockGrid(tuple(fields["row_edges"]), tuple(fields["column_edges"]))
            facts = [fields[n] for n in ("symmetric", "error", "magnitude", "goal", "members")]
            facts += [fields.get("place", (0, 0)), "estimated" in fields, fields.get("cholesky")]
            return Header(grid, numeric_dtype(fields["dtype"]), *facts)
        except (KeyError, TypeError):
            raise damaged(folder, f"{METADATA} lacks a field") from None


def _layer(folder: Folder, fields: Mapping[str, Any], name: str | None) -> dict[str, Any]:
    layers = {n: one["matrix"] for one in fields["layers"] if one["matrix"] for n in one["modules"]}
    if name not in layers:
        listed = ", ".join(list(layers)[:5]) + ", ..." * (len(layers) > 5) or "none"
        raise FormatError(
            f"{folder} is a compressed model: load it with tr.load_model. To open the factors of "
            f"one layer, give its name as key= (--key). Its floating-point factors: {listed}."
        )
    return {**layers[name], "symmetric": False, "goal": fields["goal"]}
