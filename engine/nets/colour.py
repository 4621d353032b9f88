"""Colours as tensors: BT.601's luma, the chroma that each channel adds to it, and ImageNet's statistics."""

from torch import Tensor

from ganforge.base.pixels import LUMA

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # of pixels from 0 to 1


def luma(rgb: Tensor, dim: int) -> Tensor:
    red, green, blue = rgb.split(1, dim)
    return LUMA[0] * red + LUMA[1] * green + LUMA[2] * blue


def chroma(rgb: Tensor, dim: int) -> Tensor:
    return rgb - luma(rgb, dim)
