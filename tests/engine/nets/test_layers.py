import pytest
import torch
import torch.nn.functional as F

from ganforge.nets.layers import ClassVectors, Smooth, SpectralNorm


@pytest.mark.parametrize("seed", range(3))
def test_spectral_norm_converges_to_pytorchs(seed):
    torch.manual_seed(seed)
    conv = torch.nn.Conv2d(3, 5, 4)
    weight, ours = conv.weight, SpectralNorm(conv.weight)
    theirs = torch.nn.utils.parametrizations.spectral_norm(conv, n_power_iterations=500).weight
    for _ in range(500):
        found = ours(weight)
    torch.testing.assert_close(found, theirs, rtol=1e-4, atol=1e-6)
    direction = torch.randn_like(weight)
    grads = [torch.autograd.grad(each, weight, direction)[0] for each in (found, theirs)]
    torch.testing.assert_close(*grads, rtol=1e-2, atol=1e-3)


def test_a_smooth_filter_is_nearest_upsampling_and_a_k3_convolution():
    torch.manual_seed(0)
    x, weight = torch.randn(2, 5, 4, 6), torch.randn(5, 3, 3, 3)
    expected = F.conv_transpose2d(F.interpolate(x, scale_factor=2), weight / 2, padding=1)
    torch.testing.assert_close(F.conv_transpose2d(x, Smooth()(weight), stride=2, padding=1), expected)


def test_class_vectors_are_the_same_in_training_and_after_it():
    layer, labels = ClassVectors(5, 7, 1), torch.tensor([4, 0, 4, 2])
    assert torch.equal(layer(labels), layer.weight[labels])
    assert torch.equal(layer.eval()(labels), layer.weight[labels])
