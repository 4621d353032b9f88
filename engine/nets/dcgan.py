"""Radford's DCGAN pair, for any image size. At 64x64 they are the networks of pytorch/examples."""

import itertools

from torch import Tensor, nn

from ganforge.config import Config
from ganforge.kernels import BlockChain, ConvBlock, ConvBNLeakyReLU, ConvTransposeBNReLU


def _widths(config: Config) -> list[int]:
    """Channels after each halving of the image, until its shorter side is under 8."""
    halvings = max(1, (min(config.size) // 4).bit_length() - 1)
    return [config.width * 2 ** min(level, 3) for level in range(halvings)]


def _initialise(layer: nn.Module) -> None:
    if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
        nn.init.normal_(layer.weight, 0.0, 0.02)
    elif isinstance(layer, nn.BatchNorm2d):
        nn.init.normal_(layer.weight, 1.0, 0.02)


class Generator(nn.Module):
    """latents: [N, Z] -> images: [N, C, H, W] in [-1, 1]. A size that doubling overshoots is cropped."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        widths = _widths(config)[::-1]
        self.width, self.height = config.size
        seed = (-(-self.height >> len(widths)), -(-self.width >> len(widths)))
        self.blocks = BlockChain(
            ConvTransposeBNReLU(config.latent, widths[0], seed, 1, 0),
            *(ConvTransposeBNReLU(a, b) for a, b in itertools.pairwise(widths)),
            ConvBlock(nn.ConvTranspose2d(widths[-1], config.channels, 4, 2, 1, bias=False), nn.Tanh()),
        )
        self.apply(_initialise)

    def forward(self, latents: Tensor) -> Tensor:
        images = self.blocks(latents[:, :, None, None])
        spare_h, spare_w = images.shape[2] - self.height, images.shape[3] - self.width
        if spare_h or spare_w:
            images = images.narrow(2, spare_h // 2, self.height).narrow(3, spare_w // 2, self.width)
        return images


class Discriminator(nn.Module):
    """images: [N, C, H, W] -> logits: [N]. Each of the batch's `groups` has its own BN statistics."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        widths = _widths(config)
        left = (config.size[1] >> len(widths), config.size[0] >> len(widths))
        self.blocks = BlockChain(
            ConvBlock(nn.Conv2d(config.channels, widths[0], 4, 2, 1, bias=False), nn.LeakyReLU(0.2, True)),
            *(ConvBNLeakyReLU(a, b) for a, b in itertools.pairwise(widths)),
            ConvBlock(nn.Conv2d(widths[-1], 1, left, bias=False)),
        )
        self.apply(_initialise)

    def forward(self, images: Tensor, groups: int = 1) -> Tensor:
        return self.blocks(images, groups).flatten()
