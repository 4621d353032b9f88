"""The arithmetic that a step needs, and the rate that this machine can reach."""

import time

import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from bench import workload
from ganforge.config.settings import Config


def step_flops(config: Config) -> int:
    """Of the convolutions, without the gradients that the plain example wastes."""
    task = workload.task(config, "meta", torch.float32, "torch")
    with FlopCounterMode(display=False) as counter:
        task.step()
    return counter.get_total_flops()


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The best of a large matrix product and a large convolution, on random data."""
    cuda = device.type == "cuda"
    n, images = (8192, 1024) if cuda else (2048, 32)
    a = torch.randn(n, n, device=device, dtype=dtype)
    x, w = (
        torch.randn(shape, device=device, dtype=dtype).permute(0, 3, 1, 2)
        for shape in [(images, 18, 18, 512), (512, 3, 3, 512)]
    )
    rates = []
    for work, flops in [
        (lambda: a @ a, 2 * n**3),
        (lambda: F.conv2d(x, w), 2 * images * 16 * 16 * w.numel()),
    ] * 4:
        begun = time.perf_counter()
        for _ in range(repeats := 10 if cuda else 1):
            work()
        if cuda:
            torch.cuda.synchronize()
        rates.append(flops * repeats / (time.perf_counter() - begun))
    return max(rates)
