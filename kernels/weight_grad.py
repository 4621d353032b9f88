"""The weight gradient of both kinds of convolution, as an implicit GEMM with fp32 accumulation.

    dw[k, r, s, c] = sum over n, p, q of  small[n, p, q, k] large[n, p st + r - pad, q st + s - pad, c]

Rows of the product are k, columns are the flat window (r, s, c), and the sum runs over pixels. The result
has few tiles and the sum is long, so it is split; the fp32 parts are added in a fixed order.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from .dialect import TensorDescriptor, jit, tl
from .launch import cdiv, launch, power_of_two
from .shapes import Pass, Tile
from .thin import load_padded_windows, load_windows, padded, weight_places
from .tma import describe_large, load_large

_postponed: list[list[tuple[Tensor, Tensor]]] = []  # see `added_together`


def reference(job: Pass, large: Tensor, small: Tensor) -> Tensor:
    g, large, small = job.g, large.permute(0, 3, 1, 2), small.permute(0, 3, 1, 2)
    like = large.new_empty(job.shapes[2]).permute(0, 3, 1, 2)
    _, grad, _ = torch.ops.aten.convolution_backward(
        small, large, like, None, [g.stride] * 2, [g.pad] * 2, [1, 1], False, [0, 0], 1, [False, True, False]
    )
    return grad.permute(0, 2, 3, 1).contiguous().detach()  # an op may not return a view


@jit
def _weight_grad(
    large: tl.tensor,
    small: tl.tensor,
    parts: tl.tensor,
    pixels: tl.tensor,
    g: tl.constexpr,
    tile: tl.constexpr,
    TURNS: tl.constexpr,  # with a count known only at run time, Triton 3.6's ptxas serialises the wgmma
) -> None:
    M: tl.constexpr = tile.m
    N: tl.constexpr = tile.n
    K: tl.constexpr = tile.k
    at0, k0, part = tl.program_id(0) * N, tl.program_id(1) * M, tl.program_id(2)
    at, k = at0 + tl.arange(0, N), k0 + tl.arange(0, M)
    r, s = at // (g.S * g.C), at // g.C % g.S
    total = tl.zeros((M, N), tl.float32)
    for turn in range(TURNS):
        pixel0 = (part * TURNS + turn) * K
        pixel = pixel0 + tl.arange(0, K)
        real = pixel < pixels
        if tile.kernel == "tma":
            left = small.load([pixel0, k0]).T
            right = load_large(large, pixel0, at0 // (g.S * g.C), at0 // g.C % g.S, at0 % g.C, g).reshape(
                K, N
            )
        else:
            # Loaded as [k, pixel]: before sm_90, an operand that is transposed later misses cp.async.
            left = tl.load(small + k[:, None] + pixel.to(tl.int64) * g.K, (k < g.K)[:, None] & real, 0.0)
        if tile.kernel == "thin":
            right = load_windows(large, pixel, real, at, g)
        elif tile.kernel == "padded":
            right = load_padded_windows(large, pixel, real, at, g)
        elif tile.kernel == "gather":
            h, w = pixel // g.Q % g.P * g.stride - g.pad, pixel % g.Q * g.stride - g.pad
            corner = large + (((pixel // (g.P * g.Q)).to(tl.int64) * g.H + h) * g.W + w) * g.C
            h, w = h[:, None] + r, w[:, None] + s
            seen = real[:, None] & (at < g.window) & (h >= 0) & (h < g.H) & (w >= 0) & (w < g.W)
            right = tl.load(corner[:, None] + (r * (g.W * g.C) + at % (g.S * g.C)), seen, 0.0)
        total = tl.dot(left, right, total)
    place, used = weight_places(at, g, tile)
    offsets = (part.to(tl.int64) * g.K + k)[:, None] * g.window + place
    tl.store(parts + offsets, total, (k < g.K)[:, None] & used)


@jit
def _add_block(
    parts: tl.tensor, out: tl.tensor, block: tl.tensor,
    SIZE: tl.constexpr, PARTS: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    at, part = block * N + tl.arange(0, N), tl.arange(0, M)[:, None]
    values = tl.load(parts + part.to(tl.int64) * SIZE + at, (part < PARTS) & (at < SIZE), 0.0)
    tl.store(out + at, tl.sum(values, 0), at < SIZE)


@jit
def _add_parts(parts: tl.tuple, outs: tl.tuple, STARTS: tl.constexpr, SHAPES: tl.constexpr) -> None:
    for i in tl.static_range(len(outs)):
        if (tl.program_id(0) >= STARTS[i]) & (tl.program_id(0) < STARTS[i + 1]):
            block = tl.program_id(0) - STARTS[i]
            _add_block(parts[i], outs[i], block, SHAPES[i][0], SHAPES[i][1], SHAPES[i][2], SHAPES[i][3])


def _add_up(split: list[tuple[Tensor, Tensor]]) -> None:
    """Sums each pair's parts into its result, all in one launch."""
    shapes, starts = [], [0]
    for parts, out in split:
        m = power_of_two(len(parts))
        n = max(4096 // m, 8)
        shapes.append((out.numel(), len(parts), m, n))
        starts.append(starts[-1] + cdiv(out.numel(), n))
    launch(_add_parts, (starts[-1],), out.device, *zip(*split, strict=True), tuple(starts), tuple(shapes))


@contextlib.contextmanager
def added_together() -> Iterator[None]:
    """Weight gradients that start inside are complete only at the end, where one launch adds them up."""
    _postponed.append([])
    try:
        yield
    finally:
        split = _postponed.pop()
    if split:
        _add_up(split)


def run(job: Pass, tile: Tile, large: Tensor, small: Tensor, out: Tensor) -> None:
    g, pixels = job.g, job.batch * job.g.P * job.g.Q
    turns = cdiv(pixels, tile.k * tile.splits)
    splits = cdiv(pixels, tile.k * turns)
    parts = out if splits == 1 else out.new_empty((splits, *out.shape), dtype=torch.float32)
    window = g.window
    if tile.kernel == "padded":
        large, window = padded(large, g), g.R * g.S * 4
    elif tile.kernel == "tma":
        large = describe_large(large, g, tile.k, tile.n)
        small = TensorDescriptor.from_tensor(small.view(pixels, g.K), [tile.k, tile.m])
    grid = (cdiv(window, tile.n), cdiv(g.K, tile.m), splits)
    launch(
        _weight_grad,
        grid,
        out.device,
        large,
        small,
        parts,
        pixels,
        g,
        tile,
        turns,
        **tile.options(out.device),
    )
    if splits > 1 and _postponed:
        _postponed[-1].append((parts, out))
    elif splits > 1:
        _add_up([(parts, out)])
