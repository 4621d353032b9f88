"""Triton kernels for convolution + BatchNorm + activation blocks, usable without the rest of ganforge."""

from .blocks import BlockChain, ConvBlock, ConvBNLeakyReLU, ConvTransposeBNReLU

__all__ = ["BlockChain", "ConvBNLeakyReLU", "ConvBlock", "ConvTransposeBNReLU"]
