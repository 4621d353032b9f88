"""A residual pair, for any image size. At 512x512, G has seven blocks and D six.

Each upsampling or pooling is folded into the k3 convolution beside it, which `Smooth` does exactly. That
takes 4/9 of the arithmetic, and the enlarged map is never stored.
"""

from itertools import pairwise

from torch import nn

from ganforge.config.settings import Config
from ganforge.kernels import BlockChain, ConvBlock, ConvTransposeBNReLU
from ganforge.nets.layers import Smooth
from ganforge.nets.parts import SLOPE, Residual, Stack, d_block, halved, initialised, widths


def _up_block(a: int, b: int) -> Residual:
    first = Smooth(1).attach(ConvTransposeBNReLU(a, b))  # nearest upsampling, then k3
    second = ConvBlock(nn.Conv2d(b, b, 3, 1, 1, bias=False), nn.BatchNorm2d(b))
    skip = ConvBlock(nn.ConvTranspose2d(a, b, 1, 2, 0, 1, bias=False))
    return Residual(BlockChain(first, second), skip, 0.0)


def _down_block(config: Config, a: int, b: int) -> Residual:
    second = Smooth(4).attach(d_block(config, a, b, 4, 2, 1, linear=True))  # k3, then the mean of 2x2
    main = BlockChain(d_block(config, a, a, 3, 1, 1), second)
    return Residual(main, ConvBlock(nn.Conv2d(a, b, 2, 2, bias=False)), SLOPE)


def generator(config: Config, inputs: int) -> nn.Module:
    sizes = widths(config)[::-1]
    blocks = Stack(
        ConvTransposeBNReLU(inputs, sizes[0], halved(config, len(sizes), up=True), 1, 0),
        *(_up_block(a, b) for a, b in pairwise([sizes[0], *sizes])),
        ConvBlock(nn.Conv2d(sizes[-1], config.channels, 3, 1, 1), nn.Tanh()),
    )
    return initialised(blocks, glorot=True)


def discriminator(config: Config, outputs: int) -> nn.Module:
    sizes = widths(config)
    blocks = Stack(
        d_block(config, config.channels, sizes[0], 4, 2, 1, first=True),
        *(_down_block(config, a, b) for a, b in pairwise(sizes)),
        ConvBlock(nn.Conv2d(sizes[-1], outputs, halved(config, len(sizes)))),
    )
    return initialised(blocks, glorot=True)
