"""The layers at a network's two ends, where a general tile would be mostly padding. Memory bounds them.

`down` from an image: the whole window (48 values for k4 on RGB) is the sum of a single product.
A `padded` tile first copies the image with four channels and a border of zeros, for wide, unmasked loads.
`up` to an image: counted from the padding's edge, all stride^2 phases of a cell read the same input
pixels, so the phases become columns (12 for RGB) and the input is read once for each tap, not each phase.
`head`: a window as large as the map and a few outputs, which is one dot product for each.

Layouts and the reference are those of `conv.py`.
"""

from __future__ import annotations

from torch import Tensor

from .dialect import jit, tl
from .launch import cdiv, launch
from .shapes import Geometry, Pass, Tile
from .tail import Outputs, store_tile


@jit
def _pad(x: tl.tensor, out: tl.tensor, pixels: tl.tensor, g: tl.constexpr, BLOCK: tl.constexpr) -> None:
    pixel, c = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, 4)
    n, h, w = pixel // (g.padded_H * g.padded_W), pixel // g.padded_W % g.padded_H, pixel % g.padded_W
    h, w = h - g.pad, w - g.pad
    seen = (pixel < pixels) & (h >= 0) & (h < g.H) & (w >= 0) & (w < g.W)
    values = tl.load(x + (((n * g.H + h) * g.W + w) * g.C)[:, None] + c, seen[:, None] & (c < g.C), 0.0)
    tl.store(out + pixel[:, None] * 4 + c, values, (pixel < pixels)[:, None])


