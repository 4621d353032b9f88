"""The second half of training BatchNorm, after a tail has left its partial sums (see `tail.py`).

    forward:   a  = act((y - mean) gamma / std + beta)
    backward:  dy = gamma / std (dz - mean(dz) - (y - mean) mean(dz (y - mean)) / std^2)

It is a launch of its own because the mean needs every tile. Each program merges the partial sums for its
channels itself, which saves a finishing launch; only a long list is folded first.
One more program for each block of channels keeps the books: running statistics, or dgamma and dbeta.
Maps are [groups, rows, channels] in any float type, and all arithmetic is fp32.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .dialect import jit, tl
from .launch import cdiv, launch, power_of_two, schedule
from .shapes import Tail
from .tail import activate

# Partial sums that a program merges itself, usually and under `few_launches`; a longer list is folded first.
MERGED_IN_PLACE, MERGED_AT_MOST = 32, 256


def forward_reference(y: Tensor, gamma: Tensor, beta: Tensor, eps: float, groups: int) -> Tensor:
    """Returns BatchNorm of y, before the activation, in fp32."""
    rows = y.float().view(groups, -1, y.shape[-1])
    variance, mean = torch.var_mean(rows, 1, correction=0, keepdim=True)
    return ((rows - mean) * (variance + eps).rsqrt() * gamma + beta).view(y.shape)


def backward_reference(y: Tensor, dz: Tensor, coefficients: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns dy, dgamma and dbeta in fp32."""
    mean, scale, _, inverse = coefficients.split(1, 1)
    normal, grad = (each.float().view(len(mean), -1, y.shape[-1]) for each in (y, dz))
    normal = (normal - mean) * inverse
    dy = scale * (grad - grad.mean(1, keepdim=True) - normal * (grad * normal).mean(1, keepdim=True))
    return dy.view(y.shape), (grad * normal).sum((0, 1)), grad.sum((0, 1))


