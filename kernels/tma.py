"""Operands that arrive by Hopper's copy engine (TMA), with no address arithmetic and no masks.

Where a tile's pixels form a box of images, rows and columns, one tap of the filter reads the same box,
shifted. The engine fills whatever lies outside the map with zeros, which is the convolution's padding.
"""

from __future__ import annotations

from torch import Tensor

from .dialect import TensorDescriptor, jit, tl
from .shapes import Geometry, Pass, Tile


def box(pixels: int, height: int, width: int) -> tuple[int, ...]:
    """Returns the (images, rows, columns) that each aligned run of `pixels` fills, or () if it is no box."""
    if width % pixels == 0:
        return 1, 1, pixels
    if pixels % width == 0 and height % (pixels // width) == 0:
        return 1, pixels // width, width
    return (pixels // (height * width), height, width) if pixels % (height * width) == 0 else ()


def fits(job: Pass, tile: Tile) -> bool:
    """Returns whether the copy engine can fetch this tile's operands."""
    g, (_, rows, columns) = job.g, job.grid
    pixels, c, k = {
        "down": (tile.m, tile.k, tile.n),
        "up": (tile.m, tile.n, tile.k),
        "weight": (tile.k, tile.n, tile.m),
    }[job.kind]
    whole_strides = job.kind == "up" or g.H % g.stride == g.W % g.stride == 0
    return whole_strides and g.C % c == g.K % k == 0 and bool(box(pixels, rows, columns))


def describe_large(x: Tensor, g: Geometry, pixels: int, channels: int) -> TensorDescriptor:
    """Describes the large map as [N, H / st, st, W / st, st C], in which one strided tap is a dense box."""
    images, rows, columns = box(pixels, g.P, g.Q)
    view = x.view(len(x), g.H // g.stride, g.stride, g.W // g.stride, g.stride * g.C)
    return TensorDescriptor.from_tensor(view, [images, rows, 1, columns, channels])


@jit
def load_large(
    x: tl.tensor, pixel: tl.tensor, r: tl.tensor, s: tl.tensor, c: tl.tensor, g: tl.constexpr
) -> tl.tensor:
    """Loads tap (r, s), from channel c, of the box that starts at this pixel of the small map."""
    n, p, q = pixel // (g.P * g.Q), pixel // g.Q % g.P, pixel % g.Q
    # Shifted by `pad` whole strides, because integer division rounds towards zero.
    h, w = r + g.pad * (g.stride - 1), s + g.pad * (g.stride - 1)
    row, column = p + h // g.stride - g.pad, q + w // g.stride - g.pad
    return x.load([n, row, h % g.stride, column, w % g.stride * g.C + c])
