"""CUDA graph capture."""

import functools
import gc
from collections.abc import Callable

import torch


@functools.cache
def _stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # always the same, because libraries keep a workspace for each


def capture(
    work: Callable[[], object], repeats: int = 1, rng: torch.Generator | None = None
) -> torch.cuda.CUDAGraph:
    """Really runs `work` once, to warm up, and then records it. It may draw from `rng`."""
    graph, stream = torch.cuda.CUDAGraph(), _stream(torch.cuda.current_device())
    if rng is not None and torch.__version__ < "2.14":  # later releases notice it themselves
        graph.register_generator_state(rng)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()
        stream.synchronize()
        # Not `torch.cuda.graph`, which also empties the allocator's cache: the race captures a hundred times.
        graph.capture_begin(capture_error_mode="thread_local")  # a loader's threads may go on using CUDA
        collecting = gc.isenabled()
        gc.disable()  # freeing some older graph would spoil the capture
        try:
            for _ in range(repeats):
                work()
        finally:
            if collecting:
                gc.enable()
            graph.capture_end()
    return graph
