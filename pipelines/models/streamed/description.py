"""All of a quantized network's store but its pieces: its metadata, report and small tensors."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from itertools import accumulate, chain
from typing import Any

from tilerank.buffers import Array, Shape
from tilerank.pipelines.models.adapter import storing
from tilerank.pipelines.models.adapter.quantized import loaded_bytes
from tilerank.pipelines.models.adapter.segments import Segments
from tilerank.pipelines.models.packing import store_arrays
from tilerank.pipelines.models.report import LayerReport, quality_notes
from tilerank.pipelines.models.streamed.budget import BitBudget, RowPiece, cut_into_pieces
from tilerank.storage.stores.bllr.grid import BlockGrid
from tilerank.storage.stores.bllr.network import Draft, file_digest
from tilerank.storage.stores.bllr.quantized import layout
from tilerank.storage.stores.bllr.writing import overhead
from tilerank.storage.stores.group import QUANTIZED_VERSION

_COUNTED = ("config.json", "generation_config.json")
"""The loose files that are not the tokenizer's."""


class Description:
    def __init__(self, segments: Segments, bits: float, files: Mapping[str, bytes]) -> None:
        self.segments = segments
        self.checkpoint = segments.checkpoint
        self.bits = bits
        self.files = files
        self.about: Mapping[str, Any] = {}
        """What `hub.description` says of the original."""
        self.pieces: dict[int, list[RowPiece]] = {}
        for segment, weights in segments.weights.items():
            first, own = sum(map(len, self.pieces.values())), self.pieces.setdefault(segment, [])
            for weight in weights:
                own += cut_into_pieces(weight.name, weight.window, first + len(own))
        self.every = list(chain(*self.pieces.values()))
        self.parameters = sum(count for count, _ in self.checkpoint.sizes.values())

    def budget(self) -> BitBudget:
        """Make the budget, with room for metadata that has the longest possible numbers."""
        fields = self._fields({piece.number: (8, 32) for piece in self.every}, {}, 0.0)
        tensors = {t: (name, dtype) for name, (t, dtype) in self.checkpoint.others().items()}
        fixed = sum(
            t.numel() * dtype.itemsize + len(name) + 90 + 12 * t.ndim
            for t, (name, dtype) in tensors.items()
        )
        fixed += len(json.dumps(fields, separators=(",", ":"))) + 40 * len(self.every) + 1500
        fixed += len(json.dumps(self.checkpoint.name)) + sum(
            len(self.files.get(name, b"")) for name in _COUNTED
        )
        fixed += overhead(BlockGrid((0, 1), (0, 1)), None, int(self.bits * self.parameters / 8))
        return BitBudget(self.bits, self.parameters, self.every, fixed)

    def arrays(
        self, chosen: Mapping[int, Shape], quality: Mapping[str, Any], rank_gain: float
    ) -> dict[str, Array]:
        draft, fields = Draft(), self._fields(chosen, quality, rank_gain)
        draft.starts = [sum(layout(p.shape, *chosen[p.number]).itemsize for p in self.every)]
        fields["tensors"] = storing.add_tensors(draft, self.checkpoint.others())
        return store_arrays(draft, fields, self.files)

    def _fields(
        self, chosen: Mapping[int, Shape], quality: Mapping[str, Any], rank_gain: float
    ) -> dict[str, Any]:
        sizes = [layout(piece.shape, *chosen[piece.number]).itemsize for piece in self.every]
        starts, layers, rows = [*accumulate(sizes, initial=0)], [], []
        loaded = 0
        for segment, weights in self.segments.weights.items():
            for weight in weights:
                own = [piece for piece in self.pieces[segment] if piece.layer == weight.name]
                shape = self.checkpoint.parameters[f"{weight.name}.weight"]
                layers.append(
                    {
                        "modules": list(weight.modules),
                        "shape": shape,
                        "dtype": str(weight.dtype).removeprefix("torch."),
                        "split": False,
                        "matrix": None,
                        "inputs": weight.window.shape[1],
                        "pieces": [[p.shape[0], *chosen[p.number], starts[p.number]] for p in own],
                    }
                )
                before = weight.window.size * weight.dtype.itemsize
                after = sum(sizes[p.number] for p in own)
                loaded += sum(loaded_bytes(p.shape, *chosen[p.number], weight.dtype) for p in own)
                widths, ranks = zip(*(chosen[piece.number] for piece in own), strict=True)
                row = LayerReport(weight.name, tuple(shape), before, after, len(own), max(ranks))
                rows.append(asdict(row) | {"bits": [min(widths), max(widths)]})
        before = sum(count * size for count, size in self.checkpoint.sizes.values())
        others = before - sum(w.window.size * w.dtype.itemsize for w in self.checkpoint.weights)
        residuals = sum(layout(p.shape, chosen[p.number][0], 0).itemsize for p in self.every)
        report = {
            "bytes_before": before,
            "bytes_after": others + loaded,
            **{"saved_by_rank": 0, "saved_by_int8": 0, "flops_removed": None, **quality},
            "parameters": self.parameters,
            "bytes_in_factors": starts[-1] - residuals,
            "gain_from_rank": round(rank_gain, 4),
            "layers": rows,
            "notes": quality_notes(quality, "Ask for more bits"),
        }
        return {
            **{"format": QUANTIZED_VERSION, "kind": "model", **self.about, "layers": layers},
            **{"goal": {"bits": self.bits}, "parameters": self.checkpoint.parameters, "folded": {}},
            "files": {name: file_digest(content) for name, content in self.files.items()},
            "report": report,
        }


def tokenizer_bytes(files: Mapping[str, bytes]) -> int:
    return sum(len(content) for name, content in files.items() if name not in _COUNTED)
