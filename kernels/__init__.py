"""Triton kernels for convolution + BatchNorm + activation blocks, usable without the rest of ganforge."""

from .blocks import BlockChain, ConvBlock, ConvBNLeakyReLU, ConvTransposeBNReLU
from .fusing import Fused, fuse
from .ops import conv2d, conv_transpose2d

__all__ = [
    "BlockChain",
    "ConvBNLeakyReLU",
    "ConvBlock",
    "ConvTransposeBNReLU",
    "Fused",
    "conv2d",
    "conv_transpose2d",
    "fuse",
]
