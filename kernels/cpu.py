"""Faster forms of the three passes on a CPU, for the shapes that oneDNN's convolutions run slowly."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import conv, weight_grad, winograd
from .launch import cdiv, traced
from .shapes import OPERANDS, Geometry, Pass


def unsound(layer: nn.Module) -> bool:
    """Return whether oneDNN overruns its workspace on this layer's channels-last weight gradient.

    The gradient is then wrong; see https://github.com/uxlfoundation/oneDNN/issues/6035.
    """
    if not isinstance(layer, nn.Conv2d | nn.ConvTranspose2d) or layer.kernel_size != (1, 1):
        return False
    large = layer.out_channels if layer.transposed else layer.in_channels
    return max(layer.stride) > 1 and large // layer.groups < 16


def _im2col(large: Tensor, g: Geometry) -> Tensor:
    """Return im2col's [N P Q, R S C]: each small pixel's window. In NHWC that is R runs to copy."""
    padded = F.pad(large, (0, 0, g.pad, g.pad, g.pad, g.pad)) if g.pad else large
    image, row, pixel = padded[0].numel(), padded[0, 0].numel(), g.C
    shape, strides = (len(large), g.P, g.Q, g.R, g.S * g.C), (image, g.stride * row, g.stride * pixel, row, 1)
    return padded.as_strided(shape, strides).reshape(-1, g.window)


def _thin_up(job: Pass, small: Tensor, weight: Tensor) -> Tensor:
    """Compute `up` as one plain convolution whose output channels are all the phases, as in `thin.py`."""
    g = job.g
    step, taps = g.stride, cdiv(g.R, g.stride)
    weight = F.pad(weight, (0, 0, 0, spare, 0, spare)) if (spare := -g.R % step) else weight
    filters = weight.view(g.K, taps, step, taps, step * g.C).flip(1, 3).permute(2, 4, 1, 3, 0).flatten(0, 1)
    cells = F.conv2d(small.permute(0, 3, 1, 2), filters.permute(0, 3, 1, 2), padding=taps - 1)
    cells = cells.permute(0, 2, 3, 1)
    n, rows, columns, _ = cells.shape
    whole = cells.reshape(n, rows, columns, step, step * g.C).transpose(2, 3).reshape(n, rows * step, -1, g.C)
    return whole[:, g.pad : g.pad + g.H, g.pad : g.pad + g.W].contiguous()


def _thin_weight(job: Pass, large: Tensor, small: Tensor) -> Tensor:
    """Return an unstrided weight gradient with the maps swapped: oneDNN is faster with the thin one first."""
    g = job.g
    swapped = replace(job, g=Geometry(g.P, g.Q, g.K, g.C, g.R, g.S, 1, g.R - 1 - g.pad))
    return weight_grad.reference(swapped, small, large).flip(1, 2).transpose(0, 3).contiguous()


def _product(job: Pass, a: Tensor, b: Tensor) -> Tensor:
    """Compute a pass as one matrix product. `up` must be dense."""
    g, shape = job.g, job.shapes[2]
    if job.kind == "up":
        return (a.flatten(1) @ b.flatten(1)).view(shape)
    windows = _im2col(a, g)
    return (windows @ b.flatten(1).T if job.kind == "down" else b.view(-1, g.K).T @ windows).view(shape)


def _form(job: Pass) -> Callable[[Pass, Tensor, Tensor], Tensor] | None:
    """Return a form that beats oneDNN, or None. On small maps a product wins, given as wide vectors."""
    g = job.g
    bf16, avx2 = job.dtype == torch.bfloat16, winograd.suits(job.dtype)
    pixels = g.P * g.Q
    filters = (g.R, g.S, g.stride, g.pad)
    if g.dense:
        return _product
    if job.kind == "up":
        return _thin_up if g.C <= 4 and filters in ((4, 4, 2, 1), (5, 5, 2, 2), (8, 8, 2, 3)) else None
    if job.kind == "down":
        return _product if bf16 and pixels <= 25 and g.K >= 256 else None
    shortcut = g.window == g.C and g.stride > 1  # see `unsound`
    if shortcut or (pixels <= 64 and (bf16 or (avx2 and g.K >= 128))):
        return _product
    return _thin_weight if avx2 and g.K <= 4 < g.C and filters == (3, 3, 1, 1) else None


@lru_cache(4096)
def has_forms(geometry: tuple[int, ...], batch: int, dtype: torch.dtype) -> bool:
    """Return whether any pass of this layer has a faster form. If not, PyTorch's autograd costs less."""
    jobs = (Pass(kind, Geometry(*geometry), batch, dtype) for kind in ("down", "up", "weight"))
    return any(winograd.best_tile(job) or _form(job) for job in jobs)


def biased(out: Tensor, bias: Tensor | None) -> Tensor:
    """Add the bias in place, and by whole rows, since a few channels would not fill a vector."""
    if bias is not None:
        out.flatten(2).add_(bias.repeat(out.shape[2]))
    return out


def run(job: Pass, a: Tensor, b: Tensor, bias: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
    """Return the result of a pass, and the Winograd-transformed weight if there is one, for `gradients`."""
    if not traced(a) and (tile := winograd.best_tile(job)):
        filters = None if job.kind == "weight" else winograd.mapped("weight", b, job.g, tile)
        operands = dict(zip(OPERANDS[job.kind], (a, b if filters is None else filters), strict=True))
        return biased(winograd.run([job.kind], job.g, tile, operands)[job.kind], bias), filters
    if form := _form(job):
        return biased(form(job, a, b), bias), None
    return weight_grad.reference(job, a, b) if job.kind == "weight" else conv.reference(job, a, b, bias), None


def gradients(job: Pass, kinds: list[str], operands: dict[str, Tensor], filters: Tensor) -> dict[str, Tensor]:
    """Return the gradients named in `kinds`, of a pass for which `run` returned `filters`."""
    tile = winograd.best_tile(job)
    return winograd.run(kinds, job.g, tile, operands | {"weight": filters}) if tile and kinds else {}