@jit
def _merge(
    partial: tl.tensor, tiles: tl.tensor, channel: tl.tensor,
    CHANNELS: tl.constexpr, TILES: tl.constexpr, MOMENTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Up to TILES partial sums as one. Moments merge by Chan's formula."""
    tile = tl.arange(0, TILES)[:, None]
    at, used = partial + tile * (3 * CHANNELS), (tile < tiles) & (channel < CHANNELS)
    first, second = tl.load(at + channel, used, 0.0), tl.load(at + CHANNELS + channel, used, 0.0)
    if MOMENTS:
        counts = tl.load(at + 2 * CHANNELS, tile < tiles, 0.0)
        count = tl.sum(counts)
        merged = tl.sum(first * counts, 0) / tl.maximum(count, 1.0)
        second += counts * (first - merged) * (first - merged)
    else:
        count, merged = 0.0, tl.sum(first, 0)
    return merged, tl.sum(second, 0), count


@jit
def _fold(
    partial: tl.tensor, folded: tl.tensor, tiles: tl.tensor,
    CHANNELS: tl.constexpr, TILES: tl.constexpr, N: tl.constexpr, MOMENTS: tl.constexpr,
) -> None:  # fmt: skip
    block, group, channel = tl.program_id(0), tl.program_id(2), tl.program_id(1) * N + tl.arange(0, N)
    partial += (group * tiles + block * TILES).to(tl.int64) * (3 * CHANNELS)
    first, second, count = _merge(partial, tiles - block * TILES, channel, CHANNELS, TILES, MOMENTS)
    folded += (group * tl.num_programs(0) + block) * (3 * CHANNELS) + channel
    tl.store(folded, first, channel < CHANNELS)
    tl.store(folded + CHANNELS, second, channel < CHANNELS)
    tl.store(folded + 2 * CHANNELS, count, channel < CHANNELS)


@jit
def _block(
    rows: tl.tensor, channel: tl.tensor, CHANNELS: tl.constexpr, M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    row = (tl.program_id(0) - 1) * M + tl.arange(0, M)
    offsets = (tl.program_id(2).to(tl.int64) * rows + row)[:, None] * CHANNELS + channel
    return offsets, (row < rows)[:, None] & (channel < CHANNELS)


@jit
def _forward(
    y: tl.tensor, out: tl.tensor, coefficients: tl.tensor, gamma: tl.tensor, beta: tl.tensor,
    running: tl.tuple, momentum: tl.tensor, tail: tl.constexpr,
    partial: tl.tensor, tiles: tl.tensor, rows: tl.tensor,
    CHANNELS: tl.constexpr, TILES: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    channel, group = tl.program_id(1) * N + tl.arange(0, N), tl.program_id(2)
    used = channel < CHANNELS
    if tl.program_id(0) > 0:
        offsets, inside = _block(rows, channel, CHANNELS, M)
        values = tl.load(y + offsets, inside, 0.0)
        scale, shift = (
            tl.load(gamma + channel, used).to(tl.float32),
            tl.load(beta + channel, used).to(tl.float32),
        )
        mean, squares, _ = _merge(
            partial + group * tiles * (3 * CHANNELS), tiles, channel, CHANNELS, TILES, True
        )
        inverse = tl.rsqrt(squares / rows + tail.eps)
        scale *= inverse
        tl.store(out + offsets, activate((values.to(tl.float32) - mean) * scale + shift, tail), inside)
        if tl.program_id(0) == 1:
            at = coefficients + group * (4 * CHANNELS) + channel
            tl.store(at, mean, used)
            tl.store(at + CHANNELS, scale, used)
            tl.store(at + 2 * CHANNELS, shift, used)
            tl.store(at + 3 * CHANNELS, inverse, used)
    elif group == 0:
        kept_mean = tl.load(running[0] + channel, used).to(tl.float32)
        kept_variance = tl.load(running[1] + channel, used).to(tl.float32)
        for each in range(tl.num_programs(2)):  # in turn, as if each group had been a call of its own
            sums = _merge(partial + each * tiles * (3 * CHANNELS), tiles, channel, CHANNELS, TILES, True)
            kept_mean += momentum * (sums[0] - kept_mean)
            kept_variance += momentum * (sums[1] / (rows - 1) - kept_variance)
        tl.debug_barrier()  # several warps hold each channel, and all must have read it
        tl.store(running[0] + channel, kept_mean, used)
        tl.store(running[1] + channel, kept_variance, used)
        if tl.program_id(1) == 0:
            tl.store(running[2], tl.load(running[2]) + tl.num_programs(2))


@jit
def _backward(
    y: tl.tensor, dz: tl.tensor, coefficients: tl.tensor, dgamma: tl.tensor, dbeta: tl.tensor,
    partial: tl.tensor, tiles: tl.tensor, rows: tl.tensor,
    CHANNELS: tl.constexpr, TILES: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    channel, group = tl.program_id(1) * N + tl.arange(0, N), tl.program_id(2)
    used = channel < CHANNELS
    if tl.program_id(0) > 0:
        offsets, inside = _block(rows, channel, CHANNELS, M)
        values, grad = tl.load(y + offsets, inside, 0.0), tl.load(dz + offsets, inside, 0.0)
        at = coefficients + group * (4 * CHANNELS) + channel
        mean, scale, inverse = (
            tl.load(at, used),
            tl.load(at + CHANNELS, used),
            tl.load(at + 3 * CHANNELS, used),
        )
        plain, dot, _ = _merge(
            partial + group * tiles * (3 * CHANNELS), tiles, channel, CHANNELS, TILES, False
        )
        along = (values.to(tl.float32) - mean) * (dot * inverse * inverse / rows)
        tl.store(dz + offsets, (grad.to(tl.float32) - plain / rows - along) * scale, inside)
    elif group == 0:
        total_gamma, total_beta = tl.zeros((N,), tl.float32), tl.zeros((N,), tl.float32)
        for each in range(tl.num_programs(2)):
            sums = _merge(partial + each * tiles * (3 * CHANNELS), tiles, channel, CHANNELS, TILES, False)
            total_beta += sums[0]
            total_gamma += sums[1] * tl.load(coefficients + (each * 4 + 3) * CHANNELS + channel, used)
        tl.store(dgamma + channel, total_gamma, used)
        tl.store(dbeta + channel, total_beta, used)


def _run(kernel: Any, partial: Tensor, y: Tensor, *arguments: Any) -> None:
    groups, tiles, _, channels = partial.shape
    while tiles > (MERGED_AT_MOST if schedule().few_launches else MERGED_IN_PLACE):
        each, n = min(power_of_two(tiles), 512), min(8, power_of_two(channels))
        folded = partial.new_empty((groups, cdiv(tiles, each), 3, channels))
        grid = (folded.shape[1], cdiv(channels, n), groups)
        launch(_fold, grid, y.device, partial, folded, tiles, channels, each, n, kernel is _forward)
        partial, tiles = folded, folded.shape[1]
    # The longer the list, the fewer channels a program takes, down to one 32-byte sector of each pixel.
    n = min(64, power_of_two(channels), max(16, 64 * MERGED_IN_PLACE // power_of_two(tiles)))
    rows = y.numel() // channels // groups
    m = min(8192 // n, 512)
    grid = (1 + cdiv(rows, m), cdiv(channels, n), groups)
    sizes = (tiles, rows, channels, power_of_two(tiles), m, n)
    # Three programs a processor, or two of twice the size for the longest lists.
    options = {"maxnreg": 168} if tiles <= MERGED_AT_MOST // 2 else {"maxnreg": 128, "num_warps": 8}
    launch(kernel, grid, y.device, y, *arguments, partial, *sizes, **options)


def forward(
    partial: Tensor, y: Tensor, out: Tensor, coefficients: Tensor, gamma: Tensor, beta: Tensor,
    running: tuple[Tensor, ...], momentum: float, tail: Tail,
) -> None:  # fmt: skip
    """Fills `out` and `coefficients`, and updates `running`: mean, variance and batches seen."""
    _run(_forward, partial, y, out, coefficients, gamma, beta, running, momentum, tail)


def backward(
    partial: Tensor, y: Tensor, dz: Tensor, coefficients: Tensor, dgamma: Tensor, dbeta: Tensor
) -> None:
    """Turns `dz` into dy, in place, and fills `dgamma` and `dbeta`."""
    _run(_backward, partial, y, dz, coefficients, dgamma, dbeta)
