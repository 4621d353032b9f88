"""What a convolution does to its fp32 tile v: [pixels, channels] before storing it.

    kind        stores                         also writes, for each tile     operands
    plain       act(v)
    infer       act(BN(v)), running statistics                                gamma, beta, mean, variance
    moments     v                              mean, squared deviations, n
    gate        v * act'                                                      the activation's output
    gate+sums   dz = v * act'(BN(y))           sum(dz), sum(dz (y - mean))    y, BN's coefficients

A bias comes first. The gates serve the backward pass: there v is the gradient of the previous block's
output, so that block's activation and half of its BN are undone without another trip through memory.

Partial sums are fp32 [groups, tiles, 3, channels], one writer each, so results repeat bit for bit.
Deviations are taken about the tile's own mean, which keeps the variance exact at large means.
BN's coefficients are fp32 [groups, 4, channels]: mean, gamma / std, beta, 1 / std.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .dialect import jit, tl
from .launch import cdiv, launch, power_of_two
from .shapes import Tail


class Outputs(NamedTuple):
    """Where a tail writes, and what else it reads."""

    out: Tensor
    bias: Tensor | None = None
    operands: tuple[Tensor, ...] = ()

    def pointers(self, tail: Tail, groups: int, tiles: int) -> tuple[Tensor, ...]:
        """(partial sums, out, bias, *operands) for a kernel. `out` stands in for what is absent."""
        shape = (groups, tiles, 3, self.out.shape[-1])
        partial = self.out.new_empty(shape, dtype=torch.float32) if tail.sums else self.out
        return partial, self.out, self.out if self.bias is None else self.bias, *self.operands


def reference(v: Tensor, tail: Tail, to: Outputs, groups: int) -> tuple[Tensor, Tensor | None]:
    """The stored tensor and the two sums of each whole group, [groups, 2, channels], in v's precision."""

    def act(z: Tensor) -> Tensor:
        return z.tanh() if tail.tanh else torch.where(z > 0, z, z * tail.slope)

    def gate(a: Tensor) -> Tensor:
        return v * (1 - a * a) if tail.tanh else torch.where(a > 0, v, v * tail.slope)

    shape, operands, sums = v.shape, [t.to(v.dtype) for t in to.operands], None
    v = (v if to.bias is None else v + to.bias).reshape(groups, -1, shape[-1])
    if tail.kind == "plain":
        v = act(v)
    elif tail.kind == "infer":
        gamma, beta, mean, variance = operands
        v = act((v - mean) * gamma * (variance + tail.eps).rsqrt() + beta)
    elif tail.kind == "moments":
        sums = torch.stack([v.mean(1), v.var(1, correction=0) * v.shape[1]], 1)
    elif tail.kind == "gate":
        v = gate(operands[0].view_as(v))
    else:
        mean, scale, beta, _ = operands[1].split(1, 1)
        centred = operands[0].view_as(v) - mean
        v = gate(act(centred * scale + beta))
        sums = torch.stack([v.sum(1), (v * centred).sum(1)], 1)
    return v.reshape(shape), sums


@jit
def activate(z: tl.tensor, tail: tl.constexpr) -> tl.tensor:
    if tail.tanh:
        z = 2 * tl.sigmoid(2 * z) - 1
    elif tail.slope != 1:
        z = tl.where(z > 0, z, z * tail.slope)
    return z


@jit
def _gate(v: tl.tensor, activated: tl.tensor, tail: tl.constexpr) -> tl.tensor:
    return v * (1 - activated * activated) if tail.tanh else tl.where(activated > 0, v, v * tail.slope)


@jit
def _per_channel(vector: tl.tensor, channel: tl.tensor, CHANNELS: tl.constexpr) -> tl.tensor:
    return tl.load(vector + channel, channel < CHANNELS, 0.0).to(tl.float32)[None, :]


