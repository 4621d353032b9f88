"""Radford's DCGAN pair, for any image size. At 64x64 they are the networks of pytorch/examples."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

from ganforge.config import Config
from ganforge.kernels import BlockChain, ConvBlock, ConvBNLeakyReLU, ConvTransposeBNReLU
from ganforge.nets.layers import ClassVectors, SpectralNorm, smooth

PROJECTION = 63  # D's outputs that the class weighs; with the plain score they fill a tile of 64


def _widths(config: Config) -> list[int]:
    """Channels after each halving of the image, until its shorter side is under 8."""
    halvings = max(1, (min(config.size) // 4).bit_length() - 1)
    return [config.width * 2 ** min(level, 3) for level in range(halvings)]


def _initialise(layer: nn.Module) -> None:
    if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
        nn.init.normal_(layer.weight, 0.0, 0.02)
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)
    elif isinstance(layer, nn.BatchNorm2d):
        nn.init.normal_(layer.weight, 1.0, 0.02)


class Generator(nn.Module):
    """latents: [N, Z] -> images: [N, C, H, W] in [-1, 1]. A size that doubling overshoots is cropped.

    With `classes`, a learned vector for each image's label is appended to its latent.
    """

    def __init__(self, config: Config, classes: int = 0) -> None:
        super().__init__()
        widths = _widths(config)[::-1]
        self.width, self.height = config.size
        seed = (-(-self.height >> len(widths)), -(-self.width >> len(widths)))
        self.blocks = BlockChain(
            ConvTransposeBNReLU(config.latent * (2 if classes else 1), widths[0], seed, 1, 0),
            *(ConvTransposeBNReLU(a, b) for a, b in itertools.pairwise(widths)),
            ConvBlock(nn.ConvTranspose2d(widths[-1], config.channels, 4, 2, 1, bias=False), nn.Tanh()),
        )
        self.apply(_initialise)
        self.classes = ClassVectors(classes, config.latent, 1) if classes else None
        if config.smooth:
            smooth(self)

    def forward(self, latents: Tensor, labels: Tensor | None = None) -> Tensor:
        if self.classes:
            latents = torch.cat([latents, self.classes(labels)], 1)
        images = self.blocks(latents[:, :, None, None])
        spare_h, spare_w = images.shape[2] - self.height, images.shape[3] - self.width
        if spare_h or spare_w:
            images = images.narrow(2, spare_h // 2, self.height).narrow(3, spare_w // 2, self.width)
        return images


class Discriminator(nn.Module):
    """images: [N, C, H, W] -> scores: [N]. `groups` and `twice` are those of `BlockChain`.

    With `classes`, the score gains the product of further outputs and the label's vector
    (Miyato and Koyama 2018).
    """

    def __init__(self, config: Config, classes: int = 0) -> None:
        super().__init__()

        def plain(a: int, b: int) -> ConvBlock:
            return ConvBlock(nn.Conv2d(a, b, 4, 2, 1, bias=config.d_norm != "batch"), nn.LeakyReLU(0.2, True))

        inner = ConvBNLeakyReLU if config.d_norm == "batch" else plain
        widths = _widths(config)
        left = (config.size[1] >> len(widths), config.size[0] >> len(widths))
        self.blocks = BlockChain(
            plain(config.channels, widths[0]),
            *(inner(a, b) for a, b in itertools.pairwise(widths)),
            ConvBlock(nn.Conv2d(widths[-1], 1 + PROJECTION * bool(classes), left, bias=False)),
        )
        self.apply(_initialise)
        self.classes = ClassVectors(classes, PROJECTION, PROJECTION**-0.5) if classes else None
        if config.d_norm == "spectral":
            for conv in [layer for layer in self.modules() if isinstance(layer, nn.Conv2d)]:
                register_parametrization(conv, "weight", SpectralNorm(conv.weight))
        self.bounded = config.d_norm == "spectral"

    def forward(
        self, images: Tensor, labels: Tensor | None = None, groups: int = 1, twice: bool = False
    ) -> Tensor:
        out = self.blocks(images, groups, twice).flatten(1)
        if not self.classes:
            return out.flatten()
        vectors = self.classes(labels)
        return out[:, 0] + (out[:, 1:] * (F.normalize(vectors) if self.bounded else vectors)).sum(1)
