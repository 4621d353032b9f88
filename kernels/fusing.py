"""Finds the blocks in a model that was written without them."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from .blocks import ConvBlock, Kernels, run_blocks

# Exact types: a subclass may compute something else.
CONVOLUTIONS, ACTIVATIONS = (nn.Conv2d, nn.ConvTranspose2d), (nn.ReLU, nn.LeakyReLU, nn.Tanh)


def _has_hooks(module: nn.Module) -> bool:
    hooks = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
    return any(getattr(module, each) for each in hooks)


def _leading_block(layers: list[Any]) -> ConvBlock | str:
    """Return the block that these layers start with, or the reason why they start with none."""
    taken: list[Any] = []
    for kinds in (CONVOLUTIONS, (nn.BatchNorm2d,), ACTIVATIONS):
        taken += [each for each in layers[len(taken) :][:1] if type(each) in kinds and not _has_hooks(each)]
        if not taken:
            return "it has hooks or a parametrisation, or is of a subclass"
    try:
        return ConvBlock(*taken)
    except ValueError as error:  # the kernels do not support these layers' options
        return str(error)


class Fused(nn.Sequential):
    """Stands in for an `nn.Sequential`, with the same state, and runs its blocks as a `BlockChain` does."""

    kernels: Kernels = "auto"

    def __init__(self, *layers: Any) -> None:
        super().__init__(*layers)
        self.parts: list[list[ConvBlock] | nn.Module] = []  # not submodules: they hold the same layers
        rest = list(self)
        while rest:
            if isinstance(block := _leading_block(rest), str):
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


def _replaced(model: nn.Module) -> nn.Module:
    for name, child in list(model.named_children()):
        setattr(model, name, _replaced(child))
    plain = type(model) is nn.Sequential and not _has_hooks(model)
    return Fused(OrderedDict(model._modules)) if plain else model


def _account(model: nn.Module) -> Iterator[str]:
    """Yield a line for each convolution: the block that it leads, or why it was left."""
    modules = dict(model.named_modules())
    runs = (part for each in modules.values() if isinstance(each, Fused) for part in each.parts)
    blocks = {block[0]: block for run in runs if isinstance(run, list) for block in run}
    for name, layer in modules.items():
        parent = modules[name.rpartition(".")[0]]
        if layer in blocks:
            yield f"Fused {name}: {' + '.join(type(each).__name__ for each in blocks[layer])}"
        elif isinstance(layer, CONVOLUTIONS) and not isinstance(parent, ConvBlock):
            fault = "its parent is not a plain nn.Sequential without hooks"
            if isinstance(parent, Fused):
                fault = str(_leading_block(list(parent)[list(parent).index(layer) :]))
            yield f"Left {name}: {fault}"


def fuse(
    model: nn.Module, say: Callable[[str], object] = lambda text: print(text, file=sys.stderr)
) -> nn.Module:
    """Replace each `nn.Sequential` in `model` by a `Fused` one, and return it. Do this last.

    `say` gets a line on what was fused, and on what was left and why.
    """
    model = _replaced(model)
    say("\n".join(_account(model)) or "Nothing to fuse: there is no 2D convolution outside a block")
    return model
