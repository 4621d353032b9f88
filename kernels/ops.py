"""The three convolution passes as one custom op, differentiable to any order, for gradient penalties."""

from typing import Any

import torch
from torch import Tensor

from . import cpu, passes
from .launch import obstacle
from .shapes import Geometry, Pass
from .tail import Outputs

# Each pass is the derivative of one trilinear form of (large, small, weight) by the one that it returns.
_OPERANDS = {"down": ("up", "weight"), "up": ("down", "weight"), "weight": ("up", "down")}


def _job(kind: str, a: Tensor, geometry: list[int]) -> Pass:
    return Pass(kind, Geometry(*geometry), a.shape[0], a.dtype)  # type: ignore[arg-type]


@torch.library.custom_op("ganforge::conv_pass", mutates_args=[])
def conv_pass(kind: str, a: Tensor, b: Tensor, geometry: list[int], triton: bool) -> Tensor:
    """Operands and geometry are those of `shapes.py`."""
    job = _job(kind, a, geometry)
    if (a.shape, b.shape) != job.shapes[:2] or a.dtype != b.dtype:
        raise ValueError(f"{job} takes {job.shapes[:2]} of one type, not {a.shape} and {b.shape}")
    a, b = passes.aligned(a), passes.aligned(b)
    if not triton:
        return (cpu.run if a.is_cpu else passes.reference)(job, a, b).detach()  # an op may not return a view
    to = Outputs(a.new_empty(job.shapes[2]))
    passes.run(job, a, b, to)
    return to.out


@conv_pass.register_fake
def _(kind: str, a: Tensor, b: Tensor, geometry: list[int], triton: bool) -> Tensor:
    return a.new_empty(_job(kind, a, geometry).shapes[2])


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.kind, a, b, *ctx.rest = inputs
    ctx.save_for_backward(a, b)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    known = dict(zip(_OPERANDS[ctx.kind], ctx.saved_tensors, strict=True)) | {ctx.kind: grad}
    grads = [
        conv_pass(kind, *(known[name] for name in _OPERANDS[kind]), *ctx.rest) if needed else None
        for kind, needed in zip(_OPERANDS[ctx.kind], ctx.needs_input_grad[1:3], strict=True)
    ]
    return None, *grads, None, None


conv_pass.register_autograd(_backward, setup_context=_remember)


def convolve(
    x: Tensor, weight: Tensor, stride: int, padding: int, output_padding: int | None, triton: bool
) -> Tensor:
    """On [N, C, H, W] tensors, in the type of `x`. An `output_padding` makes it a transposed convolution."""
    (k, c, r, s), size = weight.shape, list(x.shape[2:])
    if output_padding is not None:
        size = [
            (n - 1) * stride - 2 * padding + taps + output_padding
            for n, taps in zip(size, (r, s), strict=True)
        ]
    x, weight = x.permute(0, 2, 3, 1), weight.permute(0, 2, 3, 1).to(x.dtype)
    kind = "down" if output_padding is None else "up"
    return conv_pass(kind, x, weight, [*size, c, k, r, s, stride, padding], triton).permute(0, 3, 1, 2)


def conv2d(x: Tensor, weight: Tensor, *, stride: int = 1, padding: int = 0) -> Tensor:
    """As `torch.nn.functional.conv2d`, on the Triton kernels wherever they can run."""
    return convolve(x, weight, stride, padding, None, not obstacle(x.device, x.dtype))


def conv_transpose2d(
    x: Tensor, weight: Tensor, *, stride: int = 1, padding: int = 0, output_padding: int = 0
) -> Tensor:
    """As `torch.nn.functional.conv_transpose2d`, on the Triton kernels wherever they can run."""
    return convolve(x, weight, stride, padding, output_padding, not obstacle(x.device, x.dtype))