def padded(x: Tensor, g: Geometry) -> Tensor:
    """Returns the image as a `padded` tile reads it."""
    out, block = x.new_empty((len(x), g.padded_H, g.padded_W, 4)), 512
    launch(_pad, (cdiv(out.numel() // 4, block),), x.device, x, out, out.numel() // 4, g, block)
    return out


@jit
def weight_places(at: tl.tensor, g: tl.constexpr, tile: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns where these places of a tile's flat window lie in a filter, and which of them are real."""
    if tile.kernel == "padded":
        return at // 4 * g.C + at % 4, (at < g.R * g.S * 4) & (at % 4 < g.C)
    else:
        return at, at < g.window


@jit
def load_padded_windows(
    x: tl.tensor, pixel: tl.tensor, real: tl.tensor, at: tl.tensor, g: tl.constexpr
) -> tl.tensor:
    """Does what `load_windows` does, on an image from `padded`."""
    n, h, w = (pixel // (g.P * g.Q)).to(tl.int64), pixel // g.Q % g.P * g.stride, pixel % g.Q * g.stride
    corner = x + ((n * g.padded_H + h) * g.padded_W + w) * 4
    offsets = at // (g.S * 4) * (g.padded_W * 4) + at % (g.S * 4)
    return tl.load(corner[:, None] + offsets, real[:, None] & (at < g.R * g.S * 4), 0.0)


@jit
def load_windows(
    x: tl.tensor, pixel: tl.tensor, real: tl.tensor, at: tl.tensor, g: tl.constexpr
) -> tl.tensor:
    """[pixels, places]: what these pixels of the small map see at these places of their flat windows."""
    h, w = pixel // g.Q % g.P * g.stride - g.pad, pixel % g.Q * g.stride - g.pad
    corner = x + (((pixel // (g.P * g.Q)).to(tl.int64) * g.H + h) * g.W + w) * g.C
    r, s = at // (g.S * g.C), at // g.C % g.S
    # The rows and columns that fall outside, as bits: the test for each value is then one instruction.
    rows = ((1 << g.R) - 1) >> tl.maximum(h + g.R - g.H, 0) & (-1 << tl.maximum(-h, 0))
    columns = ((1 << g.S) - 1) >> tl.maximum(w + g.S - g.W, 0) & (-1 << tl.maximum(-w, 0))
    outside = ~tl.where(real, rows | columns << 15, 0)
    needs = tl.where(at < g.window, 1 << r | 1 << 15 + s, 1 << 30)
    offsets = r * (g.W * g.C) + at % (g.S * g.C)
    return tl.load(corner[:, None] + offsets[None, :], (outside[:, None] & needs[None, :]) == 0, 0.0)


@jit
def _thin_down(
    x: tl.tensor, weight: tl.tensor, to: tl.tuple, images: tl.tensor,
    g: tl.constexpr, tail: tl.constexpr, tile: tl.constexpr,
) -> None:  # fmt: skip
    block, group, count = tl.program_id(0), tl.program_id(2), images * (g.P * g.Q)
    pixel, channel = block * tile.m + tl.arange(0, tile.m), tl.program_id(1) * tile.n + tl.arange(0, tile.n)
    at, real = tl.arange(0, tile.k), pixel < count
    pixel += group * count
    place, used = weight_places(at, g, tile)
    filters = tl.load(weight + place[:, None] + channel * g.window, used[:, None] & (channel < g.K), 0.0)
    if tile.kernel == "padded":
        total = tl.dot(load_padded_windows(x, pixel, real, at, g), filters)
    else:
        total = tl.dot(load_windows(x, pixel, real, at, g), filters)
    offsets = pixel.to(tl.int64)[:, None] * g.K + channel[None, :]
    inside = real[:, None] & (channel < g.K)[None, :]
    pixels, slot = tl.minimum(count - block * tile.m, tile.m), group * tl.num_programs(0) + block
    store_tile(total, to, offsets, inside, channel, pixels, group, slot, g.K, tail)


@jit
def _thin_up(
    x: tl.tensor, weight: tl.tensor, to: tl.tuple, images: tl.tensor,
    g: tl.constexpr, tail: tl.constexpr, tile: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    M: tl.constexpr = tile.m
    N: tl.constexpr = tile.n
    TAPS_H: tl.constexpr = (g.R + g.stride - 1) // g.stride
    TAPS_W: tl.constexpr = (g.S + g.stride - 1) // g.stride
    CHUNKS: tl.constexpr = (g.K + tile.k - 1) // tile.k
    cell, column = tl.program_id(0) * tile.m + tl.arange(0, tile.m), tl.arange(0, tile.n)
    n, i, j = (cell // (ROWS * COLUMNS)).to(tl.int64), cell // COLUMNS % ROWS, cell % COLUMNS
    a, b, channel = column // (g.stride * g.C), column // g.C % g.stride, column % g.C
    corner = x + ((n * g.P + i) * g.Q + j) * g.K
    total = tl.zeros((M, N), tl.float32)
    for turn in range(TAPS_H * TAPS_W * CHUNKS):
        t, u, k = (
            turn // CHUNKS // TAPS_W,
            turn // CHUNKS % TAPS_W,
            turn % CHUNKS * tile.k + tl.arange(0, tile.k),
        )
        seen = (n < images) & (i >= t) & (i - t < g.P) & (j >= u) & (j - u < g.Q)
        data = tl.load(corner[:, None] + (k - (t * g.Q + u) * g.K)[None, :], seen[:, None] & (k < g.K), 0.0)
        r, s = a + t * g.stride, b + u * g.stride
        used = (k < g.K)[:, None] & ((a < g.stride) & (r < g.R) & (s < g.S))
        filters = tl.load(weight + k[:, None] * g.window + ((r * g.S + s) * g.C + channel), used, 0.0)
        total = tl.dot(data, filters, total)
    h, w = i * g.stride - g.pad, j * g.stride - g.pad
    offsets = (((n * g.H + h) * g.W + w) * g.C)[:, None] + (a * (g.W * g.C) + column % (g.stride * g.C))
    h, w = h[:, None] + a, w[:, None] + b
    inside = (n < images)[:, None] & (a < g.stride) & (h >= 0) & (h < g.H) & (w >= 0) & (w < g.W)
    store_tile(total, to, offsets, inside, channel, 0, 0, 0, g.C, tail)


@jit
def _head(
    x: tl.tensor, weight: tl.tensor, to: tl.tuple,
    g: tl.constexpr, tail: tl.constexpr, tile: tl.constexpr,
) -> None:  # fmt: skip
    K: tl.constexpr = tile.k
    n, channel = tl.program_id(0).to(tl.int64), tl.program_id(1) + tl.arange(0, 1)
    total = tl.zeros((K,), tl.float32)
    for start in range(0, g.window, tile.k):
        at = start + tl.arange(0, tile.k)
        data = tl.load(x + n * g.window + at, at < g.window, 0.0).to(tl.float32)
        total += data * tl.load(weight + tl.program_id(1) * g.window + at, at < g.window, 0.0).to(tl.float32)
    offsets = n * g.K + channel[None, :]
    store_tile(tl.sum(total[None, None, :], 2), to, offsets, offsets >= 0, channel, 0, 0, 0, g.K, tail)


def run(job: Pass, tile: Tile, x: Tensor, weight: Tensor, to: Outputs) -> Tensor:
    """Fills `to.out`, and returns the partial sums, which only `down` from an image can take."""
    g, images = job.g, job.batch // job.groups
    tiles = cdiv(images * g.P * g.Q, tile.m)
    pointers = to.pointers(job.tail, job.groups, tiles)
    x = padded(x, g) if tile.kernel == "padded" else x
    tensors, constants = (x, weight, pointers), (g, job.tail, tile)
    options = tile.options(x.device)
    if tile.kernel == "head":
        launch(_head, (job.batch, g.K), x.device, *tensors, *constants, **options)
    elif job.kind == "down":
        launch(
            _thin_down,
            (tiles, cdiv(g.K, tile.n), job.groups),
            x.device,
            *tensors,
            images,
            *constants,
            **options,
        )
    else:
        rows, columns = cdiv(g.H + g.pad, g.stride), cdiv(g.W + g.pad, g.stride)
        grid = (cdiv(job.batch * rows * columns, tile.m),)
        launch(_thin_up, grid, x.device, *tensors, job.batch, *constants, rows, columns, **options)
    return pointers[0]