@jit
def store_tile(
    v: tl.tensor,  # fp32 [m, n]
    to: tl.tuple,  # from Outputs.pointers
    offsets: tl.tensor,  # [m, n], into out
    inside: tl.tensor,  # [m, n]
    channel: tl.tensor,  # [n]
    pixels: tl.tensor,  # how many rows are inside
    group: tl.tensor,
    slot: tl.tensor,  # the tile's place among the partial sums of all groups
    CHANNELS: tl.constexpr,
    tail: tl.constexpr,
) -> None:
    out = to[1]
    if tail.bias:
        v += _per_channel(to[2], channel, CHANNELS)
    if tail.kind == "plain":
        v = activate(v, tail)
    elif tail.kind == "infer":
        scale = _per_channel(to[3], channel, CHANNELS) * tl.rsqrt(
            _per_channel(to[6], channel, CHANNELS) + tail.eps
        )
        v = (v - _per_channel(to[5], channel, CHANNELS)) * scale + _per_channel(to[4], channel, CHANNELS)
        v = activate(v, tail)
    elif tail.kind == "gate":
        v = _gate(v, tl.load(to[3] + offsets, inside, 0.0).to(tl.float32), tail)
    elif tail.kind == "gate+sums":
        bn = to[4] + group * (4 * CHANNELS)
        centred = tl.load(to[3] + offsets, inside, 0.0).to(tl.float32) - _per_channel(bn, channel, CHANNELS)
        z = centred * _per_channel(bn + CHANNELS, channel, CHANNELS)
        z += _per_channel(bn + 2 * CHANNELS, channel, CHANNELS)
        v = _gate(v, activate(z, tail) if tail.tanh else z, tail)
    stored = v.to(out.dtype.element_ty)
    tl.store(out + offsets, stored, inside)

    if tail.sums:
        v = tl.where(inside, stored.to(tl.float32), 0.0)  # the sums describe what the next kernel will read
        first = tl.sum(v, 0)
        partial = to[0] + slot.to(tl.int64) * (3 * CHANNELS) + channel
        if tail.kind == "moments":
            first /= tl.maximum(pixels, 1)
            deviation = tl.where(inside, v - first[None, :], 0.0)
            second = tl.sum(deviation * deviation, 0)
            tl.store(partial + 2 * CHANNELS, pixels, channel < CHANNELS)
        else:
            second = tl.sum(v * centred, 0)
        tl.store(partial, first, channel < CHANNELS)
        tl.store(partial + CHANNELS, second, channel < CHANNELS)


@jit
def _tail(
    source: tl.tensor,
    to: tl.tuple,
    rows: tl.tensor,
    CHANNELS: tl.constexpr,
    tail: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
) -> None:
    block, group = tl.program_id(0), tl.program_id(2)
    row, channel = block * M + tl.arange(0, M), tl.program_id(1) * N + tl.arange(0, N)
    offsets = (group.to(tl.int64) * rows + row)[:, None] * CHANNELS + channel[None, :]
    inside = (row < rows)[:, None] & (channel < CHANNELS)[None, :]
    v = tl.load(source + offsets, inside, 0.0).to(tl.float32)
    slot = group * tl.num_programs(0) + block
    store_tile(v, to, offsets, inside, channel, tl.minimum(rows - block * M, M), group, slot, CHANNELS, tail)


def apply_tail(v: Tensor, tail: Tail, to: Outputs, groups: int) -> Tensor:
    """The tail as a launch of its own, after cuDNN or at the top of a chain. Returns the partial sums."""
    channels = v.shape[-1]
    if tail.kind in ("plain", "gate") and not tail.bias and v.numel() % 64 == 0:
        channels, groups = 64, 1  # nothing depends on the channel, so a thin tensor gets full-width loads
    rows, n = v.numel() // channels // groups, min(64, power_of_two(channels))
    m = min(4096 // n, 512)
    pointers = to.pointers(tail, groups, cdiv(rows, m))
    launch(
        _tail, (cdiv(rows, m), cdiv(channels, n), groups), v.device, v, pointers, rows, channels, tail, m, n
    )
    return pointers[0]
