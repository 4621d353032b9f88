"""CUDA graph capture, and work on a second stream."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any

import torch

Pool = Any  # from `torch.cuda.graph_pool_handle`
_OLD_TORCH = torch.__version__ < "2.14"  # it must be told of generators, and leaves a spoiled capture open


class CaptureError(RuntimeError):
    """Work that runs by itself could not be recorded."""


@functools.cache
def _stream(device: int, urgent: bool) -> torch.cuda.Stream:
    """Returns the same stream each time, because libraries keep a workspace for each."""
    return torch.cuda.Stream(device, priority=-urgent)


@contextlib.contextmanager
def beside(work: Callable[..., Any], device: torch.device) -> Iterator[Callable[..., Any]]:
    """Yields `work` on a second stream. A call follows all that is queued so far, and the end awaits it."""
    main, second, in_use = torch.cuda.current_stream(device), _stream(device.index, False), []

    def aside(*arguments: Any) -> Any:
        in_use.append(arguments)  # or the main stream could reuse their memory too soon
        second.wait_stream(main)
        with torch.cuda.stream(second):
            return work(*arguments)

    try:
        yield aside
    finally:
        if in_use:
            main.wait_stream(second)


def _begin(rng: torch.Generator | None, pool: Pool) -> torch.cuda.CUDAGraph:
    """Starts a capture. `torch.cuda.graph` would also empty the allocator's cache, for each raced tile."""
    graph = torch.cuda.CUDAGraph()
    if rng is not None and _OLD_TORCH:
        graph.register_generator_state(rng)
    graph.capture_begin(pool, capture_error_mode="thread_local")  # a loader's threads may go on using CUDA
    return graph


def _abandon(graph: torch.cuda.CUDAGraph, rng: torch.Generator | None, pool: Pool) -> None:
    """Ends a failed capture, so that the generators and the allocator work again."""
    if torch.cuda.is_current_stream_capturing():
        with contextlib.suppress(RuntimeError):  # CUDA has spoiled it, and the caller is raising the cause
            graph.capture_end()
    if _OLD_TORCH:
        with contextlib.suppress(RuntimeError):  # the allocator has left the pool already
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
            torch._C._cuda_releasePool(torch.cuda.current_device(), pool)
        sound = _begin(rng, None)  # only the end of a sound capture frees the generators
        torch.zeros(1, device="cuda")
        sound.capture_end()


def capture(
    work: Callable[[], object], repeats: int = 1, rng: torch.Generator | None = None, pool: Pool = None
) -> torch.cuda.CUDAGraph:
    """Really runs `work` once, to warm up, and then records it. It may draw from `rng`.

    Graphs that never run at once, and keep no result in new memory, may share one `pool`.
    """
    stream = _stream(torch.cuda.current_device(), True)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()
        stream.synchronize()
        if pool:
            torch.cuda.empty_cache()  # a pool cannot take over what warming up has left cached
        graph = _begin(rng, pool := pool or torch.cuda.graph_pool_handle())
        collecting = gc.isenabled()
        gc.disable()  # freeing some older graph would spoil the capture
        try:
            for _ in range(repeats):
                work()
            graph.capture_end()
        except BaseException as fault:
            _abandon(graph, rng, pool)
            if isinstance(fault, RuntimeError) and not isinstance(fault, torch.OutOfMemoryError):
                raise CaptureError(fault) from fault
            raise
        finally:
            if collecting:
                gc.enable()
    return graph
