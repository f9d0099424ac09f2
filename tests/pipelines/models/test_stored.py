"""Networks that were stored in version 1 of the format. Never write these stores again."""

from pathlib import Path

import numpy as np
import pytest
import torch
import zarr
from torch import nn

import tilerank as tr
from networks import distance

STORES = Path(__file__).parents[2] / "storage"


def network():
    """Each weight has rank 2, but the convolution's has rank 1 when it is split."""
    model = nn.Sequential(
        *(nn.Embedding(33, 16), nn.Conv2d(8, 12, 3), nn.BatchNorm2d(12), nn.Linear(14, 25))
    )
    for name, tensor in model.state_dict().items():
        values = torch.sin(torch.arange(tensor.numel()) * 0.7).view(tensor.shape)
        tensor.copy_(values + 2 * name.endswith("running_var"))
    across, down = torch.arange(36.0).view(12, 1, 1, 3), torch.arange(24.0).view(8, 3, 1)
    model[1].weight.data = across.square().cos() * down.square().sin()
    return model.eval()


def inputs():
    return (torch.arange(20 * 8 * 5) ** 2 // 7 % 33).view(20, 8, 5)


@pytest.mark.parametrize(("name", "error"), [("network", 1e-4), ("network-int8", 0.05)])
@torch.no_grad()
def test_it_answers_as_its_original(name, error):
    with torch.device("meta"):
        skeleton = network()
    path = STORES / f"version-1-{name}.bllr"
    assert tr.verify(path).ok
    assert distance(tr.load_model(path, skeleton)(inputs()), network()(inputs())) < error


def test_one_layer_opens_as_a_matrix():
    factors = tr.open(STORES / "version-1-network.bllr", key="3")
    assert factors.ranks.shape == (2, 2)
    assert distance(torch.from_numpy(factors.compute()), network()[3].weight) < 1e-4


def test_int8_factors_are_laid_out_as_documented():
    group = zarr.open_group(STORES / "version-1-network-int8.bllr", mode="r")
    data, table = group["factors"][:], group.attrs["tilerank"]["tensors"]

    def factor(number):
        values, scale, spread = (
            np.frombuffer(data, t["dtype"], np.prod(t["shape"]), t["start"]).reshape(t["shape"])
            for part in ("values", "scale", "spread")
            for t in table
            if f"3.factors.{number}.{part}" in t["names"]
        )
        return (values * scale[:, None]).reshape(2, -1, values.shape[1]) * spread.reshape(2, 1, -1)

    first, second = factor(0).reshape(2, 2, -1, 7), factor(1).reshape(2, 13, 2, -1)
    weight = np.einsum("ipjt,jitq->ipjq", second, first).reshape(26, 14)[:25]
    assert distance(torch.from_numpy(weight), network()[3].weight) < 0.03
