"""The three convolution passes, differentiable to any order: for gradient penalties, and for CPUs."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import cpu, passes
from .launch import obstacle
from .shapes import OPERANDS, Geometry, Pass, Tail, large_side
from .tail import Outputs


def _job(kind: Any, a: Tensor, b: Tensor, geometry: list[int]) -> Pass:
    job = Pass(kind, Geometry(*geometry), a.shape[0], a.dtype, Tail())  # Dynamo cannot take the default
    if (a.shape, b.shape) != job.shapes[:2] or a.dtype != b.dtype or min(job.g.P, job.g.Q) < 1:
        raise ValueError(f"{job} takes {job.shapes[:2]} of one type, not {a.shape} and {b.shape}")
    return job


@torch.library.custom_op("ganforge::conv_pass", mutates_args=[])
def conv_pass(kind: str, a: Tensor, b: Tensor, geometry: list[int]) -> Tensor:
    """Run one pass on the Triton kernels. Operands and geometry are those of `shapes.py`."""
    job = _job(kind, a, b, geometry)
    to = Outputs(a.new_empty(job.shapes[2]))
    returned = passes.run(job, passes.aligned(a), passes.aligned(b), to)
    return returned if kind == "weight" else to.out


@conv_pass.register_fake
def _(kind: str, a: Tensor, b: Tensor, geometry: list[int]) -> Tensor:
    return a.new_empty(_job(kind, a, b, geometry).shapes[2])


def awaited(ctx: Any, index: int) -> bool:
    """Return whether the running backward pass uses the gradient of tensor input number `index`.

    `needs_input_grad` says only that some pass might: a gradient penalty would pay for the weights' too.
    """
    if torch.compiler.is_compiling():
        return True
    try:
        return (node := ctx.next_functions[index][0]) is not None and torch._C._will_engine_execute_node(node)
    except RuntimeError:  # it refuses to answer for a leaf that `autograd.grad` was asked about
        return True


class _ConvPass(torch.autograd.Function):
    """Runs a pass whose gradients are passes. The CPU skips the custom op, whose dispatch is slow."""

    @staticmethod
    def forward(
        ctx: Any, kind: str, a: Tensor, b: Tensor, bias: Tensor | None, geometry: list[int], triton: bool
    ) -> Tensor:
        ctx.job = _job(kind, a, b, geometry)
        ctx.rest = (None, geometry, triton)
        bias = None if bias is None else bias.to(a.dtype)
        if triton:
            out, filters = cpu.biased(conv_pass(kind, a, b, geometry), bias), None
        else:
            out, filters = cpu.run(ctx.job, a.contiguous(), b.contiguous(), bias)
        ctx.save_for_backward(a, b, filters)
        return out.detach()  # not a view

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        a, b, filters = ctx.saved_tensors
        first, second = OPERANDS[ctx.job.kind]
        operands = {first: a, second: b, ctx.job.kind: (grad := grad.contiguous())}
        wanted = [ctx.needs_input_grad[1 + index] and awaited(ctx, index) for index in range(3)]
        kinds = [kind for kind, each in zip((first, second), wanted, strict=False) if each]
        if filters is not None and not torch.is_grad_enabled():
            grads = cpu.gradients(ctx.job, kinds, operands, filters)
        else:
            grads = {k: _ConvPass.apply(k, *[operands[n] for n in OPERANDS[k]], *ctx.rest) for k in kinds}
        bias_grad = grad.sum((0, 1)).sum(0) if wanted[2] else None  # whole rows first
        return None, grads.get(first), grads.get(second), bias_grad, None, None


conv_pass_with_grad = _ConvPass.apply


class _Rectify(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, slope: float) -> Tensor:
        ctx.mark_dirty(F.leaky_relu_(x, slope))
        ctx.save_for_backward(x)
        ctx.slope = slope
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return torch.ops.aten.leaky_relu_backward(grad, ctx.saved_tensors[0].detach(), ctx.slope, True), None


def rectify_(x: Tensor, slope: float, twice: bool) -> Tensor:
    """Apply a leaky ReLU in place. `twice` avoids PyTorch's second derivative, which backpropagates zeros."""
    return _Rectify.apply(x, slope) if twice else F.leaky_relu_(x, slope)


def geometry_of(
    x: Tensor, weight: Tensor, stride: int, padding: int, output_padding: int | None
) -> list[int]:
    """Return the fields of a `Geometry` for x: [N, C, H, W]. An `output_padding` makes it transposed."""
    (k, c, r, s), (h, w) = weight.shape, x.shape[2:]
    if output_padding is not None:
        h, w = (large_side(n, taps, stride, padding, output_padding) for n, taps in ((h, r), (w, s)))
    return [h, w, c, k, r, s, stride, padding]


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int, output_padding: int | None,
    triton: bool,
) -> Tensor:  # fmt: skip
    """Return the convolution of [N, C, H, W] as [N, H, W, C], in the type of `x`."""
    kind = "down" if output_padding is None else "up"
    geometry = geometry_of(x, weight, stride, padding, output_padding)
    x, weight = x.permute(0, 2, 3, 1), weight.permute(0, 2, 3, 1).to(x.dtype)
    return _ConvPass.apply(kind, x, weight, bias, geometry, triton)


def conv2d(x: Tensor, weight: Tensor, *, stride: int = 1, padding: int = 0) -> Tensor:
    """Compute `torch.nn.functional.conv2d` in the type of `x`, on Triton wherever it runs."""
    if obstacle(x.device, x.dtype):
        return F.conv2d(x, weight.to(x.dtype), None, stride, padding)
    return convolve(x, weight, None, stride, padding, None, triton=True).permute(0, 3, 1, 2)


def conv_transpose2d(
    x: Tensor, weight: Tensor, *, stride: int = 1, padding: int = 0, output_padding: int = 0
) -> Tensor:
    """Compute `torch.nn.functional.conv_transpose2d` in the type of `x`, on Triton wherever it runs."""
    if obstacle(x.device, x.dtype):
        return F.conv_transpose2d(x, weight.to(x.dtype), None, stride, padding, output_padding)
    return convolve(x, weight, None, stride, padding, output_padding, triton=True).permute(0, 3, 1, 2)
