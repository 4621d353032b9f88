"""Convolution (`down`) and transposed convolution (`up`) as one implicit GEMM with fp32 accumulation.

    down:  small[n, p, q, k] = sum over r, s, c of  large[n, p st + r - pad, q st + s - pad, c] w[k, r, s, c]
    up:    its transpose

Rows of the product are output pixels, columns are output channels, and the sum runs over taps and input
channels. `up` is stride^2 dense convolutions, one for each output phase: row h = i st + a meets only the
taps r = (a + pad) % st + t st, which read the small map at i + (a + pad) // st - t. No tap is masked away.

Operands arrive by `gather` (pointers and masks, any shape) or by the copy engine of `tma.py`.
"""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from .dialect import TensorDescriptor, jit, tl
from .launch import cdiv, launch
from .shapes import Pass, Tile
from .tail import Outputs, store_tile
from .tma import box, describe_large, load_large


def reference(job: Pass, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    g, x, weight = job.g, x.permute(0, 3, 1, 2), weight.permute(0, 3, 1, 2)
    if job.kind == "down":
        y = F.conv2d(x, weight, bias, g.stride, g.pad)
    else:
        spare = ((g.H + 2 * g.pad - g.R) % g.stride, (g.W + 2 * g.pad - g.S) % g.stride)
        y = F.conv_transpose2d(x, weight, bias, g.stride, g.pad, spare)
    return y.permute(0, 2, 3, 1).contiguous()


@jit
def _conv(
    x: tl.tensor,
    weight: tl.tensor,
    to: tl.tuple,
    images: tl.tensor,  # in a group
    g: tl.constexpr,
    tail: tl.constexpr,
    tile: tl.constexpr,
    UP: tl.constexpr,
    ROWS: tl.constexpr,  # of one phase of one image
    COLUMNS: tl.constexpr,
    WHOLE: tl.constexpr,  # every row of every tile is a real pixel
) -> None:
    M: tl.constexpr = tile.m
    N: tl.constexpr = tile.n
    K: tl.constexpr = tile.k
    STEP: tl.constexpr = g.stride if UP else 1  # between a phase's output pixels, and between its taps
    IN_H: tl.constexpr = g.P if UP else g.H
    IN_W: tl.constexpr = g.Q if UP else g.W
    IN_C: tl.constexpr = g.K if UP else g.C
    OUT_H: tl.constexpr = g.H if UP else g.P
    OUT_W: tl.constexpr = g.W if UP else g.Q
    OUT_C: tl.constexpr = g.C if UP else g.K
    ACROSS: tl.constexpr = (OUT_C + N - 1) // N
    CHUNKS: tl.constexpr = (IN_C + K - 1) // K

    # Programs that read the same pixels are neighbours, so they share them in L2.
    slot, group = tl.program_id(0) // ACROSS, tl.program_id(1)
    channel0, pixel0 = tl.program_id(0) % ACROSS * N, slot // (STEP * STEP) * M
    a, b = slot // STEP % STEP, slot % STEP
    r0, s0 = (a + g.pad) % STEP, (b + g.pad) % STEP
    taps_h = g.R // STEP if g.R % STEP == 0 else tl.cdiv(g.R - r0, STEP)
    taps_w = g.S // STEP if g.S % STEP == 0 else tl.cdiv(g.S - s0, STEP)

    channel, pixel = channel0 + tl.arange(0, N), pixel0 + tl.arange(0, M)
    n = (group * images + pixel // (ROWS * COLUMNS)).to(tl.int64)
    i, j = pixel // COLUMNS % ROWS, pixel % COLUMNS
    real = (pixel < images * (ROWS * COLUMNS)) & (i * STEP + a < OUT_H) & (j * STEP + b < OUT_W) | WHOLE
    if tile.kernel == "gather":
        h0 = i + (a + g.pad) // STEP if UP else i * g.stride - g.pad
        w0 = j + (b + g.pad) // STEP if UP else j * g.stride - g.pad
        corner = x + ((n * IN_H + h0) * IN_W + w0) * IN_C
    start = group * images * (ROWS * COLUMNS) + pixel0  # the first pixel of the copy engine's box

    total = tl.zeros((N, M) if tile.swap else (M, N), tl.float32)
    for turn in range(taps_h * taps_w * CHUNKS):
        t, u, c0 = turn // CHUNKS // taps_w, turn // CHUNKS % taps_w, turn % CHUNKS * K
        tap = ((r0 + t * STEP) * g.S + s0 + u * STEP) * g.C
        if tile.kernel == "gather":
            dh, dw, c = -t if UP else t, -u if UP else u, c0 + tl.arange(0, K)
            seen = real & (h0 + dh >= 0) & (h0 + dh < IN_H) & (w0 + dw >= 0) & (w0 + dw < IN_W)
            used = (c < IN_C) | (IN_C % K == 0)
            data = tl.load(corner[:, None] + ((dh * IN_W + dw) * IN_C + c), seen[:, None] & used, 0.0)
            at = c[:, None] * g.window + channel if UP else c[:, None] + channel * g.window
            filters = tl.load(weight + tap + at, used[:, None] & ((channel < OUT_C) | (OUT_C % N == 0)), 0.0)
        elif UP:
            p, q = start // COLUMNS % ROWS + (a + g.pad) // STEP, start % COLUMNS + (b + g.pad) // STEP
            data = x.load([start // (ROWS * COLUMNS), p - t, q - u, c0]).reshape(M, K)
            filters = weight.load([c0, tap + channel0])
        else:
            data = load_large(x, start, t, u, c0, g).reshape(M, K)
            filters = weight.load([channel0, tap + c0]).T
        # Swapped, a channel's pixels stay within four threads, which makes the tail's sums cheap.
        total = tl.dot(filters.T, data.T, total) if tile.swap else tl.dot(data, filters, total)

    offsets = (((n * OUT_H + i * STEP + a) * OUT_W + j * STEP + b) * OUT_C)[:, None] + channel[None, :]
    inside = real[:, None] & ((channel < OUT_C) | (OUT_C % N == 0))[None, :]
    pixels = M if WHOLE else tl.sum(real.to(tl.int32))
    slot += group * (tl.num_programs(0) // ACROSS)
    store_tile(
        total.T if tile.swap else total, to, offsets, inside, channel, pixels, group, slot, OUT_C, tail
    )


def run(job: Pass, tile: Tile, x: Tensor, weight: Tensor, to: Outputs) -> Tensor:
    """Fills `to.out`, and returns the partial sums."""
    g, up, images = job.g, job.kind == "up", job.batch // job.groups
    phases, rows, columns = job.grid
    tiles = cdiv(images * rows * columns, tile.m) * phases
    whole = images * rows * columns % tile.m == 0 and not (up and (g.H % g.stride or g.W % g.stride))
    device = x.device
    if tile.kernel == "tma" and up:
        x = TensorDescriptor.from_tensor(x, [*box(tile.m, rows, columns), tile.k])
        weight = TensorDescriptor.from_tensor(weight.flatten(1), [tile.k, tile.n])
    elif tile.kernel == "tma":
        x = describe_large(x, g, tile.m, tile.k)
        weight = TensorDescriptor.from_tensor(weight.flatten(1), [tile.n, tile.k])
    pointers = to.pointers(job.tail, job.groups, tiles)
    grid = (tiles * cdiv(to.out.shape[-1], tile.n), job.groups)
    arguments = (x, weight, pointers, images, g, job.tail, tile, up, rows, columns, whole)
    launch(_conv, grid, device, *arguments, **tile.options(device))
    return pointers[0]
