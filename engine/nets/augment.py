"""Differentiable augmentation (Zhao et al. 2020), through which D sees all images, and warps of real ones.

x: [N, H, W, C] in [-1, 1]. u: [N, DRAWS] in [0, 1), the random numbers of each image.
"""

import math
from collections.abc import Collection

import torch
import torch.nn.functional as F
from torch import Tensor

DRAWS, WARP_DRAWS = 7, 6
SHIFT, CUTOUT = 1 / 8, 1 / 2  # of a side: the longest shift, and the hole


def _colour(x: Tensor, u: Tensor, colours: int) -> Tensor:
    """Scales saturation by 0 to 2 and contrast by 0.5 to 1.5, and adds +-0.5 of brightness, in one map.

    Channels past the first `colours` stay: alpha, and a pair's input.
    """
    channels = torch.arange(x.shape[3], device=x.device)
    colour = (channels < colours).to(u.dtype)
    same = (channels[:, None] == channels).to(u.dtype)
    grey = colour[:, None] * colour / colours
    saturation, contrast, brightness = (u[:, i, None, None] for i in range(3))
    mix = (contrast + 0.5) * (grey + 2 * saturation * (same - grey))
    mix = same + colour * (mix - same)
    pixels = x.flatten(1, 2)
    mean = x[..., :colours].mean((1, 2, 3))[:, None, None]
    offset = colour * ((0.5 - contrast) * mean + brightness - 0.5)
    return torch.baddbmm(offset.to(x.dtype), pixels, mix.to(x.dtype)).view(x.shape)


def _inside(places: Tensor, low: float, high: float) -> Tensor:
    return (places >= low) & (places < high)


def _shift(x: Tensor, u: Tensor) -> Tensor:
    """Shifts by whole pixels, filling with grey. As a masked rotation, it never sums two gradients."""
    n, h, w, c = x.shape
    down, across = (
        (u[:, i, None] * (2 * round(side * SHIFT) + 1)).long() - round(side * SHIFT)
        for i, side in ((3, h), (4, w))
    )
    rows, columns = torch.arange(h, device=x.device) + down, torch.arange(w * c, device=x.device) + across * c
    x = x.reshape(n, h, w * c)
    x = x.gather(1, (rows % h)[:, :, None].expand_as(x)).gather(2, (columns % (w * c))[:, None].expand_as(x))
    kept = _inside(rows, 0, h)[:, :, None].to(x.dtype) * _inside(columns, 0, w * c)[:, None].to(x.dtype)
    return (x * kept).view(n, h, w, c)


def _cutout(x: Tensor, u: Tensor) -> Tensor:
    """Paints a grey rectangle, centred anywhere."""
    rows, columns = (
        _inside((torch.arange(side, device=x.device) + 0.5) / side - u[:, i, None] + CUTOUT / 2, 0, CUTOUT)
        for i, side in ((5, x.shape[1]), (6, x.shape[2]))
    )
    return x * ~(rows[:, :, None, None] & columns[:, None, :, None])


def augment(x: Tensor, u: Tensor, kinds: Collection[str], colours: int = 3) -> Tensor:
    x = _colour(x, u, min(colours, x.shape[3])) if "colour" in kinds else x
    x = _colour(x, 0.25 + u / 2, min(colours, x.shape[3])) if "mild-colour" in kinds else x  # half as far
    x = _shift(x, u) if "shift" in kinds else x
    return _cutout(x, u) if "cutout" in kinds else x


def draw_warps(u: Tensor, share: float, rng: torch.Generator) -> None:
    """Fills `warp`'s `u`, so that all but a `share` of the images are only shifted."""
    u.uniform_(-1, 1, generator=rng)
    if share < 1:
        u[:, 2:] *= torch.empty_like(u[:, :1]).bernoulli_(share, generator=rng)


def warp(
    x: Tensor,
    u: Tensor,
    shift: float,
    zoom: float,
    degrees: float,
    shear: float = 0,
    edge: str = "reflection",
) -> Tensor:
    """Returns a random view of each image. `u` is [N, WARP_DRAWS] in [-1, 1); `edge` is `grid_sample`'s.

    A shift alone moves whole pixels, and so blurs nothing.
    """
    (_, h, w, _), (across, down, near, turn, lean, wide) = x.shape, u[:, :, None, None].unbind(1)
    scale, angle, stretch = (1 + zoom) ** near, math.radians(degrees) * turn, (1 + shear) ** (wide / 2)
    cos, sin = scale * angle.cos(), scale * angle.sin()
    rows, columns = (torch.arange(side, device=x.device) - (side - 1) / 2 for side in (h, w))
    rows, columns = rows[:, None] / stretch, columns * stretch + shear * lean * rows[:, None]
    xs = cos * columns - sin * rows + (shift * w * across).round()
    ys = sin * columns + cos * rows + (shift * h * down).round()
    grid = torch.stack([xs * (2 / w), ys * (2 / h)], 3)
    mode = "bilinear" if zoom or degrees or shear else "nearest"
    return F.grid_sample(x.permute(0, 3, 1, 2), grid, mode, edge, False).permute(0, 2, 3, 1)
