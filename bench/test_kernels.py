"""Per-kernel benchmarks on a GPU, beside stock PyTorch.

    pytest bench/test_kernels.py --benchmark-group-by=func,param:case

A timed call is one graph replay of REPEATS launches, so milliseconds in the table are microseconds a launch.
"""

from collections.abc import Callable
from typing import Any

import pytest
import torch

from bench import workload
from ganforge.kernels import ConvBNLeakyReLU, ConvTransposeBNReLU, passes, race
from ganforge.kernels.launch import chip_of
from ganforge.kernels.replay import capture
from ganforge.kernels.shapes import Geometry, Pass
from ganforge.kernels.tiles import candidates
from ganforge.nets.dcgan import Generator
from ganforge.runtime.optimizer import Optimizer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
both_ways = pytest.mark.parametrize("kernels", ["triton", "torch"])

REPEATS = 1000
DEVICE = torch.device("cuda", 0)
LAYERS = [(64, 3, 64), (32, 64, 128), (16, 128, 256), (8, 256, 512)]  # of dcgan-2015: large side, C, K


def replay(benchmark: Any, work: Callable[[], object]) -> None:
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        graph = capture(work, REPEATS)

    def timed() -> None:
        graph.replay()
        torch.cuda.synchronize()

    benchmark.pedantic(timed, rounds=3, warmup_rounds=1)


@both_ways
@pytest.mark.parametrize(
    "case", [(kind, *layer) for layer in LAYERS for kind in ("down", "up", "weight")], ids=str
)
def test_pass(benchmark: Any, case: tuple[Any, ...], kernels: str) -> None:
    kind, side, c, k = case
    job = Pass(kind, Geometry(side, side, c, k, 4, 4, 2, 1), 128, torch.bfloat16)
    (a, b, to), tile = race.example(job, DEVICE), candidates(job, chip_of(DEVICE))[0]
    replay(
        benchmark,
        lambda: passes.run_with(job, tile, a, b, to) if kernels == "triton" else passes.reference(job, a, b),
    )


@both_ways
@pytest.mark.parametrize("case", [(up, *layer) for layer in LAYERS[1:] for up in (True, False)], ids=str)
def test_block_forward_and_backward(benchmark: Any, case: tuple[Any, ...], kernels: Any) -> None:
    up, side, c, k = case
    block = (ConvTransposeBNReLU(k, c) if up else ConvBNLeakyReLU(c, k)).to(DEVICE)
    block.kernels, shape = kernels, (128, side // 2, side // 2, k) if up else (128, side, side, c)
    x = torch.randn(shape, device=DEVICE, dtype=torch.bfloat16).permute(0, 3, 1, 2).requires_grad_()

    def work() -> None:
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            out = block(x)
        torch.autograd.grad(out, [x, *block.parameters()], out.detach())

    replay(benchmark, work)


@both_ways
@pytest.mark.parametrize("case", ["generator"])
def test_adam(benchmark: Any, case: str, kernels: str) -> None:
    net = Generator(workload.config()).to(DEVICE)
    optimizer = Optimizer(net, 2e-4, (0.5, 0.999), torch.bfloat16, kernels == "triton", half_life_steps=100)
    grads = [torch.randn_like(weight) for weight in optimizer.weights]
    replay(benchmark, lambda: optimizer.update(grads))
