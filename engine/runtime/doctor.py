"""Which fast paths work here, and why not."""

import torch

from ganforge.data.loaders.dataset import has_dali
from ganforge.kernels import race
from ganforge.kernels.launch import chip_of
from ganforge.kernels.shapes import Geometry, Pass, Tail
from ganforge.kernels.tiles import candidates
from ganforge.runtime.plan import (
    DTYPES,
    choose_device,
    compile_obstacle,
    hardware,
    kernels_obstacle,
    native_precision,
)


def _try_kernels(device: torch.device, precision: str) -> tuple[bool, str]:
    job = Pass("up", Geometry(16, 16, 128, 256, 4, 4, 2, 1), 64, DTYPES[precision], Tail("moments"))
    try:
        verdict = race.judge(job, candidates(job, chip_of(device))[:1], device, forced=True)
    except Exception as fault:  # reporting it is the job
        return False, f"{type(fault).__name__}: {fault}"
    if verdict.faults:
        return False, verdict.faults[0]
    return True, f"a test block took {verdict.triton_us:.0f} us, and {verdict.cudnn_us:.0f} us with cuDNN"


def findings(device: str | None = None) -> list[tuple[str, bool, str]]:
    """Returns each fast path, whether it works here, and a detail or the reason why not."""
    chosen = choose_device(device)
    cuda, precision = chosen.type == "cuda", native_precision(chosen)
    no_gpu = "no GPU or driver was found" if torch.version.cuda else "this PyTorch was built without CUDA"
    no_gpu = "the CPU was asked for" if torch.cuda.is_available() else no_gpu
    no_kernels, no_compile = kernels_obstacle(chosen, precision) if cuda else no_gpu, compile_obstacle(chosen)
    dali = has_dali()
    return [
        ("Device", True, hardware(chosen)),
        ("CUDA graph", cuda, "each step is one replay" if cuda else no_gpu),
        (
            "Mixed precision",
            precision != "fp32",
            precision if precision != "fp32" else "no 16-bit arithmetic here",
        ),
        ("Triton kernels", *((False, no_kernels) if no_kernels else _try_kernels(chosen, precision))),
        ("torch.compile", not no_compile, no_compile or "used for long GPU runs, or with --set compile=true"),
        ("DALI", dali, "installed" if dali else "not installed: large sets stream from the decoded cache"),
    ]
