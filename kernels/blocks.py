"""The fused blocks as modules. Each holds ordinary `torch.nn` layers, which are also its reference."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.func import functional_call

from .chain import Settings, TrainingChain, chain_infer
from .cpu import has_forms, unsound
from .launch import obstacle, traced
from .ops import convolve, geometry_of, rectify_

Kernels = Literal["auto", "triton", "cpu", "torch"]
Convolution = nn.Conv2d | nn.ConvTranspose2d


def _autocast(x: Tensor) -> bool:
    return x.device.type != "meta" and x.dtype != torch.float64 and torch.is_autocast_enabled(x.device.type)


def _convolved(
    conv: Convolution, x: Tensor, kernels: Kernels, twice: bool, slope: float | None = None
) -> Tensor:
    """Return conv(x), and with a `slope` its leaky ReLU, which on the view would cost three copies."""
    weight, bias = conv.weight, conv.bias
    triton = kernels == "triton"
    steps = conv.stride[0], int(conv.padding[0]), conv.output_padding[0] if conv.transposed else None
    ours = triton or twice or traced(x) or has_forms(tuple(geometry_of(x, weight, *steps)), len(x), x.dtype)
    if ours:
        x = convolve(x, weight, bias, *steps, triton=triton)
    else:
        rest: Any = conv.stride, conv.padding, conv.dilation, conv.transposed, conv.output_padding, 1
        x = torch.convolution(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype), *rest)
    x = x if slope is None else rectify_(x, slope, twice)
    return x.permute(0, 3, 1, 2) if ours else x


class ConvBlock(nn.Sequential):
    """Stands in for `nn.Sequential(conv, [BatchNorm2d], [ReLU | LeakyReLU | Tanh])`, with the same state.

    `kernels` chooses the path: "triton" is fused, and raises where it cannot run; "cpu" has the faster
    convolutions of `cpu.py`; "torch" is the layers themselves, unless one is `unsound`. "auto" is "triton" in
    bf16 or fp16 (autocast counts) on a supported GPU, "cpu" for eager training on a CPU, and else "torch".
    """

    kernels: Kernels = "auto"

    def __init__(self, conv: Convolution, *rest: nn.Module) -> None:
        super().__init__(conv.to(memory_format=torch.channels_last), *rest)  # type: ignore[call-overload]
        self.describe()

    def describe(self) -> tuple[Settings, list[Tensor], list[Tensor]]:
        """Return settings, parameters and running statistics, as the chain ops take them."""
        conv, rest = self[0], list(self)[1:]
        norm = rest.pop(0) if rest and isinstance(rest[0], nn.BatchNorm2d) else None
        act = rest.pop() if rest and isinstance(rest[-1], (nn.ReLU, nn.LeakyReLU, nn.Tanh)) else None
        slope = 0.0 if isinstance(act, nn.ReLU) else getattr(act, "negative_slope", 1.0)
        if rest or not isinstance(conv, (nn.Conv2d, nn.ConvTranspose2d)) or slope < 0:
            raise ValueError("a block is a convolution, then BatchNorm2d, then ReLU, LeakyReLU or Tanh")
        if "weight" in vars(conv):
            raise ValueError("a block runs no hook to make its weight; use `nn.utils.parametrizations`")
        pairs = (conv.stride, conv.padding, conv.output_padding)
        plain = conv.groups == 1 and conv.dilation == (1, 1) and conv.padding_mode == "zeros"
        if not plain or any(isinstance(pair, str) or pair[0] != pair[1] for pair in pairs):
            raise ValueError("a block needs one stride and one zero padding, and no groups or dilation")
        parameters = [conv.weight.permute(0, 2, 3, 1)] + ([] if conv.bias is None else [conv.bias])
        running, eps, momentum = [], 0.0, 0.0
        if isinstance(norm, nn.BatchNorm2d):
            running = [
                t for t in (norm.running_mean, norm.running_var, norm.num_batches_tracked) if t is not None
            ]
            if not (norm.affine and running) or norm.momentum is None:
                raise ValueError("a block's BatchNorm2d needs affine, track_running_stats and a momentum")
            parameters, eps, momentum = [*parameters, norm.weight, norm.bias], norm.eps, norm.momentum
        stride, pad, output_pad = (float(pair[0]) for pair in pairs)
        flags = (conv.bias is not None, norm is not None)
        settings = Settings(
            conv.transposed, stride, pad, output_pad, *flags, eps, momentum, slope, isinstance(act, nn.Tanh)
        )
        return settings, parameters, running

    def unfused(self, parts: list[Tensor], kernels: Kernels, twice: bool = False) -> list[Tensor]:
        """Run the layers one by one, normalising each part alone. This is differentiable to any order."""
        layers: list[Any] = list(self)
        conv, first = layers.pop(0), parts[0]
        filter_size = conv.in_channels * conv.out_channels * math.prod(conv.kernel_size)
        onednn_bug = first.is_cpu and torch.is_grad_enabled() and first.dim() == 4 and unsound(conv)
        if kernels == "torch" and not onednn_bug:
            if conv.bias is not None and conv.bias.dtype != first.dtype and not _autocast(first):
                conv = partial(functional_call, conv, {"bias": conv.bias.to(first.dtype)})  # kept in fp32
            parts = [conv(x) for x in parts]
        elif len(layers) == 1 and getattr(layers[0], "inplace", False):
            slope = getattr(layers.pop(), "negative_slope", 0.0)
            parts = [_convolved(conv, x, kernels, twice, slope) for x in parts]
        elif len(parts) > 1 and filter_size >= first.numel():
            # Two copies cost less than preparing so large a filter again.
            parts = list(_convolved(conv, torch.cat(parts), kernels, twice).chunk(len(parts)))
        else:
            parts = [_convolved(conv, x, kernels, twice) for x in parts]
        for layer in layers:
            # BatchNorm's second derivative holds variance^-1.5, which overflows fp16.
            widen = twice and parts[0].dtype == torch.float16 and isinstance(layer, nn.BatchNorm2d)
            parts = [layer(x.float()).half() if widen else layer(x) for x in parts]
        return parts

    def forward(self, input: Tensor, groups: int = 1, twice: bool = False) -> Tensor:
        return run_blocks([self], input, groups, twice, self.kernels)


class ConvTransposeBNReLU(ConvBlock):
    """This is a generator's block. The defaults double the height and width."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int | tuple[int, int] = 4, stride: int = 2,
        padding: int = 1, output_padding: int = 0,
    ) -> None:  # fmt: skip
        conv = nn.ConvTranspose2d(
            in_channels, out_channels, kernel_size, stride, padding, output_padding, bias=False
        )
        super().__init__(conv, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))


