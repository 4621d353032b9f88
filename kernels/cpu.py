"""Faster forms of the three passes on a CPU, for the shapes that oneDNN's convolutions run slowly."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import conv, weight_grad, winograd
from .shapes import Geometry, Pass


def unsound(layer: nn.Module) -> bool:
    """Channels-last, oneDNN overruns its workspace on this layer's weight gradient, and gives a wrong one.

    See https://github.com/uxlfoundation/oneDNN/issues/6035.
    """
    if not isinstance(layer, nn.Conv2d | nn.ConvTranspose2d) or layer.kernel_size != (1, 1):
        return False
    large = layer.out_channels if layer.transposed else layer.in_channels
    return max(layer.stride) > 1 and large // layer.groups < 16


def _windows(large: Tensor, g: Geometry) -> Tensor:
    """[N P Q, R S C]: each small pixel's window. In NHWC that is R contiguous runs to copy."""
    padded = F.pad(large, (0, 0, g.pad, g.pad, g.pad, g.pad)) if g.pad else large
    image, row, pixel = padded[0].numel(), padded[0, 0].numel(), g.C
    shape, strides = (len(large), g.P, g.Q, g.R, g.S * g.C), (image, g.stride * row, g.stride * pixel, row, 1)
    return padded.as_strided(shape, strides).reshape(-1, g.window)


def _thin_up(small: Tensor, weight: Tensor, g: Geometry) -> Tensor:
    """One plain convolution whose output channels are all the phases, as in `thin.py`."""
    step, taps = g.stride, g.R // g.stride
    filters = weight.view(g.K, taps, step, taps, step * g.C).flip(1, 3).permute(2, 4, 1, 3, 0).flatten(0, 1)
    cells = F.conv2d(small.permute(0, 3, 1, 2), filters.permute(0, 3, 1, 2), padding=taps - 1).permute(
        0, 2, 3, 1
    )
    n, rows, columns, _ = cells.shape
    whole = cells.reshape(n, rows, columns, step, step * g.C).transpose(2, 3).reshape(n, rows * step, -1, g.C)
    return whole[:, g.pad : g.pad + g.H, g.pad : g.pad + g.W].contiguous()


def _faster(job: Pass, a: Tensor, b: Tensor) -> Tensor | None:
    """A small map is faster as a matrix product, but only in bf16: fp32 products go to a slower library."""
    g, shape, dense = job.g, job.shapes[2], job.g.dense
    if winograd.pays(job):
        return winograd.run(job, a, b)
    if job.kind == "up":
        if dense:
            return (a.flatten(1) @ b.flatten(1)).view(shape)
        if g.C <= 4 and (g.R, g.S, g.stride, g.pad) in ((4, 4, 2, 1), (8, 8, 2, 3)):
            return _thin_up(a, b, g)
    elif job.kind == "down":
        if dense or (job.dtype == torch.bfloat16 and g.P * g.Q <= 25 and g.K >= 256):
            return (_windows(a, g) @ b.flatten(1).T).view(shape)
    elif dense or g.window == g.C or (job.dtype == torch.bfloat16 and g.P * g.Q <= 64):  # and see `unsound`
        return (b.view(-1, g.K).T @ _windows(a, g)).view(shape)
    return None


def biased(out: Tensor, bias: Tensor | None) -> Tensor:
    """In place, and by whole rows, since a few channels would not fill a vector."""
    if bias is not None:
        out.flatten(2).add_(bias.repeat(out.shape[2]))
    return out


def run(job: Pass, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    if (out := _faster(job, a, b)) is not None:
        return biased(out, bias)
    return weight_grad.reference(job, a, b) if job.kind == "weight" else conv.reference(job, a, b, bias)
