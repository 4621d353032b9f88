"""What the families are assembled from. Every part is called as `BlockChain` is."""

import torch.nn.functional as F
from torch import Tensor, nn

from ganforge.config.settings import Config
from ganforge.kernels import BlockChain, ConvBlock
from ganforge.kernels.ops import rectify_

SLOPE = 0.2
NARROWEST = 16  # channels that `taper` leaves


def halvings(size: tuple[int, int]) -> int:
    """Return how often an image is halved until its shorter side is under 8."""
    return max(0, (min(size) // 4).bit_length() - 1)


def tapered(config: Config) -> int:
    """Return how many levels next to the image are narrower than `width`."""
    return max(halvings(config.size) - halvings((64, 64)), 0) if config.taper else 0


def widths(config: Config, fewest: int = 1, most: int | None = None) -> list[int]:
    """Return the channels after each halving of the image."""
    levels = range(max(fewest, halvings(config.size)))[:most]
    narrowest = min(config.width, NARROWEST)
    levels_past = (level - tapered(config) for level in levels)  # from the first of full width
    return [max(int(config.width * 2 ** min(level, config.doublings)), narrowest) for level in levels_past]


def padded(x: Tensor, multiple: int) -> Tensor:
    """Return [N, C, H, W] with its last row and column repeated, until each side is a `multiple`."""
    down, across = ((side + multiple - 1) // multiple * multiple - side for side in x.shape[2:])
    return F.pad(x, (0, across, 0, down), mode="replicate")


def halved(config: Config, times: int, up: bool = False) -> tuple[int, int]:
    """Return the image's height and width after so many halvings, rounded down or `up`."""
    height, width = (-(-side >> times) if up else side >> times for side in config.size[::-1])
    return height, width


def d_block(
    config: Config,
    in_channels: int,
    out_channels: int,
    kernel: int,
    stride: int,
    pad: int,
    *,
    first: bool = False,
    linear: bool = False,
    plain: bool = False,
    slope: float = SLOPE,
) -> ConvBlock:
    """Return a block of D. The `first` has no BatchNorm, nor a bias if `plain`; `linear` omits the ReLU."""
    batch = config.d_norm == "batch"
    bias = not batch or (first and not plain)
    norm: list[nn.Module] = [nn.BatchNorm2d(out_channels)] if batch and not first else []
    activation = [] if linear else [nn.LeakyReLU(slope, True) if slope else nn.ReLU(True)]
    return ConvBlock(nn.Conv2d(in_channels, out_channels, kernel, stride, pad, bias=bias), *norm, *activation)


class Stack(nn.Sequential):
    """Runs parts in a row, without fusing across their borders."""

    def forward(self, input: Tensor, groups: int = 1, twice: bool = False) -> Tensor:
        for part in self:
            input = part(input, groups, twice)
        return input


class Residual(nn.Module):
    def __init__(self, main: BlockChain, skip: ConvBlock | None, slope: float) -> None:
        super().__init__()
        self.main, self.skip, self.slope = main, skip, slope

    def forward(self, x: Tensor, groups: int = 1, twice: bool = False) -> Tensor:
        out = self.main(x, groups, twice) + (x if self.skip is None else self.skip(x, groups, twice))
        return rectify_(out, self.slope, twice)


def initialised(net: nn.Module, glorot: bool = False) -> nn.Module:
    """Return `net` with zero biases, and DCGAN's normal weights or Glorot's uniform ones."""
    for layer in net.modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
            for weight in layer.parameters():
                if weight.dim() == 1:
                    nn.init.zeros_(weight)
                elif glorot:
                    nn.init.xavier_uniform_(weight)
                else:
                    nn.init.normal_(weight, 0.0, 0.02)
        elif isinstance(layer, nn.BatchNorm2d) and not glorot:
            nn.init.normal_(layer.weight, 1.0, 0.02)
    return net
