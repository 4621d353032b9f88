"""Process-wide settings for training."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def keep_freed_memory() -> None:
    """Stops glibc from handing each freed activation back to the system, to fault it in again next step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


@contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """PyTorch's default generators start from `seed` inside, and the caller's streams go on afterwards."""
    on_device = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    states = {each: each.get_state() for each in (torch.default_generator, *on_device)}
    try:
        for generator in states:
            generator.manual_seed(seed)
        yield
    finally:
        for generator, state in states.items():
            generator.set_state(state)


def out_of_memory(error: BaseException) -> bool:
    """On a CPU, PyTorch says so only in words."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)
