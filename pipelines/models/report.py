"""What a model's compression achieved, layer by layer."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from tilerank.cards.pages import report_card
from tilerank.pipelines.engine.report import Report
from tilerank.units import count, format_shape, format_size, format_table

_HEADINGS = ["layer", "shape", "before", "after", "blocks"]
HARMED = "Compression has harmed this model"
UNCALIBRATED = (
    "There is no calibration data, so accuracy will suffer, often badly, and it has not been "
    "measured. Pass calibration= (--calibration) with some typical inputs; no labels are needed."
)


@dataclass(frozen=True)
class LayerReport:
    name: str
    shape: tuple[int, ...]
    bytes_before: int
    bytes_after: int
    blocks: int | None = None
    """Along each side. It and `rank` are None for a layer that was left dense."""
    rank: int | None = None
    split: bool = False
    reason: str | None = None
    """Why it was left dense."""
    bits: Sequence[int] | None = None
    """The least and the most of its residual, if it has one. `blocks` then counts its pieces."""


@dataclass(frozen=True, repr=False)
class ModelReport(Report):
    bytes_before: int
    bytes_after: int
    """Of the parameters, in memory."""
    saved_by_rank: int
    saved_by_int8: int
    """What these two leave unexplained went with folded batch normalisation."""
    flops_removed: float | None
    """The share of the linear layers' and convolutions' arithmetic, on the calibration data."""
    agreement: float | None
    """The share of the answers that were set aside whose largest output is the dense model's."""
    output_error: float | None
    """Of the same outputs, relative, in the Frobenius norm."""
    answers: int
    """How many those were."""
    layers: tuple[LayerReport, ...]
    perplexity_before: float | None = None
    perplexity_after: float | None = None
    kl_divergence: float | None = None
    """Of a causal model, on the text that was set aside. The last is in nats a token."""
    parameters: int | None = None
    bytes_stored: int | None = None
    """With `bits`: all of the store but the tokenizer."""
    bytes_in_factors: int | None = None
    gain_from_rank: float | None = None
    """The share of the estimated KL divergence that factors avoid, at the same budget."""

    @property
    def bits(self) -> float | None:
        """For each parameter, in the store."""
        return (
            8 * self.bytes_stored / self.parameters
            if self.bytes_stored and self.parameters
            else None
        )

    @property
    def reduction(self) -> float:
        """The share of the parameters' bytes that went, by any means."""
        return 1 - self.bytes_after / self.bytes_before

    def to_dict(self) -> dict[str, Any]:
        layers = [asdict(layer) for layer in self.layers]
        return {
            **super().to_dict(),
            "layers": layers,
            "reduction": self.reduction,
            "bits": self.bits,
        }

    @property
    def _results(self) -> dict[str, str]:
        means = [f"{self.saved_by_rank / self.bytes_before:.1%} by rank"]
        if self.saved_by_int8:
            means.append(f"{self.saved_by_int8 / self.bytes_before:.1%} by int8")
        found = {
            "parameters": f"{format_size(self.bytes_before)} to {format_size(self.bytes_after)}, "
            f"{self.reduction:.1%} less: {', '.join(means)}"
        }
        if self.bits and self.bytes_stored:
            found["parameters"] = (
                f"{format_size(self.bytes_before)} to {format_size(self.bytes_stored)} stored "
                f"({self.bits:.2f} bits each), and {format_size(self.bytes_after)} loaded"
            )
            found["rank"] = (
                f"factors take {format_size(self.bytes_in_factors or 0)}, and avoid an estimated "
                f"{self.gain_from_rank or 0:.0%} of the divergence"
            )
        if self.perplexity_before and self.perplexity_after:
            found["perplexity"] = (
                f"{self.perplexity_before:.4g} to {self.perplexity_after:.4g} on text set aside, "
                f"with a KL divergence of {self.kl_divergence:.2g}"
            )
        if self.flops_removed is not None:
            found["arithmetic"] = f"{self.flops_removed:.1%} less in the layers"
        if self.output_error is not None:
            same = "" if self.agreement is None else f"{self.agreement:.1%} "
            found["agreement"] = (
                f"{same}on {count(self.answers, 'answer')} set aside; "
                f"the outputs differ by {self.output_error:.2g} of their norm"
            )
        return found

    def _repr_html_(self) -> str:
        return report_card(self, self._results, (_HEADINGS, map(_row, self.layers)))

    def __repr__(self) -> str:
        layers = format_table([_HEADINGS, *map(_row, self.layers)])
        return "\n".join([*layers, super().__repr__()])


def quality_notes(facts: Mapping[str, Any], remedy: str) -> list[str]:
    """A warning if a causal model has been harmed, or nothing is known of that."""
    if "perplexity_after" not in facts:
        return ["Perplexity was not measured. Give more text, so that some can be set aside."]
    rise, divergence = (
        facts["perplexity_after"] / facts["perplexity_before"] - 1,
        facts["kl_divergence"],
    )
    warning = (
        f"{HARMED}: its perplexity changed by {rise:+.0%}, and its KL divergence is "
        f"{divergence:.2g}. It may answer badly, or not at all. {remedy}."
    )
    return [warning] * (rise > 0.2 or divergence > 0.2)


def model_report(report: Report, facts: Mapping[str, Any]) -> ModelReport:
    layers = tuple(LayerReport(**{**f, "shape": tuple(f["shape"])}) for f in facts["layers"])
    notes = *report.notes, *facts["notes"]
    for note in (note for note in notes if note.startswith(HARMED)):
        logging.getLogger("tilerank").warning(note)
    return ModelReport(**{**vars(report), **facts, "layers": layers, "notes": notes})


def _row(layer: LayerReport) -> list[str]:
    form = [f"dense: {layer.reason}"]
    if layer.bits:
        widths = " to ".join(map(str, sorted(set(layer.bits))))
        form = [f"{layer.blocks} × 1, rank {layer.rank}, {widths} bits"]
    elif layer.blocks:
        form = [f"{layer.blocks} × {layer.blocks}, rank {layer.rank}{', split' * layer.split}"]
    sizes = map(format_size, (layer.bytes_before, layer.bytes_after))
    return [layer.name or "(the model)", format_shape(layer.shape), *sizes, *form]
