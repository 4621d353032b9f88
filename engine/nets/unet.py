"""pix2pix's pair (Isola et al. 2017): a U-Net, and a discriminator that scores each patch."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from ganforge.config.settings import Config
from ganforge.kernels import BlockChain, ConvBlock, ConvBNLeakyReLU, ConvTransposeBNReLU
from ganforge.nets.colour import chroma
from ganforge.nets.layers import Smooth
from ganforge.nets.parts import SLOPE, d_block, initialised, padded, widths
from ganforge.nets.pretrained import STAGES, ResNet

PATCH_HALVINGS = 3  # with the two k3 convolutions after them, a score sees 54 pixels across
MIN_RANGE = 0.5  # of 2: a flatter grey image is not stretched to full contrast


class Encoder(nn.ModuleList):
    def __init__(self, channels: int, sizes: list[int]) -> None:
        first = ConvBlock(nn.Conv2d(channels, sizes[0], 4, 2, 1), nn.LeakyReLU(SLOPE, True))
        super().__init__([first, *(ConvBNLeakyReLU(a, b) for a, b in pairwise(sizes))])

    def maps(self, x: Tensor) -> list[Tensor]:
        return [x := block(x) for block in self]


class UNet(nn.Module):
    """Maps [N, C, H, W] of any size to [N, C', H, W]. To colourise, it adds only chroma to its input.

    `noise` is uniform, and drops channels of the encoder's maps.
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.dropout = config.g_dropout
        self.colourises = config.reads == "colours"
        self.encoder: Encoder | ResNet
        if config.encoder == "none":
            self.skips = sizes = widths(config)
            self.encoder = Encoder(config.input_channels, sizes)
        else:
            self.skips = [STAGES[0], *STAGES]
            sizes = widths(config, len(self.skips), len(self.skips))
            self.encoder = ResNet()
        self.noise_shape = (sum(self.skips) if self.dropout else 0, 1, 1)
        inputs = [skip + size for skip, size in zip(self.skips, [*sizes[:-1], 0], strict=True)]
        self.decoder = nn.ModuleList([
            ConvBlock(nn.ConvTranspose2d(inputs[0], config.channels, 4, 2, 1), nn.Tanh()),
            *map(ConvTransposeBNReLU, inputs[1:], sizes),
        ])  # fmt: skip
        initialised(self)
        if config.smooth:
            for block in self.decoder:
                Smooth().attach(block)  # type: ignore[arg-type]

    def forward(self, inputs: Tensor, noise: Tensor | None = None) -> Tensor:
        x = padded(inputs, 2 ** len(self.skips))
        if self.colourises:  # a faded print gets the colours of a fresh one
            low, high = x.amin((2, 3), keepdim=True), x.amax((2, 3), keepdim=True)
            x = (2 * x - low - high) / (high - low).clamp(min=MIN_RANGE)
        maps = list(self.encoder.maps(x))
        if noise is not None and self.dropout:
            mask = (noise >= self.dropout).to(x.dtype) / (1 - self.dropout)
            maps = [each * part for each, part in zip(maps, mask.split(self.skips, 1), strict=True)]
        x = self.decoder[-1](maps.pop())
        for level in reversed(range(len(maps))):
            x = self.decoder[level](torch.cat([x, maps[level]], 1))
        x = x.narrow(2, 0, inputs.shape[2]).narrow(3, 0, inputs.shape[3])
        return inputs + chroma(x, 1) if self.colourises else x


def discriminator(config: Config, outputs: int) -> nn.Module:
    sizes = widths(config, most=PATCH_HALVINGS)
    blocks = BlockChain(
        d_block(config, config.judged_channels(), sizes[0], 4, 2, 1, first=True),
        *(d_block(config, a, b, 4, 2, 1) for a, b in pairwise(sizes)),
        d_block(config, sizes[-1], 2 * sizes[-1], 3, 1, 1),
        ConvBlock(nn.Conv2d(2 * sizes[-1], outputs, 3, 1, 1)),
    )
    return initialised(blocks)
