"""Wraps a paired generator so that it takes and returns pixels of any size."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ganforge.base.pixels import LUMA
from ganforge.config.settings import Config
from ganforge.nets.colour import chroma

MAX_ASPECT = 8  # times the training size; a longer panorama is squeezed
RADIUS = 2  # of the guided filter, in working pixels
EPSILON = 3e-3  # its regulariser: the variance of an area with no edge


def _bicubic(old: int, new: int, device: torch.device) -> Tensor:
    """Return the matrix [old, new] of Pillow's antialiased bicubic filter."""
    sources, targets = (torch.arange(side, device=device).float() + 0.5 for side in (old, new))
    scale = (sources.amax(0) + 0.5) / (targets.amax(0) + 0.5)
    x = ((sources[:, None] - targets * scale).abs() / scale.clamp(min=1)).clamp(max=2)
    weights = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)
    return weights / weights.sum(0)


def _resized(x: Tensor, size: list[int], enlarges: bool = False) -> Tensor:
    """Resize [N, H, W, C] as Pillow resized the training images. Few runtimes antialias a `Resize`.

    Of its two products, the one for rows needs no transposing, so that one meets the larger image.
    """
    down, across = (_bicubic(old, new, x.device) for old, new in zip(x.shape[1:3], size, strict=True))

    def rows(x: Tensor) -> Tensor:
        return (down.T @ x.flatten(2)).unflatten(2, x.shape[2:])

    def columns(x: Tensor) -> Tensor:
        return (x.transpose(2, 3) @ across).transpose(2, 3)

    return rows(columns(x)) if enlarges else columns(rows(x))


def _box_mean(x: Tensor) -> Tensor:
    return F.avg_pool2d(F.pad(x, [RADIUS] * 4, mode="replicate"), 2 * RADIUS + 1, 1)


def _guided_colours(levels: Tensor, small: Tensor, drawn: Tensor) -> list[Tensor]:
    """Return red, green and blue with the luma `levels`, [N, 1, H, W] in 0..255, and the chroma of `drawn`.

    Near each place, chroma is fitted as a line in luma, so that it follows edges which only the full image
    has (He and Sun 2015). Full-size planes are made one at a time, which keeps a large photo's memory low.
    """
    guide = (small + 1) / 2
    tones = 127.5 * chroma(drawn, 1)[:, ::2]  # red and blue
    guide_mean, tone_mean = _box_mean(guide), _box_mean(tones)
    covariance = _box_mean(guide * tones) - guide_mean * tone_mean
    slope = covariance / (_box_mean(guide * guide) - guide_mean * guide_mean + EPSILON)
    lines = torch.cat([_box_mean(slope) / 255, _box_mean(tone_mean - slope * guide_mean)], 1)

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
    """Maps uint8 [N, H, W, C] to uint8 [N, H, W, C']. The generator runs at the scale that it trained on."""

    def __init__(self, generator: nn.Module, config: Config) -> None:
        super().__init__()
        self.generator, self.config = generator, config
        self.eval()

    def _working_size(self, height: int, width: int) -> list[Any]:
        """Return the height and width that the generator sees, which stay symbols in the ONNX file."""
        across, down = self.config.size
        sides = ((down, height * across // width), (across, width * down // height))  # trained, and in scale
        if self.config.fit == "pad":
            return [torch.sym_max(torch.sym_min(trained, scaled), 1) for trained, scaled in sides]
        longest = 1 if self.config.fit == "stretch" else MAX_ASPECT
        return [torch.sym_min(torch.sym_max(trained, scaled), longest * trained) for trained, scaled in sides]

    def forward(self, image: Tensor) -> Tensor:
        count, height, width, _ = image.shape
        scaled = self.config.fit != "patch"
        levels = image.float()  # TensorRT takes uint8 only at a graph's ends
        small = _resized(levels, self._working_size(height, width)).clamp(0, 255) if scaled else levels
        drawn = self.generator(small := small.permute(0, 3, 1, 2) / 127.5 - 1)
        if self.config.reads == "colours":  # ONNX Runtime would copy a single plane to transpose it
            planes = _guided_colours(levels.reshape(count, 1, height, width), small, drawn)
            levels = torch.cat([each.reshape(count, height, width, 1) for each in planes], 3)
        else:
            levels = (drawn.permute(0, 2, 3, 1) + 1) * 127.5
            levels = _resized(levels, [height, width], enlarges=True) if scaled else levels
        return levels.round().clamp(0, 255).to(torch.uint8)
