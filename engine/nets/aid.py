"""Help for a discriminator that has few images: three small ones, on a pretrained ResNet-18's features.

They know edges and textures from the start, and give G its detail (Sauer et al. 2021; Kumari et al. 2022).
Alone, or from the first step, they leave it grey and repetitive.
"""

from itertools import islice

import torch
from torch import Tensor, nn

from ganforge.config.settings import Config
from ganforge.kernels import BlockChain, ConvBlock
from ganforge.nets.parts import d_block, halved, halvings, initialised
from ganforge.nets.pretrained import STAGES, ResNet

HEADS, HEAD = 3, 128  # how many, and their channels


def _head(config: Config, channels: int, size: tuple[int, int], outputs: int) -> nn.Module:
    blocks = [d_block(config, HEAD if level else channels, HEAD, 4, 2, 1) for level in range(halvings(size))]
    left = (size[0] >> len(blocks), size[1] >> len(blocks))
    blocks = blocks or [d_block(config, channels, HEAD, 3, 1, 1)]
    return initialised(BlockChain(*blocks, ConvBlock(nn.Conv2d(HEAD, outputs, left))))


class Aid(ResNet):
    """images: [N, C, H, W] -> [N, outputs, 3]."""

    def __init__(self, config: Config, outputs: int) -> None:
        super().__init__(HEADS)
        self.pull = config.aid_pull
        sizes = ([-(-side >> (1 + level)) for side in halved(config, 1)] for level in range(HEADS))
        self.heads = nn.ModuleList(
            _head(config, channels, (h, w), outputs) for channels, (h, w) in zip(STAGES, sizes, strict=False)
        )

    def forward(self, x: Tensor, groups: int = 1) -> Tensor:
        maps = islice(self.maps(x.detach().lerp(x, self.pull) if x.requires_grad else x), 1, None)
        return torch.cat([head(m, groups).flatten(2) for head, m in zip(self.heads, maps, strict=True)], 2)
