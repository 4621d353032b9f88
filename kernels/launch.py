"""How every kernel is launched, and what it may assume about the chip."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from .dialect import (
    INSTALLED,
    INTERPRETED,
    TensorDescriptor,
    gdc_launch_dependents,
    gdc_wait,
    jit,
    tl,
    triton,
)


class Chip(NamedTuple):
    capability: int  # 90 for sm_90
    processors: int
    shared_bytes: int  # the most that one program may use


CHIPS = {
    80: Chip(80, 108, 166_912),  # A100
    89: Chip(89, 128, 101_376),  # RTX 4090
    90: Chip(90, 132, 232_448),  # H100
    120: Chip(120, 170, 101_376),  # RTX 5090
}


class Schedule(NamedTuple):
    """Ways to order a step's launches. Only a whole step shows their worth, so the benchmark times them."""

    second_stream: bool = False  # weight gradients run beside the rest of the backward pass
    early_launch: bool = False  # from sm_90, a kernel is set up while the one before it still runs
    few_launches: bool = False  # the small kernels that add up partial sums are merged into others


# Neither is thread-local: autograd runs a backward pass on a thread of its own.
_compiling: tuple[Chip, list[Any]] | None = None
_schedules = [Schedule()]


def schedule() -> Schedule:
    return _schedules[-1]


@contextlib.contextmanager
def scheduled(chosen: Schedule) -> Iterator[None]:
    _schedules.append(chosen)
    try:
        yield
    finally:
        _schedules.pop()


@functools.cache
def _cuda_chip(device: torch.device) -> Chip:
    gpu: Any = torch.cuda.get_device_properties(device)
    return Chip(gpu.major * 10 + gpu.minor, gpu.multi_processor_count, gpu.shared_memory_per_block_optin)


def chip_of(device: torch.device) -> Chip:
    if _compiling:
        return _compiling[0]
    # The interpreter plays a small Hopper, so that it takes the same branches.
    return _cuda_chip(device) if device.type == "cuda" else CHIPS[90]._replace(processors=4)


def obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the kernels cannot run on such tensors, or None if they can."""
    if not INSTALLED:
        return "Triton is not installed"
    if _compiling:
        return None
    if INTERPRETED:
        return None if dtype in (torch.float32, torch.float16) else "the interpreter needs fp32 or fp16"
    if device.type != "cuda" or torch.version.hip:
        return "the kernels need an NVIDIA GPU"
    if torch.cuda.get_device_properties(device).major < 8:  # the form that torch.compile can fold
        return "the kernels need compute capability 8.0 or later"
    return None if dtype in (torch.bfloat16, torch.float16) else "the kernels need bf16 or fp16"


@contextlib.contextmanager
def compile_only(chip: Chip) -> Iterator[list[Any]]:
    """Inside, a launch compiles its kernel and adds it to the yielded list, and nothing runs."""
    global _compiling
    _compiling = (chip, [])
    try:
        yield _compiling[1]
    finally:
        _compiling = None


@contextlib.contextmanager
def compile_in_parallel(device: torch.device) -> Iterator[None]:
    """`compile_only` on all cores. A kernel that fails here fails again, with its reason, when it is run."""

    def load(binary: Any) -> object:
        with contextlib.suppress(Exception), torch.cuda.device(device):
            return (binary.result() if isinstance(binary, triton.FutureKernel) else binary).run
        return None

    # Triton's mode holds for one thread, so a backward pass must stay on this one.
    with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
        with (
            triton.AsyncCompileMode(pool, ignore_errors=True),
            compile_only(chip_of(device)) as binaries,
            torch.autograd.set_multithreading_enabled(False),
        ):
            yield
        pool.map(load, set(binaries))  # which builds each launcher with the C compiler


@jit
def _early(kernel: tl.constexpr, arguments: tl.tuple) -> None:
    """Runs `kernel` under programmatic dependent launch: it awaits its inputs, then lets the next start."""
    gdc_wait()
    gdc_launch_dependents()
    kernel(*arguments)


def _can_start_early(device: torch.device, args: tuple[Any, ...]) -> bool:
    if INTERPRETED or chip_of(device).capability < 90:
        return False
    described = any(isinstance(each, TensorDescriptor) for each in args)
    return not (described and triton.__version__.startswith(("3.6", "3.7")))  # 3.6 takes none inside a tuple


def launch(kernel: Any, grid: tuple[int, ...], device: torch.device, *args: Any, **options: Any) -> None:
    if schedule().early_launch and _can_start_early(device, args):
        pairs = zip(kernel.params, args, strict=True)
        args = kernel, tuple(tl.constexpr(value) if slot.is_constexpr else value for slot, value in pairs)
        kernel, options = _early, options | {"launch_pdl": True}
    with torch.cuda.device(device if device.type == "cuda" else -1):
        binary = kernel.run(*args, grid=grid, warmup=bool(_compiling), **options)
    if _compiling:
        _compiling[1].append(binary)


def traced(tensor: torch.Tensor) -> bool:
    """Whether operators on it are being recorded, or have no values."""
    return torch.compiler.is_compiling() or is_in_torch_dispatch_mode() or tensor.is_meta


def cdiv(a: int, b: int) -> int:
    return (a + b - 1) // b


def power_of_two(n: int) -> int:
    """The least power of two that holds n."""
    return 1 << (n - 1).bit_length()
