"""Three DCGANs, for any image size. At 64x64 they are the published networks."""

from itertools import pairwise

from torch import Tensor, nn

from ganforge.config.settings import Config
from ganforge.kernels import BlockChain, ConvBlock, ConvTransposeBNReLU
from ganforge.nets.layers import Smooth
from ganforge.nets.parts import Stack, d_block, halved, initialised, widths

MAPPING = 256  # channels of a deep generator's first layer
REFINEMENTS = {0: 1, 1: 2, 2: 2, 3: 1}  # its 3x3 blocks on each map, from the smallest


def _refinement(channels: int) -> ConvBlock:
    return ConvBlock(
        nn.Conv2d(channels, channels, 3, 1, 1, bias=False), nn.BatchNorm2d(channels), nn.ReLU(True)
    )


def generator(config: Config, inputs: int) -> nn.Module:
    """Return Radford's generator, as in pytorch/examples, or a `deep` one."""
    sizes = widths(config)[::-1]
    blocks: list[ConvBlock] = []
    if config.deep:  # with no BatchNorm, which a small batch of 1x1 maps would starve
        hidden = min(MAPPING, 2 * sizes[0])
        blocks.append(ConvBlock(nn.Conv2d(inputs, hidden, 1), nn.ReLU(True)))
        inputs = hidden
    blocks.append(ConvTransposeBNReLU(inputs, sizes[0], halved(config, len(sizes), up=True), 1, 0))
    upsamplings: list[ConvBlock] = []
    for level, channels in enumerate(sizes):
        if config.deep:
            blocks += [_refinement(channels) for _ in range(REFINEMENTS.get(level, 0))]
        if level + 1 < len(sizes):
            blocks.append(ConvTransposeBNReLU(channels, sizes[level + 1]))
        else:
            blocks.append(
                ConvBlock(nn.ConvTranspose2d(channels, config.channels, 4, 2, 1, bias=False), nn.Tanh())
            )
        upsamplings.append(blocks[-1])
    chain = initialised(BlockChain(*blocks))
    if config.smooth:
        for block in upsamplings:
            Smooth().attach(block)
    return chain


def _discriminator(
    config: Config, sizes: list[int], k: int, outputs: int, stem: bool = False, plain: bool = False
) -> nn.Module:
    """Return blocks that each halve the map, but for a `stem`. An odd `k` pads as "same" does: it rounds up.

    A `plain` one is Radford's, which has no bias even in the blocks without BatchNorm.
    """
    last_size = halved(config, len(sizes) - 1 if stem else len(sizes), up=k % 2 == 1)
    pad = (k - 1) // 2
    return BlockChain(
        d_block(config, config.channels, sizes[0], k, 1 if stem else 2, pad, first=True, plain=plain),
        *(d_block(config, a, b, k, 2, pad) for a, b in pairwise(sizes)),
        ConvBlock(nn.Conv2d(sizes[-1], outputs, last_size, bias=not plain)),
    )


def discriminator(config: Config, outputs: int) -> nn.Module:
    return initialised(_discriminator(config, widths(config), 4, outputs, plain=True))


def discriminator_3x3(config: Config, outputs: int) -> nn.Module:
    sizes = [config.width, *(2 * size for size in widths(config))]
    return initialised(_discriminator(config, sizes, 3, outputs, stem=True))


def discriminator_5x5(config: Config, outputs: int) -> nn.Module:
    return initialised(_discriminator(config, widths(config, 2), 5, outputs), glorot=True)


class Project(nn.Module):
    """Maps [N, Z, 1, 1] to [N, C, H, W] by a dense layer."""

    def __init__(self, inputs: int, channels: int, size: tuple[int, int]) -> None:
        super().__init__()
        self.shape = (*size, channels)
        self.dense = ConvBlock(nn.Conv2d(inputs, size[0] * size[1] * channels, 1))

    def forward(self, x: Tensor, groups: int = 1, twice: bool = False) -> Tensor:
        return self.dense(x, groups, twice).reshape(-1, *self.shape).permute(0, 3, 1, 2)


def generator_5x5(config: Config, inputs: int) -> nn.Module:
    """Return MATLAB's generator, mirrored: "same" crops the odd pixel at the start here, not at the end."""
    sizes = widths(config, 2)[::-1]
    height, width = (max(side - 4, 1) for side in halved(config, len(sizes) - 1, up=True))
    blocks = BlockChain(
        ConvTransposeBNReLU(sizes[0], sizes[1], 5, 1, 0),
        *(ConvTransposeBNReLU(a, b, 5, 2, 2, 1) for a, b in pairwise(sizes[1:])),
        ConvBlock(nn.ConvTranspose2d(sizes[-1], config.channels, 5, 2, 2, 1), nn.Tanh()),
    )
    return initialised(Stack(Project(inputs, sizes[0], (height, width)), blocks), glorot=True)
