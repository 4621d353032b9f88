"""Discriminators with K + 1 outputs, and the generator of the published semi-supervised GAN."""

from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn

from ganforge.config.settings import Config
from ganforge.kernels import BlockChain, ConvBlock, ConvTransposeBNReLU
from ganforge.nets.dcgan import Project
from ganforge.nets.parts import SLOPE, Stack, d_block, halved, halvings, initialised, widths
from ganforge.nets.pretrained import STAGES, ResNet


class Classifier(nn.Module):
    """Maps images [N, C, H, W] to the last hidden layer's features [N, F] and logits [N, classes + 1]."""

    def __init__(self, config: Config, classes: int) -> None:
        super().__init__()
        self.encoder = None if config.encoder == "none" else ResNet()
        layers = _pretrained if self.encoder else _published if config.network == "ss-dcgan" else _pooled
        *blocks, last = layers(config)
        self.blocks = initialised(BlockChain(*blocks, last))
        self.head = initialised(ConvBlock(nn.Conv2d(last[0].out_channels, classes + 1, 1)))  # type: ignore[arg-type]

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        maps = [*self.encoder.maps(images)][-1] if self.encoder else images
        features = self.blocks(maps).mean((2, 3), keepdim=True)
        return features.flatten(1), self.head(features).flatten(1)


def _pooled(config: Config) -> list[ConvBlock]:
    most = min(config.size).bit_length() - 1  # the image cannot be halved more often
    sizes = pairwise([config.channels, *widths(config, 3, most)])
    block = partial(d_block, config, slope=0 if config.network == "semi-relu" else SLOPE)
    return [each for a, b in sizes for each in (block(a, b, 4, 2, 1), block(b, b, 3, 1, 1))]


def _pretrained(config: Config) -> list[ConvBlock]:
    return [d_block(config, STAGES[-1], 8 * config.width, 1, 1, 0)]


def _published(config: Config) -> list[ConvBlock]:
    """Return seven convolutions and a dense layer. From 128 px, each doubling adds two convolutions."""
    sizes = widths(config, 3, min(max(3, halvings(config.size) - 1), min(config.size).bit_length() - 1))
    blocks = [d_block(config, config.channels, sizes[0], 3, 1, 1, first=True)]
    for a, b in pairwise([sizes[0], *sizes]):
        blocks += [d_block(config, a, b, 4, 2, 1), d_block(config, b, b, 3, 1, 1)]
    dense = nn.Conv2d(sizes[-1], 8 * config.width, halved(config, len(sizes)))
    return [*blocks, ConvBlock(dense, nn.LeakyReLU(SLOPE, True))]


class OneHot(nn.Module):
    """Reads the channels past the first `latent` as a class: the largest becomes 1, and the others 0."""

    def __init__(self, latent: int) -> None:
        super().__init__()
        self.latent = latent

    def forward(self, x: Tensor, groups: int = 1, twice: bool = False) -> Tensor:
        noise, rest = x[:, : self.latent], x[:, self.latent :]
        classes = torch.arange(rest.shape[1], device=x.device)[:, None, None]
        return torch.cat([noise, (rest.argmax(1, keepdim=True) == classes).to(x.dtype)], 1)


def published_generator(config: Config, inputs: int) -> nn.Module:
    """Return two dense layers and five transposed convolutions. From 64 px, each doubling adds one."""
    n = config.width
    extra = max(0, halvings(config.size) - 3)
    convolutions = BlockChain(
        ConvTransposeBNReLU(4 * n, 4 * n, 3, 1, 1),
        *(ConvTransposeBNReLU(4 * n, 4 * n) for _ in range(extra)),
        ConvTransposeBNReLU(4 * n, 2 * n),
        ConvTransposeBNReLU(2 * n, 2 * n, 3, 1, 1),
        ConvTransposeBNReLU(2 * n, n),
        ConvBlock(nn.ConvTranspose2d(n, config.channels, 3, 1, 1), nn.Tanh()),
    )
    first = ConvBlock(nn.Conv2d(inputs, 8 * n, 1, bias=False), nn.BatchNorm2d(8 * n), nn.ReLU(True))
    second = Project(8 * n, 4 * n, halved(config, 2 + extra, up=True))
    return initialised(Stack(OneHot(config.latent), first, second, convolutions))


class Probabilities(nn.Module):
    """Maps uint8 [N, H, W, C] to [N, classes]. The "generated" output is dropped before the softmax."""

    def __init__(self, classifier: nn.Module) -> None:
        super().__init__()
        self.classifier = classifier
        self.eval()

    def forward(self, image: Tensor) -> Tensor:
        return self.classifier(image.float().permute(0, 3, 1, 2) / 127.5 - 1)[1][:, :-1].softmax(1)
