"""Any `nn.Module`: each kind of layer, against the dense one with the same approximation."""

import copy
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import tilerank as tr
from networks import compressed, decaying, distance, random_batches
from tilerank import errors
from tilerank.pipelines.models.adapter import integer_kernels

pytestmark = pytest.mark.usefixtures("inference")


LAYERS = {
    "linear": (lambda: nn.Linear(47, 61), (5, 9, 47)),
    "no bias": (lambda: nn.Linear(61, 47, bias=False), (50, 61)),
    "convolution": (lambda: nn.Conv2d(12, 24, 3, 2, 1), (4, 12, 9, 11)),
    "dilated": (lambda: nn.Conv2d(12, 24, (2, 3), 1, "same", (1, 2), bias=False), (4, 12, 9, 8)),
    "reflected": (lambda: nn.Conv2d(24, 12, 3, (1, 2), 1, padding_mode="reflect"), (4, 24, 7, 8)),
    "pointwise": (lambda: nn.Conv2d(36, 48, 1, 2), (4, 36, 8, 8)),
    "embedding": (lambda: nn.Embedding(101, 41, padding_idx=0), None),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("blocks", "int8"), [(1, False), (3, False), (1, True), (2, True)])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_computes_with_the_weight_that_it_shows(name, blocks, int8):
    make, shape = LAYERS[name]
    dense = decaying(make(), 0.4)
    batches = random_batches(*shape) if shape else list(torch.randint(101, (6, 8, 20)))
    layer, report = compressed(dense, batches, reduce=0.4, blocks=blocks, int8=int8)
    assert (report.layers[0].blocks, report.saved_by_int8 > 0) == (blocks, int8)
    assert report.saved_by_rank >= 0.4 * report.bytes_before
    assert report.saved_by_rank + report.saved_by_int8 == report.bytes_before - report.bytes_after
    twin, x = copy.deepcopy(dense), batches[0]
    twin.weight, twin.bias = nn.Parameter(layer.weight.clone()), copy.deepcopy(layer.bias)
    for given in (x, x[0], x[:0]):
        found = layer(given)
        assert found.is_contiguous()
        torch.testing.assert_close(found, twin(given), rtol=0, atol=0.1 if int8 else 1e-5)
    assert distance(layer(x), dense(x)) < 0.2
    assert distance(layer.double()(x.double() if shape else x), twin(x)) < 1e-5
    if not shape:
        with pytest.raises(IndexError):
            layer(torch.tensor([101]))


def test_the_grid_and_the_split_are_chosen_by_measurement():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(16, 16, 3), nn.Flatten(), nn.Linear(144, 128), nn.Linear(128, 96)
    )
    model[0].weight[:] = torch.einsum("orw,rih->oihw", torch.randn(16, 5, 3), torch.randn(5, 16, 3))
    blocks = torch.randn(4, 4, 32, 4) @ torch.randn(4, 4, 4, 36)
    model[2].weight[:] = blocks.transpose(1, 2).flatten(2).flatten(0, 1)
    model[3].weight[:] = torch.randn(96, 16) @ torch.randn(16, 128)
    batches = random_batches(64, 16, 5, 5)
    loaded, report = compressed(model, batches, reduce=0.68, reduce_flops=0)
    assert [(x.blocks, x.split) for x in report.layers] == [(1, True), (4, False), (1, False)]
    assert distance(loaded(batches[0]), model(batches[0])) < 0.01
    factors = tr.open("m.bllr", key="2")
    assert factors.ranks.shape == (4, 4)
    assert np.allclose(factors.compute(), loaded[2].weight.numpy(), atol=1e-4)
    assert factors.error == pytest.approx(distance(loaded[2].weight, model[2].weight), abs=1e-5)


def test_calibration_keeps_what_the_data_uses_even_if_its_covariance_is_singular():
    model, basis = decaying(nn.Sequential(nn.Linear(64, 64)), 1.0), torch.randn(6, 64)
    basis[:, :9] = 0
    batches = [100 + x @ basis for x in random_batches(200, 6)]
    loaded, report = compressed(model, iter(batches), reduce=0.5)
    x = 100 + torch.randn(50, 6) @ basis
    assert (loaded(x) - model(x)).norm() < 0.02 * (model(x) - model(x).mean(0)).norm()
    assert report.answers == 200
    with pytest.warns(UserWarning, match="accuracy will suffer"):
        plain, report = compressed(model, None, reduce=0.5)
    assert distance(plain(x), model(x)) > 0.3
    assert report.agreement is None
    assert "accuracy will suffer" in str(report)
    for same in (torch.ones(1, 64), torch.zeros(9, 64)):
        assert distance(compressed(model, [same])[0](same), model(same)) < 1e-4


