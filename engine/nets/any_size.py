"""A paired model as users meet it: pixels in and pixels out, at any size."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ganforge.base.pixels import LUMA
from ganforge.config.settings import Config
from ganforge.nets.colour import chroma

LONGEST = 8  # times the training size; a longer panorama is squeezed
CUDA_REDUCTION = 16  # PyTorch keeps the filter in shared memory, which a steeper one may not fit
RADIUS, FLAT = 2, 3e-3  # of the guided filter: in working pixels, and the variance of an area with no edge


def _resized(x: Tensor, size: list[int]) -> Tensor:
    """As Pillow resized the training images."""
    steep = x.is_cuda and max(x.shape[2] / size[0], x.shape[3] / size[1]) > CUDA_REDUCTION
    return F.interpolate(x.cpu() if steep else x, size, mode="bicubic", antialias=True).to(x.device)


def _local(x: Tensor) -> Tensor:
    return F.avg_pool2d(F.pad(x, [RADIUS] * 4, mode="replicate"), 2 * RADIUS + 1, 1)


def _coloured(levels: Tensor, small: Tensor, drawn: Tensor) -> list[Tensor]:
    """The red, green and blue of `levels`, [N, 1, H, W] in 0..255, with the chroma of `drawn` and their luma.

    Near each place, chroma is fitted as a line in luma, so that it follows edges which only the full image
    has (He and Sun 2015). Full-size planes are made one at a time, which keeps a large photo's memory low.
    """
    guide, tones = (small + 1) / 2, 127.5 * chroma(drawn, 1)[:, ::2]
    mean, tone = _local(guide), _local(tones)
    slope = (_local(guide * tones) - mean * tone) / (_local(guide * guide) - mean * mean + FLAT)
    lines = torch.cat([_local(slope) / 255, _local(tone - slope * mean)], 1)

    def full(plane: int) -> Tensor:
        return F.interpolate(lines[:, plane : plane + 1], levels.shape[2:], mode="bilinear")

    red, blue = (full(plane) * levels + full(2 + plane) for plane in range(2))
    green = red * (-LUMA[0] / LUMA[1]) + blue * (-LUMA[2] / LUMA[1])
    # A colour too strong for its brightness is weakened. Clipping a channel would change the brightness.
    above = red.maximum(green).maximum(blue) / (255.01 - levels)
    below = red.minimum(green).minimum(blue) / (-0.01 - levels)
    excess = above.maximum(below).clamp(min=1)
    return [levels + each / excess for each in (red, green, blue)]


class AnySize(nn.Module):
    """uint8 [N, H, W, C] -> uint8 [N, H, W, C']. The generator sees them at the scale that it trained on."""

    def __init__(self, generator: nn.Module, config: Config) -> None:
        super().__init__()
        self.generator, self.config = generator, config
        self.eval()

    def _working(self, height: int, width: int) -> list[Any]:
        """Its height and width, which stay symbols in the ONNX file."""
        fit, (across, down) = self.config.fit, self.config.size
        sides = ((down, height * across // width), (across, width * down // height))  # trained, and in scale
        if fit == "pad":
            return [torch.sym_max(torch.sym_min(own, scaled), 1) for own, scaled in sides]
        longest = 1 if fit == "stretch" else LONGEST
        return [torch.sym_min(torch.sym_max(own, scaled), longest * own) for own, scaled in sides]

    def forward(self, image: Tensor) -> Tensor:
        (count, height, width, channels), scaled = image.shape, self.config.fit != "patch"
        # ONNX Runtime would copy a single plane to transpose it, three times over.
        levels = (
            image.reshape(count, 1, height, width) if channels == 1 else image.permute(0, 3, 1, 2)
        ).float()
        small = _resized(levels, self._working(height, width)).clamp(0, 255) if scaled else levels
        drawn = self.generator(small := small / 127.5 - 1)
        if self.config.reads == "colours":
            planes = _coloured(levels, small, drawn)
        else:
            drawn = (drawn + 1) * 127.5
            planes = [_resized(drawn, [height, width]) if scaled else drawn]
        return torch.cat([(p + 0.5).clamp(0, 255).to(torch.uint8) for p in planes], 1).permute(0, 2, 3, 1)
