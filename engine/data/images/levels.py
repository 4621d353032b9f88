"""Values that are not 8-bit get one stated scaling or a refusal, and never come out silently black."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from ganforge.base.errors import UserError

WhiteLevel = float | Literal["auto"]
Range = tuple[float, float]  # the values of black and of white


def _range(values: np.ndarray, white_level: WhiteLevel, usual: Sequence[Range]) -> Range:
    least, most = float(values.min()), float(values.max())
    if not math.isfinite(least + most):
        raise UserError("it holds NaN or infinity")
    if white_level != "auto":
        return 0, white_level
    for low, high in usual:
        slack = 0.02 * high if values.dtype.kind == "f" else 0  # resampling overshoots a little
        if low - slack <= least and most <= high + slack and (most - low > (high - low) / 16 or most == 0):
            return low, high
    raise UserError(
        f"its values run from {least:g} to {most:g}, which would be black or clipped: "
        "set white_level to the value of white (4095 for 12 bits)"
    )


def file_range(values: np.ndarray, white_level: WhiteLevel) -> Range:
    """Return a file's black and white. One picture says little of its set, so few ranges are accepted."""
    return _range(values, white_level, [(0, 1), (0, 255)] if values.dtype.kind == "f" else [(0, 65535)])


def array_range(values: np.ndarray, white_level: WhiteLevel) -> Range:
    if values.dtype == np.uint8 and white_level == "auto" and (values[0].max() > 1 or values.max() > 1):
        return 0, 255
    usual = [(0, 1), (-1, 1), (0, 255)] if values.dtype.kind == "f" else [(0, 1), (0, 255), (0, 65535)]
    return _range(values, white_level, usual)


def to_uint8(values: np.ndarray, low: float, high: float) -> np.ndarray:
    if values.dtype == np.uint8 and (low, high) == (0, 255):
        return values
    return np.rint((values.astype(np.float32) - low) * (255 / (high - low))).clip(0, 255).astype(np.uint8)
