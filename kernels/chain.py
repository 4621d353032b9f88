"""A run of conv + BatchNorm + activation blocks as three custom ops: forward, backward and inference.

One op for the whole run lets work cross the blocks' borders: a block's input gradient undoes the previous
block's activation, and takes its BatchNorm sums, before it is stored.

Maps are contiguous [N, H, W, C]. `parameters` holds, for each block: the weight as [K, R, S, C] in the
maps' type, then the bias, gamma and beta that it has. `running` holds each BN's mean, variance and count.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import norm, passes, weight_grad
from .launch import cdiv, schedule
from .ops import awaited, conv_pass_with_grad
from .replay import beside
from .shapes import Geometry, Pass, Tail, large_side
from .tail import Outputs, apply_tail


class Settings(NamedTuple):
    """One block. An op's schema has no records, so these travel as a flat list of floats."""

    transposed: float
    stride: float
    pad: float
    output_pad: float
    bias: float
    norm: float
    eps: float
    momentum: float
    slope: float
    tanh: float


@dataclass
class _Block:
    job: Pass  # forward, without a tail
    activation: Tail
    momentum: float
    weight: Tensor
    bias: Tensor | None
    affine: tuple[Tensor, ...]  # gamma and beta, or nothing
    y: Any = None  # BN's input
    a: Any = None  # the block's output
    coefficients: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.job.shapes[2]

    @property
    def room(self) -> int:
        """Elements to set aside for one output map, so that the next starts aligned."""
        return self.job.batch * cdiv(math.prod(self.shape[1:]), 64) * 64

    def gate(self, out: Tensor) -> tuple[Tail, Outputs]:
        """The tail that turns the gradient of this block's output into that of its activation's input."""
        if self.affine:
            return replace(self.activation, kind="gate+sums"), Outputs(out, None, (self.y, self.coefficients))
        return replace(self.activation, kind="gate"), Outputs(out, None, (self.a,))


def _blocks(x: Tensor, parameters: Sequence[Tensor], settings: Sequence[float], groups: int) -> list[_Block]:
    blocks, rest, width = [], iter(parameters), len(Settings._fields)
    batch, (h, w, channels) = x.shape[0], map(int, x.shape[1:])
    for start in range(0, len(settings), width):
        s, weight = Settings(*settings[start : start + width]), next(rest)
        (k, r, q, c), stride, pad = map(int, weight.shape), int(s.stride), int(s.pad)
        if channels != (k if s.transposed else c):
            raise ValueError(f"a block for {k if s.transposed else c} input channels was given {channels}")
        if s.transposed:
            h, w = (large_side(n, taps, stride, pad, int(s.output_pad)) for n, taps in ((h, r), (w, q)))
        g = Geometry(h, w, c, k, r, q, stride, pad)
        if min(g.H, g.W, g.P, g.Q) < 1:
            raise ValueError(f"an input of {x.shape[1]}x{x.shape[2]} is too small for these blocks")
        job = Pass("up" if s.transposed else "down", g, batch, x.dtype, groups=groups)
        bias, affine = next(rest) if s.bias else None, tuple(itertools.islice(rest, 2 * int(s.norm)))
        activation = Tail(slope=s.slope, tanh=bool(s.tanh), eps=s.eps)
        blocks.append(_Block(job, activation, s.momentum, weight, bias, affine))
        _, h, w, channels = blocks[-1].shape
    return blocks


