"""A user's own modules, wrapped so that the step can call them as it calls its own."""

import copy
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ganforge.kernels.cpu import unsound


def duplicate(net: nn.Module) -> nn.Module:
    """`deepcopy` alone refuses a computed tensor, such as the weight that `weight_norm` leaves on a layer."""
    held = (value for module in net.modules() for value in vars(module).values())
    return copy.deepcopy(
        net, {id(t): t.detach().clone() for t in held if isinstance(t, Tensor) and t.grad_fn}
    )


def _planar(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """A copy, since with one channel `contiguous` would leave the strides as they are."""
    if inputs and inputs[0].is_cpu:
        return inputs[0].clone(memory_format=torch.contiguous_format), *inputs[1:]
    return inputs


class Adapted(nn.Module):
    """A private copy of `net`. It keeps fp32 weights and runs under autocast, as its author would expect."""

    autocasts = True

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = duplicate(net).to("cpu", torch.float32)
        self.layout = torch.contiguous_format
        for module in self.net.modules():
            if unsound(module):
                module.to(memory_format=self.layout)  # type: ignore[call-overload]
                module.register_forward_pre_hook(_planar)
            for name, weight in list(module.named_parameters(recurse=False)):
                if not weight.requires_grad:  # the optimiser takes every parameter
                    delattr(module, name)
                    module.register_buffer(name, weight.data)

    def call(self, x: Tensor, labels: Tensor | None) -> Tensor:
        """On a copy of `x`, which the module may change in place."""
        # With one channel the layouts are the same, but the strides still steer a convolution.
        x = x.clone(memory_format=self.layout if x.dim() == 4 else torch.contiguous_format)
        narrow = x.dtype.itemsize == 2
        with torch.autocast(x.device.type, x.dtype, cache_enabled=False) if narrow else nullcontext():
            return self.net(x) if labels is None else self.net(x, labels)


class OwnGenerator(Adapted):
    def __init__(self, net: nn.Module, latent: int, as_pixel: bool) -> None:
        super().__init__(net)
        self.noise_shape, self.as_pixel = (latent,), as_pixel

    def forward(self, latents: Tensor, labels: Tensor | None = None) -> Tensor:
        return self.call(latents[:, :, None, None] if self.as_pixel else latents, labels).to(latents.dtype)


class OwnDiscriminator(Adapted):
    def forward(self, images: Tensor, labels: Tensor | None = None, groups: int = 1, **_: object) -> Tensor:
        parts = zip(
            images.chunk(groups), [None] * groups if labels is None else labels.chunk(groups), strict=True
        )
        return torch.cat([self.call(x, label).reshape(len(x), -1) for x, label in parts]).squeeze(1)
