"""The published colouriser: a shallow G that takes noise, and a D with dense layers that sees no input."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ganforge.config.settings import Config
from ganforge.kernels import BlockChain, ConvBlock
from ganforge.nets.parts import SLOPE, Stack, d_block, halved, halvings, initialised, padded


def _block(conv: nn.Conv2d | nn.ConvTranspose2d, slope: float = 0.1) -> ConvBlock:
    return ConvBlock(conv, nn.BatchNorm2d(conv.out_channels), nn.LeakyReLU(slope, True))


class Shallow(nn.Module):
    """Maps [N, C, H, W] of any size to [N, C', H, W]. Without `noise`, it tiles one frozen draw."""

    frozen: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        n = config.width
        self.noise_shape = (1, *config.size[::-1])
        self.register_buffer("frozen", torch.rand(1, *self.noise_shape))
        self.first = _block(nn.Conv2d(config.input_channels + 1, n, 3, 1, 1))
        self.coarse = BlockChain(
            _block(nn.Conv2d(n, 2 * n, 3, 1, 1)), _block(nn.ConvTranspose2d(2 * n, n, 4, 2, 1), SLOPE)
        )
        self.last = BlockChain(
            _block(nn.Conv2d(n, n, 1)), ConvBlock(nn.Conv2d(n, config.channels, 3, 1, 1), nn.Tanh())
        )
        initialised(self)

    def forward(self, inputs: Tensor, noise: Tensor | None = None) -> Tensor:
        count, _, height, width = inputs.shape
        if noise is None:
            noise = self.frozen
            for dim, side in ((2, height), (3, width)):
                noise = noise.index_select(dim, torch.arange(side, device=noise.device) % noise.shape[dim])
        x = inputs - inputs.mean((1, 2, 3), keepdim=True)
        x = x * (x.square().mean((1, 2, 3), keepdim=True) + 1e-4).rsqrt()
        x = self.first(padded(torch.cat([x, noise.expand(count, -1, -1, -1)], 1), 2))
        return self.last(x + self.coarse(F.max_pool2d(x, 2))).narrow(2, 0, height).narrow(3, 0, width)


class Sigmoid(nn.Module):
    def forward(self, x: Tensor, groups: int = 1, twice: bool = False) -> Tensor:
        return x.to(torch.promote_types(x.dtype, torch.float32)).sigmoid()


def discriminator(config: Config, outputs: int) -> nn.Module:
    """Return five halvings, or fewer for small images, and dense layers with PyTorch's initial weights."""
    n = config.width
    sizes = [n * 2**level for level in range(min(5, halvings(config.size) + 1))]
    blocks = [d_block(config, config.channels, n, 4, 2, 1, first=True, plain=True)]
    for a, b in pairwise(sizes):
        blocks.append(d_block(config, a, b, 4, 2, 1))
        if a == n:
            blocks.append(d_block(config, b, b, 1, 1, 0))
    dense = (nn.Conv2d(sizes[-1], 16 * n, halved(config, len(sizes))), nn.Conv2d(16 * n, 4 * n, 1))
    chain = BlockChain(
        *map(initialised, blocks),
        *(ConvBlock(layer, nn.LeakyReLU(SLOPE, True)) for layer in dense),
        ConvBlock(nn.Conv2d(4 * n, outputs, 1)),
    )
    return Stack(chain, Sigmoid())
