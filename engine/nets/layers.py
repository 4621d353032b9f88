"""Layers that keep to the step's rules: any working precision, no host reads and no atomic sums."""

from contextlib import suppress

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ganforge.kernels import ConvBlock


class ClassVectors(nn.Module):
    """Embeds labels [N] as learned vectors [N, size]."""

    def __init__(self, classes: int, size: int, scale: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(classes, size) * scale)

    def forward(self, labels: Tensor) -> Tensor:
        if not self.training:
            return F.embedding(labels, self.weight)
        # A lookup's gradient would be summed in no fixed order.
        one_hot = labels[:, None] == torch.arange(len(self.weight), device=labels.device)
        return one_hot.to(self.weight.dtype) @ self.weight


class SpectralNorm(nn.Module):
    """This parametrisation divides a filter by its largest singular value (Miyato et al. 2018).

    Each use takes one more step of power iteration, in at least fp32.
    """

    u: Tensor

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.register_buffer("u", F.normalize(torch.randn(len(weight)), dim=0))

    def forward(self, weight: Tensor) -> Tensor:
        matrix = weight.permute(0, 2, 3, 1).flatten(1).to(self.u.dtype)
        product = matrix @ F.normalize(self.u @ matrix.detach(), dim=0)
        sigma = torch.linalg.vector_norm(product)
        self.u.copy_((product / sigma).detach())
        return (weight / sigma).to(weight.dtype)


class Smooth(nn.Module):
    """This parametrisation makes a k4 s2 filter of a k3 one, by summing its four shifts.

    A transposed convolution is then a nearest upsampling and a k3 convolution, which draws no checkerboard,
    at the price of the k4 one (Karras et al. 2018); exactly so with a `divisor` of 1. With 4, a plain
    convolution is a k3 one and then the mean of 2x2.
    """

    def __init__(self, divisor: float = 2) -> None:
        super().__init__()
        self.divisor = divisor

    def attach(self, block: ConvBlock) -> ConvBlock:
        parametrize.register_parametrization(block[0], "weight", self)
        return block

    def forward(self, weight: Tensor) -> Tensor:
        padded = F.pad(weight.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1))
        rows = padded[:, 1:] + padded[:, :-1]
        return ((rows[:, :, 1:] + rows[:, :, :-1]) / self.divisor).permute(0, 3, 1, 2)

    def right_inverse(self, weight: Tensor) -> Tensor:
        return weight[..., :3, :3].contiguous(memory_format=torch.channels_last)


def fold(net: nn.Module) -> None:
    """Replace every parametrised filter by its present value."""
    for layer in list(net.modules()):
        if parametrize.is_parametrized(layer):
            shared = type(layer)  # a copy shares its class with the original, and removal edits the class
            layer.__class__ = type(shared.__name__, shared.__bases__, dict(vars(shared)))
            for name in list(layer.parametrizations):  # type: ignore[arg-type]
                parametrize.remove_parametrizations(layer, name)
        for remove in (nn.utils.remove_spectral_norm, nn.utils.remove_weight_norm):  # a user's older forms
            with suppress(ValueError):  # it has none
                remove(layer)