def _allocate(x: Tensor, blocks: list[_Block]) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and what backward needs packed in two buffers: an op that mutates cannot return a list."""
    normed = [block for block in blocks if block.affine]
    maps = x.new_empty(sum(block.room for block in normed + blocks[:-1]))
    size = sum(block.job.groups * 4 * block.shape[3] for block in normed)
    return x.new_empty(blocks[-1].shape), maps, x.new_empty(size, dtype=torch.float32)


def _unpack(blocks: list[_Block], out: Tensor, maps: Tensor, coefficients: Tensor) -> None:
    for block in blocks:
        size = math.prod(block.shape)
        block.weight = passes.aligned(block.weight)
        if block.affine:
            block.y, maps = maps[:size].view(block.shape), maps[block.room :]
            length = block.job.groups * 4 * block.shape[3]
            block.coefficients, coefficients = coefficients[:length], coefficients[length:]
        block.a = out if block is blocks[-1] else maps[:size].view(block.shape)
        maps = maps[block.room :]


@torch.library.custom_op("ganforge::chain_forward", mutates_args=["running"])
def chain_forward(
    x: Tensor, parameters: list[Tensor], running: list[Tensor], settings: list[float], groups: int
) -> tuple[Tensor, Tensor, Tensor]:
    blocks, statistics = _blocks(x, parameters, settings, groups), iter(running)
    if any(block.affine and math.prod(block.shape[:3]) <= groups for block in blocks):
        raise ValueError("training BatchNorm needs more than one value for each channel")
    x, results = passes.aligned(x), _allocate(x, blocks)
    _unpack(blocks, *results)
    for block in blocks:
        tail = replace(Tail("moments") if block.affine else block.activation, bias=block.bias is not None)
        to = Outputs(block.y if block.affine else block.a, block.bias)
        partial = passes.run(replace(block.job, tail=tail), x, block.weight, to)
        if block.affine:
            (gamma, beta), kept = block.affine, tuple(itertools.islice(statistics, 3))
            norm.forward(
                partial,
                block.y,
                block.a,
                block.coefficients,
                gamma,
                beta,
                kept,
                block.momentum,
                block.activation,
            )
        x = block.a
    return results


@chain_forward.register_fake
def _(
    x: Tensor, parameters: list[Tensor], running: list[Tensor], settings: list[float], groups: int
) -> tuple[Tensor, Tensor, Tensor]:
    return _allocate(x, _blocks(x, parameters, settings, groups))


@contextlib.contextmanager
def _weight_gradients(device: torch.device) -> Iterator[Callable[..., Tensor]]:
    """Yields `passes.run` for weight gradients, which nothing awaits: they are complete only at the end."""
    with contextlib.ExitStack() as stack:
        if schedule().few_launches:
            stack.enter_context(weight_grad.added_together())
        aside = schedule().second_stream and device.type == "cuda"
        yield stack.enter_context(beside(passes.run, device)) if aside else passes.run


@torch.library.custom_op("ganforge::chain_backward", mutates_args=[])
def chain_backward(
    grad: Tensor, x: Tensor, results: list[Tensor], parameters: list[Tensor], settings: list[float],
    groups: int, of_input: bool, of_parameters: bool,
) -> list[Tensor]:  # fmt: skip
    """The gradients that were asked for: the input's, then each parameter's."""
    blocks, x, dy = _blocks(x, parameters, settings, groups), passes.aligned(x), passes.aligned(grad)
    _unpack(blocks, *results)
    grads: list[Tensor] = []
    if blocks[-1].affine or blocks[-1].activation != Tail():
        tail, to = blocks[-1].gate(torch.empty_like(dy))
        partial, dy = apply_tail(dy, tail, to, groups), to.out
    with _weight_gradients(x.device) as weight_gradient:
        for below, block in reversed(list(zip([None, *blocks], blocks, strict=False))):
            job, own = block.job, [torch.empty_like(t) for t in block.affine]
            if block.affine:
                norm.backward(partial, block.y, dy, block.coefficients, *own)
            if of_parameters:
                source, to = below.a if below else x, Outputs(torch.empty_like(block.weight))
                large, small = (dy, source) if job.kind == "up" else (source, dy)
                dw = weight_gradient(replace(job, kind="weight", groups=1), large, small, to)
                biases = (
                    []
                    if block.bias is None
                    else [dy.sum((0, 1, 2), dtype=torch.float32).to(block.bias.dtype)]
                )
                grads[:0] = [dw, *biases, *own]
            if below or of_input:
                dx = x.new_empty(job.shapes[0])
                tail, to = below.gate(dx) if below else (Tail(), Outputs(dx))
                back = replace(job, kind="down" if job.kind == "up" else "up", tail=tail)
                partial, dy = passes.run(back, dy, block.weight, to), dx
    return [dy] * of_input + grads


@chain_backward.register_fake
def _(
    grad: Tensor, x: Tensor, results: list[Tensor], parameters: list[Tensor], settings: list[float],
    groups: int, of_input: bool, of_parameters: bool,
) -> list[Tensor]:  # fmt: skip
    return [t.new_empty(t.shape) for t in [x] * of_input + parameters * of_parameters]


@torch.library.custom_op("ganforge::chain_infer", mutates_args=[])
def chain_infer(x: Tensor, parameters: list[Tensor], running: list[Tensor], settings: list[float]) -> Tensor:
    """One launch for each block: the tail applies the running statistics."""
    statistics, x = iter(running), passes.aligned(x)
    for block in _blocks(x, parameters, settings, 1):
        kept = tuple(itertools.islice(statistics, 3 * bool(block.affine)))[:2]
        tail = replace(block.activation, kind="infer" if kept else "plain", bias=block.bias is not None)
        to = Outputs(x.new_empty(block.shape), block.bias, block.affine + kept)
        passes.run(replace(block.job, tail=tail), x, passes.aligned(block.weight), to)
        x = to.out
    return x


@chain_infer.register_fake
def _(x: Tensor, parameters: list[Tensor], running: list[Tensor], settings: list[float]) -> Tensor:
    return x.new_empty(_blocks(x, parameters, settings, 1)[-1].shape)


def _unfused(x: Tensor, parameters: Sequence[Tensor], settings: Sequence[float], groups: int) -> Tensor:
    """Compute the chain again, differentiable to any order, and leave the running statistics alone."""
    for block in _blocks(x, parameters, settings, groups):
        act, job = block.activation, block.job
        x = conv_pass_with_grad(job.kind, x, block.weight, block.bias, list(astuple(job.g)), True)
        if block.affine:  # in fp32, since BatchNorm's second derivative overflows fp16
            parts, (gamma, beta) = x.float().unflatten(0, (groups, -1)), block.affine
            variance, mean = torch.var_mean(parts, (1, 2, 3), correction=0, keepdim=True)
            x = ((parts - mean) * (variance + act.eps).rsqrt() * gamma + beta).flatten(0, 1).to(x.dtype)
        x = x.tanh() if act.tanh else torch.nn.functional.leaky_relu(x, act.slope)
    return x


class TrainingChain(torch.autograd.Function):
    """Links the two training ops. `register_autograd` would refuse one that updates running statistics."""

    @staticmethod
    def forward(
        ctx: Any, running: list[Tensor], settings: list[float], groups: int, x: Tensor, *parameters: Tensor
    ) -> Tensor:
        out, maps, coefficients = chain_forward(x, list(parameters), running, settings, groups)
        ctx.save_for_backward(x, out, maps, coefficients, *parameters)
        ctx.settings, ctx.groups = settings, groups
        ctx.wanted = x.requires_grad, any(parameter.requires_grad for parameter in parameters)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, out, maps, coefficients, *parameters = ctx.saved_tensors
        if torch.is_grad_enabled():  # under `create_graph`; the fused gradients could not be differentiated
            needed = ctx.needs_input_grad[3:]
            inputs = [each.view_as(each) for each in (x, *parameters)]  # a shared weight counts once a use
            again = _unfused(inputs[0], inputs[1:], ctx.settings, ctx.groups)
            found = iter(
                torch.autograd.grad(again, [*itertools.compress(inputs, needed)], grad, create_graph=True)
            )
            return None, None, None, *(next(found) if each else None for each in needed)
        of_input = ctx.wanted[0] and awaited(ctx, 0)
        of_parameters = ctx.wanted[1] and any(awaited(ctx, 1 + index) for index in range(len(parameters)))
        grads = chain_backward(
            grad, x, [out, maps, coefficients], parameters, ctx.settings, ctx.groups, of_input, of_parameters
        )
        rest = grads[int(of_input) :] if of_parameters else [None] * len(parameters)
        return None, None, None, grads[0] if of_input else None, *rest
