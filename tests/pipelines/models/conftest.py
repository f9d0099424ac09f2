import pytest
import torch


@pytest.fixture
def inference(here):
    with torch.no_grad():
        yield
