"""The weight gradient of both kinds of convolution, as an implicit GEMM with fp32 accumulation.

    dw[k, r, s, c] = sum over n, p, q of  small[n, p, q, k] large[n, p st + r - pad, q st + s - pad, c]

Rows of the product are k, columns are the flat window (r, s, c), and the sum runs over pixels. The result
has few tiles and the sum is long, so it is split; the fp32 parts are added in a fixed order.
"""

from __future__ import annotations

import torch
from torch import Tensor

from .dialect import jit, tl
from .launch import cdiv, launch, power_of_two
from .shapes import Pass, Tile
from .thin import load_windows


def reference(job: Pass, large: Tensor, small: Tensor) -> Tensor:
    g, large, small = job.g, large.permute(0, 3, 1, 2), small.permute(0, 3, 1, 2)
    like = large.new_empty(job.shapes[2]).permute(0, 3, 1, 2)
    _, grad, _ = torch.ops.aten.convolution_backward(
        small, large, like, None, [g.stride] * 2, [g.pad] * 2, [1, 1], False, [0, 0], 1, [False, True, False]
    )
    return grad.permute(0, 2, 3, 1).contiguous().detach()  # an op may not return a view


@jit
def _weight_grad(
    large: tl.tensor, small: tl.tensor, parts: tl.tensor, pixels: tl.tensor, turns: tl.tensor,
    g: tl.constexpr, tile: tl.constexpr,
) -> None:  # fmt: skip
    M: tl.constexpr = tile.m
    N: tl.constexpr = tile.n
    at0, k0, part = tl.program_id(0) * tile.n, tl.program_id(1) * tile.m, tl.program_id(2)
    at, k = at0 + tl.arange(0, tile.n), k0 + tl.arange(0, tile.m)
    r, s = at // (g.S * g.C), at // g.C % g.S
    total = tl.zeros((M, N), tl.float32)
    for turn in range(turns):
        pixel = (part * turns + turn) * tile.k + tl.arange(0, tile.k)
        real = pixel < pixels
        left = tl.load(small + pixel.to(tl.int64)[:, None] * g.K + k, real[:, None] & (k < g.K), 0.0)
        if tile.kernel == "thin":
            right = load_windows(large, pixel, real, at, g)
        else:
            h, w = pixel // g.Q % g.P * g.stride - g.pad, pixel % g.Q * g.stride - g.pad
            corner = large + (((pixel // (g.P * g.Q)).to(tl.int64) * g.H + h) * g.W + w) * g.C
            h, w = h[:, None] + r, w[:, None] + s
            seen = real[:, None] & (at < g.window) & (h >= 0) & (h < g.H) & (w >= 0) & (w < g.W)
            right = tl.load(corner[:, None] + (r * (g.W * g.C) + at % (g.S * g.C)), seen, 0.0)
        total = tl.dot(left.T, right, total)
    offsets = (part.to(tl.int64) * g.K + k)[:, None] * g.window + at
    tl.store(parts + offsets, total, (k < g.K)[:, None] & (at < g.window))


@jit
def _add_parts(
    parts: tl.tensor, out: tl.tensor,
    SIZE: tl.constexpr, PARTS: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    at, part = tl.program_id(0) * N + tl.arange(0, N), tl.arange(0, M)[:, None]
    values = tl.load(parts + part.to(tl.int64) * SIZE + at, (part < PARTS) & (at < SIZE), 0.0)
    tl.store(out + at, tl.sum(values, 0), at < SIZE)


def run(job: Pass, tile: Tile, large: Tensor, small: Tensor, out: Tensor) -> None:
    g, pixels = job.g, job.batch * job.g.P * job.g.Q
    turns = cdiv(pixels, tile.k * tile.splits)
    splits = cdiv(pixels, tile.k * turns)
    parts = out if splits == 1 else out.new_empty((splits, *out.shape), dtype=torch.float32)
    grid = (cdiv(g.window, tile.n), cdiv(g.K, tile.m), splits)
    arguments = (large, small, parts, pixels, turns, g, tile)
    launch(_weight_grad, grid, out.device, *arguments, **tile.options(out.device))
    if splits > 1:
        m = power_of_two(splits)
        n = max(4096 // m, 8)
        launch(_add_parts, (cdiv(out.numel(), n),), out.device, parts, out, out.numel(), splits, m, n)
