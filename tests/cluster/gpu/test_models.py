"""A network's factorizations on each device, and the network itself on a real GPU."""

import pytest
import torch

import networks
import tilerank as tr
from networks import distance, random_batches, text_batches
from tilerank import errors

on_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no GPU")


def prepared(kind):
    if kind == "resnet":
        return networks.resnet(), [{"pixel_values": x} for x in random_batches(4, 3, 32, 32)]
    return getattr(networks, kind)(), text_batches()


@torch.no_grad()
def logits(model, batch):
    return model(**{name: values.to(model.device) for name, values in batch.items()}).logits.cpu()


@pytest.mark.parametrize("kind", ["bert", "resnet"])
def test_the_gpu_finds_the_factors_that_the_cpu_does(here, gpu, pool_peak, kind):
    model, batches = prepared(kind)
    for device in ("cpu", "gpu"):
        options = {"device": device, "gpu_memory": "64MiB", "blocks": 2}
        tr.compress_model(model, device, calibration=batches, **options)
    assert 0 < pool_peak() <= 2**26
    assert distance(*(logits(tr.load_model(name), batches[0]) for name in ("gpu", "cpu"))) < 1e-2


@on_cuda
@pytest.mark.parametrize("options", [{}, {"blocks": 2}, {"int8": True}], ids=str)
@pytest.mark.parametrize("kind", ["gpt2", "resnet"])
def test_a_model_on_cuda_is_compressed_and_loaded_there(here, kind, options):
    model, batches = prepared(kind)
    tr.compress_model(model.cuda(), "m.bllr", calibration=batches, device="cpu", **options)
    loaded = tr.load_model("m.bllr", gpu_memory="1MiB")
    assert {parameter.device.type for parameter in loaded.parameters()} == {"cuda"}
    found = logits(loaded, batches[0])
    assert distance(found, logits(model, batches[0])) < 0.25
    assert distance(found, logits(loaded.to("cpu"), batches[0])) < 0.05
    with pytest.raises(errors.MemoryLimitError, match="need 1MiB"):
        tr.load_model("m.bllr", gpu_memory="1KiB")


def test_the_gpu_rounds_a_language_model_as_the_cpu_does(here, gpu, pool_peak):
    networks.gpt2().save_pretrained("dense")
    options = {"calibration": text_batches(), "bits": 10, "gpu_memory": "256MiB"}
    found, wanted = (tr.compress_model("dense", d, device=d, **options) for d in ("gpu", "cpu"))
    assert pool_peak() > 0
    assert found.kl_divergence == pytest.approx(wanted.kl_divergence, rel=0.2)
