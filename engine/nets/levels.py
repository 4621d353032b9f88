"""A set's own grey levels, so that faint strokes on a plain ground train as a photo does."""

import torch
from torch import Tensor, nn

SPREAD, MOST_GAIN = 0.5, 8  # images with less spread than a photo's are amplified to it, by up to so much
# The critic tells a perfectly plain ground from a nearly plain one at once, and G then learns nothing else.
# Noise hides that difference, but also a photo's detail, so it grows with the share of plain pixels.
DITHER, PLAIN_SHARES = 0.1, (0.5, 0.75)
PLAIN_STEP = 1.5 / 127.5  # between neighbours


class Levels(nn.Module):
    mean: Tensor
    gain: Tensor
    dither: Tensor  # the spread of the noise on what the critic sees

    def __init__(self) -> None:
        super().__init__()
        for name, value in (("mean", 0.0), ("gain", 1.0), ("dither", 0.0)):
            self.register_buffer(name, torch.tensor(value))

    def forward(self, drawn: Tensor) -> Tensor:
        """Centres a tanh's output on the mean, so that G reaches a black or white ground unsaturated."""
        return drawn * (1 + self.mean.abs()) + self.mean

    def standardised(self, images: Tensor) -> Tensor:
        return (images - self.mean) * self.gain

    def fit(self, images: Tensor) -> None:
        """Takes the levels from images [N, H, W, C] in [-1, 1]."""
        plain = (images.diff(dim=2).abs() < PLAIN_STEP).all(3).float().mean()
        low, high = PLAIN_SHARES
        self.mean.copy_(images.mean())
        self.gain.copy_((SPREAD / images.std()).clamp(1, MOST_GAIN))
        self.dither.copy_(DITHER * ((plain - low) / (high - low)).clamp(0, 1))
