"""Three small projected discriminators on a frozen ResNet-18's features, for recipe files that set `aid`.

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

HEADS = 3
HEAD_WIDTH = 128


def _head(config: Config, channels: int, size: tuple[int, int], outputs: int) -> nn.Module:
    levels = halvings(size)
    blocks = [d_block(config, HEAD_WIDTH if n else channels, HEAD_WIDTH, 4, 2, 1) for n in range(levels)]
    blocks = blocks or [d_block(config, channels, HEAD_WIDTH, 3, 1, 1)]
    score = nn.Conv2d(HEAD_WIDTH, outputs, (size[0] >> levels, size[1] >> levels))
    return initialised(BlockChain(*blocks, ConvBlock(score)))


class Aid(ResNet):
    """Maps images [N, C, H, W] to each head's logits, [N, outputs, 3]."""

    def __init__(self, config: Config, outputs: int) -> None:
        super().__init__(HEADS)
        self.gradient_scale = config.aid_pull
        sizes = ([-(-side >> (1 + level)) for side in halved(config, 1)] for level in range(HEADS))
        self.heads = nn.ModuleList(
            _head(config, channels, (h, w), outputs) for channels, (h, w) in zip(STAGES, sizes, strict=False)
        )

    def forward(self, x: Tensor, groups: int = 1) -> Tensor:
        if x.requires_grad:
            x = x.detach().lerp(x, self.gradient_scale)  # the same values, with a scaled gradient
        maps = islice(self.maps(x), 1, None)  # all but the stem's
        return torch.cat([head(m, groups).flatten(2) for head, m in zip(self.heads, maps, strict=True)], 2)
