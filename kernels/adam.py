"""Adam, the weight average and the low-precision copy of a whole network, in one launch.

    m += (1 - beta1) (g - m);   v += (1 - beta2) (g^2 - v)
    master -= lr / (1 - beta1^t) m / (sqrt(v / (1 - beta2^t)) + eps)
    average += rate (master - average);   weight = master, rounded to the weight's type

With no `beta2` it is SGD: master -= lr m. With a `clip`, master is then held within +-clip.

`state` is fp32 [3 or 4, P]: master, m, v and the average, each tensor in its memory order and padded to
whole blocks. Gradients are read where autograd left them and weights are written where the network reads
them, so nothing is gathered or cast on the way.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .dialect import jit, tl
from .launch import cdiv, launch, traced

BLOCK = 1024
EPS = 1e-8


def starts(weights: Sequence[Tensor]) -> list[int]:
    """Return the offset of each weight in a row of the state, and last the row's length P."""
    return [0, *itertools.accumulate(cdiv(weight.numel(), BLOCK) * BLOCK for weight in weights)]


def _slices(row: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
    """Return each weight's part of one row of the state, flat."""
    return [row[at : at + weight.numel()] for at, weight in zip(starts(weights), weights, strict=False)]


def views(row: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
    """Return a row of the state as tensors shaped like the weights. The compiler mishandles `as_strided`."""
    found = []
    for flat, weight in zip(_slices(row, weights), weights, strict=True):
        order = sorted(range(weight.dim()), key=weight.stride().__getitem__, reverse=True)
        stored = flat.view([weight.shape[dim] for dim in order])
        found.append(stored.permute([order.index(dim) for dim in range(weight.dim())]))
    return found


def reference(
    grads: list[Tensor], weights: list[Tensor], state: Tensor, step: Tensor, lr: Tensor,
    rate: Tensor | None, scale: Tensor | None, beta1: float, beta2: float | None, clip: float,
) -> None:  # fmt: skip
    def stored(tensor: Tensor) -> Tensor:
        return tensor.as_strided((tensor.numel(),), (1,))

    masters, ms, vs = (_slices(row, weights) for row in state[:3])
    grads = [stored(_with_strides_of(w, g)).to(state.dtype) for w, g in zip(weights, grads, strict=True)]
    if beta2 is None:
        for m, grad in zip(ms, grads, strict=True):
            m.lerp_(grad if scale is None else torch.where(scale == 0, m, grad / scale), 1 - beta1)
        state[0].addcmul_(state[1], lr if scale is None else lr * (scale != 0), value=-1)
    else:
        grads = grads if scale is None else [grad.clone() for grad in grads]  # it unscales them in place
        torch._fused_adam_(
            masters, grads, ms, vs, [], [step] * len(ms), lr=lr, beta1=beta1, beta2=beta2, eps=EPS,
            weight_decay=0.0, amsgrad=False, maximize=False,
            grad_scale=scale, found_inf=None if scale is None else (scale == 0).float(),
        )  # fmt: skip
    if clip:
        state[0].clamp_(-clip, clip)
    if rate is not None:
        state[3].lerp_(state[0], rate)
    torch._foreach_copy_([stored(weight) for weight in weights], masters)


@jit
def _one_minus_exp(x: tl.tensor) -> tl.tensor:
    """Return 1 - exp(x), by its series where the difference would cancel."""
    return tl.where(x > -0.02, -x * (1 + x / 2 + x * x / 6), 1 - tl.exp(x))


@jit
def _adam(
    grads: tl.tuple, weights: tl.tuple, state: tl.tensor, step: tl.tensor, lr: tl.tensor,
    rate: tl.tensor, scale: tl.tensor, LOG1: tl.constexpr, LOG2: tl.constexpr,
    BETA1: tl.constexpr, BETA2: tl.constexpr, EPS: tl.constexpr, CLIP: tl.constexpr,
    STARTS: tl.constexpr, SIZES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    start = tl.program_id(0) * BLOCK
    at, row = start + tl.arange(0, BLOCK), tl.num_programs(0).to(tl.int64) * BLOCK
    master, m, v = tl.load(state + at), tl.load(state + row + at), tl.load(state + 2 * row + at)
    g = tl.zeros((BLOCK,), tl.float32)
    for i in tl.static_range(len(grads)):
        if (start >= STARTS[i]) & (start < STARTS[i + 1]):
            g = tl.load(grads[i] + (at - STARTS[i]), at - STARTS[i] < SIZES[i], 0.0).to(tl.float32)
    finite = True
    if scale is not None:
        finite = tl.load(scale) != 0
        g /= tl.where(finite, tl.load(scale), 1.0)
    if finite:
        m += (1 - BETA1) * (g - m)
        if BETA2 is None:
            master -= tl.load(lr) * m
        else:
            t = tl.load(step)
            v += (1 - BETA2) * (g * g - v)
            step_size = tl.load(lr) / _one_minus_exp(t * LOG1)
            master -= step_size * m / (tl.sqrt(v / _one_minus_exp(t * LOG2)) + EPS)
        if CLIP > 0:
            master = tl.clamp(master, -CLIP, CLIP, tl.PropagateNan.ALL)
        tl.store(state + at, master)
        tl.store(state + row + at, m)
        tl.store(state + 2 * row + at, v)
    if rate is not None:
        average = tl.load(state + 3 * row + at)
        tl.store(state + 3 * row + at, average + tl.load(rate) * (master - average))
    for i in tl.static_range(len(weights)):
        if (start >= STARTS[i]) & (start < STARTS[i + 1]):
            tl.store(weights[i] + (at - STARTS[i]), master, at - STARTS[i] < SIZES[i])


def _with_strides_of(weight: Tensor, grad: Tensor) -> Tensor:
    same = all(a == b or n == 1 for a, b, n in zip(grad.stride(), weight.stride(), weight.shape, strict=True))
    return grad if same else torch.empty_like(weight, dtype=grad.dtype).copy_(grad)


def _update(
    grads: list[Tensor], weights: list[Tensor], state: Tensor, step: Tensor, lr: Tensor,
    rate: Tensor | None, scale: Tensor | None, beta1: float, beta2: float | None, triton: bool,
    clip: float = 0.0,
) -> None:  # fmt: skip
    """Update in place. `step` counts this update. `scale` divides the gradients, and 0 skips an overflow."""
    if not triton:
        return reference(grads, weights, state, step, lr, rate, scale, beta1, beta2, clip)
    logs = [math.log(beta or 1e-30) for beta in (beta1, beta2)]
    layout = tuple(starts(weights)), tuple(weight.numel() for weight in weights)
    tensors = (tuple(map(_with_strides_of, weights, grads)), tuple(weights), state, step, lr, rate, scale)
    grid = (state.shape[1] // BLOCK,)
    launch(_adam, grid, state.device, *tensors, *logs, beta1, beta2, EPS, clip, *layout, BLOCK)


_op = torch.library.custom_op("ganforge::adam", _update, mutates_args=["weights", "state"])


def adam(*arguments: Any) -> None:
    """Call `_update`. Only a trace needs the custom op, whose first call imports the compiler."""
    (_op if traced(arguments[2]) else _update)(*arguments)
