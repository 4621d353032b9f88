"""Turns a step function into one compiled graph."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ganforge.kernels.race import source_hash

CONVOLUTION_BACKWARD = torch.ops.aten.convolution_backward.default


@torch.library.custom_op("ganforge::channels_last_gradient", mutates_args=[])
def _channels_last_gradient(
    grad: Tensor, x: Tensor, weight: Tensor, stride: list[int], padding: list[int], dilation: list[int],
    transposed: bool, output_padding: list[int], groups: int, of_weight: bool,
) -> Tensor:  # fmt: skip
    """Returns a convolution's gradient of its input or of its weight, always in channels-last."""
    operands = (each.to(memory_format=torch.channels_last) for each in (grad, x, weight))
    geometry = stride, padding, dilation, transposed, output_padding, groups
    found = CONVOLUTION_BACKWARD(*operands, None, *geometry, [not of_weight, of_weight, False])
    return found[of_weight].contiguous(memory_format=torch.channels_last)


@_channels_last_gradient.register_fake
def _(grad: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    return torch.empty_like(weight if rest[-1] else x, memory_format=torch.channels_last)


def _convolution_backward(grad: Tensor, x: Tensor, weight: Tensor, bias_sizes: Any, *rest: Any) -> Any:
    """Pins the gradients' layout where a map lies in both layouts: it is 1x1, or has one channel.

    cuDNN then goes by strides that Inductor does not keep, and the compiled step would fail an assertion.
    """
    *geometry, (of_input, of_weight, of_bias) = rest
    ambiguous = x.dim() == 4 and any(each.shape[1] == 1 or each.shape[2:] == (1, 1) for each in (grad, x))
    if not (x.is_cuda and ambiguous):
        return NotImplemented
    gradient = partial(_channels_last_gradient, grad, x, weight, *geometry)
    dbias = grad.sum((0, 2, 3)) if of_bias else None
    return gradient(False) if of_input else None, gradient(True) if of_weight else None, dbias


def trace(step: Callable[[], None]) -> torch.fx.GraphModule:
    """Returns the step as one flat graph, backward passes and updates included. Tracing runs it once."""
    from torch.fx.experimental.proxy_tensor import make_fx

    graph = make_fx(lambda: step(), {CONVOLUTION_BACKWARD: _convolution_backward}, tracing_mode="real")()
    graph.graph.eliminate_dead_code()
    graph.recompile()
    return graph


def compile_step(step: Callable[[], None], backend: str = "inductor") -> Callable[[], None]:
    """Returns a step that compiles on its first call. `fullgraph` makes a graph break an error."""
    # The compile cache cannot see inside custom ops, and would outlive an edit to them.
    torch.compiler.config.cache_key_tag = source_hash()
    # Not the module itself: its handler of errors cannot be traced, and would hide every fault in the step.
    return torch.no_grad()(torch.compile(trace(step).forward, fullgraph=True, dynamic=False, backend=backend))