class Assorted(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoderLayer(32, 2, 96, batch_first=True)
        self.shared, self.unused, self.read = (nn.Linear(32, 32) for _ in range(3))
        self.again, self.tied = self.shared, nn.Linear(32, 32)
        self.tied.weight = self.shared.weight
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(32, 32))
        self.grouped, self.tiny = nn.Conv2d(8, 8, 1, groups=2), nn.Linear(32, 1)
        self.register_buffer("offset", torch.randn(32), persistent=False)

    def forward(self, x):
        x = self.tied(self.again(torch.relu_(self.shared(self.encoder(x + self.offset)))))
        x = self.normed(self.read(x) + x @ self.read.weight)
        return x + self.tiny(input=x) + self.grouped(x[..., None])[..., 0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
def test_attention_ties_and_what_stays_dense(dtype):
    model, batches = decaying(Assorted(), 0.5).to(dtype).train(), random_batches(16, 8, 32)
    before = copy.deepcopy(model.state_dict())
    loaded, report = compressed(model, batches, reduce=0.45)
    assert model.training
    assert all(p.requires_grad and p.grad is None for p in model.parameters())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert {p.dtype for p in loaded.parameters()} == {dtype}
    assert loaded.again is loaded.shared
    assert loaded.tied.factors[0] is loaded.shared.factors[0]
    assert report.reduction >= 0.45
    reasons = {layer.name: layer.reason for layer in report.layers}
    for name, reason in {
        "encoder.self_attn.in_proj_weight": "MultiheadAttention",
        "encoder.self_attn.out_proj": "reads its weight",
        "read": "reads its weight",
        "unused": "does not reach",
        "grouped": "in groups",
        "tiny": "too small",
    }.items():
        assert reason in reasons[name]
    assert reasons["encoder.linear1"] is reasons["shared"] is None
    x = batches[0].to(dtype)
    assert distance(loaded(x), model.eval()(x)) < 0.05
    assert loaded.to("meta").shared.weight.device.type == "meta"


def test_a_weight_that_is_read_without_warning_is_still_right():
    model, x = decaying(Assorted(), 0.5), torch.randn(2, 8, 32)
    with warnings.catch_warnings(action="ignore"):
        loaded, report = compressed(model, None, reduce=0.4)
    assert {layer.name: layer.rank for layer in report.layers}["read"]
    assert distance(loaded(x), model(x)) < 0.1
    with torch.enable_grad():
        loaded(x).sum().backward()
    assert loaded.read.factors[0].values.grad.any()


class Forked(nn.Module):
    def __init__(self, forks):
        super().__init__()
        self.conv, self.norm, self.forks = (
            nn.Conv2d(8, 24, 3, bias=False),
            nn.BatchNorm2d(24),
            forks,
        )

    def forward(self, x):
        return self.norm(x := self.conv(x)) + self.forks * x


@pytest.mark.parametrize("forks", [0, 1])
def test_normalisation_is_folded_only_where_that_changes_nothing(forks):
    model, batches = decaying(Forked(forks), 0.4), random_batches(8, 8, 9, 9)
    loaded, _ = compressed(model, batches)
    assert isinstance(loaded.norm, nn.BatchNorm2d if forks else nn.Identity)
    assert distance(loaded(batches[0]), model(batches[0])) < 0.02


@pytest.mark.parametrize("exact", [True, False])
def test_int8_alone_with_and_without_integer_kernels(exact, monkeypatch):
    if not exact:
        monkeypatch.setattr(integer_kernels, "_are_exact", lambda: False)
    model = decaying(
        nn.Sequential(nn.Conv2d(8, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 64))
    )
    loaded, report = compressed(model, random_batches(16, 8, 5, 5), reduce=0, int8=True)
    assert (report.saved_by_rank, round(report.reduction, 1)) == (0, 0.7)
    for size in (1e-3, 1, 1e3):  # Far outside the calibration, nothing is clipped.
        x = size * torch.randn(3, 8, 5, 5)
        assert distance(copy.deepcopy(loaded)(x), model(x)) < 0.04
    x[0, 0, 0, 0] = torch.nan
    assert torch.equal(loaded(x).isnan(), model(x).isnan())


def test_refusals(here):
    model, batches = nn.Linear(40, 40), random_batches(9, 40)
    with pytest.raises(errors.UnreachableError, match=r"would be 0\.926") as caught:
        tr.compress_model(model, "m.bllr", calibration=batches, reduce=0.95)
    for options, message in (
        ({"reduce": 30}, "such as 0.3"),
        ({"blocks": 0}, "whole number"),
        ({"calibration": []}, "empty"),
        ({"calibration": [(batches[0], batches[1])]}, "without labels"),
        ({"calibration": [torch.ones(3, 7)]}, "fails on a batch.*x7"),
        ({"calibration": [batches[0] / 0]}, "NaN or infinity"),
        ({"calibration": "absent.txt"}, "does not exist"),
        ({"memory": "1MiB"}, "smallest limit"),
    ):
        with pytest.raises(tr.TilerankError, match=message):
            tr.compress_model(model, "m.bllr", **{"calibration": batches, **options})
    assert not list(here.iterdir())
    assert compressed(model, batches, reduce=0.926)[1].layers[0].rank == 1, caught
    for options, message in (
        ({}, "model="),
        ({"model": nn.Linear(40, 41)}, "does not match"),
        ({"model": model, "gpu_memory": 1000}, "need 1MiB"),
    ):
        with pytest.raises(tr.TilerankError, match=message):
            tr.load_model("m.bllr", **options)
