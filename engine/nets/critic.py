"""A discriminator on frozen features (Sauer et al. 2021), which knows parts and objects from the start."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ganforge.config.settings import Config
from ganforge.kernels import BlockChain, ConvBlock
from ganforge.nets.convnext import STAGES, ConvNeXt, Dense
from ganforge.nets.parts import SLOPE

MIXED = (40, 80, 128, 256)  # the channels that each head sees
SMALLEST_VIEW, LARGEST_VIEW, LONGEST_VIEW = 96, 160, 256  # its shorter side, and the most of its longer
COARSE = 3  # the side at which the feature loss compares maps


def view(size: tuple[int, int], side: int) -> tuple[int, int]:
    """Returns the width and height, in multiples of 32, of an image whose shorter side becomes `side`."""
    width, height = (min(32 * round(each * side / min(size) / 32), LONGEST_VIEW) for each in size)
    return width, height


class Resize(nn.Module):
    """[N, H, W, C] at another size, as two products, whose gradient needs no atomic sums."""

    down: Tensor
    across: Tensor

    def __init__(self, before: tuple[int, int], after: tuple[int, int]) -> None:
        super().__init__()
        for name, old, new in zip(("across", "down"), before, after, strict=True):
            identity = torch.eye(old)[None, None]
            self.register_buffer(
                name, F.interpolate(identity, (new, old), mode="bilinear", antialias=True)[0, 0]
            )

    def forward(self, x: Tensor) -> Tensor:
        x = torch.tensordot(x, self.down.to(x.dtype), ([1], [1]))  # [N, W, C, H']
        return torch.tensordot(x, self.across.to(x.dtype), ([1], [1])).permute(0, 2, 3, 1)


def as_rgb(images: Tensor, channels: int) -> Tensor:
    """Returns the first `channels` of [N, H, W, C] as colour, without any alpha."""
    return images[..., : min(channels, 3)].expand(-1, -1, -1, 3)


def _head(channels: int, side: int, outputs: int) -> BlockChain:
    blocks = []
    while side > 4:
        blocks.append(ConvBlock(nn.Conv2d(channels, 64, 4, 2, 1, bias=False), nn.LeakyReLU(SLOPE, True)))
        channels, side = 64, side // 2
    if not blocks:
        blocks.append(ConvBlock(nn.Conv2d(channels, 128, 3, 1, 1), nn.LeakyReLU(SLOPE, True)))
        channels = 128
    return BlockChain(*blocks, ConvBlock(nn.Conv2d(channels, outputs, 2)))


class Critic(nn.Module):
    """A head on each of the backbone's stages, behind a fixed whitening and rotation of its channels."""

    def __init__(self, config: Config, outputs: int) -> None:
        super().__init__()
        self.channels = config.channels
        seen = view(config.size, min(max(min(config.size), SMALLEST_VIEW), LARGEST_VIEW))
        sizes = [(seen[0] >> level, seen[1] >> level) for level in range(2, 6)]
        self.resize, self.backbone = Resize(config.size, seen), ConvNeXt()
        self.mixers = nn.ModuleList(map(Dense, STAGES, MIXED))
        self.heads = nn.ModuleList(_head(n, min(size), outputs) for n, size in zip(MIXED, sizes, strict=True))
        self.pools = nn.ModuleList(Resize(size, (COARSE, COARSE)) for size in sizes)

    def features(self, images: Tensor) -> list[Tensor]:
        """Returns the maps that the heads see of images [N, H, W, C]."""
        maps = self.backbone(self.resize(as_rgb(images, self.channels)))
        return [mixer(each) for mixer, each in zip(self.mixers, maps, strict=True)]

    def forward(self, maps: list[Tensor]) -> Tensor:
        """Returns scores [N, outputs, places]."""
        pairs = zip(self.heads, maps, strict=True)
        return torch.cat([head(each.permute(0, 3, 1, 2)).flatten(2) for head, each in pairs], 2)

    def feature_loss(self, real: Iterable[Tensor], fake: list[Tensor]) -> Tensor:
        """Returns the mean squared difference between coarse copies of two batches' maps."""
        differences = (pool(b - a) for pool, a, b in zip(self.pools, real, fake, strict=True))
        return torch.stack([each.float().square().mean() for each in differences]).mean()

    @torch.no_grad()
    def fit(self, images: Tensor, rng: torch.Generator) -> None:
        """Sets the mixers, so that the channels of these images' maps have one mean and one spread."""
        maps = self.backbone(self.resize(as_rgb(images, self.channels)))
        mixer: Any
        for mixer, each in zip(self.mixers, maps, strict=True):
            spread, mean = torch.std_mean(each.flatten(0, 2).float().cpu(), 0)
            rotation = nn.init.orthogonal_(torch.empty(mixer.weight.shape), generator=rng)
            weight = rotation / (spread + 0.1 * spread.mean() + 1e-2)
            mixer.weight.copy_(weight)
            mixer.bias.copy_(-weight @ mean)
