"""How near outputs are to their targets, pixel by pixel, and how colourful."""

import math

import numpy as np

from ganforge.base.pixels import LUMA, luma

BEST_PSNR = 60.0  # about that of rounding to 8 bits; identical images would make a mean infinite


class Fidelity:
    """Accumulates the PSNR and the chroma spread of outputs, one uint8 [H, W, C] at a time."""

    def __init__(self) -> None:
        self.errors: list[float] = []  # each image's mean squared error
        self._moments = np.zeros((3, 2))  # the count, sum and sum of squares of Cb and Cr

    def add(self, output: np.ndarray, target: np.ndarray) -> None:
        levels = output.astype(np.float32)
        self.errors.append(float(np.square(levels - target).mean()))
        if output.shape[2] >= 3:
            brightness = luma(levels)
            for plane, channel in enumerate((2, 0)):
                chroma = (levels[..., channel] - brightness) / (2 - 2 * LUMA[channel])
                self._moments[:, plane] += chroma.size, chroma.sum(), np.square(chroma).sum()

    @property
    def psnr(self) -> float:
        """Return the mean of the images' PSNRs, in dB."""
        return float(np.mean([min(10 * math.log10(255**2 / (e or 1e-9)), BEST_PSNR) for e in self.errors]))

    @property
    def spread(self) -> float:
        """Return the standard deviation of chroma over all pixels of all images, in levels. Grey has none."""
        count, total, squares = self._moments
        return float(np.sqrt(max(((squares - total**2 / count) / count).sum(), 0))) if count[0] else 0.0
