"""Per-kernel benchmarks beside stock PyTorch, on the GPU if there is one.

    pytest bench/speed/test_kernels.py --benchmark-group-by=func,param:case

On a GPU a timed call replays a graph of 1,000 launches, so read the table's milliseconds as microseconds.
"""

from collections.abc import Callable
from typing import Any

import pytest
import torch

from bench import workload
from ganforge.kernels import ConvBNLeakyReLU, ConvTransposeBNReLU, cpu, passes, race
from ganforge.kernels.replay import capture
from ganforge.kernels.shapes import Geometry, Pass
from ganforge.nets.families import generator
from ganforge.runtime.optimizer import Optimizer, UpdateRule
from ganforge.runtime.plan import DTYPES, choose_device, native_precision

DEVICE = choose_device(None)
DTYPE, CUDA = DTYPES[native_precision(DEVICE)], DEVICE.type == "cuda"
LAYERS = [(64, 3, 64), (32, 64, 128), (16, 128, 256), (8, 256, 512)]  # of dcgan-2015: large side, C, K

both_ways = pytest.mark.parametrize("kernels", ["triton" if CUDA else "cpu", "torch"])


def measure(benchmark: Any, work: Callable[[], object]) -> None:
    def replay() -> None:
        graph.replay()
        torch.cuda.synchronize()

    if CUDA:
        with torch.backends.cudnn.flags(enabled=True, benchmark=True):
            graph = capture(work, 1000)
    benchmark.pedantic(replay if CUDA else work, rounds=5, warmup_rounds=1)


@both_ways
@pytest.mark.parametrize(
    "case", [(kind, *each) for each in LAYERS for kind in ("down", "up", "weight")], ids=str
)
def test_pass(benchmark: Any, case: tuple[Any, ...], kernels: str) -> None:
    kind, side, c, k = case
    job = Pass(kind, Geometry(side, side, c, k, 4, 4, 2, 1), 128, DTYPE)
    a, b, to = race.example(job, DEVICE)
    ways = {
        "triton": lambda: passes.run(job, a, b, to),
        "cpu": lambda: cpu.run(job, a, b),
        "torch": lambda: passes.reference(job, a, b),
    }
    measure(benchmark, ways[kernels])


@both_ways
@pytest.mark.parametrize("case", [(kind, *each) for each in LAYERS[1:] for kind in ("down", "up")], ids=str)
def test_block_forward_and_backward(benchmark: Any, case: tuple[Any, ...], kernels: Any) -> None:
    kind, side, c, k = case
    block = (ConvTransposeBNReLU(k, c) if kind == "up" else ConvBNLeakyReLU(c, k)).to(DEVICE)
    block.kernels, shape = kernels, (128, side // 2, side // 2, k) if kind == "up" else (128, side, side, c)
    x = torch.randn(shape, device=DEVICE, dtype=DTYPE).permute(0, 3, 1, 2).requires_grad_()

    def work() -> None:
        with torch.autocast(DEVICE.type, DTYPE, enabled=DTYPE.itemsize == 2, cache_enabled=False):
            out = block(x)
        torch.autograd.grad(out, [x, *block.parameters()], out.detach())

    measure(benchmark, work)


@both_ways
@pytest.mark.parametrize("case", ["generator"])
def test_adam(benchmark: Any, case: str, kernels: str) -> None:
    net = generator(workload.config()).to(DEVICE)
    if kernels == "torch":
        stock = torch.optim.Adam(net.parameters(), fused=True, capturable=CUDA)
        for weight in net.parameters():
            weight.grad = torch.randn_like(weight)
        measure(benchmark, stock.step)
    else:  # which also writes the 16-bit weights
        ours = Optimizer(net, UpdateRule(2e-4, 0.5, 0.999), DTYPE, kernels == "triton")
        grads = [torch.randn_like(weight) for weight in ours.weights]

        def update() -> None:
            ours.grads = grads
            ours.update()

        measure(benchmark, update)
