"""Turns a step function into one compiled graph."""

from collections.abc import Callable

import torch

from ganforge.kernels.race import source_hash


def trace(step: Callable[[], None]) -> torch.fx.GraphModule:
    """The step as one flat graph, backward passes and updates included. Tracing runs it once."""
    from torch.fx.experimental.proxy_tensor import make_fx

    graph = make_fx(lambda: step(), tracing_mode="real")()
    graph.graph.eliminate_dead_code()
    graph.recompile()
    return graph


def compile_step(step: Callable[[], None], backend: str = "inductor") -> Callable[[], None]:
    """Compiles on the first call. `fullgraph` makes a graph break an error."""
    # The compile cache cannot see inside custom ops, and would outlive an edit to them.
    torch.compiler.config.cache_key_tag = source_hash()
    # Not the module itself: its handler of errors cannot be traced, and would hide every fault in the step.
    return torch.no_grad()(torch.compile(trace(step).forward, fullgraph=True, dynamic=False, backend=backend))
