"""Finds generated images that repeat a training image, also when shifted, mirrored, blurred or brightened.

Three descriptors each propose the nearest training images, and pixels decide: a copy matches one of them
closely, also in its detail, and far better than it matches the rest. The second condition spares a plain sky
over plain ground, and the third spares sets whose images are all alike.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ganforge.metrics.distances import nearest

SIDE = 64  # the longer side of the grey thumbnails that are compared
COARSE = 12  # the side of the layout, and of the band of low frequencies
CANDIDATES = 8  # from each descriptor
MARGIN = 1 / 6  # of a side: the longest shift
MAX_MISMATCH = 0.1  # a copy's 1 - correlation is under this
MAX_RATIO = 0.1  # and under this share of the median candidate's
REDRAW_SIDE = 16  # of the colour thumbnails in which a loose redrawing shows
REDRAW_RATIO = 0.5  # at most, of its distance from a real image over that image's from any other


class Matches(NamedTuple):
    source: Tensor  # [N]: the training image that each generated one matches best
    correlation: Tensor  # [N]
    copied: Tensor  # bool [N]


def thumbnails(grey: Tensor) -> Tensor:
    """Return grey levels [N, H, W] as uint8 [N, h, w], blurred because a generator's copies are."""
    scale = min(SIDE / max(grey.shape[1:]), 1)
    size = [max(round(side * scale), 1) for side in grey.shape[1:]]
    small = F.interpolate(grey[:, None], size, mode="bilinear", antialias=True)
    binomial = torch.tensor([1.0, 4, 6, 4, 1]) / 16
    soft = F.conv2d(F.pad(small, (2, 2, 2, 2), "replicate"), torch.outer(binomial, binomial)[None, None])
    return soft[:, 0].round().byte()


def _descriptors(pixels: Tensor) -> tuple[Tensor, Tensor]:
    """Return a coarse layout and a spectrum, to find blurred or shifted drawings that features miss."""
    layouts, spectra = [], []
    for part in pixels.split(1024):
        part = part - part.float().mean((1, 2), keepdim=True)
        layouts.append(F.adaptive_avg_pool2d(part, COARSE))
        both = torch.fft.rfft2(torch.stack([part, part.flip(2)])).abs().sum(0)
        spectra.append(both[:, :COARSE, :COARSE].clone())
    return F.normalize(torch.cat(layouts).flatten(1)), F.normalize(torch.cat(spectra).flatten(1))


def _correlations(images: Tensor, candidates: Tensor) -> Tensor:
    """Return [N, K] for [N, h, w] and [N, K, h, w]: each centre's best correlation, shifted or flipped."""
    h, w = size = images.shape[1:]
    top, left = int(h * MARGIN), int(w * MARGIN)
    middle = images[:, None, top : h - top, left : w - left].float()
    middle = F.normalize((middle - middle.mean((2, 3), keepdim=True)).flatten(2), dim=2).view_as(middle)
    candidates = candidates - candidates.float().mean((2, 3), keepdim=True)

    def correlate(spectrum: Tensor, window: Tensor) -> Tensor:
        sums = torch.fft.irfft2(spectrum * torch.fft.rfft2(window, size).conj(), size)
        return sums[..., : 2 * top + 1, : 2 * left + 1]

    spectrum = torch.fft.rfft2(candidates)
    ones = torch.ones(middle.shape[2:])
    sums, squares = correlate(spectrum, ones), correlate(torch.fft.rfft2(candidates.square()), ones)
    energy = squares - sums.square() / ones.numel()
    products = torch.maximum(correlate(spectrum, middle), correlate(spectrum, middle.flip(3)))
    return (products / energy.clamp(min=ones.numel()).sqrt()).amax((2, 3))  # a flat window matches nothing


def _high_pass(pixels: Tensor) -> Tensor:
    pixels = pixels.float()
    around = F.avg_pool2d(F.pad(pixels, (4, 4, 4, 4), "replicate"), 9, 1)
    return 4 * (pixels - around)  # scaled, so that faint detail does not count as flat


def match(features: Tensor, pixels: Tensor, real_features: Tensor, real_pixels: Tensor) -> Matches:
    """Return each generated image's best match. `pixels` and `real_pixels` are `thumbnails`."""
    views = zip((features, *_descriptors(pixels)), (real_features, *_descriptors(real_pixels)), strict=True)
    near = torch.cat([nearest(ours, real, min(CANDIDATES, len(real)))[1].cpu() for ours, real in views], 1)
    parts = zip(pixels.split(16), near.split(16), strict=True)
    correlations = torch.cat([_correlations(part, real_pixels[rows]) for part, rows in parts])
    best, column = correlations.max(1)
    median = correlations.median(
        1
    ).values  # not the second best, because the data may hold an image several times
    copied = 1 - best < (MAX_RATIO * (1 - median)).clamp(max=MAX_MISMATCH)
    source = near.gather(1, column[:, None])[:, 0]
    for row in copied.nonzero():
        detail = _correlations(_high_pass(pixels[row]), _high_pass(real_pixels[source[row]])[:, None])
        copied[row] = 1 - detail[0] < MAX_MISMATCH
    return Matches(source, best.clamp(max=1), copied)


def colour_thumbnails(images: Tensor) -> Tensor:
    """Return what `redrawn` compares of uint8 [N, C, H, W]."""
    return F.adaptive_avg_pool2d(images.float(), REDRAW_SIDE).flatten(1).round().byte().cpu()


def redrawn(generated: Tensor, real: Tensor) -> float:
    """Return the share of generated images that redraw a real one, however loosely.

    Such an image lies far nearer to that one than any other real image does. In simple data that also
    happens by chance, so twice the share among the real images themselves is taken off.
    """
    real = real.unique(dim=0).float()
    if len(real) < 3:
        return 0.0
    gaps, neighbours = (each[:, 1:] for each in nearest(real, real, 3))
    distance, source = (each[:, 0] for each in nearest(generated.float(), real, 1))
    found = distance < REDRAW_RATIO * gaps[source, 0]
    partner = neighbours[:, 0]
    mutual = neighbours[partner, 0] == torch.arange(len(real))  # then the partner's next neighbour counts
    by_chance = gaps[:, 0] < REDRAW_RATIO * gaps[partner, mutual.long()]
    return max(found.float().mean().item() - 2 * by_chance.float().mean().item(), 0.0)
