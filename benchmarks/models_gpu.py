"""A compressed text model on a GPU, under a memory cap that the dense one exceeds.

    python benchmarks/models_gpu.py [--model NAME --calibration FILE]

Without a name it takes BERT-base's shapes with random weights, and so needs no hub.
"""

import argparse
import copy
import tempfile
from contextlib import contextmanager

import torch
import transformers

import tilerank as tr
from tilerank.pipelines.models.adapter import hub, measuring
from tilerank.pipelines.models.adapter.batches import called
from tilerank.units import format_size


@contextmanager
def capped(size):
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_per_process_memory_fraction(size / torch.cuda.mem_get_info()[1])
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)


@torch.no_grad()
def attempt(load, batch):
    try:
        called(load(), batch)
    except (torch.OutOfMemoryError, tr.TilerankError):
        return "out of memory"
    return f"runs in {format_size(torch.cuda.max_memory_reserved())}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model")
    parser.add_argument("--calibration")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    if arguments.model:
        dense, calibration = hub.model_of(arguments.model), arguments.calibration
    else:
        dense = transformers.BertForSequenceClassification(transformers.BertConfig()).eval()
        calibration = [{"input_ids": x} for x in torch.randint(30522, (30, 4, 128))]
    example = {"input_ids": torch.randint(dense.config.vocab_size, (1, measuring.TOKENS))}
    with tempfile.TemporaryDirectory() as folder:
        options = {"calibration": calibration, "device": "gpu", "progress": False}
        report = tr.compress_model(copy.deepcopy(dense).cuda(), dest := f"{folder}/m", **options)
        cap = int(0.95 * report.bytes_before)
        print(
            f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}: "
            f"{format_size(report.bytes_before)} to {format_size(report.bytes_after)} in "
            f"{report.seconds:.0f} s. Under a cap of {format_size(cap)}, at batch 8:"
        )
        loaders = {
            "compressed": lambda: tr.load_model(dest, gpu_memory=cap),
            "dense": lambda: copy.deepcopy(dense).cuda(),
        }
        for name, load in loaders.items():
            with capped(cap):
                print(f"  {name}: {attempt(load, measuring.timed_batch(example, 8))}", flush=True)
        models = [load() for load in loaders.values()]
    for size in (1, 8, 64):
        ours, peer = measuring.latencies(models, measuring.timed_batch(example, size))
        print(f"  batch {size}: {1e3 * ours:.1f} ms, dense {1e3 * peer:.1f} ms: {peer / ours:.2f}")


if __name__ == "__main__":
    main()
