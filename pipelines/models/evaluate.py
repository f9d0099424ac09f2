"""Measure a compressed model beside its original, as `evaluate_model` describes."""

import os
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from tilerank.cluster.progress import Progress
from tilerank.errors import ArgumentError
from tilerank.findings import Findings
from tilerank.pipelines.models.adapter import generating, hub, measuring
from tilerank.pipelines.models.adapter.examples import longest
from tilerank.pipelines.models.adapter.loading import loaded, torch_device
from tilerank.pipelines.models.adapter.scoring import EvaluationTask
from tilerank.pipelines.models.adapter.surgery import parameter_shapes
from tilerank.pipelines.models.samples import Samples
from tilerank.storage.formats.opening import open_network
from tilerank.storage.fs.paths import Location, locate
from tilerank.units import count, format_size, format_table, whole_number

_BATCHES = (1, 8)


@dataclass(frozen=True)
class Figures:
    bytes: int
    peak_memory: int
    latency: dict[int, float]
    """Seconds, by the size of the batch."""
    score: float | None
    tokens_per_second: float | None = None
    """The speed at which a causal model decodes at batch 1."""
    replies: dict[str, str] = field(default_factory=dict)
    """Its greedy answers to a few prompts."""


@dataclass(frozen=True, repr=False)
class Evaluation(Findings):
    original: Figures
    compressed: Figures
    device: str
    agreement: float | None
    """The share of answers with the same largest output, or None if there is a single output."""
    answers: int
    output_error: float
    """The relative error of the outputs, on a few of the batches."""
    metric: str | None
    samples: int
    interval: tuple[float, float] | None
    """The 95% confidence interval of the change in the score."""
    kl_divergence: float | None = None
    """A causal model's divergence from the original, in nats a token, on the same few batches."""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __repr__(self) -> str:
        old, new = self.original, self.compressed
        rows = [[f"on the {self.device.upper()}", "original", "compressed", "change"]]
        for name, a, b in (
            ("bytes", old.bytes, new.bytes),
            ("peak memory", old.peak_memory, new.peak_memory),
        ):
            rows.append([name, format_size(a), format_size(b), f"{b / a - 1:+.1%}"])
        for size, before in old.latency.items():
            times = (f"{1e3 * seconds:.1f} ms" for seconds in (before, new.latency[size]))
            rows.append(
                [f"batch of {size}", *times, f"{before / new.latency[size]:.2f}× the speed"]
            )
        if (was := old.tokens_per_second) and (now := new.tokens_per_second):
            rows.append(
                ["tokens a second", f"{was:.1f}", f"{now:.1f}", f"{now / was:.2f}× the speed"]
            )
        if self.metric and self.interval and old.score is not None and new.score is not None:
            low, high = self.interval
            change = f"{new.score - old.score:+.2f} (95%: {low:+.2f} to {high:+.2f}, "
            change += f"{count(self.samples, 'sample')})"
            rows.append([self.metric, f"{old.score:.2f}", f"{new.score:.2f}", change])
        if self.agreement is not None:
            of = f"of {count(self.answers, 'answer')}"
            rows.append(["agreement", "", f"{self.agreement:.1%}", of])
        rows.append(["output error", "", f"{self.output_error:.2g}", "of their norm"])
        if self.kl_divergence is not None:
            rows.append(["KL divergence", "", f"{self.kl_divergence:.2g}", "nats a token"])
        lines = format_table(rows)
        for prompt, reply in old.replies.items():
            lines += [
                "",
                repr(prompt),
                f"  original    {reply!r}",
                f"  compressed  {new.replies[prompt]!r}",
            ]
        return "\n".join(lines)


def evaluated(
    path: Location,
    data: str | os.PathLike[str],
    original: str | os.PathLike[str] | None,
    samples: int | None,
    device: str,
    progress: bool | None,
) -> Evaluation:
    store, place, given = open_network(locate(path)), torch_device(device), Samples.read(data)
    name = store.fields["source"] if original is None else os.fspath(original)
    if not name:
        raise ArgumentError(f"{path} does not name its original. Pass original= (--original).")
    given = given.part(slice(None if samples is None else whole_number(samples, "samples")))
    compressed, dense = loaded(store.place).to(place), hub.model_of(name).to(place)
    if parameter_shapes(dense) != store.fields["parameters"]:
        raise ArgumentError(
            f"{name} is not the model that {path} holds. Pass original= (--original)."
        )
    if original is None and hub.weights_digest(dense) != store.fields["source_digest"]:
        raise ArgumentError(
            f"The weights that {path} was made from differ from those of {name}. Save the model "
            "that was compressed with save_pretrained, and pass its folder as original= "
            "(--original)."
        )
    task = EvaluationTask(
        given, dense, processor := hub.processor_of(compressed) or hub.processor_of(dense)
    )
    length = (
        measuring.TOKENS if given.are_images else min(measuring.TOKENS, longest(dense, processor))
    )
    batches = [measuring.timed_batch(task.batches[0][1], size, length) for size in _BATCHES]
    models, shown = (measuring.at_its_best(dense, batches[0]), compressed), Progress(progress)
    with shown.stage("evaluate", 2 * len(given.inputs), 0, " samples") as advance:
        (wanted, before), (found, after) = (
            task.run(model, lambda share: advance(share * len(given.inputs))) for model in models
        )
    if progress:
        shown.say("Measuring latency and memory.")
    times = zip(*(measuring.latencies(models, batch) for batch in batches), strict=True)
    old, new = (
        Figures(
            measuring.running_bytes(model),
            measuring.peak_memory(str(source), model is compressed, place, batches[-1]),
            dict(zip(_BATCHES, seconds, strict=True)),
            score.value if score else None,
        )
        for model, source, seconds, score in zip(
            models, (name, store.place), times, (before, after), strict=True
        )
    )
    if task.metric == "perplexity" and (prompts := generating.prompts(given.inputs, processor)):
        rates = generating.decoding_rates(models, processor, next(iter(prompts.values())))
        old, new = (
            replace(
                figures,
                tokens_per_second=rate,
                replies={
                    text: generating.answer(model, processor, p) for text, p in prompts.items()
                },
            )
            for figures, model, rate in zip((old, new), models, rates, strict=True)
        )
    close = task.closeness(*models)
    agreement = float((wanted == found).mean()) if close.choices else None
    return Evaluation(
        *(old, new, "gpu" if place == "cuda" else "cpu", agreement, len(wanted)),
        close.error or 0.0,
        task.metric,
        len(before.counts) if before else len(given.inputs),
        after.change_from(before) if before and after else None,
        close.facts().get("kl_divergence"),
    )
