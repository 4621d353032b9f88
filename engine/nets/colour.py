"""A colour as its brightness, which is BT.601's luma, and its chroma: what each channel adds to that."""

from torch import Tensor

from ganforge.base.pixels import LUMA


def luma(rgb: Tensor, dim: int) -> Tensor:
    red, green, blue = rgb.split(1, dim)
    return LUMA[0] * red + LUMA[1] * green + LUMA[2] * blue


def chroma(rgb: Tensor, dim: int) -> Tensor:
    return rgb - luma(rgb, dim)
