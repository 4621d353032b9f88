import pytest
import torch


@pytest.fixture
def float64():
    """Adam's first update is the gradient's sign, so in fp32 a rounding in D shows in G's gradients."""
    torch.set_default_dtype(torch.float64)
    yield torch.float64
    torch.set_default_dtype(torch.float32)
