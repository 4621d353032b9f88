"""Finds the blocks in a model that was written without them."""

from collections import OrderedDict
from typing import Any

from torch import Tensor, nn

from .blocks import ConvBlock, Kernels, run_blocks

# Exact types: a subclass may compute something else.
CONVOLUTIONS, ACTIVATIONS = (nn.Conv2d, nn.ConvTranspose2d), (nn.ReLU, nn.LeakyReLU, nn.Tanh)


def _has_hooks(module: nn.Module) -> bool:
    hooks = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
    return any(getattr(module, each) for each in hooks)


def _leading_block(layers: list[Any]) -> ConvBlock | None:
    """Return the block that these layers start with, or None."""
    taken: list[Any] = []
    for kinds in (CONVOLUTIONS, (nn.BatchNorm2d,), ACTIVATIONS):
        taken += [each for each in layers[len(taken) :][:1] if type(each) in kinds and not _has_hooks(each)]
        if not taken:
            return None
    try:
        return ConvBlock(*taken)
    except ValueError:  # the kernels do not support these layers' options
        return None


class Fused(nn.Sequential):
    """Stands in for an `nn.Sequential`, with the same state, and runs its blocks as a `BlockChain` does."""

    kernels: Kernels = "auto"

    def __init__(self, *layers: Any) -> None:
        super().__init__(*layers)
        self.parts: list[list[ConvBlock] | nn.Module] = []  # not submodules: they hold the same layers
        rest = list(self)
        while rest:
            if (block := _leading_block(rest)) is None:
                self.parts.append(rest.pop(0))
                continue
            del rest[: len(block)]
            if self.parts and isinstance(run := self.parts[-1], list):
                run.append(block)
            else:
                self.parts.append([block])

    def forward(self, input: Tensor) -> Tensor:
        for part in self.parts:
            if not isinstance(part, list):
                input = part(input)
                continue
            input = run_blocks(part, input, 1, False, self.kernels)
            if isinstance(part[-1][-1], nn.BatchNorm2d | nn.Conv2d | nn.ConvTranspose2d):
                input = input.clone()  # the chain keeps its output, which `+=` or a ReLU may now change
        return input


def fuse(model: nn.Module) -> nn.Module:
    """Replace each `nn.Sequential` in `model` by a `Fused` one, and return it. Do this last."""
    for name, child in list(model.named_children()):
        setattr(model, name, fuse(child))
    plain = type(model) is nn.Sequential and not _has_hooks(model)
    return Fused(OrderedDict(model._modules)) if plain else model
