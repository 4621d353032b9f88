"""A shallow U-Net, which sees about 60 pixels across and so works on any part of any photo."""

import torch
from torch import Tensor, nn

from ganforge.kernels import BlockChain, ConvBlock, ConvBNLeakyReLU, ConvTransposeBNReLU
from ganforge.nets.layers import Smooth
from ganforge.nets.parts import initialised, padded


class Hourglass(nn.Module):
    """Maps [N, inputs, H, W] of any size to [N, outputs, H, W]. `fine` adds a layer next to the output."""

    def __init__(self, inputs: int, outputs: int, width: int, fine: bool = False) -> None:
        super().__init__()
        self.encoder = nn.ModuleList([
            ConvBNLeakyReLU(inputs, width),
            BlockChain(ConvBNLeakyReLU(width, 2 * width), ConvBNLeakyReLU(2 * width, 2 * width, 3, 1)),
            BlockChain(ConvBNLeakyReLU(2 * width, 4 * width), ConvBNLeakyReLU(4 * width, 4 * width, 3, 1)),
        ])  # fmt: skip
        last: list[ConvBlock] = [ConvBNLeakyReLU(2 * width, width, 3, 1)] if fine else []
        last.append(ConvBlock(nn.ConvTranspose2d(width if fine else 2 * width, outputs, 4, 2, 1)))
        ups = ConvTransposeBNReLU(4 * width, 2 * width), ConvTransposeBNReLU(4 * width, width)
        self.decoder = nn.ModuleList([*ups, BlockChain(*last)])
        initialised(self)
        for block in ups:
            Smooth().attach(block)

    def forward(self, inputs: Tensor) -> Tensor:
        x = padded(inputs, 2 ** len(self.encoder))
        maps = [x := block(x) for block in self.encoder]
        x = self.decoder[0](maps.pop())
        for block in list(self.decoder)[1:]:
            x = block(torch.cat([x, maps.pop()], 1))
        return x.narrow(2, 0, inputs.shape[2]).narrow(3, 0, inputs.shape[3])
