"""Compressed networks beside the dense one, plain block SVD and int8 alone.

    python benchmarks/models.py --data DIR [MODEL[:ROW,ROW] ...] [--cache DIR]

DIR holds sst2/ and conll/ with calib.tsv and dev.tsv, wikitext2/ with calib.txt and dev.txt, and
imagenet/ with the folders calib and dev. docs/performance.md has the method and the figures.
"""

import argparse
import tempfile
import warnings
from pathlib import Path

import torch
from finetune import finetuned
from targets import judge

import tilerank as tr
from tilerank.pipelines.models.adapter import hub, measuring
from tilerank.pipelines.models.adapter.scoring import EvaluationTask
from tilerank.pipelines.models.samples import Samples
from tilerank.units import MiB

ROWS = {
    **{str(percent): {"reduce": percent / 100} for percent in range(10, 90, 10)},
    "blocks-2": {"blocks": 2},
    "blocks-4": {"blocks": 4},
    "plain": {"blocks": 2, "calibration": None},
    "int8": {"reduce": 0, "int8": True},
    "10-int8": {"reduce": 0.1, "int8": True},
}
TEXT = "30,40,blocks-2,blocks-4,plain,int8"
MODELS = {
    "bert-sst2": (None, "sst2/{}.tsv", TEXT),
    "bert-ner": ("dslim/bert-base-NER", "conll/{}.tsv", TEXT),
    "distilbert": (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "sst2/{}.tsv",
        TEXT,
    ),
    "resnet": ("microsoft/resnet-50", "imagenet/{}", "20,40,10-int8,plain,int8"),
    "distilgpt2": ("distilbert/distilgpt2", "wikitext2/{}.txt", "10,20,30,plain,int8"),
}
_TEXT_TARGETS = {"30": (0.8, 1.3), "blocks-2": (0.8, None)}
TARGETS = {
    **dict.fromkeys(("bert-sst2", "bert-ner", "distilbert"), _TEXT_TARGETS),
    "resnet": {"20": (0.5, None), "40": (5, None), "10-int8": (0.5, 1.5)},
}
"""By row: the most points to lose, and the least speed."""
LINES = {"bert-ner": 3, "distilgpt2": 4}
"""Of these, one line in so many is scored."""


def compare(case, rows, arguments, folder):
    name, data, usual = MODELS[case]
    calibration, scored = (arguments.data / data.format(split) for split in ("calib", "dev"))
    name = name or finetuned(calibration, arguments.cache / case)
    original = hub.model_of(name)
    samples = Samples.read(scored).part(slice(None, None, LINES.get(case, 1)))
    task = EvaluationTask(samples, original, hub.processor_of(original))
    batches = [measuring.timed_batch(task.batches[0][1], size) for size in (1, 8)]
    dense = measuring.at_its_best(original, batches[0])
    wanted, before = task.run(dense)
    size = measuring.running_bytes(original)
    print(f"{case}: {size / MiB:.0f} MiB, {task.metric} {before.value:.2f} on {len(before.counts)}")
    for row in (rows or usual).split(","):
        options = {"calibration": calibration, "overwrite": True, "progress": False} | ROWS[row]
        with warnings.catch_warnings(action="ignore"):
            report = tr.compress_model(name, folder / case, **options)
        model = tr.load_model(folder / case)
        found, after = task.run(model)
        speeds = [a / b for a, b in (measuring.latencies([dense, model], x, 10) for x in batches)]
        grids = [layer.blocks for layer in report.layers if layer.blocks]
        low, high = after.change_from(before)
        print(
            f"  {row:9} bytes {measuring.running_bytes(model) / size - 1:+.1%} "
            f"({-report.saved_by_rank / size:+.1%} by rank), "
            f"speed {speeds[0]:.2f} / {speeds[1]:.2f}, {after.value:.2f}: "
            f"{after.value - before.value:+.2f} ({low:+.2f} to {high:+.2f}), "
            f"agreement {(found == wanted).mean():.1%}, {report.seconds:.0f} s, "
            f"{len(grids)} layers factored, {sum(n > 1 for n in grids)} in several blocks",
            flush=True,
        )
        if targets := TARGETS.get(case, {}).get(row):
            judge(f"{row}, points lost", before.value - after.value, most=targets[0])
            judge(f"{row}, speed", min(speeds), targets[1])
        if case.startswith("bert") and row == "30":
            judge("seconds to compress", report.seconds, most=300)
        if case == "distilgpt2":
            tokenizer = hub.processor_of(model)
            prompt = tokenizer("The lobster is", return_tensors="pt")
            tokens = model.generate(**prompt, max_new_tokens=12, pad_token_id=0)
            print(f"            {tokenizer.decode(tokens[0])!r}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", help=f"{', '.join(MODELS)}; rows: {', '.join(ROWS)}")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--cache", type=Path, default=Path.home() / ".cache/tilerank")
    arguments = parser.parse_args()
    print(f"PyTorch {torch.__version__}, {torch.get_num_threads()} threads; speed at batch 1 / 8")
    with tempfile.TemporaryDirectory() as folder:
        for case in arguments.cases or MODELS:
            compare(*case.partition(":")[::2], arguments, Path(folder))


if __name__ == "__main__":
    main()