class ConvBNLeakyReLU(ConvBlock):
    """This is a discriminator's block. The defaults halve the height and width."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int | tuple[int, int] = 4, stride: int = 2,
        padding: int = 1, negative_slope: float = 0.2,
    ) -> None:  # fmt: skip
        conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, bias=False)
        super().__init__(conv, nn.BatchNorm2d(out_channels), nn.LeakyReLU(negative_slope, inplace=True))


class BlockChain(nn.Sequential):
    """Runs blocks in a row, fused across their borders too. Its `kernels` overrides theirs."""

    kernels: Kernels = "auto"

    def forward(self, input: Tensor, groups: int = 1, twice: bool = False) -> Tensor:
        """With `groups`, each equal run of the batch is normalised as if it were a call of its own.

        `twice` gives up fusion for a result that can be differentiated twice, as a gradient penalty needs.
        """
        return run_blocks(list(self), input, groups, twice, self.kernels)  # type: ignore[arg-type]


def run_blocks(blocks: Sequence[ConvBlock], x: Tensor, groups: int, twice: bool, kernels: Kernels) -> Tensor:
    if x.shape[0] % groups:
        raise ValueError(f"a batch of {x.shape[0]} does not split into {groups} groups")
    # Autocast skips custom ops, so follow it by hand.
    dtype = torch.get_autocast_dtype(x.device.type) if _autocast(x) else x.dtype
    modes = {layer.training for block in blocks for layer in block if isinstance(layer, nn.BatchNorm2d)}
    groups = groups if modes else 1  # they matter only to a BatchNorm
    blocker = None if kernels == "torch" or x.is_meta else obstacle(x.device, dtype)
    if False in modes and (True in modes or torch.is_grad_enabled()):
        blocker = "a BatchNorm in eval mode is fused only for inference, under torch.no_grad()"
    if x.dim() != 4 or x.numel() == 0:
        blocker = "the kernels need a batch of at least one image"
    if kernels == "triton" and blocker:
        raise RuntimeError(f"cannot run the Triton kernels: {blocker}")
    if kernels == "auto" and x.is_cpu:
        eager_training = blocks[0][0].training and not torch.compiler.is_compiling()
        kernels = "cpu" if eager_training and x.dim() == 4 and x.numel() > 0 else "torch"
    elif kernels == "auto":
        kernels = "torch" if blocker or x.is_meta else "triton"

    if kernels != "triton" or twice:
        # Only the layers up to the last BatchNorm take the groups apart.
        with_norm = [
            n for n, block in enumerate(blocks, 1) if any(isinstance(m, nn.BatchNorm2d) for m in block)
        ]
        last_split = with_norm[-1] if groups > 1 else 0
        parts = list(x.to(dtype).chunk(groups)) if last_split else [x.to(dtype)]
        for number, block in enumerate(blocks, 1):
            parts = block.unfused(parts, kernels, twice)
            parts = [torch.cat(parts)] if number == last_split else parts
        return parts[0]

    settings, parameters, running = [], [], []
    for block in blocks:
        block_settings, (weight, *vectors), statistics = block.describe()
        settings += [float(value) for value in block_settings]
        parameters += [weight.to(dtype), *vectors]
        running += statistics
    x = x.permute(0, 2, 3, 1).to(dtype).contiguous()
    if False in modes:
        return chain_infer(x, parameters, running, settings).permute(0, 3, 1, 2)
    return TrainingChain.apply(running, settings, groups, x, *parameters).permute(0, 3, 1, 2)
