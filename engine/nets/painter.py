"""The generator of `paint`, which draws a defect under a mask and leaves the rest of a surface as it is.

It works on the logarithm of brightness and sees only differences of that. So what it draws is a factor on the
surface, and is lit as its surroundings are. Maps are [N, C, H, W], and masks [N, 1, H, W] of 0 and 1.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ganforge.config.settings import Config
from ganforge.nets.codes import Prior
from ganforge.nets.hourglass import Hourglass
from ganforge.nets.layers import ClassVectors
from ganforge.nets.parts import padded

REACH = 3  # pixels around a mask that may change
BLACK = 0.2  # is added before the logarithm, of a range of 2, so that noise in the shadows stays small
FILL_LEVELS = 5
KEPT_CHROMA = 0.5  # a defect starts with this share of its surface's colour
STRENGTH = 0.1  # the spread of the logarithm of a new defect's contrast, besides that of the real ones
RIDGE = 0.003  # a setting with less variance than this hardly moves the code
NOISE_TILE = 32  # the latent is laid out as a square of this side, at half of the resolution
PLANES = 16  # that the network takes; a class's vector fills those that are left


def logarithm(images: Tensor) -> Tensor:
    return (images.float() + (1 + BLACK)).clamp(min=BLACK).log()


def blurred(x: Tensor, radius: int) -> Tensor:
    x, side = F.pad(x, [radius] * 4, mode="replicate"), 2 * radius + 1
    return F.avg_pool2d(F.avg_pool2d(x, (side, 1), 1), (1, side), 1)


def _grown(mask: Tensor, radius: int) -> Tensor:
    return (blurred(mask, radius) > 1e-3).to(mask.dtype)


def filled(x: Tensor, hole: Tensor) -> Tensor:
    """Returns `x` with the hole filled from around it, by a push-pull pyramid (Gortler et al. 1996)."""
    levels = [padded(torch.cat([x * (1 - hole), 1 - hole], 1), 2**FILL_LEVELS)]
    for _ in range(FILL_LEVELS):
        levels.append(F.avg_pool2d(levels[-1], 2))
    whole = levels[-1].mean((2, 3), keepdim=True)
    # A mask with no surface around it leaves only the mean of what it covers.
    fill = (whole[:, :-1] + 1e-6 * x.mean((2, 3), keepdim=True)) / (whole[:, -1:] + 1e-6)
    for number, level in enumerate(reversed(levels)):
        fill = F.interpolate(fill, scale_factor=2.0, mode="bilinear") if number else fill
        sums, weight = level[:, :-1], level[:, -1:]
        fill = fill + (sums - weight * fill) / weight.clamp(min=0.5)
    return fill.narrow(2, 0, x.shape[2]).narrow(3, 0, x.shape[3])


def _undertone(fill: Tensor) -> Tensor:
    """Returns the surface with the part of its colour that a defect keeps."""
    return torch.lerp(fill.mean(1, keepdim=True), fill, KEPT_CHROMA)


def _mean_under(mask: Tensor, x: Tensor) -> Tensor:
    return (x * mask).sum((2, 3), keepdim=True) / mask.sum((2, 3), keepdim=True).clamp(min=1)


def _setting(fill: Tensor, mask: Tensor) -> Tensor:
    """Returns what a defect's code depends on, [N, C + 1]: its surface's colour, and its own thickness."""
    colour, thickness = _mean_under(mask, fill), _mean_under(mask, blurred(mask, 4))
    return torch.cat([colour - colour.mean(1, keepdim=True), thickness], 1).flatten(1)


def erased(images: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns real defects' surfaces as they might have been, their codes [N, C + 1] and their settings.

    The hole is filled, and given the grain of another part of the image. A code is the defect's mean colour
    against that surface, and its spread.
    """
    x, mask = logarithm(images), mask.float()
    fill = filled(x, hole := _grown(mask, REACH))
    grain = (fill - blurred(fill, 2)).roll((x.shape[2] // 2, x.shape[3] // 2), (2, 3))
    change = x - _undertone(fill)
    mean = _mean_under(mask, change)
    spread = _mean_under(mask, (change - mean).mean(1, keepdim=True).square()).sqrt()
    codes = torch.cat([mean, spread], 1).flatten(1)
    return (fill + hole * grain).exp() - (1 + BLACK), codes, _setting(fill, mask)


class Painter(nn.Module):
    """Takes surfaces in [-1, 1], masks, latents [N, Z] and labels [N] to those surfaces with defects."""

    trend: Tensor

    def __init__(self, config: Config, classes: int) -> None:
        super().__init__()
        self.noise_shape = (config.latent,)
        self.register_buffer("trend", torch.zeros(config.channels + 1, config.channels + 1))
        self.prior = Prior(config.channels + 1, config.latent, classes)
        self.classes = ClassVectors(classes, PLANES - 5 - self.prior.length, 0.3)
        self.net = Hourglass(PLANES, config.channels + 1, config.width, fine=True)

    def fit(self, codes: Tensor, settings: Tensor, labels: Tensor, rng: torch.Generator) -> None:
        """Fits how real codes follow their settings, by ridge regression, and the prior to what is left."""
        codes, settings, labels = codes.cpu(), settings.cpu(), labels.cpu()
        alike = F.normalize((labels[:, None] == labels).float(), p=1)
        x, y = (each - alike @ each for each in (settings, codes))  # within classes, which differ in both
        ridge = RIDGE * len(x) * torch.eye(x.shape[1])
        self.trend.copy_(trend := torch.linalg.solve(x.T @ x + ridge, x.T @ y))
        self.prior.fit(codes - settings @ trend, labels, rng, len(codes))

    def forward(
        self, surface: Tensor, mask: Tensor, latents: Tensor, labels: Tensor, codes: Tensor | None = None
    ) -> Tensor:
        """Training gives the `codes` of real defects. Otherwise the prior makes them of the latents."""
        x, mask = logarithm(surface), mask.float()
        fill, grain = filled(x, _grown(mask, REACH)), x - blurred(x, 2)
        if codes is None:
            strength = (STRENGTH * latents[:, -1:].clamp(-2, 2)).exp()
            codes = (self.prior(latents, labels) + _setting(fill, mask) @ self.trend) * strength
        codes = codes[:, :, None, None]
        light, reach = fill.mean(1, keepdim=True), blurred(_grown(mask, REACH - 1), 1)
        down, across = (torch.arange(side, device=x.device) // 2 % NOISE_TILE for side in x.shape[2:])
        noise = latents[:, (down[:, None] * NOISE_TILE + across) % latents.shape[1]][:, None]
        planes = [
            mask, 2 * blurred(mask, 8), 4 * (light - blurred(light, 8)).clamp(-0.5, 0.5),
            8 * grain.mean(1, keepdim=True) * reach, noise * reach, 2 * codes * mask,
            self.classes(labels)[:, :, None, None] * mask,
        ]  # fmt: skip
        stacked = torch.cat([each.to(latents.dtype).permute(0, 2, 3, 1) for each in planes], 3)
        drawn = self.net(stacked.permute(0, 3, 1, 2)).float()
        inside = _undertone(fill) + codes[:, :-1] + drawn[:, -1:].sigmoid() * grain
        painted = x + blurred(mask, 2) * (inside - x) + reach * drawn[:, :-1]
        return painted.clamp(max=1).exp() - (1 + BLACK)
